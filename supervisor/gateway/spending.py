"""`limits.tokens` and `limits.model_calls`, over all of a run's attempts."""

from collections.abc import Callable

from ..policy.schema import Limits
from .notes import Call

BYTES_PER_TOKEN = 4


class Spending:
    def __init__(self, limits: Limits, reached: Callable[[str, str], None]) -> None:
        self._limits = limits
        self._reached = reached
        self._calls = self._tokens = 0
        self._why: str | None = None

    def refusal(self) -> str | None:
        """Counts one more call, or says why it may not be made."""
        most = self._limits.model_calls
        if most is not None and self._calls >= most:
            self._reach("model_calls", f"it asked for model call {most + 1:,}, and limits.model_calls is {most:,}")
        self._calls += self._why is None
        return self._why

    def count(self, call: Call) -> None:
        most = self._limits.tokens
        if most is None:
            return
        if usage := call.usage:
            self._tokens += usage["input_tokens"] + usage["output_tokens"]
        elif call.status == 200 or call.cut_off:
            # Otherwise a client that asks for no counts, or hangs up before them, would spend without limit.
            self._tokens += (len(call.request) + len(call.reply_to_store)) // BYTES_PER_TOKEN
        if self._tokens > most:
            self._reach("tokens", f"it used {self._tokens:,} tokens, and limits.tokens is {most:,}")

    def _reach(self, limit: str, why: str) -> None:
        if self._why is None:
            self._why = why
            self._reached(limit, why)
