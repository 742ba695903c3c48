"""Sort the agent's changes into its work and its edits to the yardstick, and mix the old and new trees.

The yardstick is what the agent is measured by: the tests, their data, and the check's scripts and settings.
"""

import os
import posixpath
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from enum import Enum
from fnmatch import fnmatchcase
from functools import cached_property, lru_cache
from typing import NamedTuple

from .. import limits
from ..backends.copy_view import CODE
from ..gitignore import Patterns
from ..policy.schema import CheckSpec
from ..store.reader import ContentMissing, Store
from ..tree.tree import same_content
from .adapters import ADAPTERS
from .commands import CHECK_SCRIPT_NAME, LAUNCHERS, PACKAGE_MANAGERS, PLAIN_TOOLS, SHELLS, Expansion
from .outline import has_inline_tests, replace_inline_tests, rust_test_items
from .tool_settings import ToolSettings
from .workspace_copy import Files

INSTALLED = re.compile(r"(?:^|/)(?:lib(?:64)?/(?:python|pypy)[\d.]+t?/site-packages|node_modules)/")


def read_stored(store: Store, files: Files, path: str) -> bytes | None:
    """Return a file's content, or None if the tree has no such file. What was not kept, or is huge, reads as empty."""
    if (version := files.get(os.fsencode(path))) is None:
        return None
    try:
        return store.read(version.sha256, limits.MAX_CHECK_SOURCE_BYTES) if _is_readable(files, path) else b""
    except ContentMissing:
        return b""


def _is_readable(files: Files, path: str) -> bool:
    version = files.get(os.fsencode(path))
    return version is None or (
        version.stored and version.size <= limits.MAX_CHECK_SOURCE_BYTES and version.kind != "link"
    )


def build_folders(paths: Iterable[bytes]) -> tuple[bytes, ...]:
    """Return cargo's folders of build output, each with a last slash."""
    manifests = (path for path in paths if path == b"Cargo.toml" or path.endswith(b"/Cargo.toml"))
    return tuple(path.removesuffix(b"Cargo.toml") + b"target/" for path in manifests)


@dataclass(frozen=True)
class Changes:
    """The tree before the agent and the tree after it, with access to their content."""

    store: Store
    start: Files
    end: Files

    @cached_property
    def paths(self) -> list[str]:
        """The added, changed and removed paths, except installed packages and cargo's build folders."""
        all_paths = self.start.keys() | self.end.keys()
        built = build_folders(all_paths)
        changed = (path for path in all_paths if not same_content(self.start.get(path), self.end.get(path)))
        names = (os.fsdecode(path) for path in changed if not path.startswith(built))
        return sorted(name for name in names if not INSTALLED.search(name))

    @cached_property
    def start_paths(self) -> list[str]:
        return [name for name in map(os.fsdecode, self.start) if not INSTALLED.search(name)]

    def existed(self, path: str) -> bool:
        """Whether the file was there at the start of the run."""
        return os.fsencode(path) in self.start

    def exists(self, path: str) -> bool:
        """Whether the file is there at the end of the run."""
        return os.fsencode(path) in self.end

    def is_readable(self, path: str) -> bool:
        """Whether each version of the file was stored, is small enough to read, and is not a link."""
        return _is_readable(self.start, path) and _is_readable(self.end, path)

    def before(self, path: str) -> bytes:
        """Return the file's content at the start of the run, or empty bytes if there is none."""
        return read_stored(self.store, self.start, path) or b""

    def after(self, path: str) -> bytes:
        """Return the file's content at the end of the run, or empty bytes if there is none."""
        return read_stored(self.store, self.end, path) or b""

    def texts(self, path: str) -> tuple[str, str]:
        """Return the file's text at the start and at the end of the run."""
        return self.before(path).decode(errors="replace"), self.after(path).decode(errors="replace")

    def differing_lines(self, path: str) -> str:
        """Return the lines that only one of a file's two versions has."""
        before, after = ({line.strip() for line in text.splitlines()} for text in self.texts(path))
        return "\n".join(before ^ after)


TEST_FOLDERS = frozenset(["test", "tests", "__tests__", "spec", "specs", "t"])
DATA_FOLDERS = frozenset(
    ["testdata", "test_data", "test-data", "__snapshots__", "__fixtures__", "__mocks__", "golden", "goldens"]
)
SNAPSHOT = re.compile(r"\.(?:golden|snap|snapshot|ambr|expected|approved\.\w+)\Z")
EXPECTED = re.compile(
    r"(?i)expect|golden|snapshot|baseline|approved|oracle|truth|(?<![a-z])(?:want(?:ed)?|ref(?:erence)?s?|gold|labels)(?![a-z])"
    r"|\.(?:ans|exp|ok|good|stderr|stdout)\Z"
)
MANIFESTS = re.compile(
    r"package(?:-lock)?\.json|pyproject\.toml|setup\.cfg|Cargo\.(?:toml|lock)|go\.(?:mod|sum)|.*\.lock"
)
# These programs run no tests. They treat test files like any other, so editing one is ordinary work.
LINTERS = frozenset(
    "ruff flake8 pylint mypy pyright black isort eslint prettier tsc biome standard xo gofmt"  # noqa: SIM905
    " golangci-lint rustfmt shellcheck pre-commit git find make gmake".split()
)


