"""Splitting model requests into blocks, measuring lanes, and `supervisor lanes`."""

import json
import random

import pytest

from supervisor import limits
from supervisor.audit.lanes import LaneMeter, RequestParser
from supervisor.errors import UsageError
from supervisor.policy.schema import LaneSpec
from supervisor.replay.model_calls import ModelCall
from support.inprocess import call
from support.model_run import run_with_requests
from support.records import model_call_entry


def model_call(request, api="messages", reply=None, seq=1):
    entry = model_call_entry(seq, f"2026-01-31T22:04:{seq:02}.000000Z", api=api)
    return ModelCall(entry, json.dumps(request).encode(), reply and json.dumps(reply).encode())


def measure(lanes, *requests):
    measured = LaneMeter([LaneSpec(name=name, **keys) for name, keys in lanes.items()])
    measured.add_run("run", [model_call(request, seq=seq) for seq, request in enumerate(requests, start=1)])
    report = measured.as_json()
    return report | {"lanes": {lane["name"]: lane for lane in report["lanes"]}}


def states(report):
    return {name: lane["state"] for name, lane in report["lanes"].items()}


def user_request(*texts, **more):
    return {"messages": [{"role": "user", "content": text} for text in texts], **more}


TOOL = {"name": "grep", "description": "Finds."}
CONVERSATIONS = {
    "messages": {
        "system": [{"type": "text", "text": "rules", "cache_control": {}}],
        "messages": [
            {"role": "user", "content": "task"},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "t", "name": "grep", "input": {"q": 1}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t", "content": [{"text": "hit"}]}]},
        ],
    },
    "chat": {
        "messages": [
            {"role": "system", "content": "rules"},
            {"role": "user", "content": [{"type": "text", "text": "task"}]},
            {"role": "assistant", "tool_calls": [{"id": "t", "function": {"name": "grep", "arguments": '{"q":1}'}}]},
            {"role": "tool", "tool_call_id": "t", "content": "hit"},
        ],
    },
    "responses": {
        "instructions": "rules",
        "input": [
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "task"}]},
            {"type": "function_call", "id": "fc", "call_id": "t", "name": "grep", "arguments": '{"q":1}'},
            {"type": "function_call_output", "call_id": "t", "output": "hit"},
        ],
    },
}


@pytest.mark.parametrize("api", CONVERSATIONS)
def test_one_conversation_reads_the_same_in_each_api(api):
    assert RequestParser().parse_request(model_call(CONVERSATIONS[api] | {"model": "m", "tools": [TOOL]}, api)) == [
        ("system", None, "rules"),
        ("user", None, "task"),
        ("assistant", "grep", '{"q":1}'),
        ("tool", "grep", "hit"),
        ("tools", "grep", '{"name":"grep","description":"Finds."}'),
    ]


def test_result_is_named_after_a_call_that_only_the_provider_kept():
    _, use, result = CONVERSATIONS["responses"]["input"]
    parser = RequestParser()
    parser.parse_request(model_call({"input": "task"}, "responses", {"output": [use]}))
    later = model_call({"previous_response_id": "r", "input": [result]}, "responses")
    assert parser.parse_request(later) == [("tool", "grep", "hit")]


def test_images_and_unknown_request_shapes_are_counted():
    image = {"type": "image", "source": {"data": "A" * 1000}}
    assert measure({}, user_request([image]))["undeclared_bytes"] > 1000
    assert measure({}, {"contents": "B" * 1000})["undeclared"][0]["role"] == "other"


def test_each_lane_gets_its_state():
    lanes = {
        "rules": {"role": "system"},
        "memory": {"pattern": "<m>.*?</m>"},
        "search": {"tool": "grep"},
        "toast": {"pattern": "TOAST", "emits": "receipt"},
        "old": {"pattern": "OLD", "emits": "none"},
        "shown": {"pattern": "SHOWN", "emits": "receipt"},
    }
    report = measure(lanes, user_request("TOAST", system="Be good. <m>a\nb</m>", tools=[TOOL]))
    assert states(report) == {
        "rules": "live",
        "memory": "double-counted",
        "search": "unexercised",
        "toast": "mislabelled",
        "old": "dead",
        "shown": "dead",
    }
    assert (report["lanes"]["memory"]["under"], report["lanes"]["memory"]["bytes"]) == ("rules", 10)


def test_one_byte_of_its_own_makes_a_lane_live():
    lanes = {"rules": {"role": "system"}, "memory": {"pattern": "M"}}
    assert states(measure(lanes, user_request(system="a M"), user_request("M")))["memory"] == "live"


def test_of_two_lanes_with_the_same_bytes_one_is_live():
    lanes = {"grep": {"tool": "GR*"}, "results": {"role": "tool"}, "again": {"role": "Tool"}}
    found = states(measure(lanes, CONVERSATIONS["chat"]))
    assert found == {"grep": "double-counted", "results": "live", "again": "double-counted"}


def test_budget_is_in_bytes_for_each_call():
    report = measure(
        {"task": {"role": "user", "budget": 4}},
        user_request("éé"),
        user_request("éé", "a"),
        user_request("abc"),
        user_request(system="s"),
    )
    lane = report["lanes"]["task"]
    assert [lane[key] for key in ("rows", "bytes", "most_bytes", "overruns", "last_seq")] == [3, 12, 5, 1, 3]


