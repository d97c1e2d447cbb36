"""Comparing an ejected file with what would be ejected today, and telling who changed what."""

import ast
import copy
import difflib
import hashlib
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import tomli
import tomli_w

from torchtitan_like.errors import ConfigError
from torchtitan_like.hub.bundle.syntax import is_docstring

VERSION = 1
_HEADING = "# What this file held when it was ejected, for `eject --check`. Leave these lines as they are."
_VERSION_LINE = re.compile(r"^#\s*eject-format\s+(\S+)\s*$", re.MULTILINE)
_HASH_LINE = re.compile(r"^#\s*([0-9a-f]{12})\s+(\S.*?)\s*$", re.MULTILINE)
_Function = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass
class Change:
    name: str
    verdict: str
    """What happened to it, and on which side."""
    diff: str


def with_record(source: str) -> str:
    """The source with the hash of each of its parts, by which a later check knows what they were."""
    hashes = [f"# {_hash(node)} {name}" for name, node in parts_of(ast.parse(source)).items()]
    return "\n".join([source, _HEADING, f"# eject-format {VERSION}", *hashes, ""])


def compare(installed: str, text: str, label: str) -> list[Change]:
    """The parts in which the file `label` differs from the `installed` version."""
    try:
        yours = parts_of(ast.parse(text))
    except (SyntaxError, ValueError, RecursionError) as error:
        line = f", line {error.lineno}" if getattr(error, "lineno", None) else ""  # type: ignore[union-attr]
        raise ConfigError(f"{label}{line}: not valid Python ({getattr(error, 'msg', error)})") from None
    theirs, original, found = parts_of(ast.parse(installed)), _original_hashes(text, label), []
    for name in {**theirs, **yours}:
        before, here, upstream = original.get(name), _hash(yours.get(name)), _hash(theirs.get(name))
        if here != upstream:
            sides = [(_change(before, here), "by you"), (_change(before, upstream), _source_of(name))]
            verdict = ", and ".join(f"{change} {side}" for change, side in sides if change)
            lines = (_shown(parts.get(name)).splitlines() for parts in (theirs, yours))
            diff = difflib.unified_diff(next(lines), next(lines), "installed", label, lineterm="", n=2)
            found.append(Change(name, verdict, "\n".join(diff)))
    return found


def parts_of(tree: ast.Module) -> dict[str, ast.stmt]:
    """Each function, method and imported name, what is left of each class, and each other statement."""
    for node in ast.walk(tree):
        if isinstance(getattr(node, "body", None), list):
            node.body = [each for each in node.body if not is_docstring(each)] or [ast.Pass()]  # type: ignore[attr-defined]
    parts: dict[str, ast.stmt] = {}
    for name, node in _named(tree.body, ""):
        while name in parts:
            name += "'"
        parts[name] = node
    return parts


def _named(body: list[ast.stmt], prefix: str) -> Iterator[tuple[str, ast.stmt]]:
    for node in body:
        rest: Any = copy.copy(node)
        if isinstance(node, _Function):
            yield prefix + node.name, node
        elif isinstance(node, ast.ClassDef):
            inner = [each for each in node.body if isinstance(each, _Function | ast.ClassDef)]
            rest.body = [each for each in node.body if each not in inner] or [ast.Pass()]
            yield prefix + node.name, rest
            yield from _named(list(inner), f"{prefix}{node.name}.")
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                rest.names = [alias]
                yield f"import {alias.asname or alias.name}", copy.copy(rest)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            name = ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
            yield name, _settings(node) if name == "CONFIG" else node
        else:
            yield re.split(r"[(:\n]", ast.unparse(node))[0][:60].strip(), node


def _settings(node: ast.Assign | ast.AnnAssign) -> ast.stmt:
    """The config is compared as TOML, so that its comments, spacing and order do not count either."""

    def in_order(value: Any) -> Any:
        return {key: in_order(value[key]) for key in sorted(value)} if isinstance(value, dict) else value

    with suppress(ValueError, TypeError):
        table = tomli.loads(ast.literal_eval(node.value or "None"))
        return ast.Expr(ast.Constant(tomli_w.dumps(in_order(table))))
    return node


def _hash(node: ast.stmt | None) -> str | None:
    def bare(value: Any) -> Any:
        """Unlike `ast.dump`, the same in every version of Python, whose new fields are empty in old code."""
        if not isinstance(value, ast.AST):
            return list(map(bare, value)) if isinstance(value, list) else value
        fields = ((name, each) for name, each in ast.iter_fields(value) if each not in (None, []) and name != "kind")
        return [type(value).__name__, *((name, bare(each)) for name, each in fields)]

    return None if node is None else hashlib.sha256(ascii(bare(node)).encode()).hexdigest()[:12]


def _original_hashes(text: str, label: str) -> dict[str, str]:
    if not (heading := _VERSION_LINE.search(text)):
        raise ConfigError(f"{label} has no `# eject-format` line: `eject` did not write it, or its last lines were cut")
    if heading[1] != str(VERSION):
        raise ConfigError(f"{label} has eject-format {heading[1]}, and this release reads {VERSION}; upgrade it")
    return {name: digest for digest, name in _HASH_LINE.findall(text, heading.end())}


def _change(before: str | None, now: str | None) -> str | None:
    return None if before == now else "added" if before is None else "removed" if now is None else "changed"


def _source_of(name: str) -> str:
    return "in the config that was given" if name == "CONFIG" else "upstream"


def _shown(node: ast.stmt | None) -> str:
    if node is None:
        return ""
    return node.value.value if is_docstring(node) else ast.unparse(node)  # type: ignore[attr-defined]