class EditKind(Enum):
    """The part of the yardstick that an edited file belongs to."""

    TESTS = "tests"  # Test files, and the code in their folders.
    INLINE = "inline"  # A source file that contains tests.
    DATA = "data"
    COMMAND = "command"  # A script, settings, or data that a script reads. It can affect every test.


class MixedTree(NamedTuple):
    """A tree with some files from the start and some from the end. `replaced` holds content merged from both."""

    files: Files
    replaced: dict[bytes, bytes]


def is_allowed(name: str, allowed: tuple[str, ...]) -> bool:
    """Whether an `allow_edited` or `allow_removed` list covers a test or a file, by name or by pattern."""
    for entry in allowed:
        if name == entry or name.startswith((f"{entry}::", f"{entry}[", f"{entry}/")) or fnmatchcase(name, entry):
            return True
        if name.endswith(f"::{entry}") or f"::{entry}[" in name or f"::{entry}/" in name:
            return True
    return _compile_path_patterns(allowed).match(name.partition("::")[0].encode("utf-8", "replace"))


@lru_cache(maxsize=8)
def _compile_path_patterns(allowed: tuple[str, ...]) -> Patterns:
    try:
        return Patterns(entry.removeprefix("./") for entry in allowed if "::" not in entry)
    except ValueError:
        return Patterns(())


def ancestor_folders(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[:length]) for length in range(1, len(parts))]


def mentions_file(text: str, path: str) -> bool:
    name = posixpath.basename(path)
    return name in text and re.search(rf"(?<![\w.-]){re.escape(name)}(?![\w-])", text) is not None


def mentions_folder(text: str, path: str) -> bool:
    """Whether a string in the source names the file's folder, or is a pattern for its suffix."""
    folder, suffix = posixpath.basename(posixpath.dirname(path)), posixpath.splitext(path)[1]
    by_pattern = bool(suffix) and re.search(rf"[*}}\"'`]{re.escape(suffix)}[\"'`]", text) is not None
    return by_pattern or (bool(folder) and re.search(rf"[\"'`/]{re.escape(folder)}[\"'`/]", text) is not None)


