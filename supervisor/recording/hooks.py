"""Find the hooks and settings that a run leaves behind, and that git, an editor or an agent would later run outside.

Only the hook folders inside the workspace's own git folder are read-only. A read-only mount anywhere else would break
a checkout, an installer or `rm -r`, so everything is also compared with how it was at the start.
"""

import contextlib
import os
import re
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from hashlib import sha256
from itertools import compress
from pathlib import Path
from typing import NamedTuple

from .. import limits, text
from ..backends.access import Confinement
from ..backends.git_paths import (
    SIGNING_KEYS,
    GitSetting,
    Repository,
    enclosing_repository,
    repositories_at,
    user_settings,
)
from ..backends.launcher import Backend
from ..fs import is_within, read_file, real_path, scan_folder
from ..tree.index import parent_folders
from ..tree.tree import Tree, Version, same
from . import git

MAX_FOLDERS = 200_000
MAX_HELPER_FILES = 1000
LARGE_FOLDER_BYTES = 64 * 1024
SETTLED_NS = 2_000_000_000  # A folder that changes twice within one tick of its clock keeps its ctime.

HOOK_NAMES = """
    applypatch-msg pre-applypatch post-applypatch pre-commit pre-merge-commit prepare-commit-msg commit-msg post-commit
    pre-rebase post-checkout post-merge pre-push pre-receive update proc-receive post-receive post-update
    reference-transaction push-to-checkout pre-auto-gc post-rewrite sendemail-validate fsmonitor-watchman
    p4-changelist p4-prepare-changelist p4-post-changelist p4-pre-submit post-index-change
""".split()  # noqa: SIM905
COMMAND_SETTING = re.compile(
    r"""(?: core\.(?:fsmonitor|hookspath|editor|pager|askpass|gitproxy)
          | sequence\.editor | diff\.external | interactive\.difffilter | init\.templatedir | pager\..+
          | include(?:if\..*)?\.path | credential\.(?:.*\.)?helper | gpg\.(?:.*\.)?program
          | filter\..*\.(?:clean|smudge|process) | diff\..*\.textconv | merge\..*\.driver
          | (?:difftool|mergetool|browser|man|lfs\.customtransfer)\..*\.path | lfs\.extension\..*\.(?:clean|smudge)
          | remote\..*\.(?:uploadpack|receivepack|vcs) | imap\.tunnel | instaweb\.httpd
          | uploadpack\.packobjectshook | protocol\.(?:ext\.)?allow | sendemail\..*smtpserver
          | [^\n]+(?:cmd|command)
        )\n(?!(?: true | false | cat | less | : | /dev/null
                | git-lfs\ (?:clean|smudge|filter-process)(?:\ --skip)?(?:\ --\ %f)? )\Z).+
      | (?:alias\.[^\n]+|submodule\..*\.update)\n.*!.*
      | alias\.[^\n]+\n(?:-c|.*\s(?:-x|--exec|--extcmd|--upload-pack|--receive-pack|foreach|run))\b.*""",
    re.VERBOSE | re.DOTALL,
)
# What husky and Git LFS install. These only pass control to the project's own hooks, or to git-lfs.
LFS_HOOK = re.compile(
    rb"""#!/bin/sh\ncommand -v git-lfs >/dev/null 2>&1 \|\| \{ (?:echo|printf) >&2"""
    rb"""(?: "(?:[\w .,;:'()/%-]|\\n)*")+; exit 2; \}\ngit lfs [a-z-]+ "\$@"\n"""
)
HUSKY_HOOKS = (b'#!/usr/bin/env sh\n. "$(dirname "$0")/h"', b'#!/usr/bin/env sh\n. "${0%/*}/h"')
HUSKY_SCRIPTS = (
    "07b0d18198f64e81ed659c440e188341d013bce33e8cbbab6b625c8b14d78787",  # 7.0.4
    "c1641b48a19909e308e8f203af9e945932a7a28dedc22d87f1ac070337cfdadb",  # 8.0.3
    "548990e1c11285694096184993d907b258d41235461a7ca2551e3b53ff9d3a38",  # 9.0.11
    "70200b200ca709b0622784f93839a5b2872333a917a09afddefd7dc2d8cdc680",  # 9.1.7
    "21122903fca7209a13c991e5be68780636e28f1b8f0ae7ea07ed0065dfe37268",  # 9.1.7's husky.sh
)
MESSAGES = {
    "git-hook": "a new git hook will run outside the sandbox: {}. Read it before you use git here.",
    "git-setting": "the new git setting {} runs a command outside the sandbox. Read it before you use git here.",
    "hook-setting": (
        "the run wrote {}, which can run commands outside the sandbox. Read it before "
        "you open this folder with an editor or an agent."
    ),
}


