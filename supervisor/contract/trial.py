"""One run of a check's command in a fresh sandbox, and all that it reported."""

import os
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path

from .. import maxima, patterns
from ..backends.scratch import Scratch
from ..backends.workspace import Backend, Sandbox
from ..policy.contract import Check
from ..recording.unobserved import Keep, run_shell
from ..tree.disk import Disk
from . import files, junit, probe, rulings, sessions
from .judges import Ruling
from .recognising import Route
from .tally import Problem, Tally, Unusable, void


@dataclass
class Trial:
    sandbox: Sandbox
    tally: Tally | None = None
    rulings: list[Ruling] | None = None
    unusable: list[Problem] = field(default_factory=list)

    @property
    def code(self) -> int:
        return self.sandbox.status or 0


@dataclass(frozen=True)
class Bench:
    """What all the trials of one check have in common."""

    check: Check
    route: Route
    backend: Backend
    env: Mapping[str, str]
    heed: Callable[[], None]
    bytecode: Path | None = None

    def run(
        self,
        keep: Keep,
        *,
        copy: Path | None = None,
        collect: bool = False,
        only: Collection[str] | None = None,
        keep_errors: Keep | None = None,
    ) -> Trial:
        """In the workspace, or in a copy of it, from which the workspace cannot be written."""
        check, original = self.check, self.backend.confinement.workspace
        workspace, command, env = copy or original, check.run, dict(self.env)
        write = [self.bytecode] if self.bytecode else []
        if copy:
            command = command.replace(f"{original}/", f"{copy}/").replace(f"cd {original} ", f"cd {copy} ")
            if (copy / ".venv").is_symlink():
                env["UV_NO_SYNC"] = "1"  # Or uv would try to install the copy into the workspace's environment.
        with ExitStack() as stack:
            disk = stack.enter_context(closing(Disk(workspace)))
            folder = None
            if self.route is not Route.PLAIN:
                folder = stack.enter_context(closing(Scratch(self.backend.confinement.scratch_root))).path
                probe.install(folder, workspace, collect=collect, only=only, original=original if copy else None)
                command = probe.attach(folder, command, indirect=self.route is Route.INDIRECT)
                write.append(folder)
            wanted = [check.junit, check.rulings and patterns.exactly(check.rulings)]
            old_reports, old_rulings = (files.matching(disk, pattern) if pattern else {} for pattern in wanted)

            backend = self.backend.changed(workspace=copy, write=write)
            trial = Trial(
                run_shell(
                    backend,
                    command,
                    env,
                    check.timeout,
                    keep,
                    self.heed,
                    bytecode=self.bytecode,
                    keep_errors=keep_errors,
                )
            )
            try:
                trial.tally = sessions.read(folder, collect=collect) if folder else None
            except (Unusable, OSError) as why:
                trial.unusable.append(void("report-unusable", str(why)))
            if check.junit and not collect:
                _add_reports(trial, disk, check.junit, old_reports)
            if check.rulings and not collect:
                _add_rulings(trial, disk, check.rulings, old_rulings)
        return trial


def _add_reports(trial: Trial, disk: Disk, pattern: str, before: files.Signatures) -> None:
    tally, name, room = trial.tally or Tally(), pattern, maxima.JUNIT_BYTES
    counted = "pytest" if "pytest" in tally.runners else None
    try:
        for path in files.written_since(disk, pattern, before):
            name = os.fsdecode(path)
            data = files.read(disk, path, room)
            room -= len(data)
            junit.add(tally, data, str(disk.root), without=counted)
        trial.tally = tally
    except Unusable as why:
        trial.unusable.append(void("report-unusable", f"the report {name} cannot be used: {why}"))


def _add_rulings(trial: Trial, disk: Disk, name: str, before: files.Signatures) -> None:
    try:
        files.written_since(disk, patterns.exactly(name), before)
        trial.rulings = rulings.read(files.read(disk, os.fsencode(name), maxima.RULINGS_BYTES))
    except Unusable as why:
        trial.unusable.append(void("rulings-unusable", f"the rulings in {name} cannot be used: {why}"))
