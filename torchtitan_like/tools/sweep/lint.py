"""Finding the names and imports in an objective that would fail in another process."""

import ast
import builtins
import dis
import linecache
from collections.abc import Collection, Iterator
from types import FunctionType
from typing import NamedTuple

from pyflakes import checker, messages

from torchtitan_like.tools.sweep.captures import closure_of, global_reads, instructions

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_IMPORT_ERRORS = {"ImportError", "ModuleNotFoundError", "Exception", "BaseException"}


class Import(NamedTuple):
    place: str
    statement: str
    package: str | None


def place(function: FunctionType, line: int | None) -> str:
    return f"{function.__code__.co_filename}, line {line}, in {function.__code__.co_name}"


def definition_of(function: FunctionType) -> Definition | None:
    """A function's syntax tree. Files and notebooks keep their source; the plain REPL and `exec` do not."""
    code = function.__code__
    linecache.checkcache(code.co_filename)
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename, function.__globals__)))
    except (SyntaxError, ValueError):
        return None
    starts = [(line, column) for line, _, column, end in code.co_positions() if line and column is not None and end]
    found: Definition | None = None
    for node in ast.walk(tree):  # Outer nodes come first.
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            first_line = min(part.lineno for part in (node, *node.decorator_list))
            if (node.name, first_line) == (code.co_name, code.co_firstlineno):
                return node
        elif isinstance(node, ast.Lambda) and ("<lambda>", node.lineno) == (code.co_name, code.co_firstlineno):
            start, end = (node.body.lineno, node.body.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)
            found = node if all(start <= position < end for position in starts) else found
    return found


def undefined_names(function: FunctionType, defined: Collection[str]) -> list[tuple[int, str]]:
    """(line, name) for each use of a name that is neither built in, nor the function's own, nor in `defined`."""
    known = {*defined, *vars(builtins)}
    reads = {(_line(step), step.argval) for step in global_reads(function) if step.argval not in known}
    node = definition_of(function)
    if node is None:  # The compiler has already told local names from global ones.
        return sorted(reads)
    # Annotations, decorators and defaults are not evaluated again, so only what the code really reads counts.
    read = {name for _, name in reads} | (set(function.__code__.co_freevars) - closure_of(function).keys())
    return [(line, name) for line, name in flagged(node, known) if name in read]


def flagged(node: ast.AST, known: Collection[str] = ()) -> list[tuple[int, str]]:
    """The names that pyflakes finds undefined in a definition or an expression that stands alone."""
    statement = node if isinstance(node, ast.stmt) else ast.copy_location(ast.Expr(node), node)  # type: ignore[arg-type]
    found = checker.Checker(ast.Module([statement], []), builtins=known, withDoctest=False).messages
    return sorted({(each.lineno, each.message_args[0]) for each in found if isinstance(each, messages.UndefinedName)})


def required_imports(function: FunctionType) -> list[Import]:
    """The import statements in a function's body, less those whose failure it handles."""
    package, node = function.__globals__.get("__package__"), definition_of(function)
    if node is not None:
        return [Import(place(function, each.lineno), ast.unparse(each), package) for each in _unguarded(node)]
    if {step.argval for step in global_reads(function)} & {"ImportError", "ModuleNotFoundError"}:
        return []  # Without the source there is no telling which imports that handler covers.
    steps = instructions(function, "IMPORT_NAME")
    return [Import(place(function, _line(step)), f"import {step.argval}", package) for step in steps if step.argval]


def _unguarded(node: ast.AST) -> Iterator[ast.Import | ast.ImportFrom]:
    if isinstance(node, ast.Import | ast.ImportFrom):
        yield node
    elif not _is_guard(node):
        for child in ast.iter_child_nodes(node):
            yield from _unguarded(child)


def _is_guard(node: ast.AST) -> bool:
    """A block that expects an import to fail, or that is not meant for every Python."""
    if isinstance(node, ast.Try):
        return any(handler.type is None or _names(handler.type) & _IMPORT_ERRORS for handler in node.handlers)
    if isinstance(node, ast.With):
        return any(_names(item) & _IMPORT_ERRORS and "suppress" in _names(item) for item in node.items)
    conditions = {"TYPE_CHECKING", "platform", "version_info", "find_spec"}
    return isinstance(node, ast.If) and bool(_names(node.test) & conditions)


def _names(node: ast.AST) -> set[str]:
    return {getattr(part, "id", None) or getattr(part, "attr", "") for part in ast.walk(node)}


def _line(step: dis.Instruction) -> int:
    return (step.positions and step.positions.lineno) or 0
