"""Comparing two versions of a Python module. They are parsed, and never imported."""

import ast
from collections.abc import Iterator

UNPARSEABLE = (SyntaxError, ValueError, RecursionError, MemoryError)
Scope = ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef


def with_old_doctests(before: bytes, after: bytes) -> bytes | None:
    """The later code with the earlier examples in its docstrings. None if those have not changed."""
    try:
        old, new = dict(_docstrings(ast.parse(before))), ast.parse(after)
        changed = False
        for name, docstring in _docstrings(new):
            if name in old and _examples(old[name]) and _examples(old[name]) != _examples(docstring):
                docstring.value, changed = old[name].value, True
        return ast.unparse(new).encode() if changed else None
    except UNPARSEABLE:
        return None


def says_the_same(one: bytes | None, other: bytes | None) -> bool:
    """Whether the two differ only as a formatter would have them."""
    try:
        return one is not None and other is not None and ast.dump(ast.parse(one)) == ast.dump(ast.parse(other))
    except UNPARSEABLE:
        return False


def _examples(docstring: ast.Constant) -> str:
    return str(docstring.value).partition(">>>")[2]


def _docstrings(scope: Scope, name: str = "") -> Iterator[tuple[str, ast.Constant]]:
    match scope.body:
        case [ast.Expr(value=ast.Constant(value=str()) as docstring), *_]:
            yield name, docstring
    for node in scope.body:
        if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            yield from _docstrings(node, f"{name}.{node.name}")


def definition(source: bytes | None, name: str) -> list[str] | None:
    """The statements of a module that define a name, and those that they lean on, whatever their layout."""
    try:
        body = [] if source is None else ast.parse(source).body
    except UNPARSEABLE:
        return None
    wanted = {name}
    chosen: dict[int, ast.stmt] = {}
    while more := {at: node for at, node in enumerate(body) if at not in chosen and _binds(node) & wanted}:
        chosen |= more
        wanted |= {used.id for node in more.values() for used in ast.walk(node) if isinstance(used, ast.Name)}
    return None if source is None else [ast.dump(chosen[at]) for at in sorted(chosen)]


def _binds(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef):
        return {statement.name} | {
            str(node.value.value)
            for decorator in statement.decorator_list
            for node in ast.walk(decorator)
            if isinstance(node, ast.keyword) and node.arg == "specname" and isinstance(node.value, ast.Constant)
        }
    names = set()
    for node in ast.walk(statement):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and not isinstance(statement, ast.ClassDef):
            names.add(node.id)
    return names
