"""Measure the figure of `--improve`: find the check that gives it, read it from that check's runs, and run it again."""

import io
import math
import os
import re
import secrets
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from .. import limits, text
from ..backends.launcher import Backend
from ..console import notice
from ..errors import UsageError
from ..outcome import noise
from ..outcome.ranking import Goal
from ..outcome.rules import artifact_patterns
from ..policy.schema import CheckSpec
from ..recording.output import OnOutput, OutputLog
from ..recording.recorder import Recorder
from ..tree.disk import stat_signature
from . import grading
from .commands import Expansion, expand
from .evaluator_files import EvaluatorFiles
from .execute import CheckExecutor, CheckRun, TreeRunner, make_paths_relative
from .holdout import source_of
from .metric_files import LastValue, read_last_value
from .metric_rows import KeyMissing
from .results import Unusable, read_file
from .workspace_copy import Files
from .yardstick import Changes, is_allowed, read_stored

NUMBER = r"[-+]?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?|[-+]?(?:nan|inf(?:inity)?)\b"


def printed_figures(output: str, key: str) -> list[float]:
    """Return each number that follows the key in a program's output, as in `loss: 0.4`, `loss=0.4` or JSON."""
    name = rf"(?<![\w./@-]){re.escape(key)}"
    pattern = (
        rf"""(?:{name}["']?[ \t]*[:=][ \t]*["']?|^[ \t]*{name}[ \t]+(?=\S+[ \t]*\S*$))(?:[\w.]+\()?((?i:{NUMBER}))"""
    )
    plain = text.plain_output(output.replace("\t", " ").replace("\r", "\n").encode())
    return [float(found.replace(",", "")) for found in re.findall(pattern, plain, re.MULTILINE)]


@dataclass(frozen=True)
class MeasuringExecutor(CheckExecutor):
    """Runs a check with a new seed each time, and notes the figures that each run gave."""

    goal: Goal | None = None
    figures: list[list[float] | Unusable] = field(default_factory=list)

    def run(self, tree: Files, keep: OnOutput, **options: Any) -> CheckRun:
        assert self.goal is not None
        backend = options["copy"].backend if options.get("copy") else self.backend
        before = None
        with suppress(Unusable):
            before = self._read_file(backend) if self.goal.file else None
        seeded = replace(self, env={**self.env, "SUPERVISOR_SEED": str(secrets.randbelow(2**31))})
        run = CheckExecutor.run(seeded, tree, keep, **options)
        try:
            self.figures.append(self._figures(run, backend, before))
        except Unusable as why:
            self.figures.append(why)
        return run

    def _figures(self, run: CheckRun, backend: Backend, before: tuple[bytes, LastValue] | None) -> list[float]:
        assert self.goal is not None
        if run.sandbox.ended_by:
            raise Unusable(f"it did not finish ({grading.describe_exit(run)})")
        if self.goal.file:
            signature, last = self._read_file(backend)
            if before and (signature == before[0] or last.is_inherited_from(before[1])):
                raise Unusable(f"it did not write {self.goal.key} to {self.goal.file}: the value was there before")
            values = [math.nan if last.number is None else last.number]
        elif not (values := printed_figures(run.output, self.goal.key)):
            raise Unusable(f"it printed no {self.goal.key}" + f" ({grading.describe_exit(run)})" * bool(run.code))
        if not math.isfinite(values[-1]):
            raise Unusable(f"its {self.goal.key} is not a finite number")
        return values

    def _read_file(self, backend: Backend) -> tuple[bytes, LastValue]:
        assert self.goal is not None and self.goal.file is not None
        name = self.goal.file
        with closing(backend.confinement.open_disk()) as disk:
            try:
                status = disk.status_or_none(os.fsencode(name))
                data = read_file(disk, os.fsencode(name), limits.MAX_FIGURE_FILE_BYTES)
                return stat_signature(status) if status else b"", read_last_value(io.BytesIO(data), name, self.goal.key)
            except (KeyMissing, Unusable) as why:
                raise Unusable(f"{name}: {why}") from None


