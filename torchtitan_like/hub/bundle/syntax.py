"""What a source file defines and what each of its statements uses, read from its syntax tree."""

import ast
import importlib.util
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from torchtitan_like.errors import ConfigError

_FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_COMPREHENSIONS = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
Import = ast.Import | ast.ImportFrom


class Symbol(NamedTuple):
    """A top-level name of a module, or with no name the module itself."""

    module: str
    name: str = ""


Scope = dict[str, Symbol | None]
"""The local names at some place in a function, and for those that it imports, from where."""


class Use(NamedTuple):
    name: str
    chain: list[ast.expr]
    """`a.b.c` as the nodes of `a`, `a.b` and `a.b.c`."""
    scope: Scope
    in_signature: bool


class SourceFile:
    """A module's text, which is found without running it."""

    def __init__(self, name: str) -> None:
        self.name, self.text, self.path = name, "", Path(name)
        loaded = sys.modules.get(name)
        spec = None if loaded else importlib.util.find_spec(name)
        self.is_package = hasattr(loaded, "__path__") or bool(spec and spec.submodule_search_locations)
        origin = getattr(loaded, "__file__", None) or (spec and spec.origin)
        if origin and origin.lower().endswith(".py"):
            self.path = Path(origin)
            self.text = importlib.util.decode_source(self.path.read_bytes()).removeprefix("\ufeff")
        elif origin or not self.is_package:
            raise ConfigError(f"the module {name} has no .py file to copy; put the model's code in one")
        self.body = ast.parse(self.text).body
        self.imports: dict[str, Symbol] = {}
        self.for_typing: set[str] = set()
        self.starred: list[str] = []
        self.statements: dict[str, list[ast.stmt]] = defaultdict(list)
        """For each name, the statements that bind it or change what it holds."""
        for statement in self.body:
            self._index(statement)

    def _index(self, statement: ast.stmt) -> None:
        test = ast.unparse(statement.test) if isinstance(statement, ast.If) else ""
        if isinstance(statement, Import):
            for name, symbol in self.imported_by(statement):
                self.imports[name] = symbol
                self.starred += [symbol.module] * (name == "*")
        elif test.endswith("TYPE_CHECKING"):
            for node in filter(lambda node: isinstance(node, Import), ast.walk(statement)):
                self.imports |= dict(self.imported_by(node))
                self.for_typing |= dict(self.imported_by(node)).keys()
        elif test != "__name__ == '__main__'":
            for name in self.bound_in([statement]).keys() | (_changed_by(statement) & self.statements.keys()):
                self.statements[name].append(statement)
            self._index_registration(statement)

    def _index_registration(self, statement: ast.stmt) -> None:
        """`@register class A` belongs to whichever table of this file the decorator fills."""
        for decorator in getattr(statement, "decorator_list", ()):
            for definition in list(self.statements.get(_root(decorator), ())):
                changed = {name for node in ast.walk(definition) for name in _changed_by(node)}
                for table in changed & self.statements.keys():
                    self.statements[table].append(statement)

    def imported_by(self, node: ast.AST) -> Iterator[tuple[str, Symbol]]:
        """An impossible relative import, which can only stand in a `try`, gives a module that starts with a dot."""
        if isinstance(node, ast.Import):
            for alias in node.names:
                top, (parent, _, last) = alias.name.partition(".")[0], alias.name.rpartition(".")
                if parent and alias.asname == last:  # The same thing as `from torch import nn`.
                    yield last, Symbol(parent, last)
                else:
                    yield alias.asname or top, Symbol(alias.name if alias.asname else top)
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            package = self.name if self.is_package else self.name.rpartition(".")[0]
            module = importlib.util.resolve_name(module, package) if package else module
            for alias in node.names:
                yield alias.asname or alias.name, Symbol(module, alias.name)

    def bound_in(self, nodes: Iterable[ast.AST]) -> Scope:
        """The names that some code binds in its own scope."""
        scope: Scope = {}
        own = list(_same_scope(nodes))
        for node in own:
            if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
                scope.setdefault(node.id, None)
            elif isinstance(node, Definition | ast.ExceptHandler | ast.MatchAs) and node.name:
                scope.setdefault(node.name, None)
            for name, symbol in self.imported_by(node):
                if not symbol.module.startswith("."):
                    scope[name] = scope.get(name) or symbol
        shared = {name for node in own if isinstance(node, ast.Global) for name in node.names}
        return {name: origin for name, origin in scope.items() if name not in shared}

    def uses(self, node: ast.AST, scope: Scope, in_signature: bool = False) -> Iterator[Use]:
        """Every name in a statement, but for the attributes that a class body binds."""
        chain = _chain(node)
        if isinstance(chain[0], ast.Name):
            yield Use(chain[0].id, chain, scope, in_signature)
        elif isinstance(node, _FUNCTIONS):
            parameters = [each for each in ast.iter_child_nodes(node.args) if isinstance(each, ast.arg)]
            for annotation in filter(None, [*(each.annotation for each in parameters), getattr(node, "returns", None)]):
                yield from self.uses(annotation, scope, True)
            outside = [*getattr(node, "decorator_list", ()), *node.args.defaults, *filter(None, node.args.kw_defaults)]
            body = node.body if isinstance(node.body, list) else [node.body]
            inner = scope | self.bound_in(body) | dict.fromkeys(each.arg for each in parameters)
            for child in [*outside, *body]:
                yield from self.uses(child, scope if child in outside else inner, in_signature)
        elif isinstance(node, _COMPREHENSIONS):
            first = list(self.uses(node.generators[0].iter, scope, in_signature))
            inner = scope | self.bound_in(each.target for each in node.generators)
            rest = (use for child in ast.iter_child_nodes(node) for use in self.uses(child, inner, in_signature))
            yield from first + [use for use in rest if all(use.chain != seen.chain for seen in first)]
        else:
            for child in ast.iter_child_nodes(node):
                for use in self.uses(child, scope, in_signature):
                    binds = isinstance(use.chain[0].ctx, ast.Store)  # type: ignore[attr-defined]
                    if not (isinstance(node, ast.ClassDef) and binds and use.scope is scope):
                        yield use

    def lines_of(self, statement: ast.stmt) -> range:
        """From 0, with the decorators and comments above it and the docstring of a constant below."""
        lines, place = self.text.split("\n"), self.body.index(statement)
        first = min(node.lineno for node in [statement, *getattr(statement, "decorator_list", ())]) - 1
        while first > (self.body[place - 1].end_lineno or 0 if place else 0) and lines[first - 1].startswith("#"):
            first -= 1
        last = next((after for after in self.body[place + 1 : place + 2] if is_docstring(after)), statement)
        return range(first, last.end_lineno or 0)


def is_docstring(node: ast.AST) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and isinstance(node.value.value, str)


def _same_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    for node in nodes:
        yield node
        if not isinstance(node, _FUNCTIONS | _COMPREHENSIONS | ast.ClassDef):
            yield from _same_scope(ast.iter_child_nodes(node))


def _chain(node: ast.AST) -> list[ast.expr]:
    return [*_chain(node.value), node] if isinstance(node, ast.Attribute) else [node]  # type: ignore[list-item]


def _root(node: ast.AST) -> str:
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""


def _changed_by(statement: ast.AST) -> set[str]:
    """`a` in `a.b = ...`, `a[b] = ...` and `a.update(...)`."""
    changed = set()
    for node in _same_scope([statement]):
        if isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
            changed.add(_root(node))
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            changed |= {_root(node.value)} if isinstance(node.value.func, ast.Attribute) else set()
    return changed
