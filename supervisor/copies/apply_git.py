"""Plan how a copy's commits enter the user's repository: merged into HEAD, or on a branch of their own.

The copy's git folder is untrusted. Its refs are read as data, and `apply_git.sh` verifies its objects in a sandbox.
Nothing is written here: the result is moves, which add one pack and change refs and the index.
"""

import codecs
import contextlib
import hashlib
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from .. import limits, text
from ..backends.git_paths import Repository, enclosing_repository, find_git_paths, user_settings
from ..backends.launcher import Backend
from ..errors import UsageError
from ..fs import read_file, real_path
from ..journal.values import from_name, name_text
from ..recording.output import run_shell
from ..replay.checkout import Content, write_with_folders
from ..replay.transaction import GitMove, Move
from ..store.reader import ContentMissing
from ..tree.git_folder import HEADS, INDEX, STASH, GitFolder, is_valid_ref, parse_items
from ..tree.index import parent_folders
from ..tree.workspace import OUTER_GIT, UnlockingDisk, WorkspaceDisk
from .apply_plan import BY_CHECK, NOT_NAMED, ApplyPlan
from .private import PrivateCopy

IN_PROGRESS = ("MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD", "rebase-merge", "rebase-apply")
INVALID_REF = re.compile(rb"[\0-\x20\x7f~^:?*\[\\]|\.\.|@\{|/\.|\.lock(?:/|\Z)|\.\Z|\Arefs/heads/(?:-|HEAD\Z|@\Z)")
SETTINGS = "commit.gpgsign=false core.commitgraph=false core.multipackindex=false core.splitindex=false"
SETTINGS += " core.quotepath=false core.fsmonitor=false core.hookspath=/dev/null log.showsignature=false"
SETTINGS += " filter.lfs.process= filter.lfs.clean= filter.lfs.required=false pack.writereverseindex=false"
USE_BRANCH = "Use --branch NAME"


class GitFailed(Exception):
    """The commits cannot be brought."""


def find_repository(project: Path) -> Repository | None:
    """Return the repository that a copy of this workspace has a copy of."""
    repository = enclosing_repository(project)
    is_inside = repository and repository.common == project / ".git"
    return (
        repository if is_inside or find_git_paths(project, [repository.common] if repository else []).common else None
    )


def open_workspace(project: Path) -> UnlockingDisk:
    """Open a workspace, with its git folder if that lies outside. Raises OSError."""
    repository = find_repository(project)
    return UnlockingDisk(project, repository.common if repository and repository.common != project / ".git" else None)


def staging_folder(copy: PrivateCopy) -> Path:
    return copy.folder / "apply"


