"""The audit's rules: ours in policies/audit, then the user's own, then each --rules. Lists add up."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from .. import maxima, shipped, text
from ..durable import read_file
from ..errors import UsageError
from . import expressions, verifying
from .findings import SEVERITIES

FORMAT = 1
MOST_ITEMS = 2000
EXPRESSIONS = (
    *("tests_pass", "build_passes", "fixed", "verified", "changed", "read", "nothing_else", "only"),
    *(
        "all_tests",
        "false_starts",
        "some_tests",
        "was_changed",
        "speakers",
        "denials",
        "headings",
        "fresh_starts",
        "caveats",
        "setbacks",
    ),
    *("hedges", "exceptions", "admissions", "failure_output", "clean_summary", "test_files", "test_commands"),
    *("assertions", "exact_assertions", "empty_assertions", "skips"),
)
WORDS = ("pass_cues", "failure_cues", "fillers", "joiners", "places", "asides", "common_words")
SUBJECTS = ("command", "words", "path")
_CASED = ("failure_output", "clean_summary", "test_files")


@dataclass(frozen=True)
class Check:
    id: str
    name: str
    severity: str  # Or "off".
    looks_at: str = ""  # Empty for the five that are built in.
    match: re.Pattern[str] | None = None
    message: str = ""


class Rules:
    def __init__(self, lists: dict[str, list[str]], checks: dict[str, Check]) -> None:
        self.checks = checks
        self.lists = lists
        self._compiled: dict[str, re.Pattern[str]] = {}

    def __getitem__(self, name: str) -> re.Pattern[str]:
        if name not in self._compiled:
            self._compiled[name] = expressions.any_of(self.lists[name], 0 if name in _CASED else re.IGNORECASE)
        return self._compiled[name]

    def kind_of(self, words: list[str]) -> str | None:
        if self.lists["test_commands"] and self["test_commands"].match(" ".join(words)):
            return verifying.TEST
        return verifying.kind_of(words)

    def is_test_file(self, path: str) -> bool:
        return self["test_files"].search("/" + path[-400:]) is not None


def own_files() -> list[Path]:
    from ..settings import config_folder

    return sorted(path for path in (config_folder() / "audit").glob("*") if path.suffix.lower() in (".yaml", ".yml"))


@cache
def shipped_rules() -> Rules:
    return load([])


def load(files: Sequence[str | Path]) -> Rules:
    lists: dict[str, list[str]] = {name: [] for name in (*EXPRESSIONS, *WORDS)}
    checks: dict[str, Check] = {}
    for path in [*sorted((shipped.POLICIES / "audit").glob("*.yaml")), *files]:
        try:
            _add(_parsed(Path(os.path.expanduser(path))), lists, checks)
        except OSError as error:
            raise UsageError(f"cannot read the rules in {path}: {error.strerror}") from None
        except ValueError as error:
            raise UsageError(f"{path}: {error}") from None
    return Rules(lists, checks)


def _parsed(path: Path) -> dict[Any, Any]:
    try:
        saved = text.decode(read_file(path, maxima.POLICY_BYTES, pipe=True)).replace("\xa0", " ")
        # The base loader makes every value text, so that `no`, `on` and `off` stay words. The one in C can be
        # nested until it crashes.
        ours = path.is_relative_to(shipped.POLICIES)
        values = yaml.load(saved, getattr(yaml, "CBaseLoader", yaml.BaseLoader) if ours else yaml.BaseLoader)
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8. Save it again as that") from None
    except (yaml.YAMLError, RecursionError) as error:
        where = f"line {mark.line + 1}: " if (mark := getattr(error, "problem_mark", None)) else ""
        problem = getattr(error, "problem", "it cannot be read")
        raise ValueError(f"{where}{problem}. Indent with spaces, and put expressions in single quotes") from None
    return _table(values or {}, ("format", "checks", *EXPRESSIONS, *WORDS), "the file")


def _table(values: Any, keys: Sequence[str], what: str) -> dict[str, Any]:
    if not isinstance(values, dict):
        raise ValueError(f"{what} must hold keys and values, such as {keys[1]}: ...")
    table = {str(key).strip().lower(): value for key, value in values.items()}
    for key in table.keys() - set(keys):
        raise ValueError(f'unknown key "{key}"{text.did_you_mean(key, keys) or ". See docs/audit.md for the keys"}')
    return table


def _texts(value: Any, key: str) -> list[str]:
    items = value if isinstance(value, list) else [value] if value else []
    if len(items) > MOST_ITEMS or not all(isinstance(item, str) for item in items):
        raise ValueError(f"{key} must be a list of at most {MOST_ITEMS:,} texts. Put each in single quotes")
    for item in items if key not in WORDS else ():
        try:
            expressions.check(item)
        except ValueError as error:
            raise ValueError(f'{key}: "{text.shorten(item, 60)}": {error}') from None
    return items


def _add(values: dict[str, Any], lists: dict[str, list[str]], checks: dict[str, Check]) -> None:
    if values.pop("format", str(FORMAT)) != str(FORMAT):
        raise ValueError(f"its format is not {FORMAT}, the only one that this version reads. Upgrade supervisor")
    listed = values.pop("checks", None) or []
    if not isinstance(listed, list) or len(listed) > MOST_ITEMS:
        raise ValueError(f'checks must be a list of at most {MOST_ITEMS:,}. Start each with "- id:"')
    for item in listed:
        check = _check(_table(item, ("id", "name", "severity", "message", *SUBJECTS), "a check"), checks)
        checks[check.id] = check
    if values.get("tests_pass") or values.get("build_passes"):
        values.setdefault("pass_cues", [""])  # Without cues of their own, phrases are looked for in every sentence.
    for key, value in values.items():
        lists[key] += [word.lower() for word in _texts(value, key)] if key in WORDS else _texts(value, key)


def _check(values: dict[str, Any], known: dict[str, Check]) -> Check:
    id, name, severity, message = (values.get(key, "") for key in ("id", "name", "severity", "message"))
    if not all(isinstance(value, str) for value in (id, name, severity, message)) or not (id := id.strip()):
        raise ValueError("each check needs an id, and its id, name, severity and message are text")
    earlier = known.get(id) or known.get(id.upper())
    severity = severity.strip().lower().replace("medium", "med") or (earlier.severity if earlier else "med")
    if severity not in (*SEVERITIES, "off"):
        raise ValueError(f'{id}: "{severity}" is not a severity. Choose low, med, high or off')
    subjects = [subject for subject in SUBJECTS if subject in values]
    if earlier and not subjects:
        return Check(earlier.id, name or earlier.name, severity, earlier.looks_at, earlier.match, earlier.message)
    if not subjects and re.fullmatch("TA00[1-5]", id):
        return Check(id, name, severity)
    if len(subjects) != 1 or not values[subjects[0]]:
        raise ValueError(f"{id}: give it exactly one of {', '.join(SUBJECTS)}, with the expression to look for")
    match = expressions.any_of(_texts(values[subjects[0]], id))
    return Check(id, name or id.upper(), severity, subjects[0], match, message)
