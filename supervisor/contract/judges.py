"""A model judge invents reasons, so its verdict stands only where a rule finds the same thing in the two texts."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from . import wording

UPHELD, REFUTED, NO_RULE = "upheld", "refuted", "no_rule"


@dataclass(frozen=True)
class Verdict:
    """What a judge said, why, and the two texts that it compared."""

    value: Any
    reason: str
    before: str
    after: str


@dataclass(frozen=True)
class Ruling:
    verdict: Verdict
    state: str  # upheld, refuted or no_rule
    rule: str | None
    why: str

    @property
    def stands(self) -> bool:
        return self.state == UPHELD

    def __bool__(self) -> bool:
        return self.stands


class _Rule(NamedTuple):
    name: str
    claims: Callable[[str], object]
    holds: Callable[[Verdict], object]


class Register:
    """The rules by which reasons are tested. A new one is empty; `Register.shipped()` has ours."""

    def __init__(self) -> None:
        self._rules: dict[str, _Rule] = {}

    @classmethod
    def shipped(cls) -> "Register":
        register = cls()
        for rule in wording.RULES:
            register._rules[rule.name] = _Rule(rule.name, rule.claims, _of_verdict(rule.holds))
        return register

    def add(
        self,
        name: str,
        *,
        claims: Callable[[str], object] | str | re.Pattern[str],
        holds: Callable[[str, str], object],
    ) -> "Register":
        """`claims(reason)`, or a regular expression, says whether the rule applies; `holds(before, after)` tests it."""
        if isinstance(claims, str):
            claims = re.compile(claims, re.IGNORECASE)
        applies = claims.search if isinstance(claims, re.Pattern) else claims
        if not callable(applies) or not callable(holds):
            raise TypeError("claims takes the judge's reason, and holds takes the two texts. Pass a function for each.")
        self._rules[name] = _Rule(name, applies, lambda verdict: holds(verdict.before, verdict.after))
        return self

    def rule_on(self, verdict: Verdict) -> Ruling:
        """A reason that claims several things stands only if all of them are so."""
        applying = [rule for rule in self._rules.values() if rule.claims(verdict.reason or "")]
        if not applying:
            return Ruling(verdict, NO_RULE, None, "no rule can test this reason")
        for rule in applying:
            if not rule.holds(verdict):
                return Ruling(verdict, REFUTED, rule.name, f"the texts do not bear the reason out ({rule.name})")
        names = ", ".join(rule.name for rule in applying)
        return Ruling(verdict, UPHELD, applying[0].name, f"the texts bear the reason out ({names})")


def _of_verdict(holds: Callable[[str, str, str], bool]) -> Callable[[Verdict], bool]:
    return lambda verdict: holds(verdict.reason, verdict.before, verdict.after)


def void_unless(verdicts: Iterable[Verdict], register: Register | None = None) -> list[Ruling]:
    """A ruling on each verdict, in order."""
    register = Register.shipped() if register is None else register
    return [register.rule_on(verdict) for verdict in verdicts]
