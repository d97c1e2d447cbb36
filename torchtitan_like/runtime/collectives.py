"""Differentiable collectives on local tensors, over the ranks of a one-axis mesh.

DTensor could redistribute them, but its dispatch is slow, and it would put meshes into compiled graphs.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from torchtitan_like.nn.sequence import SequenceSplit
from torchtitan_like.runtime.torch_private import all_gather, all_reduce, all_to_all, group_name, reduce_scatter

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

    def to_heads(self, x: Tensor) -> Tensor:
        by_rank = self._padded(x.movedim(2, 0)).unflatten(0, (self.size, -1)).movedim(1, 3)
        return self._in_order(self._swap(by_rank).movedim(0, 1).flatten(1, 2))

    def own_heads(self, weights: Tensor) -> Tensor:
        return self._padded(weights).chunk(self.size)[self.rank]

    def to_positions(self, x: Tensor, heads: int) -> Tensor:
        chunks = x.chunk(self.size * (1 + self.balanced), dim=1)
        by_rank = [torch.cat([chunks[r], chunks[-1 - r]], 1) if self.balanced else chunks[r] for r in range(self.size)]
        return self._swap(torch.stack(by_rank)).movedim(0, 2).flatten(2, 3)[:, :, :heads]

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
    return torch.cat(all_gather(x.contiguous(), group, size).chunk(size), dim=1)


def _sum_and_scatter(x: Tensor, group: str, size: int) -> Tensor:
    return reduce_scatter(torch.cat(x.chunk(size, dim=1)).contiguous(), group, size)


def _exchange(x: Tensor, group: str, size: int) -> Tensor:
    return all_to_all(x, [1] * size, [1] * size, group)


def _sum(x: Tensor, group: str, size: int) -> Tensor:
    return all_reduce(x.contiguous(), group)


def _keep(x: Tensor, group: str, size: int) -> Tensor:
    return x
