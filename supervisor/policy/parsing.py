"""One layer of policy: from a file's bytes to checked values, or to an error that says what to change."""

import errno
import sys
import typing
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from .. import maxima, text
from ..durable import read_file
from ..errors import UsageError
from .schema import Policy

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Values = dict[str, Any]
EXPECTED = {
    "string_type": "text in quotes",
    "tuple_type": 'a list, like ["a", "b"]',
    "model_type": "a table",
    "bool_parsing": "true or false",
    "bool_type": "true or false",
}


def read_layer(path: Path, shown: str, *, trusted: bool) -> Values:
    try:
        saved = read_file(path, maxima.POLICY_BYTES, follow=trusted, pipe=trusted)
        return checked(_fold_keys(_parse(text.decode(saved))), f"{shown}: ")
    except OSError as error:
        if error.errno == errno.ELOOP and not trusted:
            raise UsageError(f"{shown} is a link. To use what it points to, pass it with --policy.") from None
        raise UsageError(f"cannot read the policy {shown}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise UsageError(f"{shown}: line {line} is not UTF-8. Save the file as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise UsageError(
            f'{shown} is not valid TOML: {error}. Text needs straight quotes, as in timeout = "8h".'
        ) from None
    except RecursionError:
        raise UsageError(f"{shown} is nested too deeply to be a policy.") from None
    except ValueError as error:
        raise UsageError(f"{shown}: {error}") from None


def _parse(content: str) -> Values:
    try:
        return tomllib.loads(content)
    except tomllib.TOMLDecodeError:
        return tomllib.loads(content.replace("\N{NO-BREAK SPACE}", " "))  # As pasted from a web page.


def _fold_keys(value: Any) -> Any:
    if isinstance(value, list):
        return [_fold_keys(item) for item in value]
    if not isinstance(value, dict):
        return value
    folded: Values = {}
    for key, item in value.items():
        name = key.lower().replace("-", "_")
        if name in folded:
            raise ValueError(f'"{key}" is given twice, spelt in two ways. Keep one.')
        folded[name] = _fold_keys(item)
    return folded


def checked(values: Values, prefix: str, flags: dict[str, str] | None = None) -> Values:
    """The values that were given, in their normal form. `flags` names the flag behind each key."""
    try:
        return Policy.model_validate(values).model_dump(exclude_unset=True)
    except ValidationError as error:
        problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise UsageError(prefix + _explain(problems[0], flags or {})) from None


def _explain(problem: ErrorDetails, flags: dict[str, str]) -> str:
    parts = [part for part in problem["loc"] if isinstance(part, str)]
    key = ".".join(parts)
    kind = problem["type"]
    if kind == "extra_forbidden":
        return _unknown(parts)
    key = flags.get(key, key)
    if kind == "missing":
        return f'{key} is missing. Add a line {parts[-1]} = "..."'
    if kind == "value_error":
        return f"{key}: {problem['ctx']['error']}."
    if kind == "literal_error":
        choices = problem["ctx"]["expected"].replace("'", '"')
        return f'{key}: "{problem["input"]}" is not known. Choose {choices}.'
    if kind in EXPECTED:
        return f"{key} must be {EXPECTED[kind]}, not {text.shorten(repr(problem['input']), 60)}."
    return f"{key}: {problem['msg']}."


def _unknown(parts: list[str]) -> str:
    table, name = ".".join(parts[:-1]), parts[-1]
    known = [key.rpartition(".") for key in all_keys()]
    siblings = [leaf for above, _, leaf in known if above == table]
    where = f" in [{table}]" if table else ""
    hint = text.did_you_mean(name, siblings)
    if homes := [above or "the top of the file" for above, _, leaf in known if leaf == name]:
        hint = f"; it belongs under {' or '.join(home if ' ' in home else f'[{home}]' for home in homes)}."
    return f'unknown key "{name}"{where}{hint or ". The keys are: " + ", ".join(siblings) + "."}'


def all_keys(model: type[BaseModel] = Policy) -> list[str]:
    keys = []
    for name, field in model.model_fields.items():
        keys.append(name)
        for kind in (field.annotation, *typing.get_args(field.annotation)):
            if typing.get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, BaseModel):
                keys += [f"{name}.{key}" for key in all_keys(kind)]
    return keys
