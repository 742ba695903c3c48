"""Price model calls, and enforce the limits on their cost, tokens and number over all attempts of a run."""

from collections.abc import Callable, Sequence
from decimal import Decimal

from .. import text
from ..cost.prices import PriceList
from ..cost.totals import GATEWAY, dollars, is_unpriced
from ..cost.usage import Usage, count
from ..cost.wording import money
from ..journal.entries import ModelCost
from ..policy.schema import Policy
from ..replay import model_calls
from .events import GatewayCall

BYTES_PER_TOKEN = 4
ASSUMED_OUTPUT_TOKENS = 8192  # For a call that gives no count, and that set no bound on its reply.
OUTPUT_BOUNDS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "generationConfig.maxOutputTokens")


class ModelBudget:
    """Counts model calls, tokens and dollars. `on_limit` is called once, with the name of the limit and the reason."""

    def __init__(self, policy: Policy, on_limit: Callable[[str, str], None]) -> None:
        self._limits = policy.limits
        self._prices = PriceList(policy.price)
        self._on_limit = on_limit
        self._calls = self._tokens = 0
        self._dollars = self._estimated = Decimal(0)
        self._stop_reason: str | None = None

    def reserve_call(self, call: GatewayCall) -> str | None:
        """Count one more model call and return None, or return the reason why it must be refused."""
        limit = self._limits.model_calls
        if limit is not None and self._calls >= limit:
            self._exhaust("model_calls", f"it asked for model call {limit + 1:,}, and limits.model_calls is {limit:,}")
        if self._limits.cost is not None and not self._prices.knows(call.requested_model or "", call.url):
            if not call.requested_model and model_calls.api_of(call.path) == model_calls.OTHER:
                return self._stop_reason or "the request names no model, so limits.cost cannot count what it costs"
            self._exhaust_unpriced(call.requested_model or "")
        self._calls += self._stop_reason is None
        return self._stop_reason

    def price_call(self, call: GatewayCall) -> None:
        """Fill in the cost of a finished call."""
        if call.steps or call.may_be_billed:
            call.cost = self._prices.charge(call.steps, call.model_names, call.url, GATEWAY)
            call.cost[-1].uncounted = int(not call.is_fully_counted)
            for cost in call.cost:
                cost.subscription = call.on_subscription

    def add_call(self, call: GatewayCall) -> None:
        """Add a priced call to the totals. What its reply did not count is estimated, or it would have no limit."""
        if not call.cost:
            return
        prompt, reply = len(call.request) // BYTES_PER_TOKEN, 0
        if not call.is_fully_counted:
            reply = len(call.reply_to_store) // BYTES_PER_TOKEN
        self._tokens += sum(step.prompt + step.output for step in call.steps) or prompt + reply
        if (limit := self._limits.tokens) is not None and self._tokens > limit:
            self._exhaust("tokens", f"it used {self._tokens:,} tokens, and limits.tokens is {limit:,}")
        if self._limits.cost is not None and not call.is_fully_counted:
            # Reasoning is paid for but not shown, so with no count at all the reply is taken to be as long as allowed.
            longest = max(reply, count(call.request_json, *OUTPUT_BOUNDS) or ASSUMED_OUTPUT_TOKENS)
            missing = Usage(output=reply) if call.steps else Usage(input=prompt, output=longest)
            [estimate] = self._prices.charge([missing], call.model_names, call.url, GATEWAY)
            self._estimated += dollars(estimate.items)
            if is_unpriced(estimate):
                self._exhaust_unpriced(estimate.model)
        self.add_costs(call.cost)

    def add_costs(self, costs: Sequence[ModelCost]) -> None:
        """Count costs towards `limits.cost`. Any that has no price ends the run."""
        if (limit := self._limits.cost) is None:
            return
        for cost in filter(is_unpriced, costs):
            self._exhaust_unpriced(cost.model)
        self._dollars += dollars(item for cost in costs for item in cost.items)
        if (total := self._dollars + self._estimated) >= Decimal(str(limit)):
            spent = f"it spent {money(total)}"
            if self._estimated:
                spent = f"it may have spent {money(total)} (an estimate, because some calls reported no token count)"
            self._exhaust("cost", f"{spent}, and limits.cost is {money(limit)}")

    def _exhaust_unpriced(self, model: str) -> None:
        name = f'"{text.shorten(text.printable(model), 60)}"' if model else "a model with no name"
        self._exhaust("cost", f"limits.cost needs the price of {name}. Add a [[price]] table for it to your policy")

    def _exhaust(self, name: str, reason: str) -> None:
        """Refuse all further calls, and report the first limit that was reached."""
        if self._stop_reason is None:
            self._stop_reason = reason
            self._on_limit(name, reason)
