"""Find an agent's settings files, and the model keys and addresses in them.

An agent that finds a key or an address in its settings would hold the key and pass the gateway by. So the gateway
takes them over, and they are removed from the copies that the agent gets.
"""

import contextlib
import fnmatch
import io
import json
import os
import re
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .. import limits
from ..fs import read_file
from .schema import PrivateFolderSpec

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Variables = Mapping[str, str]
XDG_VARIABLES = {
    "~/.config/": "XDG_CONFIG_HOME",
    "~/.local/share/": "XDG_DATA_HOME",
    "~/.local/state/": "XDG_STATE_HOME",
}
_STRING = r'("(?:[^"\\]|\\.)*")'
_JSON_COMMENT = re.compile(rf"{_STRING}|//[^\n]*|/\*.*?\*/", re.DOTALL)
_JSON_TRAILING_COMMA = re.compile(rf"{_STRING}|,(?=\s*[}}\]])")
_REFERENCE = re.compile(r"\{env:(\w+)\}|\$\{(\w+)\}")


def expand_home(path: str, spec: PrivateFolderSpec, environ: Variables) -> Path:
    """Return where a path that starts with `~` is for this agent, whose variables may have moved it."""
    for prefix, name in (*XDG_VARIABLES.items(), ("~/", spec.home_variable or "HOME"), ("~/", "HOME")):
        if path.startswith(prefix) and environ.get(name):
            return Path(os.path.abspath(os.path.expanduser(environ[name])), path.removeprefix(prefix))
    return Path(os.path.expanduser(path))


def user_folder(spec: PrivateFolderSpec, environ: Variables) -> Path:
    """Return the user's own settings folder of an agent."""
    return Path(os.path.abspath(expand_home(environ.get(spec.variable or "") or spec.source, spec, environ)))


def find_files(spec: PrivateFolderSpec, environ: Variables) -> Iterator[tuple[str, Path]]:
    """Yield each entry of `files` and `login` with the user's files for it. One that is no glob need not exist."""
    folder = user_folder(spec, environ)
    for entry in (*spec.files, *spec.login):
        # If the variable is set, the agent looks for all its files in that folder.
        is_moved = environ.get(spec.variable or "")
        path = folder / (Path(entry).name if is_moved else expand_home(entry, spec, environ))
        yield from ((entry, found) for found in (sorted(path.parent.glob(path.name)) if "*" in entry else [path]))


class Setting(NamedTuple):
    """A value in a settings file that has the meaning of a variable."""

    variable: str
    value: str
    overrides: bool  # Whether the agent prefers it to the variable.
    table: dict[str, Any] | list[Any]  # What holds it.
    key: str


