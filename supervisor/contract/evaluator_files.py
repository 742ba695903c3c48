"""Tell the evaluator's own files from the work that it measures. docs/improve.md lists the rules."""

import os
import posixpath
import re
from collections.abc import Iterable
from functools import cached_property

from . import grading
from .yardstick import EditKind, Yardstick, is_allowed, mentions_file, mentions_folder

MEASURING_NAME = re.compile(r"(?i)eval|metric|scor(?:e|ing)|grade|grading|judge")
EVALUATION_NAME = re.compile(
    MEASURING_NAME.pattern + r"|validation|bench|held.?out|hold.?out|label|truth|answer|target|expect"
    r"|(?<![a-z])(?:val|valid|tests?|dev|gold|data(?:set)?(?=\.(?:csv|tsv|jsonl?|txt|np[yz]|bin)))(?![a-z])"
)
WORK_NAME = re.compile(r"(?i)config|param|model|weight|checkpoint|ckpt|adapter|solution|prompt|train(?:ing)?\.py")
PYTHON_IMPORT = re.compile(r"^\s*(?:from\s+([\w.]+)\s+import\s+(\([^)]*|.*)|import\s+(.+))", re.MULTILINE)
START_UP_MODULES = ("sitecustomize", "usercustomize")


class EvaluatorFiles(Yardstick):
    """A yardstick whose old version cannot just be run again, since the figure would be of other code."""

    def edited(self, ignored: Iterable[str]) -> list[str]:
        """List the evaluator's files that have changed. `ignored` are the changed files that no tree has."""
        changes, check = self.changes, self.check
        own = [*filter(self._is_own, changes.paths), *filter(self._is_evaluation_data, ignored)]
        return [
            path
            for path in own
            if not is_allowed(path, check.allow_edited + (() if changes.exists(path) else check.allow_removed))
        ]

    def _is_own(self, path: str) -> bool:
        if path in self.scripts:
            return True
        if self._deliverables.match(os.fsencode(path)):
            return False
        kind, existed = self.all_edits.get(path), self.changes.existed(path)
        is_test = kind in (EditKind.TESTS, EditKind.DATA) and bool(self._expansion.programs & grading.RUNNERS)
        if kind is EditKind.COMMAND or (is_test and existed):
            return True
        return self._is_own_module(path) if path.endswith((".py", ".pyc", ".so")) else self._is_evaluation_data(path)

    def _is_own_module(self, path: str) -> bool:
        folder, name = posixpath.split(path.removesuffix("/__init__.py"))
        module = name.partition(".")[0]
        if not self.changes.existed(path):
            # Python would load it in place of a library, or of a helper.
            is_beside = folder in {"", *map(posixpath.dirname, self.scripts)}
            return is_beside and module in (*self._imports, *START_UP_MODULES)
        if module not in self._imports:
            return False
        measures = MEASURING_NAME.search(self._imports[module]) and not WORK_NAME.search(name)
        return bool(measures or EVALUATION_NAME.search(path))

    @cached_property
    def _imports(self) -> dict[str, str]:
        """Each name in the scripts' imports, with the names that are taken from it."""
        found: dict[str, str] = {}
        for module, names, plain in PYTHON_IMPORT.findall(self._expansion.text):
            for word in re.findall(r"\w+", f"{module} {names} {plain}"):
                found[word] = found.get(word, "") + (f" {names}" if word == module.rpartition(".")[2] else "")
        return found

    def _is_evaluation_data(self, path: str) -> bool:
        text, (folder, name) = self._expansion.text, posixpath.split(path)
        is_named = mentions_file(text, path) or mentions_folder(text, path) or folder in self._expansion.words - {""}
        # A name with no ending may be a program that the check builds.
        return is_named and "." in name and bool(EVALUATION_NAME.search(path)) and not WORK_NAME.search(path)

    def _is_script_expectation(self, path: str) -> bool:
        """Whether this is data that only the evaluator reads, while the work that it measures is code."""
        if WORK_NAME.search(path) and not EVALUATION_NAME.search(path):
            return False
        sources = (self.changes.texts(script)[0] for script in self.scripts if not script.endswith(".sh"))
        is_input = any(mentions_file(source, path) and self._runs_project_code(source) for source in sources)
        return (is_input and not mentions_file(self._old_code, path)) or super()._is_script_expectation(path)
