"""Loads a run's policy from its layers: presets, files and flags."""

import contextlib
import errno
import glob
import os
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from .. import gitignore, install, limits, text
from ..errors import UsageError
from ..fs import read_file
from ..settings import config_folder
from . import schema
from .errors import InvalidValue, with_prefix
from .schema import AgentPolicy, CheckSpec, LaneSpec, Policy
from .tightening import Items, UserSettings, is_in_scope
from .types import PolicyTable, RepoMaySet, url_variable_name

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Values = dict[str, Any]
WORKSPACE_FILE = "supervisor.toml"
GPU_PRESET = "training"  # Applies to every run that holds a GPU.
# The order in which the notice names ignored keys. Keys that are not listed here come last.
_NOTICE_ORDER = """
    sandbox.write sandbox.env sandbox.waive sandbox.read sandbox.caches sandbox.private sandbox.image sandbox.backend
    sandbox.namespaces agent hold.gpus hold.gpu hold.resources contract.check.env contract.check.holdout anchor.url
    notify slurm model network.allow network.mode record.models""".split()  # noqa: SIM905
_EXPECTED_BY_ERROR_TYPE = {
    "string_type": "text in quotes",
    "tuple_type": 'a list, like ["a", "b"]',
    "model_type": "a table",
    "bool_parsing": "true or false",
    "bool_type": "true or false",
}


