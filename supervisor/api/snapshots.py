"""`supervisor snapshot`: comparing a project before and after an agent that cannot be wrapped. Nothing is signed."""

import json
import os
import stat
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from .. import limits, text
from ..backends import private_dirs
from ..backends.launcher import Backend
from ..console import ProgressBar, notice
from ..contract.execute import CheckExecutor, expand_on_disk
from ..contract.grading import PYTHON_RUNNERS, grade
from ..contract.probe import LIST_ONLY
from ..contract.results import Problem, TestResults, status_and_reason, void
from ..errors import UsageError
from ..fs import read_file, real_path, write_file
from ..gitignore import IgnoreRules, Patterns, exact_pattern
from ..journal.values import Json, format_timestamp
from ..recording import git
from ..runner.request import prepare
from ..runner.submission import Submission
from ..settings import Settings
from ..tree.disk import FileReplaced, SafeDisk, read_version
from ..tree.tree import Tree, Version

FORMAT = 1


class Snapshots:
    """The snapshots of the project `root`, kept as JSON files in the folder `out`."""

    def __init__(self, root: str, out: str, contract: str | None, settings: Settings) -> None:
        if not os.path.isdir(os.path.expanduser(root)):
            raise UsageError(f"--root: {root} is not a folder", hint="Give the project's folder.")
        options = {"contract": [] if contract is None else [contract]}
        self._request = request = prepare(Submission(["sh"], root, options=options), settings)
        self.root, self.out = request.workspace, Path(os.path.abspath(os.path.expanduser(out)))
        if self.root.is_relative_to(real_path(self.out)):
            raise UsageError(
                f"--out: {out} contains the whole project", hint="Give a separate folder for the snapshots."
            )
        if self.out.is_symlink() and real_path(self.out.parent).is_relative_to(self.root):
            raise UsageError(f"--out: {out} is a symbolic link, which the agent could have made", hint="Remove it.")
        self._check = None if contract is None else request.policy.contract.check[-1]
        self._backend = Backend(request.resolved, request.confinement, settings.landlock_abi, "snapshot")

    def take(self, phase: str) -> Json:
        """Hash the project's files, and write before.json or after.json."""
        earlier = self._load_snapshot("before") if phase == "after" and (self.out / "before.json").exists() else None
        record = self._request.policy.record
        rules = IgnoreRules(record.ignore, record.inputs)
        # As in a run, an environment that the agent has made is part of its work.
        for folder in earlier.get("environments", ()) if earlier else ():
            rules.add_virtualenv(os.fsencode(str(folder)))
        collected = self._collect_tests() if phase == "before" else None
        tree, unreadable = self._read_tree(rules, at_start=earlier is None)
        files = {
            os.fsdecode(path): {"sha256": version.sha256, "size": version.size, "kind": version.kind}
            for path, version in sorted(tree.files.items())
        }
        snapshot = {
            "format": FORMAT,
            "utc": format_timestamp(time.time_ns()),
            "root": str(self.root),
            "file_count": len(files),
            "files": files,
            "unreadable": unreadable,
            "tree": tree.digest(),
            "git": self._git_state(),
            "environments": sorted(map(os.fsdecode, rules.virtualenvs)),
            "contract": collected,
        }
        # Remove the results that were based on an earlier snapshot.
        for name in ("diff", "prove", *(["after"] if phase == "before" else [])):
            with suppress(OSError):
                (self.out / f"{name}.json").unlink()
        return self._save_json(phase, snapshot)

    def _read_tree(self, rules: IgnoreRules, *, at_start: bool) -> tuple[Tree, dict[str, str]]:
        tree, unreadable, out = Tree(), {}, real_path(self.out)
        excluded = Patterns([exact_pattern(str(out.relative_to(self.root)))] if out.is_relative_to(self.root) else [])
        with closing(SafeDisk(self.root)) as disk, closing(ProgressBar("reading the workspace")) as progress:
            walk = disk.walk(rules, at_start=at_start)
            listing = [(path, status) for path, status in walk if not excluded.match(path)]
            total, done = sum(status.st_size for _, status in listing if not isinstance(status, OSError)), 0
            for number, (path, status) in enumerate(listing):
                try:
                    if isinstance(status, OSError):
                        raise status
                    progress.update(number, len(listing), done := done + status.st_size, total)
                    if not stat.S_ISDIR(status.st_mode):
                        tree.set(path, read_version(disk, path, status, None).version)
                except (OSError, FileReplaced) as error:
                    unreadable[os.fsdecode(path)] = getattr(error, "strerror", "it was replaced while it was read")
        return tree, unreadable

    def _git_state(self) -> Json | None:
        if not git.in_repository(self._backend):
            return None
        state = git.read_git(self._backend, lambda: None)
        if state is None:
            notice("git is missing or cannot read this repository, so the snapshot does not record a commit.")
            return None
        out = os.fsencode(os.path.relpath(real_path(self.out), self.root)) + b"/"
        status = [os.fsdecode(line) for line in state.status if out not in line]
        return {"head": state.head, "dirty": bool(status), "status": status}

    def diff(self) -> Json:
        """Compare the two snapshots, and write diff.json."""
        before, after = self._load_snapshot("before"), self._load_snapshot("after")
        old, new = before["files"], after["files"]

        def was_readable(snapshot: Json, path: str) -> bool:
            return not any(not top or f"{path}/".startswith(f"{top}/") for top in snapshot.get("unreadable", ()))

        def differs(one: Json, other: Json) -> bool:
            return one["sha256"] != other["sha256"] or one.get("kind", other.get("kind")) != other.get("kind")

        kinds = {
            "added": sorted(path for path in new.keys() - old.keys() if was_readable(before, path)),
            "removed": sorted(path for path in old.keys() - new.keys() if was_readable(after, path)),
            "changed": sorted(path for path in old.keys() & new.keys() if differs(old[path], new[path])),
            "unreadable": sorted({*before.get("unreadable", ()), *after.get("unreadable", ())}),
        }
        return self._save_json("diff", kinds | {f"{kind}_count": len(paths) for kind, paths in kinds.items()})

    def prove(self) -> Json:
        """Take the second snapshot, compare, run the contract, and write prove.json."""
        collected = self._load_snapshot("before").get("contract")
        listed = self.take("after")["files"].items()
        files = {os.fsencode(path): Version(f["sha256"], f["size"], f["kind"], 0, False) for path, f in listed}
        diff = self.diff()
        contract = self._run_check(files, collected) if self._check else None
        return self._save_json("prove", {"utc": format_timestamp(time.time_ns()), "diff": diff, "contract": contract})

    def _make_executor(self) -> CheckExecutor:
        check, request = self._check, self._request
        assert check is not None
        request.environment.mask.add_inputs([], request.workspace, request.policy)
        request.home.create()
        caches = private_dirs.prepare(
            request.policy.sandbox, request.confinement, request.home.path, request.project, "checks"
        )
        backend, env = replace(self._backend, private=caches), request.environment.for_check(check)
        return CheckExecutor(check, backend, env, lambda: None)

    def _collect_tests(self) -> Json | None:
        """List the contract's Python tests without running them, each with whether it is marked skip or xfail."""
        if self._check is None:
            return None
        with closing(SafeDisk(self.root)) as disk:
            if not expand_on_disk(disk, self._check.run, self.root).programs & PYTHON_RUNNERS:
                return None
        results = self._make_executor().run({}, lambda *_: None, selection=LIST_ONLY).results
        if results is None:
            return None
        return {"cmd": self._masked_command, "tests": {test.id: bool(test.mark) for test in results.tests.values()}}

    @property
    def _masked_command(self) -> str:
        return str(self._request.environment.mask.mask_nested(self._check.run if self._check else ""))

    def _run_check(self, files: dict[bytes, Version], collected: Json | None) -> Json:
        executor, mask = self._make_executor(), self._request.environment.mask
        tails = bytearray(), bytearray()

        def keep(tail: bytearray, _: object, data: bytes) -> None:
            # Keep more than is shown, so that a secret is masked before it can be cut in two.
            tail[:] = (tail + data)[-16 * limits.MAX_CHECK_TAIL_BYTES :]

        run = executor.run(files, partial(keep, tails[0]), keep_errors=partial(keep, tails[1]))
        same_command = isinstance(collected, dict) and collected.get("cmd") == self._masked_command
        tests = collected.get("tests") if collected and same_command else None
        problems = grade(run, executor.check)
        if isinstance(tests, dict) and not (run.results and run.results.unloaded):
            problems += _compare_tests(tests, run.results or TestResults())
        status, reason = status_and_reason(problems)
        out, errors = (mask(bytes(tail))[-limits.MAX_CHECK_TAIL_BYTES :].decode(errors="replace") for tail in tails)
        return {
            "cmd": self._masked_command,
            "exit_code": run.code if run.code >= 0 else 128 - run.code,
            "stdout_tail": out,
            "stderr_tail": errors,
            "status": status,
            "reason": mask.mask_nested(reason),
            "tests": run.results.counts() if run.results else None,
        }

    def _load_snapshot(self, phase: str) -> Json:
        path, command = self.out / f"{phase}.json", f"supervisor snapshot {phase}"
        try:
            snapshot: Json = json.loads(text.decode(read_file(path, limits.MAX_SNAPSHOT_FILE_BYTES, follow=False)))
            names = [item["sha256"] for item in snapshot["files"].values()]
            names += [*snapshot.get("unreadable", ()), *snapshot.get("environments", ())]
            if not all(isinstance(name, str) for name in names):
                raise ValueError
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}", hint=f"Make it with: {command}") from None
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise UsageError(
                f"{path} is incomplete, or is not a snapshot", hint=f"Make it again with: {command}"
            ) from None
        if snapshot.get("root", str(self.root)) != str(self.root):
            notice(f"{path} is a snapshot of {snapshot['root']}, but --root is {self.root}.")
        return snapshot

    def _save_json(self, name: str, content: Json) -> Json:
        try:
            self.out.mkdir(parents=True, exist_ok=True)
            write_file(self.out / f"{name}.json", json.dumps(content, indent=2).encode() + b"\n", mode=0o666)
        except OSError as error:
            raise UsageError(
                f"cannot write to {self.out}: {error.strerror}", hint="Name another folder with --out."
            ) from None
        return content


def _compare_tests(had_skip_mark: dict[str, bool], results: TestResults) -> Iterator[Problem]:
    """Yield problems for vanished and newly skipped tests. Without the starting tree, no more can be compared."""
    present = {*results.tests, *results.test_files}
    if gone := [name for name in had_skip_mark if name not in present]:
        yield void("tests-vanished", f"{text.count(len(gone), 'test')} disappeared", gone)
    if skips := [t.id for t in results.tests.values() if t.is_skipped and t.mark and had_skip_mark.get(t.id) is False]:
        yield void("new-skip", f"{text.count(len(skips), 'test')} had no skip or xfail before", skips)
