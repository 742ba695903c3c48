"""Write the workspace's journal entries: snapshots, file changes, gaps and findings."""

import contextlib
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from msgspec import UNSET, structs

from .. import limits, text
from ..backends.access import Confinement
from ..backends.launcher import Backend
from ..console import ProgressBar
from ..gitignore import IgnoreRules, Patterns, exact_pattern
from ..journal.entries import (
    ArtifactChange,
    ArtifactFile,
    AuditFinding,
    FileChange,
    RecordGap,
    TreeSnapshot,
    UnreadablePath,
)
from ..journal.values import to_journal_value, to_name
from ..journal.writer import Journal
from ..outcome.rules import artifact_patterns
from ..policy.environment import SandboxEnvironment
from ..policy.schema import Policy
from ..policy.secrets import MAX_DOTENV_BYTES, is_dotenv
from ..replay.secrets import SecretNotingWriter
from ..state_dir import RunFolder
from ..store.reader import ContentMissing, Store
from ..tree import tree
from ..tree.index import Change, TreeIndex
from ..tree.kept import KeptFiles
from ..tree.tree import Version, file_change, same_content
from . import git
from .artifacts import REFUSED_LINK, OutputFile, OutputTracker
from .coding_agents import CodingAgentDetector
from .hooks import HookWatch
from .network import TrafficRecorder
from .originals import Originals
from .touches import Touches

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
        self.touches = Touches(
            disk, self.index, self.originals, journal, store, self.record, self.record_gap, check_cancelled
        )
        self.outputs = OutputTracker(
            confinement.on_host(), self.index, self.written, policy.contract.artifacts, metric_files, check_cancelled
        )
        self._outside_tree: dict[bytes, str] = {}  # Digests of the artifacts that the tree lacks under their names.
        self.traffic = TrafficRecorder(journal, store, self.mask, self.record_gap)
        self.agent_detector = CodingAgentDetector(confinement.workspace, policy.agent.transcript)
        self.hooks = HookWatch(confinement.on_host(), policy.sandbox.hooks, self.index.tree)
        self._store, self._disk = store, disk
        self._git: git.GitState | None = None
        self._git_readable = True
        self._manifest = (-1, "")  # The tree's edit count when its manifest was last stored, and the digest.
        self._may_wait_for_holds = bool(policy.hold.gpus or policy.hold.gpu or policy.hold.resources)
        self._gap_counts = Counter[str]()

    def scan_before_holds(self) -> None:
        """Do the slow first scan now if the run may wait for holds, so that they are not idle during it."""
        if self._may_wait_for_holds:
            self._read_workspace()

    def _read_workspace(self) -> None:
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
        self._read_workspace()
        if starting_tree:
            self.index.reset_to(starting_tree())
        if git.in_repository(backend):
            self._git = git.read_git(backend, self.check_cancelled)
            if self._git is None:
                self._git_readable = False
                self.record_gap("git", "git is missing or cannot read this repository")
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
        self.compare_git(backend)
        for history in git.count_commits(backend, self._disk, self.touches.git.moved):
            self.journal.append(history)
        if self.mask.has_values:
            self._note_replaced_secrets()
        files = self.index.tree.files
        artifacts = [
            ArtifactFile(path=to_name(path), sha256=found.sha256, size=found.size, written=path in self.written)
            for path in (sorted(files) if self._artifacts else ())
            if self._artifacts.match(path) and (found := files[path]).kind != "link"
            if path not in self.index.unreadable
        ]
        matches = self.outputs.scan(by_agent=True)
        for name in matches.refused:
            self.record_gap("artifact", REFUSED_LINK, os.fsencode(name))
        others = self._artifacts_outside_tree(matches.files)
        self._outside_tree = {name: version.sha256 for name, (_, version) in others.items()}
        artifacts += [
            ArtifactFile(
                path=to_name(name),
                sha256=version.sha256,
                size=version.size,
                written=self.outputs.is_written(output),
                target=to_journal_value(output.path),
            )
            for name, (output, version) in others.items()
        ]
        self.journal.append(structs.replace(self._snapshot("after"), artifacts=artifacts))

    def _artifacts_outside_tree(self, artifacts: list[OutputFile]) -> dict[bytes, tuple[OutputFile, Version]]:
        """Select the artifacts that lie behind a link, in a granted folder or in an ignored one."""
        found = {}
        for output in artifacts:
            name = os.fsencode(output.name)
            in_tree = name in self.index.tree.files and not output.linked
            if not in_tree and (version := self.outputs.version(output)):
                found[name] = output, version
        return found

    def record_check_changes(self, name: str, phase: str = "final") -> None:
        """Record the files and artifacts that a check changed. They no longer count as the agent's work."""
        for change in self._scan("reading what the check changed"):
            entry = self._change_entry(change, None)
            self.journal.append(entry if entry.outside else structs.replace(entry, check=name, phase=phase))
            if not same_content(*change[1:]):
                self.written.discard(change[0])
        now = self._artifacts_outside_tree(self.outputs.scan(by_agent=False).files)
        for path, digest in list(self._outside_tree.items()):
            if path not in now or now[path][1].sha256 != digest:
                del self._outside_tree[path]
                self.journal.append(ArtifactChange(path=to_name(path), check=name))

    def open_store(self) -> Store:
        """Return a reader of all that has been stored so far. The caller closes it."""
        self._store.publish()
        return Store(self._store.folder)

    def record(self, changes: list[Change], command: int | None) -> None:
        """Write an entry for each change, and update which paths count as written by the agent."""
        for change in changes:
            path, before, after = change
            self.changes += 1
            self.journal.append(entry := self._change_entry(change, command))
            if not same_content(before, after):
                if after and is_dotenv(path):
                    self._mask_dotenv(path, untrusted=True)
                by_agent = not (entry.outside or entry.mixed) and (command is not None or self.sampled)
                (self.written.add if by_agent and after else self.written.discard)(path)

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
        """Read git's state again, and record a finding for each new hook or setting that runs a command."""
        self.record_new_hooks()
        if not self._git_readable or not git.in_repository(backend):
            self._git = None
            return
        before, self._git = self._git, git.read_git(backend, self.check_cancelled)
        if self._git is None and before is not None:
            self._git_readable = False
            message = "git can no longer read this repository, so new hooks cannot be ruled out. Look at .git."
            self.record_finding("git-unreadable", "high", message, [])

    def record_new_hooks(self) -> None:
        for finding in self.hooks.findings() if self.starting_files is not None else ():
            self.record_finding(*finding, [])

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
            self._manifest = index.tree.edits, self._store.put(tree.encode(index.tree.files), always=True)[0]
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
