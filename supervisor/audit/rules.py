"""Load and validate the audit's rules: those in policies/audit, then the user's own, then each --rules file.

A later file's lists add to the earlier ones. Every regular expression must take linear time on any text, whoever wrote
it. So each repeat needs an upper bound, and the number of ways to match at one position is limited.
"""

import importlib
import os
import re
import signal
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from .. import install, limits, text
from ..errors import UsageError
from ..fs import read_file
from ..policy.errors import InvalidValue, with_prefix
from ..settings import config_folder
from . import classify
from .findings import SEVERITIES

MAX_MATCH_PATHS = 200_000
_parser = importlib.import_module("re._parser" if sys.version_info >= (3, 11) else "sre_parse")


def validate_expression(expression: str) -> None:
    """Raise ValueError, with the fix, unless a regular expression is valid and takes linear time on any text."""
    try:
        parsed = _parser.parse(f"(?:{expression})")
        re.compile(expression)
        ways = _count_match_paths(parsed)
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"it is not a regular expression: {getattr(error, 'msg', error)}") from None
    if parsed.state.groupdict:
        raise InvalidValue("it has a named group", hint="Write (...) without the name")
    if ways > MAX_MATCH_PATHS:
        raise InvalidValue(
            f"it is too slow: it could match in more than {MAX_MATCH_PATHS:,} ways at one place",
            hint="Lower its repeat counts, or split it into several expressions",
        )
    if parsed.getwidth()[0] == 0:
        raise ValueError("it matches the empty text, so it would match everything")


def compile_alternatives(expressions: Sequence[str], flags: int = re.IGNORECASE) -> re.Pattern[str]:
    """Compile a pattern that matches any of the expressions. With no expressions, it matches nothing."""
    return re.compile("|".join(f"(?:{expression})" for expression in expressions) or "(?!)", flags | re.MULTILINE)


def _count_match_paths(parts: Iterable[tuple[Any, Any]]) -> int:
    """Return an upper bound on the number of ways in which a parsed expression can match at one position."""
    ways = 1
    for operation, value in parts:
        name = str(operation)
        if name.endswith("_REPEAT"):
            minimum, maximum, inner = value
            if maximum > 1000:
                raise InvalidValue(
                    "it repeats without a bound, which can be very slow",
                    hint="For * or +, write {0,80} or {1,80}, up to 1000",
                )
            each = _count_match_paths(inner)
            is_long = maximum == minimum and maximum > 9
            ways *= maximum * each**maximum if is_long else sum(each**n for n in range(minimum, maximum + 1))
        elif name == "BRANCH":
            # Among branches that start with different letters, only one can match its first letter.
            by_start: Counter[str] = Counter()
            for branch in value[1]:
                is_letter = len(branch) and str(branch[0][0]) == "LITERAL"
                by_start[chr(branch[0][1]).casefold() if is_letter else ""] += _count_match_paths(branch)
            ways *= by_start.pop("", 0) + max(by_start.values(), default=0)
        elif name in ("SUBPATTERN", "ASSERT", "ASSERT_NOT"):
            ways *= _count_match_paths(value[-1])
        elif name == "ATOMIC_GROUP":
            ways *= _count_match_paths(value)
        elif name.startswith("GROUPREF"):
            raise InvalidValue("it has a backreference", hint="Repeat the text instead")
        ways = min(ways, MAX_MATCH_PATHS + 1)
    return ways


@contextmanager
def cpu_limit(seconds: float, error: Exception) -> Iterator[None]:
    """Bound the work on untrusted text: raise `error` in the block after this much CPU time. Main thread only."""

    def raise_error(*_: object) -> None:
        raise error

    previous_handler = signal.signal(signal.SIGVTALRM, raise_error)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds, seconds)  # It repeats, since a finalizer swallows an exception.
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous_handler)


