"""Which names are model clients and which are ids: the shipped lists, and the policy's on top."""

import re
from collections.abc import Iterable
from fnmatch import translate
from functools import lru_cache

from ... import shipped
from ...policy.parsing import read_layer
from ...policy.schema import Callsites
from .syntax import Name

SHIPPED = shipped.POLICIES / "callsites" / "default.toml"
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+")


@lru_cache(maxsize=4096)
def _words(name: str) -> tuple[str, ...]:
    """The same for trace_id, traceId and Trace-ID."""
    return tuple(word.lower() for word in _WORD.findall(name)) or (name,)


class Endings:
    """Patterns for the end of a dotted name. As in .gitignore, the last that matches decides."""

    def __init__(self, lines: Iterable[str]) -> None:
        self._rules = [
            (not line.startswith("!"), [re.compile(translate(part)) for part in line.lstrip("!").split(".")])
            for line in reversed(list(lines))
        ]
        self.match = lru_cache(maxsize=8192)(self._match)

    def _match(self, name: Name) -> bool:
        for matches, parts in self._rules:
            if len(name) >= len(parts) and all(map(re.Pattern.fullmatch, reversed(parts), reversed(name))):
                return matches
        return False

    def could_end_in(self, word: str) -> bool:
        return any(matches and parts[-1].fullmatch(word) for matches, parts in self._rules)


class Rules:
    def __init__(self, *added: Callsites) -> None:
        layers = [Callsites(**read_layer(SHIPPED, SHIPPED.name, trusted=True)["callsites"]), *added]

        def listed(key: str) -> list[str]:
            return [item.strip() for layer in layers for item in getattr(layer, key)]

        self.calls, self.senders, self.wrappers = (Endings(listed(key)) for key in ("calls", "senders", "wrappers"))
        self.transparent = frozenset(listed("transparent"))
        self.ignore = listed("ignore")
        self._routes = listed("routes")
        self._prompts = frozenset(listed("prompts"))
        self._ids = {_words(name.lstrip("!")): not name.startswith("!") for name in listed("ids")}
        self._needed = {
            frozenset(re.findall(r"[^.*]+", line)) for line in listed("calls") if not line.startswith("!")
        } | {frozenset([route]) for route in self._routes}

    def might_call(self, source: str) -> bool:
        """False only if the text lacks a word that each pattern needs."""
        has = lru_cache(maxsize=None)(source.__contains__)
        return any(all(map(has, words)) for words in self._needed)

    def might_hide_call(self, stretch: str) -> bool:
        """For a part of a file, which may use a name that the rest has imported."""
        called = re.findall(r"(?<![\w$])([\w$]+)\s*[(<]", stretch)
        return self.might_call(stretch) or any(self.calls.could_end_in(word) for word in set(called))

    def is_model_address(self, url: str) -> bool:
        # One that starts with a slash is far more often a server's own route.
        return not url.startswith("/") and url.partition("?")[0].rstrip("/").endswith(tuple(self._routes))

    def is_id(self, name: str) -> bool:
        """By its last words, so that `x-trace-id` and `parentRunId` count, and `rerun_id` does not."""
        words = _words(name[-200:])
        return next((self._ids[words[start:]] for start in range(len(words)) if words[start:] in self._ids), False)

    def is_prompt(self, key: str) -> bool:
        return key.partition(".")[0] in self._prompts
