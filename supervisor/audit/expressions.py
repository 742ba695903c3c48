"""Regular expressions that take linear time on any text, whoever wrote them.

Every repeat must have a bound, so the work at one position has a bound too, and that is held to a limit.
"""

import importlib
import re
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

MOST_WAYS = 200_000
_parser = importlib.import_module("re._parser" if sys.version_info >= (3, 11) else "sre_parse")


def check(expression: str) -> None:
    """Raises ValueError, with the fix."""
    try:
        parsed = _parser.parse(f"(?:{expression})")
        re.compile(expression)
        ways = _ways(parsed)
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"it is not a regular expression: {getattr(error, 'msg', error)}") from None
    if parsed.state.groupdict:
        raise ValueError("its group has a name. Write (...) alone")
    if ways > MOST_WAYS:
        raise ValueError(f"it could match in more than {MOST_WAYS:,} ways at one place. Lower its bounds, or split it")
    if parsed.getwidth()[0] == 0:
        raise ValueError("it matches the empty text, so it would match everything")


def any_of(expressions: Sequence[str], flags: int = re.IGNORECASE) -> re.Pattern[str]:
    return re.compile("|".join(f"(?:{expression})" for expression in expressions) or "(?!)", flags | re.MULTILINE)


def _ways(parts: Iterable[tuple[Any, Any]]) -> int:
    ways = 1
    for operation, value in parts:
        name = str(operation)
        if name.endswith("_REPEAT"):
            least, most, inner = value
            if most > 1000:
                raise ValueError("it repeats without a bound. For * or +, write {0,80} or {1,80}, up to 1000")
            each = _ways(inner)
            ways *= most * each**most if most == least and most > 9 else sum(each**n for n in range(least, most + 1))
        elif name == "BRANCH":
            # Of branches that start with different letters, only one gets past its first.
            by_start: Counter[str] = Counter()
            for branch in value[1]:
                is_letter = len(branch) and str(branch[0][0]) == "LITERAL"
                by_start[chr(branch[0][1]).casefold() if is_letter else ""] += _ways(branch)
            ways *= by_start.pop("", 0) + max(by_start.values(), default=0)
        elif name in ("SUBPATTERN", "ASSERT", "ASSERT_NOT"):
            ways *= _ways(value[-1])
        elif name == "ATOMIC_GROUP":
            ways *= _ways(value)
        elif name.startswith("GROUPREF"):
            raise ValueError("it refers back to a group. Write the text out")
        ways = min(ways, MOST_WAYS + 1)
    return ways
