"""Which files get a run's budget when it does not cover them all: source first, and data and logs last."""

import contextlib
import re
from collections import Counter
from collections.abc import Mapping

from .. import limits
from ..gitignore import Patterns, gitignore_rules
from .disk import SafeDisk

SOURCE, OTHER, DATA = 0, 1, 2
_SOURCE_NAME = re.compile(
    rb"(?:\.(?:py[ix]?|ipynb|[cm]?[jt]sx?|vue|svelte|s?css|html?|[ch](?:pp|xx)?|cc|hh|cuh?|rs|go|java|kts?|scala|swift"
    rb"|cs|rb|php|pl|lua|r|jl|exs?|hs|ml|dart|zig|f90|(?:ba|z)?sh|sbatch|sql|proto|tf|cmake|mk|gradle|nix|toml|ya?ml"
    rb"|ini|cfg|conf|lock|mod|md|rst|tex|bib)|(?:^|/)(?:\.env[^/]*|\.git\w+|\w*(?:make|docker|just|gem)file"
    rb"|package\.json|(?:requirements[^/]*|cmakelists)\.txt))\Z",
    re.IGNORECASE,
)
_DATA_NAME = re.compile(
    rb"\.(?:log(?:\.\w+)?|out|err|jsonl|ndjson|[ct]sv|parquet|arrow|np[yz]|h5|pkl|pth?|ckpt|safetensors|bin|tfrecords?"
    rb"|wandb|tfevents\.[^/]*|jpe?g|png|webp|wav|flac|mp[34]|zip|tar|gz|zst)\Z|(?:^|/)logs?/",
    re.IGNORECASE,
)


class Priorities:
    """Ranks a workspace's files, and says how much of the budget each rank must leave for those above it."""

    def __init__(self, disk: SafeDisk, budget: int) -> None:
        self._disk = disk
        self._reserve = min(budget // 4, limits.MAX_SOURCE_RESERVE_BYTES)
        self._gitignores: dict[bytes, Patterns] = {}

    def fits(self, path: bytes, size: int, left: int) -> bool:
        """Whether a file may be stored when this much of the budget is left."""
        return size <= left - self._reserve or size <= left - self._reserve * self.rank(path, size) // DATA

    def has_room(self, size: int, left: int) -> bool:
        """Whether this many bytes may be stored, whatever their rank."""
        return size <= left - self._reserve

    def rank(self, path: bytes, size: int) -> int:
        if _SOURCE_NAME.search(path) and size <= limits.MAX_PATCHED_FILE_BYTES:
            return OTHER if self._is_git_ignored(path) else SOURCE
        is_data = size > limits.MAX_FULL_HISTORY_FILE_BYTES or _DATA_NAME.search(path) or self._is_git_ignored(path)
        return DATA if is_data else OTHER

    def find_excess(self, sizes: Mapping[bytes, int], budget: int) -> set[bytes]:
        """Return the files for which the budget has no room.

        The answer does not depend on what is stored already. If it did, each run would store more of a large dataset.
        """
        if self.has_room(sum(sizes.values()), budget):
            return set()
        # Within a rank, small folders come first: a dataset is many files in one place, whatever their names.
        ranks, totals = {path: self.rank(path, size) for path, size in sizes.items()}, Counter[tuple[int, bytes]]()
        for path, size in sizes.items():
            for folder in set(_top_and_parent(path)):
                totals[ranks[path], folder] += size

        def order(path: bytes) -> tuple[object, ...]:
            return ranks[path], *(totals[ranks[path], folder] for folder in _top_and_parent(path)), sizes[path], path

        excess = set()
        for path in sorted(sizes, key=order):
            if sizes[path] <= budget - self._reserve * ranks[path] // DATA:
                budget -= sizes[path]
            else:
                excess.add(path)
        return excess

    def _is_git_ignored(self, path: bytes) -> bool:
        """Whether a .gitignore above the path matches it. This only sets an order, so it need not be exact."""
        folder = path
        while folder:
            folder = folder.rpartition(b"/")[0]
            if folder not in self._gitignores:
                name, content = (folder + b"/.gitignore").lstrip(b"/"), b""
                with contextlib.suppress(OSError), open(self._disk.open(name), "rb") as file:
                    content = file.read(limits.MAX_POLICY_BYTES) or b""
                self._gitignores[folder] = gitignore_rules({name: content})
            if self._gitignores[folder].match(path):
                return True
        return False


def _top_and_parent(path: bytes) -> tuple[bytes, bytes]:
    parent = path.rpartition(b"/")[0]
    return parent.partition(b"/")[0], parent
