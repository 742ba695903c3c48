"""Runs the agent: one attempt, from its launch until its last process has gone."""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path

from msgspec import UNSET

from .. import limits, text
from ..backends import private_dirs, resource_limits
from ..backends.access import Confinement
from ..backends.docker import DockerImage
from ..backends.home.plan import workspace_editables
from ..backends.launcher import Backend, SandboxCommand
from ..backends.sandbox import POLL_SECONDS, Sandbox
from ..console import notice
from ..fs import is_within, real_path, scan_folder
from ..gitignore import Patterns
from ..journal import entries
from ..journal.values import to_journal_value, to_name
from ..recording.denials import DenialRecorder
from ..recording.observer import Observer, SamplingObserver
from ..recording.output import OutputLog
from ..recording.trace import TracingObserver
from ..recording.usage import UsageSampler
from ..tree.index import TreeIndex, parent_folders
from .attempts import Attempt
from .give_up import HOW_TO_GIVE_UP, read_reason
from .instructions import with_instructions
from .session import Run
from .temp_files import FEEDBACK_FILE, GIVE_UP_FILE, INSTRUCTIONS_FILE, prepare_attempt
from .terminal import Streams

# The exit statuses of a program that Ctrl-C or Ctrl-\ has ended.
INTERRUPTED = (-signal.SIGINT, 128 + signal.SIGINT, -signal.SIGQUIT, 128 + signal.SIGQUIT)
MAX_NAMED_LINKS = 3
CLOCK_TICK_NS = 20_000_000  # A file's times come from a coarser clock.


def run_agent(run: Run, backend: Backend, attempt: Attempt) -> None:
    """Run one attempt in a sandbox, and record it until the last of its processes has gone."""
    request, signals, output = run.request, run.signals, attempt.output
    backend = _agent_backend(run, backend)
    if attempt.number == 1:
        _warn_of_hidden_links(run, backend.confinement)
        _warn_of_unmatched(request.resolved.written_by_user("contract", "protect"), run.recorder.index)
    began_ns, output_before = time.time_ns() - CLOCK_TICK_NS, output.size
    temp_link = prepare_attempt(run.folder, attempt.number)
    with ExitStack() as stack:
        stack.enter_context(private_dirs.sync_logins(backend.private.logins))
        with closing(Streams(output, signals, run.folder if request.submission.tty else None)) as streams:
            run.output_pumps += streams.pumps
            command = _agent_command(run, backend, streams, attempt, temp_link)
            with backend.launch(command, run.check_cancelled) as sandbox:
                streams.close_agent_ends()
                if attempt.number == 1:
                    _warn_of_unkeepable(run, sandbox)
                observer = stack.enter_context(closing(_start_recording(run, sandbox, output)))
                if streams.terminal:
                    streams.terminal.start()
                with closing(UsageSampler(run.journal, sandbox, request.workspace, backend.gpus)):
                    sandbox.start(request.policy.limits.timeout)
                    run.log("agent.started", attempt=attempt.number)
                    stopped = _event_loop(run, sandbox, observer, streams, output)

        if streams.terminal and streams.terminal.interrupted and sandbox.status in INTERRUPTED:
            signals.receive(signal.SIGINT)
            signals.key_withheld = streams.terminal.key_withheld
            stopped = True
        signals.stops_deferred = run.agent_ran = True
        denials = DenialRecorder(run.recorder, backend.confinement)
        denials.record_stray_files(backend.private.home, began_ns)
        ended, why = ("stopped", None) if stopped else sandbox.ended_by or run.limit_reached or ("exit", None)
        status, watch = entries.ExitStatus.from_returncode(sandbox.status), run.recorder.agent_detector
        data = entries.AgentExit(
            code=status.code,
            signal=status.signal,
            ended=ended,
            why=why,
            attempt=attempt.number,
            output=output.close(),
            coding_agent=watch.name,
            logs=[*watch.logs],
        )
        if reason := read_reason(temp_link, output, output_before):
            masked = request.environment.mask.mask_nested(reason)
            data.gave_up = text.shorten(" ".join(masked.split()), limits.MAX_GIVE_UP_CHARACTERS)
        try:
            observer.finish()
        finally:
            step = run.journal.append(data)
    denials.record_errors_in(output.path, backend.private.home, is_traced=not sandbox.why_untraced)
    run.recorder.denied_paths.clear()  # A check that is refused the same thing gets an entry of its own.
    run.recorder.record_leftovers("the agent" if watch.name else "the job", sandbox.leftovers, step)


