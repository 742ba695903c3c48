"""A snapshot's list of files, as it lies in the store."""

from collections.abc import Mapping

import orjson

from ..journal.values import canonical, from_name, to_name
from .digest import Tree
from .version import Version

FORMAT = 1


def encode(files: Mapping[bytes, Version]) -> bytes:
    return canonical({"format": FORMAT, "files": [(to_name(path), *files[path]) for path in sorted(files)]})


def decode(data: bytes) -> Tree:
    tree = Tree()
    for name, *fields in orjson.loads(data)["files"]:
        tree.set(from_name(name), Version(*fields[:5]))
    return tree
