"""Selective checkpointing in eager mode: the forward pass keeps its costly results, and the second pass takes them.

torch's own cannot serve a block that changes such a result in place. It raises, or after a linear without a bias, it
silently makes the change a second time. Here the result is copied just before it is changed.
"""

from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from torchtitan_like.runtime.torch_private import storage_of
from torchtitan_like.runtime.torch_private.compiler import call_kind, may_write

Keeps = Callable[[Any, Any, dict[str, Any]], bool]
"""It says whether the result of an operator, called with these arguments, is kept."""


class _Result:
    def __init__(self, value: Any) -> None:
        self.value = tree_map_only(Tensor, Tensor.detach, value)

    def copy_out_of(self, storage: Any) -> None:
        """Saves the value from a write to this storage that is about to happen."""
        self.value = tree_map_only(Tensor, lambda x: x.clone() if storage_of(x) is storage else x, self.value)


class _Pass(TorchDispatchMode):
    supports_higher_order_operators = True  # Flex attention, and the compiled parts of an eager block.

    def __init__(self, keeps: Keeps, results: defaultdict[Any, deque[_Result]]) -> None:
        super().__init__()
        self.keeps, self.results = keeps, results

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


class _FirstPass(_Pass):
    def __enter__(self) -> Any:
        self.holders = defaultdict[Any, list[_Result]](list)
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        self.holders.clear()  # So that each result is freed once the second pass has used it.
        super().__exit__(*error)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if may_write(func):
            for storage in _storages((args, kwargs)):
                for result in self.holders.pop(storage, ()):
                    result.copy_out_of(storage)
        value = func(*args, **kwargs)
        if self.keeps(func, args, kwargs):
            self.results[call_kind(func, args)].append(result := _Result(value))
            for storage in _storages(value):
                self.holders[storage].append(result)
        return value


class _SecondPass(_Pass):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self.keeps(func, args, kwargs or {}):
            return func(*args, **(kwargs or {}))
        if not (waiting := self.results[call_kind(func, args)]):
            raise RuntimeError(
                f'a recomputed block calls {func} more than before; use activation_checkpoint.mode "full"'
            )
        return waiting.popleft().value


def eager_contexts(keeps: Keeps) -> tuple[TorchDispatchMode, TorchDispatchMode]:
    """Returns the contexts of the two passes, as `checkpoint` takes them."""
    results = defaultdict[Any, deque[_Result]](deque)
    return _FirstPass(keeps, results), _SecondPass(keeps, results)


def _storages(tree: Any) -> set[Any]:
    return {storage_of(x) for x in tree_leaves(tree) if isinstance(x, Tensor)} - {None}