def read_layer(path: Path, display_name: str, *, trusted: bool) -> Values:
    """Read and validate a policy file. An untrusted one may not be a link or a pipe."""
    try:
        data = read_file(path, limits.MAX_POLICY_BYTES, follow=trusted, pipe=trusted)
        values = _normalize_keys(_parse_toml(text.decode(data)))
    except OSError as error:
        if error.errno == errno.ELOOP and not trusted:
            raise UsageError(
                f"{display_name} is a link, and links in a workspace are not trusted",
                hint=f"To use the file that it points to, add --policy {shlex.quote(str(path))}",
            ) from None
        raise UsageError(f"cannot read the policy {display_name}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise UsageError(f"{display_name}: line {line} is not UTF-8", hint="Save the file as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise UsageError(
            f"{display_name} is not valid TOML: {error}",
            hint='Write text in straight quotes, as in timeout = "8h", and numbers with no unit, as in min = 0.25',
        ) from None
    except RecursionError:
        raise UsageError(f"{display_name} is nested too deeply to be a policy") from None
    except ValueError as error:
        raise with_prefix(f"{display_name}: ", error) from None
    return validate_layer(values, f"{display_name}: ")


def _parse_toml(content: str) -> Values:
    try:
        return tomllib.loads(content)
    except tomllib.TOMLDecodeError:
        return tomllib.loads(content.replace("\N{NO-BREAK SPACE}", " "))  # Common in text from a web page.


def _normalize_keys(value: Any) -> Any:
    """Make all keys lower case, with `_` for `-`, in nested tables too."""
    if isinstance(value, list):
        return [_normalize_keys(item) for item in value]
    if not isinstance(value, dict):
        return value
    normalized: Values = {}
    for key, item in value.items():
        name = key.lower().replace("-", "_")
        if name in normalized:
            raise InvalidValue(f'"{key}" is given twice, with two spellings', hint="Remove one of them")
        normalized[name] = _normalize_keys(item)
    return normalized


def validate_layer(values: Values, prefix: str, flags: dict[str, str] | None = None) -> Values:
    """Validate a layer, and return only the keys that it sets, in normal form.

    An error starts with `prefix`. If `flags` maps a key to its flag, the error names the flag in place of the key.
    """
    try:
        layer = Policy.model_validate(values).model_dump(exclude_unset=True)
    except ValidationError as error:
        problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise with_prefix(prefix, _explain_error(problems[0], flags or {})) from None
    if layer.get("limits", {}).get("cost"):  # Only the gateway can enforce it.
        layer.setdefault("record", {}).setdefault("models", True)
    return layer


def _explain_error(problem: ErrorDetails, flags: dict[str, str]) -> UsageError:
    """Turn one of pydantic's errors into one that says what to change."""
    parts = [part for part in problem["loc"] if isinstance(part, str)]
    key = ".".join(parts)
    kind = problem["type"]
    if kind == "extra_forbidden":
        return UsageError(_explain_unknown_key(parts))
    key = flags.get(key) or flags.get(".".join(parts[:-1]), key)  # --contract fills in a whole table.
    if kind == "missing":
        return UsageError(f"{key} is missing", hint=f"Add a line {parts[-1]} = ...")
    if kind == "value_error":
        return with_prefix(f"{key}: ", problem["ctx"]["error"])
    if kind == "literal_error":
        choices = problem["ctx"]["expected"].replace("'", '"')
        return UsageError(f'{key}: "{problem["input"]}" is not a valid value', hint=f"Choose {choices}")
    if kind in _EXPECTED_BY_ERROR_TYPE:
        given = text.shorten(repr(problem["input"]), 60)
        return UsageError(f"{key} must be {_EXPECTED_BY_ERROR_TYPE[kind]}, not {given}")
    return UsageError(f"{key}: {problem['msg']}")


def _explain_unknown_key(parts: list[str]) -> str:
    table, name = ".".join(parts[:-1]), parts[-1]
    known = [key.rpartition(".") for key in all_keys()]
    siblings = [leaf for parent, _, leaf in known if parent == table]
    where = f" in [{table}]" if table else ""
    hint = text.did_you_mean(name, siblings)
    if tables := [parent or "the top of the file" for parent, _, leaf in known if leaf == name]:
        hint = f"; it belongs under {' or '.join(place if ' ' in place else f'[{place}]' for place in tables)}."
    return f'unknown key "{name}"{where}{hint or ". The keys are: " + ", ".join(siblings) + "."}'


def all_keys() -> list[str]:
    """Return the dotted name of every table and key of a policy."""
    return [key for key, _ in schema.walk_keys()]


def flag_layer(options: dict[str, Any], workspace: Path) -> Values:
    """Turn the values of flags, given by their Python keywords, into a validated layer."""
    layer: Values = {}
    flagged = schema.flagged_keys()
    for name, value in options.items():
        if value is None or value is False or value in ([], ()):
            continue
        key, flag = flagged[name].key, flagged[name].flag
        table, _, leaf = key.rpartition(".")
        values = layer.setdefault(table, {}) if table else layer
        values[leaf] = [flag.convert_item(item, workspace) for item in value] if flag.convert_item else value
    return validate_layer(layer, "", {key: flag.option for key, flag, _ in flagged.values()})


@dataclass(frozen=True)
class PolicyLayer:
    """The values from one source of policy: a preset, a file or the flags."""

    source: str
    values: Values
    preset: bool = False
    from_repository: bool = False


@dataclass(frozen=True)
class ResolvedPolicy:
    """A merged policy, the layers that it came from, and the notices to show to the user."""

    policy: Policy
    layers: list[PolicyLayer]
    notices: list[str]

    def deliverables(self, check: CheckSpec) -> list[str]:
        """Return the artifacts and metrics files that a check takes for the agent's work, and not for its own data.

        For a check of the user's they are only the user's, or a repository could name the tests as its artifacts.
        """
        user, contract = _user_settings(self.layers), self.policy.contract
        if check.run.strip() not in user.commands:
            return [*contract.artifacts, *(metric.file for metric in contract.metric)]
        return [*(user.get("contract.artifacts") or ()), *(item["file"] for item in user.get("contract.metric") or ())]

    def written_by_user(self, table: str, key: str) -> list[Any]:
        """Return the items of a list key that came from any layer other than a preset."""
        user_layers = [layer.values for layer in self.layers if not layer.preset]
        return [item for values in user_layers for item in values.get(table, {}).get(key, ())]


def presets() -> dict[str, Path]:
    """Return the file of each built-in preset, by its name."""
    return {path.stem: path for path in sorted(install.POLICIES.glob("*.toml"))}


def resolve_policy(workspace: Path, program: str, names_or_paths: Sequence[str], flags: Values) -> ResolvedPolicy:
    """Merge the layers of a run's policy: presets, the user's file, supervisor.toml, each --policy, then the flags."""
    preset_files = presets()
    layers = [
        _read_preset(preset_files[name])
        for name in dict.fromkeys(["default", os.path.basename(program)])
        if name in preset_files
    ]
    if (user_file := config_folder() / "policy.toml").exists():
        layers.append(PolicyLayer(str(user_file), read_layer(user_file, str(user_file), trusted=True)))

    chosen = [_find_policy_file(name, workspace, preset_files) for name in names_or_paths]
    files = [Path(os.path.realpath(path)) for path in chosen]
    later = [
        _read_preset(path)
        if path.parent == install.POLICIES
        else PolicyLayer(name, read_layer(path, name, trusted=True))
        for name, path in zip(names_or_paths, chosen, strict=True)
    ]
    later.append(PolicyLayer("flags", flags))
    for network in (layer.values.get("network", {}) for layer in (*layers, *later)):
        if network.get("allow"):
            network.setdefault("mode", "allow-list")
    if preset_files[GPU_PRESET] not in chosen and _holds_gpu(asked := _user_settings([*layers, *later])):
        layers.insert(1, gpu_layer := _read_preset(preset_files[GPU_PRESET]))
        # Holding a GPU must not lengthen the user's list, or give a coding agent the key of their W&B account.
        if asked.get("sandbox.pass_env") == "listed" or os.path.basename(program) in preset_files:
            del gpu_layer.values["sandbox"]["env"]
    notices: list[str] = []
    repository_file, user, restated = workspace / WORKSPACE_FILE, _user_settings([*layers, *later]), Items()
    if os.path.lexists(repository_file) and Path(os.path.realpath(repository_file)) not in files:
        values = read_layer(repository_file, WORKSPACE_FILE, trusted=False)
        if dropped := _restrict_repository_layer(values, user):
            notices.append(
                f"{WORKSPACE_FILE} is in the workspace, so it may not loosen your policy: ignoring "
                f"{', '.join(dropped)}. If you trust the file, add --policy {shlex.quote(str(repository_file))}"
            )
        layers.append(PolicyLayer(WORKSPACE_FILE, values, from_repository=True))
        if any(line.startswith("!") for line in UserSettings(values).protected):
            restated = user.protected

    layers += later

    # The last pattern wins. So no `!` cancels the protection of policy files, and the repository's none of the user's.
    inside = [str(path.relative_to(workspace)) for path in files if path.is_relative_to(workspace)]
    patterns = [item for layer in layers for item in layer.values.get("contract", {}).get("protect", ())]
    protect = tuple(map(gitignore.exact_pattern, [WORKSPACE_FILE, *inside, *_link_targets(patterns, workspace)]))
    always: Values = {"contract": {"protect": (*restated, *protect)}}
    sources = {str(user_file): user_file, **dict(zip(names_or_paths, files, strict=True))}
    for path in (
        sources[layer.source] for layer in layers if layer.source in sources and _has_literal_notify_url(layer)
    ):
        if path.is_relative_to(workspace):
            notices.append(
                f"the agent can read the notification URLs in {path}. Put each URL in an "
                'environment variable, and write "$NAME" in the file'
            )
        elif path.is_file():
            always.setdefault("sandbox", {}).setdefault("hide", []).append(glob.escape(str(path)))
    layers.append(PolicyLayer("always", always, preset=True))
    return ResolvedPolicy(_merge_layers(layers, user), layers, notices)


def _holds_gpu(user: UserSettings) -> bool:
    by_uuid = any(re.fullmatch(r"(GPU|MIG)-[0-9a-f-]{36}", name) for name in user.get("hold.resources") or ())
    return by_uuid or any(user.get(f"hold.{key}") for key in ("gpus", "gpu", "gpu_memory"))


def read_lanes(names_or_paths: Sequence[str], workspace: Path) -> list[LaneSpec]:
    """Return the lanes that these presets or files declare, without reading any other layer."""
    layers = [read_layer(_find_policy_file(name, workspace, presets()), name, trusted=True) for name in names_or_paths]
    return [LaneSpec(**lane) for values in layers for lane in values.get("lane", ())]


def _has_literal_notify_url(layer: PolicyLayer) -> bool:
    return not all(map(url_variable_name, layer.values.get("notify", {}).get("urls", ())))


def _link_targets(patterns: list[str], workspace: Path) -> list[str]:
    """Return the targets, within the workspace, of protected paths that are links. They are protected too."""
    paths = [workspace / pattern.strip("/") for pattern in patterns]
    targets = [target for path in paths if (target := Path(os.path.realpath(path))) != path and target != workspace]
    return [str(target.relative_to(workspace)) for target in targets if target.is_relative_to(workspace)]


def _read_preset(path: Path) -> PolicyLayer:
    return PolicyLayer(f"preset {path.stem}", read_layer(path, path.name, trusted=True), preset=True)


def _find_policy_file(name: str, workspace: Path, preset_files: dict[str, Path]) -> Path:
    """Return the file that a value of --policy refers to."""
    # A preset wins, because a file of that name may have come with the repository.
    if name.lower() in preset_files:
        return preset_files[name.lower()]
    for path in (Path(os.path.expanduser(name)), workspace / name):
        if os.path.exists(path):
            return path
    nearby = [*preset_files, *(path.name for path in Path().glob("*.toml"))]
    hint = text.did_you_mean(name, nearby) or f". The presets are: {', '.join(preset_files)}."
    raise UsageError(f'--policy: there is no preset or file named "{name}"{hint}')


def _restrict_repository_layer(values: Values, user: UserSettings) -> list[str]:
    """Remove from `values` all that does not tighten the user's policy, and return what to name in the notice."""
    dropped: dict[str, str] = {}

    def restrict(values: Values, table: type[PolicyTable], prefix: str, *, in_array: bool = False) -> None:
        for name, value in list(values.items()):
            key, field = prefix + name, table.model_fields[name]
            marker = schema.find_marker(field, RepoMaySet)
            theirs = UserSettings(user.values, key, field.default, values)
            values[name] = kept = marker.rule(value, theirs) if marker else None
            if kept is None:
                del values[name]
            elif nested := schema.nested_table(field):
                for item in value if isinstance(value, tuple) else [value]:
                    restrict(item, nested, f"{key}.", in_array=isinstance(value, tuple))
            # A key that only repeats what holds anyway is not worth a notice.
            holds_anyway = field.default if theirs.value is None else theirs.value
            if kept != value and (in_array or value not in (holds_anyway, {})):
                dropped[key] = marker.notice.format(key) if marker else key

    contract = values.get("contract", {})
    if user.commands:
        _copy_allowances_to_checks(contract)
    restrict(values, Policy, "")
    if contract.get("scope") and (scope := user.get("contract.scope")):
        contract["second_scope"] = contract.pop("scope")  # Joined in one list, either would be enough.
        if not all(line.startswith("!") or is_in_scope(line, scope) for line in contract["second_scope"]):
            dropped["contract.scope"] = "the part of contract.scope that is wider than yours"
    return [dropped[key] for key in dict.fromkeys([*_NOTICE_ORDER, *dropped]) if key in dropped]


def _copy_allowances_to_checks(contract: Values) -> None:
    """Give each check of a layer the `allow_*` keys that the layer sets for all checks."""
    for check in contract.get("check", ()):
        for key in ("allow_edited", "allow_removed", "allow_already_failing"):
            if shared := contract.get(key):
                check[key] = shared is True or (*check.get(key, ()), *shared)


def _user_settings(layers: Sequence[PolicyLayer]) -> UserSettings:
    merged: Values = {}
    for layer in layers:
        if not layer.from_repository:
            _merge_values(merged, layer.values)
    return UserSettings(merged)


def merge_saved_layers(layers: Sequence[PolicyLayer]) -> ResolvedPolicy:
    """Merge the layers that `resolve_policy` once returned, without reading any file."""
    return ResolvedPolicy(_merge_layers(list(layers), _user_settings(layers)), list(layers), [])


def _merge_layers(layers: list[PolicyLayer], user: UserSettings) -> Policy:
    """Merge the layers into one policy, and give each check a unique name."""
    merged: Values = {}
    for layer in layers:
        _merge_values(merged, layer.values)
    checks = merged.get("contract", {}).get("check", [])
    checks[:] = _merge_duplicate_checks(checks)
    names = [check.get("name") or f"check-{number}" for number, check in enumerate(checks, start=1)]
    for name, check in zip(names, checks, strict=True):
        if names.count(name) > 1:
            raise UsageError(f'two checks are named "{name}"', hint="Give each a different name")
        check["name"] = name
    # The user's checks run first, on files that no command of the repository's has changed since the agent left.
    checks.sort(key=lambda check: check["run"].strip() not in user.commands)
    # A lane in a later layer replaces an earlier one of the same name.
    merged["lane"] = list({lane["name"]: lane for lane in merged.get("lane", ())}.values())
    if merged["sandbox"].get("image"):
        merged["sandbox"]["backend"] = "docker"
    return Policy.model_validate(merged)


def _merge_duplicate_checks(checks: list[Values]) -> list[Values]:
    """Make one check of those that have the same command, unless their settings contradict each other."""
    distinct: list[Values] = []
    for check in checks:
        for earlier in (earlier for earlier in distinct if earlier["run"].strip() == check["run"].strip()):
            lists = {
                key: (*earlier.get(key, ()), *check[key]) for key in ("allow_edited", "allow_removed") if key in check
            }
            both = check | earlier | lists
            agree = all(earlier[key] == check[key] for key in earlier.keys() & check.keys() - {"name", "run", *lists})
            if agree and (not both.get("must_fail_before") or both.get("baseline", "run") == "run"):
                earlier.update(both)
                break
        else:
            distinct.append(check)
    return distinct


def _merge_values(merged: Values, layer: Values) -> None:
    """Merge a layer into `merged`: lists are joined, and any other value replaces the earlier one."""
    for key, value in layer.items():
        if isinstance(value, dict):
            _merge_values(merged.setdefault(key, {}), value)
        elif isinstance(value, tuple | list):
            # A repeated item moves to the end, since the order of patterns matters.
            earlier = [item for item in merged.get(key, []) if item not in value]
            merged[key] = earlier + [dict(item) if isinstance(item, dict) else item for item in value]
        else:
            merged[key] = value


def agent_warnings(agent: AgentPolicy, argv: Sequence[str]) -> Iterator[str]:
    """Yield the messages of the `[[agent.warn]]` entries that apply to this command line."""
    for warn in agent.warn:
        subjects = list(argv[1:])
        if warn.file is not None:
            subjects = []
            with contextlib.suppress(OSError, ValueError):
                subjects = [text.decode(read_file(Path(os.path.expanduser(warn.file)), limits.MAX_POLICY_BYTES))]
        if (not warn.when or _any_match(warn.when, subjects)) and not _any_match(warn.unless, subjects):
            yield warn.say


def _any_match(expressions: Sequence[str], subjects: list[str]) -> bool:
    return any(re.search(expression, subject) for expression in expressions for subject in subjects)
