import io
import json
import random
from decimal import Decimal

from supervisor.cost.transcripts import TranscriptUsage
from supervisor.journal.values import parse_timestamp

OLD, NEW = "2026-01-01T00:00:00.000Z", "2026-01-03T00:00:00.000Z"
BEGAN = parse_timestamp("2026-01-02T00:00:00Z")


def reply(id, output, time=NEW):
    message = {"id": id, "model": "m-20250101", "usage": {"input_tokens": 1, "output_tokens": output}}
    return {"type": "assistant", "timestamp": time, "message": message}


def total(usd, calls, output, **others):
    used = {"m[1m]": {"inputTokens": calls, "outputTokens": output}, **others}
    return {"type": "cost-state", "sessionId": "s", "totalCostUSD": usd, "modelUsage": used}


def codex(kind, time=NEW, **payload):
    return {"type": kind, "timestamp": time, "payload": payload}


def token_count(output, so_far, time=NEW):
    info = {"last_token_usage": {"output_tokens": output}, "total_token_usage": {"output_tokens": so_far}}
    return codex("event_msg", time, type="token_count", info=info)


MINI = {
    "info": {"model_stats": {"instance_cost": 0.5}},
    "messages": [
        {"role": "user"},
        {"extra": {"response": {"id": "a", "model": "m", "usage": {"completion_tokens": 4}}}},
    ],
}


def read(*logs, counted=None, existed_before=False):
    """Return the output tokens of each call that is counted, and the agent's own figure."""
    usage = TranscriptUsage(BEGAN, set() if counted is None else counted)
    for log in logs:
        data = log if isinstance(log, bytes) else "\n".join(map(json.dumps, log)).encode()
        usage.read(io.BytesIO(data), existed_before=existed_before)
    calls, reported = usage.finish()
    return [sum(step.output for step in call.steps) for call in calls], reported


def test_claude_reply_counts_once_however_often_it_is_logged():
    progress = {"type": "progress", "data": {"message": reply("b", 7)}}
    assert read([reply("a", 1), reply("a", 5), progress, total(2, 2, 12)], [reply("b", 7)]) == ([5, 7], 2)


def test_calls_that_only_claudes_total_shows_are_added():
    assert read([reply("a", 5), total(2, 2, 8, haiku={"outputTokens": 9})]) == ([5, 3, 9], 2)
    assert read([reply("a", 5), total(2, 1, 5) | {"modelUsage": {"alias": {"outputTokens": 5}}}]) == ([5], 2)


def test_resumed_or_forked_session_costs_only_its_new_calls():
    assert read([reply("a", 5, OLD), total(2, 1, 5), reply("b", 7), total(3, 2, 12)]) == ([7], 1)
    assert read([reply("a", 5, OLD), reply("b", 7), total(3, 2, 12)]) == ([7], None)
    assert read([reply("a", 5, OLD), total(2, 1, 5)], existed_before=True) == ([], None)
    assert read([reply("a", 5, OLD)]) == ([5], None)
    counted = set()
    assert read([reply("a", 5, None)], counted=counted) == ([5], None)
    assert read([reply("a", 5, None), reply("b", 7, None)], counted=counted) == ([7], None)


def test_codex_counts_each_call_once():
    assert read([token_count(3, 3, OLD), token_count(3, 3), token_count(5, 8), token_count(5, 8)]) == ([5], None)
    record = codex("token_usage_record", response_id="r", model="m", usage={"output_tokens": 5})
    assert read([record, token_count(5, 5)]) == ([5], None)


def test_document_is_read_in_any_layout():
    for data in (json.dumps(MINI).encode(), json.dumps(MINI, indent=2).encode(), json.dumps(MINI).encode("utf-16")):
        assert read(data) == ([4], Decimal("0.5"))
    assert read(json.dumps([reply("a", 5)], indent=1).encode()) == ([5], None)


def test_damaged_records_never_raise():
    rng = random.Random(2)

    def damage(value):
        if rng.random() < 0.08:
            return rng.choice([None, -1, 1e300, 2**70, "", "0000-00", "9999-12-31T23:59:59", [], {}, [[]], True])
        if isinstance(value, list):
            return list(map(damage, value))
        return {key: damage(item) for key, item in value.items()} if isinstance(value, dict) else value

    log = [reply("a", 5, OLD), total(1, 1, 5), reply("b", 5), total(2, 3, 20), token_count(1, 1), MINI]
    log.append(codex("turn_context", model="m"))
    for _ in range(500):
        outputs, reported = read(list(map(damage, rng.sample(log, len(log)))))
        assert min(outputs, default=0) >= 0 and (reported is None or reported > 0)
