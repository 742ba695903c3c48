"""Write the workspace's journal entries: snapshots, file changes, gaps and findings."""

import contextlib
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from pathlib import Path

from msgspec import UNSET, structs

from .. import limits, text
from ..backends.access import Confinement
from ..backends.launcher import Backend
from ..console import ProgressBar
from ..fs import is_within, real_path
from ..gitignore import IgnoreRules, Patterns, exact_pattern
from ..journal.entries import (
    ArtifactChange,
    ArtifactFile,
    AuditFinding,
    FileBase,
    FileChange,
    FileState,
    RecordGap,
    TreeSnapshot,
    UnreadablePath,
)
from ..journal.values import to_journal_value, to_name
from ..journal.writer import Journal
from ..outcome.rules import artifact_patterns
from ..policy.environment import SandboxEnvironment
from ..policy.load import WORKSPACE_FILE
from ..policy.schema import Policy
from ..policy.secrets import MAX_DOTENV_BYTES, is_dotenv
from ..replay.secrets import SecretNotingWriter
from ..state_dir import RunFolder
from ..store.reader import ContentMissing, Store
from ..tree.index import Change, TreeIndex, parent_folders
from ..tree.kept import KeptFiles
from ..tree.tree import Version, file_change, same_content, store_manifest
from . import git
from .artifacts import REFUSED_LINK, OutputFile, OutputTracker, literal_part
from .coding_agents import CodingAgentDetector
from .hooks import HookWatch
from .network import TrafficRecorder
from .originals import Originals
from .outside_edits import OutsideEdits
from .pipeline import files_downstream
from .place import WorkspacePlace
from .touches import Touches
from .writers import Writers

MAX_GAPS_PER_KIND = 100
MAX_IGNORED_LINES = 1000