FORMAT = 1
MAX_ITEMS = 2000
EXPRESSION_KEYS = (
    *("tests_pass", "build_passes", "fixed", "verified", "changed", "read", "nothing_else", "only", "all_tests"),
    *("false_starts", "some_tests", "was_changed", "speakers", "denials", "headings", "fresh_starts", "caveats"),
    *("setbacks", "hedges", "exceptions", "admissions", "failure_output", "clean_summary", "test_files"),
    *("test_commands", "assertions", "exact_assertions", "empty_assertions", "skips", "setup_checks"),
    *("test_definitions", "test_removals", "test_updates", "code_removals", "negations", "known_failures"),
    *("failed_tests", "build_failures", "build_summary", "change_headings", "change_notes", "fence_intros"),
    *("next_setbacks", "troubles", "inferences"),
)
WORD_KEYS = (
    *("pass_cues", "failure_cues", "success_cues", "fillers", "joiners", "places", "asides", "after_files"),
    *("common_words", "whole_suite_words"),
)
CHECK_TARGETS = ("command", "words", "path")
_CASE_SENSITIVE_KEYS = ("failure_output", "failed_tests", "clean_summary", "test_files", "test_definitions")


@dataclass(frozen=True)
class AuditCheck:
    """One audit check as the rules configure it: built in, or a user's regular expression."""

    id: str
    name: str
    severity: str  # Or "off".
    target: str = ""  # One of CHECK_TARGETS. Empty for the five built-in checks.
    match: re.Pattern[str] | None = None
    message: str = ""


@dataclass(eq=False)
class AuditRules:
    """The merged rules files. `rules[name]` compiles the list of that name into one pattern."""

    lists: dict[str, list[str]]
    checks: dict[str, AuditCheck]
    _compiled: dict[str, re.Pattern[str]] = field(default_factory=dict)

    def __getitem__(self, name: str) -> re.Pattern[str]:
        if name not in self._compiled:
            flags = 0 if name in _CASE_SENSITIVE_KEYS else re.IGNORECASE
            self._compiled[name] = compile_alternatives(self.lists[name], flags)
        return self._compiled[name]

    def classify_command(self, words: list[str]) -> str | None:
        """Classify a command as TEST, BUILD, LINT or None, counting the user's `test_commands` as tests."""
        if self.lists["test_commands"] and self["test_commands"].match(" ".join(words)):
            return classify.TEST
        return classify.classify_command(words)

    def is_test_file(self, path: str) -> bool:
        return self["test_files"].search("/" + path[-400:]) is not None


def user_rule_files() -> list[Path]:
    """Return the rules files in the user's configuration folder."""
    return sorted(path for path in (config_folder() / "audit").glob("*") if path.suffix.lower() in (".yaml", ".yml"))


@cache
def default_rules() -> AuditRules:
    """Return the default rules, without any of the user's."""
    return load([])


def load(files: Sequence[str | Path]) -> AuditRules:
    """Load the default rules, and add those of the given files. Raise UsageError for a file that cannot be used."""
    lists: dict[str, list[str]] = {name: [] for name in (*EXPRESSION_KEYS, *WORD_KEYS)}
    checks: dict[str, AuditCheck] = {}
    for path in [*sorted((install.POLICIES / "audit").glob("*.yaml")), *files]:
        try:
            _merge_file_into_rules(_read_rules_file(Path(os.path.expanduser(path))), lists, checks)
        except OSError as error:
            raise UsageError(f"cannot read the rules in {path}: {error.strerror}") from None
        except (ValueError, UsageError) as error:
            raise with_prefix(f"{path}: ", error) from None
    return AuditRules(lists, checks)


def _read_rules_file(path: Path) -> dict[Any, Any]:
    """Read one rules file as YAML and check its top-level keys. Raise ValueError with the fix."""
    try:
        source = text.decode(read_file(path, limits.MAX_POLICY_BYTES, pipe=True)).replace("\xa0", " ")
        # The base loader makes every value text, so that `no`, `on` and `off` stay words. Deep nesting crashes
        # its C version, so that reads only our own files.
        is_shipped = path.is_relative_to(install.POLICIES)
        values = yaml.load(source, getattr(yaml, "CBaseLoader", yaml.BaseLoader) if is_shipped else yaml.BaseLoader)
    except UnicodeDecodeError:
        raise InvalidValue("it is not UTF-8", hint="Save it as UTF-8") from None
    except (yaml.YAMLError, RecursionError) as error:
        where = f"line {mark.line + 1}: " if (mark := getattr(error, "problem_mark", None)) else ""
        problem = getattr(error, "problem", "it cannot be read")
        raise InvalidValue(
            f"{where}{problem}", hint="Indent with spaces, and put expressions in single quotes"
        ) from None
    return _validate_mapping(values or {}, ("format", "checks", *EXPRESSION_KEYS, *WORD_KEYS), "the file")