class HookFinding(NamedTuple):
    id: str
    severity: str
    message: str


class Hook(NamedTuple):
    """A file or a setting that runs a command later."""

    id: str
    path: Path
    name: str  # With `content`, this recognises a hook that was only moved or copied.
    content: str
    is_standard: bool = False


class HookWatch:
    """Compares the hooks of every repository that a run can write to with those at its start."""

    def __init__(self, confinement: Confinement, settings_files: Sequence[str], tree: Tree) -> None:
        self.tracked_settings: list[Path] = []
        self._confinement, self._settings_files, self._tree = confinement, settings_files, tree
        self._listings: dict[str, tuple[int, list[str], bool]] = {}
        self._backend: Backend | None = None
        self._reported: set[Hook | Path | str] = set()  # Also the files in a note, and the ids of one-time findings.
        self._is_complete = True

    @cached_property
    def _repositories(self) -> list[Repository]:
        """The repositories that exist at the start."""
        return self._find_repositories()

    @cached_property
    def user_signs(self) -> bool:
        settings = [*user_settings(), *(item for found in self._repositories for item in found.settings())]
        off = ("false", "no", "off", "0", "")
        return any(key in SIGNING_KEYS and value.lower() not in off for key, value, _ in settings)

    def start(
        self, backend: Backend, state: git.GitState | None, files: Mapping[bytes, Version], *, trusts_history: bool
    ) -> None:
        """Remember what exists. Without `trusts_history`, the present commits are part of the work to be judged."""
        workspace = self._confinement.workspace
        self._files = files
        self.tracked_settings = state.tracked_hooks if state else []
        self._activity = _activity(self._repositories)
        self._roots = {workspace, *(found.root for found in self._repositories)}
        templates = [Path(os.path.expanduser(value)) for key, value, _ in user_settings() if key == "init.templatedir"]
        known = [
            *self._git_hooks(self._repositories),
            *(hook for top in templates for hook in _hooks_in(top / "hooks")),
        ]
        self._known = {(hook.name, hook.content) for hook in known}
        nested = [root for root in self._roots if root != workspace and is_within(root, [workspace])]
        checkouts = [root for root in nested if os.path.lexists(root / ".git")]
        self._tips = git.read_tips(backend, checkouts) if trusts_history else {}
        self._tips[workspace] = state.tips if state and trusts_history else []
        self._backend = backend

    def findings(self, is_by_others: Callable[[Path], bool]) -> Iterator[HookFinding]:
        """Yield a finding for everything that the run has added, and that has not been reported."""
        if self._backend is None:
            return
        repositories = self._find_repositories()
        found = dict.fromkeys([*self._git_hooks(repositories), *self._written_settings(repositories)])
        new = [hook for hook in found if not hook.is_standard and (hook.name, hook.content) not in self._known]
        files = [hook for hook in new if hook not in self._reported and hook.id != "git-setting"]
        committed = self._committed(self._backend, files)
        self._known |= {(hook.name, hook.content) for hook in committed}
        foreign = [hook for hook in new if hook not in committed]
        for hook in foreign:
            if not (hook in self._reported or is_by_others(hook.path) or self._only_activates(hook, foreign)):
                where = text.path(os.path.relpath(hook.path, self._confinement.workspace), quoted=False)
                subject = f"{hook.name} in {where}" if hook.id == "git-setting" else where
                yield HookFinding(hook.id, "high", MESSAGES[hook.id].format(subject))
                self._reported.add(hook)
        paths = {hook.path for hook in committed if not is_by_others(hook.path)} - self._reported
        self._reported |= paths
        if names := sorted(os.path.relpath(path, self._confinement.workspace) for path in paths):
            message = (
                "the run checked out these files from git's history, and they can run "
                f"commands later: {text.join_first(names)}"
            )
            yield HookFinding("hook-from-history", "low", message)
        if self.user_signs and _activity(repositories) - self._activity:
            message = "commits and tags made in this run are unsigned. To sign the last commit: git commit --amend -S"
            yield from self._once(HookFinding("unsigned-commits", "low", message))
        if not self._is_complete:
            message = f"only the first {MAX_FOLDERS:,} folders were searched for repositories with new hooks"
            yield from self._once(HookFinding("hooks-not-searched", "med", message))

    def _once(self, finding: HookFinding) -> Iterator[HookFinding]:
        if finding.id not in self._reported:
            self._reported.add(finding.id)
            yield finding

    def _find_repositories(self) -> list[Repository]:
        """Return the workspace's repository, those anywhere below it, and those of the granted folders."""
        workspace = self._confinement.workspace
        outer = enclosing_repository(workspace)
        found = [outer] if outer else []
        found += (item for folder in self._confinement.writable[1:] for item in repositories_at(folder))
        pending = deque([str(workspace)])
        pending += [str(item.common / name) for item in found for name in ("modules", "worktrees")]
        for _ in range(MAX_FOLDERS):
            if not pending:
                break
            children, may_be_repository = self._list(folder := pending.popleft())
            for repository in repositories_at(Path(folder)) if may_be_repository else ():
                found.append(repository)
                if str(repository.git_dir) == folder:
                    children = [name for name in children if name not in ("objects", "refs", "logs", "lfs")]
            pending += (f"{folder}/{name}" for name in children)
        self._is_complete &= not pending
        return list(dict.fromkeys(found))

    def _list(self, folder: str) -> tuple[list[str], bool]:
        """Return the names of a folder's subfolders, and whether it has `.git` or `HEAD`."""
        try:
            status = os.stat(folder)
            if (cached := self._listings.get(folder)) and cached[0] == status.st_ctime_ns:
                return cached[1:]
            if status.st_nlink == 2 and status.st_size > LARGE_FOLDER_BYTES:  # A data set, with no subfolder.
                return [], True
            entries = list(os.scandir(folder))
            children = [entry.name for entry in entries if entry.is_dir(follow_symlinks=False)]
        except OSError:
            return [], True
        listing = children, any(entry.name in (".git", "HEAD") for entry in entries)
        if status.st_ctime_ns < time.time_ns() - SETTLED_NS:
            self._listings[folder] = status.st_ctime_ns, *listing
        return listing

    def _git_hooks(self, repositories: list[Repository]) -> Iterator[Hook]:
        """Yield the hooks and command settings that the sandbox could have written."""
        shared, can_write = user_settings(), self._confinement.can_write
        hooks = list(_command_settings(shared))
        for repository in repositories:
            root, git_dir, common = repository
            settings = repository.settings()
            hooks += _command_settings(settings)
            if git_dir != common and git_dir.parent != common / "worktrees":
                # This file sends a checkout to another folder for its hooks and settings.
                hooks.append(Hook("git-hook", git_dir / "commondir", "commondir", str(common)))
            configured = [value for key, value, _ in (*shared, *settings) if key == "core.hookspath"]
            bases = [root, *(real_path(git_dir / value) for key, value, _ in settings if key == "core.worktree")]
            folders = [common / "hooks", *(base / os.path.expanduser(value) for base in bases for value in configured)]
            hooks += (hook for folder in folders for hook in _hooks_in(folder))
            # Husky runs the files above its own folder, executable or not, once `npm install` has set it up.
            husky = [folder.parent for folder in folders if folder.name == "_"]
            husky += [root / ".husky"] if root in self._roots else []
            hooks += (hook for folder in husky for hook in _hooks_in(folder, any_mode=True))
        return (hook for hook in hooks if can_write(hook.path) or can_write(hook.path.parent))

    def _written_settings(self, repositories: list[Repository]) -> Iterator[Hook]:
        """Yield the changed files of `sandbox.hooks`, in the workspace and in each repository below it."""
        workspace, files = self._confinement.workspace, self._tree.files
        roots = {workspace, *(found.root for found in repositories if is_within(found.root, [workspace]))}
        named = [root / name for root in roots for name in self._settings_files]
        spellings = {Path(resolve(path)) for path in named for resolve in (os.path.normpath, real_path)}
        tops = [os.fsencode(path.relative_to(workspace)) for path in spellings if is_within(path, [workspace])]
        # A link that replaces one of their parent folders counts too.
        paths = {path for top in tops for path in (top, *parent_folders(top), *self._tree.below(top))}
        for path in sorted(paths & files.keys()):
            if not same(self._files.get(path), files[path]) and not self._was_moved(path):
                yield Hook("hook-setting", workspace / os.fsdecode(path), os.fsdecode(path), files[path].sha256)

    def _was_moved(self, path: bytes) -> bool:
        """Return whether a file existed at the start under the same name in another folder, and is gone from there."""
        files, name = self._tree.files, b"/" + os.path.basename(path)
        gone = (old for old in self._files if old.endswith(name) and old not in files)
        is_setting = re.compile("|".join(f"/{re.escape(entry)}(?:/|$)" for entry in self._settings_files)).search
        return any(is_setting(os.fsdecode(old)) and same(self._files[old], files[path]) for old in gone)

    def _committed(self, backend: Backend, hooks: list[Hook]) -> set[Hook]:
        """Select the files that hold a version from before the run, as they do after a checkout."""
        queries = {}
        for hook in hooks:
            path = real_path(hook.path) if hook.id == "git-hook" else hook.path
            tips = next((self._tips[folder] for folder in path.parents if folder in self._tips), [])
            repository = enclosing_repository(path.parent)
            if hook.id == "hook-setting" and repository and repository.root not in self._roots:
                tips = ["--remotes"]  # The editor's settings in a new clone are not the agent's work either.
            if tips and not os.path.islink(path):
                queries[hook] = path, tips
        return set(compress(queries, git.in_history(backend, list(queries.values()))))

    def _only_activates(self, hook: Hook, foreign: list[Hook]) -> bool:
        """Return whether a setting only points git at hooks that are standard or the project's own."""
        if hook.name != "core.hookspath" or not (repository := next(repositories_at(hook.path.parent), None)):
            return False
        folder = real_path(repository.root / os.path.expanduser(hook.content))
        is_own = any(_hooks_in(folder)) and is_within(folder, [self._confinement.workspace])
        return is_own and not any(is_within(real_path(other.path.parent), [folder]) for other in foreign)


