"""Differentiable collectives on local tensors, over the ranks of a one-axis mesh.

DTensor could redistribute them, but its dispatch is slow, and it would put meshes into compiled graphs.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from torchtitan_like.nn.sequence import SequenceSplit
from torchtitan_like.runtime.torch_private.collectives import (
    group_name,
    start_all_gather,
    start_all_reduce,
    start_all_to_all,
    start_reduce_scatter,
    wait_for,
)

Collective = Callable[[Tensor, str, int], Tensor]


def gather_sequence(x: Tensor, mesh: DeviceMesh) -> Tensor:
    """All ranks' slices along dimension 1. Each rank goes on to do a share of the work, so gradients are summed."""
    return _Paired.apply(x, _gather, _sum_and_scatter, group_name(mesh), mesh.size())


def sum_and_scatter_sequence(x: Tensor, mesh: DeviceMesh) -> Tensor:
    """This rank's slice, along dimension 1, of the sum over ranks."""
    return _Paired.apply(x, _sum_and_scatter, _gather, group_name(mesh), mesh.size())


class MeshSplit(SequenceSplit):
    """The sequence as the ranks of a mesh share it."""

    def __init__(self, mesh: DeviceMesh, balanced: bool = False) -> None:
        super().__init__(mesh.get_local_rank(), mesh.size(), balanced)
        self.mesh = mesh

    def gather(self, x: Tensor) -> Tensor:
        return self._in_order(gather_sequence(x, self.mesh))

    def start_gather(self, x: Tensor) -> Callable[[], Tensor]:
        arriving = start_all_gather(x.contiguous(), group_name(self.mesh), self.size)
        return lambda: self._in_order(torch.cat(wait_for(arriving).chunk(self.size), dim=1))

    def start_sum_of_own(self, whole: Tensor) -> Callable[[], Tensor]:
        arriving = start_reduce_scatter(torch.cat(self._by_rank(whole)).contiguous(), group_name(self.mesh), self.size)
        return lambda: wait_for(arriving)

    def to_heads(self, x: Tensor) -> Tensor:
        by_rank = self._padded(x.movedim(2, 0)).unflatten(0, (self.size, -1)).movedim(1, 3)
        return self._in_order(self._swap(by_rank).movedim(0, 1).flatten(1, 2))

    def own_heads(self, weights: Tensor) -> Tensor:
        return self._padded(weights).chunk(self.size)[self.rank]

    def to_positions(self, x: Tensor, heads: int) -> Tensor:
        return self._swap(torch.stack(self._by_rank(x))).movedim(0, 2).flatten(2, 3)[:, :, :heads]

    def _by_rank(self, whole: Tensor) -> list[Tensor]:
        return [SequenceSplit(rank, self.size, self.balanced).own(whole) for rank in range(self.size)]

    def _padded(self, heads: Tensor) -> Tensor:
        """Heads of zeros make the shares equal."""
        missing = -len(heads) % self.size
        return torch.cat([heads, heads.new_zeros(missing, *heads.shape[1:])]) if missing else heads

    def _swap(self, by_rank: Tensor) -> Tensor:
        return _Paired.apply(by_rank, _exchange, _exchange, group_name(self.mesh), self.size)

    def _in_order(self, by_rank: Tensor) -> Tensor:
        if not self.balanced:
            return by_rank
        chunks = by_rank.chunk(2 * self.size, dim=1)
        return torch.cat([*chunks[::2], *chunks[:0:-2]], dim=1)


class RowExchange:
    """An all-to-all of rows, which begins here and ends in `finish`. What runs between the two overlaps it.

    The backward pass runs in the reverse order, so there the gradients travel during the same work.
    """

    def __init__(self, rows: Tensor, to_each: list[int], from_each: list[int], group: str) -> None:
        self.to_each, self.from_each, self.group = to_each, from_each, group
        self.under_way: list[Tensor] = []  # The rows, and later their gradients.
        self.ticket = _StartExchange.apply(rows, self)

    def finish(self) -> Tensor:
        ticket = self.ticket
        del self.ticket  # Its graph refers to this object.
        return _FinishExchange.apply(ticket, self)


class _StartExchange(torch.autograd.Function):
    """Gives an empty ticket, which only links the two ends in the graph."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, exchange: RowExchange) -> Tensor:
        ctx.exchange = exchange
        exchange.under_way.append(start_all_to_all(rows, exchange.to_each, exchange.from_each, exchange.group))
        return rows.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        return wait_for(ctx.exchange.under_way.pop()), None


class _FinishExchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ticket: Tensor, exchange: RowExchange) -> Tensor:
        ctx.exchange = exchange
        return wait_for(exchange.under_way.pop())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        exchange = ctx.exchange
        exchange.under_way.append(start_all_to_all(gradient, exchange.from_each, exchange.to_each, exchange.group))
        return gradient.new_empty(0), None


def sum_for_shared_work(x: Tensor, mesh: DeviceMesh) -> Tensor:
    """The sum over ranks, where each goes on to do a share of the work."""
    return _Paired.apply(x, _sum, _sum, group_name(mesh), mesh.size())


def sum_for_same_work(x: Tensor, mesh: DeviceMesh) -> Tensor:
    """The sum over ranks, where all go on to do the same work, and so get the whole gradient."""
    return _Paired.apply(x, _sum, _keep, group_name(mesh), mesh.size())


def shard_start(size: int, mesh: DeviceMesh) -> int:
    """Where this rank's shard of `size` rows begins. As with `torch.chunk`, only the last ones are short."""
    return -(-size // mesh.size()) * mesh.get_local_rank()


class _Paired(torch.autograd.Function):
    """One collective forward and another backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Collective, backward: Collective, group: str, size: int) -> Tensor:
        ctx.collective, ctx.group, ctx.size = backward, group, size
        return forward(x, group, size)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.collective(gradient, ctx.group, ctx.size), None, None, None, None


# Each makes its input contiguous, since gloo silently gives wrong values otherwise.
def _gather(x: Tensor, group: str, size: int) -> Tensor:
    return torch.cat(wait_for(start_all_gather(x.contiguous(), group, size)).chunk(size), dim=1)


def _sum_and_scatter(x: Tensor, group: str, size: int) -> Tensor:
    return wait_for(start_reduce_scatter(torch.cat(x.chunk(size, dim=1)).contiguous(), group, size))


def _exchange(x: Tensor, group: str, size: int) -> Tensor:
    return wait_for(start_all_to_all(x, [1] * size, [1] * size, group))


def _sum(x: Tensor, group: str, size: int) -> Tensor:
    return wait_for(start_all_reduce(x.contiguous(), group))


def _keep(x: Tensor, group: str, size: int) -> Tensor:
    return x
