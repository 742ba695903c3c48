"""Run git in a read-only sandbox, to read a repository's HEAD, status and history."""

import contextlib
import os
import re
import shlex
import shutil
import stat
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from .. import limits
from ..backends.launcher import Backend
from ..errors import Stopped, UsageError
from ..fs import is_within, real_path
from ..journal.entries import GitHistory, GitSummary
from ..journal.values import to_name
from ..threads import start_thread
from ..tree.disk import CLOCK_REALTIME_COARSE, is_settled, stat_signature
from ..tree.workspace import WorkspaceDisk
from .git_changes import MovedRefs
from .output import run_shell

PRELUDE = r"""
exec 2>/dev/null
part() { printf '\0%s\0' "$MARK"; }
refs() { git for-each-ref --count=1000 --format='%(objectname)'; }
tips() { git rev-parse -q --verify HEAD; refs; }
in_history() (
    cd "$1" && blob=$(git hash-object --no-filters -- "$2") || exit
    git --literal-pathspecs rev-list --full-history --ignore-missing $3 -- "$2" |
        while read -r commit; do printf '%s:./%s\n' "$commit" "$2"; done |
        git cat-file --batch-check='%(objectname)' | grep -x "$blob"
)
"""
# `status` comes last: it may run filters that the agent has configured.
STATE_SCRIPT = r"""
git rev-parse --git-dir >/dev/null || exit
git rev-parse -q --verify HEAD; part
refs; part
git --literal-pathspecs -c core.fsmonitor=false ls-files -z -- "$@"; part
git -c core.fsmonitor=false ls-files -z -t --cached --others --ignored --exclude-standard --directory; part
git -c core.fsmonitor=false status --porcelain -z --no-renames --ignore-submodules=dirty -- .
"""
MAX_COUNTED_BRANCHES = 20
MAX_SCRIPT_CHARACTERS = 60_000  # The kernel's limit for one argument is 128 KiB.
MAX_COMPARED_PATHS = 2000  # With more refs than this, asking git again is as quick.

FolderSignature = dict[bytes, bytes]


@dataclass(frozen=True)
class GitState:
    head: str | None
    status: list[bytes]
    tips: list[str]  # The commits of its branches and tags.
    tracked_hooks: list[Path]  # The files of `sandbox.hooks` that git tracks.
    ignored: list[bytes]  # "? PATH", or "H PATH" for a file that is tracked although a pattern covers it.

    def summary(self) -> GitSummary:
        lines = [to_name(line) for line in self.status[: limits.MAX_GIT_STATUS_LINES]]
        return GitSummary(head=self.head, status=lines, status_lines=len(self.status))


def in_repository(backend: Backend) -> bool:
    """Whether the workspace may be in a git repository. One that can no longer be entered counts."""
    workspace = backend.confinement.on_host().workspace
    inaccessible = not os.access(workspace, os.X_OK)
    return inaccessible or any(os.path.lexists(folder / ".git") for folder in (workspace, *workspace.parents))


def read_git(backend: Backend, check_cancelled: Callable[[], None]) -> GitState | None:
    """Return the repository's state, or None if git is not installed or cannot read it."""
    workspace = backend.confinement.workspace
    hooks = [real_path(workspace / name) for name in backend.resolved.policy.sandbox.hooks]
    names = [str(path.relative_to(workspace)) for path in hooks if is_within(path, [workspace])]
    parts = _run(backend, f"set -- .git {shlex.join(names)}{STATE_SCRIPT}", check_cancelled)
    if len(parts) < 5:
        return None
    head = parts[0].strip().decode("ascii", "replace") or None
    tracked, ignored, status = ([item for item in part.split(b"\0") if item] for part in parts[2:5])
    tips = _commits(parts[0] + parts[1])
    return GitState(head, status, tips, [workspace / os.fsdecode(path) for path in tracked], ignored)


def read_git_during(work: Callable[[], None], backend: Backend, check_cancelled: Callable[[], None]) -> GitState | None:
    """Do `work` while git runs, and then return what `read_git` does. If `work` raises, git is ended first."""
    states, errors, abandoned = list[GitState | None](), list[BaseException](), threading.Event()

    def check_wanted() -> None:
        check_cancelled()
        if abandoned.is_set():
            raise Stopped("git's answer is no longer needed")

    def read() -> None:
        try:
            states.append(read_git(backend, check_wanted))
        except BaseException as error:
            errors.append(error)

    thread = start_thread("git", read)
    try:
        work()
    except BaseException:
        abandoned.set()
        raise
    finally:
        thread.join()
    if errors:
        raise errors[0]
    return states[0]


