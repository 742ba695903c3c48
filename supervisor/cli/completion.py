"""Shell completion. Typer supplies the scripts and parses the line; this module supplies values such as run ids."""

import contextlib
import glob
import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer
from typer.completion import completion_init, get_completion_script, shell_complete  # type: ignore[attr-defined]

from .. import text
from ..errors import SupervisorError
from .app import COMMANDS, build_app, first_sentence
from .common import parse_choice, write

# What each shell must run before Typer's script. Fish would add to an earlier script rather than replace it.
PREAMBLES = {
    "bash": "",
    "zsh": "(( $+functions[compdef] )) || { autoload -Uz compinit && compinit }\n",
    "fish": "complete --command supervisor --erase\n",
}
REQUEST_VARIABLE = "_SUPERVISOR_COMPLETE"
MAX_DESCRIBED_RUNS = 50


class Candidate(NamedTuple):
    """A possible next word, with the fields of Click's `CompletionItem`, which Typer does not export."""

    value: str
    help: str = ""


def completion(shell: Annotated[str, typer.Argument(metavar="bash|zsh|fish", help="Your shell.")]) -> None:
    """Print the script that completes commands, flags, runs and presets in a shell.

    \b
    Examples:
      supervisor completion bash >> ~/.bashrc
      supervisor completion zsh >> ~/.zshrc
      supervisor completion fish >> ~/.config/fish/config.fish
    """
    shell = parse_choice(Path(shell).name, list(PREAMBLES), "completion")
    script = get_completion_script(prog_name="supervisor", complete_var=REQUEST_VARIABLE, shell=shell)
    write(f"\n# Completion for supervisor, from: supervisor completion {shell}\n{PREAMBLES[shell]}{script}\n")


def answer_shell() -> int:
    """Answer the request that the script makes at each Tab. Where nothing is offered, the shell completes paths."""
    request = os.environ[REQUEST_VARIABLE]
    if request == "complete_bash":
        # Bash splits `--flag=value` into three words, and Typer would take the `=` for the value.
        *before, current = os.environ["COMP_WORDS"].split("\n")[: int(os.environ["COMP_CWORD"]) + 1]
        before = [word for word in before if word != "="]
        os.environ.update(COMP_WORDS="\n".join([*before, current]), COMP_CWORD=str(len(before)))
    line = os.environ.get("_TYPER_COMPLETE_ARGS") or os.environ.get("COMP_WORDS", "")
    command = re.match(r"\S+\s+(\S+)\s", line)
    if command and command[1] not in COMMANDS:
        return 0
    root = typer.main.get_command(build_app(command[1] if command else ""))
    # Zsh and fish replace the whole word, so there the answer must repeat the `--flag=`.
    flag = re.search(r" (--[\w-]+=)\S*\Z", line)
    _attach_completers(root, flag[1] if flag else "")
    completion_init()
    return shell_complete(root, {}, "supervisor", REQUEST_VARIABLE, request)


def _attach_completers(command: Any, flag: str) -> None:
    """Make every parameter complete according to its metavar, so that commands need declare nothing more."""
    for param in command.params:
        param.shell_complete = partial(_complete_value, param, flag)
        param.help = text.shorten(first_sentence(param.help), 70)
    for subcommand in getattr(command, "commands", {}).values():
        _attach_completers(subcommand, flag)


def _complete_value(param: Any, flag: str, ctx: Any, prefix: str) -> list[Candidate]:
    kinds = re.findall(r"[A-Za-z][\w-]*", param.metavar or "")
    found = [Candidate(choice) for choice in kinds if choice.islower()]
    if "OUTCOME" in kinds:
        from ..outcome.rules import OUTCOMES

        found += map(Candidate, OUTCOMES)
    if param.name == "policy" and "NAME" in kinds:
        from ..policy.load import presets

        found += [Candidate(name, "preset") for name in presets()]
    if "COMMAND" in kinds and not ctx.params[param.name]:
        programs = {name for folder in os.get_exec_path() for name in glob.glob("*", root_dir=folder)}
        found += map(Candidate, sorted(programs))
    if "RUN" in kinds:
        with contextlib.suppress(SupervisorError, OSError):
            found += _list_runs(prefix)
    if "GROUP" in kinds:
        with contextlib.suppress(SupervisorError, OSError):
            found += _list_groups()
    # The zsh script evaluates our answer, so only harmless characters may be in it.
    return [
        Candidate(flag + value, re.sub(r"[^\w ./=,+-]", "", help))
        for value, help in found
        if value.startswith(prefix) and re.fullmatch(r"[\w.+-]+", value)
    ]


def _list_runs(prefix: str) -> Iterator[Candidate]:
    """Yield ids and names, with commands. It only reads: Tab must not seal a dead run, as other commands do."""
    from ..journal.values import from_name
    from ..outcome.facts import MALFORMED
    from ..runs.lookup import newest_first, read_start
    from ..settings import load_settings
    from ..state_dir import StateDir

    yield Candidate("last", "the newest run")
    home = StateDir(load_settings().home)
    ids: dict[str, str] = {}
    for run in newest_first(home):
        ids |= {word: run.id for word in (run.name, run.id) if word and word.startswith(prefix) and word not in ids}
    for number, (word, id) in enumerate(ids.items()):
        command = ""
        with contextlib.suppress(*MALFORMED):
            if number < MAX_DESCRIBED_RUNS and (entry := read_start(home.run(id))):
                command = text.shorten(text.command_line(map(from_name, entry.data.argv)), 70)
        yield Candidate(word, command)


def _list_groups() -> Iterator[Candidate]:
    from ..runs.lookup import newest_first
    from ..settings import load_settings
    from ..state_dir import StateDir

    return map(Candidate, dict.fromkeys(run.group for run in newest_first(StateDir(load_settings().home))))
