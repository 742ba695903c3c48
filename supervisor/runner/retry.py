"""Saves each run's request without its secrets, and rebuilds it for `supervisor retry`.

The journal is not enough: it has no variables, and its command and policy are masked. In a saved request, each secret
is replaced by the name of the variable from which a retry takes it.
"""

import contextlib
import json
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from hashlib import sha256
from itertools import count
from pathlib import Path
from typing import Any

from .. import limits, text
from ..console import notice
from ..errors import CannotDecide, UsageError
from ..fs import read_file, real_path, write_file
from ..holds.detached import CUDA_VARIABLES, without_hold
from ..journal.entries import RunStart
from ..journal.values import Json, from_name
from ..outcome.facts import MALFORMED
from ..policy import secret_rules
from ..policy.environment import SandboxEnvironment
from ..policy.load import PolicyLayer, ResolvedPolicy, merge_saved_layers, presets, resolve_policy
from ..policy.secrets import SecretMask, find_secret, may_be_secret
from ..policy.types import url_variable_name
from ..runs import order
from ..runs.liveness import has_ended
from ..runs.lookup import newest_first, read_facts, read_start
from ..state_dir import RunFolder, StateDir
from .submission import Submission

FORMAT = 1
FLAGS_LAYER = "flags"
# A text with secrets is stored as {PARTS: [text, variable, text, ...]}. No policy has a key like this.
PARTS = "$parts"
UNNAMED_PREFIX = "RETRY_SECRET_"
# A value like this could be a passphrase under a name that does not say so.
PASSPHRASE = re.compile(r"(?=.*[^\d_e+-])[\w!@#$%^&*+-]{12,}")
ALLOCATION_VARIABLES = re.compile(r"SLURMD?_.*")


def save_request(
    start: RunStart,
    submission: Submission,
    resolved: ResolvedPolicy,
    environ: Mapping[str, str],
    mask: SecretMask,
    home: StateDir,
) -> None:
    """Store a run's request, and make the run the newest in the order of submission.

    `environ` is the submitter's, and `mask` knows the run's secrets.
    """
    project, remover = os.fsdecode(from_name(start.workspace)), _SecretRemover(mask, environ)
    os.umask(umask := os.umask(0o077))
    passed = _passed_variables(resolved, without_hold(environ), Path(project))
    agent_only = passed.keys() - _passed_variables(resolved, without_hold(environ), Path(project), checks_only=True)
    listed = [*resolved.policy.sandbox.env, *(entry for check in resolved.policy.contract.check for entry in check.env)]
    prefixes = tuple(entry[:-1] for entry in listed if entry.endswith("*"))
    unsaved = {
        name: _checksum(start.run, passed.pop(name))
        for name, value in list(passed.items())
        if PASSPHRASE.fullmatch(value) and not (name in listed or name.startswith(prefixes))
    }
    request = {
        "format": FORMAT,
        "argv": remover.from_text("\0".join(submission.argv)),
        "directory": project,
        "fields": submission.plain_fields() | {"name": start.name or None, "group": start.group or None},
        "policies": [found for name in submission.policies if (found := _locate_policy(name, Path(project)))],
        "layers": [
            vars(layer) | {"values": remover.from_policy(layer.values), "digest": _digest_layer(layer)}
            if not layer.preset
            else vars(layer)
            for layer in resolved.layers
        ],
        "variables": {name: remover.from_variable(name, value) for name, value in passed.items()},
        "unsaved": unsaved,
        "agent_only": sorted(agent_only),
        "umask": umask,
    }
    path, encoded = home.run(start.run).request, json.dumps(request).encode()
    path.parent.mkdir(mode=0o700, exist_ok=True)
    write_file(path, b"%s\n%s\n" % (sha256(encoded).hexdigest().encode(), encoded))
    order.append(start, home, lambda: newest_first(home))


def _checksum(run: str, value: str) -> str:
    """Return enough of a digest to notice another value, and too little to find out this one."""
    return sha256(os.fsencode(run + value)).hexdigest()[:4]


def _recall_unsaved(checksums: Mapping[str, str], run: str) -> dict[str, str]:
    """Return this process's values of the variables that were not saved. Each must be as it was, or empty."""
    values = {name: os.environ[name] for name in checksums if name in os.environ}
    known = {name for name, value in values.items() if not value or _checksum(run, value) == checksums[name]}
    if other := [name for name in checksums if name not in known]:
        raise UsageError(
            f"run {run} had a different value in {', '.join(other)}. The value was not saved, since it may be a secret",
            hint="Set the same value, or an empty one to run without it: "
            f"{' '.join(f'{name}=...' for name in other)} supervisor retry {run}",
        )
    return {name: value for name, value in values.items() if value}


