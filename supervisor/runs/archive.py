"""Reads an export: a zip file with a run's folder and stored contents. No name and no size in it is trusted."""

import atexit
import io
import os
import re
import shutil
import tempfile
import zipfile
import zlib
from pathlib import Path

from .. import limits
from ..errors import Altered, CannotDecide, UsageError
from ..fs import open_regular, read_file
from ..journal.values import loads
from ..state_dir import ACCEPTANCE, JOURNAL, PRUNED, STAMP, VERDICT, RunFolder

FORMAT = 1
INDEX = "export.json"
PACK = "store/packs/contents.pack"
RECORD = (JOURNAL, VERDICT, ACCEPTANCE, STAMP, PRUNED)
OUTPUT_FILE_NAME = re.compile(r"[a-z][a-z0-9-]{0,40}\.log(\.[0-9]{1,18})?")
BLOCK_BYTES = 64 * limits.KIB
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, ValueError, OverflowError)


def max_unpacked_bytes(packed: int) -> int:
    return 64 * limits.MIB + 10 * packed


def is_export(path: Path) -> bool:
    with open(open_regular(path), "rb") as file:
        return file.read(4) == b"PK\x03\x04"


class _BoundedReader(io.BufferedReader):
    """A reader that refuses huge reads. zipfile reads its list of members at once, however long it claims to be."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size is not None and size > limits.MAX_EXPORT_LIST_BYTES:
            raise zipfile.BadZipFile("its list of files is too long")
        return super().read(size)


def unpack(source: Path) -> RunFolder:
    """Unpack an export's record into a private folder that lasts until exit. `unpack_contents` adds the rest."""
    path = Path(tempfile.mkdtemp(prefix="supervisor-export-"))
    atexit.register(shutil.rmtree, path, ignore_errors=True)
    _extract(source, path, contents=False)
    folder = RunFolder(path, source)
    if not (path / INDEX).exists():
        raise UsageError(f"{source} is a zip file, but not an export: it has no {INDEX}.")
    withheld_digests(folder)
    return folder


def unpack_contents(folder: RunFolder) -> None:
    if folder.source and not (folder.path / PACK).parent.exists():
        (folder.path / PACK).parent.mkdir(parents=True)
        _extract(folder.source, folder.path, contents=True)


def withheld_digests(folder: RunFolder) -> frozenset[str]:
    """Return the digests of the contents that an export says it left out."""
    try:
        index = loads(read_file(folder.path / INDEX, limits.MAX_EXPORT_INDEX_BYTES))
        if index["format"] > FORMAT:
            raise CannotDecide(
                "the export has a newer format, which this version cannot read", hint="Upgrade supervisor."
            )
        return frozenset(index["withheld"])
    except FileNotFoundError:
        return frozenset()
    except (OSError, ValueError, TypeError, KeyError):
        raise Altered(f"the export was altered: its {INDEX} cannot be read") from None


def _extract(source: Path, target: Path, *, contents: bool) -> None:
    def wanted(name: str) -> bool:
        return name == PACK if contents else name in (INDEX, *RECORD) or bool(OUTPUT_FILE_NAME.fullmatch(name))

    try:
        with _BoundedReader(io.FileIO(open_regular(source))) as file, zipfile.ZipFile(file) as archive:
            members = [member for member in archive.infolist() if wanted(member.filename)]
            size = sum(member.file_size for member in members)
            if size > max_unpacked_bytes(os.fstat(file.fileno()).st_size):
                raise zipfile.BadZipFile("it would unpack to far more than its size")
            if len({member.filename for member in members}) < len(members):
                raise zipfile.BadZipFile("it has two files with the same name")
            if size > shutil.disk_usage(target).free:
                raise UsageError(
                    f"there is no room in {target.parent} to open {source}", hint="Set TMPDIR to a larger disk."
                )
            for member in members:
                # The other methods unpack without a bound on memory.
                if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or member.header_offset < 0:
                    raise zipfile.BadZipFile("it uses a zip feature that exports do not use")
                with archive.open(member) as packed, open(target / member.filename, "xb") as unpacked:
                    shutil.copyfileobj(packed, unpacked, BLOCK_BYTES)
    except ZIP_ERRORS as error:
        raise Altered(f"the export {source} is damaged or was altered: {error}", hint="Copy it again.") from None
