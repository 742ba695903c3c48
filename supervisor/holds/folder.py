"""The machine's one lock folder."""

import contextlib
import os
from pathlib import Path
from urllib.parse import quote

from ..errors import UsageError

PREFERRED = Path("/run/lock/supervisor")
FALLBACK = Path("/var/tmp/supervisor-holds")
NAME_MAX = 255


def choose_folder(setting: Path | None) -> Path:
    """The same answer for every user: root's power to create a folder must not count."""
    if setting is not None:
        return setting
    with contextlib.suppress(OSError):
        if PREFERRED.exists() or PREFERRED.parent.stat().st_mode & 0o003 == 0o003:
            return Path(os.path.realpath(PREFERRED))
    return Path(os.path.realpath(FALLBACK))


def create_folder(folder: Path) -> None:
    if folder.is_dir():
        return
    # Under another name first, so that nobody ever finds it with our umask's mode.
    draft = folder.with_name(f".{folder.name}.{os.urandom(4).hex()}")
    try:
        draft.mkdir(parents=True)
        draft.chmod(0o1777)
        draft.rename(folder)
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.rmdir()
        if not folder.is_dir():
            raise unusable(folder, error) from None


def unusable(path: Path, error: OSError) -> UsageError:
    return UsageError(
        f"cannot use {path} for holds: {error.strerror}. The lock folder needs mode 1777 and its files "
        "mode 666; have its owner mend that, or agree on another with SUPERVISOR_LOCK_DIR."
    )


def _lock_name(resource: str) -> str:
    return quote(os.fsencode(resource), safe="") + ".lock"


def is_lock_name(resource: str, name: str) -> bool:
    return bool(resource) and _lock_name(resource) == name


def lock_path(folder: Path, resource: str) -> Path:
    name = _lock_name(resource)
    if len(name) > NAME_MAX:
        raise UsageError(f'the name "{resource[:30]}..." is too long for a hold. Choose a shorter one.')
    return folder / name
