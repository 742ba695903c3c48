"""The layout of the state folder, which holds the runs, the store and the signing key."""

import os
import time
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from .errors import StateUnusable
from .fs import sync_folder

JOURNAL = "journal.jsonl"
VERDICT = "verdict.dsse.json"
ACCEPTANCE = "acceptance.dsse.json"
STAMP = "verdict.tsr"
PRUNED = "pruned"
UNDO_PREFIX = "undo-"
PENDING = "pending"
SLURM = "slurm"


def new_run_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{os.urandom(2).hex()}"


class _Child:
    """A property for the path of a file or folder directly inside its owner's `path`."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, owner: "RunFolder | StateDir", _: type) -> Path:
        return owner.path / self._name


@dataclass(frozen=True)
class RunFolder:
    """The paths of one run's files."""

    path: Path
    source: Path | None = None  # The export that was unpacked here, if this folder is temporary.

    journal = _Child(JOURNAL)
    verdict = _Child(VERDICT)
    acceptance = _Child(ACCEPTANCE)
    stamp = _Child(STAMP)
    pruned = _Child(PRUNED)
    kept = _Child("kept")  # Large files that the run removed or overwrote. It may be a link to another disk.
    tmp = _Child("tmp")  # What the agent left in its temp folders. It may be a link to ID/tmp on their disk.

    @property
    def slurm_ended_marker(self) -> Path:
        """A file that exists once Slurm is known to have ended the job of this unsealed run."""
        return self.path.parent.parent / SLURM / f".{self.path.name}.gone"

    @property
    def pinned(self) -> Path:
        """A file that keeps the run from `prune`. It is outside the run's folder, which a queued job lacks."""
        return self.path.parent.parent / "pinned" / self.path.name

    @property
    def pending(self) -> Path:
        """The file that describes a job that has not started. It is outside the run's folder, which may not exist."""
        return self.path.parent.parent / PENDING / self.path.name

    @property
    def terminal(self) -> Path:
        """The socket for `attach`, while the agent of a job with `--tty` runs."""
        return self.path.parent.parent / "terminals" / f"{self.path.name}.socket"

    @property
    def request(self) -> Path:
        """The file from which `retry` starts the run again. It is no part of the record, which may be shared."""
        return self.path.parent.parent / "requests" / self.path.name


@dataclass(frozen=True)
class StateDir:
    """The state folder, which SUPERVISOR_HOME names."""

    path: Path

    runs = _Child("runs")
    store = _Child("store")
    undos = _Child("undo")
    copies = _Child("copies")  # Private copies, or links to them if they are on another disk.
    transactions = _Child("transactions")  # A locked file for each restore or apply that is changing a workspace.
    pending = _Child(PENDING)
    slurm = _Child(SLURM)
    order = _Child("order")  # The runs in the order of their submission.
    notify_configs = _Child("notify")  # The notification settings of each unsealed run.
    key = _Child("key.pem")

    @property
    def liveness_marks(self) -> Path:
        """The folder with a file for each run that this host has started and not sealed."""
        return self.path / "living" / _this_host()

    @property
    def queue(self) -> Path:
        """The daemon's folder. Each host has its own, since SQLite must not be shared over NFS."""
        return self.path / "queue" / _this_host()

    def run(self, id: str) -> RunFolder:
        return RunFolder(self.runs / id)

    def create(self) -> None:
        """Create the state folder if needed, and make sure that it is ours and private."""
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            status = self.path.stat()
            if status.st_uid != os.geteuid():
                raise PermissionError(0, "it belongs to another user")
            if status.st_mode & 0o7777 != 0o700:
                if set(os.listdir(self.path)) and not self.runs.is_dir() and status.st_mode & 0o002:
                    raise PermissionError(0, "it is writable by everyone, and is not empty")
                self.path.chmod(0o700)
            self.runs.mkdir(exist_ok=True)
        except OSError as error:
            raise self.unusable_error(error) from None

    def unusable_error(self, error: OSError) -> StateUnusable:
        return StateUnusable(
            f"cannot keep state in {self.path}: {error.strerror}",
            hint="Set SUPERVISOR_HOME to a folder that you own and that has free space.",
        )

    def create_undo_folder(self) -> RunFolder:
        while True:
            path = self.undos / f"{UNDO_PREFIX}{new_run_id()}"
            try:
                path.mkdir(parents=True)
                sync_folder(self.undos)
                sync_folder(self.path)
            except FileExistsError:
                continue
            except OSError as error:
                raise self.unusable_error(error) from None
            return RunFolder(path)

    def run_ids(self) -> list[str]:
        """Return the ids of all runs, newest first. Those from the same second are in no meaningful order."""
        try:
            return sorted(os.listdir(self.runs), reverse=True)
        except FileNotFoundError:
            return []
        except OSError as error:
            raise self.unusable_error(error) from None

    def local_unsealed_ids(self) -> list[str]:
        """Return the ids of the runs that this host started and has not sealed."""
        return _list_visible_names(self.liveness_marks)

    def all_unsealed_ids(self) -> list[str]:
        hosts = self.liveness_marks.parent
        return [run for host in _list_visible_names(hosts) for run in _list_visible_names(hosts / host)]

    def slurm_run_ids(self) -> list[str]:
        """Return the ids of the runs that were submitted to Slurm and are not known to be sealed."""
        return _list_visible_names(self.slurm)

    def transaction_ids(self) -> list[str]:
        return _list_visible_names(self.transactions)

    def pending_ids(self) -> list[str]:
        return _list_visible_names(self.pending)


def _this_host() -> str:
    return quote(os.uname().nodename, safe="")


def _list_visible_names(folder: Path) -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except OSError:
        return []