def _agent_backend(run: Run, backend: Backend) -> Backend:
    """Adapt the checks' back end to the agent: its private folders, the protected paths and the model gateway."""
    request, policy, index, traffic = run.request, run.request.policy, run.recorder.index, run.recorder.traffic
    # Only the outermost paths that exist are mounted read-only. A change to any other is detected afterwards.
    patterns = Patterns([*policy.record.inputs, *policy.contract.protect])
    folders = {path for path in index.folders if path and patterns.match(path, folder=True)}
    paths = [*folders, *filter(patterns.match, index.tree.files)]
    protected = [index.disk.root / os.fsdecode(path) for path in paths if folders.isdisjoint(parent_folders(path))]
    # A checkout has to be able to change the settings that git tracks.
    settings = (real_path(request.workspace / name) for name in policy.sandbox.hooks)
    tracked = run.recorder.hooks.tracked_settings
    protected += [top for top in settings if not any(is_within(path, [top]) for path in tracked)]
    state, upstreams = request.home.path, request.environment.upstreams
    private = private_dirs.prepare(
        policy.sandbox, backend.confinement, state, request.project, "agent", (), upstreams, run.slot
    )
    backend = replace(backend, private=private).with_paths(protect=protected)
    if policy.network.mode != "allow-list" and not request.environment.upstreams:
        return backend
    from ..gateway.budget import ModelBudget
    from ..gateway.server import Egress, ModelGatewayConfig

    run.model_budget = run.model_budget or ModelBudget(policy, run.reach_limit)
    models = ModelGatewayConfig(request.environment.upstreams, run.model_budget, traffic.calls.begin)
    return replace(backend, egress=Egress(policy, traffic.queue_event, models, traffic.direct.own_listeners))


def _warn_of_hidden_links(run: Run, confinement: Confinement) -> None:
    """Name the workspace's symlinks and editable installs that lead into a home. A repository could bring them."""
    workspace, files = run.request.workspace, run.recorder.index.tree.files
    links = {workspace / os.fsdecode(path) for path, version in files.items() if version.kind == "link"}
    links |= {Path(entry.path) for entry in scan_folder(workspace) if entry.is_symlink()}  # Ignored ones too.
    links |= {*workspace.glob("*venv/bin/python")}
    hidden = [link for link in sorted(links) if link.exists() and confinement.home.is_hidden(real_path(link))]
    for link in hidden[:MAX_NAMED_LINKS]:
        target = real_path(link)
        grant = target.parent.parent if link.name == "python" else target
        advice = "" if is_within(target, confinement.denied) else f" To allow it, add --allow-read {text.path(grant)}"
        notice(f"{link.relative_to(workspace)} is a link to {text.path(target)}, which is hidden from the run.{advice}")
    sources = map(real_path, workspace_editables(workspace))
    for source in islice(filter(confinement.home.is_hidden, sources), MAX_NAMED_LINKS):
        advice = f"To allow it, add --allow-read {text.path(source)}"
        notice(
            f"a package is installed in editable mode from {text.path(source)}, which is hidden from the run",
            hint=f"{advice}",
        )
    if len(hidden) > MAX_NAMED_LINKS:
        notice(f"{len(hidden) - MAX_NAMED_LINKS:,} more links in the workspace lead to hidden paths.")


