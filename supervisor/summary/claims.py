"""The rows that say how the agent's claims fared."""

from collections import Counter
from collections.abc import Iterable, Iterator

from .. import text
from ..journal.values import name_text
from ..outcome.facts import Facts
from ..outcome.rules import Judgement
from .rows import Row


def tally(statuses: Iterable[str]) -> str:
    counts = Counter(statuses)
    said = [
        f"{counts[status]:,} {status}" for status in ("contradicted", "unverifiable", "confirmed") if counts[status]
    ]
    return f"{', '.join(said)}, of {counts.total():,}"


def rows(facts: Facts, judgement: Judgement | None) -> Iterator[Row]:
    if facts.claims:
        more = f"; supervisor audit {facts.run} lists them"
        yield "claims", tally(name_text(claim.data["status"]) for claim in facts.claims) + more
    if judgement and (reached := [reason for reason in judgement.reasons if reason.code == "finding"]):
        yield "fail_on", f"{text.count(len(reached), 'finding')} at {facts.declared['fail_on']} or above"
