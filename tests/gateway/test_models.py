"""Tests of the model gateway, run in this process. In each, the client or the mock model misbehaves in one way."""

import gzip
import html
import http.client
import json
import os
import socket
import threading
from base64 import b64encode, urlsafe_b64encode
from types import SimpleNamespace
from urllib.parse import quote, quote_plus, urlsplit

import anthropic
import brotli
import openai
import pytest
import zstandard

from supervisor import limits
from supervisor.audit.lanes import RequestParser
from supervisor.gateway.clients import PeerLookup
from supervisor.gateway.events import EgressRequest, GatewayCall
from supervisor.replay.model_calls import read_reply, usage_of
from support.mock_model import MockModel
from support.project import until

KEY = "sk-made/up-0123456789"
BASE_URL = "ANTHROPIC_BASE_URL"
REQUEST = {"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": "Hello"}]}
START_EVENT = b'data: {"type":"message_start","message":{"id":"msg_1","usage":{"input_tokens":7}}}\n\n'
HEAD = b"POST /v1/messages HTTP/1.1\r\nHost: gateway\r\n"


@pytest.fixture
def gateway(serve, model):
    def gateway(url=model.url, policy_limits=None, **options):
        models = [{"api": api, "url": url, "key": "REAL"} for api in ("anthropic", "openai", "gemini")]
        return serve(
            {"record": {"models": True}, "model": models, "limits": policy_limits or {}}, {"REAL": KEY}, **options
        )

    return gateway


def post(served, body=None, path="/v1/messages", method="POST", **headers):
    connection = http.client.HTTPConnection(urlsplit(served.env[BASE_URL]).netloc, timeout=30)
    headers = {name.replace("_", "-"): value for name, value in headers.items()} | {"Connection": "close"}
    connection.request(method, path, json.dumps(REQUEST) if body is None else body, headers)
    return connection.getresponse()


def sdk_calls(served):
    one = anthropic.Anthropic(base_url=served.env[BASE_URL], api_key=served.env["ANTHROPIC_API_KEY"], max_retries=0)
    other = openai.OpenAI(base_url=served.env["OPENAI_BASE_URL"], api_key=served.env["OPENAI_API_KEY"], max_retries=0)
    return (anthropic, one.messages.create), (openai, other.chat.completions.create)


def wait_for_endings(served, count=1):
    """Wait until `count` calls are recorded, and return how each one ended."""
    calls = until(
        lambda: (calls := [event for event in served.events if isinstance(event, GatewayCall)])[count - 1 :] and calls
    )
    return [call.ending() for call in calls]


def test_each_event_arrives_before_the_next_is_sent(gateway, model):
    arrived = threading.Event()

    def slowly():
        yield START_EVENT
        yield b'data: {"type":"message_stop","in_time":%d}\n\n' % arrived.wait(20)

    model.instead = lambda handler: handler.stream(slowly())
    answer = post(served := gateway())
    assert answer.read(len(START_EVENT)) == START_EVENT
    arrived.set()
    assert b'"in_time":1' in answer.read()
    assert wait_for_endings(served) == [("complete", None)]


def test_errors_and_retry_headers_pass_unchanged(gateway, model):
    body = b'{"type":"error","error":{"type":"rate_limit_error","message":"slow down"}}'
    model.instead = lambda handler: handler.answer(429, body, Retry_After="17", x_should_retry="true")
    answer = post(served := gateway())
    assert (answer.status, answer.read(), answer.headers["retry-after"]) == (429, body, "17")
    for sdk, call in sdk_calls(served):
        with pytest.raises(sdk.RateLimitError, match="slow down"):
            call(**REQUEST)
    assert wait_for_endings(served, 3) == [("failed", "slow down")] * 3


