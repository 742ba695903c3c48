"""Starts runs, for the command line and for Python: here, through the daemon or on Slurm, or with no agent."""

import contextlib
import itertools
import os
import pickle
import shlex
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from inspect import Parameter, Signature
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args, overload

from .. import console, text
from ..contract.contract import validate
from ..errors import Stopped, SupervisorError, UsageError
from ..fs import memory_file
from ..gitignore import gitignore_rules
from ..holds.detached import without_hold
from ..install import python_command
from ..outcome.rules import judge
from ..policy.schema import FlaggedKey, flagged_keys
from ..policy.types import PathText, Texts
from ..runner.request import build_request, prepare, read_policy, with_private_copy
from ..runner.retry import rebuild
from ..runner.run import judge_working_tree, supervise
from ..runner.session import Run
from ..runner.submission import Submission
from ..runner.terminal import STOP_SIGNALS
from ..runner.wait import wait_until_ended
from ..runs.lookup import read_facts
from ..settings import Settings, load_settings
from ..state_dir import RunFolder, StateDir
from ..store.reader import CHUNK_BYTES
from ..tree.index import parent_folders
from ..tree.tree import Version
from ..verdict.report import run_json

if TYPE_CHECKING:
    from ..verdict.commit import Commit

GIT_MODES = {"file": 0o644, "exec": 0o755, "link": 0o777}


def dispatch(submission: Submission, settings: Settings) -> Run | str:
    """Carry out a run in this process and return it sealed, or submit it to Slurm or the daemon and return its id."""
    with with_private_copy(submission, settings) as prepared:
        return _start(prepared, settings)


def dispatch_group(submission: Submission, settings: Settings) -> Iterator[RunFolder]:
    """Start the runs of `--copies`. Yield each once it is queued or, in the foreground, once all are sealed."""
    from ..runner.group import group_members  # Other runs do not pay for this import.

    home = StateDir(settings.home)
    with group_members(submission, settings) as members:
        if not submission.is_job:
            first = prepare(members[0], settings)  # A mistake is then reported once, and not by every run.
            validate(first.policy, first.confinement)
            yield from _run_side_by_side(members)
            return
        with console.without_repeats():
            for member in members:
                yield home.run(str(_start(member, settings)))
        group = shlex.quote(members[0].group or "")
        console.notice(f"queued {text.count(len(members), 'run')}", hint=f"To list them: supervisor ps --group {group}")


