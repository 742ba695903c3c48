"""A private copy of the workspace as it was, as it is, or as a mixture, for a check to run in."""

import os
import shutil
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

from .. import maxima
from ..backends.scratch import Scratch
from ..recording.recorder import Recorder
from ..store.reader import Missing
from ..tree.ignoring import CACHES
from ..tree.ledger import above
from ..tree.version import Version, same
from .tally import Unusable

Files = Mapping[bytes, Version]
# What a JavaScript runner writes beside its packages.
PACKAGE_CACHES = (b".cache", b".vite", b".vite-temp", b".vitest")


@contextmanager
def copy_of(
    recorder: Recorder,
    scratch_root: Path,
    files: Files,
    *,
    replaced: Mapping[bytes, bytes] | None = None,
    vacant: Callable[[bytes], bool] = lambda _: False,
) -> Iterator[Path]:
    """Ignored paths, such as an environment, are links into the workspace, unless they are to be left `vacant`."""
    ledger = recorder.ledger
    with closing(Scratch(scratch_root)) as scratch:
        root = scratch.path / (ledger.disk.root.name or "root")
        top = os.fsencode(root) + b"/"
        try:
            folders = {b""} | {folder for path in files for folder in above(path)}
            holding = {folder for path in ledger.tree.files for folder in above(path)}
            empty = (f for f in ledger.folders - holding if not any(part in files for part in (f, *above(f))))
            folders |= {folder for folder in empty if not vacant(folder)}
            # All folders first, and each file made anew: then no link among the files can lead a write astray.
            for folder in folders:
                os.makedirs(top + folder, exist_ok=True)
            for path, version in files.items():
                recorder.heed()
                _put(recorder, path, version, top + path, (replaced or {}).get(path))
            for folder in folders:
                _link_ignored(recorder, folder, top, vacant)
        except (OSError, Missing) as error:
            raise Unusable(f"a copy of the tree could not be made: {error}") from None
        yield root


def _put(recorder: Recorder, path: bytes, version: Version, target: bytes, content: bytes | None) -> None:
    disk = recorder.ledger.disk
    on_disk = same(version, recorder.ledger.tree.files.get(path))
    if content is None and not on_disk and not version.stored:
        raise Unusable(f"{os.fsdecode(path)} has changed, and its earlier content was not kept (see record.keep)")
    if content is None and version.kind == "link":
        os.symlink(disk.readlink(path) if on_disk else b"".join(recorder.contents(version)), target)
    elif content is None and on_disk and _is_data(path, version):
        os.symlink(os.fsencode(disk.root) + b"/" + path, target)
    else:
        with open(target, "xb") as file:
            if content is not None:
                file.write(content)
            elif on_disk:
                with open(disk.open(path), "rb") as original:
                    shutil.copyfileobj(original, file)
            else:
                file.writelines(recorder.contents(version))
            os.fchmod(file.fileno(), version.mode & 0o777)


def _is_data(path: bytes, version: Version) -> bool:
    return not path.endswith(b".py") and (version.size > maxima.COPIED_FILE_BYTES or not version.stored)


def _entries(recorder: Recorder, folder: bytes) -> dict[bytes, bool]:
    """Each name in a folder of the workspace, and whether it is a folder."""
    try:
        fd = recorder.ledger.disk.open(folder or b".", os.O_DIRECTORY)
    except OSError:
        return {}
    try:
        return {os.fsencode(name): stat.S_ISDIR(os.lstat(name, dir_fd=fd).st_mode) for name in os.listdir(fd)}
    finally:
        os.close(fd)


def _link_ignored(recorder: Recorder, folder: bytes, top: bytes, vacant: Callable[[bytes], bool]) -> None:
    ignoring, workspace = recorder.ledger.ignoring, os.fsencode(recorder.ledger.disk.root) + b"/"
    for name, is_folder in _entries(recorder, folder).items():
        path = folder + b"/" + name if folder else name
        ignored = ignoring.folder(path) if is_folder else ignoring.file(path)
        if not ignored or name in CACHES or vacant(path) or os.path.lexists(top + path):
            continue
        if is_folder and name == b"node_modules":
            os.mkdir(top + path)
            for package in _entries(recorder, path).keys() - PACKAGE_CACHES:
                os.symlink(workspace + path + b"/" + package, top + path + b"/" + package)
        else:
            os.symlink(workspace + path, top + path)
