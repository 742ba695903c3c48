"""`[[lane]]`: a declared source of a model's context."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator

from .values import Expression, Label, Many, Size, Table, folded

Role = Annotated[Literal["system", "developer", "user", "assistant", "tool", "tools", "other"], BeforeValidator(folded)]


class Lane(Table):
    name: Label
    budget: Size | None = None
    trust: Label | None = None
    emits: Annotated[Literal["log", "receipt", "none"], BeforeValidator(folded)] = "log"
    role: Many[Role] = ()
    tool: Many[Label] = ()
    pattern: Expression | None = None


def _distinct(lanes: tuple[Lane, ...]) -> tuple[Lane, ...]:
    names = set()
    for lane in lanes:
        if not (lane.role or lane.tool or lane.pattern):
            raise ValueError(f'nothing says how to recognise "{lane.name}". Give it a role, a tool or a pattern')
        if lane.name in names:
            raise ValueError(f'two lanes are named "{lane.name}". Give each a name of its own')
        names.add(lane.name)
    return lanes


Lanes = Annotated[Many[Lane], AfterValidator(_distinct)]