def _activity(repositories: list[Repository]) -> set[tuple[Path, int]]:
    """Return the times of the paths that change when a commit or a tag is made."""
    times = set()
    for _, git_dir, common in repositories:
        for path in (git_dir / "COMMIT_EDITMSG", common / "refs/heads", common / "refs/tags", git_dir / "logs/HEAD"):
            with contextlib.suppress(OSError):
                times.add((path, path.stat().st_mtime_ns))
    return times


def _command_settings(settings: list[GitSetting]) -> Iterator[Hook]:
    for key, value, file in settings:
        if COMMAND_SETTING.fullmatch(f"{key}\n{value}"):
            yield Hook("git-setting", file, key, value)


def _hooks_in(folder: Path, *, any_mode: bool = False) -> Iterator[Hook]:
    """Yield the hooks in a folder, and the files beside them that they may run, such as `pre-commit.d/lint`."""
    paths = [folder / name for name in HOOK_NAMES if os.path.isfile(folder / name)]
    contents = {path: _read_hook(path) for path in paths if any_mode or os.access(path, os.X_OK)}
    mentioned = {os.fsdecode(name) for data in contents.values() for name in re.findall(rb"/([\w.-]+)", data)}
    prefixes = tuple(f"{path.name}." for path in contents)
    helpers = [
        Path(entry.path)
        for entry in (scan_folder(folder) if contents and not os.path.lexists(folder / ".git") else ())
        if (entry.name in mentioned or entry.name.startswith(prefixes)) and not entry.name.endswith(".sample")
    ]
    for count, path in enumerate(helpers):
        if os.path.isfile(path):
            contents[path] = _read_hook(path)
        elif count < MAX_HELPER_FILES and path.name != "__pycache__":
            helpers += (Path(entry.path) for entry in scan_folder(path) if entry.name != ".gitignore")
    for path, data in contents.items():
        digest = sha256(data).hexdigest()
        is_husky = path.parent.name == "_" and (data in HUSKY_HOOKS or digest in HUSKY_SCRIPTS)
        is_standard = not data or is_husky or bool(LFS_HOOK.fullmatch(data))
        yield Hook("git-hook", path, path.name, digest, is_standard)


def _read_hook(path: Path) -> bytes:
    """Return a hook's content, or for one that cannot be read, something that changes with it."""
    with contextlib.suppress(OSError):
        return read_file(path, limits.MAX_GIT_SETTINGS_BYTES)
    with contextlib.suppress(OSError):
        return b"%d" % path.stat().st_ctime_ns
    return b""
