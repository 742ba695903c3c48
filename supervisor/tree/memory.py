"""What earlier runs learned of a workspace, so that an unchanged file is hashed only once."""

import contextlib
import os
from collections.abc import Iterable
from hashlib import sha256
from pathlib import Path

import orjson
import zstandard

from ..durable import write_file
from ..journal.values import from_name, to_name
from ..store.pins import Pins
from .version import Version

Remembered = dict[bytes, tuple[bytes, Version]]


def _path(store: Path, workspace: Path) -> Path:
    # Inode numbers and clocks are a host's own.
    key = sha256(os.fsencode(f"{os.uname().nodename}\0{workspace}")).hexdigest()[:32]
    return store / "scans" / f"{key}.1.zst"


def recall(store: Path, workspace: Path) -> Remembered:
    """Nothing, if the file is missing or damaged. If a pack has gone, only what does not rely on the store."""
    try:
        packs, rows = orjson.loads(zstandard.decompress(_path(store, workspace).read_bytes()))
        known = {from_name(name): (signature.encode(), Version(*rest)) for name, signature, *rest in rows}
        stored = bytes.fromhex("".join(version.sha256 for _, version in known.values() if version.stored))
        pins = Pins.of(store)
        if pins and pins.add(stored, lambda: set(packs) <= set(os.listdir(store / "packs"))):
            return known
        return {path: found for path, found in known.items() if not found[1].stored}
    except (OSError, ValueError, TypeError, zstandard.ZstdError):
        return {}


def remember(store: Path, workspace: Path, files: Iterable[tuple[bytes, bytes, Version]]) -> None:
    rows = [(to_name(path), signature.decode(), *version) for path, signature, version in files]
    path = _path(store, workspace)
    with contextlib.suppress(OSError):  # It only saves time.
        path.parent.mkdir(exist_ok=True)
        data = orjson.dumps([os.listdir(store / "packs"), rows])
        write_file(path, zstandard.ZstdCompressor(level=1, write_checksum=True).compress(data))
