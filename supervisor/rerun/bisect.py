"""Running a contract's checks over a run's trees, to find the step after which they stayed broken."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from pydantic import ValidationError

from .. import text
from ..contract.execute import CheckExecutor
from ..contract.grading import grade
from ..contract.results import Unusable, status_and_reason
from ..errors import CannotDecide, UsageError
from ..journal import entries
from ..journal.entries import AnyEntry, CommandStart, Entry, FileChange, has_type
from ..journal.reader import JournalReader
from ..journal.values import from_name, name_text, parse_timestamp
from ..policy.schema import CheckSpec
from .environment import RerunEnvironment, RerunSource, held_out_folder

MAX_EXHAUSTIVE_TREES = 64  # Up to this many trees, none is skipped.
TAIL_TREES = 8  # This many trees before the last are always tried first.
BURST_SECONDS = 0.25


def last_good(count: int, is_good: Callable[[int], bool], *, every: bool = False) -> int | None:
    """Return the last good index, given that the final one is bad. None means that all were tried and are bad.

    Good and bad may alternate, so a plain binary search could find an earlier break. In a long sequence, unless `every`
    is set, a good index between two bad ones can still be missed.
    """
    tried = [count - 1]
    for index in _search_order(count, every or count <= MAX_EXHAUSTIVE_TREES):
        if is_good(index):
            good, bad = index, min(other for other in tried if other > index)
            while bad - good > 1:
                middle = (good + bad) // 2
                good, bad = (middle, bad) if is_good(middle) else (good, middle)
            return good
        tried.append(index)
    return None


def _search_order(count: int, exhaustive: bool) -> list[int]:
    """Return the indexes to try, each once and without the last: from the end backwards, in ever smaller strides."""
    strides = [1] if exhaustive else [1 << power for power in reversed(range((count // 16).bit_length()))]
    tail = range(count - 1, max(count - 2 - TAIL_TREES, -1), -1)
    sweeps = ([*range(count - 1, 0, -stride), 0] for stride in strides)
    return [index for index in dict.fromkeys(chain(tail, *sweeps)) if index != count - 1]


class TreeState(NamedTuple):
    seq: int
    tree: str
    settled: bool  # False in the middle of a burst of changes by one command.


class TreeResult(NamedTuple):
    """The result of the checks on one tree. `bisect --json` prints these fields by name."""

    seq: int
    check: str | None  # The first check that did not pass.
    status: str
    reason: str | None


@dataclass
class Bisection:
    result: str = "never-passed"  # Or broke, or not-broken.
    first_bad: int | None = None
    last_good: int | None = None
    failure: TreeResult | None = None
    command: Entry[CommandStart] | None = None
    trees: int = 0
    trials: list[TreeResult] = field(default_factory=list)
    untested_after: int = 0  # Trees after the break that were not tried.
    absent: dict[bytes, str] = field(default_factory=dict)
    redirected: bool = False  # Whether the copies had another path than the workspace.


def recorded_checks(source: RerunSource, only: Sequence[str], variables: Sequence[str]) -> list[CheckSpec]:
    """Return the run's checks, or those named in `only`. `variables` are the values of `--env`."""
    declared = {name_text(check.name): check for check in source.facts.declared.checks}
    if not declared:
        raise UsageError(f"run {source.facts.run} declared no check", hint='Give one, such as --contract "pytest -q"')
    for name in only:
        if name not in declared:
            raise UsageError(
                f'run {source.facts.run} has no check "{name}"', hint=f"Its checks are: {', '.join(declared)}"
            )
    chosen = [check for name, check in declared.items() if name in only or not only]
    try:
        return [_to_check_spec(check, source, variables) for check in chosen]
    except ValidationError as error:
        raise UsageError(
            f"the run's checks cannot be used: {error.errors()[0]['msg']}",
            hint='Give a check, such as --contract "pytest -q"',
        ) from None


def _to_check_spec(declared: entries.DeclaredCheck, source: RerunSource, variables: Sequence[str]) -> CheckSpec:
    """Rebuild a recorded check. It gets only the variables passed now, and held-out tests only if the run is ours."""
    values = {key: value for key, value in entries.dump(declared).items() if value is not None}
    values |= {"name": name_text(declared.name), "run": name_text(declared.run)}
    values["env"] = [entry for entry in variables if entry.partition("=")[0] in declared.env]
    if declared.holdout:
        if not source.ours:
            raise UsageError(
                f"{values['name']} needs held-out tests, which are not stored with a run",
                hint="Choose another check with --check NAME, or give one with --contract CMD",
            )
        values["holdout"] = values["holdout"] | {"from": str(held_out_folder(source, declared.holdout))}
    return CheckSpec.model_validate(values)


def _list_states(source: RerunSource) -> list[TreeState]:
    """Return the tree that the agent was given, and the one after each change until the last attempt's checks."""
    states: list[TreeState] = []
    previous: Entry[FileChange] | None = None
    burst: set[bytes] = set()
    last_attempt = source.facts.earlier[-1].next.seq if source.facts.earlier else 0
    for entry, tree in source.history.steps():
        if not states:
            states.append(TreeState(entry.seq, tree.digest(), True))
        elif isinstance(entry.data, entries.TreeSnapshot) and entry.data.phase != "before" and entry.seq > last_attempt:
            break
        elif isinstance(entry.data, FileChange) and entry.data.phase == "baseline":
            states[0] = TreeState(entry.seq, tree.digest(), True)  # What the baseline left.
        elif has_type(entry, FileChange) and not entry.data.after_death:
            path = from_name(entry.data.path)
            if previous and _in_same_burst(previous, entry) and path not in burst:
                states[-1] = states[-1]._replace(settled=False)
            else:
                burst = set()
            burst.add(path)
            states.append(TreeState(entry.seq, tree.digest(), True))
        previous = entry if has_type(entry, FileChange) else None
    return states


