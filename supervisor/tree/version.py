from typing import NamedTuple

from ..journal.values import Json


class Version(NamedTuple):
    """One state of one path."""

    sha256: str
    size: int
    kind: str  # file, exec or link
    mode: int
    stored: bool

    def to_json(self) -> Json:
        sha256, size, kind, mode, stored = self
        return {"sha256": sha256, "size": size, "kind": kind, "mode": mode, "stored": stored}

    @classmethod
    def from_json(cls, data: Json | None) -> "Version | None":
        if data is None:
            return None
        return cls(str(data["sha256"]), int(data["size"]), str(data["kind"]), int(data["mode"]), data["stored"])


def same(one: Version | None, other: Version | None) -> bool:
    """Whether we kept a copy makes no difference to a file."""
    return one is other or (one is not None and other is not None and one[:4] == other[:4])


def same_content(one: Version | None, other: Version | None) -> bool:
    return one is not None and other is not None and one.sha256 == other.sha256