def _warn_of_unkeepable(run: Run, sandbox: Sandbox) -> None:
    policy, files = run.request.policy, run.recorder.index.tree.files
    protected = Patterns([*policy.record.inputs, *policy.contract.protect])
    unstored = [path for path, version in files.items() if not version.stored and not protected.match(path)]
    is_watched = bool(sandbox.watch) or not sandbox.why_untraced
    run.recorder.originals.warn_of_unkeepable(unstored, run.request.home.path, watched=is_watched)


def _warn_of_unmatched(lines: list[str], index: TreeIndex) -> None:
    """Warn of each protected pattern that matches nothing, since a mistyped one would silently protect nothing."""
    for line in lines:
        pattern = Patterns([line])
        in_folders = (pattern.match(path, folder=True) for path in index.folders if path)
        if not line.startswith("!") and not any(in_folders) and not any(map(pattern.match, index.tree.files)):
            notice(
                f'the protected pattern "{line}" matches no file yet',
                hint="If it should match one, check its spelling.",
            )


def _agent_command(run: Run, backend: Backend, streams: Streams, attempt: Attempt, temp_link: Path) -> SandboxCommand:
    request, terminal, confinement = run.request, streams.terminal, backend.confinement
    monitors: list[resource_limits.LimitMonitor] = []  # For the limits that do not apply to the checks.
    if disk_free := request.policy.limits.disk_free:
        others = [confinement.scratch_root, *confinement.writable]
        monitors.append(resource_limits.disk_monitor(disk_free, [request.workspace, run.folder.path], others))
    if idle := request.policy.limits.idle:
        monitors.append(
            resource_limits.IdleMonitor(idle, lambda: (attempt.output.size, run.recorder.changes), backend.gpus)
        )
    instructions = attempt.feedback or f"{HOW_TO_GIVE_UP}\n".encode()
    variables = {"SUPERVISOR_INSTRUCTIONS": INSTRUCTIONS_FILE, "SUPERVISOR_GIVE_UP": GIVE_UP_FILE}
    files = {INSTRUCTIONS_FILE: instructions}
    if attempt.feedback:
        variables["SUPERVISOR_FEEDBACK"], files[FEEDBACK_FILE] = FEEDBACK_FILE, attempt.feedback
    argv = [request.argv[0], *request.policy.agent.arguments, *request.argv[1:]]
    if request.policy.agent.instruct is not False:
        argv = with_instructions(argv, instructions.decode(errors="replace").strip())
    return SandboxCommand(
        argv,
        request.program,
        request.environment.for_agent(tty=request.submission.tty) | {"SUPERVISOR_ATTEMPT": str(attempt.number)},
        streams.stdio,
        temp_variables=variables,
        temp_files=files,
        temp_link=temp_link,
        monitors=monitors,
        trace=request.policy.record.recorder == "trace",
        terminal=terminal.slave if terminal else None,
        foreground=bool(terminal and terminal.starts_attached),
        output_fds=attempt.output.watch(streams.pumps),
    )


def _start_recording(run: Run, sandbox: Sandbox, output: OutputLog) -> Observer:
    """Record the sandbox's start, and return an observer that traces its commands or, failing that, samples them."""
    _record_sandbox_start(run, sandbox, "sample" if sandbox.why_untraced else "trace")
    if sandbox.why_untraced:
        tracing_wanted = run.request.policy.record.recorder == "trace"
        why = sandbox.why_untraced if tracing_wanted else "the policy turns tracing off"
        run.recorder.record_gap("commands", f"{why}, so commands were sampled: short ones may be missing")
        if tracing_wanted:
            notice(
                f"{why}, so commands will be sampled. Short ones may be missed, but the final state of the files is "
                "recorded exactly."
            )
    run.journal.sync()  # The agent must not start before its start is on disk.
    if sandbox.why_untraced:
        return SamplingObserver(run.recorder, sandbox, output, run.request.argv)
    return TracingObserver(run.recorder, sandbox, output)