class Recorder:
    """Keeps the journal in step with the workspace, from the first snapshot to the last check."""

    def __init__(
        self,
        confinement: Confinement,
        policy: Policy,
        environment: SandboxEnvironment,
        journal: Journal,
        store: SecretNotingWriter,
        folder: RunFolder,
        check_cancelled: Callable[[], None],
    ) -> None:
        self.journal = journal
        self.mask = environment.mask
        self.denied_paths: set[Path] = set()  # Each is journalled once.
        self.check_cancelled = check_cancelled
        self.sampled = False
        self.changes = 0
        self.starting_files: Mapping[bytes, Version] | None = None
        self.written: set[bytes] = set()  # Paths whose present content is the agent's work.
        self.authors: Mapping[bytes, int | None] = {}  # The command behind each change that is not yet read.

        self._artifacts = artifact_patterns(list(policy.contract.artifacts))
        included = [*policy.record.inputs, *policy.contract.protect, *self._artifacts.lines]
        metric_files = [metric.file for metric in policy.contract.metric]
        included += map(exact_pattern, [*metric_files, *policy.sandbox.hooks])
        ignore_rules = IgnoreRules(policy.record.ignore, included)
        disk = confinement.open_disk()
        self.index = TreeIndex(disk, ignore_rules, store, Patterns(policy.record.inputs), policy.record.keep)
        kept = KeptFiles(disk, store, folder, policy.limits.disk_free or 0, check_cancelled)
        self.originals = Originals(disk, self.index, kept, journal, self.record_gap)
        on_host, has_outputs = confinement.on_host(), bool(policy.contract.artifacts or metric_files)
        self.place = WorkspacePlace(confinement, disk)
        self.writers = Writers(on_host.workspace, is_private=bool(confinement.copy), has_outputs=has_outputs)
        self.touches = Touches(
            disk,
            self.index,
            self.originals,
            journal,
            store,
            self.record,
            self.record_gap,
            check_cancelled,
            self.writers,
            self.place,
        )
        if has_outputs:
            patterns = (*policy.contract.artifacts, *metric_files)
            self.touches.output_parts = [] if confinement.copy else [*map(literal_part, patterns)]
            git_folders = [confinement.outer_git] if confinement.outer_git else []
            self.touches.granted = [path for path in confinement.writable[1:] if not is_within(path, git_folders)]
        self.outputs = OutputTracker(
            on_host, self.index, self.written, policy.contract.artifacts, metric_files, check_cancelled, self.writers
        )
        self.outside = OutsideEdits(store, self.open_store)
        self.own_output: set[bytes] = set()  # The workspace files to which supervisor's own output goes.
        self.overwritten: set[bytes] = set()  # Artifacts outside the tree that someone else changed during a check.
        self.policy_files = Patterns(())  # Those in the workspace. The run has read them, so others may edit them.
        self._workspace, self._began_ns = on_host.workspace, time.time_ns()
        # The real path and the digest of each artifact that the tree lacks under its name.
        self._outside_tree: dict[bytes, tuple[Path, str]] = {}
        self.traffic = TrafficRecorder(journal, store, self.mask, self.record_gap)
        self.agent_detector = CodingAgentDetector(confinement.workspace, policy.agent.transcript)
        self.hooks = HookWatch(on_host, policy.sandbox.hooks, self.index.tree)
        self._store, self._disk = store, disk
        self._git: git.GitState | None = None
        self._git_signature: git.FolderSignature | None = None  # From just before git was last asked.
        self._edits_at_start: int | None = None  # The tree's edit count, until the first `after` snapshot.
        self._git_readable = self._has_agent = True
        self._manifest = (-1, "")  # The tree's edit count when its manifest was last stored, and the digest.
        self._may_wait_for_holds = bool(policy.hold.gpus or policy.hold.gpu or policy.hold.resources)
        self._gap_counts = Counter[str]()

    def scan_before_holds(self) -> None:
        """Do the slow first scan now if the run may wait for holds, so that they are not idle during it."""
        if self._may_wait_for_holds:
            self._read_workspace()

    def _read_workspace(self) -> None:
        self.place.require_unmoved()
        for _ in self._scan("reading the workspace", at_start=True):
            pass
        self.outputs.scan(by_agent=False)
        for path in filter(is_dotenv, self.index.tree.files):
            self._mask_dotenv(path, untrusted=False)

    def _mask_dotenv(self, path: bytes, *, untrusted: bool) -> None:
        with contextlib.suppress(OSError), open(self.index.disk.open(path), "rb") as file:
            self.mask.add_dotenv(file.read(MAX_DOTENV_BYTES) or b"", untrusted=untrusted)

    def _note_replaced_secrets(self) -> None:
        """Search the changed files' old versions. An earlier run may have stored them, not knowing the secrets."""
        files = self.index.tree.files
        replaced = {
            old.sha256
            for path, old in (self.starting_files or {}).items()
            if old.stored and old.size <= limits.MAX_PATCHED_FILE_BYTES and not same_content(old, files.get(path))
        }
        if replaced:
            with contextlib.closing(self.open_store()) as store:
                for digest in replaced:
                    self.check_cancelled()
                    with contextlib.suppress(ContentMissing):
                        self._store.note_secrets(digest, store.stream(digest))

    def snapshot_before(
        self, backend: Backend, starting_tree: Callable[[], Mapping[bytes, Version]] | None = None
    ) -> None:
        """Write the `before` snapshot. With `starting_tree`, of that tree: the next scan finds how the disk differs."""
        self.place.require_unmoved()
        if git.in_repository(backend):
            self._git_signature = git.folder_signature(self._disk)
            self._git = git.read_git_during(self._read_workspace, backend, self.check_cancelled)
            if self._git is None:
                self._git_readable = False
                self.record_gap("git", "git is missing or cannot read this repository")
        else:
            self._read_workspace()
        self._has_agent = not starting_tree
        if starting_tree:
            self.index.reset_to(starting_tree())
        else:
            self._edits_at_start = self.index.tree.edits
        environments = [to_name(path) for path in sorted(self.index.ignore_rules.virtualenvs)]
        snapshot = structs.replace(self._snapshot("before"), environments=environments)
        if self._disk.git_folder:
            snapshot.git_folder = to_journal_value(self._disk.git_folder)
        if self._git and self._git.ignored:
            tracked_first = sorted(self._git.ignored, key=lambda line: line.startswith(b"?"))
            snapshot.ignored = [to_name(line) for line in tracked_first[:MAX_IGNORED_LINES]]
        self.journal.append(snapshot)
        self.starting_files = dict(self.index.tree.files)
        self.hooks.start(backend, self._git, self.starting_files, trusts_history=not starting_tree)

    def record_all_changes(self) -> None:
        """Scan the whole workspace, and record every change that is not yet in the journal."""
        for change in self._scan("reading what changed"):
            self.record([change], self.authors.get(change[0]))

    def snapshot_after(self, backend: Backend) -> None:
        """Write the `after` snapshot, with the artifacts and whether the agent wrote each."""
        files = self.index.tree.files
        matches = self.outputs.scan(by_agent=True)  # First, so that a write during this scan is noticed.
        for path in self.writers.end_turn():
            if version := files.get(path):  # The entries so far credit all of it to the run.
                self._append(
                    structs.replace(file_change(path, version, version, None), mixed=True), path, version, version
                )
        for path, base in self.outside.bases():
            self.journal.append(FileBase(to_name(path), FileState(*base)))
        self.place.require_unmoved()
        if self._edits_at_start != self.index.tree.edits or self.touches.may_have_changed(bool):
            self._git_signature = None  # The snapshot needs git's new status.
        self._edits_at_start = None
        self.compare_git(backend)
        for history in git.count_commits(backend, self._disk, self.touches.git.moved):
            self.journal.append(history)
        if self.mask.has_values:
            self._note_replaced_secrets()
        artifacts = [
            self._artifact(path, self._workspace / os.fsdecode(path), found, path in self.written)
            for path in (sorted(files) if self._artifacts else ())
            if self._artifacts.match(path) and (found := files[path]).kind != "link"
            if path not in self.index.unreadable
        ]
        for link in matches.refused:
            self.record_gap("artifact", REFUSED_LINK, os.fsencode(link))
        others = self._artifacts_outside_tree(matches.files)
        self._outside_tree = {name: (output.path, version.sha256) for name, (output, version) in others.items()}
        for name, (output, version) in others.items():
            artifacts.append(self._artifact(name, output.path, version, self.outputs.is_written(output)))
            artifacts[-1].target = to_journal_value(output.path)
        self.writers.forget_recent()
        self.journal.append(structs.replace(self._snapshot("after"), artifacts=artifacts))

    def _artifact(self, name: bytes, path: Path, version: Version, written: bool) -> ArtifactFile:
        written = written and not self.writers.other_writer(path)
        return ArtifactFile(
            to_name(name), version.sha256, version.size, written, shared=self.writers.is_shared(path) or UNSET
        )

    def _artifacts_outside_tree(self, artifacts: list[OutputFile]) -> dict[bytes, tuple[OutputFile, Version]]:
        """Select the artifacts that lie behind a link, in a granted folder or in an ignored one."""
        found = {}
        for output in artifacts:
            name = os.fsencode(output.name)
            in_tree = name in self.index.tree.files and not output.linked
            if not in_tree and (version := self.outputs.version(output)):
                found[name] = output, version
        return found

    def record_check_changes(self, name: str, phase: str = "final", *, on_copy: bool = False) -> None:
        """Record the files and artifacts that a check changed. They no longer count as the agent's work.

        A check that ran `on_copy` has not reported what it wrote in granted folders.
        """
        self.place.require_unmoved()
        for change in self._scan("reading what the check changed"):
            entry = self._change_entry(change, None)
            self._append(entry if entry.outside else structs.replace(entry, check=name, phase=phase), *change)
            if not same_content(*change[1:]):
                self.written.discard(change[0])
        now = self._artifacts_outside_tree(self.outputs.scan(by_agent=False).files)
        for path, (real, digest) in list(self._outside_tree.items()):
            if path not in now or now[path][1].sha256 != digest:
                del self._outside_tree[path]
                is_redirected = not os.path.lexists(self._workspace / os.fsdecode(path)) or (
                    path in now and now[path][0].path != real
                )
                if on_copy or is_redirected or self.writers.wrote_recently(real):
                    self.journal.append(ArtifactChange(path=to_name(path), check=name))
                else:
                    self.overwritten.add(path)
        self.writers.forget_recent()

    def changed_by_others(self) -> dict[bytes, bool]:
        """Map each path that someone else has changed to whether it is new. Our policy and output are left out."""
        return {path: is_new for path, is_new in self.outside.changed().items() if not self._is_harmless(path)}

    def _is_harmless(self, path: bytes) -> bool:
        return path in self._output_files or path == WORKSPACE_FILE.encode() or self.policy_files.match(path)

    @cached_property
    def _output_files(self) -> set[bytes]:
        root = f"{self._workspace}/"
        piped = (os.fsencode(path.removeprefix(root)) for path in files_downstream() if path.startswith(root))
        return {*self.own_output, *piped}

    @property
    def has_company(self) -> bool:
        """Whether someone else is known to work in the workspace."""
        neighbours = self.writers.neighbours
        return bool(self.changed_by_others() or (neighbours and neighbours.in_workspace()))

    def indistinct_neighbours(self) -> list[str]:
        """List the other runs in the workspace, if their changes could not be told from this run's."""
        neighbours = self.writers.neighbours if self.touches.was_blind else None
        return [other.run for other in neighbours.in_workspace()] if neighbours else []

    def rewritten_by_others(self, since_ns: int) -> list[bytes]:
        """List the files that someone else has written since then, even if with the content that they had."""
        index = self.index
        return [
            path
            for path, status in index.find_changed_paths()[1]
            if path in index.tree.files and status.st_mtime_ns >= since_ns and not index.looks_unchanged(path, status)
            if not self._is_harmless(path) and self.touches.is_untouched_since_read(path)
        ]

    def open_store(self) -> Store:
        """Return a reader of all that has been stored so far. The caller closes it."""
        self._store.publish()
        return Store(self._store.folder)

    def record(self, changes: list[Change], command: int | None) -> None:
        """Write an entry for each change, and update which paths count as written by the agent."""
        for change in changes:
            path, before, after = change
            self.changes += 1
            self._append(entry := self._change_entry(change, command), *change)
            if not same_content(before, after):
                if after and is_dotenv(path):
                    self._mask_dotenv(path, untrusted=True)
                by_agent = not (entry.outside or entry.mixed) and (command is not None or self.sampled)
                (self.written.add if by_agent and after else self.written.discard)(path)

    def _append(self, entry: FileChange, path: bytes, before: Version | None, after: Version | None) -> None:
        self.journal.append(entry)
        self.outside.add((path, before, after), outside=bool(entry.outside), mixed=bool(entry.mixed))
        if (entry.outside or entry.mixed) and not same_content(before, after):
            self.writers.note_outside_change(path, exists=after is not None)

    def _change_entry(self, change: Change, command: int | None) -> FileChange:
        entry = file_change(*change, command)
        if command is None and self.touches.has_started:
            author = self.touches.author(change[0])
            entry.outside, entry.mixed = author == "outside" or UNSET, author == "mixed" or UNSET
        return entry

    def record_gap(self, what: str, why: str, path: bytes = b"") -> None:
        """Record that something is missing from the record, and why."""
        self._gap_counts[what] += 1
        if self._gap_counts[what] <= MAX_GAPS_PER_KIND:
            self.journal.append(RecordGap(what=what, why=why, path=to_name(path) or None))

    def record_finding(self, id: str, severity: str, message: str, steps: list[int]) -> None:
        self.journal.append(AuditFinding(id=id, severity=severity, message=self.mask.mask_nested(message), steps=steps))

    def compare_git(self, backend: Backend) -> None:
        """Read git's state again if its folder has changed. Record a finding for each new hook or setting."""
        self.record_new_hooks()
        if not self._git_readable or not git.in_repository(backend):
            self._git = None
            return
        known, self._git_signature = self._git_signature, git.folder_signature(self._disk)
        if self._git and known and known == self._git_signature:
            return
        before, self._git = self._git, git.read_git(backend, self.check_cancelled)
        if self._git is None and before is not None:
            self._git_readable = False
            message = "git can no longer read this repository, so new hooks cannot be ruled out. Look at .git."
            self.record_finding("git-unreadable", "high", message, [])

    def record_new_hooks(self) -> None:
        if self.starting_files is None:
            return
        if self.place.has_moved():
            self.record_gap("hooks", "the workspace was not searched for new git hooks, since it has moved")
            return
        for finding in self.hooks.findings(self._is_by_others):
            self.record_finding(*finding, [])

    def _is_by_others(self, path: Path) -> bool:
        """Whether a file in the workspace has changed during the run, and the run's processes had no part in that."""
        spellings = {path, real_path(path)}
        if not all(is_within(each, [self._workspace]) for each in spellings):
            return False
        names = [os.fsencode(each.relative_to(self._workspace)) for each in spellings]
        places = {place for name in names for place in (name, *parent_folders(name))}
        status = self._disk.status_or_none(names[0])
        is_new = status is not None and status.st_ctime_ns >= self._began_ns
        return is_new and self._has_agent and not self.touches.may_have_changed(places.__contains__)

    def _scan(self, title: str, *, at_start: bool = False) -> Iterator[Change]:
        with contextlib.closing(ProgressBar(title)) as progress:

            def on_progress(*figures: int) -> None:
                self.check_cancelled()
                progress.update(*figures)

            yield from self.index.scan(on_progress, at_start=at_start)

    def _snapshot(self, phase: str) -> TreeSnapshot:
        """Store the tree's manifest, and return the fields that every snapshot has."""
        index = self.index
        if self._store.over_budget and "contents" not in self._gap_counts:
            self.record_gap("contents", "record.budget is spent, so some files were hashed and not stored")

        if self._manifest[0] != index.tree.edits:
            self._manifest = index.tree.edits, store_manifest(index.tree.files, self._store)
        unread = {*index.unreadable, *(path for top in index.unreadable for path in index.tree.below(top))}
        read = len(index.tree.files) - len(unread & index.tree.files.keys())
        return TreeSnapshot(
            phase=phase,
            tree=index.tree.digest(),
            read=read,
            found=read + len(unread),
            unreadable=unreadable_paths(index),
            manifest=self._manifest[1],
            git=self._git.summary() if self._git else None,
        )

    def record_leftovers(self, who: str, leftovers: list[list[str]], step: int) -> None:
        """Record a finding for the processes that outlived the agent or a check, if any did."""
        if leftovers:
            lines = [text.shorten(" ".join(self.mask.mask_command(argv)), 60) for argv in leftovers]
            were = "1 process was" if len(lines) == 1 else f"{len(lines):,} processes were"
            message = f"{were} left by {who} and ended: {text.join_first(lines)}"
            self.record_finding("leftover-processes", "low", message, [step])


def unreadable_paths(index: TreeIndex) -> list[UnreadablePath]:
    """List the paths that the last scan could not read, for a `tree.snapshot` entry."""
    return [
        UnreadablePath(path=to_name(path), folder=path in index.folders, why=why)
        for path, why in sorted(index.unreadable.items())
    ]
