"""A run as `show --json` gives it: the predicate's keys, and a few that must stay out of a verdict."""

from ..home import RunFolder
from ..journal.values import Json, plain
from ..outcome.facts import Facts, by_kind
from ..outcome.rules import judge
from .statement import predicate


def report(facts: Facts, state: str, folder: RunFolder) -> Json:
    return predicate(facts, judge(facts) if facts.end else None) | {
        "state": state,
        "path": plain(folder.source or folder.path),
        "changes": plain(by_kind(facts.changes)),
        "findings": [finding.data | {"seq": finding.seq} for finding in facts.findings],
    }
