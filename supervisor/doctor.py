"""`supervisor doctor`: try out each thing that a run depends on, and say how to fix what fails."""

import importlib.util
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from . import install, text
from .backends import guards
from .backends.access import plan_confinement
from .backends.bubblewrap import find_bubblewrap
from .backends.docker import connect
from .backends.launcher import Backend, SandboxCommand
from .backends.sandbox import Sandbox
from .errors import SupervisorError
from .fs import real_path
from .holds import nvml
from .holds.lockfile import choose_lock_folder, create_lock_folder, lock_folder_error
from .policy.environment import SandboxEnvironment
from .policy.load import resolve_policy
from .runner.holds import query_cuda_order
from .settings import Settings
from .state_dir import StateDir
from .verdict import sign

# Runs still work if something is `missing`. They do not start if something is `broken`.
OK, MISSING, BROKEN = "ok", "missing", "broken"
PROBE_SECONDS = 120

UBUNTU_PROFILE = (
    "sudo apt install apparmor-profiles && "
    "sudo install -m 644 /usr/share/apparmor/extra-profiles/bwrap-userns-restrict /etc/apparmor.d/ && "
    "sudo apparmor_parser -r /etc/apparmor.d/bwrap-userns-restrict"
)
# A sysctl, the value with which it forbids user namespaces, and the fix.
NAMESPACE_SYSCTLS = (
    ("kernel/apparmor_restrict_unprivileged_userns", "1", UBUNTU_PROFILE),
    ("kernel/unprivileged_userns_clone", "0", "sudo sysctl kernel.unprivileged_userns_clone=1"),
    ("user/max_user_namespaces", "0", "sudo sysctl user.max_user_namespaces=15000"),
)


class Diagnosis(NamedTuple):
    """The result of trying one thing. The fields are keys of `doctor --json`."""

    name: str
    state: str
    found: str
    fix: str | None = None


def diagnose(settings: Settings) -> Iterator[Diagnosis]:
    """Try the sandbox, Docker, the GPUs, the lock folder, the key and the installation, and yield each result."""
    with tempfile.TemporaryDirectory(prefix="doctor-") as scratch:
        backend = None
        try:
            backend = _permissive_backend(real_path(scratch), settings)
            yield from _diagnose_guards(backend)
        except SupervisorError as error:
            yield Diagnosis("sandbox", BROKEN, str(error))
        docker = _run_probe("docker", MISSING, lambda: connect().describe())
        yield docker._replace(fix=docker.fix and f"needed only for --image. {docker.fix}")
        yield _diagnose_gpus(backend, settings)
    yield _run_probe("holds", BROKEN, lambda: _check_lock_folder(choose_lock_folder(settings.lock_dir)))
    home = StateDir(settings.home)
    yield _run_probe(
        "key", BROKEN, lambda: f"{sign.key_id(sign.load_signing_key(home).public_key())[:16]} in {home.key}"
    )
    yield _diagnose_install()


def _run_probe(name: str, state_on_error: str, probe: Callable[[], str]) -> Diagnosis:
    """Run a probe. If it fails, the first sentence of its error is the finding, and the rest is the fix."""
    try:
        return Diagnosis(name, OK, probe())
    except SupervisorError as error:
        found, _, fix = str(error).partition(". ")
        return Diagnosis(name, state_on_error, found, fix or None)


def _permissive_backend(workspace: Path, settings: Settings) -> Backend:
    """Build a back end from the user's policy with every guard waived, so that it starts even if some are missing."""
    waived = ("landlock", "seccomp", "namespaces", "container", "network", *guards.SINCE_ABI, *guards.ONLY_BY_MOUNTS)
    resolved = resolve_policy(workspace, "", [], {"sandbox": {"waive": waived, "image": None, "backend": "workspace"}})
    confinement = plan_confinement(resolved, workspace, settings.home, choose_lock_folder(settings.lock_dir))
    return Backend(resolved, confinement, settings.landlock_abi, "doctor")


def _run_empty_sandbox(backend: Backend) -> Sandbox:
    """Run an empty command in a real sandbox, and return the finished sandbox."""
    with open(os.devnull, "r+b") as null:
        command = SandboxCommand(["sh", "-c", ":"], "/bin/sh", {}, (null.fileno(),) * 3, trace=True)
        with backend.launch(command, lambda: None) as sandbox:
            sandbox.start(PROBE_SECONDS)
            if sandbox.wait(lambda: None):
                raise SupervisorError(f"a test command in the sandbox failed with status {sandbox.status}")
    return sandbox


