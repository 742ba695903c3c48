"""Duplicate a private copy in which no run has worked, so that several runs start from one state of a workspace."""

import os
import shutil
from pathlib import Path

from msgspec import structs

from ..errors import UsageError
from ..state_dir import StateDir, new_run_id
from ..tree.kept import copy_file
from .private import PrivateCopy


def clone(first: PrivateCopy, home: StateDir) -> PrivateCopy:
    while (folder := first.folder.with_name(new_run_id())).exists():
        pass
    copy = PrivateCopy(folder, structs.replace(first.record, runs=[]))
    borrowed = os.fsencode(first.folder / "objects") + b"/"

    def copy_one(source: str, target: str) -> None:
        # Each copy borrows git's objects through links of its own, since the first may be discarded.
        if source.endswith("/objects/info/alternates") and borrowed in (listed := Path(source).read_bytes()):
            Path(target).write_bytes(listed.replace(borrowed, os.fsencode(folder / "objects") + b"/"))
            return
        with open(source, "rb", 0) as old, open(target, "xb", 0) as new:
            copy_file(old.fileno(), new.fileno())

    try:
        shutil.copytree(first.folder, folder, symlinks=True, copy_function=copy_one)
        if (home.copies / first.folder.name).is_symlink():
            (home.copies / folder.name).symlink_to(folder)
    except BaseException as error:
        copy.remove(home)
        if isinstance(error, OSError):
            why = error.args[0][0][2] if isinstance(error, shutil.Error) else error.strerror
            raise UsageError(
                f"cannot copy the workspace to {folder}: {why}", hint="Fix that, or lower --copies"
            ) from None
        raise
    return copy
