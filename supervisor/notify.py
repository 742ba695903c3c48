"""Notifies the user that a run is sealed, through apprise URLs and a shell command. Nothing here changes a verdict.

The settings are saved beside the record until the run is sealed, so that whichever process seals it can notify.
"""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from itertools import pairwise
from pathlib import Path

from . import limits, shell, text
from .console import log, notice
from .errors import UsageError
from .fs import is_within, memory_file, read_file, real_path, write_file
from .install import python_command
from .journal.values import Json, name_text
from .outcome.facts import MALFORMED, Facts
from .outcome.rules import judge
from .policy.schema import Policy
from .policy.types import expand_url, redact_url, url_variable_name
from .runs.lookup import read_facts
from .state_dir import RunFolder, StateDir
from .summary import describe_agent_ending, heading_parts, summary_rows
from .verdict.report import run_json

EXIT_REFUSED = 3
COMMAND_KEY = "notify.command"
APPRISE_TYPES = {"passed": "success", "review": "warning", "unchecked": "info", "failed": "failure", "void": "failure"}
# Chat markup with which a file's name could mention a whole channel, or become a link under another name.
CHAT_MARKUP = re.compile(r"@(?=everyone|here|channel|all|room)|<(?=[!@#]|\w+:)|\](?=\()")
# The variables that a command needs to run at all, or to reach a desktop or a proxy.
BASIC_VARIABLES = re.compile(
    r"PATH|HOME|USER|LOGNAME|LANG|LC_.*|TZ|DISPLAY|DBUS_.*|XDG_.*|SUPERVISOR_HOME|(?i:\w+_proxy)"
)
# The variables that say where programs and their modules are found.
SEARCH_PATHS = re.compile(r"\w*PATH|PYTHONHOME|PYTHONUSERBASE|LD_PRELOAD|BASH_ENV|ENV|PERL5LIB|RUBYLIB|VIRTUAL_ENV")
INTERPRETER = re.compile(r"(ba|da|z)?sh|python[\d.]*|node|perl|ruby|source|\.")


@dataclass(frozen=True)
class NotifyConfig:
    """The policy's `notify` table with its URLs expanded, and the folder and variables for its command."""

    urls: list[str]
    command: str | None
    on: list[str]
    timeout: float
    folder: str
    variables: dict[str, str]
    format: int = 1


def build_config(policy: Policy, project: Path, environ: Mapping[str, str]) -> NotifyConfig | None:
    """Return a run's notification settings, or None if it notifies nobody."""
    table = policy.notify
    if not table.urls and not table.command:
        return None
    writable = _agent_writable(policy, project)

    def is_safe(folder: str) -> bool:
        return os.path.isabs(folder) and not is_within(real_path(folder), writable)

    # The command runs outside every sandbox, so its search paths must not lead to anything that the agent wrote.
    variables = {name: value for name, value in environ.items() if not SEARCH_PATHS.fullmatch(name)}
    for name in environ.keys() - variables.keys():
        if safe := ":".join(filter(is_safe, environ[name].split(":"))):
            variables[name] = safe
    home, urls = environ.get("HOME", ""), [expand_url(url, environ) for url in table.urls]
    return NotifyConfig(urls, table.command, list(table.on), table.timeout, home if is_safe(home) else "/", variables)


def _agent_writable(policy: Policy, project: Path) -> list[Path]:
    return [project, *(real_path(project / os.path.expanduser(path)) for path in policy.sandbox.write)]


def validate(policy: Policy, project: Path) -> None:
    """Refuse unusable URLs, and a command that the agent could rewrite. Later, a mistake would only cause silence."""
    for number, url in enumerate(policy.notify.urls, start=1):
        import apprise

        if not (expanded := expand_url(url, os.environ)):
            raise UsageError(f"notify.urls: {url_variable_name(url)} is not set here", hint="Set it to the URL.")
        if not apprise.Apprise().add(expanded):
            raise UsageError(
                f"notify.urls: apprise cannot use URL number {number} ({redact_url(url)}). Its service is unknown, a "
                "part is missing, or it needs another library",
                hint="Test it with: apprise -vv -b test URL",
            )
    if (config := build_config(policy, project, os.environ)) is None:
        return
    for program in _executed_files(config.command or ""):
        path = real_path(Path(config.folder, os.path.expanduser(os.path.expandvars(program))))
        if is_within(path, _agent_writable(policy, project)) or (not path.exists() and (project / program).is_file()):
            raise UsageError(
                f"notify.command runs outside the sandbox, and the agent could rewrite {program}",
                hint="Keep it outside the workspace and the writable paths, and give its absolute path.",
            )


def _executed_files(line: str) -> Iterator[str]:
    """Yield the programs that a shell line names by their paths, and the scripts that it gives to interpreters."""
    commands = shell.parse_nested(line)
    for node in shell.walk(os.fsencode(line)) if line else ():
        if node.type in ("command_substitution", "process_substitution"):
            commands += shell.parse_nested(shell.node_text(node).strip().lstrip("$<>").strip("`"))
    for command in commands:
        if command.heredoc and not shell.SHELLS.isdisjoint(map(os.path.basename, command.words)):
            yield from _executed_files(command.heredoc)
        yield from (word for word in command.words[:1] if "/" in word)
        yield from (word for before, word in pairwise(command.words) if INTERPRETER.fullmatch(os.path.basename(before)))


