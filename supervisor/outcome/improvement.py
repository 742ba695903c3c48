"""What a journal says about `--improve`: the start's figure, each attempt's result, and which attempt is judged."""

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from msgspec import structs

from .. import text
from ..journal import entries
from ..journal.entries import AttemptResult, AttemptRollback, ChangeCounts, Entry, ImproveEnd, ImproveStart, Number
from ..journal.values import Json, from_name, name_text, to_journal_value
from . import noise

if TYPE_CHECKING:
    from .facts import Facts

# The fields of `Facts` that describe the workspace. A rollback puts them back as the best attempt left them.
WORK_FIELDS = (
    *("changes", "touched_by_agent", "changes_by_check", "_by_checks", "_left_by_checks"),
    *("git", "git_history", "ignored"),
)
# Those that describe one attempt. At the end they become the best attempt's.
ATTEMPT_FIELDS = ("sandbox", "agent", "after", "checks", "metrics", "metric_samples", "artifact_changes")
REJECTIONS = {
    "not-better": "not better",
    "within-noise": "not clearly better (within the noise)",
    "no-changes": "it changed nothing",
    "no-figure": "no value was measured",
    "evaluator-changed": "it changed the code or data that does the measuring",
    "gave-up": "the agent gave up",
    "unfinished": "it did not finish",
    "failed": "failed",
    "void": "no valid result",
    "review": "it would need a review",
    "stopped": "the run was stopped",
}


@dataclass
class Improvement:
    start: Entry[ImproveStart]
    results: list[Entry[AttemptResult]] = field(default_factory=list)
    rollback: Entry[AttemptRollback] | None = None  # The latest.
    end: Entry[ImproveEnd] | None = None
    outputs: list[entries.OutputDigest | None] = field(default_factory=list)  # Those that `Facts` no longer names.
    _saved: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def begin(cls, entry: Entry[ImproveStart], facts: "Facts") -> "Improvement":
        improvement = cls(entry, outputs=[entry.data.output])
        improvement._save(facts)
        return improvement

    @property
    def best(self) -> Entry[AttemptResult] | None:
        """The last attempt that was kept."""
        return next((entry for entry in reversed(self.results) if entry.data.result == "better"), None)

    @property
    def best_values(self) -> list[float]:
        return to_floats((self.best or self.start).data.values)

    @property
    def best_step(self) -> int:
        """The step at which the workspace held the best attempt, or else the start."""
        return (self.best or self.start).seq

    @property
    def found_nothing(self) -> bool:
        return self.end is not None and self.best is None

    @property
    def leftovers(self) -> list[entries.NotRolledBack]:
        return self.rollback.data.left if self.rollback else []

    def add(self, entry: Entry[Any], facts: "Facts") -> None:
        match data := entry.data:
            case AttemptResult():
                self.results.append(entry)
                self.outputs.append(data.output)
                if data.result == "better":
                    facts.ignored = _add_counts(self._saved["ignored"], facts.ignored)
                    self._save(facts)
            case AttemptRollback():
                self.rollback = entry
                self._restore(facts, WORK_FIELDS)
            case ImproveEnd():
                self.end = entry
                self.outputs.append(facts.agent.data.output if facts.agent else None)
                self.outputs += [it for check in facts.checks for it in (check.data.output, check.data.reruns or None)]
                if self.best:
                    self._restore(facts, ATTEMPT_FIELDS)
                else:
                    self._restore(facts, ("checks", "metrics", "metric_samples", "artifact_changes"))

    def _save(self, facts: "Facts") -> None:
        self._saved = {name: _copy(getattr(facts, name)) for name in (*WORK_FIELDS, *ATTEMPT_FIELDS)}
        self._saved["ignored"] = facts.ignored  # Never changed in place, so identity shows that nothing was added.

    def _restore(self, facts: "Facts", names: Sequence[str]) -> None:
        for name in names:
            setattr(facts, name, self._saved[name] if name == "ignored" else _copy(self._saved[name]))

    def to_statement(self, facts: "Facts") -> Json:
        """Return the `improve` key of a verdict. Its figures are numbers as a journal writes them."""
        start, best = self.start.data, self.best
        return {
            "key": start.key,
            "better": start.better,
            "check": start.check,
            "improved": best is not None,
            "start": _figure(start.values),
            "best": best and _figure(best.data.values) | {"attempt": best.data.attempt, "tree": best.data.tree},
            "attempts": facts.attempts_made,
        }

    def to_json(self, facts: "Facts") -> Json:
        """Return the `improve` key of `show --json`: the verdict's, with floats and with every attempt."""
        found = self.to_statement(facts)
        for key, entry in (("start", self.start), ("best", self.best)):
            found[key] = entry and found[key] | _float_figure(entry.data.values) | {"step": entry.seq}
        found["history"] = [
            {key: entry.raw[key] for key in ("attempt", "result", "why", "changed", "tree")}
            | _float_figure(entry.data.values)
            | {"kept": entry.data.result == "better", "step": entry.seq}
            for entry in self.results
        ]
        return found | {"not_rolled_back": entries.dump(self.leftovers)}