def test_the_key_is_in_no_reply_however_it_is_sent_back(gateway, model):
    served, key_forms = gateway(), [KEY.encode(), KEY.replace("/", "\\/").encode()]
    for instead in (
        lambda handler: handler.answer(401, b"bad key " + b" or ".join(key_forms), x_seen=handler.headers["x-api-key"]),
        lambda handler: handler.answer(401, gzip.compress(key_forms[0]), Content_Encoding="gzip"),
        lambda handler: handler.stream(bytes([byte]) for byte in b"data: " + key_forms[0]),
    ):
        model.instead = instead
        answer = post(served)
        whole = str(answer.headers).encode() + answer.read()
        assert b"[masked:key]" in whole
        assert b"0123456789" not in whole
    assert not any(b"0123456789" in call.reply_to_store for call in served.events)


def test_the_key_is_masked_in_each_encoding_that_a_server_may_echo(serve, model):
    key = "sk-a+b/c=<d>&0123456789~?"
    policy = {"record": {"models": True}, "model": [{"api": "anthropic", "url": model.url, "key": "REAL"}]}
    echoes = [
        *(escape(key).encode() for escape in (quote, quote_plus, html.escape)),
        *(
            encode(f"{before}{key}\r\n".encode())
            for encode in (b64encode, urlsafe_b64encode)
            for before in ("", "a", "a ")
        ),
        key.encode().hex().encode(),
        key.encode("utf-16"),
        rb"sk-a+b/c=\u003cd\u003e\u00260123456789~?",  # Go
        rb"sk-a\u002Bb/c=\u003Cd\u003E\u00260123456789~?",  # .NET
    ]
    model.instead = lambda handler: handler.answer(302, b"\n".join(echoes), Location=f"/login?key={quote_plus(key)}")
    answer = post(serve(policy, {"REAL": key}))
    assert [echo for echo in answer.read().split(b"\n") if b"[masked:key]" not in echo] == []
    assert answer.headers["Location"] == "/login?key=[masked:key]"


def test_the_key_goes_only_to_its_upstream_and_other_keys_are_dropped(gateway, model):
    with MockModel() as elsewhere:
        served = gateway(model.url + "/team")
        model.instead = lambda handler: handler.answer(307, b"", Location=elsewhere.url + "/v1/messages")
        foreign_headers = {
            "Host": urlsplit(elsewhere.url).netloc,
            "x_api_key": "theirs",
            "Authorization": "Bearer theirs",
        }
        assert post(served, path="/team/v1/messages?beta=true", **foreign_headers).status == 307
        for path in (elsewhere.url + "/team/x", "/v1/messages", "/teams/x", "/team/../admin", "/team/%2E%2e/admin"):
            assert post(served, path=path).status == 404
        assert elsewhere.seen == []
    ((path, headers, _),) = model.seen
    assert (path, headers["Host"]) == ("/team/v1/messages?beta=true", urlsplit(model.url).netloc)
    assert (headers.get_all("x-api-key"), headers["Authorization"]) == ([KEY], None)


def test_on_a_shared_network_the_gateway_requires_the_stand_in_key(gateway, model):
    served = gateway(own_network=False)
    assert (post(served).status, post(served, x_api_key="guess").status, served.events, model.seen) == (
        401,
        401,
        [],
        [],
    )
    assert post(served, Authorization=f"Bearer {served.env['ANTHROPIC_API_KEY']}").status == 200
    assert model.seen[0].headers["Authorization"] == f"Bearer {KEY}"


@pytest.mark.parametrize("diag", [True, False])
def test_a_peer_is_identified_by_its_socket_and_another_user_is_untrusted(monkeypatch, diag):
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as client,
        socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, 4) as netlink,
    ):
        peers, ends = (
            PeerLookup(netlink if diag else None, own_network=False),
            (server.getsockname(), client.getsockname()),
        )
        assert peers.identify(*ends) == (os.fstat(client.fileno()).st_ino, False)
        assert peers.identify(ends[0], ends[0]) == (None, True)
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        assert peers.identify(*ends).is_untrusted


def test_a_dead_upstream_is_an_error_that_the_sdks_understand(gateway):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        served = gateway(f"http://127.0.0.1:{not_listening.getsockname()[1]}")
        for sdk, call in sdk_calls(served):
            with pytest.raises(sdk.InternalServerError, match="could not be reached: Connection refused"):
                call(**REQUEST)
    assert [ended for ended, _ in wait_for_endings(served, 2)] == ["failed", "failed"]