def _run_side_by_side(members: Sequence[Submission]) -> Iterator[RunFolder]:
    """Carry out each run in a process of its own. Yield those that were sealed, then raise the first error, if any."""
    from ..runner.parallel import forward_signals, own_input, relay

    processes: list[subprocess.Popen[bytes]] = []
    with contextlib.ExitStack() as stack:
        received, children = stack.enter_context(forward_signals(processes)), []
        for member in itertools.takewhile(lambda _: set(received).isdisjoint(STOP_SIGNALS), members):
            with own_input() as stdin:
                streams = {"stdin": stdin, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
                children.append(stack.enter_context(_ChildRun(member, **streams)))
            processes.append(children[-1].process)
        relay(processes)
        replies = [child.reply() for child in children]
    yield from (reply for reply in replies if isinstance(reply, RunFolder))
    if errors := [reply for reply in replies if isinstance(reply, SupervisorError)]:
        raise errors[0]
    if len(replies) < len(members):
        raise Stopped("stopped before every run had started")


def _start(submission: Submission, settings: Settings) -> Run | str:
    if submission.on == "slurm":
        from ..runner.slurm.jobs import submit as submit_to_slurm

        return submit_to_slurm(submission, settings)
    if submission.detach:
        from ..daemon.client import submit
        from ..runner.holds import warn_of_neighbours

        _replace_environ(without_hold(os.environ))  # A job cannot use this shell's hold, so it may take any card.
        warn_of_neighbours(request := prepare(submission, settings))
        return submit(request)
    return supervise(prepare(submission, settings))


def resume_submission(folder: RunFolder, home: StateDir, *, checks_only: bool = False) -> Submission:
    """Return an ended run's submission, and give this process the variables and umask that the run had."""
    retry = rebuild(folder, home, checks_only=checks_only)
    _replace_environ(retry.environ)
    os.umask(retry.umask)
    return retry.submission


def _replace_environ(variables: Mapping[str, str]) -> None:
    os.environ.clear()
    os.environ.update(variables)


@dataclass(frozen=True)
class Result:
    """A sealed run, or a job just queued. `report` is what `show --json` prints. As a path, it is the run's folder."""

    run: str
    outcome: str
    exit_code: int
    path: Path
    report: dict[str, Any]

    @property
    def passed(self) -> bool:
        return self.outcome == "passed"

    def wait(self) -> "Result":
        """Wait for a job that was queued with `detach`, and return its sealed run."""
        wait_until_ended(folder := RunFolder(self.path), StateDir(self.path.parent.parent))
        return _read_result(folder)

    def __fspath__(self) -> str:
        return str(self.path)


@overload
def run(argv: Sequence[PathText], *, copies: int, **options: Any) -> list[Result]: ...
@overload
def run(argv: Sequence[PathText], *, copies: None = None, **options: Any) -> Result: ...
def run(
    argv: Sequence[PathText],
    *,
    workspace: PathText | None = None,
    policy: Texts = (),
    detach: bool = False,
    after: Texts | None = (),
    on: Literal["slurm"] | None = None,
    name: str | None = None,
    group: str | None = None,
    priority: int = 0,
    copy: bool = False,
    tty: bool = False,
    copies: int | None = None,
    live: bool = False,
    **options: Any,
) -> Result | list[Result]:
    """Run an agent under guard, as `supervisor run` does. Each keyword is a flag, and `workspace` is `-C`.

    A `Result` is returned for every outcome. `UsageError` is raised only if no run could be opened at all.
    With `copies`, a list is returned, in the order of the runs' numbers.
    """
    flagged = flagged_keys()
    if unknown := [key for key in options if key not in flagged]:
        raise TypeError(f"run() got an unexpected keyword argument {unknown[0]!r}")
    if isinstance(argv, str | bytes):
        raise UsageError('argv must be a list of words, such as ["sh", "-c", "make"], not one string.')
    if on not in (None, "slurm"):
        raise UsageError(f'on: "{on}" is not known', hint='Choose "slurm", or leave it out.')
    arguments = _to_string_list(argv)
    if any("\0" in word for word in arguments):
        raise UsageError("an argument contains a NUL character, which cannot be passed to a command", hint="Remove it.")
    options = {key: _to_flag_value(value, _keyword_annotation(flagged[key])) for key, value in options.items()}
    submission = Submission(
        arguments,
        None if workspace is None else os.fspath(workspace),
        _to_string_list(policy),
        options,
        after=_to_string_list(after or ()),
        name=name,
        group=group,
        priority=priority,
        copy=copy,
        copies=copies,
        live=live,
        detach=detach,
        on=on,
        tty=tty,
    )
    with _ChildRun(submission) as child:
        reply = child.reply()
    if isinstance(reply, SupervisorError):
        raise reply
    read = _queued_result if submission.is_job else _read_result
    return [read(folder) for folder in reply] if isinstance(reply, list) else read(reply)


def _queued_result(folder: RunFolder) -> Result:
    return Result(folder.path.name, "queued", 0, folder.path, {"run": folder.path.name, "state": "queued"})


def _keyword_annotation(key: FlaggedKey) -> Any:
    return key.flag.python_type or {(): Texts, False: bool, None: str | None}[key.unset]


def _to_flag_value(value: Any, annotation: Any) -> Any:
    """Turn the mapping, paths or single item that a keyword's annotation allows into what its flag would give."""
    allowed = get_args(annotation)
    if Mapping[str, str] in allowed and isinstance(value, Mapping):
        return [f"{name}={item}" for name, item in value.items()]
    if Sequence[PathText] in allowed:
        return _to_string_list(value)
    return os.fspath(value) if value and os.PathLike[str] in allowed else value


def _public_signature() -> Signature:
    """Return the signature of `run` with the policy's keywords in place of `**options`, for help() and notebooks."""
    signature = Signature.from_callable(run)
    argv, workspace, policy, *rest, _ = signature.parameters.values()
    keywords = [
        Parameter(name, Parameter.KEYWORD_ONLY, default=key.unset, annotation=_keyword_annotation(key))
        for name, key in flagged_keys().items()
    ]
    return signature.replace(parameters=[argv, workspace, policy, *keywords, *rest])


vars(run)["__signature__"] = _public_signature()


def _read_result(folder: RunFolder) -> Result:
    facts = read_facts(folder)
    if facts.end is None:
        raise SupervisorError(f"run {facts.run} has no verdict, and no process on this host is going to write one")
    judgement = judge(facts)
    return Result(facts.run, judgement.outcome, judgement.exit_code, folder.path, run_json(facts, "done", folder))


def _to_string_list(value: Texts) -> list[str]:
    return [os.fspath(item) for item in ([value] if isinstance(value, str | os.PathLike) else value)]


Reply = RunFolder | list[RunFolder] | SupervisorError


class _ChildRun:
    """Dispatches a submission in a new Python process. Leaving its block waits for it; an error first stops it.

    A run needs its own process: it takes over signals and the terminal, and must not import from the workspace.
    """

    def __init__(self, submission: Submission, **streams: Any) -> None:
        workspace = Path(os.path.expanduser(submission.directory or "."))
        command = python_command("supervisor.api.run", workspace=workspace)
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
        self._socket, theirs = socket.socketpair()
        with theirs, memory_file(pickle.dumps(submission)) as request:
            fds = [request.fileno(), theirs.fileno()]
            # Until the child can handle a Ctrl-C, that would end it with a traceback.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            try:
                self.process: subprocess.Popen[bytes] = subprocess.Popen(
                    [*command, *map(str, fds)], pass_fds=fds, **streams
                )
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def reply(self) -> Reply:
        try:
            with self._socket.makefile("rb") as channel:
                reply: Reply = pickle.load(channel)
        except (EOFError, ConnectionError):
            return SupervisorError(
                f"the run's process ended with status {self.process.wait()} before it wrote the verdict"
            )
        return reply

    def __enter__(self) -> "_ChildRun":
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        with self._socket, self.process:
            if error:
                self.process.terminate()
                self.process.wait()


def _child_main(request_fd: int, reply_fd: int) -> None:
    """Read a submission, dispatch it, and send back the folder of each run, or the error."""
    with open(request_fd, "rb") as request:
        submission: Submission = pickle.load(request)
    with socket.socket(fileno=reply_fd) as parent:
        parent.set_inheritable(False)
        reply: Reply
        try:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
            settings = load_settings()
            console.configure_log(settings.log)
            if submission.copies is not None and submission.copy_number is None:
                reply = list(dispatch_group(submission, settings))
            else:
                started = dispatch(submission, settings)
                reply = StateDir(settings.home).run(started) if isinstance(started, str) else started.folder
        except SupervisorError as error:
            reply = error
        except KeyboardInterrupt:
            reply = Stopped("stopped before the run had started")
        with contextlib.suppress(ConnectionError):
            parent.sendall(pickle.dumps(reply))


def check(
    base: str, directory: str | None, policies: Sequence[str], options: dict[str, Any], settings: Settings
) -> Run:
    """Run the contract as if an agent had changed the revision `base` into the working tree. Return the sealed run."""
    from .verify import open_commit  # Slow to import, and other runs do not need it.

    project, resolved = read_policy(submission := Submission(["sh"], directory, policies, options))
    contract = resolved.policy.contract
    if not contract.check:
        raise UsageError("there is nothing to check", hint='Name the command, as in: --contract "pytest -q"')
    if contract.artifacts or contract.metric:
        console.notice("the policy's artifacts and metrics are not checked, because no agent runs")
        contract = contract.model_copy(update={"artifacts": (), "metric": ()})
        resolved = replace(resolved, policy=resolved.policy.model_copy(update={"contract": contract}))
    request = build_request(submission, project, resolved, settings)
    with (
        open_commit(base, project, settings, "--base") as commit,
        open_commit("HEAD", project, settings, "check") as head,
    ):
        request = replace(request, argv=["supervisor", "check", "--base", base], base=commit.id)
        return judge_working_tree(request, lambda run: _starting_tree(commit, head, run))


def _starting_tree(base: "Commit", head: "Commit", run: Run) -> dict[bytes, Version]:
    """Return the base's files, stored, and with them what git does not track: build output and submodules."""
    index, submodules = run.recorder.index, {*base.submodules, *head.submodules}
    # Use the base's ignore rules, so that a change cannot hide a new file by ignoring it.
    ignored = gitignore_rules(base.gitignores)
    files = {
        path: version
        for path, version in index.tree.files.items()
        if path not in head.tree.files
        if ignored.match(base.prefix + path) or not submodules.isdisjoint(parent_folders(path))
    }
    for path, version in base.tree.files.items():
        present = index.tree.files.get(path)
        if present and present.kind == version.kind and present.sha256 in (version.sha256, base.pointers.get(path)):
            files[path] = present
        elif not index.ignore_rules.ignores_file(path):
            run.check_cancelled()
            stored = index.should_store(path, version.size) and _store_file(base, path, run)
            mode = present.mode if present and present.kind == version.kind else GIT_MODES[version.kind]
            files[path] = version._replace(mode=mode, stored=stored)
    return files


def _store_file(commit: "Commit", path: bytes, run: Run) -> bool:
    """Copy a file from a commit into the run's store, and return whether it was stored."""
    chunks = commit.chunks(path, CHUNK_BYTES)
    is_small = commit.tree.files[path].size <= CHUNK_BYTES
    return (run.store.put(b"".join(chunks)) if is_small else run.store.put_chunks(chunks))[1]


if __name__ == "__main__":
    _child_main(int(sys.argv[1]), int(sys.argv[2]))
