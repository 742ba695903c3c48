"""Running one recorded command again, and comparing what it does with the record."""

import contextlib
import os
import re
import shlex
import stat
from collections.abc import Callable
from dataclasses import dataclass, field

from .. import limits, text
from ..contract import probe
from ..errors import UsageError
from ..journal.entries import CommandExit, CommandStart, Entry, ExitStatus, FileChange, command_step, has_type
from ..journal.reader import JournalReader
from ..journal.values import from_name, name_text
from ..outcome.facts import Changes, merge_change
from ..recording.output import feedback_name, read_output_log, run_shell
from ..replay.history import RecordingSettings
from ..tree.disk import FileReplaced, SafeDisk, read_version
from ..tree.index import parent_folders
from ..tree.tree import Version, same
from .environment import RerunEnvironment, RerunSource

PATHS_VARIABLE = "RERUN_PATHS"
RECORDED_FEEDBACK_PATH = re.compile(r"/.*/supervisor-\d+/\w+/t/feedback\.txt")


@dataclass
class StepCommand:
    start: Entry[CommandStart]
    exit: CommandExit | None = None
    changes: Changes = field(default_factory=dict)  # Its own, and those of its descendants.
    overlapped: bool = False  # Something else changed files while it ran.

    @property
    def argv(self) -> list[bytes]:
        return [from_name(word) for word in self.start.data.argv]

    @property
    def status(self) -> ExitStatus:
        return ExitStatus(self.exit.code, self.exit.signal) if self.exit else ExitStatus()


@dataclass
class RerunResult:
    command: StepCommand
    status: ExitStatus
    timed_out: bool
    agreeing: list[bytes]
    differing: dict[bytes, str]
    absent: dict[bytes, str]

    @property
    def status_agrees(self) -> bool | None:
        """Whether the command ended as recorded, or None if the record has no status."""
        known = self.command.status != ExitStatus()
        return self.status == self.command.status and not self.timed_out if known else None

    @property
    def agrees(self) -> bool:
        return self.status_agrees is not False and not self.differing


def _find_command(source: RerunSource, seq: int) -> StepCommand:
    """Return the command that starts or ends at this step, or that made its change."""
    entry = next(entry for entry in JournalReader(source.folder.journal) if entry.seq == seq)
    start_seq = seq if isinstance(entry.data, CommandStart) else command_step(entry.data)
    command, descendants = None, {start_seq}
    sampled = source.facts.sandbox is not None and source.facts.sandbox.data.recorder != "trace"
    for entry in JournalReader(source.folder.journal):
        if has_type(entry, CommandStart) and entry.seq == start_seq:
            command = StepCommand(entry)
        elif command is None:
            continue
        elif isinstance(entry.data, CommandStart) and entry.data.parent in descendants:
            descendants.add(entry.seq)
        elif isinstance(entry.data, CommandExit) and entry.data.command == start_seq:
            command.exit = entry.data
        elif has_type(entry, FileChange) and not entry.data.check:
            # Sampling does not show who made a change, so every change made while the command ran counts.
            unknown = entry.data.command is None and command.exit is None and sampled
            if entry.data.command in descendants or unknown:
                merge_change(command.changes, entry)
            elif command.exit is None:
                command.overlapped = True
    if command is None:
        raise UsageError(
            f"step {seq} belongs to no command",
            hint="To list the commands with their steps, run: supervisor replay RUN",
        )
    return command


