"""`[network]` and `[[model]]`, read as people type them."""

import re
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator

from .hosts import parse_rule
from .values import Many, Table, Text, VariableName, folded


def model_url(value: str) -> str:
    try:
        parts = urlsplit(value.strip())
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or re.search(r"[^!-~]|[\"\\]", value.strip()):
        raise ValueError("it is not a web address. Write it like https://api.example.com/v1")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise ValueError("an address may hold no password or query. Put the key in a variable, and name that")
    return f"{parts.scheme}://{parts.netloc.lower()}{parts.path.rstrip('/')}"


def _key_name(value: object) -> object:
    # The usual error would repeat the value, and this one may be the key itself.
    if isinstance(value, str) and not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", value):
        raise ValueError('write the name of the variable that holds the key, as in key = "OPENAI_API_KEY"')
    return value


def _mode(value: object) -> object:
    return re.sub(r"^allow[ _]?list$", "allow-list", folded(value)) if isinstance(value, str) else value


class Network(Table):
    mode: Annotated[Literal["open", "allow-list", "none"], BeforeValidator(_mode)] = "open"
    allow: Many[Annotated[Text, AfterValidator(lambda value: str(parse_rule(value)))]] = ()


class Model(Table):
    api: Annotated[Literal["anthropic", "openai"], BeforeValidator(folded)]
    url: Annotated[Text, AfterValidator(model_url)] | None = None
    key: Annotated[VariableName, BeforeValidator(_key_name)] | None = None
    variable: VariableName | None = None
