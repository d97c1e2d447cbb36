"""The hidden state in a module's call: its first argument, by position or by name, and its first result."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def input_name(module: nn.Module) -> str:
    return list(inspect.signature(type(module).forward).parameters)[1]


def map_input(
    change: Callable[[Tensor], Tensor], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Arguments:
    """`name` is the module's `input_name`."""
    return ((change(args[0]), *args[1:]), kwargs) if args else (args, kwargs | {name: change(kwargs[name])})


def first_output(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]


def map_output(change: Callable[[Tensor], Tensor], output: Any) -> Any:
    return change(output) if isinstance(output, Tensor) else (change(output[0]), *output[1:])
