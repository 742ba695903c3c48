"""The public names that the docs show. surface.txt pins them: a line may be added, but not removed."""

import dataclasses
import inspect
import json
import re

import typer

import supervisor
from supervisor.cli.app import build_app, build_trace_audit
from supervisor.policy.load import all_keys
from supervisor.settings import Settings
from supervisor.state_dir import StateDir
from supervisor.web.server import Authenticator, Dashboard
from support.inprocess import call
from support.project import REPOSITORY
from support.released import FINISHED, restore_state

REPORTING = ("show", "verify", "diff", "replay", "report", "audit", "lanes")
# Their keys are the user's own names, or a journal's, which the fixtures pin.
FREE_FORM = ("data", "policy", "metrics")
PINNED = REPOSITORY / "tests/surface.txt"
PAGES = [REPOSITORY / "README.md", *(REPOSITORY / "docs").glob("*.md")]
# The docs show what these hold, but not how to make one.
RESULT_TYPES = ("Acceptance", "Ran", "Result", "Ruling", "Verified", "Witness")


def code_words(*pages):
    """Return the words in the pages' code blocks and code spans."""
    code = " ".join(span for page in pages for span in re.findall(r"(?s)```.*?```|`[^`]+`", page.read_text()))
    return {*re.findall(r"\w+", code), *re.findall(r"[\w-]+", code)}


DOCUMENTED = code_words(*(page for page in PAGES if page.name != "architecture.md"))
DOCUMENTED_PYTHON = code_words(REPOSITORY / "docs/python.md", REPOSITORY / "docs/holds.md")


def commands(command, name):
    yield f"command {name}"
    arguments = [param for param in command.params if param.param_type_name == "argument"]
    yield from (f"argument {name} {number}" for number in range(1, len(arguments) + 1))
    for param in command.params:
        for flag in DOCUMENTED.intersection(param.opts) if param not in arguments else ():
            yield f"flag {name} {flag}{'' if param.is_flag else ' VALUE'}"
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from commands(subcommand, f"{name} {word}")


def parameters(name, function):
    yield f"python {name}"
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        where = "" if parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD) else f" at {place}"
        optional = "" if parameter.default is parameter.empty else ", optional"
        # The docs give the keywords of `run` by a rule: one for each of its flags.
        if parameter.name in DOCUMENTED_PYTHON or name == "run":
            yield f"python {name}({parameter.name}){where}{optional}"


def python_names():
    for name in supervisor.__all__:
        value = getattr(supervisor, name)
        if inspect.isclass(value) and issubclass(value, Exception):
            yield f"python {name} is a {value.__base__.__name__}, and exits {value.exit_code}"
            continue
        if not callable(value):
            yield f"python {name}"
        elif name not in RESULT_TYPES:
            yield from parameters(name, value)
        if inspect.isclass(value):
            fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
            for member in {*vars(value), *fields}:
                if member in DOCUMENTED_PYTHON or member in ("__enter__", "__bool__"):
                    found = getattr(value, member, None)
                    method = inspect.isroutine(found)
                    yield from parameters(f"{name}.{member}", found) if method else [f"python {name}.{member}"]


def keys(value, path):
    if isinstance(value, list):
        for item in value:
            yield from keys(item, f"{path}[]")
    for key, item in value.items() if isinstance(value, dict) else ():
        if key in DOCUMENTED:
            yield f"{path}.{key}"
            yield from () if key in FREE_FORM else keys(item, f"{path}.{key}")


def json_keys(project):
    restore_state(project)
    project.write("calls.py", "client.messages.create(model='m')\n")
    calls = [*((name, FINISHED) for name in REPORTING), ("ps",), ("key",), ("wait", FINISHED), ("callsites", ".")]
    for name, *arguments in calls:
        out = call(project, name, *arguments, "--json").out
        assert out, name
        for document in [out] if re.match(r"[{\[]\n", out) else out.splitlines():
            yield from keys(json.loads(document), f"json {name} ")


def routes(project):
    home, access = StateDir(project.state), Authenticator(0)
    paths = {found.canonical for found in Dashboard(home, list, access).application().router.resources()}
    # Each route is repeated for browsers, below a random path.
    return [f"route {path}" for path in paths if not path.startswith(access.url_prefix)]


def surface(project):
    return {
        *commands(typer.main.get_command(build_app("")), "supervisor"),
        *commands(typer.main.get_command(build_trace_audit()), "trace-audit"),
        *python_names(),
        *json_keys(project),
        *(f"policy {key}" for key in all_keys()),
        *(f"preset {path.stem}" for path in (REPOSITORY / "policies").glob("*.toml")),
        *(f"setting SUPERVISOR_{name.upper()}" for name in Settings.model_fields),
        *routes(project),
    }


def test_documented_names_match_the_pinned_list(project):
    pinned, found = set(PINNED.read_text().splitlines()), surface(project)
    assert sorted(pinned - found) == [], "these were documented, and must keep working"
    assert sorted(found - pinned) == [], "add these lines to surface.txt"
