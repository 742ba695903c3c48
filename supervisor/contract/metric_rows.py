"""What the readers of metrics files share: the match for a key, their errors, and how divergence shows."""

import math
import re
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from .. import limits, text
from .results import Unusable

BLOCK_BYTES = limits.MIB
MAX_NAMES = 1000

NUMBER = re.compile(r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|inf|infinity)", re.IGNORECASE | re.ASCII)
NOT_FINITE = re.compile(r"\s*[-+]?(?:nan|inf|infinity)\s*", re.IGNORECASE)
EMPTY = frozenset(
    spelling(word)
    for word in ("", "null", "none", "na", "<na>", "n/a", "#n/a", "-")
    for spelling in (str.lower, str.upper, str.title)
)

LOSS = re.compile(r"loss(?!_?scale)|perplexity|(?<![a-z])(?:nll|ppl)(?![a-z])", re.IGNORECASE)


class KeyMissing(Exception):
    """The file is well formed, and no row has the key."""


@dataclass(slots=True)
class ValueMatch:
    """Where a key's last value was found, and what the rows after it show."""

    value: Any
    parent: Any = None  # The object that holds the value.
    row: Any = None
    position: tuple[int, ...] = ()  # The row's index in each list that leads to it.
    rows_after: int = 0
    later_losses: dict[str, bool] = field(default_factory=dict)  # Whether the last value of each is invalid.
    unexpected_empty_line: int | None = None  # A later CSV line on which the value is unexpectedly empty.
    decimal_comma: bool = False


def row_too_long_error() -> Unusable:
    return Unusable(f"it has a row of more than {text.size(limits.MAX_METRIC_ROW_BYTES)}. Log large values elsewhere")


def key_missing_error(key: str, names: list[str]) -> KeyMissing:
    """Build the error for a key that is not in the file, with a hint from the names that are."""
    hint = text.did_you_mean(key, names, 0.75) or (f"; it has {text.join_first(names, 8)}" if names else "")
    return KeyMissing(f'there is no "{key}"{text.shorten(hint, 200)}')


def duplicate_key_error(key: str) -> Unusable:
    return Unusable(f'"{key}" is given twice in one row. Keep one')


def normalize(name: str) -> str:
    """Return a name in lower case, with single spaces between its words."""
    return " ".join(name.casefold().split())


def invalid_losses(row: Any, prefix: str = "") -> dict[str, bool]:
    """Map the name of each loss in a row to whether it is invalid: NaN, infinite or null."""
    found: dict[str, bool] = {}
    for name, value in row.items() if isinstance(row, dict) else ():
        if isinstance(value, dict):
            found |= invalid_losses(value, f"{prefix}{name}.")
        elif value != "" and _is_loss_name(prefix + name):
            last = value[-1] if isinstance(value, list) and value else value
            # Hugging Face's Trainer filters NaN out of the loss, which then reads 0 beside a gradient of NaN.
            filtered = last in (0, "0.0") and _is_not_finite(row.get("grad_norm"))
            found[prefix + name] = last is None or filtered or _is_not_finite(last)
    return found


@lru_cache(maxsize=4096)
def _is_loss_name(name: str) -> bool:
    return bool(LOSS.search(name))


def _is_not_finite(value: Any) -> bool:
    if isinstance(value, float):
        return not math.isfinite(value)
    return isinstance(value, str) and bool(NOT_FINITE.fullmatch(value))
