"""If `init_weights` only fills parameters in place, its calls are recorded and repeated for one parameter at a time."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

Writes = defaultdict[Tensor, list[Callable[[Tensor], Any]]]
_FILLS = frozenset({"zero_", "fill_", "constant_"})
_WRITES = _FILLS | {"normal_", "uniform_", "kaiming_uniform_", "mul_", "div_", "exp_", "expm1_", "log_"}
_SHAPE = frozenset({"shape", "ndim", "dim", "size", "numel", "__len__", "__hash__", "dtype", "requires_grad"})


class NotPlainError(BaseException):
    """It is no `Exception`, because the model's code might catch one."""


class WriteRecorder(TorchFunctionMode):
    """Stops at any other call, whose result might depend on which parameter has storage, or use the generator."""

    def __init__(self, blueprint: nn.Module) -> None:
        super().__init__()
        self.writes: Writes = defaultdict(list)
        self._parameters = {id(parameter): parameter for parameter in blueprint.parameters()}
        self._buffers = {id(buffer) for buffer in blueprint.buffers()}
        self._seed = 0

    def __enter__(self) -> Any:
        self._seed = torch.initial_seed()
        return super().__enter__()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = dict(kwargs or {})
        target, *rest = args or [options.pop("tensor", None)]
        name = getattr(func, "__name__", "")
        name = getattr(func.__self__, "__name__", "") if name == "__get__" else name
        if name in _SHAPE or name == "_set_grad_enabled":
            return func(*args, **(kwargs or {}))
        takes_numbers = all(isinstance(x, int | float | str | None) for x in (*rest, *options.values()))
        if takes_numbers and torch.initial_seed() == self._seed:
            if id(target) in self._parameters and name in _WRITES:
                self.writes[target].append(lambda real: func(real, *rest, **options))
                return target
            if (id(target) in self._parameters and name == "data") or (id(target) in self._buffers and name in _FILLS):
                return target  # Buffers have been filled before.
        raise NotPlainError
