"""One file's calls to models, each with the id that it passes or the comment that excuses it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Generic

from ... import maxima
from .rules import Rules
from .syntax import RESULT, Call, N, Name, Scope, Syntax

LINES_ABOVE = 3
_EXCUSE = re.compile(r"\bTURNLESS[ \t]*:(?![ \t]*<why>)([^\n]*)", re.IGNORECASE)


@dataclass(frozen=True)
class Site:
    line: int
    call: str
    id: str | None
    turnless: str | None

    @property
    def state(self) -> str:
        return "identified" if self.id else "turnless" if self.turnless else "missing"


def find_sites(syntax: Syntax[N], rules: Rules) -> list[Site]:
    finder = _Finder(syntax, rules)
    found = [(call, name) for call in syntax.calls() if (name := finder.model_called(call))]
    excuses = _excuses(syntax) if found else {}
    sites = []
    for call, name in found:
        above = (excuses.get(call.line - distance) for distance in range(1, LINES_ABOVE + 1))
        sites.append(Site(call.line, name, finder.id_passed(call), next(filter(None, above), None)))
    return sorted(sites, key=lambda site: site.line)


def _excuses(syntax: Syntax[N]) -> dict[int, str]:
    excuses: dict[int, str] = {}
    for comment in syntax.comments():
        if (found := _EXCUSE.search(comment.text.removesuffix("*/"))) and re.search(r"\w", found[1]):
            excuses |= dict.fromkeys(range(comment.first, comment.last + 1), found[1].strip())
    return excuses


class _Finder(Generic[N]):
    def __init__(self, syntax: Syntax[N], rules: Rules) -> None:
        self._syntax, self._rules = syntax, rules

    def model_called(self, call: Call[N]) -> str | None:
        syntax, rules = self._syntax, self._rules
        # In `create(...)(...)` and `create(...).then(...)`, the inner call is the site.
        written = syntax.reference(call.callee)
        if written is None:
            return None
        meanings = list(self._meanings(written, call.scope))
        if any(map(rules.calls.match, meanings)):
            return _shown(written)
        if any(map(rules.wrappers.match, meanings)):
            handed = [written[:-1], *filter(None, map(syntax.reference, call.positional[:2]))]
            for name in filter(None, handed):
                if any(map(rules.calls.match, self._meanings(name, call.scope))):
                    return _shown(name)
        if any(map(rules.senders.match, meanings)):
            for key, value in syntax.parts(call.node):
                if key in (None, "url") and any(map(rules.is_model_address, self._texts(value, call.scope))):
                    return _shown(written)
        return None

    def _meanings(self, written: Name, start: Scope[N]) -> Iterator[Name]:
        """The name as written, and with each variable or import at its start replaced by what that stands for."""
        known = [(written[-maxima.DOTTED_PARTS :], start)]
        for name, scope in known:
            if name[-1] != RESULT:
                yield tuple(part for part in name if part != RESULT and part not in self._rules.transparent)
            for length in range(1, min(len(name), 2) + 1):
                if variable := scope.find(name[:length]):
                    room = maxima.MEANINGS_OF_A_NAME - len(known)
                    meant = [((*alias, *name[length:]), variable.scope) for alias in variable.aliases[:room]]
                    known += [meaning for meaning in meant if meaning not in known]

    def _texts(self, node: N, scope: Scope[N]) -> Iterator[str]:
        variable = scope.find(name) if (name := self._syntax.reference(node)) else None
        values = [value for _, value, _ in variable.values[: maxima.MEANINGS_OF_A_NAME]] if variable else [node]
        return filter(None, map(self._syntax.literal, values))

    def id_passed(self, call: Call[N]) -> str | None:
        syntax, rules = self._syntax, self._rules
        values = [(key, value, call.scope) for key, value in syntax.parts(call.node)]
        followed = set()
        for number, (key, node, scope) in enumerate(values):
            if number == maxima.VALUES_OF_A_CALL:
                break
            if syntax.is_nothing(node) or (key and rules.is_prompt(key)):
                continue
            name = syntax.reference(node)
            for word in (key, name and ".".join(name[-2:])):
                if word and rules.is_id(word):
                    return word.lstrip(".")
            room = maxima.VALUES_OF_A_CALL - len(values)
            if name is None:
                values += [(inner, value, scope) for inner, value in syntax.parts(node)][:room]
            elif (variable := scope.find(name)) and id(variable) not in followed:
                followed.add(id(variable))
                values += variable.values[:room]
        return None


def _shown(name: Name) -> str:
    return ".".join(name[-maxima.DOTTED_PARTS :])
