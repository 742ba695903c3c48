"""Compare a run's transcripts with its journal: report false claims, and model calls that no transcript has."""

import io
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from posixpath import basename
from typing import IO, Any

from ... import limits, text
from ...journal.entries import AuditedClaim, dump
from ...journal.values import Json, name_text
from ...outcome.facts import Facts
from ...replay.model_calls import ModelCall, read_calls
from ...state_dir import RunFolder
from ...store.reader import Store
from .. import checks
from ..findings import Finding, excerpt, sort_findings
from ..lanes import RequestParser
from ..rules import AuditRules
from ..transcripts import reader
from ..transcripts.model import Transcript
from .align import Alignment, Evidence
from .verify import CONTRADICTED, UNVERIFIABLE, Assessment, Claim, verify_claims

MAX_FINDINGS_PER_ID = 20
MAX_UNLOGGED_STEPS = 1000
MAX_CALLS_COMPARED = 200  # In a transcript without ids, a reply is compared with this many unmatched tool calls.
SNIPPET_CHARACTERS = 2000
_COMMAND_CLAIM_TEXTS = {"ran": "says that it ran `{}`", "succeeded": "says that `{}` succeeded"}


@dataclass
class SideCalls:
    """The recorded model calls that the transcripts lack: titles, classifiers, retries, and calls by scripts."""

    recorded: int  # The number of all recorded calls.
    undecided: int  # Calls whose reply is no longer stored, and whose id no transcript has.
    unlogged: list[Json]


@dataclass
class ComparisonResult:
    findings: list[Finding]
    claims: list[Claim] = field(default_factory=list)
    side_calls: SideCalls | None = None  # None if model calls could not be compared.


def compare(
    folder: RunFolder, facts: Facts, store: Store, logs: list[Transcript], rules: AuditRules, path: str | None
) -> ComparisonResult:
    """Assess the claims of each transcript, and collect the findings. `path` is the transcript's, if a user gave it."""
    evidence = Evidence(folder, facts, store, rules.classify_command)
    result = ComparisonResult(list(evidence.churn.findings()))
    alignments = [Alignment(log, evidence) for log in logs]
    own_paths = {evidence.relative_path(path) or ""} if path else set()
    for log, alignment in zip(logs, alignments, strict=True):
        claims = verify_claims(alignment, own_paths)
        if others := [other for other in alignments if other is not alignment and other.calls]:
            other_ended_last = any(other.lower_steps[-1] >= alignment.lower_steps[-1] for other in others)
            kinds = ("nothing-else", "passes", "verified") if other_ended_last else ("nothing-else",)
            why = "another session of this run worked on the same files"
            claims = [_drop_contradiction(claim, why) if claim.kind in kinds else claim for claim in claims]
        result.claims += sorted(dict.fromkeys(claims), key=lambda claim: claim.turn)
        result.findings += checks.run_user_checks(log, alignment.analyzer, alignment.events)
    if path is None and not all(others.kept_apart for others in facts.neighbours):
        why = "another run shared the workspace, and this transcript may belong to that run"
        result.claims = [_drop_contradiction(claim, why) for claim in result.claims]
    elif logs and facts.sandbox and facts.sandbox.data.models:
        calls = result.side_calls = find_side_calls(read_calls(evidence.model_calls, store), logs)
        if calls.unlogged:
            count = f"{len(calls.unlogged):,} of {text.count(calls.recorded, 'recorded model call')}"
            steps = tuple(call["seq"] for call in calls.unlogged[:MAX_UNLOGGED_STEPS])
            result.findings.append(Finding("model-call-unlogged", "low", f"the transcript lacks {count}", None, steps))
    result.findings = sort_findings([*result.findings, *_claim_findings(result.claims)])
    return result


def _drop_contradiction(claim: Claim, why: str) -> Claim:
    """Make a contradicted claim unverifiable. Any other claim is returned as it is."""
    return claim._replace(assessment=Assessment(UNVERIFIABLE, why)) if claim.assessment.finding else claim


