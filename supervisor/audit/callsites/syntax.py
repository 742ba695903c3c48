"""What the rules need to know of a source file, in any language. `N` is a node of that language's tree."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

N = TypeVar("N")
Name = tuple[str, ...]  # `client.beta().messages` is ("client", "beta", "messages"), and "" stands for an unknown part.
RESULT = "()"  # Ends the name of what a call returned, which is no longer the thing that was called.
OWNERS = ("self", "cls", "this")


class Unparsed(Exception):
    pass


class TooSlow(Unparsed):
    def __init__(self) -> None:
        super().__init__("it takes too long to search")


@dataclass
class Variable(Generic[N]):
    """All that a name is ever given, in whatever order the program would get there."""

    scope: "Scope[N]"
    aliases: list[Name] = field(default_factory=list)
    values: list[tuple[str | None, N, "Scope[N]"]] = field(default_factory=list)  # With the key, if it went under one.


class Scope(Generic[N]):
    def __init__(self, above: "Scope[N] | None" = None, *, is_class: bool = False) -> None:
        self._above = above
        self._owner: Scope[N] = self if is_class or above is None else above._owner
        self._variables: dict[Name, Variable[N]] = {}

    def declare(self, name: Name) -> Variable[N]:
        scope = self._owner if name[0] in OWNERS and len(name) > 1 else self
        return scope._variables.setdefault(name, Variable(scope))

    def find(self, name: Name) -> Variable[N] | None:
        scope: Scope[N] | None = self
        while scope is not None and name not in scope._variables:
            scope = scope._above
        return scope._variables[name] if scope else None

    def add(self, name: Name, key: str | None, value: N) -> None:
        """To a variable that may belong to a scope further out."""
        (self.find(name) or self.declare(name)).values.append((key, value, self))


@dataclass(frozen=True)
class Call(Generic[N]):
    node: N
    line: int
    callee: N
    positional: list[N]
    scope: Scope[N]


class Comment(NamedTuple):
    first: int
    last: int
    text: str


class Syntax(ABC, Generic[N]):
    """Parses in its constructor, or raises `Unparsed`."""

    @abstractmethod
    def calls(self) -> list[Call[N]]: ...

    @abstractmethod
    def comments(self) -> Iterator[Comment]: ...

    @abstractmethod
    def name(self, node: N) -> Name: ...

    @abstractmethod
    def reference(self, node: N) -> Name | None:
        """The name, if the node only looks something up."""

    @abstractmethod
    def parts(self, node: N) -> Iterator[tuple[str | None, N]]:
        """What a value is made of, or what a call is passed, each under its key if it has one."""

    @abstractmethod
    def is_nothing(self, node: N) -> bool: ...

    @abstractmethod
    def literal(self, node: N) -> str | None:
        """A string's text, with `{}` for what is filled in."""

    def damage(self) -> Iterator[tuple[int, str]]:
        """The line and text of each stretch that the parser skipped."""
        return iter(())
