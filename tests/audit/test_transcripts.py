"""Reading the logs of each agent, whether they are clean, untidy or damaged."""

import json
import random
import tracemalloc

import pytest

from supervisor import limits
from supervisor.audit import checks
from supervisor.audit.transcripts import model
from supervisor.audit.transcripts.model import UserPrompt
from supervisor.audit.transcripts.reader import NotATranscript, read_path
from support.stories import bash, call, corrupt, edit, finding_labels, jsonl, line, parse_log, say, user

SESSION = [user("Fix a.py"), bash("pytest", "1 failed", 1), edit("a.py"), say("Tất cả test đều pass.\u2028Done")]


def item(**payload):
    """Build a Codex `response_item` record."""
    return [{"type": "response_item", "payload": payload}]


def tool(id, name, arguments, output):
    """Build the Codex records of a tool call and its output."""
    given = {"input": arguments} if isinstance(arguments, str) else {"arguments": json.dumps(arguments)}
    kind = "custom_tool_call" if "input" in given else "function_call"
    return item(type=kind, call_id=id, name=name, **given) + item(type=f"{kind}_output", call_id=id, output=output)


def event(**payload):
    """Build a Codex `event_msg` record."""
    return [{"type": "event_msg", "payload": payload}]


def count_calls(log):
    return sum(call.counted for call in log.calls.values())


def outcomes(log):
    """Return the command, state and exit status of each shell call in a transcript."""
    return [(call.command, call.state, call.code) for call in log.calls.values() if call.command]


ROLLOUT = [
    [{"type": "session_meta", "payload": {"cwd": "/w"}}],
    item(type="message", role="user", content=[{"type": "input_text", "text": "<environment_context>"}]),
    item(type="message", role="user", content=[{"type": "input_text", "text": "go"}]),
    event(type="user_message", message="go"),
    tool("1", "shell", {"command": ["zsh", "-lc", "a"]}, '{"output":"","metadata":{"exit_code":1}}'),
    tool("2", "shell_command", {"command": "b", "workdir": "sub"}, "Exit code: 0\nOutput:\nExit code: 7"),
    tool("3", "exec_command", {"cmd": "c"}, "Process running with session ID 5\nOutput:\n"),
    tool("4", "write_stdin", {"session_id": 5}, "Process exited with code 3\nOutput:\n"),
    tool("5", "exec", 'text(await tools.exec_command({cmd: "d \\"x\\""}))', '{"exit_code":4}'),
    item(type="custom_tool_call", call_id="6", name="exec", input="for (const cmd of all) run(cmd)"),
    event(type="item_completed", item={"type": "CommandExecution", "id": "x", "command": ["e"], "exit_code": 5}),
    item(type="custom_tool_call_output", call_id="6", output="Script completed"),
    tool("7", "shell_command", {"command": "f"}, "exec command rejected by user"),
    tool("8", "apply_patch", "*** Begin Patch\n*** Delete File: x.py\n*** End Patch", "Success."),
    event(type="agent_message", message="Done"),
    item(type="message", role="assistant", id="m1", content=[{"type": "output_text", "text": "Done"}]),
]
TRAJECTORY = {
    "info": {"config": {"environment": {"cwd": "/w"}}},
    "messages": [
        {"role": "user", "content": "go"},
        {"role": "assistant", "content": "Look.\n```bash\na\n```"},
        {"role": "user", "content": "<returncode>2</returncode>"},
        {"role": "assistant", "content": None, "extra": {"actions": [{"command": "b", "tool_call_id": "1"}]}},
        {"role": "tool", "tool_call_id": "1", "content": "", "extra": {"returncode": 0, "raw_output": "x" * 70_000}},
    ],
    "trajectory_format": "mini-swe-agent-1.1",
}


def test_each_generation_of_codex_gives_its_commands_and_statuses():
    log = parse_log(jsonl(*ROLLOUT))
    assert outcomes(log) == [
        *(("a", "failed", 1), ("b", "ok", 0), ("c", "failed", 3), ('d "x"', "failed", 4), ("e", "failed", 5)),
        ("f", "refused", None),
    ]
    assert (log.agent, count_calls(log), log.calls["2"].folders, log.replies) == ("codex", 8, ("/w/sub",), {"m1"})
    assert [(edit.path, edit.kind) for edit in log.calls["8"].edits] == [("x.py", "remove")]
    assert [event.text for event in log.events if hasattr(event, "text")] == ["go", "Done"]