def _diagnose_guards(backend: Backend) -> Iterator[Diagnosis]:
    """Start a sandbox, and report which guards were in force in it."""
    sandbox = _run_empty_sandbox(backend)
    in_force = sandbox.active_guards
    has_namespaces = "namespaces" in in_force.guards
    if "landlock" in in_force.guards:
        yield Diagnosis("landlock", OK, f"file access control works (ABI {in_force.landlock_abi})")
    else:
        fix = 'use Linux 5.19 or later, with "landlock" in the boot option lsm= (see /sys/kernel/security/lsm)'
        yield Diagnosis("landlock", MISSING if has_namespaces else BROKEN, "not available", fix)
    if "seccomp" in in_force.guards:
        yield Diagnosis("seccomp", OK, "the system call filter works")
    else:
        yield Diagnosis(
            "seccomp", BROKEN, "the kernel refused the system call filter", "use a kernel with CONFIG_SECCOMP_FILTER"
        )
    yield Diagnosis("namespaces", OK, "bubblewrap works") if has_namespaces else _diagnose_missing_namespaces()
    if sandbox.why_untraced:
        yama = _read_sysctl("kernel/yama/ptrace_scope") in ("2", "3")
        fix = (
            "sudo sysctl kernel.yama.ptrace_scope=1 (if it is 3 now, this needs a reboot)"
            if yama
            else "run outside any debugger"
        )
        yield Diagnosis(
            "recorder", MISSING, f"{sandbox.why_untraced}, so commands are sampled, and short ones may be missed", fix
        )
    else:
        yield Diagnosis("recorder", OK, "commands are traced")
    for name in in_force.unguarded:
        yield Diagnosis(name, MISSING, f"unguarded: {guards.why_missing(name, in_force.landlock_abi)}")


def _read_sysctl(name: str) -> str | None:
    try:
        return Path("/proc/sys", name).read_text().strip()
    except OSError:
        return None


def _diagnose_missing_namespaces() -> Diagnosis:
    bubblewrap, problem = find_bubblewrap(lambda _: True)
    if bubblewrap:
        return Diagnosis("namespaces", MISSING, "turned off in your policy", "remove sandbox.namespaces = false")
    fixes = [fix for name, blocking_value, fix in NAMESPACE_SYSCTLS if _read_sysctl(name) == blocking_value]
    if problem is None:
        command = "sudo dnf install bubblewrap" if shutil.which("dnf") else "sudo apt install bubblewrap"
        return Diagnosis("namespaces", MISSING, "bubblewrap is not installed", " && ".join([command, *fixes]))
    general_fix = f"inside a container, namespaces are usually not available. On Ubuntu 24.04: {UBUNTU_PROFILE}"
    return Diagnosis("namespaces", MISSING, problem, " && ".join(fixes) or general_fix)


def _diagnose_gpus(backend: Backend | None, settings: Settings) -> Diagnosis:
    """Report whether CUDA finds every GPU from inside a sandbox."""
    try:
        gpus = nvml.list_gpus()
    except nvml.NoDriver as error:
        return Diagnosis("gpus", MISSING, str(error), "needed only for --gpus. Install NVIDIA's driver.")
    except nvml.DriverError as error:
        return Diagnosis("gpus", MISSING, str(error), "see what nvidia-smi says; after an update of the driver, reboot")
    if backend is None:
        return Diagnosis("gpus", MISSING, "not tested, since the sandbox does not start")
    # No hold is needed: cuInit makes no context, so it does not disturb a holder.
    by_uuid = {gpu.uuid: gpu for gpu in gpus if gpu.uuid}
    nodes = nvml.gpu_device_nodes(list(by_uuid.values()))
    backend = replace(backend, confinement=backend.confinement.with_devices(nodes, every_gpu=True))
    output = query_cuda_order(backend, SandboxEnvironment(backend.resolved, os.environ), lambda: None)
    seen = [line for line in output if line in by_uuid]
    found = f"CUDA in the sandbox finds {len(seen)} of {text.count(len(gpus), 'GPU')}"
    if any(gpu.mig for gpu in gpus) and any(line.startswith("GPU-") for line in output):
        return Diagnosis("gpus", OK, "CUDA works in the sandbox, but does not list every MIG slice")
    if gpus and len(seen) == len(gpus):
        return Diagnosis("gpus", OK, found)
    fix = (
        f"test CUDA without the sandbox: {sys.executable} {install.SANDBOX}/gpus.py. If that fails too, try: "
        "nvidia-modprobe -u -c=0"
    )
    return Diagnosis("gpus", MISSING, "; ".join([found, *(line for line in output if line not in seen)][:2]), fix)


def _check_lock_folder(folder: Path) -> str:
    """Check that all users can share the lock folder, and return its path."""
    create_lock_folder(folder)
    try:
        with tempfile.TemporaryFile(dir=folder):
            mode = folder.stat().st_mode & 0o7777
    except OSError as error:
        raise lock_folder_error(folder, error) from None
    if mode != 0o1777:
        raise SupervisorError(f"{folder} has mode {mode:o}, so users cannot share it safely. chmod 1777 {folder}")
    return str(folder)


def _diagnose_install() -> Diagnosis:
    """Report whether supervisord, which has the same import name, is installed in this environment."""
    if importlib.util.find_spec("supervisor.supervisord") is None:
        return Diagnosis("install", OK, f"supervisor {install.VERSION} in {sys.prefix}")
    fix = "install each in its own environment, with pipx or uv tool"
    return Diagnosis(
        "install",
        BROKEN,
        "supervisord is installed in the same environment, and its Python package has the same name",
        fix,
    )
