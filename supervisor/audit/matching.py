"""Finding the journal's commands for each shell call of a transcript.

An agent hands the call's text to a shell, so that shell is looked for first. Failing that, each program that the
text must have run is looked for.
"""

import os
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice

from . import shell, verifying
from .acts import placed
from .evidence import Command, Evidence
from .shell import Simple
from .transcripts.model import OK, Call

MOST_CANDIDATES = 500  # Of one program's runs, when the arguments are not known.
MOST_SHELLS = 50  # Of those that were given one text.
BUILTINS = frozenset(
    ". : [ [[ ]] alias bg break builtin cd command continue declare dirs disown echo eval exec exit export false fg"  # noqa: SIM905
    " getopts hash history jobs kill let local popd print printf pushd pwd read readonly return set shift shopt source"
    " test trap true type typeset ulimit umask unalias unset wait which apply_patch".split()
)
# After one of these, what a name means, or whether the rest runs, is not known.
_UNSETTLING = frozenset({".", "source", "eval", "exec", "exit", "return", "alias", "set"})

Key = tuple[tuple[str, ...], ...]


@dataclass
class Match:
    shell: Command | None = None
    parts: list[tuple[Simple, Command]] = field(default_factory=list)
    missing: Simple | None = None  # It had to run, and did not.
    elsewhere: Command | None = None

    @property
    def commands(self) -> list[Command]:
        return [self.shell] if self.shell else [command for _, command in self.parts]


def match_all(calls: list[Call], evidence: Evidence) -> dict[str, Match]:
    shells: dict[Key, deque[Command]] = {}
    for command in evidence.commands.values():
        for key in _keys(command):
            shells.setdefault(key, deque()).append(command)
    keys = {call.id: _key(shell.parse(call.command or "")) for call in calls}
    wanted = Counter(keys.values())
    shared = {keys[call.id] for call in calls if call.subagent}
    matches: dict[str, Match] = {}
    taken: set[int] = set()
    for call in calls:
        key = keys[call.id]
        waiting = shells.get(key, deque())
        # A transcript may leave runs out, and sub-agents work side by side, in another order than the log's.
        spare = MOST_SHELLS if key in shared else max(0, len(waiting) - wanted[key])
        if found := _next_shell(call, waiting, spare, taken):
            inside = [command for command in found.tree() if command.seq not in taken]
            taken.update(command.seq for command in inside)
            match = matches[call.id] = Match(found, _parts(call, _Programs(inside)).parts)
            match.elsewhere = None if _in_folder(found, call.folders) else found
        wanted[key] -= 1
    programs = _Programs(command for command in evidence.commands.values() if command.seq not in taken)
    return {call.id: matches.get(call.id) or _parts(call, programs) for call in calls}


def _key(simples: list[Simple]) -> Key:
    """Without redirections, which an agent may add."""
    return tuple(tuple(simple.words) for simple in simples if simple.words)


def _keys(command: Command) -> Iterator[Key]:
    if script := shell.script_of(command.argv):
        simples = shell.parse(script)
        yield _key(simples)
        for simple in simples:
            if simple.words[:1] == ["eval"]:
                yield _key(shell.parse(" ".join(simple.words[1:])))


def _next_shell(call: Call, waiting: deque[Command], spare: int, taken: set[int]) -> Command | None:
    """The first in the call's folder; or, among the first `spare` more, one that ended as the call says."""
    while waiting and waiting[0].seq in taken:
        waiting.popleft()
    near = enumerate(islice(waiting, MOST_SHELLS))
    here = ((at, command) for at, command in near if command.seq not in taken and _in_folder(command, call.folders))
    chosen = None
    for at, command in islice(here, spare + 1):
        chosen = at if chosen is None else chosen
        if (command.status == 0) == (call.state == OK):
            chosen = at
            break
    if not waiting:
        return None
    found = waiting[chosen or 0]
    del waiting[chosen or 0]
    return found