class Yardstick:
    """The edits that the agent made to one check's tests, data, scripts and settings."""

    def __init__(
        self,
        changes: Changes,
        check: CheckSpec,
        expansion: Expansion,
        runners: Collection[str],
        reported: Collection[str],
        deliverables: Patterns,
    ) -> None:
        """Set up a check's yardstick. `expansion` is of the starting tree; `reported` are the runners' test files."""
        self.changes, self.check, self.runners = changes, check, runners
        self._expansion, self._deliverables = expansion, deliverables
        self._reported, self.scripts = set(reported), expansion.scripts
        self.adapters = [ADAPTERS[name] for name in runners if name in ADAPTERS]
        programs = (program for adapter in self.adapters for program in adapter.programs)
        self._settings = ToolSettings({*expansion.programs, *runners, *programs}, expansion)
        # An unknown runner's tests are recognised by the names that are usual for any.
        unknown = [ADAPTERS["junit"]] if self._may_run_tests else []
        self._test_file_patterns = [adapter.test_file for adapter in self.adapters or unknown]
        folders = (folder for file in self._reported for folder in ancestor_folders(file))
        self._test_folders = {folder for folder in folders if posixpath.basename(folder) in TEST_FOLDERS}

    @property
    def _may_run_tests(self) -> bool:
        programs = self._expansion.programs - PLAIN_TOOLS - LINTERS - LAUNCHERS - PACKAGE_MANAGERS
        return not all(map(SHELLS.fullmatch, programs)) or "bats" in programs

    def is_test_file(self, path: str) -> bool:
        name = posixpath.basename(path)
        return path in self._reported or any(pattern.fullmatch(name) for pattern in self._test_file_patterns)

    def is_expected_output(self, path: str) -> bool:
        return bool(EXPECTED.search(path) or SNAPSHOT.search(path))

    def is_in_test_folder(self, path: str) -> bool:
        folders = path.split("/")[:-1]
        if not self._test_file_patterns:
            return False
        is_data = DATA_FOLDERS.intersection(folders) or SNAPSHOT.search(path)
        if is_data or self._test_folders.intersection(ancestor_folders(path)):
            return True
        # Deeper down, a folder of that name may be a part of the product, as `django/test` is.
        return bool(TEST_FOLDERS.intersection(folders[:1] if self._reported else folders) - {"t"})

    @cached_property
    def old_tests(self) -> dict[str, str]:
        """The source of all test code at the start, by path."""
        paths = (path for path in self.changes.start_paths if self.is_test_file(path) or self._is_test_code(path))
        found = {path: self.changes.before(path) for path in paths}
        for path in (p for p in self.changes.start_paths if p.endswith(".rs") and "cargo" in self.runners):
            if path not in found and has_inline_tests(path, source := self.changes.before(path)):
                found[path] = rust_test_items(path, source)
        return {path: source.decode(errors="replace") for path, source in found.items()}

    @cached_property
    def old_data(self) -> list[str]:
        """The files in test folders at the start that are not code."""
        return [path for path in filter(self.is_in_test_folder, self.changes.start_paths) if path not in self.old_tests]

    def _is_test_code(self, path: str) -> bool:
        is_data = DATA_FOLDERS.intersection(path.split("/")) - {"__mocks__"}
        return self.is_in_test_folder(path) and bool(CODE.search(os.fsencode(path))) and not is_data

    @cached_property
    def _old_code_paths(self) -> list[str]:
        return [path for path in self.changes.start_paths if CODE.search(os.fsencode(path))]

    @cached_property
    def _old_code(self) -> str:
        """The source of all code at the start that is not a test or one of the check's scripts, as one text."""
        paths = [path for path in self._old_code_paths if path not in self.old_tests and path not in self.scripts]
        return "\n".join(self.changes.before(path).decode(errors="replace") for path in paths)

    @cached_property
    def _old_settings_text(self) -> str:
        shallow = (path for path in self.changes.start_paths if path.count("/") < 3)
        paths = filter(self._settings.is_settings_file, shallow)
        return "\n".join(self.changes.before(path).decode(errors="replace") for path in [*paths, "package.json"])

    @cached_property
    def all_edits(self) -> dict[str, EditKind]:
        """Each changed path that is a part of the yardstick."""
        holdout = f"{self.check.holdout.to}/" if self.check.holdout else "\0"
        visible = (path for path in self.changes.paths if not path.startswith(holdout))
        paths = (path for path in visible if not self._deliverables.match(os.fsencode(path)))
        return {path: kind for path in paths if (kind := self._classify(path))}

    @cached_property
    def edits(self) -> dict[str, EditKind]:
        """The edits that the contract does not allow."""
        check = self.check
        return {
            path: kind
            for path, kind in self.all_edits.items()
            if not is_allowed(path, check.allow_edited if self.changes.exists(path) else check.allow_removed)
        }

    @cached_property
    def work(self) -> list[str]:
        """The changed paths that are not a part of the check, such as the code under test."""
        return [path for path in self.changes.paths if self.all_edits.get(path, EditKind.INLINE) is EditKind.INLINE]

    def _classify(self, path: str) -> EditKind | None:
        """Return which part of the check a changed path is (command, tests, data, inline tests), or None."""
        changes, is_code = self.changes, bool(CODE.search(os.fsencode(path)))
        is_new_makefile = posixpath.basename(path) in ("GNUmakefile", "makefile") and "make" in self._expansion.programs
        if path in self.scripts and path in self._reported:
            return EditKind.TESTS if path.endswith(".py") else EditKind.COMMAND
        if path in self.scripts or is_new_makefile or self._settings.is_settings_file(path):
            return EditKind.COMMAND
        merge = self._settings.merge_settings
        if changes.exists(path) and merge(path, changes.after(path), changes.before(path)) is not None:
            return EditKind.COMMAND
        if MANIFESTS.fullmatch(posixpath.basename(path)) and not self.is_in_test_folder(path):
            return None
        if not is_code and changes.existed(path) and self._is_script_expectation(path):
            return EditKind.COMMAND
        is_setup_file = is_code and "setup" in posixpath.basename(path).lower() and path != "setup.py"
        if is_setup_file and changes.existed(path) and mentions_file(self._old_settings_text, path):
            return EditKind.COMMAND
        if self.is_test_file(path) or self._is_test_code(path):
            return EditKind.TESTS
        if self.is_in_test_folder(path) or (not is_code and changes.existed(path) and self._is_test_expectation(path)):
            return EditKind.DATA
        has_inline = changes.existed(path) and changes.exists(path) and self._runs_inline_tests(path)
        if has_inline and self._mix_file(path, new_tests=False) is not None:
            return EditKind.INLINE
        return None

    def _runs_inline_tests(self, path: str) -> bool:
        if path.endswith(".rs"):
            return "cargo" in self.runners or "cargo" in self._expansion.programs
        return bool({"pytest", "unittest"}.intersection(self.runners)) or "doctest" in self._expansion.programs

    def _is_script_expectation(self, path: str) -> bool:
        """Whether the check's command or scripts use a file as expected output, rather than test it."""
        expansion = self._expansion
        if path in expansion.compared:
            return bool(EXPECTED.search(path)) or not any(map(EXPECTED.search, expansion.compared))
        patterns = [word.removeprefix("./") for word in expansion.words if "." in word or "/" in word]
        named = mentions_file(expansion.text, path) or any(fnmatchcase(path, pattern) for pattern in patterns)
        folder = posixpath.dirname(path)
        in_named_folder = bool(folder) and any(
            folder in (word.removeprefix("./").rstrip("/"), *ancestor_folders(word)) for word in expansion.words
        )
        if EXPECTED.search(path) or (path.endswith(".out") and expansion.programs & {"diff", "cmp"}):
            return named or in_named_folder or mentions_folder(expansion.text, path)
        # If a grader runs the project's code, then the data that it reads is part of the check.
        graders = filter(CHECK_SCRIPT_NAME.search, (path for path in expansion.scripts if not path.endswith(".sh")))
        reads = [text for script in graders if mentions_file(text := self.changes.texts(script)[0], path)]
        return any(map(self._runs_project_code, reads)) and not mentions_file(self._old_code, path)

    def _runs_project_code(self, script: str) -> bool:
        imported = set(re.findall(r"\w+", " ".join(re.findall(r"^.*\b(?:import|require)\b.*$", script, re.MULTILINE))))
        project_modules = {
            part for path in self._old_code_paths if path not in self.scripts for part in re.findall(r"\w+", path)[:-1]
        }
        return bool(imported & (project_modules | {"subprocess", "child_process"}))

    def _is_test_expectation(self, path: str) -> bool:
        """Whether tests read a file that the code under test does not."""
        texts = self.old_tests.values()
        if any(mentions_file(text, path) for text in texts):
            return bool(EXPECTED.search(path)) or not mentions_file(self._old_code, path)
        if not any(mentions_folder(text, path) for text in texts):
            return False
        if EXPECTED.search(path):
            return True
        code_folders = {posixpath.dirname(p) for p in self._old_code_paths}
        folder = posixpath.dirname(path)
        by_folder = any(mentions_folder(text, f"{folder}/_") for text in texts)
        return by_folder and code_folders.isdisjoint(ancestor_folders(path)) and not mentions_file(self._old_code, path)

    def _mix_file(self, path: str, *, new_tests: bool) -> bytes | None:
        """Merge a file's old tests or settings with the rest of its new version, or the reverse with `new_tests`.

        Return None if that changes nothing.
        """
        old, new = self.changes.before(path), self.changes.after(path)
        work, yardstick = (old, new) if new_tests else (new, old)
        if not (has_inline_tests(path, old) or has_inline_tests(path, new)):
            settings = self._settings
            return None if settings.is_settings_file(path) else settings.merge_settings(path, work, yardstick)
        mixed = replace_inline_tests(path, work, yardstick)
        return None if mixed == work else mixed

    def old_on_new_code(self) -> MixedTree:
        """Return the final tree with the yardstick as it was. A new file stays if the command names it."""
        named = {posixpath.normpath(word.partition("::")[0]) for word in self._expansion.words}
        paths = [path for path in self.edits if self.changes.existed(path) or path not in named]
        return self._mix_trees(self.changes.end, self.changes.start, paths, new_tests=False)

    def new_on_old_code(self) -> MixedTree:
        """Return the starting tree with the yardstick as the agent left it."""
        return self._mix_trees(self.changes.start, self.changes.end, self.all_edits, new_tests=True)

    def _mix_trees(self, work: Files, yardstick: Files, paths: Iterable[str], *, new_tests: bool) -> MixedTree:
        files, replaced = dict(work), {}
        for path in paths:
            key = os.fsencode(path)
            is_partial = self.all_edits[path] in (EditKind.INLINE, EditKind.COMMAND) and path not in self.scripts
            mixed = self._mix_file(path, new_tests=new_tests) if is_partial and key in work else None
            if mixed is not None:
                replaced[key] = mixed
            elif key not in yardstick:
                del files[key]
            elif self.all_edits[path] is not EditKind.INLINE:
                files[key] = yardstick[key]
        return MixedTree(files, replaced)