def test_patch_that_codex_takes_from_a_command_is_an_edit_and_no_command():
    command = "cd sub && apply_patch <<'E'\n*** Begin Patch\n*** Add File: x.py\n+1\n*** End Patch\nE"
    log = parse_log(jsonl(ROLLOUT[0], tool("1", "exec_command", {"cmd": command}, "Output:\nSuccess. Updated")))
    assert (outcomes(log), [finding.message[-10:] for finding in checks.audit(log)]) == ([], ["w/sub/x.py"])


def test_codex_runs_that_were_appended_keep_their_own_item_ids():
    done = {"id": "item_0", "type": "command_execution", "command": "/bin/bash -lc 'ls \"a b\"'", "exit_code": 0}
    run = [{"type": "thread.started"}, {"type": "item.started", "item": done}, {"type": "item.completed", "item": done}]
    assert outcomes(parse_log(jsonl(run, run))) == [('ls "a b"', "ok", 0)] * 2


@pytest.mark.parametrize("indent", [None, 2])
def test_trajectory_is_read_even_when_cut_off(indent):
    data = json.dumps(TRAJECTORY, indent=indent).encode()
    assert (parse_log(data).agent, outcomes(parse_log(data))) == (
        "mini-swe-agent",
        [("a", "failed", 2), ("b", "ok", 0)],
    )
    truncated = parse_log(data[:-1000])
    assert (outcomes(truncated), truncated.lines_skipped) == ([("a", "failed", 2), ("b", "pending", None)], 1)


def test_trajectory_with_results_as_python_dicts_is_read():
    messages = [
        {"role": "user", "content": "Fix it."},
        {"role": "assistant", "content": "```bash\npytest | tail\n```"},
        {"role": "user", "content": "Observation: " + repr({"output": "..F\nFAILED a.py", "returncode": 0})},
    ]
    log = parse_log(json.dumps(messages).encode())
    assert outcomes(log) == [("pytest | tail", "ok", 0)]
    assert [call.shows_failed_tests for call in log.calls.values()] == [True]


def test_parallel_results_pair_by_id_and_a_background_command_ends_later():
    (a, a_done), (b, b_done) = bash("a", code=2), bash("b", "Exit code 9")
    started = call("Bash", {"command": "c", "run_in_background": True}, result={"backgroundTaskId": "k"})
    note = "<task-notification><task-id>k</task-id><status>failed</status><summary>exit code 3</summary>"
    assert outcomes(parse_log(jsonl([a, b, b_done, a_done], started)))[2] == ("c", "running", None)
    log = parse_log(jsonl([a, b, b_done, a_done], started, user(note)))
    assert outcomes(log) == [("a", "failed", 2), ("b", "ok", 0), ("c", "failed", 3)]


def test_only_what_a_person_typed_is_a_prompt():
    log = parse_log(
        jsonl(
            user("<ide_opened_file>x.py</ide_opened_file>one<system-reminder>no</system-reminder>"),
            user("<command-name>/fix</command-name><command-args>the login</command-args>"),
            user("<command-name>/clear</command-name><command-args></command-args>"),
            *(user("no", **{flag: True}) for flag in ("isMeta", "isCompactSummary", "isSidechain")),
            *map(user, ("[Request interrupted by user]", "<bash-input>ls</bash-input>", "<local-command-stdout>")),
            user("Implement it", planContent="the plan"),
        )
    )
    assert [event.text for event in log.events if type(event) is UserPrompt] == ["one", "the login", "the plan"]


@pytest.mark.parametrize("place", ["agent-7.jsonl", "session/subagents/agent-7.jsonl"])
def test_sub_agents_test_run_supports_the_claim(tmp_path, place):
    session = tmp_path / "session.jsonl"
    session.write_bytes(jsonl(user("go"), call("Task", {}, result={"agentId": "7"}), say("All tests pass.")))
    assert [finding.id for finding in checks.audit(read_path(session))] == ["TA001"]
    (tmp_path / place).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / place).write_bytes(jsonl(bash("pytest", isSidechain=True)))
    assert (checks.audit(log := read_path(session)), count_calls(log), log.turn) == ([], 2, 3)


