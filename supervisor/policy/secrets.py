"""Telling secret variables from others, and masking their values."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

SHORTEST_SECRET = 6
_SECRET_NAME = re.compile(
    r"(?:TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIAL|KEY)S?(?![A-Z])"
    r"|(?<![A-Z])(?:PASS|PAT|AUTH|COOKIE|DSN|WEBHOOK)(?![A-Z])|_PWD$"
)
_URL_PASSWORD = re.compile(r"://(?:[^/@:\s]*:([^/@\s]+)|([^/@:\s]{16,}))@")
_LOOKS_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+=-]{24,}")


def secret_in(name: str, value: str, *, named: bool = False) -> str | None:
    """The secret that a variable holds, if any. One that the user `named` is also judged by its looks."""
    if match := _URL_PASSWORD.search(value):
        return match[1] or match[2]
    if _SECRET_NAME.search(name.upper()) and value and not (value.startswith("/") and os.path.exists(value)):
        return value
    return value if named and _LOOKS_RANDOM.fullmatch(value) else None


def is_placeholder(key: str) -> bool:
    """Such as EMPTY or ollama, given to a server that asks for no key. Replacing it would spoil ordinary text."""
    return len(key) < (2 * SHORTEST_SECRET if key.isalpha() else SHORTEST_SECRET)


def _in_json(secret: str) -> Iterator[bytes]:
    """As a transcript holds it: in JSON, which may itself be a string in JSON."""
    for only_ascii in (True, False):
        once = json.dumps(secret, ensure_ascii=only_ascii)[1:-1]
        yield from map(os.fsencode, (once, json.dumps(once, ensure_ascii=only_ascii)[1:-1]))


class Mask:
    def __init__(self, secrets: Iterable[tuple[str, str]]) -> None:
        self._names: dict[bytes, bytes] = {}
        for name, value in secrets:
            if len(value.strip()) >= SHORTEST_SECRET:
                secret = os.fsencode(value.strip())
                for form in (secret, secret.replace(b"\n", b"\r\n")):  # A terminal changes line ends.
                    self._names.setdefault(form, b"[masked:%s]" % os.fsencode(name))
                for form in _in_json(value.strip()):
                    self._names.setdefault(form, b"[masked:%s]" % os.fsencode(name))
        self._secrets = sorted(self._names, key=len, reverse=True)
        self._any = re.compile(b"|".join(map(re.escape, self._secrets)))

    def __call__(self, data: bytes) -> bytes:
        if not any(secret in data for secret in self._secrets):
            return data
        return self._any.sub(lambda match: self._names[match[0]], data)

    def within(self, value: Any) -> Any:
        """A nest of values with each text masked."""
        if isinstance(value, dict):
            return {key: self.within(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.within(item) for item in value]
        return os.fsdecode(self(os.fsencode(value))) if isinstance(value, str) else value

    def split(self, data: bytes) -> tuple[bytes, bytes]:
        """For a stream: what is safe to pass on, masked, and the end that may be the start of a secret."""
        cut = len(data)
        for secret in self._secrets:
            at = data.find(secret[:1], max(0, len(data) - len(secret) + 1), cut)
            while at >= 0 and not secret.startswith(data[at:]):
                at = data.find(secret[:1], at + 1, cut)
            if at >= 0:
                cut = at
        if cut < len(data):
            # Nor may the cut fall within a whole secret that overlaps that end.
            cut = next((m.start() for m in self._any.finditer(data) if m.start() < cut < m.end()), cut)
        return self(data[:cut]), data[cut:]
