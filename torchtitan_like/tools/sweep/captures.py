"""What an objective takes with it: the functions that it reaches, and the values that they capture."""

import contextlib
import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any

from torchtitan_like.snapshot.files import is_installed


def code_objects(code: CodeType) -> Iterator[CodeType]:
    """`code` and that of every function, class and comprehension inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from code_objects(constant)


def instructions(function: FunctionType, *opnames: str) -> list[dis.Instruction]:
    return [
        step
        for code in code_objects(function.__code__)
        for step in dis.get_instructions(code)
        if step.opname in opnames
    ]


def global_reads(function: FunctionType) -> list[dis.Instruction]:
    """Where a function reads a name of its module. A class body reads its own names the same way."""
    own = {step.argval for step in instructions(function, "STORE_NAME")} - function.__globals__.keys()
    reads = instructions(function, "LOAD_GLOBAL", "LOAD_NAME")
    return [step for step in reads if step.opname == "LOAD_GLOBAL" or step.argval not in {*own, "__annotations__"}]


def closure_of(function: FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The enclosing function has not assigned it yet.
            values[name] = cell.cell_contents
    return values


class Captures:
    """Follows an objective through decorators, partials, methods and closures, and through its own file's globals."""

    def __init__(self, objective: Any) -> None:
        self.functions: list[FunctionType] = []
        self.variables: list[tuple[str, Any]] = []
        """Each value with words for where it is used. A value comes before those that hold it."""
        self._seen: dict[int, Any] = {}
        self._follow(objective, None)

    def _follow(self, value: Any, home: str | None) -> None:
        """With a `home`, only what that module defines is followed: the rest is imported again, not shipped."""
        if id(value) in self._seen or inspect.ismodule(value):
            return
        if isinstance(value, list | tuple | dict):
            self._seen[id(value)] = value
            for part in filter(callable, value.values() if isinstance(value, dict) else value):
                self._follow(part, home)
        elif isinstance(value, functools.partial):
            self._follow(value.func, home)
            self._take(
                "the partial", {**{f"args[{i}]": arg for i, arg in enumerate(value.args)}, **value.keywords}, home
            )
        elif isinstance(value, MethodType | staticmethod | classmethod):
            self._follow(value.__func__, home)
            self._follow(getattr(value, "__self__", None), home)
        elif home is None or getattr(value, "__module__", None) == home:
            self._seen[id(value)] = value
            self._follow_definition(value)

    def _follow_definition(self, value: Any) -> None:
        if isinstance(value, FunctionType):
            module, name = value.__globals__.get("__name__", ""), value.__qualname__
            self._take(name, closure_of(value), None if _is_wrapper(value) else module)
            if not is_installed(value.__code__.co_filename):
                self.functions.append(value)
                used = {step.argval for step in global_reads(value)}
                parameters = inspect.signature(value, follow_wrapped=False).parameters.values()
                self._take(name, {key: item for key, item in value.__globals__.items() if key in used}, module)
                self._take(
                    name, {each.name: each.default for each in parameters if each.default is not each.empty}, module
                )
        elif isinstance(value, type):
            if _is_users(value):
                for member in (*value.__bases__, *vars(value).values()):
                    self._follow(member.fget if isinstance(member, property) else member, value.__module__)
        elif _is_users(type(value)):
            attributes = {f"self.{key}": item for key, item in getattr(value, "__dict__", {}).items()}
            self._follow(type(value), None)
            self._take(type(value).__qualname__, attributes, type(value).__module__)
        elif callable(value):
            self._follow(getattr(value, "__wrapped__", None), None)

    def _take(self, user: str, values: dict[str, Any], home: str | None) -> None:
        for name, value in values.items():
            self._follow(value, home)
            self.variables.append((f"the variable {name!r}, which {user} uses,", value))


def _is_wrapper(function: FunctionType) -> bool:
    """A decorator's inner function holds the real one in its closure, perhaps from another file."""
    return hasattr(function, "__wrapped__") or bool(function.__code__.co_flags & inspect.CO_VARARGS)


def _is_users(cls: type) -> bool:
    file = getattr(inspect.getmodule(cls), "__file__", None)
    return cls.__module__ == "__main__" or (file is not None and not is_installed(file))
