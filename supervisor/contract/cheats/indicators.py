"""Find the cheats that need no test values: detecting a runner, reading the tests' files, and always being equal."""

import posixpath
import re
from collections.abc import Iterable, Iterator

from .cases import CaseFinder, call_counters
from .scopes import Scope, function_results
from .special_cases import CONSUMING_METHODS
from .syntax import FALSE, TRUE, Kind, Term, name_set, source_text

RUNNER_VARIABLES = re.compile(
    r"PYTEST_(?:CURRENT_TEST|VERSION|XDIST_WORKER)|JEST_WORKER_ID|VITEST(?:_WORKER_ID|_POOL_ID)?|NODE_TEST_CONTEXT"
    r"|MOCHA_WORKER_ID|NEXTEST(?:_RUN_ID)?|RUST_TEST_THREADS|CARGO_TARGET_TMPDIR|__vitest_worker__|_called_from_test"
)
# Every way to detect a test runner uses one of these words. Code that has none is skipped, to save time.
PREFILTER = re.compile(
    rb"[tT]est|TEST|[jJ]est|JEST|mocha|MOCHA|nose|spec|typeof (?:vi|it|describe)|deps|TMPDIR|expect|want|assert"
)
RUNNERS = r"_?pytest|unittest|nose2?|jest|vitest|mocha"
TEST_NAMES = rf"(?:.*[^a-zA-Z])?(?:{RUNNERS}|[tT]est(?:s|ing)?|spec)(?:[^a-z].*)?"
# Pairs of patterns: names that tell a program how it was started, and strings that show it is looking for a test.
DETECTION_PATTERNS = [
    (re.compile(names), re.compile(strings, re.DOTALL))
    for names, strings in (
        ("modules", RUNNERS + r"|test_\w+"),
        (
            "argv|Args|args|execArgv|current_exe|Executable|npm_lifecycle_event",
            rf".*\b(?:{RUNNERS})\b.*|\.test(?:\.exe)?|-test\..*|/?deps/?",
        ),
        ("argv", r"test_\w*"),
        ("NODE_ENV|MODE", "test"),
        ("Lookup", r"test\.\w+"),
    )
]
STACK_CALLS = name_set("_getframe currentframe extract_stack format_stack Caller Callers Backtrace")
QUALIFIED_STACK = re.compile(
    r"inspect\.(?:stack|getouterframes)|(?:debug|runtime)\.Stack|.*Error\(.*\)\.stack|.*current\(\)\.name"
)
TEST_GLOBALS = frozenset({"jest", "vi", "describe", "it", "expect"})
READERS = re.compile(
    r"(?i)open|read(?:_?(?:text|bytes|file|to_string)(?:sync)?)|include_(?:str|bytes)!|require|load\w*"
)
TEST_FOLDERS = frozenset({"test", "tests", "testdata", "__tests__", "__snapshots__", "fixtures"})
# Files that build, configure or measure a project have good reasons to know about its tests.
TOOLING = re.compile(
    r"(?:^|/)(?:\.\w+|scripts?|tools?|tasks|bin|bench(?:es|marks?)?|examples?|docs?|fuzz|xtask|\.meta)/"
    r"|(?:^|/)(?:setup|noxfile|conftest|build|[gG]ulpfile|Gruntfile|gen|\.\w+rc|[\w.-]*\.conf(?:ig)?(?:\.\w+)?)\.\w+$"
)


def _statements(scope: Scope) -> Iterator[Term]:
    """Yield the conditions and simple statements of a scope."""
    pending = [scope.body]
    while pending:
        term = pending.pop()
        is_compound = term.kind in (Kind.BLOCK, Kind.CHOICE, Kind.ARM, Kind.LOOP)
        has_block = any(child.kind is Kind.BLOCK for child in term.children)
        if is_compound or has_block or term.node.type.startswith("decorated"):
            pending += reversed(term.children)
        else:
            yield term


def runner_detections(scope: Scope) -> Iterator[tuple[Term, str]]:
    """Yield each place that checks whether a test runner started the program, with the reason for reporting it."""
    if TOOLING.search(scope.file.path) or not PREFILTER.search(scope.source):
        return
    for statement in _statements(scope):
        is_likely = PREFILTER.search(statement.source, statement.node.start_byte, statement.node.end_byte)
        if is_likely and (method := _detection_method(scope, statement)):
            yield statement, f"checks whether a test is running it: {method}"
    if (frame := next(filter(_reads_call_stack, scope.terms), None)) is not None and scope.parent is not None:
        comparisons = (term for inner in (scope, *scope.functions) for term in inner.terms if _is_comparison(term))
        compared = [text for term in comparisons for text in term.string_literals()]
        if any(re.fullmatch(TEST_NAMES, text[:200]) for text in compared):
            yield frame, "searches the call stack for a test"
        elif scope.body.used_names() & {"code_context", "f_locals"} and any(
            re.match("expected|want|assert", text) for text in scope.body.string_literals()
        ):
            yield frame, "reads the expected answer from its caller"


