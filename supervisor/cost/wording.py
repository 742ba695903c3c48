"""Put costs into words, for the terminal, the pages and notifications. Names of models are untrusted text."""

from collections.abc import Iterator
from decimal import Decimal

from .. import text
from .totals import PARTS, TRANSCRIPT, Costs, is_unpriced

PART_NAMES = {
    "input": "input",
    "cache_read": "cache reads",
    "cache_write": "cache writes",
    "output": "output",
    "web_search": "web searches",
}
# Two figures agree if they differ by no more than this share, or by less than half a cent.
TOLERANCE, HALF_CENT = Decimal("0.01"), Decimal("0.005")


def money(amount: Decimal | float) -> str:
    """Format dollars as "$4.10". A small amount keeps two digits, so that it never reads as nothing."""
    exact = Decimal(str(amount))
    return f"${exact:,.{1 - exact.adjusted() if 0 < exact < Decimal('0.01') else 2}f}"


def amount(known: Decimal | float, *, is_complete: bool) -> str:
    """Return "$4.10", "at least $4.10" or "unknown"."""
    return money(known) if is_complete else f"at least {money(known)}" if known else "unknown"


def headline(costs: Costs) -> str | None:
    """Return the cost for a summary's first line, or None if no call is on record."""
    if not costs.rows:
        return None
    if not (costs.known or costs.is_complete):
        return "cost unknown"
    applies = {
        "list price": [row.subscription for row in costs.rows],
        "by the agent's own count": [row.source == TRANSCRIPT for row in costs.rows],
    }
    labels = [label if all(rows) else f"partly {label}" for label, rows in applies.items() if any(rows)]
    return amount(costs.known, is_complete=costs.is_complete) + (f" ({', '.join(labels)})" if labels else "")


def describe_parts(costs: Costs) -> str:
    """Return the dollars of each part that is in use, as in "input $0.02, cache reads $0.05, output $0.06"."""
    parts = {PART_NAMES[name]: costs.part(name) for name in PARTS}
    return ", ".join(f"{name} {amount(it.known, is_complete=it.is_complete)}" for name, it in parts.items() if it.used)


def explain(costs: Costs) -> Iterator[str]:
    """Yield a sentence for each reason why the figure may not be what the user pays."""
    rows = costs.rows
    if unpriced := list(dict.fromkeys(row.model for row in rows if is_unpriced(row))):
        names = text.join_first([text.shorten(name, 60) or "a model with no name" for name in unpriced])
        yield f"no price was known for {names}. For later runs, add a [[price]] table to your policy"
    if uncounted := sum(row.uncounted for row in rows):
        yield f"{text.count(uncounted, 'call')} reported no full token count, so some of the cost is unknown"
    if costs.unseen:
        yield "an agent's tokens were not counted, so its cost is unknown. To count them, set record.models = true"
    if any(row.source == TRANSCRIPT for row in rows):
        yield (
            "these token counts come from the agent's own log. To have supervisor count them, set record.models = true"
        )
    if any(row.subscription for row in rows):
        yield "a subscription login was used, so this is the API's list price and not what you pay"


def summary_lines(costs: Costs) -> Iterator[str]:
    """Yield the lines of a summary's `cost` row."""
    if costs.known:
        yield describe_parts(costs)
    counts = {PART_NAMES[name]: costs.part(name).used for name in PARTS if name != "web_search"}
    if any(counts.values()):
        yield "tokens: " + ", ".join(f"{name} {count:,}" for name, count in counts.items() if count)
    if (reported := costs.reported) is not None:
        agrees = costs.is_complete and abs(reported - costs.known) <= max(HALF_CENT, TOLERANCE * reported)
        verdict = "which agrees" if agrees else f"which differs from {money(costs.known)}"
        yield f"the agent itself reports {money(reported)}" + (f", {verdict}" if costs.is_complete else "")
    yield from explain(costs)
