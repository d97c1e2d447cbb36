"""`Ranks`: file work that all ranks do together, so that one rank's error is raised on all and none is left waiting."""

import operator
from collections.abc import Callable
from datetime import timedelta
from functools import cached_property
from typing import Any, TypeVar

import torch.distributed as dist

from torchtitan_like.errors import ConfigError, RunError
from torchtitan_like.runtime.dims import ParallelDims

Result = TypeVar("Result")
_TIMEOUT = timedelta(hours=6)  # Reading or writing a checkpoint may take far longer than a step.
_FAN_OUT = 8


class Ranks:
    """Has its own gloo group, for use by one thread. Every rank must call the same methods in the same order.

    Messages go up and down a tree, so that no rank talks to more than `_FAN_OUT` + 1 others. torch's `gather_object`
    would connect rank 0 to all, and sends as many messages as the square of the ranks.
    """

    def __init__(self, dims: ParallelDims) -> None:
        self.rank, self.size = dims.rank, dims.world_size
        self._group: Any = dist.new_group(backend="gloo", timeout=_TIMEOUT) if self.size > 1 else None

    def first(self, work: Callable[[], Result]) -> Result:
        """Rank 0 does the work, and all get its result."""
        if self.size == 1:
            return work()
        return _unwrap(self._down(_attempt(work) if self.rank == 0 else None))

    def gather(self, work: Callable[[], Result]) -> list[Result]:
        """Every rank does the work. Rank 0 gets the results, and the others an empty list."""
        results = self.reduce(lambda: [work()], operator.add)
        return results if self.rank == 0 else []

    def reduce(self, work: Callable[[], Result], merge: Callable[[Result, Result], Result]) -> Result:
        """Every rank does the work. Rank 0 gets the results, merged in the ranks' order; the others' mean nothing."""
        if self.size == 1:
            return work()
        error, result = _attempt(work)
        for branch in self._branches():
            later_error, later = self._receive(branch.start)
            error = error or later_error
            result = None if error else merge(result, later)
        if self.rank:
            self._send((error, result), self._place[0])
        return _unwrap((self._down(error), result))

    def scatter(self, shares: list[Result]) -> Result:
        """Each rank gets its entry of rank 0's list."""
        shares = self._receive(self._place[0]) if self.rank else shares
        for branch in self._branches():
            self._send(shares[branch.start - self.rank : branch.stop - self.rank], branch.start)
        return shares[0]

    def anywhere(self, flags: list[bool]) -> list[bool]:
        """Tell for each flag whether any rank has it set."""
        if self.size == 1 or not flags:
            return flags
        return self._down(self.reduce(lambda: flags, lambda some, more: list(map(operator.or_, some, more))))

    def close(self) -> None:
        group, self._group = self._group, None
        if group is not None and dist.is_initialized():
            dist.destroy_process_group(group)

    @cached_property
    def _place(self) -> tuple[int, range]:
        """This rank's parent, and the run of ranks that it heads."""
        parent, run = 0, range(self.size)
        while run.start != self.rank:
            parent, run = run.start, next(branch for branch in _cut(run) if self.rank in branch)
        return parent, run

    def _branches(self) -> list[range]:
        return _cut(self._place[1])

    def _down(self, value: Any) -> Any:
        """Pass rank 0's value down the tree, and return it on every rank."""
        value = self._receive(self._place[0]) if self.rank else value
        for branch in self._branches():
            self._send(value, branch.start)
        return value

    def _send(self, value: Any, rank: int) -> None:
        dist.send_object_list([value], dst=rank, group=self._group)

    def _receive(self, rank: int) -> Any:
        box = [None]
        dist.recv_object_list(box, src=rank, group=self._group)
        return box[0]


def _cut(run: range) -> list[range]:
    """Divide the ranks after a range's first into at most `_FAN_OUT` ranges."""
    length = max(1, -(-(len(run) - 1) // _FAN_OUT))
    return [run[start : start + length] for start in range(1, len(run), length)]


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