class Evaluator:
    """The check that gives the figure."""

    def __init__(self, goal: Goal, backend: Backend, recorder: Recorder) -> None:
        self.goal, self._backend, self._recorder = goal, backend, recorder
        self._executors: list[MeasuringExecutor] = []
        self._prints_once = False
        self._start: Files = {}
        self._own_outputs: set[bytes] = set()
        self._expansion = Expansion()

    def new_executor(
        self, check: CheckSpec, backend: Backend, env: Mapping[str, str], cancelled: Callable[[], None]
    ) -> CheckExecutor:
        """Make the executor of a check. Any check may turn out to be the evaluator."""
        self._executors.append(MeasuringExecutor(check, backend, env, cancelled, self.goal))
        return self._executors[-1]

    @property
    def check(self) -> CheckSpec:
        return self._executors[0].check

    def measure_start(self, log: OutputLog) -> list[float]:
        """Find the first check that gives the figure, and measure the starting tree with it. Raises UsageError."""
        self._start = start = dict(self._recorder.index.tree.files)
        failures = []
        # Test suites come last, since they are slow and seldom print a figure.
        for executor in sorted(self._executors, key=lambda it: bool(self._expand(it.check).programs & grading.RUNNERS)):
            self._executors, name = [executor], f"`{text.shorten(executor.check.run, 60)}`"
            notice(f"measuring {self.goal.key} with {name} before the agent starts")
            try:
                first = self._run(log, "baseline", must_pass=False)
            except Unusable as why:
                failures.append(f"{name}: {why}")
                continue
            self._prints_once = len(first) == 1
            try:
                values = noise.measure(first[-1], lambda: self._run(log, "baseline", must_pass=False)[-1])
            except Unusable as why:
                raise UsageError(
                    f"--improve: {name} gave {self.goal.key} once, but then {why}", hint=f"Its output is in {log.path}"
                ) from None
            now = self._recorder.index.tree.files
            self._own_outputs = {path for path in now if now[path] != start.get(path)}
            self._own_outputs.update(self._recorder.touches.changed_ignored_files())
            self._own_outputs.update(os.fsencode(name) for name in [self.goal.file] if name)
            self._expansion = self._expand(executor.check)
            executor.figures.clear()
            return values
        key = self.goal.key
        hint = f'A check must print a line such as "{key}: 0.5". If it writes a file, use --improve FILE:{key}'
        raise UsageError(
            f"--improve: no check gave a value for {self.goal.key} "
            f"({'; '.join(failures)}). The output is in {log.path}",
            hint="A check must write that file each time it runs" if self.goal.file else hint,
        )

    def _expand(self, check: CheckSpec) -> Expansion:
        with closing(self._recorder.open_store()) as store:
            command = make_paths_relative(check.run, self._backend.confinement.workspace)
            return expand(command, lambda path: read_stored(store, self._start, path))

    def forget_figures(self) -> None:
        self._executors[0].figures.clear()

    def checked_figure(self) -> float:
        """Return the figure of the check's first run since `forget_figures`. Raises Unusable."""
        figures = self._executors[0].figures
        return self._validate(figures[0] if figures else Unusable("it could not start"))[-1]

    def run_again(self, log: OutputLog) -> float:
        """Measure the present tree once more. Raises Unusable."""
        return self._run(log, "final", must_pass=True)[-1]

    def _run(self, log: OutputLog, phase: str, *, must_pass: bool) -> list[float]:
        executor, holdout = self._executors[0], self.check.holdout
        source: Path | None = source_of(holdout, self._backend.confinement) if holdout else None
        log.add(None, f"--- supervisor: measuring {self.goal.key}\n".encode(errors="replace"))
        with closing(TreeRunner(executor, self._recorder, source, None)) as trees:
            run = trees.run_current(log.add, None)
        self._recorder.record_check_changes(str(self.check.name), phase)
        if must_pass and run.code and not self.check.allow_already_failing:
            raise Unusable(f"it failed when it was run again ({grading.describe_exit(run)})")
        return self._validate(executor.figures[-1])

    def _validate(self, values: list[float] | Unusable) -> list[float]:
        if isinstance(values, Unusable):
            raise values
        if self._prints_once and not noise.is_steady(values):
            # The code under test shares the evaluator's output, and may print a figure of its own.
            raise Unusable(
                f"it printed {len(values):,} values of {self.goal.key}, but only one before the agent started"
            )
        return values

    @property
    def scripts(self) -> list[str]:
        """The evaluator's scripts that the agent may not change."""
        return sorted(path for path in self._expansion.scripts if not is_allowed(path, self.check.allow_edited))

    def edited_files(self) -> list[str]:
        """List the evaluator's own files that differ from the start, other than those that it writes itself."""
        deliverables = artifact_patterns(self._backend.resolved.deliverables(self.check))
        ignored = map(os.fsdecode, self._recorder.touches.changed_ignored_files())
        with closing(self._recorder.open_store()) as store:
            changes = Changes(store, self._start, dict(self._recorder.index.tree.files))
            edited = EvaluatorFiles(changes, self.check, self._expansion, (), (), deliverables).edited(ignored)
        return [path for path in edited if os.fsencode(path) not in self._own_outputs]
