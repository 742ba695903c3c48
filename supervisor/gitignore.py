"""Patterns in gitignore syntax, matched against raw bytes, and the rules for which paths are not recorded."""

import contextlib
import os
import re
from collections.abc import Callable, Iterable
from functools import lru_cache, partial

# These are never recorded, even in a protected folder, because ordinary use of the folder writes to them.
CACHE_FOLDERS = frozenset(
    b"__pycache__ .pytest_cache .mypy_cache .ruff_cache .hypothesis .import_linter_cache .pyre .pytype"
    b" .ipynb_checkpoints .parcel-cache .turbo".split()
)
IGNORED_ANYWHERE = frozenset(b"node_modules .tox .nox".split())
IGNORED_AT_ROOT = frozenset(b".venv venv".split())

# The state of a folder. PARTLY_IGNORED means ignored, except for included paths that a pattern spells out.
RECORDED, PARTLY_IGNORED, IGNORED = 0, 1, 2

_WILDCARD = re.compile(r"[*?\[]")
_LITERAL_PATH = re.compile(r"(?:/\.?\w[\w.-]*)+")


class Patterns:
    def __init__(self, lines: Iterable[str]) -> None:
        self.lines = tuple(lines)
        self._rules = [rule for line in reversed(self.lines) if (rule := _compile(line))]
        # Literal paths, such as those of the policy files, rule out most paths by their start.
        names = [line.removesuffix("/") for line in self.lines]
        is_literal = all(map(_LITERAL_PATH.fullmatch, names))
        self._starts = tuple(name[1:].encode() for name in names) if is_literal else (b"",)
        self._match_folder = lru_cache(maxsize=4096)(partial(self._match, folder=True))

    def __bool__(self) -> bool:
        return bool(self._rules)

    def match(self, path: bytes, *, folder: bool = False) -> bool:
        """Whether the path, or a folder above it, matches. As in git, `!` cannot undo a folder's match."""
        if not (self._rules and path.startswith(self._starts)):
            return False
        return self._match_folder(path) if folder else self._match(path, folder=False)

    def _match(self, path: bytes, *, folder: bool) -> bool:
        parent = path.rpartition(b"/")[0]
        if parent and self._match_folder(parent):
            return True
        text = path.decode("utf-8", "surrogateescape") + "\0"  # See `_compile` for the NUL.
        for search, folders_only, matches in self._rules:
            if (folder or not folders_only) and search(text):
                return matches
        return False

    def names_path_in(self, folder: bytes) -> bool:
        """Whether a pattern names a path inside this folder explicitly, as `.venv/bin/*` does for `.venv`."""
        prefix = folder.decode("utf-8", "surrogateescape") + "/"
        return any(literal_prefix(line).startswith(prefix) for line in self.lines if not line.startswith("!"))

    def may_match_within(self, folder: bytes) -> bool:
        """Return False only if no possible path in this folder could match."""
        prefix = folder.decode("utf-8", "surrogateescape") + "/" if folder else ""
        for line in self.lines:
            start = literal_prefix(line)
            anywhere = "/" not in line.rstrip("/")
            wildcard_reaches = start != line.lstrip("/") and prefix.startswith(start)
            if not line.startswith("!") and (anywhere or wildcard_reaches or start.startswith(prefix)):
                return True
        return self.match(folder, folder=True)


