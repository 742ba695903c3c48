"""Builds a run's request from its command, flags and policy, and refuses whatever can be found wrong in advance."""

import contextlib
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from .. import notify, text
from ..backends.access import Confinement, plan_confinement
from ..backends.launcher import Backend, SandboxCommand
from ..console import notice
from ..contract.contract import validate
from ..errors import UsageError
from ..fs import real_path
from ..gitignore import exact_pattern
from ..holds import nvml
from ..holds.lockfile import choose_lock_folder
from ..holds.request import HoldRequest, resolve_hold_request
from ..journal.chain import FORMAT
from ..journal.entries import QueueOrigin
from ..policy.environment import SandboxEnvironment
from ..policy.load import ResolvedPolicy, agent_warnings, flag_layer, merge_saved_layers, resolve_policy
from ..policy.models import gateway_notices
from ..policy.schema import Policy
from ..runs.lookup import find_run
from ..settings import Settings
from ..state_dir import StateDir
from ..verdict.sign import load_signing_key
from ..verdict.timestamp import check_url
from .retry import FLAGS_LAYER
from .submission import Submission

if TYPE_CHECKING:
    from ..copies.private import PrivateCopy


class SchedulerHooks:
    """Hooks with which a scheduler controls a run, such as to limit how many go at once. These do nothing."""

    def may_take_holds(self, available: bool) -> bool:
        """Return whether the run may take its holds. It is called at each poll, with whether they are available."""
        return available

    def on_holds_taken(self) -> None:
        """Called once the run has its holds."""

    def requeue(self, number: int) -> None:
        """Handle a stop signal that came before the run had its holds. If the job is requeued, do not return."""

    def max_grace_seconds(self) -> float | None:
        """Return how many seconds the agent may take to stop, if the scheduler's KILL is on its way."""
        return None

    def stop_reason(self) -> tuple[str, str] | None:
        """Return a reason code and a message, if it was the scheduler that stopped the run."""
        return None


@dataclass(frozen=True)
class Request:
    """Everything that a run needs in order to start on this host."""

    argv: Sequence[str]
    program: str
    project: Path  # The identity: the path in the journal, and the key of private folders and of `last`.
    workspace: Path  # The path at which the agent and the checks work. Only a copy that is not mounted has another.
    resolved: ResolvedPolicy
    environment: SandboxEnvironment
    confinement: Confinement
    settings: Settings
    lock_folder: Path
    hold_request: HoldRequest
    submission: Submission
    copy: "PrivateCopy | None" = None
    base: str | None = None  # With no agent: the commit that the working tree is judged against.
    run: str | None = None  # A job's id is chosen in advance.
    queued: QueueOrigin | None = None  # For a job: what started it, and since when it had waited.
    format: int = FORMAT  # A job is judged by the rules that held when it was queued.
    scheduler: SchedulerHooks = field(default_factory=SchedulerHooks)

    @property
    def policy(self) -> Policy:
        return self.resolved.policy

    @property
    def home(self) -> StateDir:
        return StateDir(self.settings.home)

    @property
    def policy_files(self) -> list[str]:
        """The patterns with which the workspace's files that were named with --policy are protected."""
        *layers, always = self.resolved.layers
        given = (layer for layer in layers if not (layer.preset or layer.from_repository))
        names = tuple(exact_pattern(os.path.basename(layer.source)) for layer in given if layer.source != FLAGS_LAYER)
        return [line for line in always.values.get("contract", {}).get("protect", ()) if line.endswith(names)]

    def in_copy(self, copy: "PrivateCopy") -> "Request":
        confinement = copy.confine(self.confinement)
        return replace(self, workspace=confinement.workspace, confinement=confinement, copy=copy)

    def with_program(self) -> "Request":
        """Find the program to execute. Raises UsageError if it cannot be executed."""
        name, search_path = self.argv[0], self.environment.for_agent().get("PATH", os.defpath)
        start = self.copy.root if self.copy and "/" in name else self.project
        return self if self.policy.sandbox.image else replace(self, program=find_program(name, start, search_path))

    @property
    def notices(self) -> list[str]:
        common = [*self.resolved.notices, *self.confinement.notices, *self.environment.notices()]
        if self.base:  # No agent runs.
            return common
        return [
            *common,
            *agent_warnings(self.policy.agent, self.argv),
            *gateway_notices(self.resolved, self.environment.upstreams, self.workspace),
        ]