def rerun(source: RerunSource, seq: int, timeout: float, show: Callable[[object, bytes], None]) -> RerunResult:
    """Run the command of a step on a copy of the tree that it started with. `show` receives its output."""
    command = _find_command(source, seq)
    tree = source.history.tree_at(command.start.seq)
    with contextlib.closing(RerunEnvironment(source)) as env:
        absent = env.fill(tree)
        variables = env.copy.view.environment(env.variables.for_agent()) | _attempt_variables(source, command, env)
        # Use a script file, since the limit on one argument is far below the limit on a whole command line.
        script = env.helper_dir / "command.sh"
        script.write_bytes(os.fsencode(_make_script(command, env, variables)))
        # A sandbox with a /tmp of its own mounts only the paths in it that arguments or variables name.
        paths = [word for word in map(os.fsdecode, command.argv) if word.startswith("/") and "\0" not in word]
        variables[PATHS_VARIABLE] = ":".join(dict.fromkeys(map(env.redirect, paths)))[: 64 * limits.KIB]
        line = probe.redirect_imports(env.copy.view, env.helper_dir / "probe") + f". {shlex.quote(str(script))}"
        sandbox = run_shell(env.copy.backend, line, variables, timeout, show, lambda: None)
        after = _scan_copy(source, env)

    agreeing, differing = [], {}
    mounted = set(env.copy.view.shown)
    for path in sorted({*tree.files, *after, *command.changes}):
        if not mounted.isdisjoint((path, *parent_folders(path))):
            continue
        before, now = None if path in absent else tree.files.get(path), after.get(path)
        recorded = command.changes[path].after if path in command.changes else before
        if not same(now, recorded):
            differing[path] = _describe_difference(before, recorded, now)
        elif path in command.changes:
            agreeing.append(path)
    status = ExitStatus.from_returncode(sandbox.status)
    return RerunResult(command, status, sandbox.timed_out, agreeing, differing, absent)


def _attempt_variables(source: RerunSource, command: StepCommand, env: RerunEnvironment) -> dict[str, str]:
    """Return the variables that gave the command its attempt's number and feedback."""
    attempt = 1 + sum(earlier.next.seq < command.start.seq for earlier in source.facts.earlier)
    variables = {"SUPERVISOR_ATTEMPT": str(attempt), "SUPERVISOR_GIVE_UP": str(env.helper_dir / "give-up.txt")}
    if (start := source.facts.start.data).copy_number:
        variables |= {"SUPERVISOR_COPY": str(start.copy_number), "SUPERVISOR_COPIES": str(start.copies)}
    if attempt > 1:
        kept = b"".join(data for _, data in read_output_log(source.folder.path / feedback_name(attempt)))
        (feedback := env.helper_dir / "feedback.txt").write_bytes(kept)
        variables["SUPERVISOR_FEEDBACK"] = str(feedback)
    return variables


def _make_script(command: StepCommand, env: RerunEnvironment, variables: dict[str, str]) -> str:
    words = [shlex.quote(env.restore_command(os.fsdecode(word), variables)) for word in command.argv]
    if feedback := variables.get("SUPERVISOR_FEEDBACK"):  # The original was in a temporary folder.
        words = [shlex.quote(feedback) if RECORDED_FEEDBACK_PATH.fullmatch(word) else word for word in words]
    data = command.start.data
    folder = env.redirect(name_text(data.cwd)) if data.cwd else str(env.copy.view.path)
    inside = (os.path.normpath(folder) + "/").startswith(f"{env.copy.view.path}/")
    if not words or not (inside or os.path.isdir(folder)):
        shown = text.shorten(folder, 200)
        raise UsageError(
            f"step {command.start.seq} ran in {shown}, a folder that was not recorded",
            hint="Rerun the step of the command that started it",
        )
    program = shlex.quote(env.redirect(name_text(data.exe))) if data.exe else words[0]
    return (
        f"unset {PATHS_VARIABLE}; mkdir -p {shlex.quote(folder)} && cd {shlex.quote(folder)} || exit 126\n"
        f"command -v -- {words[0]} >/dev/null && exec {' '.join(words)}\n"
        f"exec {' '.join([program, *words[1:]])}\n"
    )


def _scan_copy(source: RerunSource, env: RerunEnvironment) -> dict[bytes, Version]:
    versions = {}
    with contextlib.closing(SafeDisk(env.copy.root)) as disk:
        for path, status in disk.walk(RecordingSettings(source.facts).make_ignore_rules()):
            if not isinstance(status, OSError) and not stat.S_ISDIR(status.st_mode):
                with contextlib.suppress(OSError, FileReplaced):
                    versions[path] = read_version(disk, path, status, None).version
    return versions


def _describe_difference(before: Version | None, recorded: Version | None, now: Version | None) -> str:
    def change(after: Version | None) -> str:
        if same(before, after):
            return "unchanged"
        return "added" if before is None else "removed" if after is None else "changed"

    if change(recorded) != change(now):
        return f"{change(recorded)} in the original run, {change(now)} now"
    what = "mode" if now and recorded and now.sha256 == recorded.sha256 else "content"
    return f"{change(now)} both times, but the {what} differs"
