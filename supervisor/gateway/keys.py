"""Putting the real key into a request, and keeping it out of the reply."""

import base64
import hmac
import html
import re
from collections.abc import Iterable, Iterator
from urllib.parse import quote, quote_plus

from ..policy.models import Upstream
from ..policy.secrets import Mask, is_placeholder

Fields = list[tuple[str, str]]
CREDENTIALS = ("authorization", "x-api-key", "api-key")


def spellings(key: str) -> set[str]:
    """As a server may echo it: in an address, a page, a dump of the request, or JSON, whose writers differ."""
    in_address = {quote(key), quote(key, safe=""), quote_plus(key), quote(quote(key, safe=""))}
    in_address |= {re.sub("%..", lambda escape: escape[0].lower(), form) for form in in_address}
    in_json = {key.replace("/", "\\/"), _escaped(key, "<>&", "\\u{:04x}"), _escaped(key, "<>&='", "\\u{:04x}")}
    in_json.add(_escaped(key, "<>&+'\"`", "\\u{:04X}"))
    in_page = {html.escape(key), _escaped(key, "+", "&#{};"), _escaped(key, "/=", "&#x{:X};")}
    dumped = {key.encode().hex(), key.encode().hex().upper(), "\0".join(key), *_in_base64(key.encode())}
    return {key, *in_address, *in_json, *in_page, *dumped}


def _escaped(key: str, characters: str, form: str) -> str:
    return key.translate({ord(character): form.format(ord(character)) for character in characters})


def _in_base64(key: bytes) -> Iterator[str]:
    """The letters that the key alone decides, wherever it stands in what was encoded."""
    for before in range(3):
        for encode in (base64.b64encode, base64.urlsafe_b64encode):
            yield encode(bytes(before) + key).decode()[(4 * before + 2) // 3 : 4 * (before + len(key)) // 3]


class Keys:
    def __init__(self, upstream: Upstream) -> None:
        self._upstream = upstream
        secret = [key for key in upstream.keys.values() if not is_placeholder(key)]
        self.mask = Mask(("key", form) for key in secret for form in spellings(key))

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
