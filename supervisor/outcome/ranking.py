"""Which way a metric is better, and which runs may be called the best."""

import os
import posixpath
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from .. import text
from ..errors import UsageError
from .metrics import MetricValue

if TYPE_CHECKING:
    from ..policy.schema import ContractPolicy

LOWER_IS_BETTER = re.compile(
    r"loss|perplexity|error|latency|runtime|(?<![a-z])(?:nll|ppl|bp[bc]|err|[wc]er|r?mse|map?e|fid)(?![a-z])"
)
HIGHER_IS_BETTER = re.compile(
    r"accura|precision|recall|reward|bleu|rouge|throughput|per.sec|exact.match|win.?rate|pass@"
    r"|(?<![a-z])(?:acc|f1|auc|auroc|map|m?iou|dice|r2|mrr|ndcg|psnr|ssim)(?![a-z])"
)
# In scikit-learn's `neg_log_loss`, high is better. In the `neg_loss` of contrastive learning, low is.
NEGATED = re.compile(r"(?<![a-z])neg(?:ative)?(?![a-z])")
DIRECTIONS = dict.fromkeys(("min", "lower", "low", "lowest", "minimize", "minimise", "down"), "min") | dict.fromkeys(
    ("max", "higher", "high", "highest", "maximize", "maximise", "up"), "max"
)
FILE_AND_KEY = re.compile(r"(.+?\.(?:jsonl?|ndjson|csv|tsv)):(.+)", re.IGNORECASE)


class Goal(NamedTuple):
    """The figure of `--improve`."""

    key: str
    better: str  # min or max.
    file: str | None  # The file that the evaluator writes it to, or None if it prints it.


def parse_goal(contract: "ContractPolicy") -> Goal | None:
    """Parse `[FILE:]KEY[:min|:max]`. Raises UsageError if no check could measure it, or if its direction is unknown."""
    if not (typed := (contract.improve or "").strip()):
        return None
    name, _, word = typed.rpartition(":")
    if not (better := DIRECTIONS.get(word.strip().lower()) if name else None):
        name = typed
    file, key = (posixpath.normpath(match[1]), match[2]) if (match := FILE_AND_KEY.fullmatch(name)) else (None, name)
    if ":" in key or re.search(r"[<>=]", key):
        raise UsageError(
            f'--improve: "{typed}" is not KEY, KEY:min or KEY:max',
            hint="Write --improve val_loss:min, or --improve "
            "out/eval.json:val_loss:min if the check writes a JSON or CSV file",
        )
    if file and file.startswith(("/", "~", "../")):
        raise UsageError(
            f'--improve: "{file}" is not a path within the workspace',
            hint="Write it relative to the workspace, such as out/eval.json",
        )
    if not contract.check:
        raise UsageError(
            f"--improve needs a check that measures {key}, because values that the agent reports are not trusted",
            hint='Add one, such as --contract "python eval.py"',
        )
    if not (better := better or better_direction(key, ())):
        flags = (f"--improve {text.command_line([os.fsencode(f'{name}:{side}')])}" for side in ("min", "max"))
        raise UsageError(
            f"--improve cannot tell whether a low or a high {key} is better", hint=f"Use {' or '.join(flags)}"
        )
    return Goal(key.strip(), better, file)


def better_direction(key: str, values: Iterable[MetricValue]) -> str | None:
    """Return "min" or "max" by a metric's name, or else by the side on which it is bounded. None if neither tells."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", key).lower()
    lower, higher = bool(LOWER_IS_BETTER.search(name)), bool(HIGHER_IS_BETTER.search(name))
    if lower != higher and not NEGATED.search(name):
        return "min" if lower else "max"
    sides = {(value.min is None, value.max is None) for value in values} - {(True, True)}
    return "min" if sides == {(True, False)} else "max" if sides == {(False, True)} else None


def may_be_best(outcome: str | None, metric: MetricValue | None, *, accepted: bool = False) -> bool:
    """Whether a run passed, or was accepted, with a final value of the metric that holds."""
    return (outcome == "passed" or accepted) and metric is not None and metric.status == "passed"
