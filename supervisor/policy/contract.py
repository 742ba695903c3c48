"""The keys under [contract]."""

from .values import Label, Limit, Many, Pattern, RecordedPattern, Table, Text, Variable


class Check(Table):
    name: Label | None = None
    run: Text
    timeout: Limit = 3600
    env: Many[Variable] = ()


class Contract(Table):
    protect: Many[RecordedPattern] = ()
    scope: Many[Pattern] = ()
    artifacts: Many[RecordedPattern] = ()
    check: Many[Check] = ()
