"""Checking an objective, and packing it for another process."""

import ast
import base64
import contextlib
import functools
import hashlib
import importlib.util
import inspect
import io
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import cloudpickle

from torchtitan_like.errors import ConfigError
from torchtitan_like.tools.sweep import lint
from torchtitan_like.tools.sweep.captures import Captures, closure_of, code_objects, instructions

WORKER = Path(__file__).resolve().with_name("worker.py")


def pack(objective: Any, self_contained: bool) -> dict[str, Any]:
    """Check the objective as far as this process can, and return it in the form that `worker.load` takes."""
    _check_signature(objective)
    captures = Captures(objective)
    assigned = {step.argval for function in captures.functions for step in instructions(function, "STORE_GLOBAL")}
    imports = [each for function in captures.functions for each in lint.required_imports(function)]
    faults = [
        f"{lint.place(function, line)}: undefined name {name!r}"
        for function in captures.functions
        for line, name in lint.undefined_names(function, {*function.__globals__, *closure_of(function), *assigned})
    ]
    faults += [f"{each.place}: there is no module {name!r}" for each in imports for name in _missing(each.statement)]
    _refuse("the objective would fail", faults)
    body = _as_source(objective) if self_contained else {"pickle": _as_pickle(objective, captures)}
    return {**body, "imports": imports, "fingerprint": _fingerprint(objective, captures)}


def rehearse(shipment: dict[str, Any]) -> None:
    """Load the objective in a fresh process and run its imports there, without calling it."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "objective.json")
        file.write_text(json.dumps(shipment))
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        command = [sys.executable, "-P", str(WORKER), str(file)]
        done = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        _refuse("the objective fails in a fresh process", [done.stderr.strip()[-1000:] or f"status {done.returncode}"])


def _refuse(heading: str, faults: list[str], fix: str = "") -> None:
    if faults:
        raise ConfigError("\n  ".join([f"{heading}:", *dict.fromkeys(faults)]) + fix)


def _check_signature(objective: Any) -> None:
    if not callable(objective):
        raise ConfigError(f"the objective must be a function, not {repr(objective)[:100]}")
    kinds = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    if any(is_kind(objective) for is_kind in kinds):
        raise ConfigError("the objective must return a number, so it can be neither async nor a generator")
    try:
        signature = inspect.signature(objective, follow_wrapped=False)
        if any(each.kind is each.VAR_POSITIONAL for each in signature.parameters.values()):
            signature = inspect.signature(objective)  # A decorator that passes on whatever it gets.
    except ValueError:  # Some built-in functions have none.
        return
    try:
        signature.bind({})
    except TypeError as error:
        raise ConfigError(
            f"the objective must take one argument, the dict of parameters, but its signature is {signature}: {error}"
        ) from None


def _missing(statement: str) -> list[str]:
    """The top-level modules of an import statement that do not exist, found without running any."""
    (node,) = ast.parse(statement).body
    if isinstance(node, ast.ImportFrom):
        modules = [] if node.level else [node.module or ""]
    else:
        modules = [alias.name for alias in getattr(node, "names", ())]
    tops = [module.partition(".")[0] for module in modules]
    return [top for top in tops if top not in sys.modules and importlib.util.find_spec(top) is None]


def _as_source(objective: Any) -> dict[str, str]:
    function = inspect.unwrap(objective)
    node = lint.definition_of(function) if isinstance(function, FunctionType) else None
    if node is None or (function is not objective and not getattr(node, "decorator_list", None)):
        raise ConfigError("self_contained=True needs a plain function whose source is in a file or a notebook")
    name = getattr(node, "name", "objective")
    outside = {*lint.undefined_names(function, ())}
    outside |= {(line, used) for line, used in lint.flagged(node) if used in function.__code__.co_freevars}
    for part in filter(None, (*getattr(node, "decorator_list", ()), *node.args.defaults, *node.args.kw_defaults)):
        outside.update(lint.flagged(part))
    _refuse(
        "with self_contained=True the objective can use nothing from outside its body",
        [f"{lint.place(function, line)}: {used!r}" for line, used in sorted(outside)],
        "\nImport or define each of these inside the function.",
    )
    source = f"{name} = {ast.unparse(node)}" if isinstance(node, ast.Lambda) else ast.unparse(node)
    return {"source": f"from __future__ import annotations\n{source}\n", "name": name}


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # A cached function pickles as its name alone, which another process's `__main__` does not have.
        if callable(value) and hasattr(type(value), "cache_clear") and hasattr(value, "cache_parameters"):
            parameters = value.cache_parameters()
            return functools.lru_cache(parameters["maxsize"], parameters["typed"]), (value.__wrapped__,)
        return super().reducer_override(value)


def _dumps(value: Any) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()


@contextlib.contextmanager
def _by_value(functions: list[FunctionType]) -> Iterator[None]:
    """Pickle the functions' modules by value. Otherwise each trial would import them again, with any later edits."""
    names = {function.__globals__.get("__name__", "") for function in functions}
    names = (names & sys.modules.keys()) - cloudpickle.list_registry_pickle_by_value() - {"__main__"}
    with contextlib.ExitStack() as stack:
        # Not packages: cloudpickle would take every module below them too.
        for module in (sys.modules[name] for name in names if not hasattr(sys.modules[name], "__path__")):
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _as_pickle(objective: Any, captures: Captures) -> str:
    with _by_value(captures.functions):
        try:
            return base64.b64encode(_dumps(objective)).decode()
        except Exception as whole_error:
            for words, value in captures.variables:
                try:
                    _dumps(value)
                except Exception as error:
                    raise ConfigError(
                        f"{words} cannot be serialised for another process ({error}); create it inside the function"
                    ) from None
            raise ConfigError(f"the objective cannot be serialised for another process: {whole_error}") from None


def _fingerprint(objective: Any, captures: Captures) -> str:
    """Hash the objective's code, whatever its comments and its place in the file."""
    codes = [code for function in captures.functions for code in code_objects(function.__code__)]
    parts = sorted(repr((code.co_code, code.co_names, [_constant(each) for each in code.co_consts])) for code in codes)
    return hashlib.sha256(repr(parts or getattr(objective, "__qualname__", "")).encode()).hexdigest()[:16]


def _constant(value: Any) -> Any:
    """Return a constant without what differs between processes: a code object's address, and a set's order."""
    return None if isinstance(value, CodeType) else sorted(map(repr, value)) if isinstance(value, frozenset) else value
