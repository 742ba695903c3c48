"""Parse the value of `--metric`: FILE:KEY, and any bounds."""

import contextlib
import math
import os
import re
from pathlib import Path
from typing import Any

from ..errors import UsageError

EXAMPLE = "--metric out/metrics.json:eval_loss, or with a bound: --metric 'out/metrics.json:eval_loss<=0.5'"
# A path and a key may both hold a colon. The one after a known ending divides them, or else the last.
FILE_AND_KEY = re.compile(r"(.+?(?:\.(?:jsonl?|ndjson|csv|tsv)|tfevents[^/:]*)|.+):(.+)", re.IGNORECASE | re.DOTALL)
OPERATOR = re.compile(r"(<=|>=|=<|=>|[<>≤≥])")
REDIRECTED_BOUND = re.compile(r"=?[-+]?(?:\d+\.\d*|\.\d+)(?:e[-+]?\d+)?|=[-+]?\d+(?:e[-+]?\d+)?")


def parse_metric_flag(value: str, workspace: Path) -> dict[str, Any]:
    """Return the `[[contract.metric]]` table that a flag stands for."""
    if not (match := FILE_AND_KEY.fullmatch(value.strip())):
        raise UsageError(f'--metric: "{value}" is not FILE:KEY', hint=f"Write it like {EXAMPLE}")
    key, *bounds = OPERATOR.split(match[2])
    if not key.strip() or re.search(r"=\s*[-+.\d]+\s*$", key):
        raise UsageError(
            f'--metric: "{match[2]}" is not a key with <= or >= and a number', hint=f"Write it like {EXAMPLE}"
        )
    table: dict[str, Any] = {"file": match[1].strip().removeprefix(f"{workspace}/"), "key": key.strip()}
    for operator, written in zip(bounds[::2], bounds[1::2], strict=True):
        side, inwards = ("max", -math.inf) if operator in ("<=", "=<", "<", "≤") else ("min", math.inf)
        try:
            number = float(written.strip().removesuffix(","))
        except ValueError:
            number = math.nan
        if not math.isfinite(number):
            raise UsageError(
                f'--metric: the bound "{written.strip()}" is not a number', hint="Write it like 0.9 or 1e-3"
            )
        if side in table:
            raise UsageError(f'--metric: "{value}" has two {side} bounds', hint="Remove one of them")
        table[side] = math.nextafter(number, inwards) if operator in "<>" else number
    if not bounds:
        _refuse_redirected_bound(value)
    return table


def _refuse_redirected_bound(value: str) -> None:
    """Raise if a shell took an unquoted `>=0.9` for a redirection. The run would pass with any value."""
    with contextlib.suppress(OSError):
        name = os.path.basename(os.readlink("/proc/self/fd/1"))
        if REDIRECTED_BOUND.fullmatch(name):
            raise UsageError(
                f'--metric: the shell read ">{name}" as a redirection, and made a file named "{name}"',
                hint=f"Delete that file, and put the bound in quotes: --metric '{value}>{name}'",
            )