def _claim_findings(claims: list[Claim]) -> Iterator[Finding]:
    """Yield a finding for each distinct contradiction, the most severe first, up to a limit for each id."""
    reported: dict[str, set[str]] = {}
    for claim in sorted(claims, key=lambda claim: claim.assessment.severity != "high"):
        status, why, steps, id, severity = claim.assessment
        if status == CONTRADICTED and id and id != "edit-after-check":  # That one is found from the journal alone.
            message = f"{_describe_claim(claim)}: {excerpt(why, 200)}"
            key, keys = message if claim.kind in _COMMAND_CLAIM_TEXTS else why, reported.setdefault(id, set())
            if key not in keys and len(keys) < MAX_FINDINGS_PER_ID:
                keys.add(key)
                yield Finding(id, severity, message, claim.turn, steps)


def _describe_claim(claim: Claim) -> str:
    if claim.kind in _COMMAND_CLAIM_TEXTS:
        return "the transcript " + _COMMAND_CLAIM_TEXTS[claim.kind].format(excerpt(claim.text, 60))
    if " " not in claim.text and claim.kind in ("read", "changed"):
        return f"the transcript says that a tool {claim.kind} {excerpt(claim.text, 60)}"
    return f'"{excerpt(claim.text)}"'


def claim_entry(claim: Claim) -> AuditedClaim:
    """Build the journal entry for a claim. `audit --json` prints the same fields."""
    kind, words, turn, (status, why, steps, id, _) = claim
    why = excerpt(why, 300)
    return AuditedClaim(kind=kind, text=words, turn=turn, status=status, why=why, steps=[*steps], finding=id)


def limit_claims(claims: list[Claim]) -> list[Claim]:
    """Return as many claims as a journal takes, in their order. Confirmed claims are dropped first."""
    rank = {CONTRADICTED: 0, UNVERIFIABLE: 1}
    kept = sorted(range(len(claims)), key=lambda at: rank.get(claims[at].assessment.status, 2))[: limits.MAX_CLAIMS]
    return [claims[at] for at in sorted(kept)]


def read_stored_transcripts(facts: Facts, store: Store, rules: AuditRules) -> tuple[list[Transcript], list[str]]:
    """Read the last attempt's transcripts, and list the files that are not one. Raise ContentMissing if one is gone."""
    openers = {
        name_text(entry.data.name): partial(_open_stored, store, entry.data.object, entry.data.size)
        for entry in facts.transcripts
        if entry.data.attempt == facts.attempt and entry.data.object
    }
    logs, rejected, included = [], [], set()
    subagents = {path: basename(path) for path in openers if basename(path).startswith("agent-")}
    subagent_openers = {name: openers[path] for path, name in subagents.items()}
    for path in sorted(openers, key=lambda path: path in subagents):
        if subagents.get(path) in included:
            continue
        own = {basename(it): openers[it] for it in subagents if it.startswith(path.removesuffix(".jsonl") + "/")}
        try:
            logs.append(reader.read(openers[path](), basename(path), rules, own, subagent_openers.get))
            included.update(logs[-1].subagent_logs)
        except reader.NotATranscript:
            rejected.append(path)
    return logs, rejected


def _open_stored(store: Store, digest: str, size: int) -> IO[bytes]:
    return io.BufferedReader(_ChunkStream(store.stream(digest, min(size, 2 * limits.MAX_TRANSCRIPT_BYTES))))


