"""The products that the library computes in float32 even in a bfloat16 model, such as a router's.

Autocast would undo its casts, so the modules that have such products are run with autocast off for those.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from functools import cache, wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchtitan_like.models.transformers.trace import outermost

_PRODUCTS = (F.linear, F.conv1d, torch.einsum, torch.matmul, torch.mm, torch.bmm, Tensor.matmul, Tensor.__matmul__)
_WRITES = (Tensor.index_add_, Tensor.__setitem__)


def kept_in_float32(narrow: Any) -> set[str]:
    """Of a model that was built in bfloat16, the weights that `from_pretrained` would hold in float32."""
    is_listed = re.compile("|".join(narrow._keep_in_fp32_modules_strict or ()).replace("*", ".*") or "(?!)").search
    weights = narrow.named_parameters(remove_duplicate=False)
    return {name for name, weight in weights if weight.dtype == torch.float32 or is_listed(name)}


def _watch(model: nn.Module, run: Callable[[], Any], call: Callable[..., Any]) -> None:
    """`call(func, args, kwargs, running, ended)` stands for each of torch's functions, between those two modules."""
    running, ended = [""], [""]

    class Watching(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return call(func, args, kwargs or {}, running[-1], ended[-1])

    with ExitStack() as hooks, suppress(RuntimeError):  # A few types cannot run in bfloat16 by themselves.
        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(lambda *_, name=name: running.append(name)))
            hooks.enter_context(module.register_forward_hook(lambda *_: ended.append(running.pop())))
        with Watching():
            run()


def find_float32_modules(narrow: nn.Module, run: Callable[[], Any]) -> dict[str, bool]:
    """The modules with a product in float32 when a bfloat16 model is `run`, and whether all within them are such."""
    kinds = defaultdict[str, set[torch.dtype]](set)

    def call(func: Any, args: Any, kwargs: Any, running: str, ended: str) -> Any:
        result = func(*args, **kwargs)
        if func in _PRODUCTS:
            kinds[running].add(result.dtype)
        return result

    _watch(narrow, run, call)
    found = {}
    for name in (name for name, dtypes in kinds.items() if torch.float32 in dtypes):
        is_linear = isinstance(narrow.get_submodule(name), nn.Linear)  # Its class must stay one that can be split.
        holder = name.rpartition(".")[0] if is_linear else name
        within = [dtypes for other, dtypes in kinds.items() if f"{other}.".startswith(f"{holder}.")]
        is_whole = all(dtypes == {torch.float32} for dtypes in within)
        is_rotary = "Rotary" in type(narrow.get_submodule(holder)).__name__  # Those turn autocast off themselves.
        if holder and not is_rotary and (is_whole or not is_linear):
            found[holder] = is_whole
    wholes = outermost(name for name, is_whole in found.items() if is_whole)
    return {name: is_whole for name, is_whole in found.items() if not is_whole or name in wholes}


def find_too_narrow(model: Any, run: Callable[[], Any]) -> set[type]:
    """The classes whose results a model writes into a float32 tensor, which fails when autocast has narrowed them."""
    found = set()

    def call(func: Any, args: Any, kwargs: Any, running: str, ended: str) -> Any:
        if func in _WRITES and getattr(args[-1], "dtype", None) == torch.bfloat16 != args[0].dtype:
            try:
                return func(*args, **kwargs)
            except RuntimeError:
                found.add(type(model.get_submodule(ended)))
                args = *args[:-1], args[-1].float()
        return func(*args, **kwargs)

    widening = model.get_input_embeddings().register_forward_hook(lambda _, args, hidden: hidden.float())
    with widening, torch.autocast("cpu", torch.bfloat16):
        _watch(model, run, call)
    return found


class AsWideAsInput(nn.Module):
    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return super().forward(x, *args, **kwargs).to(x.dtype)


def keep_float32(module: nn.Module, whole: bool) -> None:
    module.__class__ = _keeping(type(module), whole)  # type: ignore[arg-type]


@cache
def _keeping(cls: Any, whole: bool) -> type:
    @wraps(cls.forward)  # The name of its input is read from its signature.
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        x = next(each for each in (*args, *kwargs.values()) if isinstance(each, Tensor))
        device = "cpu" if x.is_meta else x.device.type
        # torch cannot compile a recomputed block that enters a function mode.
        is_watched = not torch.compiler.is_compiling() and torch.is_autocast_enabled(device)
        with torch.autocast(device, enabled=False) if whole else _CastOperands() if is_watched else nullcontext():
            return cls.forward(self, *args, **kwargs)

    return type(cls.__name__, (cls,), {"forward": forward})


class _CastOperands(TorchFunctionMode):
    """In a module with both kinds of products, such as a recurrence between two linears: those that it has cast."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands = [each for each in args if isinstance(each, Tensor)] if func in _PRODUCTS else []
        if not operands or func is F.linear or any(each.dtype != torch.float32 or each.is_meta for each in operands):
            return func(*args, **(kwargs or {}))
        with torch.autocast(operands[0].device.type, enabled=False):
            return func(*args, **(kwargs or {}))


class Float32Weights(nn.Module):
    """For a module that does not cast its weights, since the library holds them in float32.

    `plan` and a spec's own FSDP hand it rounded ones.
    """

    def __getattr__(self, name: str) -> Any:
        value = super().__getattr__(name)
        return value.float() if name in self._parameters and isinstance(value, Tensor) else value