def prepare(submission: Submission, settings: Settings) -> Request:
    """Resolve a submission on this host."""
    project, resolved = read_policy(submission)
    return build_request(find_predecessors(submission, StateDir(settings.home)), project, resolved, settings)


def read_policy(submission: Submission) -> tuple[Path, ResolvedPolicy]:
    """Return the project's path and its resolved policy: the part of a request that is the same on every host."""
    submission.validate()
    project = find_workspace(submission.directory)
    if submission.layers:
        resolved = merge_saved_layers(submission.layers)
    else:
        flags = flag_layer(dict(submission.options), project)
        resolved = resolve_policy(project, submission.argv[0], submission.policies, flags)
    notify.validate(resolved.policy, project)
    return project, resolved


def find_predecessors(submission: Submission, home: StateDir) -> Submission:
    """Return the submission with ids in `after`, since a name or "last" may later mean another run."""
    return replace(submission, after=list(dict.fromkeys(_find_predecessor(name, home) for name in submission.after)))


def _find_predecessor(name: str, home: StateDir) -> str:
    try:
        folder = find_run(name, home)
    except UsageError as error:
        raise UsageError(f"--after: {error.message}", hint=error.hint) from None
    if folder.path.parent != home.runs:
        raise UsageError(f"--after: {name} is not a run in {home.runs}", hint="To list the runs: supervisor ps --all")
    return folder.path.name


def build_request(submission: Submission, project: Path, resolved: ResolvedPolicy, settings: Settings) -> Request:
    """Build a request by resolving the holds, confinement, variables and program on this host."""
    argv, workspace = submission.argv, project
    lock_folder = choose_lock_folder(settings.lock_dir)
    holds = resolve_hold_request(resolved.policy.hold, lock_folder, os.environ)
    confinement = plan_confinement(resolved, workspace, settings.home, lock_folder, argv)
    if "code" not in resolved.policy.sandbox.waive:
        # With PYTHONPATH=. or the like, a later import of ours could load a module that the agent wrote.
        sys.path[:] = [entry for entry in sys.path if not confinement.can_write(Path(entry))]
    environment = SandboxEnvironment(resolved, os.environ, workspace)
    if submission.copy_number:
        environment.own = {"SUPERVISOR_COPY": str(submission.copy_number), "SUPERVISOR_COPIES": str(submission.copies)}
    request = Request(
        argv, argv[0], project, workspace, resolved, environment, confinement, settings, lock_folder, holds, submission
    )
    if submission.copy_root:
        from ..copies.private import PrivateCopy

        request = request.in_copy(PrivateCopy.open(Path(submission.copy_root)))
    # A job's script may be gone, and yet be put back when the job starts.
    return request if submission.manifest else request.with_program()


def create_copy(project: Path, resolved: ResolvedPolicy, settings: Settings) -> "PrivateCopy":
    """Copy a workspace. This needs no guard and no image, so it also works on a cluster's login node."""
    from ..copies.private import PrivateCopy

    sandbox = resolved.policy.sandbox.model_copy(
        update={"image": None, "backend": "workspace", "waive": ("code", "hide")}
    )
    resolved = replace(resolved, policy=resolved.policy.model_copy(update={"sandbox": sandbox}))
    confinement = plan_confinement(resolved, project, settings.home, choose_lock_folder(settings.lock_dir))
    return PrivateCopy.create(confinement, StateDir(settings.home))


@contextlib.contextmanager
def with_private_copy(submission: Submission, settings: Settings) -> Iterator[Submission]:
    """Make the copy that a submission asks for, unless it has one. It is removed again if no run comes of it."""
    if not submission.copy and not submission.copy_root:
        yield submission
        return
    from ..copies.private import PrivateCopy

    if submission.copy_root and os.path.isdir(submission.copy_root):
        yield submission
        return
    if submission.copy_root:
        notice(f"the private copy of run {submission.retry_of} is gone, so this run starts from the workspace")
    if not submission.copy:
        yield replace(submission, copy_root=None)
        return
    copy = create_copy(*read_policy(submission), settings)
    try:
        yield replace(submission, copy_root=str(copy.root))
    except BaseException:
        if not PrivateCopy.open(copy.root).record.runs:
            copy.remove(StateDir(settings.home))
        raise