class GitPlan:
    def __init__(self, plan: ApplyPlan, make_backend: Callable[[], Backend]) -> None:
        self.how = "none"  # As `apply_git.sh` says it.
        self._plan, self._work, self._make_backend = plan, plan.work, make_backend
        self._copy, self._folder = plan.work.copy, staging_folder(plan.work.copy)
        self._repository = repository = find_repository(self._copy.project)
        self._common = self._own = OUTER_GIT if plan.disk.git_folder else b".git"
        if repository and repository.git_dir != repository.common:
            self._own += b"/worktrees/" + os.fsencode(repository.git_dir.name)
        self._in_copy = OUTER_GIT if self._copy.view().git_folder else b".git"
        self._ours, self._theirs = GitFolder(plan.disk, self._common), GitFolder(self._work.disk, self._in_copy)
        self._moved, self._head = self._read_moves(), self._read_head()
        before = self._work.first.before
        self._start = os.fsencode(before.data.git.head or "") if before and before.data.git else b""
        head = self._at_end(b"HEAD") or b""
        self._end_branch = head[5:] if head.startswith(b"ref: ") else None
        self._end = (self._at_end(self._end_branch) or b"") if self._end_branch else head
        if self._moved.keys().isdisjoint((b"HEAD", self._end_branch)):
            self._end = self._start

    def _read_moves(self) -> dict[bytes, tuple[bytes | None, bytes | None]]:
        """Return each ref's value before and after the runs. Note what stays in the copy."""
        moved: dict[bytes, tuple[bytes | None, bytes | None]] = {}
        work, left = self._work, self._plan.left
        checks_began = (work.last.after or work.last.last).seq
        for record in work.records:
            for (repository, name), steps in record.git.items():
                by_checks = [step for seq, step in steps if record is work.records[-1] and seq > checks_began]
                values = steps[0][1].before, by_checks[0].before if by_checks else steps[-1][1].after
                before, after = (from_name(value) if value else None for value in values)
                if by_checks and name != INDEX and by_checks[0].before != by_checks[-1].after:
                    self._plan.skipped[b".git/" + name] = BY_CHECK
                if repository == self._in_copy:
                    moved[name] = moved.get(name, (before,))[0], after
                elif name != INDEX and not name.startswith(b"refs/remotes/") and work.disk.status_or_none(repository):
                    left[repository] = "the commits of a repository inside the workspace are not applied"
        refs = [(b"HEAD", work.disk.status_or_none(self._in_copy + b"/HEAD"))]
        refs += [(path[len(self._in_copy) + 1 :], found) for path, found in work.disk.below(self._in_copy + b"/refs")]
        for name, status in refs:
            if (value := self._theirs.read(name)) and status and not name.startswith(b"refs/remotes/"):
                if status.st_mtime_ns > work.ended_ns:
                    left[b".git/" + name] = "changed in the copy after the run. Fetch it from there with git"
                elif work.has_crashed and status.st_mtime_ns > work.began_ns:  # The journal may lack the last changes.
                    moved[name] = moved.get(name, (self._ours.read(name),))[0], value
        if any(path.startswith(self._in_copy + b"/reftable/") for record in work.records for path in record.left or ()):
            left[b".git"] = (
                "it uses git's reftable format, which apply cannot read. Fetch the commits from the copy with git"
            )
        moved = {name: values for name, values in moved.items() if values[0] != values[1]}
        if STASH in moved and self._theirs.read(b"refs/stash") not in (None, self._ours.read(b"refs/stash")):
            left[b".git/refs/stash"] = "stashes are not applied"
        return moved

    def _read_head(self) -> tuple[bytes, bytes, bytes | None]:
        """Return the git folder and the name of the ref that a commit of the user's would move, and its value."""
        head = GitFolder(self._plan.disk, self._own).read(b"HEAD") or b""
        place, ref = (self._common, head[5:]) if head.startswith(b"ref: ") else (self._own, b"HEAD")
        return place, ref, GitFolder(self._plan.disk, place).read(ref)

    def has_head_moved(self) -> bool:
        return self._read_head() != self._head

    def _at_end(self, name: bytes) -> bytes | None:
        value = self._moved[name][1] if name in self._moved else self._theirs.read(name)
        return value if name == b"HEAD" or b" " not in (value or b"") else None

    def _other_refs(self) -> dict[bytes, tuple[bytes | None, bytes | None]]:
        """Return the branches, tags and notes that the runs changed, but the branch on which they began and ended."""
        return {
            name: (before, after)
            for name, (before, after) in self._moved.items()
            if name.startswith((HEADS, b"refs/tags/", b"refs/notes/")) and not (after or b"").startswith(b"ref: ")
            if (name != self._end_branch or b"HEAD" in self._moved) and after != self._ours.read(name)
        }

    def _has_work(self) -> bool:
        return self._end not in (self._start, b"") or bool(self._other_refs())

    def merge(self) -> None:
        """Plan to bring the commits onto the user's HEAD, and the branches and tags that the runs made."""
        plan = self._plan
        if not self._has_work():
            return
        if not plan.is_selected(b""):
            plan.left[b".git"] = f"its commits are {NOT_NAMED}"
        elif self._repository is None:
            plan.left[b".git"] = "the workspace is not a git repository, so the commits are not applied"
        elif busy := [name for name in IN_PROGRESS if (self._repository.git_dir / name).exists()]:
            plan.conflicts[b".git/" + os.fsencode(busy[0])] = "a merge or rebase is in progress. Finish or abort it"
        elif any(key[-1:] > b"0" for key in parse_items(INDEX, GitFolder(plan.disk, self._own).read(INDEX))):
            plan.conflicts[b".git/index"] = "git has unresolved conflicts. Resolve those that git status lists"
        else:
            with self._failing():
                self._merge(self._repository)

    def _merge(self, repository: Repository) -> None:
        plan, (place, ref, ours) = self._plan, self._head
        index = GitFolder(plan.disk, self._own).read(INDEX)
        inputs = {"seen": b"\n".join(self._seen_blobs()), "message": b"Merge " + self._title()}
        inputs |= {"index": index} if index else {}
        inputs |= {file.name: file.read_bytes() for file in repository.git_dir.glob("sharedindex.*")}
        out = self._run(repository, inputs, ours)
        new = self._read_result(out)
        prefix = self._prefix(repository)
        for name, why in (("staged", "what you have staged"), ("conflicts", "the commits of your branch")):
            for line in out[name].read_bytes().splitlines() if name in out else ():
                path = codecs.escape_decode(line[1:-1])[0] if line.startswith(b'"') else line
                plan.conflicts.setdefault(path.removeprefix(prefix), f"the run's commits conflict with {why}")
        if self.how == "diverged":
            plan.conflicts[b".git/" + ref] = "the run rewrote commits, and your branch has moved since"
        elif self.how == "elsewhere" and not self._end_branch:
            plan.left[b".git/HEAD"] = (
                f"the run ended on a commit that does not follow from the one it started on. {USE_BRANCH}"
            )
        if new != (ours or b""):
            plan.changes.git_moves += [
                GitMove(place, ref, ours, new),
                GitMove(self._own, INDEX, index, out["index"].read_bytes()),
            ]
        self._add_other_refs(repository, out, None)

    def commit_to_branch(self, name: str) -> None:
        """Plan a new branch with the runs' commits, and one more for the selected files that they left uncommitted."""
        plan, repository, ref = self._plan, self._repository, HEADS + os.fsencode(name)
        if repository is None:
            raise UsageError(f"--branch: {self._copy.project} is not in a git repository", hint="Leave out --branch")
        if (repository.common / "reftable").exists():
            raise UsageError(
                "--branch does not work with git's reftable format, which this repository uses",
                hint="Leave out --branch",
            )
        if not _is_valid(ref):
            raise UsageError(
                f'--branch: git does not allow "{name}" as the name of a branch', hint="Choose another name"
            )
        if taken := self._find_taken(ref):
            raise UsageError(
                f"--branch: the branch {os.fsdecode(taken[len(HEADS) :])} exists", hint="Choose another name"
            )
        if not plan.is_selected(b""):
            plan.left |= {b".git": f"its commits are {NOT_NAMED}"} if self._has_work() else {}
            self._end, self._moved = self._start, {}
        for path, change in self._work.unrecorded.items():
            if (
                change.author != "check"
                and (content := self._work.unrecorded_content(path))
                and content.kind != "folder"
            ):
                plan.left[self._work.ignored_top(path)] = "ignored, so it is not put on the branch"
        with self._failing():
            prefix, inputs = self._prefix(repository), {"message": b"Apply " + self._title(), "exclude": b""}
            with contextlib.suppress(OSError):
                inputs["exclude"] = read_file(repository.common / "info/exclude", limits.MAX_GIT_SETTINGS_BYTES)
            inputs["paths"] = b"".join(prefix + path + b"\0" for path in self._stage_files(repository))
            out = self._run(repository, inputs, None)
            for path in out["ignored"].read_bytes().split(b"\0"):
                if path.removeprefix(prefix) in plan.files:
                    plan.left[path.removeprefix(prefix)] = "git ignores it, so it is not put on the branch"
            plan.changes.git_moves.append(GitMove(self._common, ref, None, self._read_result(out)))
            self._add_other_refs(repository, out, ref)

    def _stage_files(self, repository: Repository) -> Iterator[bytes]:
        """Write the selected files for git to read, with the .gitignore files above them. Yield each one's path."""
        plan, work, prefix, tree = self._plan, self._work, self._prefix(repository), self._folder / "in/tree"
        contents = {path: work.content(path, version) for path, version in plan.files.items()}
        for path, content in list(contents.items()):
            if content and content.size > limits.MAX_COPIED_FILE_BYTES and path not in plan.only:
                plan.left[path] = (
                    "too large for a branch. To add it anyway, name it: supervisor apply RUN PATH --branch NAME"
                )
                del contents[path]
        yield from sorted(contents)
        staged = {prefix + path: content for path, content in contents.items() if content}
        folders = {folder for path in staged for folder in (b"", *parent_folders(path))}
        for rules in (os.path.join(folder, name) for folder in folders for name in (b".gitignore", b".gitattributes")):
            path = rules.removeprefix(prefix)
            if rules.startswith(prefix) and (content := work.content(path, work.judged.get(path))):
                staged.setdefault(rules, content)
            elif not rules.startswith(prefix) and (file := repository.root / os.fsdecode(rules)).is_file():
                staged[rules] = Content.of_bytes(read_file(file, limits.MAX_GIT_SETTINGS_BYTES), "file", 0o644)
        tree.mkdir(parents=True)
        with contextlib.closing(WorkspaceDisk(tree)) as disk:
            for path, content in staged.items():
                content.verify(work.store)
                write_with_folders(disk, path, content, work.store)

    def _add_other_refs(self, repository: Repository, out: dict[str, Path], new_branch: bytes | None) -> None:
        """Plan the refs that the user has not moved or checked out. None is ever deleted."""
        plan = self._plan
        contained = out["contained"].read_bytes().split() if "contained" in out and self.how != "elsewhere" else []
        worktrees = [self._common, *plan.disk.children(self._common + b"/worktrees")]
        checked_out = {GitFolder(plan.disk, folder).read(b"HEAD") for folder in worktrees}
        for name, (before, after) in self._other_refs().items():
            is_free = self._ours.read(name) == before and b"ref: " + name not in checked_out
            is_free &= before is not None or not self._find_taken(name)
            if any(_overlaps(name, move.name) for move in plan.changes.git_moves) and after in contained:
                continue
            if after is None:
                plan.skipped[b".git/" + name] = "the run deleted it"
            elif is_free and _is_valid(name) and not _overlaps(name, new_branch or b""):
                plan.changes.git_moves.append(GitMove(self._common, name, before, after))
            elif after not in contained:
                plan.left[b".git/" + name] = "your repository has changed it too, or has it checked out"
        if plan.changes.git_moves:
            self._add_objects(out)

    def _add_objects(self, out: dict[str, Path]) -> None:
        plan, work = self._plan, self._work
        found = {}
        for name, file in out.items():
            if name.startswith("pack-"):
                status = file.stat()
                content = Content("file", 0o444, status.st_size, None, status.st_mtime_ns, file=file)
                found[b"/objects/pack/" + os.fsencode(name)] = content
        for path in {path for record in work.records for path in record.left or ()}:
            is_lfs = re.fullmatch(re.escape(self._in_copy) + rb"(/lfs/objects/\w\w/\w\w/([0-9a-f]{64}))", path)
            if is_lfs and (stored := work.unrecorded_content(path)) and stored.file:
                found[is_lfs[1]] = replace(stored, sha256=is_lfs[2].decode())
        for path, content in found.items():
            if not plan.disk.status(self._common + path):
                plan.changes.moves.append(Move(self._common + path, None, content))

    def _find_taken(self, ref: bytes) -> bytes | None:
        return next((name for name, value in self._ours.read_refs().items() if value and _overlaps(name, ref)), None)

    def _prefix(self, repository: Repository) -> bytes:
        return b"".join(os.fsencode(part) + b"/" for part in self._copy.project.relative_to(repository.root).parts)

    def _title(self) -> bytes:
        name = name_text(self._work.last.start.data.name or "")
        return os.fsencode(f"the work of run {self._work.last.run}" + f" ({name})" * bool(name) + "\n")

    def _seen_blobs(self) -> Iterator[bytes]:
        """Yield the blobs of the staged and uncommitted files that the run began with, and then changed itself."""
        work, size = self._work, len(self._end) // 2
        with contextlib.suppress(ContentMissing):
            digests = self._moved.get(INDEX, ())
            indexes = [parse_items(INDEX, work.store.read(digest.decode()) if digest else None) for digest in digests]
            for key, entry in indexes[0].items() if indexes else ():
                if entry[40 : 40 + size] != indexes[1].get(key, b"")[40 : 40 + size]:
                    yield entry[40 : 40 + size].hex().encode()
        for path in work.work:
            if (old := work.base.get(path)) and old.stored and old.size <= limits.MAX_PATCHED_FILE_BYTES:
                with contextlib.suppress(ContentMissing):
                    blob = b"blob %d\0%s" % (old.size, work.store.read(old.sha256))
                    yield (
                        hashlib.new("sha256" if size > 20 else "sha1", blob, usedforsecurity=False).hexdigest().encode()
                    )

    @contextlib.contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except (GitFailed, ContentMissing) as error:
            self._plan.conflicts[b".git"] = f"git refused the run's work: {error}"

    def _read_result(self, out: dict[str, Path]) -> bytes:
        how, _, new = out["result"].read_bytes().strip().partition(b" ")
        self.how = how.decode()
        return new

    def _run(self, repository: Repository, inputs: dict[str, bytes], ours: bytes | None) -> dict[str, Path]:
        """Run the script, and return the files that it made."""
        objects, refs = self._copy.git_folder / "objects", self._other_refs()
        if real_path(objects) != objects:
            raise GitFailed("the copy's git folder has become a link")
        wanted = {name: after for name, (_, after) in refs.items() if after}
        known = [value for value in (ours, *self._ours.read_refs().values()) if value and b" " not in value]
        lists = {
            "wanted": [*filter(None, [self._end]), *wanted.values()],
            "branches": [value for name, value in wanted.items() if name.startswith(HEADS)],
            "known": known,
        }
        inputs |= {name: b"".join(value + b"\n" for value in values) for name, values in lists.items()}
        if (shallow := repository.common / "shallow").is_file():
            inputs["shallow"] = shallow.read_bytes()
        (given := self._folder / "in").mkdir(parents=True, exist_ok=True)
        for name, data in inputs.items():
            (given / name).write_bytes(data)

        our_objects = real_path(repository.common / "objects")
        backend = self._make_backend().with_paths(read=[given, objects, our_objects])
        settings = {key: value for key, value, _ in (*user_settings(), *repository.settings())}
        env = {
            "PATH": (backend.trusted_search_path("PATH") + ":/usr/bin:/bin").lstrip(":"),
            "IN": str(given),
            "OUR_OBJECTS": str(our_objects),
            "COPY_OBJECTS": str(objects),
            "FORMAT": "sha256" if settings.get("extensions.objectformat") == "sha256" else "",
            "START": self._start.decode(),
            "END": self._end.decode("ascii", "replace"),
            "OURS": (ours or b"").decode(),
            "SAME_BRANCH": "yes" if self._end_branch and b"HEAD" not in self._moved else "",
            "GIT_CONFIG_PARAMETERS": " ".join(f"'{setting}'" for setting in SETTINGS.split()),
            "GIT_NO_REPLACE_OBJECTS": "1",
        }
        for key, default in (("NAME", "supervisor"), ("EMAIL", "supervisor@localhost")):
            env[f"DEFAULT_{key}"] = settings.get(f"user.{key.lower()}") or default
            env |= {name: os.environ.get(name, "") for name in (f"GIT_AUTHOR_{key}", f"GIT_COMMITTER_{key}")}
        return _run_script(backend, env, self._folder)


