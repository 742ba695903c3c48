"""Launch a command in a sandbox: directly on the host, in bubblewrap's namespaces, or in a container."""

import os
import signal
import socket
import subprocess
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, Protocol

from .. import install
from ..console import log
from ..errors import GuardMissing, UsageError
from ..fs import is_within
from ..holds.nvml import Gpu
from ..holds.watch import GpuWatch
from ..policy.hosts import AllowList
from ..policy.load import ResolvedPolicy
from . import guards, resource_limits
from .access import Confinement
from .bubblewrap import KeeperStartup
from .docker import DockerImage
from .home import pnpm
from .home.allowed import FOLDER_VARIABLES
from .mounts import SandboxLayout
from .private_dirs import PrivateDirs
from .sandbox import ChangeListener, Channel, Refusals, Sandbox
from .scratch import Scratch

ANY_ABI = 1000


@dataclass(frozen=True)
class SandboxCommand:
    """A command to run in a sandbox, with its environment and standard streams."""

    argv: Sequence[str]
    program: str
    env: Mapping[str, str]
    stdio: tuple[int, int, int]
    temp_variables: Mapping[str, str] = field(default_factory=dict)  # Values are relative to the temp folder.
    temp_files: Mapping[str, bytes] = field(default_factory=dict)
    monitors: Sequence[resource_limits.LimitMonitor] = ()  # In addition to the default monitors.
    temp_link: Path | None = None  # If set, the temp folders outlast the sandbox, and this link leads to them.
    trace: bool = False
    read_only: bool = False  # For supervisor's own commands, such as git. They never run in an image.
    terminal: int | None = None
    foreground: bool = False
    output_fds: Sequence[int] = ()  # For sandbox/output_watch.py.


class Listeners(NamedTuple):
    """Creates sockets inside a sandbox's network, so that the host can serve them from outside."""

    channel: Channel
    own_network: bool  # Whether the sandbox has a network namespace. Without one, any host process can connect.

    def listen(self, address: str, port: int = 0) -> socket.socket:
        """Return a TCP socket that listens on this address in the sandbox's network, or raise OSError."""
        return self.channel.request_socket(b"listen", address.encode(), b"%d" % port)

    def diag(self) -> socket.socket:
        """Return a netlink socket that can look up connections in the sandbox's network."""
        return self.channel.request_socket(b"diag")


class EgressProvider(Protocol):
    def serving(self, command: SandboxCommand, listeners: Listeners, /) -> AbstractContextManager[SandboxCommand]:
        """Serve the sandbox's proxy and gateway, and yield the command with their addresses in its environment."""


