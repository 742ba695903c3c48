"""Read the JUnit XML reports of any test runner. Test cases are counted; the totals in headers are not trusted."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from typing import NamedTuple
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import iterparse

from ... import limits
from ..results import FAILED, PASSED, SKIPPED, Test, TestResults, Unusable
from .base import Adapter

SCRIPT_FILE = re.compile(r"\.[cm]?[jt]sx?\Z")
NOT_RUN = ("disabled", "notrun", "skipped", "skip", "ignored", "pending")
# XML forbids control characters, but runners copy them from messages, especially colour codes.
CONTROL_CHARACTERS = re.compile(
    rb"[\x01-\x08\x0b\x0c\x0e-\x1f]|&#(?:x0*(?:[0-8bcef]|1[0-9a-f])|0*(?:[0-8]|1[124-9]|2\d|3[01]));", re.I
)


class JUnit(Adapter):
    name = "junit"
    programs = ("phpunit", "nextest", "rspec")
    test_file = re.compile(
        r"conftest\.py|tests?\.py|test_.*\.\w+|.*_tests?\.\w+|.*_spec\.rb|.*\.(?:test|spec)\.\w+|.*\.(?:t|bats)"
        r"|.*Tests?\.(?:java|kt|cs|php)",
        re.DOTALL,
    )


class JUnitCase(NamedTuple):
    """One <testcase> element. `dialect` is "pytest" or "go" if one of those wrote the report, or else empty."""

    suites: tuple[str, ...]
    classname: str
    name: str
    outcome: str
    message: str
    dialect: str


def add_report(results: TestResults, data: bytes, workspace: str, *, without: str | None = None) -> None:
    """Add a report's tests to `results`. Skip those of the runner `without`, which has been counted already."""
    cases = list(_parse_cases(data))
    results.runners.add("junit")
    latest, tests = dict[str, Test](), list[Test]()
    for case in cases:
        if case.dialect == without:
            continue
        prefixes = dict.fromkeys((*(() if case.dialect else case.suites), case.classname))
        name = "::".join(filter(None, (*prefixes, case.name))).replace(f"{workspace}/", "")
        if _is_load_failure(case):
            results.unloaded["::".join(dict.fromkeys(name.split("::")))] = case.message
        elif case.classname.startswith("@setup-script:"):
            continue
        elif not case.name and not case.classname:
            tests.append(Test("a test without a name"))  # pytest exited in the middle of a test.
        elif name in latest and (case.dialect == "pytest" or (case.dialect == "go" and latest[name].outcome == FAILED)):
            latest[name].outcome = case.outcome  # A retry. For other runners, a repeated name is another test.
        else:
            latest[name] = Test(name, case.outcome)
            tests.append(latest[name])
    results.add_session(tests)


def _is_load_failure(case: JUnitCase) -> bool:
    """Whether a case is the placeholder that a runner writes for a module that failed to import or compile."""
    if case.outcome != FAILED:
        return False
    return (
        case.message == "collection failure"
        or case.name in ("[build failed]", "[setup failed]")
        or (case.name, case.classname) == ("TestMain", "")
        or case.classname == "Test suite failed to run"
        or case.classname.startswith("@setup-script:")
        or (SCRIPT_FILE.search(case.name) is not None and (case.classname == case.name or not case.suites))
    )


def _parse_cases(data: bytes) -> Iterator[JUnitCase]:
    suites: list[str] = []
    dialect, root_dialect, depth = "", "", 0
    for event, element in _parse_events(data):
        tag = _local_name(element.tag)
        if event == "start":
            depth += 1
            name = _attributes(element).get("name", "")
            if depth == 1 and tag not in ("testsuites", "testsuite"):
                raise Unusable(f"it is not a JUnit report: its root is <{tag[:40]}>")
            if depth > limits.MAX_JUNIT_DEPTH:
                raise Unusable(f"its XML is nested more than {limits.MAX_JUNIT_DEPTH} levels deep")
            if tag == "testsuites" and name == "pytest tests":
                root_dialect = "pytest"
            elif tag == "testsuite":
                suites.append(name)
                dialect = "pytest" if name == "pytest" else root_dialect
            elif tag == "property" and name == "go.version":
                dialect = "go"
            continue
        depth -= 1
        if tag == "testcase":
            attributes = _attributes(element)
            classname, name = attributes.get("classname", ""), attributes.get("name", "")
            yield JUnitCase(tuple(suites), classname, name, *_outcome(element), dialect)
        elif tag == "testsuite":
            suites.pop()
        if tag in ("testcase", "testsuite"):
            element.clear()


def _outcome(case: Element) -> tuple[str, str]:
    """Return a <testcase>'s outcome and its failure message."""
    children = {_local_name(child.tag): _attributes(child).get("message", "") for child in case}
    status = _attributes(case).get("status", "").lower()
    for tag in ("error", "failure"):
        if tag in children:
            return FAILED, children[tag]
    # ctest writes a missing program as a skip, and counts it as a failure.
    if children.get("skipped") == "Unable to find executable" or status in ("fail", "failed", "error"):
        return FAILED, ""
    return SKIPPED if "skipped" in children or status in NOT_RUN else PASSED, ""


def _local_name(name: str) -> str:
    """Return a tag or attribute name in lower case, without its XML namespace."""
    return name.rpartition("}")[2].lower()


def _attributes(element: Element) -> dict[str, str]:
    return {_local_name(name): value for name, value in element.items()}


def _parse_events(data: bytes) -> Iterator[tuple[str, Element]]:
    """Yield the XML parser's start and end events. Raise `Unusable` if the report is malformed."""
    try:
        cleaned = CONTROL_CHARACTERS.sub(b"", _normalize_encoding(data))
        yield from iterparse(io.BytesIO(cleaned), events=("start", "end"))
    except DefusedXmlException:
        raise Unusable("it declares XML entities, which are refused because no test runner writes them") from None
    except (ParseError, ValueError, LookupError) as error:
        raise Unusable(f"it is cut off, or is not XML ({error})" if data.strip() else "it is empty") from None


def _normalize_encoding(data: bytes) -> bytes:
    """Convert a UTF-16 report to UTF-8, and drop an XML declaration that may name the wrong one of the two.

    A shell or an editor that saves a report in another encoding leaves the declaration unchanged. The parser could
    read UTF-16 itself, but control characters must be removed first. It does decode all other declared encodings.
    """
    encoding = json.detect_encoding(data)  # By the BOM or the zero bytes at the start, which works for XML too.
    is_utf16 = encoding.startswith("utf-16")
    data = (data.decode(encoding).encode() if is_utf16 else data.removeprefix(codecs.BOM_UTF8)).lstrip()
    declaration = re.match(rb"<\?xml[^>]{0,200}>", data, re.IGNORECASE)
    if declaration and (is_utf16 or re.search(rb"(?i)utf-?(?:8|16)", declaration[0])):
        return data[declaration.end() :]
    return data
