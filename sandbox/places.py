"""Where each traced call keeps its paths."""

from . import ptrace
from .kernel import NR
from .paths import AT_FDCWD, as_seen_by

# The argument with the dirfd and the argument with the path; None for neither.
Place = tuple[int | None, int | None]
OPENS: dict[str, Place] = {"open": (None, 1), "creat": (None, 1), "openat": (1, 2), "openat2": (1, 2)}
ON_FILES: dict[str, tuple[bytes, Place]] = {
    "truncate": (b"truncate", (None, 1)),
    "ftruncate": (b"truncate", (1, None)),
    "fallocate": (b"truncate", (1, None)),
    "chmod": (b"chmod", (None, 1)),
    "fchmod": (b"chmod", (1, None)),
    "fchmodat": (b"chmod", (1, 2)),
    "fchmodat2": (b"chmod", (1, 2)),
}
ON_NAMES: dict[str, tuple[bytes, list[Place]]] = {
    "unlink": (b"remove", [(None, 1)]),
    "unlinkat": (b"remove", [(1, 2)]),
    "rename": (b"rename", [(None, 1), (None, 2)]),
    "renameat": (b"rename", [(1, 2), (3, 4)]),
    "renameat2": (b"rename", [(1, 2), (3, 4)]),
    "link": (b"link", [(None, 1), (None, 2)]),
    "linkat": (b"link", [(1, 2), (3, 4)]),
    "symlink": (b"create", [(None, 2)]),
    "symlinkat": (b"create", [(2, 3)]),
    "mkdir": (b"mkdir", [(None, 1)]),
    "mkdirat": (b"mkdir", [(1, 2)]),
    "mknod": (b"create", [(None, 1)]),
    "mknodat": (b"create", [(1, 2)]),
}
NAME = {number: name for name, number in NR.items()}


def seen_path(tid: int, call: tuple[int, ...], place: Place) -> bytes:
    dirfd, path = place
    text = ptrace.read_string(tid, call[path]) if path and call[path] else b""
    return as_seen_by(tid, call[dirfd] if dirfd else AT_FDCWD, text)
