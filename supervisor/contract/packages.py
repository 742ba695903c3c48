"""Detect edits by hand to installed packages: Python environments, node_modules and Go's vendor folder.

A check runs these packages, although most are not recorded. So each change must come from a package manager.
"""

import base64
import csv
import hashlib
import json
import os
import posixpath
import re
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

from .. import limits
from ..backends.access import Confinement
from ..fs import real_path, scan_folder
from ..gitignore import IGNORED_AT_ROOT, IgnoreRules
from ..tree.disk import SafeDisk, stat_signature
from ..tree.index import TreeIndex
from . import results
from .results import Problem, TestResults, Unusable, void
from .yardstick import Changes

# Files that venv, virtualenv and uv create, which belong to no package.
VENV_FILES = re.compile(
    rb"pyvenv\.cfg|lib64|bin/(?:(?:de)?activate(?:\.\w+|_this\.py)?|Activate\.ps1|pydoc\.bat|(?:python|pypy)[\d.]*t?"
    rb"|\xf0\x9d\x9c\x8bthon)|.*/site-packages/_virtualenv\.(?:py|pth)"
)
BOOKKEEPING_FILES = re.compile(rb"\.lock|\.gitignore|CACHEDIR\.TAG|conda-meta/.*|.*\.dist-info/RECORD")
RUNNABLE_FILES = re.compile(rb"^(?:bin/|pyvenv\.cfg\Z)|site-packages/.*\.(?:py|pyc|pth|so|egg-link)\Z", re.DOTALL)
START_UP_MODULES = re.compile(rb"(?:.*/)?site-packages/(?:site|user)customize(?:\.[^/]+|/.*)")
MANIFEST = re.compile(rb"(?:.*/)?([^/]+)\.dist-info/RECORD|conda-meta/([^/]+)-[^-/]+\.json")
ENVIRONMENT_VARIABLES = ("VIRTUAL_ENV", "CONDA_PREFIX", "UV_PROJECT_ENVIRONMENT")
ALGORITHMS = ("sha256", "sha384", "sha512")
# The file that each JavaScript package manager writes at the end of an install.
INSTALL_MARKERS = (b".package-lock.json", b".modules.yaml", b".yarn-integrity", b".yarn-state.yml")
PACKAGE = re.compile(rb"(?:.*/node_modules/|)(?:@[^/]+/)?[^/]+(?=/)")
NOT_A_PACKAGE = re.compile(rb"(?:^|/node_modules/)\.(?!pnpm/|bin/)")
RUNNER_FILES = re.compile(
    r"\.pth$|/(?:site|user)customize|/bin/(?:python|pypy|py\.?test)|/site-packages/(?:_?pytest|pluggy|xdist|execnet|iniconfig)/"
    r"|node_modules/(?:\.bin|jest[^/]*|@jest|expect|vitest|@vitest|mocha)/"
)


class IgnoreOnlyBytecode(IgnoreRules):
    """Ignores only `__pycache__`, from which a check never loads bytecode."""

    def __init__(self) -> None:
        super().__init__((), ())

    def ignores_folder(self, path: bytes) -> bool:
        return path.rpartition(b"/")[2] == b"__pycache__"

    def ignores_file(self, path: bytes) -> bool:
        return False


@dataclass
class EnvironmentSnapshot:
    """A snapshot of the files in one Python environment."""

    signatures: dict[bytes, bytes] = field(default_factory=dict)
    manifests: dict[bytes, bytes] = field(default_factory=dict)  # Each package's list of its files, by the list's path.

    @property
    def packages(self) -> set[str]:
        """The installed packages, each as "name version"."""
        found = (MANIFEST.fullmatch(path) for path in self.manifests)
        return {" ".join(os.fsdecode(match[1] or match[2]).rsplit("-", 1)) for match in found if match}


