"""The table of commands, and the Typer application and help pages that are built from it.

To add a command, write a function of that name in one of these modules, and list it in `HELP_SECTIONS`. Start-up stays
fast because only the requested command's module is imported, and a command imports its work inside its function.
"""

import re
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from ..install import VERSION
from .common import write

# Heading in --help -> command -> the module that defines it.
HELP_SECTIONS = {
    "Set up": {"init": "setup", "doctor": "setup", "completion": "completion"},
    "Run": {"run": "run", "retry": "run", "check": "run"},
    "Queue for the night": {"ps": "jobs", "wait": "jobs", "stop": "jobs", "daemon": "daemon", "dashboard": "daemon"},
    "Work with a job": {"attach": "jobs"},
    "Share a machine": {"hold": "holds", "holds": "holds", "usage": "holds"},
    "See what happened": {"show": "show", "report": "show", "diff": "show", "logs": "show", "replay": "replay"},
    "Count the cost": {"cost": "cost"},
    "Rank a sweep": {"compare": "compare"},
    "Audit an agent": {"audit": "audit", "lanes": "lanes", "callsites": "lanes", "snapshot": "snapshot"},
    "Use or drop a private copy": {"apply": "apply", "discard": "apply"},
    "Go back": {"bisect": "replay", "restore": "restore"},
    "Sign and verify": dict.fromkeys(("accept", "verify", "receipt", "anchor", "export", "key"), "proof"),
    "Free disk space": dict.fromkeys(("prune", "pin", "unpin"), "prune"),
}
COMMANDS = {name: module for section in HELP_SECTIONS.values() for name, module in section.items()}
# These run the user's program. Flags after its name are the program's own, with or without the two dashes.
WRAPPER_COMMANDS = ("run", "hold")
CONTEXT_SETTINGS = {"help_option_names": ["-h", "--help"]}


def build_app(requested: str) -> typer.Typer:
    """Build `supervisor` with only the requested command, or with all of them if that is not a command."""
    settings = CONTEXT_SETTINGS | {"max_content_width": 110}
    app = typer.Typer(
        cls=SectionedGroup, callback=supervisor, add_completion=False, rich_markup_mode=None, context_settings=settings
    )
    for name in [requested] if requested in COMMANDS else [] if requested == "--version" else COMMANDS:
        command = getattr(import_module(f"{__package__}.{COMMANDS[name]}"), name)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            parsing = {"allow_interspersed_args": name not in WRAPPER_COMMANDS}
            app.command(cls=PlainUsageCommand, context_settings=parsing)(command)
    return app


def build_trace_audit() -> typer.Typer:
    from .audit import trace_audit

    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    app.command(cls=PlainUsageCommand, context_settings=CONTEXT_SETTINGS)(trace_audit)
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        write(f"supervisor {VERSION}\n")
        raise typer.Exit


def supervisor(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Run an agent or a training job in a sandbox, record what it does, and sign a verdict.

    \b
    Example:
      supervisor run --contract "pytest -q" -- ./agent.sh
    """


def first_sentence(help: str | None) -> str:
    return re.split(r"(?<=\.) ", " ".join((help or "").split()), maxsplit=1)[0]


class SectionedGroup(TyperGroup):
    """The top-level command. Its help lists the commands under the headings of `HELP_SECTIONS`."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, COMMANDS))
        for heading, names in HELP_SECTIONS.items():
            with formatter.section(heading):
                formatter.write_dl([(name.ljust(width), first_sentence(self.commands[name].help)) for name in names])


class PlainUsageCommand(TyperCommand):
    """A command whose help writes arguments as the manual does. Typer would write `[[PATH]...]... <list[str]>`."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = [(_metavar(it), it.required) for it in self.params if it.param_type_name == "argument"]
        return ["[OPTIONS]", *(name if required or name[0] in "[-" else f"[{name}]" for name, required in arguments)]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        for kind in ("argument", "option"):
            rows = [
                (_metavar(param) if kind == "argument" else row[0], row[1])
                for param in self.get_params(ctx)
                if param.param_type_name == kind and (row := param.get_help_record(ctx))
            ]
            if rows:
                with formatter.section(f"{kind.title()}s"):
                    formatter.write_dl(rows)

    def shell_complete(self, ctx: Any, incomplete: str) -> list[Any]:
        """Complete our flags, unless the user's program has been named already."""
        has_program = self.name in WRAPPER_COMMANDS and ctx.params["command"]
        return [] if has_program else super().shell_complete(ctx, incomplete)


def _metavar(argument: Any) -> str:
    return str(argument.metavar or argument.name.upper())
