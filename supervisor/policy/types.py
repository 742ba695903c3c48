"""The building blocks of the policy's schema: the kinds of value, their parsers, and the markers of a key."""

import contextlib
import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from .. import limits
from ..gitignore import Patterns
from .errors import InvalidValue
from .tightening import Rule

T = TypeVar("T")
PathText = str | os.PathLike[str]
Texts = PathText | Sequence[PathText]

_NUMBER = r"(\d{1,18}(?:\.\d{1,18})?|\.\d{1,18})"
_SECONDS = {
    **dict.fromkeys(("ms",), 0.001),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}


class PolicyTable(BaseModel):
    """The base class of a policy's tables, which are immutable and refuse unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


@dataclass(frozen=True)
class Flag:
    """Gives a key a flag of `supervisor run` and a keyword of `supervisor.run()`.

    The flag of a list can be repeated, and the flag of a `bool` is a switch. A key in an array of tables has no flag.
    """

    name: str  # The Python keyword. `allow_write` becomes the flag `--allow-write`.
    metavar: str | None
    help: str
    order: int = 1000  # The position in --help. By default it follows the numbered flags.
    check: bool | str = False  # Whether `supervisor check` has the flag too. A string is its help there.
    hold: bool | str = False  # The same for `supervisor hold`.
    python_type: Any = None  # The keyword's annotation, if not `Texts` for a list, `bool`, or `str | None`.
    convert_item: Callable[[str, Path], Any] | None = None  # Given one value of a repeated flag, and the workspace.

    @property
    def option(self) -> str:
        return "--" + self.name.replace("_", "-")


@dataclass(frozen=True)
class RepoMaySet:
    """Lets the repository's untrusted supervisor.toml set a key. Without this marker, the key is ignored there.

    A table needs the marker too, and then each of its keys needs its own.
    """

    rule: Rule  # From tightening.py. It keeps the key from loosening what the user has declared.
    notice: str = "{}"  # What the notice calls the ignored part, with `{}` for the key.


def parse_duration(value: object) -> float:
    """Return the seconds in a duration such as `90`, `20m` or `1h30m`."""
    text = str(value).strip().lower()
    if re.fullmatch(_NUMBER, text):
        text += "s"
    part = rf"{_NUMBER} ?([a-z]+) ?"
    parts = re.findall(part, text) if len(text) < 100 and re.fullmatch(f"(?:{part})+", text) else []
    if not parts or any(unit not in _SECONDS for _, unit in parts):
        raise InvalidValue(f'"{value}" is not a duration', hint="Write it like 90s, 20m, 8h or 1h30m")
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in parts)
    if seconds > limits.MAX_DURATION_SECONDS:
        raise InvalidValue(f'"{value}" is longer than a year', hint="For no limit, leave it out")
    return round(seconds, 6)


def parse_size(value: object) -> int:
    """Return the bytes in a size such as `64MiB` or `4GB`."""
    match = re.fullmatch(rf"{_NUMBER} ?([a-z]*)", str(value).strip().lower())
    if match is None or match[2] not in _BYTES:
        raise InvalidValue(f'"{value}" is not a size', hint="Write it like 500KiB, 64MiB or 4GB")
    return min(int(float(match[1]) * _BYTES[match[2]]), limits.MAX_SIZE_BYTES)


def _parse_memory(value: object) -> int | str:
    """Parse a size or a percentage. A percentage is kept as text, since the run may start on another machine."""
    if share := re.fullmatch(rf"{_NUMBER} ?%", str(value).strip()):
        if not 0 < float(share[1]) <= 100:
            raise InvalidValue(f'"{value}" is not a percentage between 0 and 100', hint="Write it like 90%")
        return f"{share[1]}%"
    if (size := parse_size(value)) < limits.MIB:
        raise InvalidValue(
            f'"{value}" is too little memory for any program',
            hint="Give it a unit, such as 32GiB, or write it like 90%",
        )
    return size


def _parse_count(value: object) -> int:
    text = str(value).strip()
    if not re.fullmatch("[0-9]{1,15}", text) or not int(text):
        raise InvalidValue(f'"{value}" is not a whole number above 0', hint="Write it like 10, or leave it out")
    return int(text)


def _parse_dollars(value: object) -> float:
    """Parse an amount such as `5`, `0.25` or `$5`."""
    with contextlib.suppress(ValueError):
        if 0 <= (amount := float(str(value).strip().lower().removeprefix("$").removesuffix("usd"))) < 10**9:
            return abs(amount)
    raise InvalidValue(f'"{value}" is not an amount of US dollars', hint="Write it like 5 or 0.25, without the $")


def _validate_cost_limit(amount: float) -> float:
    if not amount:
        raise InvalidValue("a limit of 0 allows no model call", hint="Raise it, or leave it out for no limit")
    return amount


def _validate_attempts(number: int) -> int:
    if number > limits.MAX_ATTEMPTS:
        raise InvalidValue(f"{number:,} is too many", hint=f"The maximum is {limits.MAX_ATTEMPTS}")
    return number


def _validate_time_limit(seconds: float) -> float:
    if seconds <= 0:
        raise InvalidValue("a limit of 0 leaves no time to run", hint="Raise it, or leave it out")
    return seconds


def _validate_text(value: str) -> str:
    if not value.strip():
        raise InvalidValue("it is empty", hint="Give it a value, or leave it out")
    if "\0" in value:
        raise InvalidValue("it contains a NUL character", hint="Remove that character")
    return value


def parse_pattern(value: str) -> str:
    """Validate a gitignore pattern that must stay in the workspace, and return it in normal form."""
    negation, name = ("!", value[1:]) if value.startswith("!") else ("", value)
    if name in (".", "./", "/"):
        return negation + "*"
    if name.startswith("./"):
        name = name[1:]
    if ".." in name.split("/") or name.startswith("~/"):
        raise InvalidValue(f'"{value}" is outside the workspace', hint="Write it relative to the workspace")
    try:
        if not Patterns([negation + name]):
            raise ValueError
    except (ValueError, re.error):
        raise InvalidValue(f'"{value}" is not a pattern', hint="Write it as in a .gitignore file") from None
    return negation + name


def _validate_outside_git(value: str) -> str:
    if ".git" in value.split("/") and not value.startswith("!"):
        raise InvalidValue(
            f'"{value}" is in .git, where files are not recorded',
            hint="Remove this pattern. New git hooks are always reported",
        )
    return value


def _validate_env_entry(value: str) -> str:
    name = value.partition("=")[0]
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*\*?", name) or (name.endswith("*") and "=" in value):
        raise InvalidValue(f'"{name}" is not a variable\'s name', hint="Write NAME, NAME=VALUE or PREFIX_*")
    if name.startswith("SUPERVISOR_"):
        raise InvalidValue(
            f'"{name}" is reserved: only supervisor sets SUPERVISOR_* variables', hint="Choose another name"
        )
    return value


def _validate_variable_name(value: str) -> str:
    if not _validate_env_entry(value).isidentifier():
        raise InvalidValue(f'"{value}" is not a variable\'s name', hint="Write only the name, with no = or *")
    return value


def _validate_regex(value: str) -> str:
    try:
        re.compile(value)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f'"{value}" is not a regular expression: {error}') from None
    return value


def _parse_dotted_name(value: str) -> str:
    name = value.strip().removesuffix("()")
    if not re.fullmatch(r"!?[\w$#@/*-]+(\.[\w$#@/*-]+)*", name):
        raise InvalidValue(f'"{value}" is not a function\'s name', hint="Write it like llm.ask, with * for any letters")
    return name


def _wrap_in_list(value: Any) -> Any:
    return [value] if isinstance(value, str | dict | os.PathLike) else value


def _parse_gpu_count(value: object) -> int | str:
    text = str(value).strip().lower()
    if text != "all" and not re.fullmatch("[0-9]{1,4}", text):
        raise InvalidValue(
            f'"{value}" is not a number of GPUs', hint='Write a number or "all". To choose GPUs by index, use --gpu'
        )
    return text if text == "all" else int(text)


def _validate_gpu_memory(size: int) -> int:
    if size < limits.MIB:
        raise InvalidValue(f"{size} bytes is too little memory for any program", hint="Give it a unit, such as 8GiB")
    return size


def _parse_gpu_ids(value: object) -> list[str]:
    return [
        id.strip() for item in (value if isinstance(value, list | tuple) else [value]) for id in str(item).split(",")
    ]


def normalize_word(value: Any) -> Any:
    """Strip a string and make it lower case. Return any other value unchanged."""
    return value.strip().lower() if isinstance(value, str) else value


Duration = Annotated[float, BeforeValidator(parse_duration)]
TimeLimit = Annotated[Duration, AfterValidator(_validate_time_limit)]
Size = Annotated[int, BeforeValidator(parse_size)]
Memory = Annotated[int | str, BeforeValidator(_parse_memory)]
Count = Annotated[int, BeforeValidator(_parse_count)]
Dollars = Annotated[float, BeforeValidator(_parse_dollars)]
CostLimit = Annotated[Dollars, AfterValidator(_validate_cost_limit)]
Attempts = Annotated[Count, AfterValidator(_validate_attempts)]
Text = Annotated[str, AfterValidator(_validate_text)]
Label = Annotated[Text, Field(max_length=limits.MAX_LABEL_TEXT_CHARACTERS)]
Pattern = Annotated[Text, AfterValidator(parse_pattern)]
RecordedPattern = Annotated[Pattern, AfterValidator(_validate_outside_git)]
EnvEntry = Annotated[Text, AfterValidator(_validate_env_entry)]
VariableName = Annotated[Text, AfterValidator(_validate_variable_name)]
Regex = Annotated[Text, AfterValidator(_validate_regex)]
DottedName = Annotated[Label, AfterValidator(_parse_dotted_name)]
GpuCount = Annotated[int | Literal["all"], BeforeValidator(_parse_gpu_count)]
GpuMemory = Annotated[Size, AfterValidator(_validate_gpu_memory)]
GpuIds = Annotated[tuple[Text, ...], BeforeValidator(_parse_gpu_ids)]
Many = Annotated[tuple[T, ...], BeforeValidator(_wrap_in_list)]


_VARIABLE_REFERENCE = re.compile(r"\$(?:([A-Za-z_]\w*)|\{([A-Za-z_]\w*)\})")
_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]{0,30}://")


def _parse_notify_url(value: object) -> str:
    url = value.strip() if isinstance(value, str) else ""
    if not (_SCHEME.match(url) or _VARIABLE_REFERENCE.fullmatch(url)):
        raise InvalidValue(
            "an entry is not a URL", hint='Write it like "ntfys://my-topic", or name a variable, like "$NOTIFY_URL"'
        )
    return url


def validate_notify_command(value: object) -> object:
    if not isinstance(value, str):
        raise InvalidValue("it must be one shell command in quotes", hint='Write it like "mail -s supervisor me"')
    return value


def _lower_scheme(url: str) -> str:
    return _SCHEME.sub(lambda scheme: scheme[0].lower(), url, count=1)


NotifyUrl = Annotated[Text, BeforeValidator(_parse_notify_url), AfterValidator(_lower_scheme)]


def url_variable_name(url: str) -> str | None:
    """Return NAME if a notification URL is written as `$NAME` or `${NAME}`, else None."""
    return (match[1] or match[2]) if (match := _VARIABLE_REFERENCE.fullmatch(url)) else None


def expand_url(url: str, variables: Mapping[str, str]) -> str:
    """Return a notification URL, taken from `variables` if it is written as `$NAME`."""
    return variables.get(name, "").strip() if (name := url_variable_name(url)) else url


def redact_url(url: str) -> str:
    """Return the part of a notification URL that is not secret: its scheme, or the variable's name."""
    return url if url_variable_name(url) else f"{scheme[0] if (scheme := _SCHEME.match(url)) else ''}..."


