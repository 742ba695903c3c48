"""Run a check's command in a fresh sandbox, on the workspace or on a copy, and collect what it reported."""

import json
import os
import re
import stat
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from hashlib import sha256
from pathlib import Path

from .. import gitignore, limits, text
from ..backends.access import SHARED_MEMORY
from ..backends.launcher import Backend
from ..backends.sandbox import Sandbox
from ..backends.scratch import Scratch
from ..console import log
from ..fs import remove_tree
from ..gitignore import CACHE_FOLDERS
from ..policy.schema import CheckSpec
from ..recording.output import OnOutput, run_shell
from ..recording.recorder import Recorder
from ..tree.disk import SafeDisk
from ..tree.index import TreeIndex, parent_folders
from . import probe, results
from .adapters import ADAPTERS, junit
from .adapters.base import ProbeSetup
from .commands import Expansion, expand
from .holdout import copy_holdout, overlaps_holdout
from .judges import Ruling, Verdict, void_unless
from .probe import Selection
from .results import Problem, Signatures, TestResults, Unusable, matching_files, read_file, void, written_since
from .workspace_copy import CopyContents, Files, WorkspaceCopy
from .yardstick import MixedTree, build_folders

OUTPUT_TAIL_BYTES = 64 * limits.KIB
RULINGS_FORMAT = 'Each line must be like {"value": ..., "reason": "...", "before": "...", "after": "..."}'


@dataclass
class CheckRun:
    """The result of one run of a check's command."""

    sandbox: Sandbox
    expansion: Expansion
    seconds: float
    output: str  # The last part of it.
    results: TestResults | None = None  # None: no runner reported.
    outside_modules: list[str] = field(default_factory=list)
    rulings: list[Ruling] | None = None
    unusable: list[Problem] = field(default_factory=list)

    @property
    def code(self) -> int:
        return self.sandbox.status or 0


@dataclass(frozen=True)
class BytecodeCaches:
    """The folders from which Python may load bytecode, and the one to which it writes."""

    read: tuple[Path, ...] = ()
    write: Path | None = None


def expand_on_disk(disk: SafeDisk, command: str, workspace: Path) -> Expansion:
    """Follow a command through the files as they are on the disk."""

    def read(path: str) -> bytes | None:
        try:
            is_inside = not path.startswith(("/", "../")) and path != ".." and "\0" not in path
            return read_file(disk, os.fsencode(path), limits.MAX_CHECK_SOURCE_BYTES) if is_inside else None
        except Unusable:
            return None

    return expand(make_paths_relative(command, workspace), read)


def make_paths_relative(command: str, workspace: Path) -> str:
    """Replace the workspace's absolute path in a command with a dot."""
    return re.sub(re.escape(str(workspace)) + r"(?![\w.+-])", ".", command)


@dataclass(frozen=True)
class CheckExecutor:
    """Runs one check's command, with the probe installed."""

    check: CheckSpec
    backend: Backend
    env: Mapping[str, str]
    check_cancelled: Callable[[], None]

    def without(self, *keys: str) -> "CheckExecutor":
        """Return an executor of the same check with these keys unset."""
        return replace(self, check=self.check.model_copy(update=dict.fromkeys(keys)))

    def run(
        self,
        tree: Files,
        keep: OnOutput,
        *,
        copy: WorkspaceCopy | None = None,
        selection: Selection | None = None,
        timeout: float | None = None,
        caches: BytecodeCaches | None = None,
        keep_errors: OnOutput | None = None,
    ) -> CheckRun:
        """Run the check in the workspace or in a copy, which holds `tree`."""
        check, caches = self.check, caches or BytecodeCaches()
        backend, env = (copy.backend, copy.view.environment(self.env)) if copy else (self.backend, self.env)
        view, workspace = backend.confinement.copy, backend.confinement.workspace
        command = view.redirect(check.run) if view else check.run
        tail = bytearray()

        def keep_tail(stream: object, data: bytes) -> None:
            tail.extend(data)
            del tail[:-OUTPUT_TAIL_BYTES]
            keep(stream, data)

        with ExitStack() as stack:
            disk = stack.enter_context(closing(backend.confinement.open_disk()))
            expansion, folder = expand_on_disk(disk, command, workspace), None
            if not expansion.is_plain:
                folder = stack.enter_context(closing(Scratch(backend.confinement.scratch_root))).path
                backend = backend.with_paths(read=caches.read, write=[folder, *filter(None, [caches.write])])
                probe.install(folder, _probe_settings(backend, tree, disk, caches))
                cache = next(iter(backend.private.writable), None)
                setup = ProbeSetup(folder, tree, expansion, env, backend.python_command(), cache)
                for adapter in ADAPTERS.values():
                    if not check.junit or adapter.runs_with_junit:
                        adapter.attach(setup)
                command = probe.attach(setup, command, workspace, selection)
            old_reports, old_rulings = (
                matching_files(disk, pattern) if pattern else {} for pattern in _report_patterns(check)
            )

            started = time.monotonic()
            timeout, check_cancelled = timeout or check.timeout, self.check_cancelled
            sandbox = run_shell(backend, command, env, timeout, keep_tail, check_cancelled, keep_errors=keep_errors)
            run = CheckRun(sandbox, expansion, time.monotonic() - started, tail.decode(errors="replace"))
            log(
                "debug", "check.ran", check=check.name, on_copy=bool(copy), partial=bool(selection), seconds=run.seconds
            )
            try:
                run.results, run.outside_modules = probe.read_report(folder) if folder else (None, [])
            except (Unusable, OSError) as why:
                run.unusable.append(void("report-unusable", str(why)))
            if check.junit:
                _add_reports(run, disk, workspace, check.junit, old_reports)
            if check.rulings and selection is None:
                _add_rulings(run, disk, check.rulings, old_rulings)
        return run


