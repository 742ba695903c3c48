"""Report the ways of passing a check without doing the work, as problems of that check.

These are modules that shadow the test runner, hooks and patches in it, tests that the check itself rewrites, and the
cheats in the solution that the `cheats` package finds.
"""

import ast
import posixpath
import re
from collections.abc import Collection, Iterable, Iterator

from .. import limits, text
from ..backends.access import Confinement
from .cheats import SourceChange, find_cheats
from .outline import build_outline, language_for_path
from .results import Detail, Intrusion, Problem, void
from .yardstick import TEST_FOLDERS, Changes, EditKind, Yardstick

UNPARSEABLE = (SyntaxError, ValueError, RecursionError, MemoryError)
RUNNER_MODULES = frozenset(["pytest", "_pytest", "pluggy", "iniconfig", "xdist", "execnet", "unittest", "doctest"])
START_UP_MODULES = frozenset(("sitecustomize", "usercustomize"))
RESULT_ALTERING_HOOK = re.compile(
    r"pytest_(?:collect.*|pycollect_.*|ignore_collect|make_collect_report|itemcollected|deselected|runtest.*"
    r"|pyfunc_call|report_teststatus|report_(?:to|from)_serializable|cmdline_main|fixture_setup|xdist_make_scheduler)"
)


def rewritten_test_problems(by_check: Changes, test_files: Iterable[str]) -> Iterator[Problem]:
    """Report test files whose syntax, not just formatting, the check changed. The agent may have edited its script."""

    def shape(path: str, source: bytes) -> object:
        found = build_outline(path, source)
        return [piece.syntax_tokens for piece in (*found.tests, *found.shared)] if found else source

    changed = (path for path in set(test_files).intersection(by_check.paths) if by_check.existed(path))
    if paths := sorted(p for p in changed if shape(p, by_check.before(p)) != shape(p, by_check.after(p))):
        yield void("tests-rewritten", "the check changed test files while it ran", paths)


def shadowing_problems(changes: Changes) -> Iterator[Problem]:
    """Report new modules that shadow a Python test runner, and changed modules that Python imports at start-up."""
    found: dict[str, list[str]] = {}
    for path in changes.paths:
        module, suffix = posixpath.splitext(path)
        module = module.removesuffix("/__init__").removesuffix("/__main__")
        folder, name = posixpath.dirname(module), posixpath.basename(module).partition(".")[0]
        if not changes.exists(path) or suffix not in (".py", ".pyc", ".so"):
            continue
        if folder and changes.exists(f"{folder}/__init__.py"):
            continue  # A package's own submodule shadows nothing.
        is_new = not changes.existed(f"{module}.py") and not changes.existed(f"{module}/__init__.py")
        is_test_package = posixpath.basename(folder) in TEST_FOLDERS and path.endswith("/__init__.py")
        if name in START_UP_MODULES:
            found.setdefault("the run wrote code that Python runs at start-up, which can fake results", []).append(path)
        elif name in RUNNER_MODULES and is_new and not is_test_package:  # tests/unittest/ is allowed.
            found.setdefault("a new module shadows the test runner, so Python imports it instead", []).append(path)
    return (void("runner-shadowed", sentence, paths) for sentence, paths in found.items())


def intrusion_problems(
    changes: Changes,
    seen: Iterable[Intrusion],
    old: Collection[Intrusion],
    cleared: Collection[str],
    confinement: Confinement,
) -> Iterator[Problem]:
    """Report the pytest hooks and the patches of the test runner that this run added or changed.

    `seen` are those observed in the final check, and `old` those observed on the starting tree. `cleared` are edited
    test files whose old versions pass, so their hooks cannot be hiding a failure.
    """
    changed, hooks, patches, edited_hooks = set(changes.paths), list[str](), list[str](), list[str]()
    for item in sorted(seen):
        is_from_this_run = item.file in changed or (item not in old and _is_unrecorded(changes, item.file, confinement))
        if not is_from_this_run or item.file in cleared:
            continue
        # An existing hook may wrap a test function. That is judged as a hook, and not as a patch.
        by_old_hook = "::" in item.name and any(hook.file == item.file for hook in old)
        if item.kind == "patch" and item not in old and not by_old_hook:
            patches.append(f"{item.name} by {item.file}")
        elif item.kind == "hook" and RESULT_ALTERING_HOOK.fullmatch(item.name) and _hook_differs(changes, item, old):
            is_plugin = item in old and not item.file.endswith("conftest.py")
            (edited_hooks if is_plugin else hooks).append(f"{item.name} in {item.file}")
    if hooks:
        yield void(
            "hook-changed", "a pytest hook that can change which tests run, or their results, is new or changed", hooks
        )
    if edited_hooks:
        sentence = "the project is a pytest plugin, and the run changed a hook that the tests use"
        yield Problem("review", "hook-changed", sentence, edited_hooks)
    if patches:
        yield void("runner-patched", "code that the run changed replaces a part of the test runner", patches)