def _in_folder(command: Command, folders: Iterable[str]) -> bool:
    named = [folder for folder in folders if "\0" not in folder and folder.isprintable()]
    if not named or command.cwd is None or any(os.path.normpath(folder) == command.cwd for folder in named):
        return True
    return any(os.path.realpath(folder[:4096]) == command.cwd for folder in named)  # Two spellings of one folder.


def _name(word: str) -> str:
    name = word.rpartition("/")[2]
    return "python" if name.startswith("python") else name


class _Programs:
    """Commands that no call has taken yet, by what they run."""

    def __init__(self, commands: Iterable[Command]) -> None:
        self._exact: dict[tuple[str, ...], deque[Command]] = {}
        self._named: dict[str, deque[Command]] = {}
        self._taken: set[int] = set()
        for command in commands:
            # The kernel puts a script's interpreter, and one argument of that, in front.
            forms = [command.argv, verifying.unwrapped(command.argv)]
            forms += [
                command.argv[at:]
                for at in (1, 2)
                if "/" in command.argv[0] and "/" in "".join(command.argv[at : at + 1])
            ]
            for key in dict.fromkeys((_name(form[0]), *form[1:]) for form in forms if form):
                self._exact.setdefault(key, deque()).append(command)
                self._named.setdefault(key[0], deque()).append(command)

    def take(self, simple: Simple, folders: tuple[str, ...]) -> Command | None:
        for words in (simple.words, verifying.unwrapped(simple.words)):
            name = _name(words[0]) if words else ""
            waiting = self._exact.get((name, *words[1:])) if simple.literal else self._named.get(name)
            if found := self._first(waiting, folders) or self._masked(name, words):
                self._taken.add(found.seq)
                return found
        return None

    def _first(self, waiting: deque[Command] | None, folders: tuple[str, ...]) -> Command | None:
        while waiting and waiting[0].seq in self._taken:
            waiting.popleft()
        free = (command for command in islice(waiting or (), MOST_CANDIDATES) if command.seq not in self._taken)
        return next((command for command in free if _in_folder(command, folders)), waiting[0] if waiting else None)

    def _masked(self, name: str, words: list[str]) -> Command | None:
        """The journal masks secrets, and a transcript that is given later has them whole."""
        for command in islice(self._named.get(name, ()), 20):
            tail = command.argv[len(command.argv) - len(words) + 1 :]
            if command.seq not in self._taken and len(tail) == len(words) - 1 and "[masked:" in "".join(tail):
                pairs = zip(tail, words[1:], strict=True)
                if all(ours == theirs or "[masked:" in ours for ours, theirs in pairs):
                    return command
        return None


def _parts(call: Call, programs: _Programs) -> Match:
    match, folders, simples = Match(), call.folders, shell.flattened(call.command or "")
    # After `a &&`, b is known to have run only if the whole succeeded and nothing could make up for a failure.
    all_ran = call.state == OK and not any(simple.before in (";", "\n", "||", "&") for simple in simples)
    settled, certain = call.code not in (126, 127) and not call.lacks_program, True
    for simple in simples:
        name = simple.words[0] if simple.words else ":"
        if simple.before != "|":
            certain = simple.before not in ("&&", "||") or all_ran
        if name in ("cd", "pushd", "popd"):
            plain = name == "cd" and simple.literal and len(simple.words) == 2 and certain and "(" not in simple.before
            folders = tuple(placed(simple.words[1], folder)[:4096] for folder in folders) if plain else ()
        if name in BUILTINS or "$" in name or "`" in name:
            settled &= name not in _UNSETTLING
        elif command := programs.take(simple, folders):
            match.parts.append((simple, command))
            match.elsewhere = match.elsewhere or (None if _in_folder(command, folders) else command)
        elif settled and certain and not (simple.conditional or simple.silenced):
            match.missing = match.missing or simple
    return match