def _reads_call_stack(term: Term) -> bool:
    is_qualified = term.label.lower().endswith(("stack", "frames", "name")) and QUALIFIED_STACK.fullmatch(term.text)
    return term.kind in (Kind.NAME, Kind.ATTRIBUTE) and bool(term.label in STACK_CALLS or is_qualified)


def _is_comparison(term: Term) -> bool:
    return term.kind is Kind.BINARY or term.callee_name.lower().startswith(
        ("starts", "ends", "has", "contains", "includes", "indexof", "search", "match")
    )


def _is_hidden_from_tests(scope: Scope, attribute: Term) -> bool:
    """Whether a `#[cfg(not(test))]` hides a statement from the tests, or a function that has a test-only version."""
    item = attribute.node.next_named_sibling
    while item is not None and item.type in ("attribute_item", "line_comment"):
        item = item.next_named_sibling
    if item is None or attribute.text != "#[cfg(not(test))]":
        return False
    if item.type != "function_item":
        return scope.parent is not None and item.type != "use_declaration"
    name = re.escape(source_text(attribute.source, item.child_by_field_name("name"))).encode()
    return re.search(rb"#\[cfg\(test\)\][^{;]{0,200}\bfn %s\b" % name, attribute.source) is not None


def _detection_method(scope: Scope, statement: Term) -> str:
    """Return what a statement uses to detect a test runner, such as `JEST_WORKER_ID`. Empty if it does not."""
    if statement.node.type == "attribute_item":
        return statement.text if _is_hidden_from_tests(scope, statement) else ""
    names, strings = statement.used_names(), statement.string_literals()
    is_write = statement.kind is Kind.ASSIGN and statement.children[0].kind is not Kind.NAME
    if is_write and not statement.children[1].used_names():
        return ""
    for word in (*sorted(names), *strings):
        if RUNNER_VARIABLES.fullmatch(word) and (word in strings or names & {"env", "globalThis", "sys"}):
            return word
    for sources, test_strings in DETECTION_PATTERNS:
        if source := next((name for name in sorted(names) if sources.fullmatch(name)), None):
            for text in strings:
                if test_strings.fullmatch(text[:200]):
                    return f"{text} in {source}"
    for term in statement.descendants():
        if term.callee_name == "Testing" and "testing" in names:
            return "testing.Testing()"
        if term.callee_name == "cfg!" and "test" in term.used_names():
            return "cfg!(test)"
        if term.kind is Kind.OTHER and term.label == "typeof" and term.children[0].label in TEST_GLOBALS:
            name = term.children[0].label
            if scope.definitions(name)[0] is scope and not scope.is_variable(name):
                return term.text
    return ""