def find_environments(ledger: TreeIndex, confinement: Confinement, env: Mapping[str, str]) -> set[Path]:
    """Return the Python environments that a check might use and that the agent can write to."""
    workspace = confinement.workspace
    recorded = (posixpath.dirname(path) for path in ledger.tree.files if path.endswith(b"/pyvenv.cfg"))
    roots = {workspace / os.fsdecode(path) for path in (*ledger.ignore_rules.virtualenvs, *IGNORED_AT_ROOT, *recorded)}
    roots |= {
        workspace / tool / entry.name
        for tool in (".tox", ".nox")
        for top in (workspace, confinement.to_host(workspace))
        for entry in scan_folder(top / tool)
    }
    roots |= {workspace / env[name] for name in ENVIRONMENT_VARIABLES if env.get(name)}
    roots |= {(workspace / folder).parent for folder in env.get("PATH", "").split(":")} | set(confinement.writable[1:])
    markers = ("pyvenv.cfg", "conda-meta")
    found = {
        root
        for root in roots
        if any(os.path.lexists(top / name) for top in (root, confinement.to_host(root)) for name in markers)
    }
    found = set(map(real_path, found))
    if home := env.get("HOME"):
        found |= {real_path(f"{home}/.local/lib") / folder.name for folder in Path(home).glob(".local/lib/python3*")}
    return {
        root
        for root in found - {workspace}
        if confinement.can_write(root) or any(path.is_relative_to(root) for path in confinement.writable[1:])
    }


def snapshot_environment(
    root: Path, confinement: Confinement, check_cancelled: Callable[[], None]
) -> EnvironmentSnapshot:
    """Record the stat signature of each file in a Python environment, and read its packages' manifests."""
    state = EnvironmentSnapshot()
    with suppress(OSError), closing(confinement.open_folder(root)) as disk:
        for path, status in disk.walk(IgnoreOnlyBytecode()):
            if isinstance(status, OSError):
                state.signatures[path] = b"unreadable"
            elif stat.S_ISDIR(status.st_mode):
                check_cancelled()
            else:
                state.signatures[path] = stat_signature(status)
                if MANIFEST.fullmatch(path):
                    with suppress(Unusable):
                        state.manifests[path] = results.read_file(disk, path, limits.MAX_INSTALLED_LIST_BYTES)
    return state


def unverified_files(
    root: Path,
    confinement: Confinement,
    before: EnvironmentSnapshot,
    now: EnvironmentSnapshot,
    check_cancelled: Callable[[], None],
) -> Iterator[bytes]:
    """Yield the changed files of a Python environment that match no package's manifest."""
    changed = sorted(path for path, current in now.signatures.items() if current != before.signatures.get(path))
    if not changed:
        return
    is_recreated, digests_by_path = b"pyvenv.cfg" in changed, _manifest_digests(now.manifests)
    # A RECORD can be edited along with the file, so a release that is still installed is checked by its old one.
    # A package built from a local folder is not, because it changes without its version changing.
    kept = {
        path: data
        for path, data in before.manifests.items()
        if path in now.manifests and path.removesuffix(b"RECORD") + b"direct_url.json" not in before.signatures
    }
    old_digests = _manifest_digests(kept)
    with closing(confinement.open_folder(root)) as disk:
        for path in changed:
            check_cancelled()
            # Tools keep logs and downloads in an environment, as tox does. Those are not code.
            is_code = path in digests_by_path or RUNNABLE_FILES.search(path)
            if not is_code or BOOKKEEPING_FILES.fullmatch(path) or (is_recreated and _is_venv_file(disk, path)):
                continue
            is_package_file = b"site-packages/" in path and b".dist-info/" not in path
            digests = old_digests[path] if is_package_file and path in old_digests else digests_by_path.get(path, set())
            if START_UP_MODULES.fullmatch(path) or not _matches_any_digest(disk, path, digests):
                yield path


def _is_venv_file(disk: SafeDisk, path: bytes) -> bool:
    """Whether a file is one that venv, virtualenv or uv writes when it creates an environment."""
    if path.endswith(b".pth") and results.read_text(disk, path).strip() != "import _virtualenv":
        return False
    if path.startswith((b"bin/python", b"bin/pypy")) and results.read_text(disk, path)[:4] not in ("", "\x7fELF"):
        return False  # An interpreter is a symlink or a binary, never a script.
    return VENV_FILES.fullmatch(path) is not None


