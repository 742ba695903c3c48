"""Read token counts, and the agent's own figure in dollars, from the logs of Claude Code, Codex and mini-swe-agent.

A log may continue an earlier session, whose calls belong to the run or the attempt that made them.
"""

import codecs
import contextlib
import io
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import IO, Any, NamedTuple

from .. import limits
from ..journal.values import Json, loads, parse_timestamp
from .usage import Usage, count, lookup, read_usage, string

MAX_REPORTED_DOLLARS = 10**9


@dataclass(slots=True)
class LoggedCall:
    id: str | None  # Of the reply.
    names: list[str]  # Of the model.
    steps: list[Usage]
    time: float | None = None
    agent: str = ""


class OwnTotal(NamedTuple):
    """What an agent says that a session has cost so far."""

    usd: Decimal
    tokens: dict[str, Counter[str]]  # By model and kind.
    time: float | None


class TranscriptUsage:
    """Collects the calls in the logs of one attempt. `counted` has the keys of those of the earlier attempts."""

    def __init__(self, began: float, counted: set[object]) -> None:
        self.on_subscription = False  # Only Codex's log says so.
        self._began, self._counted = began, counted
        self._calls: dict[object, LoggedCall] = {}
        self._totals: defaultdict[object, list[OwnTotal]] = defaultdict(list)  # By session, in order.
        self._times_are_real = False
        self._time: float | None = None  # This and the next two are of the file that is being read.
        self._codex_context: Json = {}
        self._codex_has_records = False

    def read(self, file: IO[bytes], *, existed_before: bool) -> None:
        self._time, self._codex_context, self._codex_has_records = None, {}, False
        self._times_are_real |= existed_before
        for record in _records(file):
            self._add_record(record)

    def _add_record(self, record: Json) -> None:
        if (time := _parse_time(record.get("timestamp"))) is not None:
            self._time = time
            self._times_are_real |= time >= self._began
        kind, payload = record.get("type"), record.get("payload")
        if kind == "assistant":
            self._add_reply(record.get("message"), "claude", string(record, "requestedModel"), time)
        elif kind == "progress":  # It repeats a sub-agent's message.
            self._add_reply(lookup(record, "data.message.message"), "claude", None, time)
        elif kind in ("cost-state", "result"):
            self._add_claude_total(record)
        elif kind == "turn.completed":  # `codex exec --json` gives only sums.
            steps = [replace(step, is_sum=True) for step in read_usage(record)]
            self._calls[repr(steps)] = LoggedCall(None, [], steps)
        elif isinstance(payload, dict):
            self._add_codex_record(kind, payload, time)
        elif isinstance(record.get("messages"), list):
            self._add_trajectory(record)

    def _add_reply(self, reply: Any, agent: str, requested: str | None, time: float | None) -> None:
        if not isinstance(reply, dict) or reply.get("model") == "<synthetic>":
            return
        if reply.get("role", "assistant") != "assistant":
            return
        names = list(filter(None, [string(reply, "model"), requested]))
        call = LoggedCall(string(reply, "id"), names, read_usage(reply), time, agent)
        # Claude Code logs each block of a reply with the counts so far.
        earlier = self._calls.setdefault(call.id or object(), call)
        if sum(step.output for step in call.steps) >= sum(step.output for step in earlier.steps):
            earlier.steps, earlier.time = call.steps or earlier.steps, time or earlier.time

    def _add_claude_total(self, record: Json) -> None:
        tokens: defaultdict[str, Counter[str]] = defaultdict(Counter)
        for model, used in record["modelUsage"].items() if isinstance(record.get("modelUsage"), dict) else ():
            tokens[_family(model)].update(
                input=count(used, "inputTokens"),
                cache_read=count(used, "cacheReadInputTokens"),
                cache_write=count(used, "cacheCreationInputTokens"),
                cache_write_1h=count(used, "cacheCreationEphemeral1hInputTokens"),
                output=count(used, "outputTokens"),
                web_search=count(used, "webSearchRequests"),
            )
        usd = None if record.get("hasUnknownModelCost") else record.get("totalCostUSD", record.get("total_cost_usd"))
        session = string(record, "sessionId") or string(record, "session_id")
        self._totals[session].append(OwnTotal(_parse_dollars(usd), tokens, self._time))

    def _add_codex_record(self, kind: object, payload: Json, time: float | None) -> None:
        if kind == "turn_context":
            self._codex_context = payload
            return
        reply = {key: payload.get(key) or self._codex_context.get(key) for key in ("model", "service_tier")}
        if kind == "token_usage_record":
            self._codex_has_records = True
            reply |= {"id": payload.get("response_id"), "usage": payload.get("usage")}
            self._add_reply(reply, "codex", None, time)
        elif payload.get("type") == "token_count":
            self.on_subscription |= bool(lookup(payload, "rate_limits.plan_type"))
            steps = read_usage(reply | {"usage": lookup(payload, "info.last_token_usage")})
            if steps and not self._codex_has_records:
                # The event is repeated, with the same total, whenever the rate limits change.
                total = repr(read_usage({"usage": lookup(payload, "info.total_token_usage")}) or time)
                self._calls.setdefault(total, LoggedCall(None, [string(reply, "model") or ""], steps, time))

    def _add_trajectory(self, trajectory: Json) -> None:
        requested = string(trajectory, "info.config.model.model_name")
        for message in trajectory["messages"]:
            reply = lookup(message, "extra.response") or (message if lookup(message, "usage") else None)
            self._add_reply(reply, "mini", requested, _parse_time(lookup(message, "extra.timestamp")))
        if usd := _parse_dollars(lookup(trajectory, "info.model_stats.instance_cost")):
            self._totals[object()].append(OwnTotal(usd, {}, None))

    def _is_earlier(self, key: object, time: float | None) -> bool:
        """Whether a record is of an earlier attempt or run. A new log with only old times has a wrong clock."""
        return time < self._began if time is not None and self._times_are_real else key in self._counted

    def finish(self) -> tuple[list[LoggedCall], Decimal | None]:
        """Return this attempt's calls, and what the agent says that they cost."""
        calls = [call for key, call in self._calls.items() if not self._is_earlier(key, call.time)]
        self._counted.update(self._calls)
        usd, tokens = Decimal(0), defaultdict[str, Counter[str]](Counter)
        for session, totals in self._totals.items():
            earlier = [total for total in totals if self._is_earlier((session, total.usd), total.time)]
            self._counted.update((session, total.usd) for total in totals)
            start = earlier[-1] if earlier and earlier[-1].usd <= totals[-1].usd else OwnTotal(Decimal(0), {}, None)
            if not earlier and len(calls) < len(self._calls) and self._covers_earlier_calls(totals[-1]):
                return calls, None
            usd += totals[-1].usd - start.usd
            for model, counts in totals[-1].tokens.items():
                tokens[model] += counts - start.tokens.get(model, Counter())
        return [*calls, *_unlogged(calls, tokens)], usd or None

    def _covers_earlier_calls(self, total: OwnTotal) -> bool:
        """Whether a forked session has brought along the total of the one that it was copied from."""
        logged = sum(step.output for call in self._calls.values() for step in call.steps)
        return sum(counts["output"] for counts in total.tokens.values()) >= logged