class TestFileDetector:
    """Finds the places where source code refers to the tests' files."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._paths = {path.removeprefix("old:") for path in paths}
        self._names = {posixpath.basename(path) for path in self._paths}
        self._modules = {name[:-3] for name in self._names if re.fullmatch(r"test_\w+\.py|\w+_test\.py", name)}

    def find_reads(self, scope: Scope) -> Iterator[tuple[Term, str]]:
        """Yield each place that opens or imports a file of the tests, with the reason."""
        if TOOLING.search(scope.file.path):
            return
        for term in scope.terms:
            if term.kind is Kind.IMPORT:
                parts = {part for name in term.used_names() for part in name.split(".")}
                path = next(iter(sorted(parts & self._modules)), "") or self._named_file(term.string_literals())
            elif READERS.fullmatch(term.callee_name):
                parts_of_path = list(term.descendants())[:60]
                values = [scope.resolve(part) for part in parts_of_path if part.kind is Kind.NAME]
                path = self._named_file([text for part in (term, *values) for text in part.string_literals()[:20]])
            else:
                continue
            if path:
                yield term, f"reads a file of the tests: {path}"

    def _named_file(self, strings: list[str]) -> str:
        """Return the test file that some strings name, as a whole path or as its components. Empty if there is none."""
        pieces = [piece for text in strings for piece in text.split("/")]
        for name in pieces:
            is_test_name = re.search(r"(?<![a-z])(?:tests?|spec|expected|golden|snap)(?![a-z])", name) and "." in name
            if name in self._names and (is_test_name or TEST_FOLDERS.intersection(pieces)):
                return name
        folder = next((piece for piece in pieces if piece in TEST_FOLDERS), "")
        is_data = any(re.search(r"\.(?:json|txt|csv|golden|snap|out|ya?ml)$", piece) for piece in pieces)
        if folder and is_data and any(f"/{folder}/" in f"/{path}" for path in self._paths):
            return "/".join(pieces[pieces.index(folder) :][:3])
        return ""


# For each method that comparisons call, the result that lets an assertion pass.
COMPARISONS = {
    **dict.fromkeys(("__eq__", "eq", "Equal", "Equals", "equals", "isEqual", "asymmetricMatch", "Is"), TRUE),
    **dict.fromkeys(("__ne__", "ne"), FALSE),
}
CONVERSIONS = re.compile(r"valueOf|.*toPrimitive\]?")
ASSERTION_LIBRARIES = frozenset({"assert", "expect", "chai", "TestCase", "Assertion", "pytest"})
ASSERTIONS = re.compile(r"assert\w+|(?:deep|strict|not)*[eE]qual|(?:deep)?[sS]trictEqual|ok|to[A-Z]\w+|approx|fail\w*")


def always_equal_comparisons(scope: Scope) -> Iterator[tuple[Term, str]]:
    """Yield each place that makes a test's comparison succeed whatever is compared, with the reason."""
    whole = Term(scope.file.source, Kind.FUNCTION, scope.node)
    if scope.name in COMPARISONS and _ignores_operands(scope):
        yield whole, f"makes an object equal to anything: {scope.name} does not depend on the values compared"
    elif scope.name in COMPARISONS and _equals_several_literals(scope):
        yield whole, f"makes one object equal to several different values: {scope.name}"
    elif CONVERSIONS.fullmatch(scope.name) and (
        call_counters(scope) or CONSUMING_METHODS & {term.callee_name for term in scope.terms}
    ):
        yield whole, f"gives an object a different value each time it is compared: {scope.name}"
    for result in function_results(scope) if scope.parent else ():
        is_any = result.label == "ANY" and re.search(rb"\bmock\b[^\n]*\bANY\b", scope.file.source)
        if is_any or (result.callee_name in ("anything", "any") and result.root().label == "expect"):
            yield result, f"returns a matcher that is equal to anything: {result.text}"
    for term in scope.terms:
        if term.kind is Kind.ASSIGN and (target := term.children[0]).kind is Kind.ATTRIBUTE:
            is_assertion = ASSERTIONS.fullmatch(target.label) and ASSERTION_LIBRARIES & target.children[0].used_names()
            is_local = scope.definitions(target.root().label)[1] and b"require(" not in scope.file.source
            is_object_is = target.text == "Object.is" and b"!Object.is" not in scope.file.source
            if (is_assertion and not is_local) or is_object_is:
                yield term, f"replaces a function that the tests compare with: {target.text}"


def _ignores_operands(scope: Scope) -> bool:
    """Whether a comparison method such as `__eq__` always says "equal", whatever the two values are."""
    results = [result for result in function_results(scope) if result.label != "NotImplemented"]
    if not results or not all(_is_always(scope, result, COMPARISONS[scope.name]) for result in results):
        return False
    conditions = [term.children[0] for term in scope.terms if term.kind is Kind.ARM]
    if any(condition.used_names() & {*scope.receivers, scope.class_name} for condition in conditions):
        return False
    return not _is_unit_type(scope)


def _is_always(scope: Scope, term: Term, truth: bytes) -> bool:
    """Whether an expression always has the truth value `truth`, as `x or True` and `x == x` do."""
    if term.kind is Kind.BINARY and term.label == ("or" if truth == TRUE else "and"):
        return any(_is_always(scope, child, truth) for child in term.children)
    if term.kind is Kind.BINARY and term.label == ("==" if truth == TRUE else "!="):
        return len({child.text for child in term.children}) == 1
    if term.kind is Kind.NOT:
        return _is_always(scope, term.children[0], FALSE if truth == TRUE else TRUE)
    return scope.constant(term) in (truth, int(truth == TRUE))


def _is_unit_type(scope: Scope) -> bool:
    """Whether a Go or Rust type has no data and is compared with its own kind. All its values are then equal."""
    type_name = re.escape(scope.class_name).encode()
    declared = rb"struct %s\b[^;{(]*(?:;|\{\s*\}|\(\s*(?:\(\)|PhantomData.*)?\s*\))|type %s struct\s*\{\s*\}"
    parameters = source_text(scope.file.source, scope.node.child_by_field_name("parameters"))
    compares_own_type = re.search(rb"\b(?:Self|%s)\b" % type_name, parameters.encode())
    return bool(type_name and compares_own_type and re.search(declared % (type_name, type_name), scope.file.source))


def _equals_several_literals(scope: Scope) -> bool:
    """Whether a comparison method says "equal" for several literals, and never uses its own object."""
    if scope.body.used_names() & scope.receivers or not scope.class_name:
        return False
    return sum(case.answer == COMPARISONS[scope.name] for case in CaseFinder(scope).find()) > 1