def missing_gpu_notices(request: Request) -> list[str]:
    """Return what a job's submitter must be told if the job will see none of this machine's GPUs."""
    if request.hold_request.gpus or not (count := nvml.gpu_count()):
        return []
    are = "GPU is" if count == 1 else f"{text.count(count, 'GPU')} are"
    return [f"this machine's {are} hidden from the job, so it will run on the CPU. To use one, add --gpus 1"]


def find_workspace(directory: str | None) -> Path:
    try:
        workspace = real_path(os.path.expanduser(directory or "."))
        os.close(os.open(workspace / ".", os.O_RDONLY | os.O_DIRECTORY))
    except OSError as error:
        shown = directory or "the current folder"
        raise UsageError(f"cannot work in {shown}: {error.strerror}", hint="Name a project's folder with -C.") from None
    return workspace


def preflight(request: Request) -> None:
    """Set up a run's guards without executing anything, so that a job that cannot start is refused when submitted."""
    validate(request.policy, request.confinement)
    if url := request.policy.anchor.url:
        check_url(url, "anchor.url")
    request.home.create()
    load_signing_key(request.home)
    backend = Backend(request.resolved, request.confinement, request.settings.landlock_abi, "rehearsal")
    with open(os.devnull, "r+b") as null:
        command = SandboxCommand(request.argv, request.program, {}, (null.fileno(),) * 3)
        with backend.launch(command, lambda: None):
            pass  # The guards are now set up and checked. Without `start`, the command is never executed.


def find_program(name: str, workspace: Path, search_path: str) -> str:
    """Return the path to execute, as a shell would find it from the workspace, or raise an error that says why not."""
    folders = [str(workspace / folder) for folder in search_path.split(":")]
    program = name if "/" in name else shutil.which(name, path=":".join(folders))
    if program is None:
        raise _command_not_found(name, workspace, folders)
    path = workspace / program
    if not os.path.exists(path):
        nearby = [os.path.join(os.path.dirname(name), other) for other in _names_in(str(path.parent))]
        guess = text.did_you_mean(name, nearby)
        hint = None if guess else f"A relative path starts from {workspace}."
        raise UsageError(f'there is no file "{text.shorten(name, 200)}"{guess}', hint=hint)
    if not path.is_file():
        raise UsageError(
            f'"{name}" is not a program', hint=f"To work in a folder, use -C {name} before the two dashes."
        )
    if not os.access(path, os.X_OK):
        raise UsageError(f'"{name}" is not executable', hint=f"Run: chmod +x {name}")
    _check_interpreter(path, name, workspace)
    return program


def _command_not_found(name: str, workspace: Path, folders: list[str]) -> UsageError:
    message = f'there is no command "{text.shorten(name, 80)}"'
    if name.startswith("-"):
        return UsageError(message, hint="Supervisor's own flags go before the two dashes.")
    if name.partition("=")[0].isidentifier() and "=" in name:
        return UsageError(message, hint="To set a variable, use --env NAME=VALUE before the two dashes.")
    if " " in name:
        return UsageError(message, hint="Give the command and its arguments as separate words, or use: sh -c '...'")
    if os.path.isfile(workspace / name):
        return UsageError(f'{message} on PATH; did you mean "./{name}"?')
    known = [other for folder in folders for other in _names_in(folder)]
    # Among thousands of programs, one is always somewhat alike.
    guess = text.did_you_mean(name, known, likeness=0.8)
    return UsageError(f"{message} on PATH{guess}", hint=None if guess else "Install it, or give its path.")


def _names_in(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def _check_interpreter(path: Path, name: str, workspace: Path) -> None:
    try:
        with open(path, "rb") as file:
            first = file.readline(256)
    except OSError:
        return  # An execute-only program.
    if first.startswith(b"\xef\xbb\xbf#!"):
        raise UsageError(
            f'"{name}" starts with a byte order mark (BOM), which hides its #! line',
            hint="Save it as UTF-8 without one.",
        )
    if first.startswith(b"#!") and first.endswith(b"\r\n"):
        raise UsageError(f"\"{name}\" has Windows line ends, which Linux cannot run. Use: sed -i 's/\\r$//' {name}")
    words = first[2:].split() if first.startswith(b"#!") else []
    if words and not os.path.exists(workspace / os.fsdecode(words[0])):
        raise UsageError(
            f'"{name}" names the interpreter {os.fsdecode(words[0])}, which is missing', hint="Fix its #! line."
        )