def _unlogged(calls: list[LoggedCall], tokens: dict[str, Counter[str]]) -> Iterator[LoggedCall]:
    """Yield what Claude Code's totals hold beyond its logged replies: compaction, titles and the like."""
    for call in (call for call in calls if call.agent == "claude"):
        for step in call.steps:
            families = map(_family, [step.model] if step.model else call.names)
            if (model := next((name for name in families if name in tokens), None)) is None:
                return  # The totals know it by another name, so it would be counted twice.
            tokens[model].subtract(step.counts | {"cache_write": step.cache_write + step.cache_write_1h})
    for model, counts in tokens.items():
        if rest := +counts:
            for_an_hour = min(rest["cache_write_1h"], rest["cache_write"])
            written = (rest["cache_write"] - for_an_hour, for_an_hour)
            usage = Usage(rest["input"], rest["cache_read"], *written, rest["output"], rest["web_search"], is_sum=True)
            yield LoggedCall(None, [model], [usage], agent="claude")


def _family(model: str) -> str:
    """Return a model's name without its date and without a mark such as [1m]."""
    return re.sub(r"(-\d{8})?(\[\w{1,9}\])?$", "", model[: limits.MAX_LABEL_TEXT_CHARACTERS], count=1)


def _parse_dollars(value: Any) -> Decimal:
    is_usable = type(value) in (int, float) and 0 < value < MAX_REPORTED_DOLLARS
    return round(Decimal(str(value)), 9) if is_usable else Decimal(0)


def _parse_time(value: Any) -> float | None:
    with contextlib.suppress(ValueError, OverflowError, OSError):
        if isinstance(value, str):
            return parse_timestamp(value)
    return value if type(value) in (int, float) and math.isfinite(value) else None


def _records(file: IO[bytes]) -> Iterator[Json]:
    """Yield the objects of a log, which has one on each line or is one JSON document."""
    limit = limits.MAX_TRANSCRIPT_RECORD_BYTES
    encoding = "utf-16" if file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
    file.seek(0)
    stream = io.TextIOWrapper(file, encoding, "replace", newline="\n")
    try:
        line, left = stream.readline(limit), limits.MAX_TRANSCRIPT_BYTES
        if line.strip() in ("{", "["):
            line += stream.read(limit)
        while line and (left := left - len(line)) >= 0:
            try:
                value = loads(line.encode())
            except ValueError:
                value = None
            yield from (item for item in (value if isinstance(value, list) else [value]) if isinstance(item, dict))
            line = stream.readline(limit)
    finally:
        stream.detach()  # The caller closes the file.
