"""Read token counts from the replies of each model API, into one form."""

from dataclasses import dataclass, replace
from typing import Any

from ..journal.values import Json

MAX_TOKENS = 1 << 40


@dataclass(frozen=True, slots=True)
class Usage:
    """What one model was asked to do. No token is in two fields, so each field has one price."""

    input: int = 0  # Neither read from the cache nor written to it.
    cache_read: int = 0
    cache_write: int = 0
    cache_write_1h: int = 0
    output: int = 0  # With the reasoning tokens.
    web_search: int = 0
    model: str | None = None  # Only if it is not the model of the call, as for an advisor.
    service_tier: str | None = None
    speed: str | None = None
    is_sum: bool = False  # Of several calls, so that its size says nothing about the length of a prompt.

    @property
    def prompt(self) -> int:
        return self.input + self.cache_read + self.cache_write + self.cache_write_1h

    @property
    def counts(self) -> dict[str, int]:
        return {kind: getattr(self, kind) for kind in KINDS}


KINDS = ("input", "cache_read", "cache_write", "cache_write_1h", "output", "web_search")


def read_usage(reply: Json | None) -> list[Usage]:
    """Return a reply's counts, one for each time that a model read a prompt. Return none if it gives no count."""
    reply = reply or {}
    if isinstance(usage := reply.get("usageMetadata"), dict):
        steps = [_gemini_usage(usage)]
    elif isinstance(usage := reply.get("usage"), dict):
        # Anthropic's totals cover only the iterations of type `message`, and so leave out compaction and advisors.
        steps = [_usage(step) for step in _objects(usage.get("iterations"))]
        whole = _usage(usage)
        if sum(step.prompt + step.output for step in steps) < max(1, whole.prompt + whole.output):
            steps = [whole]
        searches = sum(item.get("type") == "web_search_call" for item in _objects(reply.get("output")))
        steps[-1] = replace(steps[-1], web_search=count(usage, "server_tool_use.web_search_requests") or searches)
    else:
        return []
    tier = string(reply, "service_tier") or string(usage, "service_tier") or string(usage, "serviceTier")
    # Some servers fill in zeros where they have not counted.
    counted = [step for step in steps if step.prompt + step.output]
    return [replace(step, service_tier=tier, speed=string(usage, "speed")) for step in counted]


def _gemini_usage(usage: Json) -> Usage:
    prompt, cached = count(usage, "promptTokenCount"), count(usage, "cachedContentTokenCount")
    return Usage(
        input=max(0, prompt - cached) + count(usage, "toolUsePromptTokenCount"),
        cache_read=cached,
        output=count(usage, "candidatesTokenCount") + count(usage, "thoughtsTokenCount"),
    )


def _usage(usage: Json) -> Usage:
    """Read the counts of Messages, Chat Completions or Responses, as their makers, resellers and Codex write them."""
    details = usage.get("input_tokens_details") or usage.get("prompt_tokens_details")
    read = count(details, "cached_tokens")
    read = read or count(usage, "cache_read_input_tokens", "cached_input_tokens", "prompt_cache_hit_tokens")
    written = count(details, "cache_write_tokens", "cache_creation_tokens")
    written = written or count(usage, "cache_creation_input_tokens", "cache_write_input_tokens")
    lifetimes = usage.get("cache_creation") or lookup(details, "cache_creation_token_details")
    for_an_hour = count(lifetimes, "ephemeral_1h_input_tokens")
    written = max(written, for_an_hour + count(lifetimes, "ephemeral_5m_input_tokens"))
    prompt = count(usage, "prompt_tokens", "input_tokens")
    # Only Anthropic counts cached tokens apart from the input.
    if not (details or usage.keys() & {"prompt_tokens", "cached_input_tokens"}):
        prompt += read + written
    # Some servers leave reasoning out of the output, but not out of the total.
    output = max(count(usage, "output_tokens", "completion_tokens"), prompt and count(usage, "total_tokens") - prompt)
    uncached = max(0, prompt - read - written)
    return Usage(uncached, read, written - for_an_hour, for_an_hour, output, model=string(usage, "model"))


def _objects(value: Any) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def lookup(value: Any, path: str) -> Any:
    """Return the value at a dotted path of untrusted JSON, or None."""
    for key in path.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value


def count(value: Any, *paths: str) -> int:
    """Return the first count above 0 at one of these paths, or 0."""
    found = (lookup(value, path) for path in paths)
    return next((number for number in found if type(number) is int and 0 < number < MAX_TOKENS), 0)


def string(value: Any, path: str) -> str | None:
    return found if isinstance(found := lookup(value, path), str) and found else None
