"""JSON that a stranger may have written. A few bytes of it can stand for a large object, so values are counted."""

from typing import Any

import orjson

MOST_VALUES = 2_000_000  # The kernel lets a command have about 700,000 arguments.


def loads(data: bytes, most: int = MOST_VALUES) -> Any:
    """Raises ValueError."""
    if len(data) > most and _marks(data) > most:
        bare = data.replace(b"\\\\", b"").replace(b'\\"', b"")
        if bare.count(b'"') > 4 * most or _marks(b"".join(bare.split(b'"')[::2])) > most:
            raise ValueError(f"it holds more than {most:,} values")
    return orjson.loads(data)


def _marks(data: bytes) -> int:
    return data.count(b",") + data.count(b"[") + data.count(b"{")
