"""`run --dry-run`: the resolved policy as TOML, each line with the layer that it came from."""

import json
import os
from collections.abc import Iterator, Sequence
from typing import Any

from .. import text
from ..console import notice
from ..policy.agents import warnings
from ..policy.environment import Environment, without_values
from ..policy.flags import flag_layer
from ..policy.layers import Layer, resolve
from ..runner.request import find_workspace
from .shared import write

COMMENT_COLUMN = 60


def print_policy(argv: Sequence[str], directory: str | None, named: Sequence[str], options: dict[str, Any]) -> None:
    workspace = find_workspace(directory)
    resolved = resolve(workspace, argv[0] if argv else "", named, flag_layer(options, workspace))
    for line in (*resolved.notices, *warnings(resolved.policy.agent, argv)):
        notice(line)
    mask = Environment(resolved, os.environ).mask
    layers = [Layer(layer.source, mask.within(without_values(layer.values))) for layer in resolved.layers]
    for line, source in _lines(mask.within(without_values(resolved.policy.model_dump())), layers):
        write(text.printable(f"{line:{COMMENT_COLUMN}}  # {source}" if source else line) + "\n")


def _lines(policy: dict[str, Any], layers: list[Layer]) -> Iterator[tuple[str, str]]:
    tables = {"": {key: value for key, value in policy.items() if not isinstance(value, dict)}}
    tables |= {key: value for key, value in policy.items() if isinstance(value, dict)}
    for table, values in tables.items():
        given = [(layer.source, layer.values.get(table, {}) if table else layer.values) for layer in reversed(layers)]
        shown = {key: value for key, value in values.items() if value not in (None, [])}
        if table and shown:
            yield from (("", ""), (f"[{table}]", ""))
        for key, value in shown.items():
            if not isinstance(value, list):
                yield f"{key} = {_toml(value)}", next((name for name, had in given if key in had), "built in")
                continue
            yield f"{key} = [", ""
            for item in value:
                sources = (name for name, had in given if any(_is(one, item) for one in had.get(key, ())))
                yield f"  {_toml(item)},", next(sources, "built in")
            yield "]", ""


def _is(given: Any, resolved: Any) -> bool:
    """A table has gained its defaults since it was given."""
    if isinstance(given, dict):
        return all(_is(value, resolved.get(key)) for key, value in given.items())
    return bool(given == resolved)


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{k} = {_toml(v)}" for k, v in value.items() if v not in (None, [])) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value, ensure_ascii=False)
