"""The commands `run`, `retry` and `check`. Most of their flags are declared in policy/schema.py."""

import json
import os
import shlex
import signal
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from .. import text
from ..console import notice, write_stderr
from ..errors import Stopped, UsageError
from ..journal.values import name_text
from ..policy.environment import SandboxEnvironment
from ..policy.load import PolicyLayer, agent_warnings, flag_layer, resolve_policy
from ..policy.secrets import redact_policy
from ..state_dir import StateDir
from .common import (
    CommandArgument,
    Texts,
    command_settings,
    option,
    parse_choice,
    refresh_slurm_jobs,
    with_policy_flags,
    write,
)
from .main import exit_by_sigint

if TYPE_CHECKING:
    from ..runner.submission import Submission
    from ..settings import Settings

DirectoryOption = Annotated[str | None, option("DIR", "The workspace. Default: the current folder.", "-C")]
PolicyOption = Annotated[Texts, option("NAME|FILE", "Add a preset or a policy file.")]
DetachOption = Annotated[bool, typer.Option("--detach", help="Queue the run, print its id, and return.")]
AfterOption = Annotated[Texts, option("RUN", "Start only after that run has exited 0 or was accepted. Repeatable.")]
PriorityOption = Annotated[int | None, option("N", "Your queued jobs with a higher N start first. Default: 0.")]
COMMENT_COLUMN = 60


@with_policy_flags
def run(
    command: CommandArgument = None,
    directory: DirectoryOption = None,
    policy: PolicyOption = None,
    *,
    name: Annotated[str | None, option("NAME", "A name for the run. You can use it instead of the id.")] = None,
    group: Annotated[str | None, option("GROUP", "The group, such as a sweep, that the run belongs to.")] = None,
    copy: Annotated[bool, typer.Option("--copy", help="Work in a private copy, and do not change the folder.")] = False,
    copies: Annotated[int | None, option("N", "Start N runs as a group, each in a private copy.")] = None,
    detach: DetachOption = False,
    tty: Annotated[bool, typer.Option("--tty", help="With --detach: give it a terminal that attach can join.")] = False,
    live: Annotated[
        bool,
        typer.Option("--live", help="Run a queued job on the files as they are when it starts, not as they are now."),
    ] = False,
    after: AfterOption = None,
    priority: PriorityOption = None,
    on: Annotated[str | None, option("slurm", "Submit it through sbatch, print its id, and return.")] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the policy and where each setting comes from, and exit.")
    ] = False,
    **options: Any,
) -> int:
    """Run an agent or a job in a sandbox, check its work, and sign the verdict.

    Exit codes: 0 passed, 1 failed, 2 void (the result cannot be trusted), 3 review (a person must decide).
    With nothing to check, it exits with the command's status. 75: a GPU or resource did not become free in time.
    125: the command could not start. 130: the run was stopped. 70: supervisor itself failed.

    \b
    Examples:
      supervisor run --hold card --holder nightly --contract "pytest -q" -- ./agent.sh
      supervisor run --detach --gpus 1 --after last -- python train.py
      supervisor run --copies 3 --name fix --contract "pytest -q" -- ./agent.sh
    """
    if dry_run:
        print_policy(command or [], directory, policy or [], options)
        return 0
    if on is not None:
        on = parse_choice(on, ["slurm"], "--on")
    from ..runner.submission import Submission

    submission = Submission(
        command or [],
        directory,
        policy or [],
        options,
        after=after or (),
        name=name,
        group=group,
        priority=priority or 0,
        detach=detach,
        on=on,
        tty=tty,
        copy=copy,
        copies=copies,
        live=live,
    )
    return (_start if copies is None else _start_group)(submission, command_settings())


def retry(
    run: Annotated[
        str, typer.Argument(metavar="RUN", help='A run\'s name, its id (or the start or end of it), or "last".')
    ] = "last",
    detach: DetachOption = False,
    after: AfterOption = None,
    priority: PriorityOption = None,
) -> int:
    """Start a finished run again, with the same command, policy and variables.

    It starts as it did before: in this terminal, in the queue or on Slurm. It keeps its name and group, and works on
    the files as they are now, so a job can resume from its checkpoint. Secrets come from this shell's variables.

    \b
    Example:
      supervisor retry last
    """
    from ..api.run import resume_submission
    from ..runs.lookup import find_run

    settings = command_settings()
    folder = find_run(run, home := StateDir(settings.home))
    if folder.path.parent != home.runs:
        raise UsageError(f"{run} is not a run in {home.runs}", hint="To list the runs: supervisor ps --all")
    refresh_slurm_jobs(home, folder.path.name)
    was = resume_submission(folder, home)
    priority = was.priority if priority is None else priority
    return _start(replace(was, detach=detach or was.detach, after=after or was.after, priority=priority), settings)


def _start(submission: "Submission", settings: "Settings") -> int:
    """Run or queue a submission, print its summary or id, and return the exit code."""
    # All are imported before the run, during which an upgrade may replace them.
    from ..api.run import dispatch
    from ..outcome.rules import judge
    from .render import format_summary

    sealed = dispatch(submission, settings)
    if isinstance(sealed, str):
        _print_id(sealed)
        if submission.tty:
            notice(f"to see its terminal and type in it: supervisor attach {sealed}")
        return 0
    write_stderr(format_summary(sealed.facts, "done", sealed.folder, fd=2))
    code = judge(sealed.facts).exit_code
    if sealed.signals.stop == signal.SIGINT and code == Stopped.exit_code:
        exit_by_sigint(key_withheld=sealed.signals.key_withheld)
    return code