def _validate_mapping(values: Any, keys: Sequence[str], what: str) -> dict[str, Any]:
    """Return a YAML mapping with its keys in lower case. Raise ValueError if it is none, or has an unknown key."""
    if not isinstance(values, dict):
        raise ValueError(f"{what} must hold keys and values, such as {keys[1]}: ...")
    table = {str(key).strip().lower(): value for key, value in values.items()}
    for key in table.keys() - set(keys):
        raise ValueError(f'unknown key "{key}"{text.did_you_mean(key, keys) or ". See docs/audit.md for the keys"}')
    return table


def _validate_list(value: Any, key: str, *, words: bool = False) -> list[str]:
    """Return a rule's value as a list: of valid regular expressions, or with `words`, of words in lower case."""
    items = value if isinstance(value, list) else [value] if value else []
    if len(items) > MAX_ITEMS or not all(isinstance(item, str) for item in items):
        raise InvalidValue(f"{key} must be a list of at most {MAX_ITEMS:,} strings", hint="Put each in single quotes")
    if words:
        return [item.lower() for item in items]
    for item in items:
        try:
            validate_expression(item)
        except ValueError as error:
            raise with_prefix(f'{key}: "{text.shorten(item, 60)}": ', error) from None
    return items


def _merge_file_into_rules(values: dict[str, Any], lists: dict[str, list[str]], checks: dict[str, AuditCheck]) -> None:
    if values.pop("format", str(FORMAT)) != str(FORMAT):
        raise InvalidValue(
            f"its format is not {FORMAT}, the only one that this version reads", hint="Upgrade supervisor"
        )
    listed = values.pop("checks", None) or []
    if not isinstance(listed, list) or len(listed) > MAX_ITEMS:
        raise InvalidValue(f"checks must be a list of at most {MAX_ITEMS:,}", hint='Start each with "- id:"')
    for item in listed:
        check = _parse_check(item, checks)
        checks[check.id] = check
    if values.get("tests_pass") or values.get("build_passes"):
        values.setdefault("pass_cues", [""])  # Without cues of their own, phrases are looked for in every sentence.
    if values.get("clean_summary") or values.get("build_summary"):
        values.setdefault("success_cues", [""])
    for key, value in values.items():
        lists[key] += _validate_list(value, key, words=key in WORD_KEYS)


def _parse_check(entry: Any, known: dict[str, AuditCheck]) -> AuditCheck:
    """Build a check from its entry in a rules file. An entry with a known id and no expression adjusts that check."""
    values = _validate_mapping(entry, ("id", "name", "severity", "message", *CHECK_TARGETS), "a check")
    id, name, severity, message = (values.get(key, "") for key in ("id", "name", "severity", "message"))
    if not all(isinstance(value, str) for value in (id, name, severity, message)) or not (id := id.strip()):
        raise ValueError("each check needs an id, and its id, name, severity and message must be strings")
    earlier = known.get(id) or known.get(id.upper())
    severity = severity.strip().lower().replace("medium", "med") or (earlier.severity if earlier else "med")
    if severity not in (*SEVERITIES, "off"):
        raise InvalidValue(f'{id}: "{severity}" is not a severity', hint="Choose low, med, high or off")
    subjects = [subject for subject in CHECK_TARGETS if subject in values]
    if earlier and not subjects:
        return AuditCheck(earlier.id, name or earlier.name, severity, earlier.target, earlier.match, earlier.message)
    if not subjects and re.fullmatch("TA00[1-5]", id):
        return AuditCheck(id, name, severity)
    if len(subjects) != 1 or not values[subjects[0]]:
        raise ValueError(f"{id}: give it exactly one of {', '.join(CHECK_TARGETS)}, with the expression to look for")
    match = compile_alternatives(_validate_list(values[subjects[0]], id))
    return AuditCheck(id, name or id.upper(), severity, subjects[0], match, message)