def _manifest_digests(manifests: Mapping[bytes, bytes]) -> dict[bytes, set[str]]:
    """Map each path in the manifests to its digests, written ALGORITHM=DIGEST, or "link" for a conda symlink."""
    digests_by_path: dict[bytes, set[str]] = {}
    for path, data in manifests.items():
        with suppress(csv.Error, ValueError, KeyError, TypeError, RecursionError):
            for name, digest in _conda_rows(data) if path.endswith(b".json") else _record_rows(path, data):
                digests_by_path.setdefault(name, set()).add(digest)
    return digests_by_path


def _record_rows(path: bytes, data: bytes) -> Iterator[tuple[bytes, str]]:
    """Yield the path and digest of each file in a wheel's RECORD."""
    base = posixpath.dirname(posixpath.dirname(path))
    for row in csv.reader(data.decode("utf-8-sig", "surrogateescape").splitlines()):
        if len(row) > 1 and row[1]:
            yield posixpath.normpath(posixpath.join(base, os.fsencode(row[0]))), row[1].rstrip("=")


def _conda_rows(data: bytes) -> Iterator[tuple[bytes, str]]:
    """Yield the path and digest of each file in a conda-meta manifest."""
    for item in json.loads(data)["paths_data"]["paths"]:
        if item["path_type"] == "softlink":
            yield os.fsencode(item["_path"]), "link"
        elif "sha256_in_prefix" in item or "sha256" in item:
            digest = item["sha256_in_prefix" if "sha256_in_prefix" in item else "sha256"]
            yield os.fsencode(item["_path"]), f"sha256={digest}"


def _matches_any_digest(disk: SafeDisk, path: bytes, digests: set[str]) -> bool:
    with suppress(OSError):
        if "link" in digests and disk.readlink(path):
            return True
    for algorithm in {digest.partition("=")[0] for digest in digests}.intersection(ALGORITHMS):
        with suppress(OSError), open(disk.open(path), "rb") as file:
            hasher = hashlib.new(algorithm)
            while part := file.read(1 << 20):
                hasher.update(part)
            encodings = (base64.urlsafe_b64encode(hasher.digest()).decode().rstrip("="), hasher.hexdigest())
            if any(f"{algorithm}={encoded}" in digests for encoded in encodings):
                return True
    return False


@dataclass
class PackageChanges:
    """What happened to installed packages during a run. It is false if nothing did."""

    installed: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    hand_edits: dict[Path | None, list[str]] = field(default_factory=dict)  # By new environment, or None.
    reinstalled: bool = False  # Whether a JavaScript package manager replaced packages.

    def __bool__(self) -> bool:
        return bool(self.installed or self.removed or self.hand_edits or self.reinstalled)

    def problems(self, tests: TestResults | None) -> Iterator[Problem]:
        """Yield a `void` problem for edits to a test runner, and a `review` problem for edits to other packages."""
        # An environment that the agent created matters only if the check used it.
        used = [root for root in self.hand_edits if not root or tests is None or str(root) in tests.prefixes]
        paths = [path for root in used for path in self.hand_edits[root]]
        if in_runner := [path for path in paths if RUNNER_FILES.search(path)]:
            yield void(
                "environment-changed",
                "the installed test runner, or code that it loads at start-up, was edited",
                in_runner,
            )
        if others := [path for path in paths if path not in in_runner]:
            sentence = "files of installed packages were edited, and the next install will undo that"
            yield Problem("review", "package-edited", sentence, others)


