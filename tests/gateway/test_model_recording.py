"""End-to-end tests of what a run records about the calls that pass through the model gateway."""

import json
import threading
import zipfile
from contextlib import closing

import psutil
import pytest

from supervisor.journal.reader import JournalReader
from supervisor.policy.environment import SandboxEnvironment
from supervisor.policy.load import resolve_policy
from supervisor.replay.model_calls import read_calls
from supervisor.runner.job import create_job
from supervisor.runner.submission import Submission
from supervisor.state_dir import StateDir
from supervisor.store.reader import Store
from support.inprocess import call
from support.mock_model import CLAIM
from support.needs import need_programs
from support.project import python, until

KEY = "sk-made-up-0123456789"
SDK_SCRIPT = """
import os, subprocess, sys, anthropic, openai
said = [{"role": "user", "content": "Please fix it."}]
one, other = anthropic.Anthropic(), openai.OpenAI()
print(one.messages.create(model="m", max_tokens=9, messages=said).content[0].text)
with one.messages.stream(model="m", max_tokens=9, messages=said) as stream:
    print(stream.get_final_text())
print(other.chat.completions.create(model="m", messages=said).choices[0].message.content)
chunks = other.chat.completions.create(model="m", messages=said, stream=True, stream_options={"include_usage": True})
print("".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices))
print(other.responses.create(model="m", input=said).output_text)
print(list(other.responses.create(model="m", input=said, stream=True))[-1].response.output_text)
open("held", "w").write(repr([os.environ, sys.argv]))
subprocess.run("true")
"""
CURL_CALL = (
    """curl -sS $ANTHROPIC_BASE_URL/v1/messages -H "x-api-key: $ANTHROPIC_API_KEY" -d '{"model":"m","messages":[%s]}'"""
)


@pytest.fixture
def run(project, model):
    need_programs("curl")

    def run(command, *flags, extra_policy=""):
        models = "".join(f'[[model]]\napi="{api}"\nurl="{model.url}"\nkey="REAL"\n' for api in ("anthropic", "openai"))
        policy = project.policy(f"record.models = true\n{extra_policy}\n{models}")
        return project.run(command, *policy, *flags, env={"REAL": KEY, "COPY": f"Bearer {KEY}"})

    return run


def recorded_calls(project, record):
    with closing(Store(project.state / "store")) as store:
        return list(read_calls(JournalReader(record.path / "journal.jsonl"), store))


def test_both_sdks_work_and_each_call_is_recorded_without_the_key(project, model, run):
    done = run([*python(SDK_SCRIPT), f"--key={KEY}"], "--env", "COPY", "--world", "scratch")
    assert done.out == f"{CLAIM}\n" * 6, done
    assert {(seen.headers["x-api-key"] or seen.headers["Authorization"]).split()[-1] for seen in model.seen} == {KEY}
    calls = recorded_calls(project, done)
    assert [model_call.request_body for model_call in calls] == [seen.body for seen in model.seen]
    assert [(model_call.api, model_call.id) for model_call in calls[::2]] == [
        ("messages", "msg_0"),
        ("chat", "c0"),
        ("responses", "r0"),
    ]
    agent, after = done.data("command.start")[0], done.data("command.start")[-1]
    for model_call in calls:
        data = model_call.entry.raw
        assert CLAIM in json.dumps(model_call.reply)
        assert (data["model"], data["ended"], data["world"], data["command"]) == (
            "m",
            "complete",
            "scratch",
            agent["seq"],
        )
        assert data["usage"] == {"input_tokens": 10, "output_tokens": 5, "cached_tokens": 6}
        assert model_call.entry.seq < after["seq"]

    agent_view = (project.root / "held").read_text()
    assert (KEY in agent_view, "Bearer sk-stand-in" in agent_view, "--key=sk-stand-in" in agent_view) == (
        False,
        True,
        True,
    )
    assert not [path for path in project.state.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]
    assert "6 calls to m; 60 tokens in, 30 out" in done.err
    assert call(project, "show", "--json").json["models"].items() > {"calls": 6, "unobserved": 0}.items()
    timeline = call(project, "replay").out
    assert (timeline.count("called m: 10 tokens in, 5 out"), "6 model calls, 60 tokens in" in timeline) == (6, True)


