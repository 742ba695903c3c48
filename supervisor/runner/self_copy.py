"""Lets a run survive an upgrade: it imports from a copy of supervisor's files, and loads its libraries in advance."""

import contextlib
import shutil
import sys
import threading
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

from .. import install
from ..backends.scratch import Scratch
from ..console import notice
from ..errors import SupervisorError
from .request import Request

# A shorter run in the foreground does not pay for any of this.
FOREGROUND_SECONDS = 2
# The runner cannot import these, so they are not copied.
UPPER_LAYERS = ("cli", "api", "daemon", "web", "rerun")


@contextlib.contextmanager
def survive_upgrades(request: Request) -> Iterator[None]:
    """Switch to a copy of the code while the block lasts: at once for a job, and after a delay in the foreground."""
    with contextlib.ExitStack() as stack:
        if request.queued:
            _switch_to_copy(request, stack)
            yield
            return
        timer = threading.Timer(FOREGROUND_SECONDS, _switch_to_copy, (request, stack))
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()


def _switch_to_copy(request: Request, stack: contextlib.ExitStack) -> None:
    try:
        for library in _late_imports(request):
            import_module(library)
        # No sandbox can reach another's temp folder.
        scratch = stack.enter_context(contextlib.closing(Scratch(request.confinement.scratch_root)))
        _copy_package(copy := scratch.path / "supervisor")
        stack.enter_context(_import_from_copy(copy))
    except (OSError, ImportError, SupervisorError) as error:
        why = getattr(error, "strerror", None) or type(error).__name__
        notice(f"cannot make a copy of supervisor's own code ({why}), so do not upgrade it until this run has ended")


def _copy_package(copy: Path) -> None:
    def unneeded(folder: str, _: list[str]) -> list[str]:
        return ["__pycache__", *((*UPPER_LAYERS, "sandbox", "policies") if folder == str(install.PACKAGE) else ())]

    shutil.copytree(install.PACKAGE, copy, ignore=unneeded, copy_function=shutil.copyfile)
    # With its bytecode, since each check starts it anew.
    shutil.copytree(install.SANDBOX, copy / "sandbox")


@contextlib.contextmanager
def _import_from_copy(copy: Path) -> Iterator[None]:
    def import_from(package: Path) -> None:
        for name, module in list(sys.modules.items()):
            top, *below = name.split(".")
            if top == "supervisor" and "__path__" in vars(module) and package.joinpath(*below).is_dir():
                module.__path__ = [str(package.joinpath(*below))]

    import_from(copy)
    sys.path.insert(0, str(copy.parent))  # For the processes that `python_command` starts.
    install.sandbox_in_use = copy / "sandbox"
    try:
        yield
    finally:
        install.sandbox_in_use = install.SANDBOX
        sys.path.remove(str(copy.parent))
        import_from(install.PACKAGE)


def _late_imports(request: Request) -> Iterator[str]:
    """Yield the modules that a run imports only when it first needs them, and whose libraries the copy lacks."""
    policy = request.policy
    yield from ("psutil", "watchfiles", "pathspec.patterns.gitignore.basic", "tree_sitter", "tree_sitter_bash")
    yield "dotenv.parser"
    if any(Path(node).exists() for node in ("/dev/nvidiactl", "/dev/dxg")):
        yield "pynvml"
    if policy.contract.check or policy.contract.metric:
        yield "supervisor.contract.evaluate"
    if policy.network.mode == "allow-list":
        yield "supervisor.gateway.proxy"
    if request.environment.upstreams:
        yield from ("supervisor.gateway.models", "supervisor.replay.model_calls")
    if request.environment.upstreams or policy.agent.transcript:
        yield from (f"genai_prices.{part}" for part in ("data", "data_snapshot", "data_units", "decompose", "units"))
    if request.submission.tty:
        yield "supervisor.attach.server"
    if policy.anchor.url:
        yield from ("rfc3161_client", "cryptography.x509")