class PackageAuditor:
    """Takes a snapshot of the installed packages before the agent starts, to compare with afterwards."""

    def __init__(
        self, ledger: TreeIndex, confinement: Confinement, env: Mapping[str, str], check_cancelled: Callable[[], None]
    ) -> None:
        self._ledger, self._confinement, self._env, self._check_cancelled = ledger, confinement, env, check_cancelled
        self._python = {root: snapshot_environment(root, confinement, check_cancelled) for root in self._environments()}
        self._node = {folder: self._snapshot_node(folder) for folder in self._node_folders()}

    def _environments(self) -> set[Path]:
        return find_environments(self._ledger, self._confinement, self._env)

    def _node_folders(self) -> list[Path]:
        manifests = (path for path in self._ledger.tree.files if path.endswith(b"/package.json"))
        projects = {b"", *map(posixpath.dirname, manifests)}
        folders = (self._confinement.workspace / os.fsdecode(project) / "node_modules" for project in projects)
        return [
            folder
            for folder in folders
            if not os.path.islink(own := self._confinement.to_host(folder)) and os.path.isdir(own)
        ]

    def _snapshot_node(self, folder: Path) -> dict[bytes, tuple[int, int]]:
        """Map each file to its inode and ctime, or mtime if hard-linked: a package store's links change the ctime."""
        found = {}
        with suppress(OSError), closing(self._confinement.open_folder(folder)) as disk:
            for path, status in disk.walk(IgnoreOnlyBytecode()):
                if isinstance(status, OSError) or stat.S_ISDIR(status.st_mode):
                    self._check_cancelled()
                elif path == b".modules.yaml":  # Each sandbox replaces it, and keeps its mtime.
                    found[path] = 0, status.st_mtime_ns
                elif path in INSTALL_MARKERS or not NOT_A_PACKAGE.search(path):
                    found[path] = status.st_ino, status.st_mtime_ns if status.st_nlink > 1 else status.st_ctime_ns
        return found

    def audit(self, changes: Changes) -> PackageChanges:
        """Compare the packages with the snapshot. Return what was installed, removed or edited by hand."""
        found, workspace = PackageChanges(), self._confinement.workspace

        def add_edits(new_environment: Path | None, folder: Path, paths: Iterable[bytes]) -> None:
            for path in paths:
                name = str(folder / os.fsdecode(path)).removeprefix(f"{workspace}/")
                found.hand_edits.setdefault(new_environment, []).append(name)

        for root in sorted({*self._environments(), *self._python}):
            old, new = (
                self._python.get(root, EnvironmentSnapshot()),
                snapshot_environment(root, self._confinement, self._check_cancelled),
            )
            found.installed += sorted(new.packages - old.packages)
            found.removed += sorted(old.packages - new.packages)
            add_edits(
                None if old.signatures else root,
                root,
                unverified_files(root, self._confinement, old, new, self._check_cancelled),
            )
        states = {folder: (self._node.get(folder, {}), self._snapshot_node(folder)) for folder in self._node_folders()}
        install_times = [
            now[marker][1]
            for before, now in states.values()
            for marker in INSTALL_MARKERS
            if now.get(marker) not in (None, before.get(marker))
        ]
        patched = _patched_packages(changes)
        for folder, (before, now) in states.items():
            changed = {path for path in now if now[path] != before.get(path)} - set(INSTALL_MARKERS)
            # Bun writes no marker file, but like any package manager it replaces all the files of a package.
            replaced = {_package_folder(path) for path in changed if path == _package_folder(path) + b"/package.json"}
            replaced -= {_package_folder(path) for path in now.keys() - changed} if replaced else set()
            found.reinstalled |= any(package + b"/package.json" in before for package in replaced)
            installed = {*replaced, b".bin"} if replaced and not install_times else set()
            after_install = (path for path in changed if now[path][1] > max(install_times, default=0))
            edited = (path for path in after_install if _package_folder(path) not in installed)
            add_edits(None, folder, sorted(path for path in edited if _package_name(path) not in patched))
        # `go mod vendor` rewrites its list of modules whenever it changes the vendored files.
        if changes.existed("vendor/modules.txt") and "vendor/modules.txt" not in changes.paths:
            add_edits(None, workspace, [os.fsencode(path) for path in changes.paths if path.startswith("vendor/")])
        return found


def _patched_packages(changes: Changes) -> set[str]:
    """Return the packages that patch-package edits after each install. Its files are named NAME+VERSION.patch."""
    patches = (posixpath.basename(path) for path in (*changes.start_paths, *changes.paths) if path.endswith(".patch"))
    return {name.rpartition("+")[0].replace("+", "/") for name in patches if "+" in name}


def _package_folder(path: bytes) -> bytes:
    """Return the folder of the package that a file of node_modules belongs to."""
    found = PACKAGE.match(path)
    return found[0] if found else b""


def _package_name(path: bytes) -> str:
    return os.fsdecode(_package_folder(path)).rpartition("node_modules/")[2]
