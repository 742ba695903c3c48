"""Finding the last good one in a row. Good and bad may alternate, so halving alone could name the wrong break."""

from collections.abc import Callable, Iterator

ONE_BY_ONE = 64
NEAR_THE_END = 8


def last_good(count: int, is_good: Callable[[int], bool], *, every: bool = False) -> int | None:
    """The last of the row is bad. None only once every one has been tried.

    In a long row, unless `every`, a good one may hide between two bad ones that were tried.
    """
    tried = [count - 1]
    for index in _order(count, every or count <= ONE_BY_ONE):
        if is_good(index):
            good, bad = index, min(other for other in tried if other > index)
            while bad - good > 1:
                middle = (good + bad) // 2
                good, bad = (middle, bad) if is_good(middle) else (good, middle)
            return good
        tried.append(index)
    return None


def _order(count: int, one_by_one: bool) -> Iterator[int]:
    """From the end backwards, in ever finer strides."""
    seen = {count - 1}
    strides = [1] if one_by_one else [1 << power for power in reversed(range((count // 16).bit_length()))]
    near = range(count - 1, max(count - 2 - NEAR_THE_END, -1), -1)
    for row in (near, *([*range(count - 1, 0, -stride), 0] for stride in strides)):
        for index in row:
            if index not in seen:
                seen.add(index)
                yield index
