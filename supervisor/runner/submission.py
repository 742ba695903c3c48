"""What the user submitted: a run's command, folder and flags, before any of it is resolved."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from importlib.util import find_spec
from typing import Any

from .. import limits, text
from ..errors import UsageError
from ..journal.values import Json
from ..policy.load import PolicyLayer
from ..state_dir import UNDO_PREFIX

# A job and a saved request keep these in resolved form. They keep every other field as it is, so it must be JSON.
_RESOLVED_FIELDS = ("argv", "directory", "policies", "options", "layers")
_RUN_ID = re.compile(r"\d{8}-\d{6}-[0-9a-f]{4}")


@dataclass(frozen=True)
class Submission:
    """The arguments of `supervisor run`. `retry` rebuilds them."""

    argv: Sequence[str]
    directory: str | None = None
    policies: Sequence[str] = ()
    options: Mapping[str, Any] = field(default_factory=dict)  # The policy's flags, by their Python keywords.
    layers: Sequence[PolicyLayer] = ()  # An earlier run's policy, which replaces `policies` and `options`.
    after: Sequence[str] = ()  # The runs that must first exit 0, or be accepted. A request has their ids.
    name: str | None = None
    group: str | None = None
    priority: int = 0
    detach: bool = False
    on: str | None = None
    tty: bool = False
    retry_of: str | None = None
    copy: bool = False
    copy_root: str | None = None  # The private copy, once it has been made.
    copies: int | None = None  # How many runs to start together, each in a copy.
    copy_number: int | None = None  # From 1, once this is one of them.
    live: bool = False
    manifest: str | None = None  # Of a job's files as they were submitted, once they have been stored.

    @property
    def is_job(self) -> bool:
        return self.detach or self.on is not None

    def validate(self) -> None:
        """Raise UsageError for what is wrong on any host and under any policy."""
        if not self.argv or not self.argv[0]:
            raise UsageError("there is no command to run", hint="Put it after two dashes: supervisor run -- ./agent.sh")
        for flag, label in (("--name", self.name), ("--group", self.group)):
            if label is not None:
                _validate_label(label, flag)
        name = (self.name or "").lower()
        if name == "last" or name.startswith((".", "/", "~", UNDO_PREFIX)) or _RUN_ID.fullmatch(name):
            raise UsageError(
                f'--name: "{self.name}" looks like a path or like a reference to another run',
                hint="Choose another name.",
            )
        if type(self.priority) is not int or abs(self.priority) > limits.MAX_PRIORITY:
            raise UsageError(f"--priority must be a whole number from -{limits.MAX_PRIORITY} to {limits.MAX_PRIORITY}.")
        if self.tty and not (self.detach or self.on):
            raise UsageError("--tty gives a queued job a terminal, and this run is not queued", hint="Add --detach.")
        if self.tty and not find_spec("pyghostty"):
            raise UsageError("--tty needs the package pyghostty", hint="Install it with: pip install pyghostty==0.1.3")
        if self.priority and self.on:
            raise UsageError(
                "--priority does not apply on Slurm", hint='To delay a job, set slurm.options = ["--nice=100"]'
            )
        if self.priority and not self.detach:
            raise UsageError("--priority orders your queued jobs, and this run is not queued", hint="Add --detach.")
        if self.copies is not None and (type(self.copies) is not int or not 1 <= self.copies <= limits.MAX_COPIES):
            raise UsageError(f"--copies must be a whole number from 1 to {limits.MAX_COPIES}.")
        if self.live and (self.copy or self.copies):
            flag = "--copies" if self.copies else "--copy"
            raise UsageError(
                f"--live works in the folder itself, and {flag} in a private copy", hint="Leave out one of them."
            )

    def plain_fields(self) -> Json:
        """Return the fields that are stored as they are."""
        return {item.name: getattr(self, item.name) for item in fields(self) if item.name not in _RESOLVED_FIELDS}

    @classmethod
    def from_stored(cls, argv: Sequence[str], directory: str, stored: Json) -> "Submission":
        """Rebuild a submission from `plain_fields`. A field that an earlier version did not store gets its default."""
        return cls(argv, directory, **{name: stored[name] for name in cls(argv).plain_fields() if name in stored})


def _validate_label(label: object, flag: str) -> None:
    if not isinstance(label, str) or not label.strip():
        raise UsageError(f"{flag} cannot be empty", hint=f"Give it a value, as in: {flag} baseline")
    if len(label) > limits.MAX_RUN_NAME_CHARACTERS:
        raise UsageError(
            f"{flag} may have at most {limits.MAX_RUN_NAME_CHARACTERS} characters", hint="Choose a shorter one."
        )
    if not label.isprintable() or label != label.strip() or label.startswith("-"):
        raise UsageError(
            f'{flag}: "{text.printable(label)}" would be hard to type again',
            hint="Use printable characters, with no dash at the start and no space at either end.",
        )