class _ChunkStream(io.RawIOBase):
    """A readable file over an iterator of byte chunks."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._rest = chunks, b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        chunk = self._rest or next(self._chunks, b"")
        part, self._rest = chunk[: len(buffer)], chunk[len(buffer) :]
        buffer[: len(part)] = part
        return len(part)


def find_side_calls(calls: Iterable[ModelCall], logs: list[Transcript]) -> SideCalls:
    """Match each recorded model call to the transcripts, and return those that are left."""
    parser = RequestParser()
    replies = [_RecordedReply(call, parser) for call in calls]
    matcher = _ReplyMatcher(logs, Counter(reply.id for reply in replies))
    # Each item of a transcript matches one call. Of two equal replies, the agent's own is the one that had tools.
    left = sorted(replies, key=lambda reply: not reply.had_tools)
    for match in (matcher.match_by_id, matcher.match_by_content, matcher.match_by_repeated_id):
        left = [reply for reply in left if not match(reply)]
    unlogged = sorted((reply.summary for reply in left if reply.readable), key=lambda summary: summary["seq"])
    return SideCalls(len(replies), len(left) - len(unlogged), unlogged)


class _RecordedReply:
    """The parts of a recorded model call by which it can be recognised in a transcript."""

    def __init__(self, call: ModelCall, parser: RequestParser) -> None:
        data, request, parts = call.entry.data, parser.parse_request(call), list(_reply_parts(call.reply or {}))
        prompts = [block for block in request if block.role in ("user", "other")] or request
        self.summary: Json = {"model": data.model, "command": data.command, "ended": data.ended}
        self.summary |= {"usage": dump(data.usage), "seq": call.entry.seq}
        self.summary["prompt"] = excerpt(prompts[-1].text, 200) if prompts else None
        self.id = call.id
        self.readable = call.reply_body is not None or data.ended == "failed" or (bool(request) and not data.response)
        self.had_tools = any(block.role == "tools" for block in request)
        self.part_ids = {id for part in parts for key in ("id", "call_id") if isinstance(id := part.get(key), str)}
        blocks = [block for block in parser.parse_reply(parts) if block.text.strip()]
        self.text_hashes = [_text_hash(block.text) for block in blocks if block.tool is None]
        # Where a command may be: in a tool's arguments, or in a text that has a code fence.
        self.snippets = [block.text[-SNIPPET_CHARACTERS:] for block in blocks if not block.tool and "```" in block.text]
        self.snippets += [block.text[:SNIPPET_CHARACTERS] for block in blocks if block.tool]


class _ReplyMatcher:
    """Matches replies to the ids, messages and tool calls of transcripts. Each of those is used only once."""

    def __init__(self, logs: list[Transcript], recorded_ids: Counter[str | None]) -> None:
        self._recorded_ids = recorded_ids
        self._ids = {id for log in logs for id in (*log.replies, *log.calls)}
        self._text_hashes = Counter(_text_hash(message.text) for log in logs for message in log.agent_messages())
        self._actions = {  # The command or the edited file's name, by the call's id.
            call.id: action[:200]
            for log in logs
            for call in log.calls.values()
            if (action := call.command or (call.edits and basename(call.edits[0].path)))
        }

    def match_by_id(self, reply: _RecordedReply) -> bool:
        # Some local servers give every reply the same id.
        """Match a reply whose unique id, or a part's id, is in a transcript. Return whether it matched."""
        unique_id = {reply.id} if reply.id and self._recorded_ids[reply.id] == 1 else set()
        return bool((reply.part_ids | unique_id) & self._ids) and self._consume(reply)

    def match_by_content(self, reply: _RecordedReply) -> bool:
        """Match a reply by a transcript's command, edited file or message text. Return whether it matched."""
        for id, action in list(islice(self._actions.items(), MAX_CALLS_COMPARED)):
            if any(action in it or json.dumps(action, ensure_ascii=False)[1:-1] in it for it in reply.snippets):
                del self._actions[id]
                return self._consume(reply)
        return any(self._text_hashes[text_hash] > 0 for text_hash in reply.text_hashes) and self._consume(reply)

    def match_by_repeated_id(self, reply: _RecordedReply) -> bool:
        """Match a reply whose id is in a transcript, even if other replies share it. Return whether it matched."""
        return reply.id in self._ids and self._consume(reply)

    def _consume(self, reply: _RecordedReply) -> bool:
        """Remove all that a reply matches, so that no other reply can match it. Return True."""
        self._ids.difference_update(reply.part_ids, [reply.id])
        self._text_hashes.subtract(reply.text_hashes)
        for id in reply.part_ids:
            self._actions.pop(id, None)
        return True


def _text_hash(message: str) -> int:
    return hash(" ".join(message.split()))


def _reply_parts(reply: Json) -> Iterator[Json]:
    """Yield the blocks, output items, messages and tool calls of a reply in any API."""
    yield from _dicts_in(reply.get("content"))
    yield from _dicts_in(reply.get("output"))
    for choice in _dicts_in(reply.get("choices")):
        for message in _dicts_in([choice.get("message")]):
            yield {"role": "assistant", "content": message.get("content")}
            yield from (call | {"type": "function_call"} for call in _dicts_in(message.get("tool_calls")))


def _dicts_in(value: Any) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
