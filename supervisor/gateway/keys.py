"""Putting the real key into a request, and keeping it out of the reply."""

import hmac
from collections.abc import Iterable

from ..policy.models import Upstream
from ..policy.secrets import Mask, is_placeholder

Fields = list[tuple[str, str]]
CREDENTIALS = ("authorization", "x-api-key", "api-key")


class Keys:
    def __init__(self, upstream: Upstream) -> None:
        self._upstream = upstream
        # Some servers write a slash in JSON with a backslash before it.
        forms = {form for key in upstream.keys.values() for form in (key, key.replace("/", "\\/"))}
        self.mask = Mask(("key", form) for form in forms if not is_placeholder(form))

    def shown_in(self, fields: Iterable[tuple[str, str]]) -> Fields:
        """Each header that holds a stand-in, with the real key in its place."""
        return [
            (name, value[: -len(stand_in)] + key)
            for name, value in fields
            if name.lower() in CREDENTIALS
            for stand_in, key in self._upstream.keys.items()
            if hmac.compare_digest(value[-len(stand_in) :].encode(errors="replace"), stand_in.encode())
        ]

    def put_into(self, fields: Fields) -> Fields:
        """No other key passes, or the agent could send what it has read to an account of someone else's."""
        if not self._upstream.keys:
            return fields
        key = next(iter(self._upstream.keys.values()))
        usual = ("x-api-key", key) if self._upstream.api == "anthropic" else ("Authorization", f"Bearer {key}")
        return [field for field in fields if field[0].lower() not in CREDENTIALS] + (self.shown_in(fields) or [usual])