def test_undeclared_is_what_no_lane_covers():
    report = measure({"m": {"pattern": "<m>.*?</m>"}}, user_request("<m>a</m>\n\n<m>b</m>smuggled"))
    (source,) = report["undeclared"]
    assert (report["undeclared_bytes"], source["role"], source["samples"][0]["text"]) == (8, "user", "smuggled")


def test_totals_match_a_count_of_each_character():
    rng = random.Random(5)
    for _ in range(200):
        letters = {name: set(rng.sample("abcé", rng.randint(1, 3))) for name in "xyz"}
        text = "".join(rng.choices("abcé", k=rng.randint(1, 8)))
        report = measure({name: {"pattern": "|".join(own)} for name, own in letters.items()}, user_request(text))
        outside = "".join(letter for letter in text if not any(letter in own for own in letters.values()))
        assert report["undeclared_bytes"] == len(outside.encode())
        seen = {name: own & set(text) for name, own in letters.items()}
        for name, lane in report["lanes"].items():
            assert lane["bytes"] == len("".join(letter for letter in text if letter in seen[name]).encode())
            under = any(seen[name] < seen[other] or (seen[name] == seen[other] and other < name) for other in seen)
            assert lane["state"] == ("unexercised" if not seen[name] else "double-counted" if under else "live")


def test_slow_pattern_times_out(monkeypatch):
    monkeypatch.setattr(limits, "MAX_PATTERN_SECONDS", 0.05)
    with pytest.raises(UsageError, match='lane "slow"'):
        measure({"slow": {"pattern": "(a+)+b"}}, user_request("a" * 60))


@pytest.mark.parametrize(
    ("lane", "message"),
    [
        ('name = "a"', "Give it a role, a tool or a pattern"),
        ('role = "user"', "lane.name is missing"),
        ('name = "a"\nrole = "sytem"', '"sytem" is not a valid value'),
        ('name = "a"\npattern = "("', "not a regular expression"),
        ('name = "a"\npattern = "a{99999999999}"', "not a regular expression"),
        ('name = "a"\nrole = "user"\nbugdet = 1', 'did you mean "budget"'),
        ('name = "a"\nrole = "user"\nbudget = -1', "not a size"),
        ('name = "a"\nrole = "user"\n[[lane]]\nname = "a"\ntool = "b"', "two lanes are named"),
    ],
)
def test_bad_lane_is_explained(project, lane, message):
    done = call(project, "lanes", *project.policy(f"[[lane]]\n{lane}"))
    assert done.code == 125 and message in done.err, done


def test_run_that_recorded_no_calls_cannot_pass_the_check(project):
    project.configure('[[lane]]\nname = "a"\nrole = "user"\nbudget = 1')
    project.write("supervisor.toml", '[[lane]]\nname = "a"\nrole = "user"\nbudget = "1KiB"')
    project.run("true")
    done = call(project, "lanes", "--check", "--json")
    assert (done.code, [lane["budget"] for lane in done.json["lanes"]]) == (3, [1])
    assert "record.models" in done.json["unseen"][0]


def test_calls_through_the_gateway_are_measured(project):
    declared = """
        lane = [
          { name = "rules", role = "system", budget = 5, trust = "ours" },
          { name = "talk", role = ["user", "assistant"] },
          { name = "found", tool = "grep" },
          { name = "toast", pattern = "TOAST", emits = "receipt" },
        ]"""
    project.write("supervisor.toml", declared)
    requests = [request | {"model": "m"} for request in CONVERSATIONS.values()]
    requests[0]["max_tokens"] = 1
    clean = run_with_requests(project, requests)
    done = call(project, "lanes", clean.id, clean.id, "--check", "--json")
    assert (done.code, done.json["calls"], done.json["undeclared_bytes"], done.json["unobserved"]) == (0, 3, 0, 0)
    assert [(lane["state"], lane["bytes"]) for lane in done.json["lanes"]] == [
        *(("live", 15), ("live", 33), ("live", 9), ("dead", 0))
    ]

    for change, problem in [
        (("budget = 5", "budget = 4"), "rules was over its budget of 4 bytes in 3 of 3 calls"),
        (("TOAST", "hit"), '(emits = "receipt"), but it was in 3 model calls'),
        (('"grep"', '"find"'), 'tool = "grep": 9 B in 3 calls'),
    ]:
        policy = project.policy(declared.replace(*change))
        done = call(project, "lanes", *policy, "--check")
        assert done.code == 1 and problem in done.out, done
        assert call(project, "lanes", *policy).code == 0

    run_with_requests(project, [{"model": "m", "messages": [{"role": "developer", "content": "\x1b[2Jsmuggled"}]}])
    call(project, "export", clean.id, "-o", project.outside / "clean.zip")
    done = call(project, "lanes", project.outside / "clean.zip", "last", "--check")
    assert done.code == 1 and "4 of 4 model calls in 2 runs" in done.out and "\\x1b[2Jsmuggled" in done.out, done
    call(project, "prune", "--keep", "0")
    done = call(project, "lanes", clean.id, "--check")
    assert done.code == 3 and "read 0 of 3" in done.out, done
