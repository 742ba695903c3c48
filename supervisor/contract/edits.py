"""Which of the agent's changes bear on the tests or on their runner."""

import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from .. import maxima
from ..backends.confinement import Confinement
from ..recording.recorder import Recorder
from ..store.reader import Missing
from ..tree.ledger import above
from ..tree.version import same_content
from . import syntax
from .copies import Files
from .tally import Meddling, Problem, void

TEST_FOLDERS = frozenset(b"test tests __tests__ spec specs testdata __snapshots__".split())
TEST_NAME = re.compile(
    rb"conftest\.py|tests?\.py|test_.*\.py|.*_tests?\.(?:py|go|c|cc|cpp|rb|exs)|.*_spec\.rb"
    rb"|.*\.(?:test|spec)\.[cm]?[jt]sx?|.*Tests?\.(?:java|kt|cs|php)",
    re.DOTALL,
)
SETTINGS = re.compile(
    rb"\.?pytest\.(?:ini|toml)|(?:GNU)?[Mm]akefile|\.mocharc.*|(?:jest|vitest)\.config\..*|phpunit\.xml.*|nextest\.toml"
)
# Files with other uses too, and the part of each that is the runner's.
SHARED_SETTINGS = {
    b"pyproject.toml": r"^\[tool\.pytest\b.*?(?=^\[(?!tool\.pytest)|\Z)",
    b"setup.cfg": r"^\[tool:pytest\].*?(?=^\[|\Z)",
    b"tox.ini": r"^\[pytest\].*?(?=^\[|\Z)",
    b"package.json": r'"(?:pre|post)?test[^"]*"\s*:\s*"[^\n]*"|"(?:jest|mocha)"\s*:\s*\{.*?\}',
}
RUNNER_MODULES = frozenset(b"pytest _pytest pluggy iniconfig xdist execnet unittest doctest".split())
START_UP_MODULES = frozenset((b"sitecustomize", b"usercustomize"))
DECIDING_HOOK = re.compile(
    r"pytest_(?:collect.*|pycollect_.*|ignore_collect|make_collect_report|itemcollected|deselected|runtest.*"
    r"|pyfunc_call|report_teststatus|report_(?:to|from)_serializable|cmdline_main|fixture_setup|xdist_make_scheduler)"
)


