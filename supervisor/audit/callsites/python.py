"""Read Python source for the call site search, with the standard `ast` module."""

import ast
import io
import sys
import tokenize
import warnings
from collections.abc import Iterator

from . import sites
from .sites import CallExpression, DottedName, SourceComment, SourceParseError, Syntax, VariableScope

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


class PythonSyntax(Syntax[ast.AST]):
    def __init__(self, source: str) -> None:
        self._source = source
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                self._tree = ast.parse(source)
        except (SyntaxError, ValueError) as error:
            where = f"line {line} is" if (line := getattr(error, "lineno", None)) else "it is"
            version = "{}.{}".format(*sys.version_info)
            raise SourceParseError(f"{where} not valid Python {version}: {getattr(error, 'msg', error)}") from None
        except (RecursionError, MemoryError):
            raise SourceParseError("it is nested too deeply") from None

    def calls(self) -> list[CallExpression[ast.AST]]:
        calls: list[CallExpression[ast.AST]] = []
        pending: list[tuple[ast.AST, VariableScope[ast.AST]]] = [(self._tree, VariableScope())]
        while pending:
            node, scope = pending.pop()
            if isinstance(node, (*FUNCTIONS, ast.ClassDef)):
                scope = VariableScope(scope, is_class=isinstance(node, ast.ClassDef))
            elif isinstance(node, ast.Call):
                calls.append(CallExpression(node, node.lineno, node.func, list(node.args), scope))
            self._bind(node, scope)
            pending += [(child, scope) for child in ast.iter_child_nodes(node)][::-1]
        return calls

    def _bind(self, node: ast.AST, scope: VariableScope[ast.AST]) -> None:
        """Record in the scope any names that a node imports, declares or assigns."""
        match node:
            case ast.arg(arg=name):
                scope.declare((name,))
            case ast.Import(names=names):
                for alias in names:
                    if alias.asname:
                        scope.declare((alias.asname,)).aliases.append(tuple(alias.name.split(".")))
            case ast.ImportFrom(module=module, names=names):
                for alias in names:
                    imported = (*(module or "").split("."), alias.name)
                    scope.declare((alias.asname or alias.name,)).aliases.append(imported)
            case ast.Assign(targets=targets, value=value):
                for target in targets:
                    self._assign(target, value, scope)
            case (
                ast.AnnAssign(target=target, value=ast.expr() as value)
                | ast.AugAssign(target=target, value=value)
                | ast.NamedExpr(target=target, value=value)
                | ast.withitem(optional_vars=ast.expr() as target, context_expr=value)
            ):
                self._assign(target, value, scope)
            case ast.Call(func=ast.Attribute(value=target, attr="update")) if name_ := self.reference(target):
                scope.add(name_, None, node)
            case ast.Call(func=ast.Attribute(value=target, attr="setdefault"), args=[key, value]):
                self._assign(ast.Subscript(target, key), value, scope)

    def _assign(self, target: ast.AST, value: ast.AST, scope: VariableScope[ast.AST]) -> None:
        """Record that a value is assigned to a variable, or to one of its keys."""
        if not (name := self.reference(target)):
            return
        if isinstance(target, ast.Subscript):
            variable_length = 2 if name[0] in sites.SELF_NAMES else 1
            scope.add(name[:variable_length], ".".join(name[variable_length:]), value)
        else:
            variable = scope.declare(name)
            variable.values.append((None, value, scope))
            choices = value.values if isinstance(value, ast.BoolOp) else [value]
            choices = [value.body, value.orelse] if isinstance(value, ast.IfExp) else choices
            variable.aliases += [self.reference(it) or (*self.dotted_name(it), sites.CALL_RESULT) for it in choices]

    def comments(self) -> Iterator[SourceComment]:
        try:
            for token in tokenize.generate_tokens(io.StringIO(self._source).readline):
                if token.type == tokenize.COMMENT:
                    yield SourceComment(token.start[0], token.end[0], token.string)
        except (tokenize.TokenError, SyntaxError) as error:
            raise SourceParseError(f"its comments cannot be read: {error.args[0]}") from None

    def dotted_name(self, node: ast.AST) -> DottedName:
        parts = []
        while not isinstance(node, ast.Name):
            match node:
                case ast.Attribute(value=inner, attr=part) | ast.Subscript(inner, ast.Constant(str(part))):
                    parts.append(part)
                case ast.Call(ast.Name("getattr"), [inner, ast.Constant(str(part)), *_]):
                    parts.append(part)
                case ast.Call(func=inner) | ast.Await(value=inner) | ast.Subscript(value=inner):
                    pass
                case _:
                    return ("", *reversed(parts))
            node = inner
        return (node.id, *reversed(parts))

    def reference(self, node: ast.AST) -> DottedName | None:
        match node:
            case ast.Name() | ast.Attribute() | ast.Subscript() | ast.Call(ast.Name("getattr")):
                return self.dotted_name(node)
        return None

    def parts(self, node: ast.AST) -> Iterator[tuple[str | None, ast.AST]]:
        match node:
            case ast.Call(args=args, keywords=keywords):
                yield from ((None, value) for value in args)
                yield from ((keyword.arg, keyword.value) for keyword in keywords)
            case ast.Dict(keys=keys, values=values):
                for key, value in zip(keys, values, strict=True):
                    yield (self.string_value(key) or self.dotted_name(key)[-1]) if key else None, value
            case ast.IfExp(body=body, orelse=orelse):
                yield from ((None, body), (None, orelse))
            case ast.Lambda() | ast.Compare():
                pass
            case _:
                yield from ((None, child) for child in ast.iter_child_nodes(node))

    def is_empty(self, node: ast.AST) -> bool:
        return isinstance(node, ast.Constant) and node.value in (None, "")

    def string_value(self, node: ast.AST) -> str | None:
        match node:
            case ast.Constant(str(text)):
                return text
            case ast.JoinedStr(values=values):
                return "".join(str(part.value) if isinstance(part, ast.Constant) else "{}" for part in values)
            case ast.BinOp(op=ast.Add(), right=ast.Constant(str(text))):
                return "{}" + text
        return None
