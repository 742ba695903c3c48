"""Find git repositories, their settings, and the parts of them that a sandbox reads, writes, and must leave alone.

An agent may have written any of these files, so they are read as data, and git is not run.
"""

import contextlib
import os
import pwd
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from .. import limits
from ..fs import is_within, read_file, real_path, scan_folder
from .home.allowed import SHARED_FOLDERS

SHARED_GIT_FOLDERS = ("objects", "refs", "logs", "reftable", "lfs", "rr-cache")
# The files at the top of a git folder that git rewrites in everyday work. None of them can make it run a command.
STATE_FILES = (
    r"(?:index(?:\.stash\.\d+)?|next-index-\d+|sharedindex[._]\w+|packed-refs|gc\.(?:pid|log)"
    r"|[A-Z_]*HEAD|[A-Z_]+MSG|MERGE_(?:MODE|RR)|AUTO_MERGE)(?:\.lock|\.new)*"
)
SIGNING_KEYS = ("commit.gpgsign", "tag.gpgsign", "tag.forcesignannotated", "push.gpgsign")
MAX_CONFIG_FILES = 100

_CONFIG_ITEM = re.compile(
    r"""[#;][^\n]*
      | \[ (?P<section>[\w.-]*) (?:\s+ "(?P<subsection>(?:[^"\\\n]|\\.)*)")? \]
      | (?P<name>[A-Za-z][\w-]*) [ \t]* (?:= (?P<value>(?:[^"\\\n#;]|\\.|"(?:[^"\\\n]|\\.)*")*))?""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_ESCAPES = {"\n": "", "n": "\n", "t": "\t", "b": "\b"}


class GitSetting(NamedTuple):
    key: str  # As `git config --list` prints it.
    value: str
    file: Path


class Repository(NamedTuple):
    root: Path  # Where its hooks run: the top of the checkout, or the git folder if it is bare.
    git_dir: Path
    common: Path  # The main checkout's git folder, which its worktrees share.

    def settings(self) -> list[GitSetting]:
        return read_config(self.common / "config", self.git_dir / "config.worktree")


class GitPaths(NamedTuple):
    writable: tuple[Path, ...] = ()
    protected: tuple[Path, ...] = ()
    readable: tuple[Path, ...] = ()  # The rest of the repository, which may lie in a hidden home.
    state_folder: Path | None = None  # A read-only git folder whose STATE_FILES may be written.
    common: Path | None = None  # The git folder outside the workspace to which a commit writes.


def parse_config(text: str) -> Iterator[tuple[str, str]]:
    """Yield the keys and values of a git configuration file. What git would reject is skipped."""
    section = ""
    for item in _CONFIG_ITEM.finditer(text.replace("\r\n", "\n")):
        if item["section"] is not None:
            subsection = "" if item["subsection"] is None else "." + re.sub(r"\\(.)", r"\1", item["subsection"])
            section = item["section"].lower() + subsection
        elif item["name"]:
            raw = "true" if item["value"] is None else item["value"].strip(" \t\r")
            value = re.sub(r'(?s)\\(.)|"', lambda found: _ESCAPES.get(found[1], found[1] or ""), raw)
            yield f"{section}.{item['name'].lower()}".partition("\0")[0], value.partition("\0")[0]


def read_config(*files: Path) -> list[GitSetting]:
    """Return the settings in these files and in all that they include, under any condition.

    A file that is too large to read counts as the setting `include.path`, since it may hold anything.
    """
    settings, pending = [], list(files)
    for count, file in enumerate(pending):
        if not os.path.isfile(file):
            continue
        if count >= MAX_CONFIG_FILES or (text := _read_text(file)) is None:
            settings.append(GitSetting("include.path", str(file), file))
            continue
        for key, value in parse_config(text):
            settings.append(GitSetting(key, value, file))
            if re.fullmatch(r"include(?:if\..*)?\.path", key):
                included = file.parent / os.path.expanduser(value)
                pending += [included] if included not in pending else []
    return settings


def user_settings() -> list[GitSetting]:
    """Return the settings that git has outside any repository."""
    environ, home = os.environ, Path(os.path.expanduser("~"))
    own = [Path(environ.get("XDG_CONFIG_HOME") or home / ".config", "git/config"), home / ".gitconfig"]
    moved = environ.get("GIT_CONFIG_GLOBAL")
    return read_config(Path(environ.get("GIT_CONFIG_SYSTEM", "/etc/gitconfig")), *([Path(moved)] if moved else own))


def repositories_at(folder: Path) -> Iterator[Repository]:
    """Yield the repository whose checkout this is, and then the one whose git folder it is."""
    dot_git = folder / ".git"
    for git_dir in (_read_path(dot_git, "gitdir: ") or dot_git, folder):
        if os.path.lexists(git_dir / "HEAD"):
            common = _read_path(git_dir / "commondir") or git_dir
            if common != git_dir or os.path.isdir(common / "objects"):
                root = folder.parent if folder.name == ".git" else folder
                yield Repository(root, real_path(git_dir), real_path(common))


def enclosing_repository(workspace: Path) -> Repository | None:
    """Return the repository that git finds from the workspace."""
    roots = (folder for folder in (workspace, *workspace.parents) if os.path.lexists(folder / ".git"))
    return next((found for root in roots for found in repositories_at(root)), None)


def find_git_paths(workspace: Path, granted: Sequence[Path] = (), *, mounts: bool = False) -> GitPaths:
    """Return the git paths outside the workspace that a commit writes to, and those that must stay read-only.

    `mounts` says whether the sandbox can use read-only mounts.
    """
    repository = enclosing_repository(workspace)
    others = (found for folder in granted for found in repositories_at(folder))
    hooks = [path for found in (repository, *others) if found for path in _hook_folders(found)]
    if repository is None or is_within(repository.git_dir, [workspace]) or not _is_trusted(repository, workspace):
        return GitPaths(protected=tuple(hooks))

    root, git_dir, common = repository
    readable = (root, git_dir, common)
    links = (root / ".git", *(git_dir / name for name in ("commondir", "gitdir", "config", "config.worktree")))
    protected = [*hooks, *(path for path in links if os.path.isfile(path))]
    if is_within(common, granted) or not os.access(common, os.W_OK):
        return GitPaths((), tuple(protected), readable, common=common)
    if git_dir == common and root == workspace:  # A submodule, which has its git folder to itself.
        return GitPaths((git_dir,), tuple(protected), readable, common=common)
    for name in ("logs", "hooks"):  # Git could not create the first, and the second could not be protected.
        with contextlib.suppress(OSError):
            (common / name).mkdir(exist_ok=True)
    own = [git_dir] if git_dir != common else []
    if mounts:
        # Git creates its lock files at the top of the folder, so that is writable, and the other entries are not.
        names = {entry.name for entry in scan_folder(common)}.difference(SHARED_GIT_FOLDERS)
        state = re.compile(rf".*\.lock|{'packed-refs' if own else STATE_FILES}")
        protected += [common / name for name in sorted(names) if not state.fullmatch(name)]
        return GitPaths((common, *own), tuple(protected), readable, common=common)
    shared = [common / name for name in SHARED_GIT_FOLDERS if (common / name).is_dir()]
    writable = (*own, *(path for path in shared if not path.is_symlink()))
    return GitPaths(writable, tuple(protected), readable, common, common)


def worktree_links(workspace: Path) -> list[Path]:
    """Return the `.git` files of the repository's other worktrees. Git prunes a worktree whose file it cannot see."""
    repository = enclosing_repository(workspace)
    folders = [Path(entry.path) for entry in scan_folder(repository.common / "worktrees")] if repository else []
    links = ((folder, _read_path(folder / "gitdir")) for folder in folders[: limits.MAX_PROTECTED_MOUNTS])
    return [link for folder, link in links if link and link.name == ".git" and _read_path(link, "gitdir: ") == folder]


def _is_trusted(repository: Repository, workspace: Path) -> bool:
    """Return whether a repository outside the workspace is the project's own.

    One that holds the user's dotfiles is not. An earlier agent may have written the files that lead to a git folder,
    so that folder has to point back to the checkout.
    """
    root, git_dir, common = repository
    homes = [real_path(os.path.expanduser("~") + f"/{name}") for name in (".", *SHARED_FOLDERS)]
    with contextlib.suppress(KeyError, OSError):
        homes.append(real_path(pwd.getpwuid(root.stat().st_uid).pw_dir))
    if root != workspace and any(is_within(home, [root]) for home in homes):
        return False
    if git_dir != common:
        return git_dir.parent == common / "worktrees" and _read_path(git_dir / "gitdir") == root / ".git"
    checkouts = (real_path(git_dir / value) for key, value, _ in repository.settings() if key == "core.worktree")
    return git_dir == root / ".git" or root in checkouts


def _hook_folders(repository: Repository) -> list[Path]:
    """Return the hook folders to make read-only. Those among the project's files are left to tools and checkouts."""
    root, _, common = repository
    configured = [
        root / os.path.expanduser(value) for key, value, _ in repository.settings() if key == "core.hookspath"
    ]
    submodules = [path for depth in (1, 2, 3) for path in common.glob("modules/" + "*/" * depth + "hooks")]
    folders = map(real_path, (common / "hooks", *configured, *submodules))
    return [
        path
        for path in folders
        if (is_within(path, [common]) or not is_within(path, [root])) and not is_within(common, [path])
    ]


def _read_text(file: Path) -> str | None:
    with contextlib.suppress(OSError):
        return os.fsdecode(read_file(file, limits.MAX_GIT_SETTINGS_BYTES))
    return None


def _read_path(file: Path, prefix: str = "") -> Path | None:
    """Return the real path that a file such as `.git` or `commondir` names, or None."""
    text = (_read_text(file) or "").rstrip("\r\n").partition("\0")[0]
    return real_path(file.parent / text.removeprefix(prefix)) if text and text.startswith(prefix) else None