class SettingsFile:
    """A file in JSON (with comments), YAML, TOML or dotenv syntax. A dotenv file's variables are its table `env`."""

    def __init__(self, name: str, content: bytes) -> None:
        self._text = os.fsdecode(content)
        self._format = name.rpartition(".")[2]
        self._changed = False
        self.data: dict[str, Any] = {}
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(parsed := self._parse(self._text.removeprefix("\N{ZERO WIDTH NO-BREAK SPACE}")), dict):
                self.data = parsed

    def _parse(self, text: str) -> Any:
        if self._format == "toml":
            return tomllib.loads(text)
        if self._format == "env":
            from dotenv.parser import parse_stream

            return {"env": {line.key: line.value for line in parse_stream(io.StringIO(text)) if line.key}}
        if self._format in ("yml", "yaml"):
            import yaml

            with contextlib.suppress(yaml.YAMLError, LookupError, AttributeError):  # The others are for `!!bool x`.
                return yaml.safe_load(text)
        if self._format in ("json", "jsonc"):
            with contextlib.suppress(ValueError):
                return json.loads(text)
            return json.loads(_JSON_TRAILING_COMMA.sub(r"\1", _JSON_COMMENT.sub(r"\1", text)))
        return None

    def settings(self, spec: PrivateFolderSpec) -> Iterator[Setting]:
        """Yield the values that the `variables` and `overrides` of a preset lead to."""
        for entry in (*spec.variables, *spec.overrides):
            path, _, variable = entry.partition("=")
            *parents, leaf = path.split(".") if variable else [*path.split("."), "*"]
            table: Any = self.data
            for parent in parents:
                table = table.get(parent) if isinstance(table, dict) else None
            items = _as_table(table)
            if items.get("tokens"):
                continue  # A key beside OAuth tokens belongs to that login. Using it would change who is billed.
            for key, value in items.items():
                if leaf in ("*", key) and isinstance(value, str) and value.strip() and "{file:" not in value:
                    holder = self.data if isinstance(table, str) else table
                    name = parents[-1] if isinstance(table, str) else key
                    yield Setting(variable or key, value, entry in spec.overrides, holder, name)

    def remove(self, spec: PrivateFolderSpec, variables: Collection[str]) -> None:
        """Remove the settings that stand for any of these variables."""
        for variable, value, _, table, key in list(self.settings(spec)):
            if variable not in variables:
                continue
            self._changed = True
            if self._format == "toml":
                self._text = "".join(_toml_without(self._text, value))
            elif isinstance(table, list):
                table[:] = [item for item in table if key not in _as_table([item])]
            else:
                table.pop(key, None)

    def keep_variables(self, patterns: Sequence[str]) -> None:
        """Remove from a dotenv file the variables that match none of the patterns."""
        variables, self._changed = self.data.get("env", {}), True
        kept = {name for pattern in patterns for name in fnmatch.filter(variables, pattern)}
        self.data = {"env": {name: value for name, value in variables.items() if name in kept}}

    def set_default(self, path: str, value: str) -> None:
        """Set a dotted key of a JSON file, unless it has a value or the file cannot be read."""
        *parents, leaf = path.split(".")
        table: Any = self.data if self.data or self._text.strip() in ("", "{}") else None
        for parent in parents:
            table = table.setdefault(parent, {}) if isinstance(table, dict) else None
        if isinstance(table, dict) and not table.get(leaf):
            table[leaf], self._changed = value, True

    def dump(self) -> bytes:
        """Return the file's content, which is byte for byte the original if nothing was changed."""
        if not self._changed or self._format == "toml":
            return os.fsencode(self._text)
        if self._format == "env":
            from dotenv.parser import parse_stream

            lines = parse_stream(io.StringIO(self._text.removeprefix("\N{ZERO WIDTH NO-BREAK SPACE}")))
            return os.fsencode("".join(line.original.string for line in lines if line.key in self.data["env"]))
        if self._format in ("yml", "yaml"):
            import yaml

            return yaml.safe_dump(self.data, sort_keys=False).encode()
        return json.dumps(self.data, indent=2).encode()


def _toml_without(text: str, value: str) -> Iterator[str]:
    """Yield a TOML file's statements and comments, except those that hold this string, however it is escaped."""
    statement = ""
    for line in io.StringIO(text.removeprefix("\N{ZERO WIDTH NO-BREAK SPACE}"), newline="\n"):
        statement += line
        with contextlib.suppress(ValueError):  # It goes on in the next line.
            parsed = json.dumps(tomllib.loads(statement), default=str)
            if value not in statement and json.dumps(value)[1:-1] not in parsed:
                yield statement
            statement = ""


def _as_table(value: Any) -> dict[str, Any]:
    """Return a table as it is, and `NAME=VALUE` or a list of those as a table."""
    if isinstance(value, dict):
        return value
    items = value if isinstance(value, list) else [value]
    pairs = (item.partition("=") for item in items if isinstance(item, str))
    return {name.strip(): text.strip() for name, _, text in pairs}


def read_settings(spec: PrivateFolderSpec, path: Path) -> list[Setting]:
    """Return the settings of one file, or none if it cannot be read."""
    try:
        return list(SettingsFile(path.name, read_file(path, limits.MAX_AGENT_SETTINGS_BYTES)).settings(spec))
    except OSError:
        return []


def effective_variables(
    specs: Sequence[PrivateFolderSpec],
    env: Variables,
    host_env: Variables,
    keys: Collection[str],
    urls: Collection[str],
) -> dict[str, str]:
    """Return `env` with the keys and addresses that the agent would take from its settings."""
    variables = dict(env)
    for spec in (spec for spec in specs if spec.variables or spec.overrides):
        for entry, path in find_files(spec, host_env):
            for setting in read_settings(spec, path):
                # An agent can write to its login, so an address there must not decide where a key is sent.
                is_wanted = setting.variable in keys or (setting.variable in urls and entry not in spec.login)
                value = _REFERENCE.sub(lambda found: host_env.get(found[1] or found[2], ""), setting.value)
                if is_wanted and value and (setting.overrides or not variables.get(setting.variable)):
                    variables[setting.variable] = value
    return variables


def merge_json(old: Any, new: Any) -> Any:
    """Return `new`, with the keys that only `old` has at any depth."""
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: merge_json(old.get(key), value) for key, value in new.items()}
    return new