def test_a_silent_upstream_times_out(gateway, monkeypatch):
    monkeypatch.setattr(limits, "MAX_MODEL_SILENCE_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert post(gateway(f"http://127.0.0.1:{silent.getsockname()[1]}")).status == 504


def test_a_stream_that_breaks_upstream_breaks_for_the_client_and_is_recorded(gateway, model):
    model.instead = lambda handler: handler.stream([START_EVENT], to_the_end=False)
    with pytest.raises(http.client.IncompleteRead) as broken:
        post(served := gateway()).read()
    assert (broken.value.partial, wait_for_endings(served)[0][0], served.events[0].usage["input_tokens"]) == (
        START_EVENT,
        "cut-off",
        7,
    )


def test_a_client_that_hangs_up_ends_the_call_upstream(gateway, model):
    disconnected = threading.Event()

    def stream_until_disconnect():
        yield START_EVENT
        model.handler.connection.recv(1)
        disconnected.set()

    model.instead = lambda handler: (setattr(model, "handler", handler), handler.stream(stream_until_disconnect()))
    with post(served := gateway()) as answer:
        answer.read(len(START_EVENT))
    assert (disconnected.wait(20), wait_for_endings(served)) == (
        True,
        [("cut-off", "the client closed the connection")],
    )


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (HEAD + b"Content-Length: 9000000000\r\n\r\n", 413),
        (HEAD + b"Transfer-Encoding: chunked\r\n\r\n" + (b"fff\r\n" + b"x" * 0xFFF + b"\r\n") * 3 + b"0\r\n\r\n", 413),
        (HEAD + b"Big: " + b"x" * 70_000 + b"\r\n\r\n", 431),
        (HEAD + b"".join(b"A%d: %s\r\n" % (n, b"x" * 1000) for n in range(70)) + b"\r\n", 431),
        (HEAD + b"".join(b"A%d: x\r\n" % n for n in range(200)) + b"\r\n", 431),
        (b"", 408),
        (HEAD, 408),
        (HEAD + b"Content-Length: 50\r\n\r\n{", 408),
        (b"\x16\x03\x01 not HTTP\r\n\r\n", 400),
        (HEAD + b"Content-Encoding: gzip\r\nContent-Length: 20\r\n\r\n" + b"x" * 20, 400),
        (HEAD + b"Content-Encoding: rot13\r\nContent-Length: 2\r\n\r\n{}", 415),
        (b"GET /v1/responses HTTP/1.1\r\nHost: g\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n", 426),
    ],
    ids=lambda value: value if isinstance(value, int) else len(value),
)
def test_bad_input_gets_an_error_in_json_and_the_gateway_goes_on(gateway, model, monkeypatch, sent, status):
    monkeypatch.setattr(limits, "MAX_MODEL_BODY_BYTES", 10_000)
    monkeypatch.setattr(limits, "MAX_STALL_SECONDS", 0.2 if status == 408 else 30)
    served = gateway()
    with served.connect(BASE_URL) as connection:
        connection.sendall(sent)
        with http.client.HTTPResponse(connection) as answer:
            answer.begin()
            assert (answer.status, json.load(answer)["error"]["message"][:12]) == (status, "supervisor: ")
    monkeypatch.setattr(limits, "MAX_STALL_SECONDS", 30)
    assert (post(served).status, len(model.seen)) == (200, 1)


def test_an_sdk_gets_a_clear_error_for_an_oversized_request(gateway, model, monkeypatch):
    monkeypatch.setattr(limits, "MAX_MODEL_BODY_BYTES", 10_000)
    for sdk, call in sdk_calls(gateway()):
        with pytest.raises(sdk.APIStatusError, match="larger than"):
            call(**REQUEST | {"model": "x" * 8_000_000})
    assert model.seen == []


def test_a_compressed_request_is_recorded_decoded_and_counting_tokens_is_not_a_call(gateway, model):
    served, body = gateway(), json.dumps(REQUEST).encode()
    post(served, gzip.compress(body), Content_Encoding="gzip").read()
    post(served, path="/v1/messages/count_tokens").read()
    post(served, b"", "/v1/models", "GET").read()
    assert [type(event) for event in served.events] == [GatewayCall, EgressRequest, EgressRequest]
    assert served.events[0].request == model.seen[0].body == body


