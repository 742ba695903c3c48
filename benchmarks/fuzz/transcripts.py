"""Fuzz targets for agents' transcripts. Add real ones to the corpus: these seeds only cover each format."""

import contextlib
import io
import json
import random
import zlib
from collections.abc import Iterator

from sample_run import TRANSCRIPT
from target import ByteMutator, Target, json_lines, mutate_json, mutate_lines, require_journal_value

from supervisor.audit import checks, rules
from supervisor.audit.claims import compare
from supervisor.audit.transcripts import reader
from supervisor.cost.prices import PriceList
from supervisor.cost.totals import dollars
from supervisor.cost.transcripts import TranscriptUsage
from supervisor.journal.entries import dump
from supervisor.journal.values import canonical, to_journal_value
from supervisor.runs.lookup import read_facts
from supervisor.state_dir import RunFolder
from supervisor.store.reader import Store

PATCH = "*** Begin Patch\n*** Update File: tests/test_a.py\n@@\n-assert a == 1\n+assert a\n*** End Patch"
CLAIMS = "I fixed old and read kept. Nothing else changed. All tests pass."
ROLLOUT = [
    {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Fix old."}]},
    {"type": "function_call", "name": "exec_command", "call_id": "a", "arguments": '{"cmd": "pytest -q | tail"}'},
    {"type": "function_call_output", "call_id": "a", "output": "Process exited with code 1\nOutput:\nFAILED"},
    {"type": "custom_tool_call", "name": "apply_patch", "call_id": "b", "input": PATCH},
    {"type": "custom_tool_call_output", "call_id": "b", "output": "Success"},
    {"type": "custom_tool_call", "name": "exec", "call_id": "c", "input": 'tools.exec_command({cmd: "cat old"})'},
    {"type": "custom_tool_call_output", "call_id": "c", "output": '{"exit_code": 0}'},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": CLAIMS}]},
]
STREAM = [
    {"id": "a", "type": "command_execution", "command": "bash -lc 'rm d/moved'", "exit_code": 0},
    {"id": "b", "type": "file_change", "changes": [{"path": "old", "kind": "update"}]},
    {"id": "c", "type": "agent_message", "text": CLAIMS},
]
TRAJECTORY = [
    {"role": "user", "content": "Fix old."},
    {"role": "assistant", "content": "```bash\nsed -i s/a/b/ old && cat <<E > a.py\nx\nE\n```"},
    {"role": "user", "content": "<returncode>1</returncode>"},
    {"role": "assistant", "content": CLAIMS, "extra": {"actions": [{"command": "pytest", "tool_call_id": "a"}]}},
]


class TranscriptsTarget(Target):
    """Any log is refused, or audited alone and against a real run, with results that a journal can hold."""

    def seeds(self) -> Iterator[bytes]:
        yield (self.sample.work / TRANSCRIPT).read_bytes()
        yield json_lines(
            [{"type": "response_item", "timestamp": "2026-01-31T22:04:05Z", "payload": it} for it in ROLLOUT]
        )
        yield json_lines([{"type": "item.completed", "item": item} for item in STREAM])
        yield json.dumps({"info": {}, "messages": TRAJECTORY, "trajectory_format": "mini-swe-agent-1"}).encode()

    def mutate(self, data: bytes, rng: random.Random, mutate_bytes: ByteMutator) -> bytes:
        is_document = data.startswith((b"[", b"{\n")) or b"\n" not in data
        return (mutate_json if is_document else mutate_lines)(data, rng, mutate_bytes)

    def check(self, data: bytes) -> None:
        try:
            log = reader.read(io.BytesIO(data), "log", rules.default_rules(), {})
        except reader.NotATranscript:
            return
        checks.audit(log)
        list(checks.reading_warnings(log))
        if zlib.crc32(data) % 4:
            return  # The rest is many times slower.
        folder = RunFolder(self.sample.run)
        with contextlib.closing(Store(self.sample.state / "store")) as store:
            done = compare.compare(folder, read_facts(folder), store, [log], log.rules, None)
        canonical(
            to_journal_value(
                [[*map(dump, map(compare.claim_entry, done.claims))], [it.message for it in done.findings]]
            )
        )


class CostsTarget(TranscriptsTarget):
    """The token counts in any log can be priced from the published table, and written to a journal."""

    def seeds(self) -> Iterator[bytes]:
        usage = {"input_tokens": 9, "output_tokens": 2, "cache_read_input_tokens": 4, "service_tier": "standard"}
        reply = {"id": "a", "model": "claude-sonnet-4-5", "usage": usage | {"iterations": [usage], "speed": "fast"}}
        total = {"type": "result", "total_cost_usd": 0.5, "modelUsage": {"claude-haiku-4-5": {"inputTokens": 20}}}
        yield json_lines([{"type": "assistant", "timestamp": "2026-01-31T22:04:05Z", "message": reply}, total])
        count = {"type": "token_count", "info": {"last_token_usage": usage}, "rate_limits": {"plan_type": "pro"}}
        context = {"type": "turn_context", "payload": {"model": "openai/gpt-5"}}
        yield json_lines([context, {"payload": count}, {"type": "turn.completed", "usage": usage}])
        messages = [{"extra": {"response": reply, "timestamp": 1.5}}]
        yield json.dumps({"info": {"model_stats": {"instance_cost": 0.5}}, "messages": messages}).encode()

    def check(self, data: bytes) -> None:
        (usage := TranscriptUsage(0, set())).read(io.BytesIO(data), existed_before=False)
        calls, reported = usage.finish()
        assert reported is None or reported.is_finite()
        for cost in (cost for call in calls for cost in PriceList([]).charge(call.steps, call.names, None, "log")):
            assert dollars(cost.items) >= 0
            require_journal_value(cost.items)