def _passed_variables(
    resolved: ResolvedPolicy, environ: Mapping[str, str], project: Path, *, checks_only: bool = False
) -> dict[str, str]:
    """Return the variables of `environ` that reach the agent or a check."""
    environment = SandboxEnvironment(resolved, environ, project)
    given = [
        {} if checks_only else environment.for_agent(),
        *map(environment.for_check, resolved.policy.contract.check),
    ]
    return {
        name: value
        for name, value in environ.items()
        if any(variables.get(name) == value for variables in given) and not ALLOCATION_VARIABLES.fullmatch(name)
    }


def _locate_policy(name: str, project: Path) -> str | None:
    """Return a value of --policy that means the same from any folder, or None for a pipe."""
    if name.lower() in presets():
        return name
    return next((str(real_path(p)) for p in (Path(os.path.expanduser(name)), project / name) if p.is_file()), None)


def _digest_layer(layer: PolicyLayer) -> str | None:
    """Return the digest of a file's layer. The flags get none, since it would help to guess a secret in them."""
    return None if layer.source == FLAGS_LAYER else sha256(json.dumps(layer.values).encode()).hexdigest()


class _SecretRemover:
    """Replaces each secret by the name of the variable that holds it, or else by a new name."""

    def __init__(self, mask: SecretMask, environ: Mapping[str, str]) -> None:
        self._mask = mask
        self._names = {value: name for name, value in environ.items() if any(mask.find_values(os.fsencode(value)))}

    def _name(self, secret: str) -> str:
        unused = (name for number in count(1) if (name := f"{UNNAMED_PREFIX}{number}") not in self._names.values())
        return self._names.setdefault(secret, next(unused))

    def from_text(self, value: str) -> Any:
        data = os.fsencode(value)
        if not (spans := [(span.start, span.end) for span in self._mask.find(data, is_command=True)]):
            return value
        # Only the whole of a variable, such as a URL with a password, can be put back.
        for whole in map(os.fsencode, self._names):
            found = (match.span() for match in re.finditer(re.escape(whole), data))
            spans += [(start, end) for start, end in found if any(start <= a and b <= end for a, b in spans)]
        merged: list[list[int]] = []
        for start, end in sorted(spans):
            if merged and start < merged[-1][1]:
                merged[-1][1] = max(end, merged[-1][1])
            else:
                merged.append([start, end])
        parts, done = [], 0
        for start, end in merged:
            parts += [os.fsdecode(data[done:start]), self._name(os.fsdecode(data[start:end]))]
            done = end
        return {PARTS: [*parts, os.fsdecode(data[done:])]}

    def from_variable(self, name: str, value: str, prefix: str = "") -> Any:
        """Return `prefix` and a variable's value, of which nothing is kept if it may be a secret."""
        is_setting = re.fullmatch(r"(?i)[\d._e+-]{0,12}|true|false|<.*>", value) or os.path.exists(value)
        has_secret_name = secret_rules.classify_name(name) not in ("other", "setting") and not is_setting
        if has_secret_name or find_secret(name, value, named=True) or may_be_secret(name, value):
            return {PARTS: [prefix, name, ""]}
        kept = self.from_text(value)
        return prefix + kept if isinstance(kept, str) else {PARTS: [prefix + kept[PARTS][0], *kept[PARTS][1:]]}

    def from_policy(self, value: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            return {name: self.from_policy(item, f"{key}.{name}") for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.from_policy(item, key) for item in value]
        if not isinstance(value, str):
            return value
        if key == ".notify.command" or (key == ".notify.urls" and not url_variable_name(value)):
            return {PARTS: ["", self._name(value), ""]}
        if key.endswith(".env") and "=" in value:
            name, _, given = value.partition("=")
            return self.from_variable(name, given, f"{name}=")
        return self.from_text(value)


class _SecretRestorer:
    """Puts secrets back from this process's variables, and collects the names of those that are not set."""

    def __init__(self) -> None:
        self.missing: dict[str, str] = {}  # Each with the text that came before it.

    def restore(self, value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(self.restore, value))
        if not isinstance(value, dict):
            return value
        if PARTS not in value:
            return {name: self.restore(item) for name, item in value.items()}
        parts = list(value[PARTS])
        for at in range(1, len(parts), 2):
            if parts[at] not in os.environ:
                self.missing.setdefault(parts[at], parts[at - 1].replace("\0", " ")[-30:].strip())
            parts[at] = os.environ.get(parts[at], "")
        return "".join(parts)

    def raise_if_missing(self, run: str) -> None:
        if not self.missing:
            return
        described = [
            f'{name} (which came after "{before}")' if name.startswith(UNNAMED_PREFIX) and before else name
            for name, before in self.missing.items()
        ]
        example = " ".join(f"{name}=..." for name in self.missing)
        raise UsageError(
            f"secrets are not kept on disk, so run {run} needs {', '.join(described)} again",
            hint=f"Use: {example} supervisor retry {run}",
        )


@dataclass(frozen=True)
class Retry:
    """An earlier run's submission, with the variables and umask to submit it under."""

    submission: Submission
    environ: dict[str, str]
    umask: int


def rebuild(folder: RunFolder, home: StateDir, *, checks_only: bool = False) -> Retry:
    """Rebuild the request of a run that has ended. Its policy is the one that it had, whatever the files say now.

    With `checks_only`, the agent will not run, so the secrets in its command and in its own variables are not needed.
    """
    run, secrets = folder.path.name, _SecretRestorer()
    if not has_ended(folder, home):
        raise UsageError(f"run {run} has not ended", hint=f"To start it again, first use: supervisor stop {run}")
    saved = _load(folder)
    project = Path(saved["directory"])
    if not project.is_dir() or real_path(project) != project:
        raise UsageError(f"run {run} cannot start again: its folder {project} has gone, or has become a link.")
    for name in saved.get("agent_only", ()) if checks_only else ():
        saved["variables"].pop(name, None)
        saved["unsaved"].pop(name, None)
    argv = (_SecretRestorer() if checks_only else secrets).restore(saved["argv"]).split("\0")
    variables = secrets.restore(saved["variables"])
    layers = _restore_layers(saved, argv[0], secrets, run)
    secrets.raise_if_missing(run)
    variables |= _recall_unsaved(saved["unsaved"], run)

    # The agent gets the variables that it had, and no others. A choice of GPUs in this shell still applies.
    passed = _passed_variables(merge_saved_layers(layers), os.environ, project)
    environ = {name: value for name, value in os.environ.items() if name not in passed} | variables
    environ |= {name: os.environ[name] for name in CUDA_VARIABLES if name in os.environ}
    submission = Submission.from_stored(argv, str(project), saved["fields"])
    # `prune` may have removed a run that this one followed long ago.
    after = [run for run in _latest_retries(submission.after, home) if read_start(home.run(run))]
    if len(after) < len(submission.after):
        notice(f"a run that {run} waited for (--after) has been pruned, so the new run does not wait for it")
    if submission.is_job and not submission.copy and _has_unapplied_work(folder):
        notice(
            f"run {run} left changes in its copy, which this run will not see",
            hint=f"To list them: supervisor diff {run}",
        )
    submission = replace(submission, policies=saved["policies"], layers=layers, after=after, retry_of=run)
    return Retry(submission, environ, saved["umask"])


def _has_unapplied_work(folder: RunFolder) -> bool:
    with contextlib.suppress(UsageError, CannotDecide):
        return os.path.isdir(from_name(read_facts(folder).start.data.copy or ""))
    return False


def _load(folder: RunFolder) -> Json:
    run = folder.path.name
    try:
        digest, encoded, _ = read_file(folder.request, 4 * limits.MAX_JOB_BYTES).split(b"\n")
        if sha256(encoded).hexdigest().encode() != digest:
            raise ValueError
        saved: Json = json.loads(encoded)
    except (OSError, *MALFORMED) as error:
        why = "were not saved" if isinstance(error, FileNotFoundError) else "are damaged"
        start = read_start(folder)
        command = text.command_line(map(from_name, start.data.argv)) if start else "COMMAND"
        if start and not start.data.base:
            where = shlex.quote(os.fsdecode(from_name(start.data.workspace)))
            command = f"supervisor run -C {where} -- {command}"
        raise UsageError(
            f"the settings of run {run} {why}", hint=f"Start it yourself, with its flags: {command}"
        ) from None
    if saved["format"] > FORMAT:
        raise UsageError(f"run {run} was submitted by a newer version", hint="Upgrade supervisor.")
    return saved


def _restore_layers(saved: Json, program: str, secrets: _SecretRestorer, run: str) -> list[PolicyLayer]:
    """Return the saved layers. One whose file has not changed is read again, with any secrets that it holds."""
    flags = next(secrets.restore(layer["values"]) for layer in saved["layers"] if layer["source"] == FLAGS_LAYER)
    current: dict[str | None, Json] = {}
    with contextlib.suppress(UsageError):
        layers = resolve_policy(Path(saved["directory"]), program, saved["policies"], flags).layers
        current = {_digest_layer(layer): layer.values for layer in layers if not layer.preset}
    if {*current, None} != {layer.get("digest") for layer in saved["layers"]}:
        notice(
            f"using the same policy as run {run}, although the policy files have changed since",
            hint="To use the changed files, start a new run with supervisor run.",
        )
    current.pop(None, None)
    return [
        PolicyLayer(
            layer["source"],
            current.get(layer.get("digest")) or secrets.restore(layer["values"]),
            layer["preset"],
            layer["from_repository"],
        )
        for layer in saved["layers"]
    ]


def _latest_retries(runs: Sequence[str], home: StateDir) -> list[str]:
    """Replace each run by its newest retry, so that a chain of jobs can be retried link by link."""
    unseen, newer = set(runs), []
    for listed in newest_first(home) if runs else ():
        unseen.discard(listed.id)
        if not unseen:
            break
        newer.append(listed.id)
    original, latest = {run: run for run in runs}, {run: run for run in runs}
    for run in reversed(newer):
        if (start := read_start(home.run(run))) and (first := original.get(start.data.retry_of or "")):
            original[run], latest[first] = first, run
    return list(latest.values())