def folder_signature(disk: WorkspaceDisk) -> FolderSignature | None:
    """Return what changes with the settings, index or refs of the workspace's own repository.

    While it stays the same, git can still read the repository. Return None if that cannot be told from `.git` alone.
    """
    tick = time.clock_gettime_ns(CLOCK_REALTIME_COARSE)
    try:
        statuses = disk.list_folder(b".git")
        with open(disk.open(b".git/config"), "rb") as file:
            config = file.read(limits.MAX_GIT_SETTINGS_BYTES) or b""
    except OSError:
        return None
    below = (entry for name in (b"refs", b"reftable", b"info") for entry in disk.below(b".git/" + name))
    statuses |= islice(below, MAX_COMPARED_PATHS)
    if (
        len(statuses) >= MAX_COMPARED_PATHS
        or len(config) == limits.MAX_GIT_SETTINGS_BYTES
        or b"commondir" in statuses
        or any(word in config.lower() for word in (b"include", b"worktree"))
        or any(stat.S_ISLNK(status.st_mode) or not is_settled(status, tick) for status in statuses.values())
    ):
        return None
    return {path: stat_signature(status) for path, status in statuses.items()}


def read_tips(backend: Backend, roots: Sequence[Path]) -> dict[Path, list[str]]:
    """Return the commits of the branches and tags of other repositories."""
    outputs = _run_each(backend, [f"(cd {shlex.quote(str(_in_sandbox(backend, root)))} && tips)" for root in roots])
    return dict(zip(roots, map(_commits, outputs), strict=True))


def count_commits(backend: Backend, disk: WorkspaceDisk, moved: MovedRefs) -> Iterator[GitHistory]:
    """Count the commits that each of the first few changed branches has gained and lost."""
    commands: dict[tuple[bytes, bytes], str] = {}
    for (repository, name), (old, new) in moved.items():
        if new and old != new and name.startswith(b"refs/heads/") and len(commands) < MAX_COUNTED_BRANCHES:
            start = [os.fsdecode(value) for (place, _), (value, _) in moved.items() if place == repository and value]
            others = [f"--exclude={os.fsdecode(ref)}" for place, ref in moved if place == repository][:100]
            known = ["--not", *(commit for commit in start[:100] if " " not in commit), *others, "--glob=refs/*"]
            span = ["--left-right", os.fsdecode(old + b"..." + new)] if old else [os.fsdecode(new), *known]
            git_dir = f"--git-dir={disk.sandbox_path(repository)}"
            commands[repository, name] = shlex.join(["git", git_dir, "rev-list", "--count", *span, "--"])
    for (repository, name), output in zip(commands, _run_each(backend, list(commands.values())), strict=True):
        removed, added = [0, *map(int, output.split())][-2:] if re.fullmatch(rb"\d+(\t\d+)?\n", output) else [None] * 2
        yield GitHistory(to_name(repository), to_name(name), added, removed)


def in_history(backend: Backend, files: Sequence[tuple[Path, Sequence[str]]]) -> list[bool]:
    """Return for each file whether some commit that its revisions lead to has the same content at the same path."""
    commands = [
        shlex.join(["in_history", str(_in_sandbox(backend, path.parent)), path.name, " ".join(tips)])
        for path, tips in files
    ]
    return [bool(output) for output in _run_each(backend, commands)]


def _in_sandbox(backend: Backend, path: Path) -> Path:
    """Return the path at which git's sandbox has a folder of the host."""
    copy = backend.confinement.copy
    is_moved = copy and backend.confinement.bubblewrap and is_within(path, [copy.root])
    return copy.path / path.relative_to(copy.root) if copy and is_moved else path


def _commits(output: bytes) -> list[str]:
    return sorted(set(output.decode("ascii", "replace").split()))


def _run_each(backend: Backend, commands: Sequence[str]) -> list[bytes]:
    """Return each command's output, which is empty if it could not run. As many as fit share one sandbox."""
    batches = [[command] for command in commands[:1]]
    for command in commands[1:]:
        if sum(map(len, batches[-1])) + len(command) > MAX_SCRIPT_CHARACTERS:
            batches.append([])
        batches[-1].append(command)
    outputs = []
    for batch in batches:
        parts = _run(backend, "; part\n".join(batch), lambda: None)
        outputs += (parts + [b""] * len(batch))[: len(batch)]
    return outputs


def _run(backend: Backend, script: str, check_cancelled: Callable[[], None]) -> list[bytes]:
    """Run a script, and return its output, split where it called `part`."""
    path = backend.trusted_search_path("PATH") + ":/usr/bin:/bin"
    if not shutil.which("git", path=path):
        return []
    output, mark = bytearray(), os.urandom(16).hex()

    def keep(_: object, data: bytes) -> None:
        output.extend(data[: limits.MAX_GIT_OUTPUT_BYTES - len(output)])

    env = {"PATH": path.lstrip(":"), "MARK": mark, "GIT_OPTIONAL_LOCKS": "0"}
    # The agent must not be able to rewrite the history of the old commits.
    env |= {"GIT_NO_REPLACE_OBJECTS": "1", "GIT_GRAFT_FILE": os.devnull, "GIT_NO_LAZY_FETCH": "1"}
    env["GIT_CONFIG_PARAMETERS"] = "'core.commitgraph=false'"
    with contextlib.suppress(UsageError):
        run_shell(backend, PRELUDE + script, env, limits.MAX_GIT_SECONDS, keep, check_cancelled, read_only=True)
    return bytes(output).split(b"\0%s\0" % mark.encode())
