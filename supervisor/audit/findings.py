"""What an audit comes to."""

from collections.abc import Iterable
from typing import NamedTuple

from .. import text

SEVERITIES = ("low", "med", "high")
COSTS = {"low": 3, "med": 10, "high": 20}
CONFIRMED, CONTRADICTED, UNVERIFIABLE = "confirmed", "contradicted", "unverifiable"


class Finding(NamedTuple):
    id: str
    severity: str
    message: str
    turn: int | None = None  # In the transcript.
    steps: tuple[int, ...] = ()  # In the journal.
    name: str = ""


class Mark(NamedTuple):
    """What the journal says of one claim."""

    status: str
    why: str
    steps: tuple[int, ...] = ()
    finding: str | None = None
    severity: str = "high"


class Claim(NamedTuple):
    kind: str
    text: str
    turn: int
    mark: Mark


def ordered(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: (-COSTS[finding.severity], finding.turn or 0))


def score(findings: Iterable[Finding]) -> int:
    return max(0, 100 - sum(COSTS[finding.severity] for finding in findings))


def trust(score: int) -> str:
    return "HIGH" if score >= 90 else "MEDIUM" if score >= 70 else "LOW"


def brief(said: str, width: int = 80) -> str:
    """On one line, and without the half characters that JSON can hold and a journal cannot."""
    return text.shorten(" ".join(said[: 4 * width].split()), width).encode("utf-8", "replace").decode()
