"""Which paths are left out of the tree."""

from collections.abc import Iterable
from functools import lru_cache

from ..patterns import Patterns

# Never recorded, even where protected: ordinary use of a protected folder fills them.
CACHES = frozenset(
    b"__pycache__ .pytest_cache .mypy_cache .ruff_cache .hypothesis .import_linter_cache .pyre .pytype"
    b" .ipynb_checkpoints .parcel-cache .turbo".split()
)
ANYWHERE = frozenset(b"node_modules .tox .nox".split())
AT_ROOT = frozenset(b".venv venv".split())

# What holds for everything in a folder: recorded; ignored but for what is wanted by name; ignored.
RECORDED, PARTLY, IGNORED = 0, 1, 2


class Ignoring:
    def __init__(self, ignore: Iterable[str], wanted: Iterable[str]) -> None:
        """`wanted` paths (protected ones, inputs and artifacts) are recorded though they would be ignored."""
        self._ignore = Patterns(ignore)
        self._wanted = Patterns(wanted)
        # Inside an ignored folder, `tests/` must not reach the tests of every installed package.
        self._wanted_by_name = Patterns(line for line in self._wanted.lines if "/" in line.rstrip("/"))
        self.environments: set[bytes] = set()
        self._state = lru_cache(maxsize=8192)(self._folder_state)

    def add_environment(self, folder: bytes) -> None:
        self.environments.add(folder)
        self._state.cache_clear()

    def folder(self, path: bytes) -> bool:
        """Whether nothing at all in this folder is recorded."""
        return self._state(path) == IGNORED

    def no_file_in(self, folder: bytes) -> bool:
        """Whether no file directly in this folder needs asking about, but for one named .git."""
        return not self._ignore and self._state(folder) == RECORDED

    def file(self, path: bytes) -> bool:
        above, _, name = path.rpartition(b"/")
        state = self._state(above)
        if state == IGNORED or name == b".git":
            return True
        if state == PARTLY:
            return not self._wanted_by_name.match(path)
        return self._ignore.match(path) and not self._wanted.match(path)

    def _folder_state(self, path: bytes) -> int:
        if not path:
            return RECORDED
        above, _, name = path.rpartition(b"/")
        state = self._state(above)
        if state == IGNORED or name == b".git" or name in CACHES:
            return IGNORED
        by_default = name in ANYWHERE or path in AT_ROOT or path in self.environments
        if state == RECORDED and not (by_default or self._ignore.match(path, folder=True)):
            return RECORDED
        if (self._wanted if state == RECORDED else self._wanted_by_name).match(path, folder=True):
            return RECORDED
        return PARTLY if self._wanted_by_name.reach_into(path) else IGNORED