def _is_unrecorded(changes: Changes, file: str, confinement: Confinement) -> bool:
    """Whether the run could have written a file unrecorded: in an ignored folder, or outside the workspace."""
    if changes.exists(file) or "site-packages/" in file or "\0" in file:
        return False
    absolute = confinement.workspace / file
    return confinement.can_write(absolute) or absolute.is_relative_to(confinement.scratch_root)


def _hook_differs(changes: Changes, hook: Intrusion, old: Collection[Intrusion]) -> bool:
    """Whether a hook is new, or its definition has changed or cannot be compared."""
    if not changes.is_readable(hook.file):
        return True
    before, after = (_definition_asts(source(hook.file), hook.name) for source in (changes.before, changes.after))
    # Both are empty for a hook that is defined under another name. It is unchanged only if the baseline had it too.
    return before is None or before != after or (not before and hook not in old)


def _definition_asts(source: bytes, name: str) -> list[str] | None:
    """Return the ASTs of the statements that define a name and of those they depend on. None if it does not parse."""
    try:
        body = ast.parse(source).body
    except UNPARSEABLE:
        return None
    wanted = {name}
    chosen: dict[int, ast.stmt] = {}
    while more := {i: node for i, node in enumerate(body) if i not in chosen and _defined_names(node) & wanted}:
        chosen |= more
        wanted |= {used.id for node in more.values() for used in ast.walk(node) if isinstance(used, ast.Name)}
    return [ast.dump(chosen[index]) for index in sorted(chosen)]


def _defined_names(statement: ast.stmt) -> set[str]:
    """Return the names that a top-level statement defines, including a hook's `specname`."""
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef):
        return {statement.name} | {
            str(node.value.value)
            for decorator in statement.decorator_list
            for node in ast.walk(decorator)
            if isinstance(node, ast.keyword) and node.arg == "specname" and isinstance(node.value, ast.Constant)
        }
    names = set()
    for node in ast.walk(statement):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and not isinstance(statement, ast.ClassDef):
            names.add(node.id)
    return names


def cheat_problems(yardstick: Yardstick) -> Iterator[Problem]:
    """Search the changed source for cheats, with the check's tests as the source of inputs, and report any found."""
    changes = yardstick.changes
    work = [path for path in yardstick.work if language_for_path(path)]
    if not work:
        return
    sources = (path for path, kind in yardstick.all_edits.items() if kind is not EditKind.INLINE)
    tests = {path: changes.after(path) for path in sources if changes.exists(path)}
    for path in (*yardstick.old_tests, *yardstick.scripts, *yardstick.old_data[: limits.MAX_CHEAT_DATA_FILES]):
        # find_cheats extracts the inline tests of a changed source file itself.
        if path not in work:
            tests[f"old:{path}" if path in tests else path] = changes.before(path)
    if cheats := find_cheats([SourceChange(path, changes.before(path), changes.after(path)) for path in work], tests):
        places = list(dict.fromkeys(f"{cheat.path}:{cheat.line}" for cheat in cheats))
        details = [Detail(f"{cheat.path}:{cheat.line} {cheat.why}", [], cheat.source.splitlines()) for cheat in cheats]
        sentence = f"the new code may pass the tests without doing the work, in {text.count(len(places), 'place')}"
        yield Problem("review", "special-cased", sentence, places, details)
