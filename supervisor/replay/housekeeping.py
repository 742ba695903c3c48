"""Commands with which an agent only looks around. The timeline folds them unless they fail or change a file."""

import os
import signal


def _words(line: str) -> frozenset[str]:
    return frozenset(line.split())


# For these, status 1 is the answer "no".
ASKING = _words("grep egrep fgrep rg ag which test [ cmp diff pgrep")
LOOKING = _words(
    "ls cat head tail wc find fd tree stat file pwd dirname basename realpath readlink sort uniq cut tr sed awk nl"
    " uname id whoami hostname date locale printenv getconf nproc tty stty tput ps du df true"
)
# These are housekeeping if all that they start is.
WRAPPERS = _words("sh bash dash zsh env xargs timeout nice")
GIT_ASKING = _words("rev-parse config check-ignore symbolic-ref merge-base show-ref grep")
GIT_LOOKING = _words("status diff log show ls-files ls-tree cat-file rev-list describe blame for-each-ref")


def chore(argv: list[bytes]) -> str | None:
    """The name under which a command is folded, or None if it is work."""
    name = os.fsdecode(os.path.basename(argv[0])) if argv else ""
    if name == "git":
        words = iter(map(os.fsdecode, argv[1:]))
        for word in words:
            if word in ("-c", "-C"):
                next(words, None)
            elif not word.startswith("-"):
                sets = word == "config" and len([w for w in words if not w.startswith("-")]) > 1
                return f"git {word}" if word in GIT_ASKING | GIT_LOOKING and not sets else None
    return name if name in ASKING or name in LOOKING or name in WRAPPERS else None


def is_failure(chore: str | None, code: int | None, ended_by: int | None) -> bool:
    if ended_by is not None:
        return ended_by != signal.SIGPIPE  # Its reader had seen enough.
    asks = chore is not None and (chore in ASKING or chore.removeprefix("git ") in GIT_ASKING)
    return bool(code) and not (asks and code == 1)