def _copy(value: Any) -> Any:
    """Copy a container, and the tables in it."""
    if isinstance(value, dict):
        return {key: dict(item) if isinstance(item, dict) else item for key, item in value.items()}
    return copy(value) if isinstance(value, list | set) else value


def _add_counts(earlier: list[ChangeCounts], later: list[ChangeCounts]) -> list[ChangeCounts]:
    """Add up what the kept attempts did in ignored folders. Each attempt's counts cover only that attempt."""
    totals = {from_name(counts.path): counts for counts in earlier}
    for new in later if later is not earlier else ():
        old = totals.get(from_name(new.path), ChangeCounts(new.path))
        sums = {key: getattr(old, key) + getattr(new, key) for key in ("added", "changed", "removed")}
        totals[from_name(new.path)] = structs.replace(new, **sums)
    return list(totals.values())


def to_floats(values: Sequence[Number]) -> list[float]:
    return [float(value) for value in values]


def _figure(values: list[Number]) -> Json:
    return {"value": to_journal_value(noise.mean(to_floats(values))), "values": values}


def _float_figure(values: list[Number]) -> Json:
    floats = to_floats(values)
    return {
        "values": floats,
        "value": noise.mean(floats) if floats else None,
        "noise": noise.spread(floats) if len(floats) > 1 else None,
    }


def reason_for_giving_up(facts: "Facts") -> str | None:
    """Return the reason of an agent that gave up in the last attempt, which may not be the one that is judged."""
    results = facts.improvement.results if facts.improvement else []
    reasons = [
        facts.agent and facts.agent.data.gave_up,
        *(it.data.why for it in results if it.data.result == "gave-up"),
    ]
    return next((name_text(reason) for reason in reasons if reason), None)


def describe_figure(values: Sequence[Number]) -> str:
    """Format figures as "0.412", or as "0.412 ±0.003" with their standard deviation."""
    floats = to_floats(values)
    if noise.is_steady(floats):
        return str(to_journal_value(float(f"{floats[0]:.10g}")))
    return f"{noise.mean(floats):.6g} ±{noise.spread(floats):.2g}"


def describe_result(data: AttemptResult) -> str:
    """Say in one line what became of an attempt, and which files it changed."""
    figure = f"{describe_figure(data.values)}, " if data.values else ""
    why = REJECTIONS.get(data.result, data.result)
    if data.why and data.result != "gave-up":  # That reason has a row of its own.
        why = name_text(data.why) if data.result in ("unfinished", "no-figure") else f"{why}: {name_text(data.why)}"
    names = [text.shorten(name_text(path), 60) for path in data.changed if not data.evaluator_files]
    changed = f" ({text.join_first(names + [''] * (min(data.changes, 10**6) - len(names)))})" if names else ""
    return f"kept, {figure[:-2]}{changed}" if data.result == "better" else f"rolled back, {figure}{why}{changed}"


def improvement_rows(facts: "Facts") -> Iterator[tuple[str, str]]:
    """Give the summary's rows: the best figure, every attempt, and how to get the best if the workspace lacks it."""
    if reason := reason_for_giving_up(facts):
        yield "gave up", reason
    if (found := facts.improvement) is None:
        return
    start, best, made = found.start.data, found.best, facts.attempts_made
    key, first = name_text(start.key), describe_figure(start.values)
    if best:
        kept = sum(entry.data.result == "better" for entry in found.results)
        change = f"{key} went from {first} to {describe_figure(best.data.values)} in attempt {best.data.attempt}"
        yield "improve", f"{change}; kept {kept} of {text.count(made, 'attempt')}"
    else:
        yet = "" if found.end or facts.end else " yet"
        yield "improve", f"nothing improved{yet}: {key} is still {first} after {text.count(made, 'attempt')}"
    for entry in found.results:
        yield f"attempt {entry.data.attempt}", describe_result(entry.data)
    edited = [name_text(path) for entry in found.results for path in entry.data.evaluator_files]
    if edited := list(dict.fromkeys(edited))[:3]:
        flags = " ".join(f"--allow-edited {text.command_line([path.encode(errors='replace')])}" for path in edited)
        yield "hint", f"if changing {text.join_first(edited)} is the task, add {flags}"
    for left in found.leftovers[:3]:
        yield "rollback", f"{name_text(left.path)} could not be put back: {name_text(left.why)}"
    if facts.end and (found.leftovers or not found.end):
        what, step = f"attempt {best.data.attempt}" if best else "the start", found.best_step
        how = (
            f"replay {facts.run} --at {step} --to DIR" if facts.start.data.copy else f"restore {facts.run} --at {step}"
        )
        force = " --force" * bool(found.leftovers and not facts.start.data.copy)
        yield (
            "rollback",
            f"the files still have changes from a rejected attempt. To go back to {what}: supervisor {how}{force}",
        )