class IgnoreRules:
    """Decides which paths are not recorded. `include` (protected paths, inputs, artifacts) overrides `ignore`."""

    def __init__(self, ignore: Iterable[str], include: Iterable[str]) -> None:
        self._ignore = Patterns(ignore)
        self._include = Patterns(include)
        # Inside an ignored folder, `tests/` must not match the tests of every installed package.
        self._include_by_path = Patterns(line for line in self._include.lines if "/" in line.rstrip("/"))
        self.virtualenvs: set[bytes] = set()
        self._folder_state = lru_cache(maxsize=8192)(self._compute_folder_state)

    def add_virtualenv(self, folder: bytes) -> None:
        """Ignore a folder because it is a Python virtual environment."""
        self.virtualenvs.add(folder)
        self._folder_state.cache_clear()

    def ignores_folder(self, path: bytes) -> bool:
        """Whether everything in this folder is ignored."""
        return self._folder_state(path) == IGNORED

    def records_all_files_in(self, folder: bytes) -> bool:
        """Whether every file directly in this folder is recorded, except one named .git."""
        return not self._ignore and self._folder_state(folder) == RECORDED

    def ignores_file(self, path: bytes) -> bool:
        parent, _, name = path.rpartition(b"/")
        state = self._folder_state(parent)
        if state == IGNORED or name == b".git":
            return True
        if state == PARTLY_IGNORED:
            return not self._include_by_path.match(path)
        return self._ignore.match(path) and not self._include.match(path)

    def _compute_folder_state(self, path: bytes) -> int:
        if not path:
            return RECORDED
        parent, _, name = path.rpartition(b"/")
        state = self._folder_state(parent)
        if state == IGNORED or name == b".git" or name in CACHE_FOLDERS:
            return IGNORED
        by_default = name in IGNORED_ANYWHERE or path in IGNORED_AT_ROOT or path in self.virtualenvs
        if state == RECORDED and not (by_default or self._ignore.match(path, folder=True)):
            return RECORDED
        if (self._include if state == RECORDED else self._include_by_path).match(path, folder=True):
            return RECORDED
        return PARTLY_IGNORED if self._include_by_path.names_path_in(path) else IGNORED


def literal_prefix(line: str) -> str:
    """Return the part of a pattern before its first wildcard, without a leading slash."""
    return _WILDCARD.split(line.lstrip("/"), maxsplit=1)[0]


def exact_pattern(path: str) -> str:
    """Build the pattern that matches only this path, relative to the workspace's root."""
    return "/" + re.sub(r"([*?\[\]\\ ])", r"\\\1", path).replace("\n", "?")


def rebase_gitignore(folder: str, content: str) -> list[str]:
    """Rewrite the lines of a folder's .gitignore so that they mean the same at the root."""
    start = exact_pattern(folder) if folder else ""
    lines = []
    for line in content.replace("\r\n", "\n").split("\n"):
        negation, pattern = ("!", line[1:]) if line.startswith("!") else ("", line)
        if (name := pattern.rstrip(" ").removesuffix("/")) and not line.startswith("#"):
            rebased = f"{negation}{start}/{'' if '/' in name else '**/'}{pattern.removeprefix('/')}"
            with contextlib.suppress(ValueError, re.error):  # In git, a malformed line matches nothing.
                _compile(rebased)
                lines.append(rebased)
    return lines


def gitignore_rules(gitignores: dict[bytes, bytes]) -> Patterns:
    """Return the rules of these .gitignore files, for paths from the repository's root."""
    return Patterns(
        line
        for path in sorted(gitignores, key=lambda path: path.count(b"/"))
        for line in rebase_gitignore(
            os.fsdecode(os.path.dirname(path)), gitignores[path].decode("utf-8-sig", "surrogateescape")
        )
    )


def rooted_pattern(line: str) -> str:
    return line if line.startswith("/") else "/" + line


def _compile(line: str) -> tuple[Callable[[str], object], bool, bool] | None:
    """Compile a line into (search function, matches only folders, is not negated). A blank or comment gives None.

    The function matches only the path that the pattern names. pathspec's own also match everything below it.
    """
    line = line if line.endswith("\\ ") else line.rstrip(" ")
    name = line.removesuffix("/")
    if not name.strip("!") or name.startswith("#"):
        return None
    if _LITERAL_PATH.fullmatch(name):
        return f"{name[1:]}\0".__eq__, line.endswith("/"), True
    # Imported late: most runs have only literal paths, and do not need it.
    from pathspec.patterns.gitignore.basic import GitIgnoreBasicPattern

    if name.endswith("/**"):
        name += "/*"
    # No path contains NUL, so a NUL after both the pattern and the path anchors the match at the end.
    regex, include = GitIgnoreBasicPattern.pattern_to_regex(name + "\0")
    if regex is None or include is None:
        return None
    return re.compile(regex, re.DOTALL).search, line.endswith("/"), include