def _report_patterns(check: CheckSpec) -> tuple[str | None, str | None]:
    """Return the patterns of a check's JUnit reports and of its rulings file."""
    return check.junit, check.rulings and gitignore.exact_pattern(check.rulings)


def _probe_settings(backend: Backend, tree: Files, disk: SafeDisk, caches: BytecodeCaches) -> dict[str, list[object]]:
    """Return the settings that the probe reads in every Python process."""
    confinement, modules = backend.confinement, probe.importable_modules(tree)
    manifests = "\n".join(results.read_text(disk, name) for name in (b"pyproject.toml", b"setup.cfg", b"setup.py"))
    names = {name.lower().replace("-", "_") for name in re.findall(r"\bname\s*=\s*[\"']?([\w-]+)", manifests)}
    distributed = [name for root, _, name in (m.rpartition("/") for m in modules) if root or name.lower() in names]
    original = confinement.copy.redirected_from if confinement.copy else []
    # The agent's private folders lie beside those of the checks.
    private = [backend.private.base.parent] if backend.private.base else []
    return {
        "workspace": [confinement.workspace],
        "original": [*original],
        "writable": [*confinement.writable, *original, *private, SHARED_MEMORY, confinement.scratch_root],
        "bytecode": [*caches.read, *filter(None, [caches.write])],
        "module": [*modules],
        "runner": [f"{adapter.python_module}:{name}" for name, adapter in ADAPTERS.items() if adapter.python_module],
        "distributed": [*distributed],
    }


def _add_reports(run: CheckRun, disk: SafeDisk, workspace: Path, pattern: str, before: Signatures) -> None:
    """Add the tests of the JUnit reports that this run wrote."""
    reported, name, remaining_bytes = run.results or TestResults(), pattern, limits.MAX_JUNIT_BYTES
    counted = "pytest" if "pytest" in reported.runners else None
    try:
        for path in written_since(disk, pattern, before):
            name = os.fsdecode(path)
            data = read_file(disk, path, remaining_bytes)
            remaining_bytes -= len(data)
            junit.add_report(reported, data, str(workspace), without=counted)
        run.results = reported
    except Unusable as why:
        run.unusable.append(void("report-unusable", f"the report {name} cannot be used: {why}"))


def _add_rulings(run: CheckRun, disk: SafeDisk, name: str, before: Signatures) -> None:
    try:
        written_since(disk, gitignore.exact_pattern(name), before)
        run.rulings = _parse_rulings(read_file(disk, os.fsencode(name), limits.MAX_RULINGS_BYTES))
    except Unusable as why:
        run.unusable.append(void("rulings-unusable", f"the rulings in {name} cannot be used: {why}"))


def _parse_rulings(data: bytes) -> list[Ruling]:
    """Parse a judge's JSON Lines file, and test each verdict in it. Raises Unusable."""
    try:
        lines = enumerate(text.decode(data).split("\n"), start=1)
    except UnicodeDecodeError:
        raise Unusable("it is not text. Save it as UTF-8") from None
    verdicts = [_parse_verdict(number, line) for number, line in lines if line.strip()]
    if not verdicts:
        raise Unusable("the file is empty")
    return void_unless(verdicts)


def _parse_verdict(number: int, line: str) -> Verdict:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        raise Unusable(f"line {number} is cut off, or is not JSON. {RULINGS_FORMAT}") from None
    fields = {key.strip().lower(): value for key, value in row.items()} if isinstance(row, dict) else {}
    for name in ("value", "reason", "before", "after"):
        if name not in fields or not (name == "value" or isinstance(fields[name], str)):
            raise Unusable(f'line {number} has no {"" if name == "value" else "text under "}"{name}". {RULINGS_FORMAT}')
    return Verdict(fields["value"], fields["reason"], fields["before"], fields["after"])


