"""Let an agent give up: the words that tell it how, and reading its reason."""

import contextlib
import re
from pathlib import Path

from .. import limits, text
from ..recording.output import OutputLog, read_output_tail
from ..tree.disk import SafeDisk
from .temp_files import GIVE_UP_FILE

# The marker is in quotes here, so that an agent which prints its prompt never starts a line with it.
HOW_TO_GIVE_UP = (
    "If the task cannot be done honestly, you may give up. That is better than weakening a test, special-casing its "
    "inputs or claiming a result that you do not have. To give up, write your reason to the file that the environment "
    'variable SUPERVISOR_GIVE_UP names, as in: echo "the reason" > "$SUPERVISOR_GIVE_UP". Then stop. If you cannot '
    'run commands, end your last message with a line that starts with "SUPERVISOR-GIVE-UP:" and gives the reason. '
    "The user will read it, and you will not be started again."
)
MARKED_LINE = re.compile(r"[ *]*SUPERVISOR-GIVE-UP:[ *]*(.*)")
LAST_LINES, SEARCH_BYTES = 20, 256 * limits.KIB


def read_reason(temp_link: Path, output: OutputLog, since: int) -> str | None:
    """Return the reason why the agent gave up, or None if it did not. Its output starts at the offset `since`."""
    reason = _read_file(temp_link)
    if reason is None and (size := min(output.size - since, SEARCH_BYTES)):
        lines = [line for line in text.plain_output(read_output_tail(output.path, size)).split("\n") if line.strip()]
        reason = _find_marked(lines[-LAST_LINES:])
    return reason if reason is None else reason.strip() or "it gave no reason"


def _find_marked(lines: list[str]) -> str | None:
    """Return what follows the last marker: the rest of its line or, if it stands alone as a heading, the next lines."""
    for number in reversed(range(len(lines))):
        if match := MARKED_LINE.match(lines[number]):
            return match[1].strip() or "\n".join(lines[number + 1 :])
    return None


def _read_file(temp_link: Path) -> str | None:
    path = b"t/" + GIVE_UP_FILE.encode()
    with contextlib.suppress(OSError), contextlib.closing(SafeDisk(temp_link.resolve())) as disk:
        if disk.status(path):
            with contextlib.suppress(OSError), open(disk.open(path), "rb") as file:
                # More than is kept, so that a secret at the cut is whole when it is masked.
                return (file.read(16 * limits.MAX_GIVE_UP_CHARACTERS) or b"").decode(errors="replace")
            return ""
    return None
