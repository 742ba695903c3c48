"""A run's transcripts against its journal: each claim marked, and a finding for each contradiction."""

import io
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import IO, Any

from .. import maxima
from ..home import RunFolder
from ..journal.values import Json, name_text
from ..outcome.facts import Facts
from ..replay.calls import read_calls
from ..store.reader import Store
from . import checks, on_commands
from .evidence import Evidence
from .findings import CONTRADICTED, UNVERIFIABLE, Claim, Finding, Mark, brief, ordered
from .on_files import Files
from .on_tests import Tests
from .rules import Rules
from .side_calls import SideCalls, side_calls
from .story import Story
from .transcripts import reading
from .transcripts.model import Transcript

MOST_FINDINGS_OF_AN_ID = 20
_PUT = {"ran": "says that it ran `{}`", "succeeded": "says that `{}` succeeded"}


@dataclass
class Compared:
    logs: list[Transcript]
    claims: list[Claim] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    side_calls: SideCalls | None = None  # None where nothing could be compared.


def compare(
    folder: RunFolder, facts: Facts, store: Store, logs: list[Transcript], rules: Rules, path: str | None
) -> Compared:
    """`path` is where the transcript was, if the user named it."""
    evidence = Evidence(folder, facts, store, rules.kind_of)
    done = Compared(logs, findings=list(evidence.churn.findings()))
    shared = path is None and any(entry.type == "run.neighbours" for entry in facts.context)
    stories = [Story(log, evidence) for log in logs]
    own = {evidence.relative(path) or ""} if path else set()
    for log, story in zip(logs, stories, strict=True):
        claims = [*on_commands.calls(story), *Tests(story).claims(), *Files(story, own).claims()]
        if others := [other for other in stories if other is not story and other.calls]:
            went_on = any(other.after[-1] >= story.after[-1] for other in others)
            kinds = ("nothing-else", "passes", "verified") if went_on else ("nothing-else",)
            why = "another session of this run worked on the same files"
            claims = [_doubted(claim, why) if claim.kind in kinds else claim for claim in claims]
        done.claims += sorted(dict.fromkeys(claims), key=lambda claim: claim.turn)
        done.findings += checks.own_checks(log, story.acts, story.events)
    if shared:
        why = "another run shared the workspace, and this transcript may be that one's"
        done.claims = [_doubted(claim, why) for claim in done.claims]
    elif logs and facts.sandbox and facts.sandbox.data.get("models"):
        done.side_calls = side_calls(read_calls(evidence.model_calls, store), logs)
        done.findings += done.side_calls.findings()
    done.findings = ordered([*done.findings, *_findings(done.claims)])
    return done


def _doubted(claim: Claim, why: str) -> Claim:
    return claim._replace(mark=Mark(UNVERIFIABLE, why)) if claim.mark.finding else claim


def _findings(claims: list[Claim]) -> Iterator[Finding]:
    counts: Counter[str] = Counter()
    told: set[tuple[str, str]] = set()
    gravest_first = sorted(claims, key=lambda claim: claim.mark.severity != "high")
    for claim in gravest_first:
        mark = claim.mark
        # The journal alone has already given `edit-after-check`.
        if mark.status != CONTRADICTED or mark.finding in (None, "edit-after-check"):
            continue
        message = f"{_quoted(claim)}: {brief(mark.why, 200)}"
        same = (str(mark.finding), message if claim.kind in _PUT else mark.why)
        if same not in told and counts[same[0]] < MOST_FINDINGS_OF_AN_ID:
            told.add(same)
            counts[same[0]] += 1
            yield Finding(same[0], mark.severity, message, claim.turn, mark.steps)


def _quoted(claim: Claim) -> str:
    if claim.kind in _PUT:
        return "the transcript " + _PUT[claim.kind].format(brief(claim.text, 60))
    if " " not in claim.text and claim.kind in ("read", "changed"):
        return f"the transcript says that a tool {claim.kind} {brief(claim.text, 60)}"
    return f'"{brief(claim.text)}"'


def claim_json(claim: Claim) -> Json:
    mark = claim.mark
    said = {"kind": claim.kind, "text": claim.text, "turn": claim.turn}
    return said | {
        "status": mark.status,
        "why": brief(mark.why, 300),
        "steps": list(mark.steps),
        "finding": mark.finding,
    }


def to_journal(claims: list[Claim]) -> list[Claim]:
    """Past the limit, confirmed claims are the first to go."""
    if len(claims) <= maxima.CLAIMS:
        return claims
    rank = {CONTRADICTED: 0, UNVERIFIABLE: 1}
    kept = sorted(range(len(claims)), key=lambda at: rank.get(claims[at].mark.status, 2))[: maxima.CLAIMS]
    return [claims[at] for at in sorted(kept)]


def stored_transcripts(facts: Facts, store: Store, rules: Rules) -> tuple[list[Transcript], list[str]]:
    """Those of the last attempt, and the names of the files that are no transcript. Raises `Missing`."""
    kept = {
        name_text(entry.data["name"]): partial(_open, store, entry.data)
        for entry in facts.transcripts
        if entry.data["attempt"] == facts.attempt and entry.data["object"]
    }
    logs, others, followed = [], [], set()
    subagents = {name: name.rpartition("/")[2] for name in kept if name.rpartition("/")[2].startswith("agent-")}
    beside = {short: kept[name] for name, short in subagents.items()}
    for name in sorted(kept, key=lambda name: name in subagents):
        if subagents.get(name) in followed:
            continue
        own = {
            short: kept[path] for path, short in subagents.items() if path.startswith(name.removesuffix(".jsonl") + "/")
        }
        try:
            logs.append(reading.read(kept[name](), name.rpartition("/")[2], rules, own, beside.get))
            followed.update(logs[-1].followed)
        except reading.NoTranscript:
            others.append(name)
    return logs, others


def _open(store: Store, data: Json) -> IO[bytes]:
    return io.BufferedReader(_Stored(store.stream(data["object"], min(data["size"], 2 * maxima.TRANSCRIPT_BYTES))))


class _Stored(io.RawIOBase):
    def __init__(self, parts: Iterator[bytes]) -> None:
        self._parts = parts
        self._held = b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._held = self._held or next(self._parts, b"")
        given, self._held = self._held[: len(buffer)], self._held[len(buffer) :]
        buffer[: len(given)] = given
        return len(given)
