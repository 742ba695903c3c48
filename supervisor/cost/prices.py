"""Find a model's prices, in the user's `[[price]]` tables or else in the genai-prices package, and apply them."""

import contextlib
from collections.abc import Sequence
from datetime import datetime, timezone
from decimal import Decimal
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, NamedTuple

from .. import limits
from ..journal.entries import ModelCost
from ..policy.schema import PriceSpec
from .usage import KINDS, Usage

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo

OWN_PRICES = "policy"
TABLE_KEYS = {kind: f"{kind}_mtok" for kind in KINDS} | {"web_search": "web_searches_kcount"}
# A kind of token that has no price of its own costs as much as this one.
FALLBACKS = {"cache_read": "input", "cache_write": "input", "cache_write_1h": "cache_write"}


class Rates(NamedTuple):
    source: str
    by_kind: dict[str, Decimal | float | None]  # Dollars for a million tokens, or for a thousand searches.

    def of(self, kind: str) -> str | None:
        if (rate := self.by_kind.get(kind)) is None:
            return self.of(FALLBACKS[kind]) if kind in FALLBACKS else None
        return format(round(Decimal(str(rate)), 12).normalize(), "f")


class PriceList:
    def __init__(self, own: Sequence[PriceSpec]) -> None:
        self._own = own

    def knows(self, model: str, url: str | None) -> bool:
        return self._find([model], url, Usage()) is not None

    def charge(self, steps: Sequence[Usage], names: Sequence[str], url: str | None, source: str) -> list[ModelCost]:
        """Price one call. `names` are those that its model goes by, the most exact first."""
        costs = []
        for step in steps:
            candidates = [step.model] if step.model else names or [""]
            rates = self._find(candidates, url, step)
            items = [(kind, count, rates.of(kind) if rates else None) for kind, count in step.counts.items() if count]
            costs.append(ModelCost(candidates[0], source, rates.source if rates else None, items, calls=0))
        costs = costs or [ModelCost(names[0] if names else "", source, None, [], uncounted=1)]
        costs[-1].calls = 1
        return costs

    def _find(self, names: Sequence[str], url: str | None, usage: Usage) -> Rates | None:
        names = [name[: limits.MAX_LABEL_TEXT_CHARACTERS].lower() for name in names]
        prompt = 0 if usage.is_sum else usage.prompt
        matching = [own for own in self._own if any(fnmatchcase(name, own.model.lower()) for name in names)]
        if applying := [own for own in reversed(matching) if not own.above or prompt > own.above]:
            # The last table says which pattern counts, and the prompt's length which of its tiers.
            own = max((own for own in applying if own.model == applying[0].model), key=lambda own: own.above or 0)
            return Rates(OWN_PRICES, {kind: getattr(own, kind) for kind in KINDS})
        return next(filter(None, (_published_rates(name, url, usage, prompt) for name in names)), None)


def _published_rates(name: str, url: str | None, usage: Usage, prompt: int) -> Rates | None:
    import genai_prices  # It takes a quarter of a second. It uses the network only if it is asked to update itself.

    if (model := _find_model(name, url)) is None:
        return None
    context = {key: value.lower() for key in ("service_tier", "speed") if (value := getattr(usage, key))}
    prices = model.get_prices(datetime.now(timezone.utc), context)
    by_kind: dict[str, Decimal | float | None] = {}
    for kind, key in TABLE_KEYS.items():
        price = getattr(prices, key, None)
        if isinstance(price, genai_prices.types.TieredPrices):
            price = next((tier.price for tier in reversed(price.tiers) if prompt > tier.start), price.base)
        by_kind[kind] = Decimal(0) if name.endswith(":free") else price
    # The table also lists models for which it has no price.
    return None if by_kind["input"] is None else Rates(f"genai-prices {genai_prices.__version__}", by_kind)


def _find_model(name: str, url: str | None) -> "ModelInfo | None":
    """Look for a model among those of the provider at `url`, then of the one in a PROVIDER/ prefix, then by name."""
    from genai_prices.data_snapshot import get_snapshot

    provider, _, rest = name.partition("/")
    searches: list[tuple[str, str | None, str | None]] = [(name, None, url)] if url else []
    searches += [(rest, provider, None)] if rest else []
    if "claude" in name and "anthropic." in name:
        searches.append((name, "aws", None))
    for reference, provider_id, address in (*searches, (name, None, None)):
        with contextlib.suppress(LookupError):
            return get_snapshot().find_provider_model(reference, None, provider_id, address)[1]
    return None
