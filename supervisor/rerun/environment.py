"""The sandbox for a rerun: a copy of a recorded tree, under the user's current policy."""

import contextlib
import os
import re
import stat
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from .. import text
from ..backends import private_dirs
from ..backends.access import plan_confinement
from ..backends.launcher import Backend
from ..backends.scratch import Scratch, choose_scratch_root
from ..console import notice
from ..contract.holdout import copy_holdout, overlaps_holdout, paths_to_hide
from ..contract.workspace_copy import CopyContents, WorkspaceCopy
from ..errors import UsageError
from ..gateway.events import EgressEvent, EgressRequest
from ..holds.lockfile import choose_lock_folder
from ..journal.entries import DeclaredHoldout
from ..journal.values import Json, name_text
from ..outcome.facts import Facts
from ..policy.environment import SandboxEnvironment
from ..policy.load import ResolvedPolicy, Values, resolve_policy, validate_layer
from ..policy.schema import HoldoutSpec
from ..policy.secrets import find_secret
from ..replay.checkout import ONLY_HASHED
from ..replay.history import History, RecordingSettings, explain_absent
from ..runs import archive
from ..settings import Settings
from ..state_dir import RunFolder
from ..store.reader import Store
from ..tree.disk import FileReplaced, SafeDisk, read_version
from ..tree.index import parent_folders
from ..tree.tree import Tree, Version

# A rerun of the user's own run inherits these keys. Writable paths and variables must be granted again.
INHERITED_KEYS = {
    "sandbox": ("backend", "image", "namespaces", "read", "hide", "pass_env", "require", "waive"),
    "network": ("mode", "allow", "allow_addresses"),
}
TOOL_FOLDERS = (b".venv", b"venv", b"node_modules", b".tox", b".nox")
MAX_HINTS = 5


def resolve_rerun_policy(policies: Sequence[str], flags: Values, own: Json | None = None) -> ResolvedPolicy:
    """Resolve the user's current policy for a rerun.

    It inherits keys from `own`, the recorded policy of a run that this user signed. For anyone else's run, the network
    is closed and only listed variables pass, unless the user says otherwise.
    """
    # Use an empty folder and no program, because the agent could have chosen a supervisor.toml or a preset.
    with tempfile.TemporaryDirectory() as empty:
        resolved = resolve_policy(Path(empty), "", policies, flags)
        if own is not None:
            flags = _with_inherited_keys(flags, own, resolved)
        elif not _is_set_by_user(resolved, "network", "mode"):
            # Someone else's commands can read much of this machine, so by default they cannot send it anywhere.
            flags = flags | {"network": {"mode": "none"}}
        if own is None and not _is_set_by_user(resolved, "sandbox", "pass_env"):
            flags = flags | {"sandbox": {**flags.get("sandbox", {}), "pass_env": "listed"}}
        return resolve_policy(Path(empty), "", policies, flags)


def _is_set_by_user(resolved: ResolvedPolicy, table: str, key: str) -> bool:
    return any(key in layer.values.get(table, {}) for layer in resolved.layers if not layer.preset)


def _with_inherited_keys(flags: Values, recorded: Json, resolved: ResolvedPolicy) -> Values:
    """Add the `INHERITED_KEYS` of a recorded policy to `flags`. Lists are joined; otherwise the user's setting wins."""
    current, inherited = resolved.policy.model_dump(), dict[str, Values]()
    for table, keys in INHERITED_KEYS.items():
        for key in keys:
            value = recorded.get(table, {}).get(key)
            if isinstance(value, list):
                value = [item for item in map(name_text, value) if item not in current[table][key]]
            elif _is_set_by_user(resolved, table, key):
                continue
            if value not in (None, [], current.get(table, {}).get(key)):
                inherited.setdefault(table, {})[key] = value
    if inherited.get("network", {}).get("allow"):
        # An allow list implies a mode, and the run may have had another.
        source = current if _is_set_by_user(resolved, "network", "mode") else recorded
        inherited["network"]["mode"] = source["network"]["mode"]
    for table, values in validate_layer(inherited, "the run's own policy: ").items():
        given = flags.get(table, {})
        lists = {key: (*values[key], *given[key]) for key in values.keys() & given if isinstance(given[key], tuple)}
        flags = flags | {table: values | given | lists}
    return flags


def _make_backend(workspace: Path, resolved: ResolvedPolicy, settings: Settings) -> Backend:
    confinement = plan_confinement(resolved, workspace, settings.home, choose_lock_folder(settings.lock_dir))
    backend = Backend(resolved, confinement, settings.landlock_abi, f"rerun-{os.urandom(4).hex()}")
    if resolved.policy.network.mode != "allow-list":
        return backend
    from ..gateway.server import Egress

    hinted: set[str] = set()

    def report_refusal(event: EgressEvent) -> None:  # A rerun has no journal to record it in.
        if isinstance(event, EgressRequest) and event.allow and event.allow not in hinted and len(hinted) < MAX_HINTS:
            hinted.add(event.allow)
            notice(f"{event.host} {event.why}", hint=f"Allow it with --allow-host {event.allow}")

    return replace(backend, egress=Egress(resolved.policy, report_refusal))


def read_only_backend(folder: Path, settings: Settings) -> Backend:
    """Return a backend for read-only commands. These cannot rewrite supervisor's code, so that guard is waived."""
    return _make_backend(folder, resolve_rerun_policy([], {"sandbox": {"waive": ("code",)}}, {}), settings)


@dataclass(frozen=True)
class RerunSource:
    """The run to rerun, and the user's policy for doing so."""

    folder: RunFolder
    facts: Facts
    store: Store
    ours: bool  # Whether this user signed it.
    settings: Settings
    policies: Sequence[str]
    flags: Values

    @property
    def history(self) -> History:
        return History(self.folder, self.store)