def save(config: NotifyConfig | None, run: str, home: StateDir) -> None:
    """Save a run's notification settings, with only the basic variables and those that the command names."""
    if config:
        named = set(re.findall(r"\$\{?(\w+)", config.command or ""))
        kept = {
            name: value for name, value in config.variables.items() if name in named or BASIC_VARIABLES.fullmatch(name)
        }
        home.notify_configs.mkdir(mode=0o700, exist_ok=True)
        write_file(home.notify_configs / run, json.dumps(asdict(replace(config, variables=kept))).encode())


def pop(run: str, home: StateDir) -> NotifyConfig | None:
    """Read and delete a run's notification settings. Only one of several callers gets them."""
    path = home.notify_configs / run
    with contextlib.suppress(OSError, RecursionError, *MALFORMED):
        try:
            saved = read_file(path, limits.MAX_JOB_BYTES)
        finally:
            path.unlink()
        fields = json.loads(saved)
        return NotifyConfig(**{key: fields[key] for key in NotifyConfig.__dataclass_fields__})
    return None


def send(config: NotifyConfig | None, folder: RunFolder, facts: Facts | None = None) -> None:
    """Send a sealed run's notifications. A failure is reported but never raised, since the verdict stands."""
    try:
        if config:
            _send_all(config, facts or read_facts(folder), folder)
    except (Exception, KeyboardInterrupt) as error:
        log("error", "notify.failed", run=folder.path.name, exc_info=error)
        notice(
            f"could not notify ({type(error).__name__}). This does not affect the verdict of run {folder.path.name}."
        )


def _send_all(config: NotifyConfig, facts: Facts, folder: RunFolder) -> None:
    """Notify every recipient, unless `notify.on` excludes the outcome. Each has a process, so none delays another."""
    judgement = judge(facts)
    if config.on and judgement.outcome not in config.on:
        return
    title, body = _message(facts, folder, judgement.outcome)
    senders: list[tuple[str, subprocess.Popen[bytes] | OSError]] = []
    if config.command:
        start, payload = facts.start.data, run_json(facts, "done", folder)
        payload |= {"exit_code": judgement.exit_code, "title": title, "summary": body}
        payload |= {"argv": start.argv, "workspace": start.workspace, "host": start.host}
        env = config.variables | {"SUPERVISOR_RUN": facts.run, "SUPERVISOR_OUTCOME": judgement.outcome}
        senders.append((COMMAND_KEY, _spawn(["/bin/sh", "-c", config.command], payload, config.folder, env, 2)))
    title, body = (CHAT_MARKUP.sub("\\g<0>\N{ZERO WIDTH SPACE}", part) for part in (title, body))
    for url in config.urls:
        payload = {"url": url, "title": title, "body": body, "kind": APPRISE_TYPES.get(judgement.outcome, "warning")}
        # Its output is discarded, since what a library prints may quote the URL.
        sender = _spawn(python_command("supervisor.notify"), payload, "/", config.variables, subprocess.DEVNULL)
        senders.append((redact_url(url), sender))

    deadline = time.monotonic() + config.timeout
    for name, process in senders:
        if why := process.strerror if isinstance(process, OSError) else _wait_for_sender(name, process, deadline):
            log("warning", "notify.failed", run=facts.run, by=name, why=why)
            notice(f"could not notify by {name}: {why}. This does not affect the verdict of run {facts.run}.")


def _message(facts: Facts, folder: RunFolder, outcome: str) -> tuple[str, str]:
    """Return a notification's title and body, without the checks' output, which must not leave the machine."""
    project = text.shorten(os.path.basename(name_text(facts.start.data.workspace)), 60)
    title = text.printable(f"{outcome.upper()}: {project} on {name_text(facts.start.data.host)}")
    if ending := describe_agent_ending(facts):
        title += f" ({ending})"
    rows = [(label, says) for label, says in summary_rows(facts, "done", folder) if label or not says.startswith("| ")]
    lines = [text.printable(f"{label}: {says}" if label else f"  {says}") for label, says in rows]
    return title, "\n".join(["   ".join([f"run {facts.run}", *heading_parts(facts)]), *lines])


def _spawn(
    argv: list[str], payload: Json, cwd: str, env: dict[str, str], out: int
) -> subprocess.Popen[bytes] | OSError:
    """Start a process with the payload as JSON on its standard input, where other users cannot see it."""
    try:
        with memory_file(json.dumps(payload).encode() + b"\n") as file:
            cwd = cwd if os.path.isdir(cwd) else "/"
            return subprocess.Popen(argv, stdin=file, stdout=out, stderr=out, cwd=cwd, env=env, start_new_session=True)
    except OSError as error:
        return error


def _wait_for_sender(name: str, process: subprocess.Popen[bytes], deadline: float) -> str | None:
    """Wait for a sender, and kill it at the deadline. Return why it failed, or None."""
    try:
        status = process.wait(max(0, deadline - time.monotonic()))
    except subprocess.TimeoutExpired:
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        return "it took longer than notify.timeout, and was ended"
    if name != COMMAND_KEY and status == EXIT_REFUSED:
        return "the service refused it, or could not be reached"
    return None if status == 0 else f"it exited {status}" if status > 0 else f"{text.signal_name(-status)} ended it"


if __name__ == "__main__":  # The sender for one URL.
    import apprise

    message = json.load(sys.stdin)
    service = apprise.Apprise(asset=apprise.AppriseAsset(app_id="supervisor", app_desc="supervisor"))
    sent = service.add(message["url"]) and service.notify(
        message["body"], message["title"], notify_type=message["kind"], body_format="text"
    )
    sys.exit(0 if sent else EXIT_REFUSED)
