"""`Ranks`: file work that all ranks do together, so that one rank's error is raised on all and none is left waiting."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from torchtitan_like.errors import ConfigError, RunError
from torchtitan_like.runtime.dims import ParallelDims

Result = TypeVar("Result")
_PATIENCE = timedelta(hours=6)  # Reading or writing a checkpoint may take far longer than a step.


class Ranks:
    """A gloo group of its own, for one thread. Every rank must call the same methods in the same order."""

    def __init__(self, dims: ParallelDims) -> None:
        self.rank, self.size = dims.rank, dims.world_size
        self._group: Any = dist.new_group(backend="gloo", timeout=_PATIENCE) if self.size > 1 else None

    def first(self, work: Callable[[], Result]) -> Result:
        """Rank 0 does the work, and all get its result."""
        if self.size == 1:
            return work()
        box = [_attempt(work) if self.rank == 0 else None]
        dist.broadcast_object_list(box, src=0, group=self._group)
        return _unwrap(box[0])

    def gather(self, work: Callable[[], Result]) -> list[Result]:
        """Every rank does the work. Rank 0 gets the results, and the others an empty list."""
        if self.size == 1:
            return [work()]
        outcomes: list[Any] = [None] * self.size if self.rank == 0 else []
        dist.gather_object(_attempt(work), outcomes or None, dst=0, group=self._group)
        self.first(lambda: len([_unwrap(outcome) for outcome in outcomes]))
        return [result for _, result in outcomes]

    def scatter(self, shares: list[Result]) -> Result:
        """Each rank gets its entry of rank 0's list."""
        box: list[Any] = [shares[0] if shares else None]
        if self.size > 1:
            dist.scatter_object_list(box, shares or None, src=0, group=self._group)
        return box[0]

    def anywhere(self, flags: list[bool]) -> list[bool]:
        """For each flag, whether any rank has it set."""
        if self.size == 1 or not flags:
            return flags
        tensor = torch.tensor(flags, dtype=torch.uint8, device="cpu")
        dist.all_reduce(tensor, op=dist.ReduceOp.MAX, group=self._group)
        return tensor.bool().tolist()

    def close(self) -> None:
        group, self._group = self._group, None
        if group is not None and dist.is_initialized():
            dist.destroy_process_group(group)


def _attempt(work: Callable[[], Any]) -> tuple[Exception | None, Any]:
    try:
        return None, work()
    except (ConfigError, RunError) as error:
        return error, None


def _unwrap(outcome: Any) -> Any:
    error, result = outcome
    if error is not None:
        raise error
    return result
