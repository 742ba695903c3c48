"""A command's `--help`, with its arguments written as the manual writes them."""

import re
from typing import Any

from typer.core import TyperCommand


def first_sentence(help: str | None) -> str:
    return re.split(r"(?<=\.) ", " ".join((help or "").split()), maxsplit=1)[0]


class Command(TyperCommand):
    """Typer would add Python's types and a second pair of brackets: `[[PATH]...]... <list[str]>`."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = [
            param
            for param in self.params
            if param.param_type_name == "argument" and not getattr(param, "hidden", False)
        ]
        return [
            "[OPTIONS]",
            *(_name(it) if it.required or _name(it)[0] in "[-" else f"[{_name(it)}]" for it in arguments),
        ]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        for kind in ("argument", "option"):
            params = [param for param in self.get_params(ctx) if param.param_type_name == kind]
            rows = [
                (_name(param) if kind == "argument" else row[0], row[1])
                for param in params
                if (row := param.get_help_record(ctx))
            ]
            if rows:
                with formatter.section(f"{kind.title()}s"):
                    formatter.write_dl(rows)


def _name(argument: Any) -> str:
    return str(argument.metavar or argument.name.upper())