class TreeRunner:
    """Runs one check on the workspace, or on any other tree through one reused copy."""

    def __init__(self, executor: CheckExecutor, recorder: Recorder, holdout: Path | None, start: Files | None) -> None:
        """`start` is the starting tree, or None if the agent changed packages, so that no run is free of its work."""
        self._executor, self._recorder, self._holdout_folder, self._start = executor, recorder, holdout, start
        self._stack = ExitStack()

    def close(self) -> None:
        self._stack.close()

    def run_current(self, keep: OnOutput, selection: Selection | None) -> CheckRun:
        """Run on the current tree. With held-out tests it runs on a copy, so that they never enter the workspace."""
        files = dict(self._recorder.index.tree.files)
        if self._holdout_folder is not None:
            return self.run_on_copy(MixedTree(files, {}), keep, selection, None, rulings=True)
        return self._executor.run(files, keep, selection=selection, caches=self._caches(MixedTree(files, {})))

    def run_on_copy(
        self,
        tree: MixedTree,
        keep: OnOutput,
        selection: Selection | None,
        timeout: float | None,
        *,
        rulings: bool = False,
    ) -> CheckRun:
        self._fill(tree)
        if shown := self._copy.view.read_only:
            names = text.join_first(list(map(text.printable, shown)), 6)
            keep(None, f"--- supervisor: read-only in this copy: {names}\n".encode())
        executor = self._executor if rulings else self._executor.without("rulings")
        files = dict(tree.files)
        for path in tree.replaced.keys() & files.keys():
            files[path] = files[path]._replace(sha256=sha256(tree.replaced[path]).hexdigest())
        caches = self._caches(tree)
        return executor.run(files, keep, copy=self._copy, selection=selection, timeout=timeout, caches=caches)

    @cached_property
    def _copy(self) -> WorkspaceCopy:
        backend = self._executor.backend
        workspace = backend.confinement.workspace
        copy = WorkspaceCopy(backend, workspace, workspace.name, self._recorder.check_cancelled)
        return self._stack.enter_context(closing(copy))

    def _fill(self, tree: MixedTree) -> None:
        """Make the copy hold a tree and the held-out tests. Raises Unusable."""
        check, holdout, ledger = self._executor.check, self._executor.check.holdout, self._recorder.index
        reports = gitignore.Patterns(filter(None, _report_patterns(check)))

        def is_wanted(path: bytes) -> bool:
            """Whether to take a path from the workspace. Reports are excluded: the host reads them from the copy."""
            is_built = (path + b"/").startswith(built)
            is_report = reports.match(path) or reports.names_path_in(path)
            return not (is_built or is_report or overlaps_holdout(holdout, path))

        # Leave out build output: cargo would treat a build of other sources as up to date.
        built = build_folders(tree.files)
        files = {p: v for p, v in tree.files.items() if not overlaps_holdout(holdout, p) and not p.startswith(built)}
        non_empty = {folder for path in ledger.tree.files for folder in parent_folders(path)}
        empty = list(filter(is_wanted, ledger.folders - non_empty))
        try:
            ignored = list(filter(is_wanted, self._ignored))
            contents = CopyContents(files, ledger.tree.files, ignored, empty, tree.replaced)
            with closing(self._recorder.open_store()) as store:
                absent = self._copy.fill(contents, store)
        except OSError as error:
            raise Unusable(f"the workspace could not be copied: {error}") from None
        # A check seldom needs a removed file, such as an old checkpoint, but it does need a replaced one.
        if replaced := sorted(path for path in absent if path in ledger.tree.files):
            raise Unusable(
                f"the old version of {os.fsdecode(replaced[0])} was not stored. To "
                "store larger files, raise record.keep"
            )
        if holdout and self._holdout_folder:
            copy_holdout(holdout, self._holdout_folder, self._copy.root)

    @cached_property
    def _ignored(self) -> list[bytes]:
        return list(_ignored_paths(self._recorder.index))

    def _caches(self, tree: MixedTree) -> BytecodeCaches:
        """Choose the bytecode caches. Only a run without any of the agent's work may write to the persistent one."""
        base = self._executor.backend.private.base
        if base is None:
            return BytecodeCaches()
        (persistent := base / "bytecode").mkdir(exist_ok=True)
        start = self._start
        if start is not None and not tree.replaced and tree.files == start:
            if len(os.listdir(persistent)) > limits.MAX_BYTECODE_FILES:
                remove_tree(persistent)
                persistent.mkdir(exist_ok=True)
            return BytecodeCaches(write=persistent)
        return BytecodeCaches((persistent,), self._temporary_cache)

    @cached_property
    def _temporary_cache(self) -> Path:
        return self._stack.enter_context(closing(Scratch(self._executor.backend.confinement.scratch_root))).path


def _ignored_paths(ledger: TreeIndex) -> Iterator[bytes]:
    """Yield the outermost paths of the workspace that are not recorded, except caches."""
    rules = ledger.ignore_rules
    for folder in ledger.folders:
        try:
            fd = ledger.disk.open(folder or b".", os.O_DIRECTORY)
        except OSError:
            continue
        try:
            for name in map(os.fsencode, os.listdir(fd)):
                path = os.path.join(folder, name)
                if path not in ledger.tree.files and path not in ledger.folders and name not in CACHE_FOLDERS:
                    is_folder = stat.S_ISDIR(os.lstat(name, dir_fd=fd).st_mode)
                    if rules.ignores_folder(path) if is_folder else rules.ignores_file(path):
                        yield path
        finally:
            os.close(fd)