def test_calls_without_usage_still_count_against_the_token_limit(gateway, model):
    served, body = gateway(policy_limits={"tokens": 1000}), json.dumps(REQUEST | {"stream": True, "user": "x" * 2000})
    answers = [(answer := post(served, body, "/v1/chat/completions"), answer.read())[0].status for _ in range(3)]
    assert (answers, served.limits_reached, served.events[0].usage) == ([200, 200, 403], ["tokens"], None)


def test_calls_go_through_the_parent_proxy(gateway, model, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", model.url.replace("//", "//me:secret@"))
    assert post(gateway("http://model.test:81")).status == 200
    ((path, headers, _),) = model.seen
    assert (path, headers["Proxy-Authorization"]) == ("http://model.test:81/v1/messages", "Basic bWU6c2VjcmV0")


@pytest.mark.parametrize(("encoding", "compress"), [("zstd", zstandard.compress), ("br", brotli.compress)])
def test_compressed_request_is_forwarded_plain(gateway, model, encoding, compress):
    assert post(gateway(), compress(json.dumps(REQUEST).encode()), Content_Encoding=encoding).status == 200
    assert model.calls == [REQUEST]


def test_gemini_calls_get_the_real_key_and_count_towards_the_limits(gateway, model):
    served = gateway(policy_limits={"tokens": 20}, own_network=False)
    served.env[BASE_URL], key = served.env["GOOGLE_GEMINI_BASE_URL"], served.env["GEMINI_API_KEY"]

    def status(method, **headers):
        reply = post(served, '{"contents": []}', f"/v1beta/models/m:{method}", **headers)
        reply.read()
        return reply.status

    assert [status("generateContent?key=other"), status(f"countTokens?key={key}")] == [401, 200]
    assert status(f"streamGenerateContent?alt=sse&key={key}") == 200
    assert status("generateContent?key=other", x_goog_api_key=key) == 200
    assert wait_for_endings(served, 2) == [("complete", None)] * 2
    assert (status("generateContent", x_goog_api_key=key), served.limits_reached) == (403, ["tokens"])
    assert {(seen.headers["x-goog-api-key"], "key=" in seen.path) for seen in model.seen} == {(KEY, False)}
    streamed, whole = (event for event in served.events if isinstance(event, GatewayCall))
    assert streamed.reply.whole == whole.reply.whole
    assert whole.usage == {"input_tokens": 10, "output_tokens": 5, "cached_tokens": 6}


def test_gemini_reply_is_counted_in_each_of_its_wrappings():
    event = {"candidates": [{"finishReason": "STOP"}], "usageMetadata": {"promptTokenCount": 7}}
    for body in (json.dumps([event]), json.dumps({"response": event}), f"data: {json.dumps({'response': event})}"):
        reply = read_reply("gemini", body.encode())
        assert (reply.finished, usage_of(reply.whole)["input_tokens"]) == (True, 7)


def test_gemini_request_is_split_by_role_for_the_lanes():
    contents = [
        {"role": "model", "parts": [{"functionCall": {"name": "ls", "args": {"a": 1}}}]},
        {"role": "user", "parts": [{"functionResponse": {"name": "ls", "response": "b"}}, {"text": "c"}]},
    ]
    request = {"systemInstruction": {"parts": [{"text": "s"}]}, "contents": contents}
    blocks = RequestParser().parse_request(SimpleNamespace(api="gemini", request=request))
    assert blocks == [("system", None, "s"), ("assistant", "ls", '{"a":1}'), ("tool", "ls", "b"), ("user", None, "c")]


def test_tokens_of_compaction_are_counted():
    message, compaction = {"input_tokens": 3, "output_tokens": 2}, {"input_tokens": 900, "output_tokens": 40}
    usage = message | {"iterations": [compaction | {"type": "compaction"}, message | {"type": "message"}]}
    assert usage_of({"usage": usage}) == {"input_tokens": 903, "output_tokens": 42, "cached_tokens": 0}