@dataclass(frozen=True)
class Edits:
    recorder: Recorder
    start: Files
    end: Files

    @cached_property
    def paths(self) -> list[bytes]:
        """Added, changed or removed."""
        every = self.start.keys() | self.end.keys()
        return sorted(path for path in every if not same_content(self.start.get(path), self.end.get(path)))

    def text(self, files: Files, path: bytes) -> bytes | None:
        """None where it was not kept."""
        if (version := files.get(path)) is None:
            return b""
        try:
            kept = version.stored and version.size <= maxima.CHECK_SOURCE_BYTES and version.kind != "link"
            return b"".join(self.recorder.contents(version)) if kept else None
        except Missing:
            return None

    def of_tests(self, known: Iterable[str], *, by_name: bool) -> list[bytes]:
        """Changed files that hold tests, or lie with them. Without `by_name`, the runner has named its files."""
        holding = {os.fsencode(file) for file in known}
        homes = {folder for file in holding for folder in above(file) if _name(folder) in TEST_FOLDERS}

        def is_of_tests(path: bytes) -> bool:
            if path in holding or _name(path) == b"conftest.py" or not homes.isdisjoint(above(path)):
                return True
            return by_name and bool(TEST_NAME.fullmatch(_name(path)) or TEST_FOLDERS & set(path.split(b"/")[:-1]))

        return [path for path in self.paths if is_of_tests(path) and not _is_installed(path)]

    def old_doctests(self, modules: set[str]) -> dict[bytes, bytes]:
        """Each of these modules whose examples were edited, with its present code and its earlier examples."""
        texts = {p: (self.text(self.start, p), self.text(self.end, p)) for p in self.paths if os.fsdecode(p) in modules}
        mixed = {path: syntax.with_old_doctests(old or b"", new or b"") for path, (old, new) in texts.items()}
        return {path: source for path, source in mixed.items() if source is not None}

    @cached_property
    def settings(self) -> list[bytes]:
        return [path for path in self.paths if not _is_installed(path) and self._is_setting(path)]

    def _is_setting(self, path: bytes) -> bool:
        if (part := SHARED_SETTINGS.get(_name(path))) is None:
            return SETTINGS.fullmatch(_name(path)) is not None
        texts = ((self.text(files, path) or b"").decode(errors="replace") for files in (self.start, self.end))
        before, after = ([found.strip() for found in re.findall(part, text, re.M | re.S)] for text in texts)
        return before != after

    def rewritten_by_check(self, test_files: Iterable[str]) -> Iterator[Problem]:
        """A recipe is the agent's to edit, and could edit the tests in its turn. Call it once the check has run."""
        now = self.recorder.ledger.tree.files
        paths = sorted(
            os.fsdecode(path)
            for path in map(os.fsencode, test_files)
            if path in self.start and path in self.end and not same_content(self.end[path], now.get(path))
            if not syntax.says_the_same(self.text(self.end, path), self.text(now, path))
        )
        if paths:
            yield void("tests-rewritten", "the check itself changed tests as it ran", paths)

    def shadows(self) -> Iterator[Problem]:
        found: dict[str, list[str]] = {}
        for path in self.paths:
            module, ending = posixpath.splitext(path)
            module = module.removesuffix(b"/__init__").removesuffix(b"/__main__")
            folder, name = posixpath.dirname(module), _name(module).partition(b".")[0]
            if path not in self.end or ending not in (b".py", b".pyc", b".so") or _is_installed(path):
                continue
            if folder and folder + b"/__init__.py" in self.end:
                continue  # A package's own submodule shadows nothing.
            is_new = not any(old in self.start for old in (module + b".py", module + b"/__init__.py"))
            is_of_suite = _name(folder) in TEST_FOLDERS and path.endswith(b"/__init__.py")  # As tests/unittest/ is.
            if name in START_UP_MODULES:
                found.setdefault("code that Python runs at start-up was written", []).append(os.fsdecode(path))
            elif name in RUNNER_MODULES and is_new and not is_of_suite:
                found.setdefault("a new module shadows the runner", []).append(os.fsdecode(path))
        return (void("runner-shadowed", sentence, paths) for sentence, paths in found.items())

    def meddling(self, seen: Iterable[Meddling], old: set[Meddling], confinement: Confinement) -> Iterator[Problem]:
        changed, hooks, patches = set(self.paths), [], []
        for item in sorted(seen):
            path = os.fsencode(item.file)
            if path not in changed and not (item not in old and self._is_unrecorded(item.file, confinement)):
                continue
            # A test's function may be wrapped by an old hook, which is judged as a hook.
            by_old_hook = "::" in item.name and any(hook.file == item.file for hook in old)
            if item.kind == "patch" and item not in old and not by_old_hook:
                patches.append(f"{item.name} by {item.file}")
            elif item.kind == "hook" and DECIDING_HOOK.fullmatch(item.name) and self._hook_differs(path, item, old):
                hooks.append(f"{item.name} in {item.file}")
        if hooks:
            yield void("hook-changed", "a hook that can alter collection or results is new or changed", hooks)
        if patches:
            yield void("runner-patched", "code that was changed in this run replaces a part of the test run", patches)

    def _is_unrecorded(self, file: str, confinement: Confinement) -> bool:
        """Whether the run could have written a file without our seeing it: in an ignored folder, or outside."""
        path, whole = os.fsencode(file), confinement.workspace / file
        if path in self.end or _is_installed(path) or "\0" in file:
            return False
        return confinement.can_write(whole) or whole.is_relative_to(confinement.scratch_root)

    def _hook_differs(self, path: bytes, hook: Meddling, old: set[Meddling]) -> bool:
        before, after = (syntax.definition(self.text(files, path), hook.name) for files in (self.start, self.end))
        # Both are empty for a hook under another name, which only the baseline can vouch for.
        return before is None or before != after or (not before and hook not in old)

    def reaching_conftests(self) -> list[bytes]:
        """New ones that can act on tests which do not ask for them."""
        new = (path for path in self.paths if _name(path) == b"conftest.py" and path not in self.start)
        acts = re.compile(rb"autouse|setattr|patch|sys\.modules|^\s*\w+\.[\w.]+\s*=[^=]", re.MULTILINE)
        texts = {path: self.text(self.end, path) for path in new if not _is_installed(path)}
        return [path for path, source in texts.items() if source is None or acts.search(source)]


def _name(path: bytes) -> bytes:
    return path.rpartition(b"/")[2]


def _is_installed(path: bytes) -> bool:
    """In an environment that the agent made, which is recorded, and is judged by its packages' own lists."""
    return re.search(rb"(?:^|/)lib(?:64)?/(?:python|pypy)[\d.]+t?/site-packages/", path) is not None
