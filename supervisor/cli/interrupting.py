"""Ending after Ctrl-C in the way that shells look for: they leave a loop only if its command died of SIGINT."""

import atexit
import contextlib
import os
import signal
import sys


def die_of_ctrl_c(*, key_withheld: bool = False) -> None:
    """A shell gives that death as 130. Returns where no shell can be waiting on a terminal, for a plain exit.

    With `key_withheld` the terminal was raw and signalled nobody, so a script around us has yet to hear of it.
    """
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN or not _is_a_job_in_the_foreground():
        return
    atexit._run_exitfuncs()  # Such as removing an unpacked export.
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.kill(0 if key_withheld else os.getpid(), signal.SIGINT)


def _is_a_job_in_the_foreground() -> bool:
    with contextlib.suppress(OSError), open("/dev/tty", "rb", 0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp() and os.getsid(0) != os.getpid()
    return False