@dataclass(frozen=True)
class Backend:
    """Launches the sandboxes of one run, and holds the settings that they share."""

    resolved: ResolvedPolicy
    confinement: Confinement
    landlock_abi: int | None
    run: str
    holds: Sequence[int] = ()
    gpus: Sequence[Gpu] = ()
    variables: Mapping[str, str] = field(default_factory=dict)  # Set in every sandbox.
    private: PrivateDirs = field(default_factory=PrivateDirs)
    egress: EgressProvider | None = None
    changes: ChangeListener | None = None  # Whoever launches a command that may write passes its events on to this.
    refusals: Refusals = field(default_factory=dict)  # Of the commands that no observer watches, such as checks.
    gpu_watch: GpuWatch | None = None

    def with_paths(
        self,
        *,
        read: Sequence[Path] = (),
        write: Sequence[Path] = (),
        hide: Sequence[Path] = (),
        protect: Sequence[Path] = (),
    ) -> "Backend":
        """Return a copy whose sandboxes can also read or write these real paths, or have them hidden or protected."""
        old = self.confinement
        new = replace(
            old,
            writable=(*old.writable, *write),
            hidden=(*old.hidden, *hide),
            denied=(*old.denied, *hide),
            readable=(*(path for path in old.readable if not is_within(path, hide)), *read),
            protected=(*old.protected, *protect),
        )
        return replace(self, confinement=new)

    @contextmanager
    def launch(self, command: SandboxCommand, check_cancelled: Callable[[], None]) -> Iterator[Sandbox]:
        """Yield a sandbox whose command is confined and waits for `start`. On exit, all its processes have ended."""
        policy, confinement = self.resolved.policy, self._confinement_for(command)
        if (copy := confinement.copy) and copy.work:  # For another copy, the caller has done this.
            argv, env = [*map(copy.redirect, command.argv)], copy.environment(command.env)
            command = replace(command, argv=argv, program=copy.redirect(command.program), env=env)
        with ExitStack() as stack:
            try:
                scratch = Scratch(confinement.scratch_root)
                stack.callback(scratch.close)
                channel = Channel()
                stack.callback(channel.close_control)
                stack.callback(channel.close_sandbox_fds)
                mentioned = [*command.argv, command.program, *command.env.values()]
                layout = SandboxLayout(confinement, scratch.path, command.read_only, mentioned, install.sandbox_in_use)
                layout.create()
                if command.temp_link:
                    scratch.retain(command.temp_link)
                stack.enter_context(layout.open_host_folders())
                for name, content in command.temp_files.items():
                    (layout.temp / name).write_bytes(content)
                if (home := self.private.home) and not command.read_only:
                    stack.enter_context(pnpm.private_store(confinement.own_folder, home.root, os.environ))
                fd_numbers = dict(channel.sandbox_fds)
                stack.enter_context(self._start_keeper(command, layout, channel, check_cancelled))
            except OSError as error:
                raise UsageError(f"cannot start the sandbox: {error}") from None
            egress_stack = stack.enter_context(ExitStack())  # Closed only after the last process has ended.
            stack.callback(channel.close)
            stack.callback(channel.send, b"end", b"%d" % signal.SIGKILL, b"0")
            channel.close_sandbox_fds()
            if self.egress and not command.read_only:
                own_network = confinement.own_network and confinement.container is not None
                command = egress_stack.enter_context(self.egress.serving(command, Listeners(channel, own_network)))
            channel.send(b"plan", *self._encode_plan(command, layout, fd_numbers))
            refusals = {} if command.read_only else self.refusals
            sandbox = Sandbox(command.argv[0], channel, confinement, policy.limits, check_cancelled, refusals)
            log("debug", "sandbox.ready", argv0=command.argv[0], pid=sandbox.pid, guards=sandbox.active_guards.guards)
            if confinement.container is self.confinement.container:
                implied = ["hide"] * bool(self.resolved.written_by_user("sandbox", "hide"))
                guards.require_guards(sandbox.active_guards, policy.sandbox, [*implied, "network"])
            elif "writes" in sandbox.active_guards.unguarded:
                raise GuardMissing("nothing on this host can confine supervisor's own git")
            if not command.read_only:
                monitors = [*resource_limits.default_monitors(policy.limits, self.gpus), *command.monitors]
                monitors += [resource_limits.gpu_share_monitor(self.gpu_watch, sandbox)] if self.gpu_watch else []
                detect_surges = bool(policy.limits.processes and sandbox.why_untraced)
                stack.enter_context(resource_limits.enforce_limits(sandbox, monitors, detect_surges=detect_surges))
            yield sandbox

    def _confinement_for(self, command: SandboxCommand) -> Confinement:
        old = self.confinement
        if command.read_only:
            return replace(old if old.bubblewrap or not old.container else old.on_host(), container=old.bubblewrap)
        writable, readable = (*old.writable, *self.private.writable), (*old.readable, *self.private.readable)
        plan = self.private.home.plan if self.private.home else old.home
        typed = [path for path in plan.readable[len(old.home.readable) :] if not is_within(path, old.denied)]
        return replace(old, writable=writable, readable=(*readable, *typed), links=tuple(plan.symlinks.items()))

    def _home_variables(self, command: SandboxCommand, layout: SandboxLayout) -> dict[str, str]:
        """Return the command's variables for its private home. Our own commands get a home with git's settings."""
        if self.private.home and not command.read_only:
            return self.private.home.plan.environment(command.env, self.private.home.root) | self.private.variables
        for name, settings in self.confinement.home.settings.items():
            if name.startswith((".gitconfig", ".config/git/")):
                (layout.temp / name).parent.mkdir(parents=True, exist_ok=True)
                (layout.temp / name).write_bytes(os.fsencode(settings.text))
        return {**command.env, "HOME": str(layout.temp)}

    @contextmanager
    def _start_keeper(
        self, command: SandboxCommand, layout: SandboxLayout, channel: Channel, check_cancelled: Callable[[], None]
    ) -> Iterator[None]:
        # The keeper runs unconfined, so nothing that the agent can write may decide what it loads.
        env = {"SUPERVISOR_RUN": self.run, "LC_ALL": "C"}
        if libraries := self.trusted_search_path("LD_LIBRARY_PATH"):
            env["LD_LIBRARY_PATH"] = libraries
        if world := self.resolved.policy.world:
            env["SUPERVISOR_WORLD"] = world
        terminal = [] if command.terminal is None else [command.terminal]
        others = [channel.sandbox_fds["events"], channel.sandbox_fds["bell"], *self.holds, *terminal]
        others += layout.host_folders.values()
        others += command.output_fds
        startup = KeeperStartup(command.stdio, channel.sandbox_fds["control"], others, env)

        container, own_network = layout.confinement.container, layout.confinement.own_network
        if isinstance(container, DockerImage):
            from .container import run_in_container

            uuids = [gpu.uuid for gpu in self.gpus]
            # Otherwise, where NVIDIA's runtime is the default, an image that sets this to `all` gets every GPU.
            env["NVIDIA_VISIBLE_DEVICES"] = ",".join(uuids) or "void"
            with run_in_container(container, layout, uuids, startup, check_cancelled):
                yield
            return
        install.compile_sandbox(layout.code)
        prefix = container.command_prefix(layout.mounts(image=False), own_network) if container else []
        with subprocess.Popen(
            [*prefix, install.PYTHON, "-IS", str(layout.code_inside), str(startup.control)],
            stdin=startup.stdio[0],
            stdout=startup.stdio[1],
            stderr=startup.stdio[2],
            pass_fds=[startup.control, *others],
            cwd="/",
            env=env,
            start_new_session=True,
        ):
            yield

    def python_command(self) -> list[str]:
        """Return the command that starts supervisor's own Python inside a sandbox."""
        if isinstance(self.confinement.container, DockerImage):
            from .container import container_python_command

            return container_python_command()
        return [install.PYTHON, "-IS"]

    def trusted_search_path(self, variable: str) -> str:
        """Return a search path variable's value, without the folders that are relative or that the agent can write."""
        folders = os.environ.get(variable, "").split(":")
        return ":".join(f for f in folders if os.path.isabs(f) and not self.confinement.can_write(Path(f)))

    def _encode_plan(
        self, command: SandboxCommand, layout: SandboxLayout, fd_numbers: Mapping[str, int]
    ) -> list[bytes]:
        """Return the KEY=VALUE fields of the `plan` message, which sandbox/wire.py parses."""
        confinement = layout.confinement
        image = confinement.container if isinstance(confinement.container, DockerImage) else None
        max_processes = self.resolved.policy.limits.processes
        in_temp = {"TMPDIR": "", **command.temp_variables}
        env: dict[str, object] = {**self._home_variables(command, layout), **self.variables}
        if image:
            env = {"PATH": os.defpath} | _with_image_variables(env, image, command.env)
        env |= {name: layout.temp / path for name, path in in_temp.items()} | {"PWD": confinement.workspace}
        network, changes = self.resolved.policy.network, None if command.read_only else self.changes
        on_host_network = not (confinement.own_network and confinement.container)
        values: dict[str, Iterable[object]] = {
            "argv": command.argv,
            "program": [command.program],
            "env": [f"{name}={value}" for name, value in env.items()],
            "workspace": [confinement.workspace],
            "trace": [int(command.trace)],
            "reads": [int(self.resolved.policy.record.reads)],
            "watch": ["reads" if changes.wants_reads else "changes"] if changes else [],
            "git_folder": [confinement.outer_git] if changes and confinement.outer_git else [],
            "original": confinement.copy.redirected_from if changes and confinement.copy else [],
            "granted": changes.granted if changes else [],
            "output_part": changes.output_parts if changes else [],
            "contained": [int(confinement.container is not None)],
            "processes": [max_processes, resource_limits.process_ceiling(max_processes)] if max_processes else [],
            "address": AllowList((*network.allow, *network.allow_addresses)).address_filter()
            if on_host_network
            else [],
            "umask": [_umask()],
            "landlock_abi": [ANY_ABI if self.landlock_abi is None else self.landlock_abi],
            "events": [fd_numbers["events"]],
            "bell": [fd_numbers["bell"]],
            "hold": self.holds,
            "output": command.output_fds,
            "terminal": [] if command.terminal is None else [command.terminal],
            "foreground": [int(command.foreground)],
            **layout.broker_plan(),
            **layout.grants(image=image is not None),
        }
        return [os.fsencode(f"{key}={item}") for key, items in values.items() for item in items]


def _with_image_variables(env: dict[str, object], image: DockerImage, asked: Mapping[str, str]) -> dict[str, object]:
    """Add an image's variables. One that names a cache leads into the private home, since the image is read-only."""
    own = dict(entry.partition("=")[::2] for entry in image.env)
    caches = {name for name in own.keys() & FOLDER_VARIABLES if "CACHE" in name or name in ("CARGO_HOME", "GOPATH")}
    moved = {name: Path(str(env["HOME"]), FOLDER_VARIABLES[name]) for name in caches}
    # An image that sets HOME has its tools there.
    return own | moved | env | ({"HOME": own["HOME"]} if "HOME" in own and "HOME" not in asked else {})


def _umask() -> int:
    """Read the umask from /proc. os.umask would change it for a moment, while other threads are creating files."""
    status = Path("/proc/self/status").read_bytes()
    return int(status.partition(b"\nUmask:")[2].split()[0], 8)