def held_out_folder(source: RerunSource, holdout: DeclaredHoldout) -> Path:
    named = os.path.expanduser(name_text(holdout.source))
    return Path(os.path.realpath(RecordingSettings(source.facts).workspace / named))


class RerunEnvironment:
    """A sandboxed copy of a run's workspace.

    For the user's own run, unrecorded files such as virtualenvs and inputs are mounted from the real workspace.
    """

    def __init__(self, source: RerunSource) -> None:
        self._source = source
        self._recorded = RecordingSettings(source.facts)
        self._workspace = self._recorded.workspace if source.ours and self._recorded.workspace.is_dir() else None
        self._hashed: dict[bytes, str | None] = {}
        own_policy = source.facts.start.data.policy if source.ours else None
        if own_policy and source.facts.sandbox and (typed := source.facts.sandbox.data.typed):
            sandbox = own_policy["sandbox"]
            own_policy = own_policy | {"sandbox": sandbox | {"read": [*sandbox.get("read", ()), *typed]}}
        resolved = resolve_rerun_policy(source.policies, source.flags, own_policy)
        self.variables = SandboxEnvironment(resolved, os.environ, self._workspace)

        with contextlib.ExitStack() as stack:
            root = choose_scratch_root(lambda path: not (self._workspace and path.is_relative_to(self._workspace)))
            scratch = stack.enter_context(contextlib.closing(Scratch(root))).path
            self.helper_dir, empty = scratch / "beside", scratch / "nowhere"
            self.helper_dir.mkdir()
            empty.mkdir()
            backend = _make_backend(self._workspace or empty, resolved, source.settings)
            # The caches are kept from one tree to the next, and are separate from those of real runs.
            caches = private_dirs.prepare(resolved.policy.sandbox, backend.confinement, scratch, empty, "checks")
            backend = replace(backend, private=caches).with_paths(write=[self.helper_dir], hide=self._held_out_paths())
            self.copy = WorkspaceCopy(backend, self._workspace, self._recorded.workspace.name)
            stack.callback(self.copy.close)
            self.close = stack.pop_all().close

    def redirect(self, recorded: str) -> str:
        """Replace the workspace's path with the copy's in recorded text."""
        return self.copy.view.redirect(recorded, self._recorded.workspace)

    def restore_command(self, recorded: str, variables: Mapping[str, str]) -> str:
        """Prepare a recorded command for the copy: fill in its masked secrets, and redirect its paths."""

        def secret(match: re.Match[str]) -> str:
            if match[2]:
                raise UsageError(
                    "the command cannot be run again: it contained a part of the "
                    f"secret {match[1]}, which was not stored"
                )
            if match[1] not in variables:
                raise UsageError(
                    f"the command contained the secret {match[1]}, which was not stored",
                    hint=f"Pass it again with --env {match[1]}",
                )
            value = variables[match[1]]
            return (find_secret(match[1], value) or value).strip()  # Of a URL, only the password was masked.

        return self.redirect(re.sub(r"\[masked:(\w+)(:part)?\]", secret, recorded))

    def _held_out_paths(self) -> list[Path]:
        declared = self._source.facts.declared.checks if self._source.ours else []
        folders = [held_out_folder(self._source, check.holdout) for check in declared if check.holdout]
        return [path for folder in folders for path in paths_to_hide(folder)]

    def fill(self, tree: Tree, holdout: HoldoutSpec | None = None) -> dict[bytes, str]:
        """Make the copy hold this tree and any held-out tests. Return the files that it lacks, with the reasons."""
        source = self._source
        files = {path: version for path, version in tree.files.items() if not overlaps_holdout(holdout, path)}
        is_pruned = source.folder.pruned.exists()
        live = {p: v for p, v in files.items() if (is_pruned or not v.stored) and self._is_in_workspace(p, v)}
        try:
            absent = self.copy.fill(CopyContents(files, live, self._tool_folders(tree)), source.store)
        except OSError as error:
            shown = text.printable(os.path.basename(error.filename or "")) or "a file"
            raise UsageError(f"cannot copy the run's files: {shown}: {error.strerror}") from None
        if holdout:
            copy_holdout(holdout, Path(holdout.source), self.copy.root)
        withheld = archive.withheld_digests(source.folder)
        return {
            path: explain_absent(source.folder, error, files[path].sha256, withheld) if error else ONLY_HASHED
            for path, error in sorted(absent.items())
        }

    def _is_in_workspace(self, path: bytes, version: Version) -> bool:
        if self._workspace and path not in self._hashed:
            self._hashed[path] = None
            with contextlib.suppress(OSError, FileReplaced), contextlib.closing(SafeDisk(self._workspace)) as disk:
                if (status := disk.status(path)) and stat.S_ISREG(status.st_mode):
                    self._hashed[path] = read_version(disk, path, status, None).version.sha256
        return self._hashed.get(path) == version.sha256

    def _tool_folders(self, tree: Tree) -> list[bytes]:
        """Return the workspace's virtualenvs and package folders that do not overlap `tree`."""
        if self._workspace is None:
            return []
        packages = (path[: -len(b"package.json")] for path in tree.files if path.endswith(b"/package.json"))
        candidates = {*self._recorded.environments, *TOOL_FOLDERS, *(top + b"node_modules" for top in packages)}
        folders = []
        with contextlib.closing(SafeDisk(self._workspace)) as disk:
            for path in sorted(candidates):
                ancestors = (path, *parent_folders(path))
                taken = any(tree.below(path)) or any(top in tree.files or top in folders for top in ancestors)
                with contextlib.suppress(OSError):
                    if not taken and (status := disk.status(path)) and stat.S_ISDIR(status.st_mode):
                        folders.append(path)
        return folders