def record_guards(run: Run, backend: Backend) -> None:
    """Record the guards that the checks will have, for a run with no agent. The command is never executed."""
    with open(os.devnull, "r+b") as null:
        command = SandboxCommand(["sh"], "/bin/sh", {}, (null.fileno(),) * 3)
        with backend.launch(command, run.check_cancelled) as sandbox:
            _record_sandbox_start(run, sandbox, None)


def _record_sandbox_start(run: Run, sandbox: Sandbox, recorder: str | None) -> None:
    policy, environment = run.request.policy, run.request.environment
    active, image = sandbox.active_guards, sandbox.confinement.container
    mask = environment.mask.mask_nested
    models = [
        entries.ServedModel(
            api=upstream.api, url=mask(upstream.url), variable=upstream.variables[0], key=bool(upstream.keys)
        )
        for upstream in environment.upstreams
    ]
    data = entries.SandboxStart(
        backend=policy.sandbox.backend,
        guards=list(active.guards),
        unguarded=list(active.unguarded),
        landlock_abi=active.landlock_abi,
        image=entries.SandboxImage(image.name, image.id, [*image.digests]) if isinstance(image, DockerImage) else None,
        writable=to_journal_value(sandbox.confinement.writable),
        recorder=recorder,
        world=None if sandbox.world is None else to_name(sandbox.world),
        network="open" if "network" in active.unguarded else policy.network.mode,
        models=models if policy.record.models else None,
        typed=to_journal_value(run.typed_paths) if run.typed_paths else UNSET,
    )
    run.journal.append(data)
    if not run.agent_ran:
        unguarded = f"; unguarded: {', '.join(active.unguarded)}" if active.unguarded else ""
        guarded = f"in a sandbox ({', '.join(active.guards)})" if active.guards else "with no sandbox"
        notice(f"run {run.id} started {guarded}{unguarded}")


def _event_loop(run: Run, sandbox: Sandbox, observer: Observer, streams: Streams, output: OutputLog) -> bool:
    """Handle events, signals and keys until the sandbox has finished. Return whether the user ended the agent."""
    signals, terminal = run.signals, streams.terminal
    limit_reported = stopped_by_user = False
    forced: bool | None = None  # Whether the last stop that was passed on was a forced one.
    while not sandbox.finished:
        ready = sandbox.channel.wait(POLL_SECONDS, [signals.wakeup_fd, *(terminal.input_fds if terminal else ())])
        if run.limit_reached:
            sandbox.reach_limit(*run.limit_reached)
        observer.handle(sandbox.read_events())
        if sandbox.ended_by and not limit_reported:
            limit_reported = True
            notice(f"ending the {'agent' if run.recorder.agent_detector.name else 'job'}: {sandbox.ended_by.why}.")
        run.journal.raise_if_failed()
        output.raise_if_failed()
        if signals.wakeup_fd in ready:
            signals.drain()
        while signals.notifications:
            sandbox.signal_job(signals.notifications.popleft())
        if terminal:
            terminal.serve(sandbox, ready)
            if streams.pumps[0].sink_hung_up:
                terminal.hang_up()
        # Pass the first request to stop on once, and a second one as a kill.
        if signals.stop is not None and forced is not signals.forced:
            forced = signals.forced
            stopped_by_user |= sandbox.status is None
            number = signal.SIGHUP if signals.stop == signal.SIGHUP else signal.SIGTERM
            sandbox.end(number, within=0 if forced else run.request.scheduler.max_grace_seconds())
    return stopped_by_user


@contextmanager
def watch_hook_settings(run: Run) -> Iterator[None]:
    """Report the hooks and settings that the run leaves behind, even if it stops early."""
    try:
        yield
    finally:
        run.recorder.record_new_hooks()
