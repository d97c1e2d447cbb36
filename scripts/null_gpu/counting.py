"""What a step asks of the null GPU, by operator: launches, bytes, arithmetic and waits.

An operator's bytes are the sizes of the tensors that it reads and writes, so a cache's help is not counted.
"""

import ctypes
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import JITFunction

_PRODUCTS = {"mm", "bmm", "_scaled_mm", "_grouped_mm", "addmm", "baddbmm"}
_OVERWRITING = {"copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_"}
_LOOKING_UP = {"embedding", "index", "index_select", "gather"}
_SCATTERING = {"index_put_", "_index_put_impl_", "index_add_", "index_copy_", "scatter_add_", "scatter_"}


def driver_counts() -> Counter[str]:
    process = ctypes.CDLL(None)
    return Counter({name: ctypes.c_long.in_dll(process, f"null_gpu_{name}").value for name in ("launches", "waits")})


def kind_of(name: str) -> str:
    """`product`, `attention`, `collective` or `other`."""
    if name.startswith("c10d"):
        return "collective"
    if name.startswith("triton_"):  # Flex attention's kernels come from templates.
        return "attention" if name.startswith("triton_tem") else "other"
    return "product" if name.removesuffix("_") in _PRODUCTS else "attention" if "attention" in name else "other"


def _size(values: Any) -> int:
    """A dimension that only repeats one element does not count."""
    tensors = (x for x in tree_leaves(values) if isinstance(x, Tensor) and x.is_cuda)
    return sum(x.itemsize * math.prod(n for n, step in zip(x.shape, x.stride(), strict=True) if step) for x in tensors)


def _bytes_moved(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> int:
    name, arguments = operator._opname, operator._schema.arguments
    given = dict(zip((argument.name for argument in arguments), args, strict=False)) | kwargs
    if name in _LOOKING_UP:
        return 2 * _size(result)
    if name in _SCATTERING:  # Each row is read, and its place is read and written.
        return 3 * _size(args[1:])
    if name == "_fused_adamw_":  # Its schema says that it writes the gradients, which it does only to unscale them.
        return 2 * _size(args[:4]) - _size(args[1])
    written = [given.get(each.name) for each in arguments if each.alias_info and each.alias_info.is_write]
    read = [value for key, value in given.items() if key != "out"][name in _OVERWRITING :]
    return _size(read) + (_size(written) or _size(result))


def _product_flops(name: str, args: tuple[Any, ...]) -> int:
    left, right = args[1:3] if "add" in name else args[:2]
    return 2 * left.numel() * right.shape[-1]


class Counting(TorchDispatchMode):
    """`rows` has a counter for each operator and each of Triton's kernels."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.rows: dict[str, Counter[str]] = defaultdict(Counter)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Compiled graphs run as they are, and the operators that they call are counted."""
        return True

    @contextmanager
    def with_kernels(self) -> Iterator[None]:
        """Triton launches its kernels past the dispatcher."""
        with ExitStack() as stack:
            for cls in (CachingAutotuner, JITFunction):
                stack.enter_context(patch.object(cls, "run", self._counted(cls.run)))
            with self:
                yield

    def _counted(self, launch: Callable[..., Any]) -> Callable[..., Any]:
        def run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
            function = kernel if isinstance(kernel, JITFunction) else kernel.fn
            both_ways = [x for name, x in zip(function.arg_names, args, strict=False) if name.startswith("in_out")]
            self.rows[function.__name__].update(launches=1, bytes=_size(args) + _size(both_ways))
            return launch(kernel, *args, **kwargs)

        return run

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if DTensor in types:  # It comes back with the local tensors.
            return NotImplemented
        if not isinstance(operator, torch._ops.OpOverload):
            if operator.name() != "inductor_compiled_code":
                return operator(*args, **kwargs)
            with self:
                return args[0](*args[1:])
        if operator.namespace == "torchtitan_like" and any(getattr(x, "is_cuda", False) for x in args):
            with self:  # Our operators are made of others.
                return operator.redispatch(torch.DispatchKeySet(torch.DispatchKey.CUDA), *args, **kwargs)

        before = driver_counts()
        result = operator(*args, **kwargs)
        counts = driver_counts() - before
        name = f"c10d.{operator._opname}" if "c10d" in operator.namespace else operator._opname
        if kind_of(name) == "product":
            counts["flops"] = _product_flops(name, args)
        if counts or kind_of(name) != "other":
            self.rows[name].update(counts, calls=1, bytes=_bytes_moved(operator, args, kwargs, result))
        return result

    def total(self, figure: str, kind: str) -> int:
        return sum(row[figure] for name, row in self.rows.items() if kind_of(name) == kind)
