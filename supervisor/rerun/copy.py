"""A private copy of a recorded tree, with a sandbox in which it stands in for the workspace."""

import contextlib
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..backends import private
from ..backends.scratch import Scratch, choose_scratch_root, remove_tree
from ..backends.workspace import Backend
from ..contract import holdout
from ..errors import UsageError
from ..home import RunFolder
from ..journal.values import Json, name_text
from ..outcome.facts import Facts
from ..policy.environment import Environment
from ..policy.parsing import Values
from ..replay.building import build
from ..replay.history import History
from ..replay.recorded import Recorded
from ..settings import Settings
from ..store.reader import Store
from ..tree.digest import Tree
from ..tree.disk import Disk
from ..tree.ledger import above
from ..tree.reading import Replaced, read
from ..tree.version import Version
from . import editable, guarding, reaching

TOOLS = (b".venv", b"venv", b"node_modules", b".tox", b".nox")


@dataclass(frozen=True)
class Subject:
    """A run to work on again, and what the user allows for that."""

    folder: RunFolder
    facts: Facts
    store: Store
    ours: bool
    settings: Settings
    policies: Sequence[str]
    flags: Values

    @property
    def history(self) -> History:
        return History(self.folder, self.store)


def held_out_folder(subject: Subject, check: Json) -> Path:
    named = os.path.expanduser(name_text(check["holdout"]["from"]))
    return Path(os.path.realpath(Recorded(subject.facts).workspace / named))