def redact_notify_table(table: Mapping[str, Any]) -> dict[str, Any]:
    """Return a dump of `[notify]` for the journal, without the secrets that its URLs and its command may hold."""
    safe = {"urls": [redact_url(url) for url in table.get("urls", ())], "command": table.get("command") and "..."}
    return {key: safe.get(key, list(value) if isinstance(value, tuple) else value) for key, value in table.items()}


_SET_BY_SUPERVISOR = "supervisor sets it"
_STARTS_ONCE = "a run is one job, which starts once"
_USE_WAIT = "use supervisor wait, or --dry-run"
_REFUSED_SBATCH_OPTIONS = {
    **dict.fromkeys(
        ("-J", "--job-name", "-o", "--output", "-e", "--error", "-i", "--input", "--open-mode"), _SET_BY_SUPERVISOR
    ),
    **dict.fromkeys(
        ("-D", "--chdir", "--wrap", "--export", "--export-file", "--get-user-env", "--uid"), _SET_BY_SUPERVISOR
    ),
    **dict.fromkeys(("-a", "--array", "--requeue"), _STARTS_ONCE),
    **dict.fromkeys(("-W", "--wait", "--test-only", "-h", "--help", "--usage", "-V", "--version"), _USE_WAIT),
    **dict.fromkeys(("-N", "--nodes"), "a run has one node"),
    **dict.fromkeys(("-M", "--clusters"), "submit from that cluster's own login node"),
}


