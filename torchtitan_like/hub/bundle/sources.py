"""Collecting the source that some classes need, for `export` and `eject`, by following names through imports.

Only the top-level statements that are reached are taken, so a model's file may also register its spec or start a run.
Each thing that is taken gets a name that nothing else has, so the files can be laid side by side or joined into one.
"""

import ast
import builtins
import importlib
import importlib.util
import itertools
import os
import re
import site
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import cache

from torchtitan_like.errors import ConfigError
from torchtitan_like.hub.bundle.syntax import Definition, Import, SourceFile, Symbol, Use

PACKAGE = __name__.partition(".")[0]
Span = tuple[int, int, int, int]  # First line, byte in it, last line, byte after the end; all from 0.


def is_model_code(module: str) -> bool:
    return re.match(rf"{PACKAGE}\.(nn|models|experiments)\b", module) is not None


def is_infrastructure(module: str) -> bool:
    return module.partition(".")[0] == PACKAGE and not is_model_code(module)


@cache
def _is_library(top: str) -> bool:
    """The standard library, what is installed in site-packages, and what cannot be found."""
    if top in sys.modules:
        places = [getattr(sys.modules[top], "__file__", None), *getattr(sys.modules[top], "__path__", ())]
    else:
        spec = importlib.util.find_spec(top) if top else None
        places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    roots = tuple(os.path.join(root, "") for root in [*site.getsitepackages(), site.getusersitepackages()])
    installed = (place.startswith(roots) or "site-packages" in place for place in filter(None, places))
    return top != "__main__" and (top in sys.stdlib_module_names or top == "torch" or all(installed))


@dataclass
class Excerpt:
    """What is taken from one file."""

    file: SourceFile
    statements: set[ast.stmt] = field(default_factory=set)
    needs: dict[Symbol, bool] = field(default_factory=dict)
    """What the statements use, and whether the file needs it as early as its own import."""
    edits: dict[Span, str] = field(default_factory=dict)
    lazy_annotations: bool = False

    def texts(self) -> list[str]:
        """Each statement as it is written, comments included, but for its edits."""
        lines = [line.encode() for line in self.file.text.split("\n")]
        for (first, start, last, end), text in sorted(self.edits.items(), reverse=True):
            joined = lines[first][:start] + text.encode() + lines[last][end:]
            lines[first : last + 1] = [joined, *[b"\0"] * (last - first)]
        spans = sorted({self.file.lines_of(statement) for statement in self.statements}, key=lambda span: span.start)
        return ["\n".join(lines[number].decode() for number in span if lines[number] != b"\0") for span in spans]


