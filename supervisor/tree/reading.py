"""Reading one path into a version."""

import errno
import fcntl
import os
import signal
import stat
import time
from collections.abc import Callable, Iterator
from hashlib import sha256
from typing import NamedTuple

from .. import maxima, text
from ..store.reader import CHUNK_BYTES
from ..store.writer import StoreWriter
from .disk import Disk
from .version import Version

CLOCK_REALTIME_COARSE = 5
COARSEST_FILE_TIMES_NS = 2_000_000_000
HASH_BLOCK_BYTES = maxima.MIB


class Reading(NamedTuple):
    version: Version
    status: os.stat_result
    # Whether any later change must show in the status: not so for a file changed within this clock tick.
    settled: bool


class Replaced(Exception):
    """What lies at the path is no longer what was found there."""


def read(
    disk: Disk,
    path: bytes,
    found: os.stat_result,
    store: StoreWriter | None,
    advance: Callable[[int], None] | None = None,
) -> Reading:
    """Without a store, the file is only hashed. `advance` hears of each part, and may raise to give up."""
    tick = time.clock_gettime_ns(CLOCK_REALTIME_COARSE)
    try:
        if stat.S_ISLNK(found.st_mode):
            target = disk.readlink(path)
            digest, stored = store.put(target) if store else (sha256(target).hexdigest(), False)
            return Reading(Version(digest, len(target), "link", 0o777, stored), found, _settled(found, tick))
        fd = disk.open(path)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EINVAL, errno.ENXIO):
            raise Replaced from None
        raise
    try:
        status = os.fstat(fd)
        if not stat.S_ISREG(status.st_mode) or status.st_ino != found.st_ino:
            raise Replaced
        # No further than the size that the caller decided by, however the file grows.
        digest, size, stored = _contents(fd, found, store, advance)
    finally:
        os.close(fd)
    return _of_file(digest, size, stored, found, tick)


def _of_file(digest: str, size: int, stored: bool, found: os.stat_result, tick: int) -> Reading:
    kind = "exec" if found.st_mode & stat.S_IXUSR else "file"
    return Reading(Version(digest, size, kind, found.st_mode & 0o7777, stored), found, _settled(found, tick))


def _settled(status: os.stat_result, tick: int) -> bool:
    whole_seconds = status.st_ctime_ns % 1_000_000_000 == 0
    return status.st_ctime_ns + (COARSEST_FILE_TIMES_NS if whole_seconds else 0) < tick


def _contents(
    fd: int, status: os.stat_result, store: StoreWriter | None, advance: Callable[[int], None] | None
) -> tuple[str, int, bool]:
    if status.st_size <= CHUNK_BYTES:
        data = os.read(fd, status.st_size)
        digest, stored = store.put(data) if store else (sha256(data).hexdigest(), False)
        return digest, len(data), stored
    if status.st_size - status.st_blocks * 512 > maxima.HOLE_BYTES and _holes(fd, status) > maxima.HOLE_BYTES:
        raise OSError(errno.EFBIG, f"it is sparse, with more than {text.size(maxima.HOLE_BYTES)} of holes")

    size = 0

    def parts(length: int) -> Iterator[bytes]:
        nonlocal size
        while part := os.pread(fd, min(length, status.st_size - size), size):
            size += len(part)
            if advance:
                advance(len(part))
            yield part

    if store:
        digest, stored = store.put_chunks(parts(CHUNK_BYTES))
        return digest, size, stored
    whole = sha256()
    for part in parts(HASH_BLOCK_BYTES):
        whole.update(part)
    return whole.hexdigest(), size, False


def _holes(fd: int, status: os.stat_result) -> int:
    """A compressed or remote file also has fewer blocks than bytes, so ask where the data really is."""
    data = at = 0
    try:
        while at < status.st_size:
            start = os.lseek(fd, at, os.SEEK_DATA)
            at = os.lseek(fd, start, os.SEEK_HOLE)
            data += at - start
    except OSError as error:
        if error.errno != errno.ENXIO:
            return 0
    return status.st_size - data


def read_if_finished(disk: Disk, path: bytes, store: Callable[[bytes, int], StoreWriter | None]) -> Reading | None:
    """A small file that nobody is writing, with one open. Anything else gives None, and takes the long way."""
    tick = time.clock_gettime_ns(CLOCK_REALTIME_COARSE)
    try:
        fd = disk.open(path)
    except OSError:
        return None
    try:
        _lease(fd)
        status = os.fstat(fd)
        if status.st_size > CHUNK_BYTES:
            return None
        data = os.read(fd, status.st_size)
    except OSError:
        return None
    finally:
        os.close(fd)
    into = store(path, len(data))
    digest, stored = into.put(data) if into else (sha256(data).hexdigest(), False)
    return _of_file(digest, len(data), stored, status, tick)


def _lease(fd: int) -> None:
    """Raises unless it is a regular file that nobody has open or mapped for writing."""
    # A writer that came while we held the lease would send us SIGIO, which kills. SIGURG does nothing.
    fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)
    fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)


def may_have_writer(disk: Disk, path: bytes) -> bool:
    """False only if the kernel says that nobody has the file open or mapped for writing."""
    try:
        fd = disk.open(path)
    except OSError as error:
        return error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
    try:
        _lease(fd)
    except OSError:
        return True
    finally:
        os.close(fd)
    return False