def _sbatch_option_name(option: str) -> str:
    """Return the name of an sbatch option without its value: `--time` for `--time=5`, and `-p` for `-pgpu`."""
    return option.partition("=")[0] if option.startswith("--") else option[:2]


def is_sbatch_option(option: str, *names: str) -> bool:
    """Whether an sbatch option has one of these names. As in sbatch, a long name may be abbreviated."""
    name = _sbatch_option_name(option)
    return name in names or (name.startswith("--") and any(full.startswith(name) for full in names))


def parse_sbatch_options(value: object) -> object:
    """Split and validate sbatch options. Each becomes one word, so that no value can be taken for a script's name."""
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list | tuple) or not all(isinstance(item, str) for item in items):
        return value
    options: list[str] = []
    for item in items:
        # In `--comment=two words`, all that follows `=` is the value, unless it contains further options.
        is_single = re.fullmatch(r"--[\w-]+=(?!['\"])(?!.*\s-).*", item.strip())
        for word in [item.strip()] if is_single else shlex.split(item):
            if re.match(r"--?[A-Za-z]", word):
                options.append(word)
            elif options and options[-1] == _sbatch_option_name(options[-1]):
                options[-1] += f"={word}" if options[-1].startswith("--") else word
            else:
                raise InvalidValue(f'"{word}" is not an option of sbatch', hint='Write it like "--partition=gpu"')
    for option in options:
        for name, reason in _REFUSED_SBATCH_OPTIONS.items():
            if is_sbatch_option(option, name) and option not in ("-N1", "--nodes=1"):
                raise InvalidValue(f"the sbatch option {name} cannot be used: {reason}", hint="Leave it out")
    return options
