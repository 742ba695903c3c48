"""The entry point, and the one place where errors become exit codes."""

import atexit
import contextlib
import gc
import os
import signal
import sys

from ..console import log, notice
from ..errors import SupervisorError, UsageError
from ..install import PACKAGE


def trace_audit() -> None:
    """Run the `trace-audit` program. This is its entry point."""
    main("trace-audit")


def main(program: str = "supervisor") -> None:
    if sys.getfilesystemencoding() != "utf-8":
        # A policy is UTF-8 whatever the locale, and its text must reach commands and paths as it is.
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    _open_standard_streams()
    _remove_cwd_from_import_path()
    # Imports and scans make many objects and few cycles; collecting at the usual rate would only cost time.
    gc.set_threshold(250_000, 20, 20)
    code = dispatch(sys.argv[1:], program)
    gc.freeze()
    sys.exit(code)


def _open_standard_streams() -> None:
    """Open /dev/null on any closed standard stream. Otherwise the next file that we open would take its place."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)


def _remove_cwd_from_import_path() -> None:
    """Keep `python -m` or PYTHONPATH=. from importing a file that an earlier agent wrote, such as `typer.py`."""
    with contextlib.suppress(OSError):
        here = os.getcwd()
        if here not in ("/", str(PACKAGE.parent)):
            sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != here]


def dispatch(arguments: list[str], program: str = "supervisor") -> int:
    """Run the command that the arguments name, and return its exit code."""
    import typer

    from .app import build_app, build_trace_audit

    if "_SUPERVISOR_COMPLETE" in os.environ:
        from .completion import answer_shell

        return answer_shell()
    if program == "supervisor" and arguments[:1] == ["help"]:
        arguments = [*arguments[1:], "--help"]
    app = build_app(arguments[0] if arguments else "") if program == "supervisor" else build_trace_audit()
    command = typer.main.get_command(app)
    try:
        with command.make_context(program, arguments or ["--help"]) as context:
            return int(command.invoke(context) or 0)
    except typer.Exit as done:
        return done.exit_code
    except SupervisorError as error:
        notice(error.message, hint=error.hint)
        return error.exit_code
    except KeyboardInterrupt:
        exit_by_sigint()
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 141
    except Exception as error:
        # Typer's usage errors have no public class of their own.
        if hasattr(error, "format_message"):
            where = getattr(getattr(error, "ctx", None), "command_path", "supervisor")
            notice(error.format_message(), hint=f"See: {where} --help")
            return UsageError.exit_code
        log("error", "command.failed", exc_info=error)
        if isinstance(error, OSError):
            notice(f"{error.strerror}: {error.filename}" if error.filename else str(error))
        else:
            notice(f"a fault in supervisor: {error!r}", hint="For a traceback, set SUPERVISOR_LOG=error")
        return SupervisorError.exit_code


def exit_by_sigint(*, key_withheld: bool = False) -> None:
    """Kill this process with SIGINT, since a shell leaves a loop only if its command died that way.

    Returns if no shell can be waiting on a terminal; the caller then exits with 130. With `key_withheld` the terminal
    was raw and signalled nobody, so the whole process group gets the signal.
    """
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN or not _is_foreground_job():
        return
    atexit._run_exitfuncs()  # Such as removing an unpacked export.
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.kill(0 if key_withheld else os.getpid(), signal.SIGINT)


def _is_foreground_job() -> bool:
    with contextlib.suppress(OSError), open("/dev/tty", "rb", 0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp() and os.getsid(0) != os.getpid()
    return False