def _start_group(submission: "Submission", settings: "Settings") -> int:
    """Run or queue the runs of `--copies`. Return 0 if all exited 0, or else the code of the first that did not."""
    from ..api.run import dispatch_group
    from ..outcome.rules import judge
    from ..runs.lookup import read_facts
    from .render import format_summary

    ended = []
    for folder in dispatch_group(submission, settings):
        if submission.is_job:
            _print_id(folder.path.name)
            continue
        ended.append(facts := read_facts(folder))
        write_stderr("\n" + format_summary(facts, "done", folder, fd=2))
    if not ended:
        return 0
    judgements, group = [judge(facts) for facts in ended], name_text(ended[0].start.data.group or "")
    outcomes = Counter(judgement.outcome for judgement in judgements).most_common()
    counted = ", ".join(f"{count} {outcome}" for outcome, count in outcomes)
    write_stderr("")
    notice(
        f"{counted}, of {text.count(len(ended), 'run')}",
        hint=f"To rank them: supervisor compare --group {shlex.quote(group)}",
    )
    return next((judgement.exit_code for judgement in judgements if judgement.exit_code), 0)


def _print_id(run: str) -> None:
    try:
        write(f"{run}\n")
    except OSError as error:
        # Do not fail: the caller would submit the job a second time.
        notice(f"run {run} is queued, but its id could not be printed: {error.strerror}")


def print_policy(argv: Sequence[str], directory: str | None, policies: Sequence[str], options: dict[str, Any]) -> None:
    """Print the resolved policy as TOML for `--dry-run`, each line with the layer that it came from."""
    from ..runner.request import find_workspace

    workspace = find_workspace(directory)
    resolved = resolve_policy(workspace, argv[0] if argv else "", policies, flag_layer(options, workspace))
    for line in (*resolved.notices, *agent_warnings(resolved.policy.agent, argv)):
        notice(line)
    mask = SandboxEnvironment(resolved, os.environ).mask
    layers = [PolicyLayer(layer.source, mask.mask_nested(redact_policy(layer.values))) for layer in resolved.layers]
    for line, source in _toml_lines(mask.mask_nested(redact_policy(resolved.policy.model_dump())), layers):
        write(text.printable(f"{line:{COMMENT_COLUMN}}  # {source}" if source else line) + "\n")


def _toml_lines(policy: dict[str, Any], layers: list[PolicyLayer]) -> Iterator[tuple[str, str]]:
    """Yield each line of the policy's TOML, with the name of the layer that set it."""
    tables = {"": {key: value for key, value in policy.items() if not isinstance(value, dict)}}
    tables |= {key: value for key, value in policy.items() if isinstance(value, dict)}
    for table, values in tables.items():
        sources = [(layer.source, layer.values.get(table, {}) if table else layer.values) for layer in layers[::-1]]
        non_empty = {key: value for key, value in values.items() if value not in (None, [])}
        if table and non_empty:
            yield from (("", ""), (f"[{table}]", ""))
        for key, value in non_empty.items():
            if not isinstance(value, list):
                source = next((name for name, given in sources if key in given), "built in")
                yield f"{key} = {_format_toml(value)}", source
                continue
            yield f"{key} = [", ""
            for item in value:
                names = (name for name, given in sources for entry in given.get(key, ()) if _is_source(entry, item))
                yield f"  {_format_toml(item)},", next(names, "built in")
            yield "]", ""


def _is_source(given: Any, resolved: Any) -> bool:
    """Whether a layer's item is the source of an item of the merged policy, where a table also has its defaults."""
    if isinstance(given, dict):
        return all(_is_source(value, resolved.get(key)) for key, value in given.items())
    return bool(given == resolved)


def _format_toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{k} = {_format_toml(v)}" for k, v in value.items() if v not in (None, [])) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(_format_toml, value)) + "]"
    return json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value, ensure_ascii=False)


@with_policy_flags
def check(
    base: Annotated[
        str,
        typer.Option(metavar="REV", help="The git revision to compare with. The code must pass that revision's tests."),
    ],
    directory: DirectoryOption = None,
    policy: PolicyOption = None,
    **options: Any,
) -> int:
    """Check the changes since a git revision, as if an agent had made them, and sign the verdict.

    No agent runs. Exit codes: 0 passed, 1 failed, 2 void (the result cannot be trusted), 3 review (a person must
    decide).

    \b
    Examples:
      supervisor check --base main --contract "pytest -q"
      supervisor check --base "$(git merge-base origin/main HEAD)" --contract "npm test"
    """
    from ..api import run as api
    from ..outcome.rules import judge
    from .render import format_summary

    sealed = api.check(base, directory, policy or [], options, command_settings())
    write_stderr(format_summary(sealed.facts, "done", sealed.folder, fd=2))
    return judge(sealed.facts).exit_code