def test_secrets_in_prompts_are_masked_and_calls_survive_export_and_prune(project, model, run):
    project.write("key", f'"{KEY}"')
    done = run(CURL_CALL % "'$(cat key)'" + "; " + CURL_CALL % '"one","two"', extra_policy='record.ignore = ["key"]')
    assert KEY.encode() in model.seen[0].body
    prompts = [["[masked:REAL]"], ["one", "two"]]
    project.run("true")
    assert call(project, "prune", "--keep", "2").code == 0
    assert [model_call.request["messages"] for model_call in recorded_calls(project, done)] == prompts

    packed = project.outside / "run.zip"
    assert call(project, "export", done.id, "-o", packed).code == 0
    without_output = project.outside / "quiet.zip"
    assert call(project, "export", done.id, "-o", without_output, "--no-output").code == 0
    assert call(project, "verify", without_output, "--deep").code == 0
    with zipfile.ZipFile(without_output) as archive:
        archive.extractall(without_output := project.outside / "quiet")
    with closing(Store(without_output / "store", foreign=True)) as store:
        left = [
            (model_call.request, model_call.reply)
            for model_call in read_calls(JournalReader(without_output / "journal.jsonl"), store)
        ]
    assert left == [(None, None)] * 2
    assert call(project, "prune", "--keep", "1").code == 0
    assert [(model_call.request, model_call.reply) for model_call in recorded_calls(project, done)] == [
        (None, None)
    ] * 2
    verified = call(project, "verify", packed, "--deep", "--json")
    assert verified.code == 0, verified
    with zipfile.ZipFile(packed) as archive:
        archive.extractall(unpacked := project.outside / "unpacked")
    with closing(Store(unpacked / "store", foreign=True)) as store:
        assert [
            model_call.request["messages"]
            for model_call in read_calls(JournalReader(unpacked / "journal.jsonl"), store)
        ] == prompts

    (pack,) = (unpacked / "store/packs").iterdir()
    pack.write_bytes(pack.read_bytes().replace(b"supervisor body 1 -", b"supervisor body 2 -"))
    assert call(project, "verify", unpacked, "--deep").code == 1


@pytest.mark.parametrize(("limit", "maximum", "expected_calls"), [("model_calls", 2, 2), ("tokens", 40, 3)])
def test_a_limit_ends_a_runaway_agent_and_its_attempts(run, model, limit, maximum, expected_calls):
    done = run(
        f"while :; do {CURL_CALL % ''}; done",
        "--contract",
        "false",
        "--attempts",
        "3",
        extra_policy=f"limits.{limit} = {maximum}",
    )
    assert (done.one("agent.exit")["ended"], len(done.data("model.call")), len(model.calls)) == (
        limit,
        expected_calls,
        expected_calls,
    )
    assert (done.outcome, f"limits.{limit} is {maximum}" in done.err) == ("failed", True), done


def test_direct_calls_are_unobserved_and_an_unfinished_call_is_cut_off(project, model, run):
    def never_answer_calls(handler):
        if handler.body:
            project.write("asked", "")
            handler.connection.recv(1)
        handler.answer(200, b"{}")

    model.instead = never_answer_calls
    done = run(
        f"curl -s {model.url}; {CURL_CALL % ''} & until [ -e asked ]; do sleep 0.02; done",
        extra_policy="record.budget = 1",
    )
    assert (done.one("model.call")["ended"], done.one("model.call")["request"]) == ("cut-off", None)
    assert done.one("model.call")["seq"] < done.one("agent.exit")["seq"]
    assert f"missing: 1 connection bypassed the model gateway, to 127.0.0.1:{model.server_port}" in done.err
    assert "text of some model calls was not stored" in done.err


@pytest.mark.parametrize("victim", ["supervisor", "tracer"])
def test_a_call_in_progress_when_the_recorder_dies_is_recorded_as_cut_off(project, model, run, victim):
    def second_never_ends(handler):
        if len(model.seen) == 2:
            host = psutil.Process(project.records()[0].one("run.start")["pid"])
            (host if victim == "supervisor" else next(p for p in host.children(True) if p.name() == victim)).kill()
            handler.connection.recv(1)
        handler.answer(200, b"{}")

    model.instead = second_never_ends
    wait_for_go = "until [ -e go ]; do sleep 0.02; done"
    releaser = threading.Thread(
        target=lambda: until(lambda: any(r.data("model.call") for r in project.records())) and project.write("go", "")
    )
    releaser.start()
    done = run(f"{CURL_CALL % ''}; {wait_for_go}; {CURL_CALL % ''}")
    releaser.join()
    shown = project.cli("show", "--json").json["models"]
    assert (shown["calls"], shown["cut_off"], shown["unobserved"]) == (2, 1, None)
    assert "cut off (" in call(project, "replay").out
    assert "recording stopped before the agent did" in call(project, "show").out
    assert (call(project, "verify", "last", "--deep").code, list(done.path.glob("calls*"))) == (0, [])


def test_no_variable_of_a_check_holds_the_key(run):
    assert run("true", "--env", "COPY", "--contract", 'test -z "$COPY$REAL"').outcome == "passed"


def test_a_sampled_run_cannot_count_connections_that_bypass_the_gateway(project, run):
    done = run(CURL_CALL % "", "--recorder", "sample")
    assert (done.one("model.call")["command"], "connections were not traced" in done.err) == (None, True)
    assert call(project, "show", "--json").json["models"]["unobserved"] is None


def test_a_queued_job_keeps_the_models_key_and_its_address(project, monkeypatch):
    for name, value in {"HOME": str(project.home), "REAL": KEY, "ANTHROPIC_BASE_URL": "https://relay.example"}.items():
        monkeypatch.setenv(name, value)
    _, policy = project.policy('record.models = true\n[[model]]\napi = "anthropic"\nkey = "REAL"')
    job = create_job(
        Submission(["agent"]),
        project.root,
        resolve_policy(project.root, "agent", [policy], {}),
        StateDir(project.state),
    )
    (upstream,) = SandboxEnvironment(job.resolved, job.environment).upstreams
    assert (upstream.url, [*upstream.keys.values()]) == ("https://relay.example", [KEY])
