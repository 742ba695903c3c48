"""Protected paths and hook settings: read-only where there are mounts, and compared at the end in any case."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..backends.paths import real
from ..console import notice
from ..patterns import Patterns
from ..policy.schema import Policy
from ..recording.recorder import Recorder
from ..tree.ledger import Ledger, above
from ..tree.version import same


def protected_paths(policy: Policy, ledger: Ledger) -> list[Path]:
    """The outermost that exist. One that does not exist yet cannot be mounted, and is only detected."""
    patterns = Patterns([*policy.record.inputs, *policy.contract.protect])
    folders = {path for path in ledger.folders if path and patterns.match(path, folder=True)}
    paths = [*folders, *(path for path in ledger.tree.files if patterns.match(path))]
    return [ledger.disk.root / os.fsdecode(path) for path in paths if folders.isdisjoint(above(path))]


def warn_of_unmatched(lines: list[str], ledger: Ledger) -> None:
    """A mistyped pattern would protect nothing without a word."""
    for line in lines:
        pattern = Patterns([line])
        in_folders = (pattern.match(path, folder=True) for path in ledger.folders if path)
        if not line.startswith("!") and not any(in_folders) and not any(map(pattern.match, ledger.tree.files)):
            notice(f'the protected pattern "{line}" matches nothing yet. If it should, check its spelling.')


@contextmanager
def watching_hooks(policy: Policy, recorder: Recorder) -> Iterator[None]:
    """Settings in the workspace that an agent or an editor will act on later, outside any sandbox."""
    tree = recorder.ledger.tree
    root = recorder.ledger.disk.root
    spellings = {spelling(root / path) for path in policy.sandbox.hooks for spelling in (os.path.normpath, real)}
    places = [os.fsencode(Path(path).relative_to(root)) for path in spellings if Path(path).is_relative_to(root)]

    try:
        yield
    finally:
        before = recorder.at_start
        # A link in place of a folder above one counts too.
        paths = {path for place in places for path in (place, *above(place), *tree.below(place))}
        for path in sorted(paths & tree.files.keys()):
            if before is not None and not same(before.get(path), tree.files[path]):
                message = f"{os.fsdecode(path)} was written, and can run commands outside the sandbox. Read it first."
                recorder.finding("hook-setting", "high", message, [])