class Sources:
    """`copies` says which of this package's symbols to take. Users' code is taken, and libraries stay imported.

    The packages of `owners` count as users' code even when installed. `lean` leaves out the trainer's types, and those
    imported for type checkers, where only a function's signature names them. `public_path` may say from where
    to import a symbol that is not copied.
    """

    def __init__(
        self,
        copies: Callable[[Symbol], bool],
        owners: Iterable[object] = (),
        reserved: Collection[str] = (),
        lean: bool = False,
        public_path: Callable[[Symbol], Symbol | None] = lambda symbol: None,
    ) -> None:
        self._public_path = public_path
        self._copies, self._lean, self._reserved = copies, lean, {*reserved, *vars(builtins)}
        self._own_packages = {PACKAGE, *(getattr(owner, "__module__", "").partition(".")[0] for owner in owners)}
        self._own_packages -= {"torch", "transformers", "", *sys.stdlib_module_names}
        self._file = cache(SourceFile)
        self._imported_as: dict[Symbol, Symbol] = {}
        self.names: dict[Symbol, str] = {}
        self.excerpts: dict[str, Excerpt] = {}

    def refer(self, symbol: Symbol) -> Symbol:
        """Take a symbol with all that it needs. What is returned is its key in `names`."""
        return self._take(self._as_imported(self._home(symbol), symbol), symbol.name or symbol.module)

    def is_copied(self, symbol: Symbol) -> bool:
        is_ours = symbol.module.partition(".")[0] == PACKAGE
        return self._is_own(symbol.module) and (not is_ours or self._copies(symbol))

    def ordered(self) -> list[Excerpt]:
        """Each file after those that it needs when it is imported."""
        seen: set[str] = set()

        def visit(module: str) -> list[Excerpt]:
            if module in seen or module not in self.excerpts:
                return []
            seen.add(module)
            early = [symbol.module for symbol, at_import in self.excerpts[module].needs.items() if at_import]
            return [*itertools.chain.from_iterable(map(visit, early)), self.excerpts[module]]

        return [excerpt for module in self.excerpts for excerpt in visit(module)]

    def import_lines(self, symbols: Iterable[Symbol], file_of: Callable[[str], str] = str) -> str:
        """Imports in the order and the groups of isort, wrapped to suit any line length from 88."""
        plain: set[tuple[str, str]] = set()
        members: dict[tuple[str, str], set[str]] = defaultdict(set)
        for symbol in symbols:
            name = self.names[symbol]
            if self.is_copied(symbol) or name == symbol.name:
                members[file_of(symbol.module), ""].add(name)
            elif symbol.name:
                members[symbol.module, name].add(f"{symbol.name} as {name}")
            elif name == symbol.module:
                plain |= {(dotted, "") for dotted in self._dotted_imports(name)}
            else:
                plain.add((symbol.module, f" as {name}"))
        lines = [(module, f"import {module}{alias}") for module, alias in sorted(plain, key=lambda e: e[0].lower())]
        for (module, _), names in sorted(members.items(), key=lambda item: (item[0][0].lower(), item[0][1])):
            listed = sorted(
                names, key=lambda name: (not (name.isupper() and name[1:]), name[0].islower(), name.lower())
            )
            line, wrapped = f"from {module} import {', '.join(listed)}", "".join(f"    {name},\n" for name in listed)
            lines.append((module, line if len(line) <= 88 or not listed[1:] else f"from {module} import (\n{wrapped})"))
        groups: dict[int, list[str]] = defaultdict(list)
        for module, line in lines:
            top = module.partition(".")[0]
            groups[0 if top in sys.stdlib_module_names else {PACKAGE: 2, "": 3}.get(top, 1)].append(line)
        # Whether this package counts as the project's own depends on where the file is put.
        return "\n\n".join("\n".join(["# isort: split"] * (key == 2) + groups[key]) for key in sorted(groups))

    def _dotted_imports(self, top: str) -> set[str]:
        nodes = (node for excerpt in self.excerpts.values() for node in excerpt.file.body if type(node) is ast.Import)
        names = {alias.name for node in nodes for alias in node.names if not alias.asname}
        return {name for name in names if name.partition(".")[0] == top} or {top}

    def _is_own(self, module: str) -> bool:
        top = module.partition(".")[0]
        return top in self._own_packages or not _is_library(top)

    def _home(self, symbol: Symbol) -> Symbol:
        """Where a symbol is defined, past the files that only import it."""
        if not symbol.name or not self._is_own(symbol.module):
            return symbol
        file = self._file(symbol.module)
        found = self._global(file, symbol.name)
        if found is not None and found != symbol:
            return self._home(found)
        return symbol if found or not file.is_package else Symbol(f"{symbol.module}.{symbol.name}")

    def _as_imported(self, home: Symbol, origin: Symbol) -> Symbol:
        """What is not copied is imported once, from where it was first seen to be, unless that is a user's file."""
        if self.is_copied(home):
            return home
        is_lasting = origin.module.partition(".")[0] == home.module.partition(".")[0]
        return self._imported_as.setdefault(home, self._public_path(home) or (origin if is_lasting else home))

    def _global(self, file: SourceFile, name: str) -> Symbol | None:
        """What a name means at the top of a file, unless it is a builtin or a submodule."""
        if name in file.statements:
            tried = file.bound_in(file.statements[name]).get(name)  # Imported under `try` or `if`.
            return tried if tried and self._is_own(tried.module) else Symbol(file.name, name)
        if name in file.imports:
            return None if file.imports[name] == Symbol(file.name, name) else file.imports[name]
        stars = (module for module in reversed(file.starred) if hasattr(importlib.import_module(module), name))
        return next((Symbol(module, name) for module in stars if not name.startswith("_")), None)

    def _take(self, symbol: Symbol, wish: str, avoid: Collection[str] = ()) -> Symbol:
        if symbol in self.names:
            return symbol
        taken = {*self.names.values(), *self._reserved, *avoid}
        candidates = itertools.chain([wish], (f"{wish}_{number}" for number in itertools.count(2)))
        self.names[symbol] = next(name for name in candidates if name not in taken)
        if self.is_copied(symbol):
            file = self._file(symbol.module)
            if symbol.name not in file.statements:
                raise ConfigError(f"cannot copy {symbol.name}: {file.path} does not define it at its top level")
            if file.bound_in(file.statements[symbol.name]).get(symbol.name):  # An optional import keeps its name.
                self.names[symbol] = symbol.name
            excerpt = self.excerpts.setdefault(file.name, Excerpt(file))
            excerpt.lazy_annotations |= file.imports.get("annotations") == Symbol("__future__", "annotations")
            for statement in file.statements[symbol.name]:
                if statement not in excerpt.statements:
                    excerpt.statements.add(statement)
                    self._follow(excerpt, statement)
        return symbol

    def _follow(self, excerpt: Excerpt, statement: ast.stmt) -> None:
        file = excerpt.file
        for use in file.uses(statement, {}):
            origin = use.scope[use.name] if use.name in use.scope else self._global(file, use.name)
            if origin and (use.name not in use.scope or self._is_own(origin.module)):
                self._link(excerpt, use, origin)
        for node in ast.walk(statement):
            modules = [symbol.module for _, symbol in file.imported_by(node)]
            if isinstance(node, Import) and any(self._is_own(module) or module[0] == "." for module in modules):
                excerpt.edits[_span(node)] = "pass"  # What it imported is now at the top of the file.
            elif isinstance(node, ast.Global):
                names = [self.names[self._take(Symbol(file.name, name), name)] for name in node.names]
                excerpt.edits[_span(node)] = f"global {', '.join(names)}"
        if isinstance(statement, Definition):
            name = self.names[self._take(Symbol(file.name, statement.name), statement.name)]
            line = statement.lineno - 1
            if match := re.search(
                rf"(?:def|class)\s+({statement.name})".encode(), file.text.split("\n")[line].encode()
            ):
                excerpt.edits[line, match.start(1), line, match.end(1)] = name

    def _link(self, excerpt: Excerpt, use: Use, origin: Symbol) -> None:
        """Take what one name refers to, and spell it the way that it will be known."""
        file, symbol, node = excerpt.file, self._home(origin), use.chain[0]
        for attribute in use.chain[1:]:  # `blocks.Attention`, where `blocks` is a module that is copied.
            if symbol.name or not self.is_copied(symbol):
                break
            symbol, node = self._home(Symbol(symbol.module, attribute.attr)), attribute  # type: ignore[attr-defined]
        if self._lean and use.in_signature and (use.name in file.for_typing or is_infrastructure(symbol.module)):
            excerpt.lazy_annotations = True
            return
        where = f"{file.path}, line {node.lineno}"
        symbol = self._as_imported(symbol, origin if node is use.chain[0] else symbol)
        if self.is_copied(symbol) and not symbol.name:
            raise ConfigError(f"{where}: the module {use.name} is used as a value; import the names that it needs")
        local = {name for name, imported in use.scope.items() if not (imported and self._is_own(imported.module))}
        wish = symbol.name if self.is_copied(symbol) else getattr(node, "attr", use.name)
        name = self.names[self._take(symbol, wish, local)]
        if name in local:
            raise ConfigError(f"{where}: the local name {name} would hide {symbol.module}'s in a copy; rename it")
        excerpt.needs[symbol] = excerpt.needs.get(symbol, False) or use.name not in use.scope
        if name != ast.unparse(node):
            excerpt.edits[_span(node)] = name


def _span(node: ast.stmt | ast.expr) -> Span:
    return node.lineno - 1, node.col_offset, (node.end_lineno or 0) - 1, node.end_col_offset or 0


def joined(excerpts: Iterable[Excerpt]) -> str:
    """Statements two blank lines apart, but for constants of one line, which stay together."""
    code = ""
    for text in (text for excerpt in excerpts for text in excerpt.texts()):
        are_constants = all(re.match(r"[\w, ]+(:.*)? = ", line) for line in (text, code.rpartition("\n")[2]))
        code += ("\n" if are_constants else "\n\n\n" if code else "") + text
    return code