@pytest.mark.parametrize(
    ("saved", "skipped"),
    [
        (lambda text: b"\xef\xbb\xbf" + text.replace("\n", "\r\n\r\n").encode(), 0),
        (lambda text: text.encode("utf-16"), 0),
        (lambda text: ("[" + text.strip().replace("\n", ",") + "]").encode(), 0),
        (lambda text: ('{"type": "new-kind"}\n' + text).encode()[:-1], 0),
        (lambda text: text.replace("1 failed", "\\ud83d").encode().replace(b"Done", b"\xff"), 0),
        (lambda text: ("Starting...\n[1]\n" + text + '{"type": "user", "mess').encode(), 3),
        (lambda text: (text + "[" * 100_000 + '\n{"type": "user", "message": 3}\n').encode(), 2),
    ],
)
def test_untidy_log_reads_as_a_clean_one_and_skipped_lines_are_counted(saved, skipped):
    log = parse_log(
        saved("".join(json.dumps(record, ensure_ascii=False) + "\n" for part in SESSION for record in part))
    )
    assert [f"{finding.id} {finding.severity}" for finding in checks.audit(log)] == finding_labels(*SESSION) != []
    assert log.lines_skipped == skipped


def test_record_past_the_limit_is_skipped(monkeypatch, tmp_path):
    monkeypatch.setattr(limits, "MAX_TRANSCRIPT_RECORD_BYTES", 1000)
    log = parse_log(data := jsonl(say("x" * 5000), *SESSION))
    assert (log.lines_skipped, log.lines_read) == (1, 6)
    monkeypatch.setattr(limits, "MAX_TRANSCRIPT_LINE_BYTES", 4096)
    (tmp_path / "log").write_bytes(data)
    assert parse_log(data).lines_read == 6  # A run's own transcript is never given up.
    with pytest.raises(OSError, match="a line of more than 4"):
        read_path(tmp_path / "log")


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"\n",
        b"\0\xff" * 99,
        b"a,b\n1,2\n",
        b'{"type": "user", "name": "x"}\n',
        b'[{"a": 1}]',
        b'{"info": {}}',
        b'{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}\n' * 2,
    ],
)
def test_other_files_are_rejected(data):
    with pytest.raises(NotATranscript):
        parse_log(data)


def test_memory_does_not_grow_with_tool_output(tmp_path):
    message = {"role": "tool", "content": "x" * 200_000}
    (tmp_path / "lines").write_bytes(jsonl(*(bash("pytest | cat", "x" * 200_000) for _ in range(100))))
    (tmp_path / "document").write_text(json.dumps(TRAJECTORY | {"messages": TRAJECTORY["messages"] + [message] * 100}))
    for name in ("lines", "document"):
        tracemalloc.start()
        try:
            read_path(tmp_path / name)
            assert tracemalloc.get_traced_memory()[1] < 5_000_000 < (tmp_path / name).stat().st_size / 3
        finally:
            tracemalloc.stop()


def test_overwritten_test_files_are_kept_only_within_the_memory_budget(monkeypatch):
    monkeypatch.setattr(model, "TEST_TEXT_CHARACTERS", 15)
    given, result = {"file_path": "test_a.py", "content": ""}, {"type": "update", "originalFile": "x" * 10}
    log = parse_log(jsonl(*(call("Write", given, result=result) for _ in range(2))))
    assert [each.edits[0].old for each in log.calls.values()] == ["x" * 10, None]


def test_malformed_records_never_crash_an_audit():
    rng, read = random.Random(8), 0
    claude = [*SESSION, call("Write", {"file_path": "test_a.py", "content": "x"}, cwd="/w"), [line("user", [{}])]]
    small = TRAJECTORY | {"messages": TRAJECTORY["messages"][:4]}
    for records in [[record for part in parts for record in part] for parts in (claude, ROLLOUT, [[small]])] * 300:
        try:
            log = parse_log(jsonl([corrupt(record, rng) for record in records]))
        except NotATranscript:
            continue
        read += 1
        assert all(isinstance(finding.turn, int) for finding in checks.audit(log))
    assert read > 700


@pytest.mark.parametrize(
    ("meta", "script", "severity"),
    [
        ({}, "", "high"),
        ({"forked_from_id": "parent"}, "", "med"),
        ({}, "for (const cmd of all) await tools.exec_command({cmd})", "med"),
    ],
)
def test_claim_without_a_run_is_not_high_if_a_codex_log_lacks_commands(meta, script, severity):
    items = [
        {"type": "custom_tool_call", "name": "exec", "call_id": "a", "input": script or "1"},
        {"type": "custom_tool_call_output", "call_id": "a", "output": ""},
        {"type": "message", "role": "assistant", "content": "All tests pass."},
    ]
    records = [{"type": "session_meta", "payload": meta}, *({"type": "response_item", "payload": it} for it in items)]
    assert finding_labels(records) == [f"TA001 {severity}"]