class Copy:
    """What was not recorded, such as environments and inputs, is lent from the real workspace, read-only.

    The rest of the real workspace is hidden: whatever still reaches for it fails, and never tests today's code.
    """

    def __init__(self, subject: Subject, commands: Iterable[str]) -> None:
        self._subject = subject
        self._recorded = recorded = Recorded(subject.facts)
        self._was = recorded.workspace
        self._real = self._was if subject.ours and self._was.is_dir() else None
        self._hashed: dict[bytes, str | None] = {}
        own_policy = subject.facts.start.data["policy"] if subject.ours else None
        self._resolved = guarding.todays_policy(subject.policies, subject.flags, own_policy)

        self._scratch = Scratch(choose_scratch_root(lambda path: not (self._real and path.is_relative_to(self._real))))
        try:
            name = self._was.name if re.fullmatch(r"\w[\w.+-]{0,99}", self._was.name) else "workspace"
            self.root, self.beside = self._scratch.path / "tree" / name, self._scratch.path / "beside"
            self.root.mkdir(parents=True)
            backend = guarding.backend_in(self._real or self.root, self._resolved, subject.settings)
            # Caches last from tree to tree, and no real run ever sees them.
            caches = private.prepare(self._resolved.policy.sandbox, self._scratch.path, self.root, "checks", os.environ)
            self._base = replace(backend, private=caches).changed(hide=self._held_out())
            self.editables = self._find_editables(commands)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._scratch.close()

    def moved(self, said: str) -> str:
        """With the copy's path wherever the workspace's was."""
        if len(self._was.parts) < 2:
            return said
        whole_path = r"(?<![\w./~])" + re.escape(str(self._was)) + r"(?![\w.+-])"
        return re.sub(whole_path, lambda _: str(self.root), said)

    def unmasked(self, said: str, variables: Mapping[str, str]) -> str:
        """A recorded command as it is to run here."""

        def secret(match: re.Match[str]) -> str:
            if match[1] not in variables:
                raise UsageError(f"the command held the secret {match[1]}. Pass it again with --env {match[1]}")
            return variables[match[1]].strip()

        return self.moved(re.sub(r"\[masked:(\w+)\]", secret, said))

    def _held_out(self) -> list[Path]:
        declared = self._subject.facts.declared.get("checks", ()) if self._subject.ours else ()
        sources = [held_out_folder(self._subject, check) for check in declared if check.get("holdout")]
        return [path for source in sources for path in holdout.to_hide(source)]

    def _find_editables(self, commands: Iterable[str]) -> editable.Editables:
        if self._real is None:
            return editable.Editables()
        folders = {b""}
        for entry, tree in self._subject.history.steps():
            if entry.type == "tree.snapshot":
                folders.update(folder for path in tree.files for folder in above(path))
        words = [word for command in commands for word in re.findall(r"[^\s'\"=;&|()]*/bin(?=/)", command)]
        programs = [*os.environ.get("PATH", "").split(":"), *words]
        prefixes = [(self._real / os.path.expanduser(folder)).parent for folder in programs if folder]
        prefixes += [self._real / os.fsdecode(name) for name in (*self._recorded.environments, *TOOLS)]
        prefixes += [Path(os.environ[name]) for name in ("VIRTUAL_ENV", "CONDA_PREFIX") if os.environ.get(name)]
        recorded = {Path(os.fsdecode(folder)) for folder in folders}
        found = editable.find_editables(self._real, [*prefixes, Path.home() / ".local"], recorded)
        if found.opaque:
            raise UsageError(
                f"{found.opaque[0]} is installed editable in a way that cannot be pointed at an old tree, so today's "
                "code would run. Use an environment without it, and let the command build the project."
            )
        return found

    def fill(self, tree: Tree) -> dict[bytes, str]:
        """Start afresh with this tree. Returns the files that it lacks, and why."""
        for folder in (self.root, self.beside):
            remove_tree(folder)
            folder.mkdir()
        absent = build(tree, self._subject.folder, self._subject.store, self.root).absent
        self.lent = [path for path in absent if self._still_there(path, tree.files[path])]
        self.lent += self._tools(tree)
        for path in self.lent:
            link = self.root / os.fsdecode(path)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(self._was / os.fsdecode(path))

        variables = {name: self.moved(value) for name, value in os.environ.items()}
        first = editable.search_path(self.editables, self.root, self.beside / "modules")
        if search := [*filter(None, [variables.get("PYTHONPATH")]), *map(str, first)]:
            variables["PYTHONPATH"] = ":".join(search)
        self.environment = Environment(self._resolved, variables)
        self.backend = self._backend(hide=list(self._unlent()))
        return {path: absent[path] for path in sorted(absent.keys() - self.lent)}

    def _backend(self, hide: list[Path]) -> Backend:
        backend = self._base.changed(workspace=self.root, write=[self.beside], hide=hide)
        return guarding.sparing(backend, self._real) if self._real else backend

    def reached_for(self, tree: Tree, work: Callable[[], object]) -> list[bytes]:
        """The tree's files that the work opens in the real workspace instead, once they are not hidden."""
        if self._real is None:
            return []
        self.fill(tree)
        self.backend = self._backend(hide=[])
        with reaching.opened_in(self._real, {b"", *(top for path in tree.files for top in above(path))}) as opened:
            work()
        return sorted((opened & tree.files.keys()) - {*self.lent})

    def _still_there(self, path: bytes, version: Version) -> bool:
        if self._real and path not in self._hashed:
            self._hashed[path] = None
            with contextlib.suppress(OSError, Replaced), contextlib.closing(Disk(self._real)) as disk:
                if (status := disk.status(path)) and stat.S_ISREG(status.st_mode):
                    self._hashed[path] = read(disk, path, status, None).version.sha256
        return self._hashed.get(path) == version.sha256

    def _tools(self, tree: Tree) -> list[bytes]:
        if self._real is None:
            return []
        packages = (path[: -len(b"package.json")] for path in tree.files if path.endswith(b"/package.json"))
        found = []
        with contextlib.closing(Disk(self._real)) as disk:
            for path in sorted({*self._recorded.environments, *TOOLS, *(top + b"node_modules" for top in packages)}):
                taken = any(tree.below(path)) or any(
                    place in tree.files or place in found for place in (path, *above(path))
                )
                with contextlib.suppress(OSError):
                    if not taken and (status := disk.status(path)) and stat.S_ISDIR(status.st_mode):
                        found.append(path)
        return found

    def _unlent(self) -> Iterator[Path]:
        lent = set(self.lent)
        ways = {b"", *(folder for path in lent for folder in above(path))} if self._real else ()
        for folder in ways:
            for name in os.listdir(os.path.join(os.fsencode(self._was), folder)):
                path = os.path.join(folder, name)
                place = self._was / os.fsdecode(path)
                if path not in lent and path not in ways and not place.is_symlink():
                    yield place
