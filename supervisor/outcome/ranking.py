"""Which way a metric is better, and which runs may be called the best."""

import re
from collections.abc import Iterable

from .metrics import MetricValue

LOWER_IS_BETTER = re.compile(
    r"loss|perplexity|error|latency|runtime|(?<![a-z])(?:nll|ppl|bp[bc]|err|[wc]er|r?mse|map?e|fid)(?![a-z])"
)
HIGHER_IS_BETTER = re.compile(
    r"accura|precision|recall|reward|bleu|rouge|throughput|per.sec|exact.match|win.?rate|pass@"
    r"|(?<![a-z])(?:acc|f1|auc|auroc|map|m?iou|dice|r2|mrr|ndcg|psnr|ssim)(?![a-z])"
)


def better_direction(key: str, values: Iterable[MetricValue]) -> str | None:
    """Return "min" or "max" by a metric's name, or else by the side on which it is bounded. None if neither tells."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", key).lower()
    if (lower := bool(LOWER_IS_BETTER.search(name))) != bool(HIGHER_IS_BETTER.search(name)):
        return "min" if lower else "max"
    sides = {(value.min is None, value.max is None) for value in values} - {(True, True)}
    return "min" if sides == {(True, False)} else "max" if sides == {(False, True)} else None


def may_be_best(outcome: str | None, metric: MetricValue | None, *, accepted: bool = False) -> bool:
    """Whether a run passed, or was accepted, with a final value of the metric that holds."""
    return (outcome == "passed" or accepted) and metric is not None and metric.status == "passed"