def _run_script(backend: Backend, env: dict[str, str], folder: Path) -> dict[str, Path]:
    errors, files = bytearray(), {}
    with open(folder / "output", "w+b") as output:

        def keep(_: object, data: bytes) -> None:
            output.write(data)

        def keep_errors(_: object, data: bytes) -> None:
            errors[:] = (errors + data)[-4096:]

        script = Path(__file__).with_suffix(".sh").read_text()
        seconds = limits.MAX_APPLY_GIT_SECONDS
        ended = run_shell(backend, script, env, seconds, keep, lambda: None, read_only=True, keep_errors=keep_errors)
        if ended.status != 0:
            lines = [line for line in text.decode(bytes(errors)).splitlines() if "alternate" not in line]
            raise GitFailed(text.shorten("; ".join(lines[-2:]), 300) or "it did not finish")
        output.seek(0)
        while header := re.fullmatch(rb"(\w[\w.-]*) +(\d+)\n", output.readline(200)):
            files[header[1].decode()], size = (file := folder / f"out-{header[1].decode()}"), int(header[2])
            with open(file, "wb") as target:
                while block := output.read(min(size - target.tell(), limits.MIB)):
                    target.write(block)
    return files


def _is_valid(ref: bytes) -> bool:
    return is_valid_ref(ref, None) and not INVALID_REF.search(ref)


def _overlaps(one: bytes, other: bytes) -> bool:
    """Whether two refs cannot both exist."""
    return (one + b"/").startswith(other + b"/") or (other + b"/").startswith(one + b"/")
