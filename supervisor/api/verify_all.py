"""Verifying everything in the state folder, for `verify --all`."""

from contextlib import closing
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from .. import text
from ..console import ProgressBar
from ..errors import Altered, CannotDecide, SupervisorError, UsageError
from ..fs import scan_folder
from ..journal.reader import JournalReader
from ..journal.writer import is_being_written
from ..outcome.facts import MALFORMED, gather_facts
from ..replay.history import check_objects
from ..state_dir import RunFolder, StateDir
from ..store.reader import Store
from ..verdict.verify import list_paths, trusted_key, verify_run


@dataclass
class RunCheck:
    """What was found of one run or undo record. `verify --all --json` prints these fields by name."""

    run: str
    status: str  # authentic, unsealed, undecided or altered. An undo record is unsigned, and at best intact.
    why: str | None = None
    lost: list[bytes] = field(default_factory=list)  # The paths of which the store has no intact copy.


@dataclass
class StateCheck:
    runs: list[RunCheck]
    damaged_packs: dict[str, int] | None  # The bytes of each that are in no intact record. None if none was read.

    def with_status(self, *statuses: str) -> list[RunCheck]:
        return [check for check in self.runs if check.status in statuses]

    def raise_unless_whole(self) -> None:
        if altered := self.with_status("altered"):
            raise Altered(
                f"found damage in {text.count(len(altered), 'record')}",
                hint="Restore the damaged files from a backup. A lost file content is also stored again when a new "
                "run finds the same content in its workspace.",
            )
        if undecided := self.with_status("undecided"):
            raise CannotDecide(f"could not check {text.count(len(undecided), 'record')}.")


def check_state(home: StateDir, key: str | None, *, deep: bool) -> StateCheck:
    """Verify every run and undo record. With `deep`, also read every pack, and rebuild the store's index."""
    trusted = trusted_key(None if key is None else key.encode() if "BEGIN PUBLIC KEY" in key else Path(key), home)
    undos = sorted((entry.path for entry in scan_folder(home.undos)), reverse=True)
    folders = [it for it in (*map(home.run, home.run_ids()), *map(RunFolder, map(Path, undos))) if it.path.is_dir()]
    with closing(Store(home.store)) as store, closing(ProgressBar("verifying", "journal")) as progress:
        result = StateCheck([], store.check_packs() if deep else None)
        sizes = [_journal_bytes(folder) for folder in folders]
        total = sum(sizes)
        for number, (folder, done) in enumerate(zip(folders, accumulate(sizes), strict=True)):
            progress.update(number, len(folders), done, total)
            check = _check_run(folder, home, trusted, store if deep else None)
            if folder.path.exists():  # Or else a prune has removed it meanwhile.
                result.runs.append(check)
    return result


def _journal_bytes(folder: RunFolder) -> int:
    try:
        return folder.journal.stat().st_size
    except OSError:
        return 0


def _check_run(folder: RunFolder, home: StateDir, trusted: Ed25519PublicKey | None, store: Store | None) -> RunCheck:
    result = RunCheck(folder.path.name, "unsealed")
    try:
        if folder.path.parent == home.runs and folder.verdict.exists():
            has_tree = verify_run(folder, trusted).predicate["tree"]["before"] is not None
            result.status = "authentic"
        elif not folder.journal.exists() or is_being_written(folder.journal):
            return result
        else:
            facts = gather_facts(reader := JournalReader(folder.journal))
            has_tree = facts.before is not None
            if folder.path.parent == home.undos:
                result.status = "intact"
                if reader.torn_bytes or not has_tree:
                    raise Altered("its journal was cut short")
            elif facts.end and folder.path.name not in home.all_unsealed_ids() and not folder.verdict.exists():
                raise Altered("it has ended, but its verdict is missing")
        if store and has_tree and (lost := check_objects(folder, store).lost):
            result.lost = lost
            raise Altered(f"the store has no intact copy of {list_paths(lost)}")
    except (Altered, UsageError) as error:
        result.status, result.why = "altered", str(error)
    except (SupervisorError, OSError) as error:
        result.status, result.why = "undecided", str(error)
    except MALFORMED:
        result.status, result.why = "altered", "required fields in its journal are missing or invalid"
    return result