def _in_same_burst(earlier: Entry[FileChange], later: Entry[FileChange]) -> bool:
    seconds = parse_timestamp(later.time) - parse_timestamp(earlier.time)
    return earlier.data.command == later.data.command and seconds < BURST_SECONDS


class Bisector:
    def __init__(self, source: RerunSource, checks: list[CheckSpec], on_result: Callable[[TreeResult], None]) -> None:
        self._source = source
        self._checks = checks
        self._on_result = on_result
        self._results_by_tree: dict[str, TreeResult] = {}
        self._result = Bisection()

    def run(self, *, as_recorded: bool, every: bool) -> Bisection:
        """Find the break. With `as_recorded`, the checks are the run's own and must reproduce their results."""
        states, result = _list_states(self._source), self._result
        result.trees = len({state.tree for state in states})
        with contextlib.closing(RerunEnvironment(self._source)) as self._env:
            result.redirected = bool(self._env.copy.view.redirected_from)
            end = self._test_tree(states[-1])
            if as_recorded:
                self._check_reproduces(end)
            if end.check is None:
                result.result = "not-broken"
            elif (good := self._search(states, every or len(states) <= MAX_EXHAUSTIVE_TREES)) is None:
                result.failure = end
            else:
                self._record_break(states, good)
        return result

    def _search(self, states: list[TreeState], every: bool) -> int | None:
        """Return the index of the last good state. Search between bursts first, and then within the one that broke."""

        def passes(index: int) -> bool:
            return self._test_tree(states[index]).check is None

        coarse = [index for index, state in enumerate(states) if every or state.settled]
        at = last_good(len(coarse), lambda at: passes(coarse[at]), every=every)
        if at is None:
            return None
        good, bad = coarse[at], coarse[at + 1]
        return good + (last_good(bad - good + 1, lambda offset: passes(good + offset)) or 0)

    def _record_break(self, states: list[TreeState], good: int) -> None:
        result, bad = self._result, states[good + 1]
        result.result, result.last_good, result.first_bad = "broke", states[good].seq, bad.seq
        result.failure = self._results_by_tree[bad.tree]._replace(seq=bad.seq)
        result.untested_after = len({state.tree for state in states[good + 1 :]} - self._results_by_tree.keys())
        change = self._entry_at(bad.seq)
        command = self._entry_at(entries.command_step(change.data)) if change else None
        result.command = command if command and has_type(command, CommandStart) else None

    def _entry_at(self, seq: int | None) -> AnyEntry | None:
        return next((entry for entry in JournalReader(self._source.folder.journal) if entry.seq == seq), None)

    def _test_tree(self, state: TreeState) -> TreeResult:
        if state.tree not in self._results_by_tree:
            trial = self._results_by_tree[state.tree] = self._run_checks(state.seq)
            self._result.trials.append(trial)
            self._on_result(trial)
        return self._results_by_tree[state.tree]

    def _run_checks(self, seq: int) -> TreeResult:
        env, tree = self._env, self._source.history.tree_at(seq)
        for number, check in enumerate(self._checks):
            spec = check.model_copy(update={"run": env.restore_command(check.run, env.variables.for_agent())})
            executor = CheckExecutor(spec, env.copy.backend, env.variables.for_check(spec), lambda: None)
            try:
                # A check may use what the one before it built, but no other may see held-out tests.
                if not number or check.holdout or self._checks[number - 1].holdout:
                    self._result.absent |= env.fill(tree, check.holdout)
                check_run = executor.run(tree.files, lambda *_: None, copy=env.copy)
                status, reason = status_and_reason(grade(check_run, spec))
            except Unusable as why:
                status, reason = "void", f"it could not start: {why}"
            if status != "passed":
                return TreeResult(seq, check.name, status, reason)
        return TreeResult(seq, None, "passed", None)

    def _check_reproduces(self, end: TreeResult) -> None:
        """Raise `CannotDecide` unless the checks ended on the copy as they did in the run."""
        recorded = {name_text(check.data.name): check.data.status for check in self._source.facts.checks}
        for check in self._checks:
            now, before = end.status if check.name == end.check else "passed", recorded.get(str(check.name))
            # A check may be void for what the run did to its tests, which one tree alone does not show.
            if {now, before} in ({"passed", "failed"}, {"void", "failed"}) or (now, before) == ("void", "passed"):
                absent = len(self._result.absent)
                missing = f" The copy lacks {text.count(absent, 'file')}." if absent else ""
                raise CannotDecide(
                    f'cannot bisect: the result of {check.name} was "{before}" in the run, but is "{now}" on a copy '
                    f"of the same files{f' ({end.reason})' if now != 'passed' else ''}.{missing} The check is flaky, "
                    "or needs something that a copy lacks: .git, ignored files, a GPU or a variable",
                    hint="Pass a variable with --env NAME. To bisect anyway, give the command with --contract CMD",
                )
            if check.name == end.check:
                return
