"""The package's public names and signatures as lines of text, and what of such a record is no longer true.

torchtitan_like.trainer             a module
  Trainer(config, spec=...)         a name in it, with its parameters if it is a function or class
  Trainer.train(self)               a member of that class
  Trainer has step tokens           its fields, properties and constants
  Trainer is module.Base            its bases
"""

import ast
import inspect
from importlib import import_module
from inspect import Parameter
from pathlib import Path

PACKAGE = "torchtitan_like"
POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
SPECIAL_METHODS = ("__call__", "__enter__", "__exit__", "__getitem__", "__iter__", "__len__", "__next__")


def modules():
    root = Path(import_module(PACKAGE).__file__).parent
    paths = sorted(path.relative_to(root.parent).with_suffix("").parts for path in root.rglob("*.py"))
    return [import_module(".".join(parts).removesuffix(".__init__")) for parts in paths]


def describe():
    lines = []
    for module in modules():
        lines.append(module.__name__)
        for name in sorted({*_bound_names(module), *getattr(module, "__all__", ())}):
            if (not name.startswith("_") or name == "__version__") and hasattr(module, name):
                value = getattr(module, name)
                lines.append(f"  {name}{_parameters(value)}")
                if inspect.isclass(value) and (value.__module__, value.__name__) == (module.__name__, name):
                    lines += [f"  {name}{member}" for member in _members(value)]
    return "\n".join(lines) + "\n"


def _bound_names(module):
    """What the module's source defines. A package also offers what it imports from its own modules."""
    waiting = ast.parse(Path(module.__file__).read_bytes()).body
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.ImportFrom) and hasattr(module, "__path__"):
            if node.level == 1 or f"{node.module}.".startswith(f"{module.__name__}."):
                yield from (alias.asname or alias.name for alias in node.names)
        else:
            waiting += ast.iter_child_nodes(node)


def _is_ours(value):
    return (getattr(value, "__module__", None) or "").startswith(PACKAGE)


def _parameters(value):
    """Nothing for a constant, or for a class whose constructor is a library's."""
    if not _is_ours(value) or not (inspect.isclass(value) or inspect.isroutine(value)):
        return ""
    if inspect.isclass(value) and not hasattr(value, "model_fields"):
        owner = next(base for base in value.__mro__ if {"__init__", "__new__"} & vars(base).keys())
        if not _is_ours(owner) or getattr(owner, "_is_protocol", False):
            return ""
    bare = [
        each.replace(annotation=each.empty, default=each.empty if each.default is each.empty else ...)
        for each in inspect.signature(value).parameters.values()
    ]
    return str(inspect.Signature(bare)).replace("=Ellipsis", "=...")


def _members(cls):
    names = sorted({*vars(cls), *vars(cls).get("__annotations__", ())} - {"model_config", "model_post_init"})
    public = [name for name in names if not name.startswith("_") or name in SPECIAL_METHODS]
    methods = {name: _parameters(getattr(cls, name, None)) for name in public}
    bases = [f"{base.__module__}.{base.__name__}" for base in cls.__bases__ if base.__module__ not in ("typing", "abc")]
    if bases := [base for base in bases if base != "builtins.object" and "._" not in base]:
        yield f" is {' '.join(bases)}"
    if plain := [name for name in public if not methods[name]]:
        yield f" has {' '.join(plain)}"
    yield from (f".{name}{parameters}" for name, parameters in methods.items() if parameters)


def differences(record):
    """One line for each thing that a program written against the record could no longer do."""
    faults = []
    for line in record.splitlines():
        if not line.startswith(" "):
            path, gone = line, []
            try:
                module = import_module(path)
            except ImportError as error:
                module = None
                faults.append(f"{path}: cannot be imported: {error}")
        elif module is not None and not any(line.strip().startswith((f"{name}.", f"{name} ")) for name in gone):
            name = line.strip().partition("(")[0].partition(" ")[0]
            try:
                faults += [f"{path}.{name}: {fault}" for fault in _faults(_find(module, name), line.strip())]
            except (AttributeError, ImportError):
                gone.append(name)
                faults.append(f"{path}.{name}: is gone")
    return faults


def _find(module, dotted):
    """As `from module import name` does, which also finds a submodule."""
    first, *members = dotted.split(".")
    value = getattr(module, first) if hasattr(module, first) else import_module(f"{module.__name__}.{first}")
    for member in members:
        value = getattr(value, member)
    return value


def _faults(value, line):
    if "(" in line:
        old = inspect.signature(eval(f"lambda {line.partition('(')[2][:-1]}: None"))
        yield from call_faults(old, inspect.signature(value)) if callable(value) else ["cannot be called"]
    elif " has " in line:
        yield from (f"has lost .{name}" for name in line.split()[2:] if name not in _attributes(value))
    elif " is " in line:
        for base in line.split()[2:]:
            home, _, name = base.rpartition(".")
            if getattr(import_module(home), name) not in inspect.getmro(value):
                yield f"is no subclass of {base}"


def _attributes(cls):
    """Those of an instance: a field or property may become an attribute that the constructor sets."""
    names = set(dir(cls))
    for base in inspect.getmro(cls):
        constructor = getattr(vars(base).get("__init__"), "__code__", None)
        names |= {*vars(base).get("__annotations__", ()), *(constructor.co_names if constructor else ())}
    return names


def call_faults(old, new):
    """Why a call that bound to `old` would not bind to `new`, or would fill another parameter."""
    kinds = {each.kind for each in new.parameters.values()}
    places = [each.name for each in new.parameters.values() if each.kind in POSITIONAL]
    for place, (name, was) in enumerate(old.parameters.items()):
        now = new.parameters.get(name)
        if was.kind in VARIADIC:
            if was.kind not in kinds:
                yield f"has lost {was}"
        elif was.kind is Parameter.POSITIONAL_ONLY:
            if place >= len(places) and Parameter.VAR_POSITIONAL not in kinds:
                yield f"has lost the parameter {name}"
        elif now is None or now.kind in (*VARIADIC, Parameter.POSITIONAL_ONLY):
            is_collected = was.kind is Parameter.KEYWORD_ONLY or (
                place >= len(places) and Parameter.VAR_POSITIONAL in kinds
            )
            if not is_collected or Parameter.VAR_KEYWORD not in kinds:
                yield f"has lost the parameter {name}"
        elif was.kind in POSITIONAL and places[place : place + 1] != [name]:
            yield f"does not take {name} at position {place + 1}"
    required = [(place, each) for place, each in enumerate(old.parameters.values()) if each.default is each.empty]
    given = {each.name for _, each in required if each.kind not in VARIADIC}
    given |= {name for place, each in required if each.kind is each.POSITIONAL_ONLY for name in places[place:][:1]}
    for name, now in new.parameters.items():
        if now.default is now.empty and now.kind not in VARIADIC and name not in given:
            yield f"requires {name}"
