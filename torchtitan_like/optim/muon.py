"""Muon's orthogonalisation of whole matrices, whichever way they are sharded, with each done on one rank only."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

_QUINTIC = (3.4445, -4.7750, 2.0315)  # Keller Jordan's coefficients, which leave singular values near 1.
_ELEMENTS_PER_BATCH = 2**24  # For each rank. It bounds the temporary memory, unless one parameter is larger.


def orthogonalise(matrices: Tensor, steps: int) -> Tensor:
    """Move the singular values of each of [n, rows, columns] towards 1, by Newton-Schulz iteration."""
    if matrices.size(1) > matrices.size(2):
        return orthogonalise(matrices.mT, steps).mT
    a, b, c = _QUINTIC
    x = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-20)
    for _ in range(steps):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def adamw_scale(shape: Sequence[int]) -> float:
    """What gives an orthogonal matrix the root mean square, 0.2, of a typical AdamW update."""
    return 0.2 * math.sqrt(max(shape[-2:]))


def batches(parameters: list[Tensor]) -> Iterator[list[Tensor]]:
    """Parameters of one shape and sharding, in the same order on every rank."""
    alike = defaultdict(list)
    for parameter in parameters:
        sharding = (parameter.device_mesh, parameter.placements) if isinstance(parameter, DTensor) else None
        alike[parameter.shape, sharding].append(parameter)
    for (shape, sharding), members in alike.items():
        size = (sharding[0].size() if sharding else 1) * max(1, _ELEMENTS_PER_BATCH // shape.numel())
        yield from (members[start : start + size] for start in range(0, len(members), size))


def orthogonalise_shards(shards: Tensor, like: Tensor, steps: int, exact: bool = False) -> Tensor:
    """`orthogonalise` for a stack of this rank's shards of tensors that are sharded as `like` is. A collective."""
    axes = _axes(like) if isinstance(like, DTensor) else []
    work = partial(_one_by_one if exact else orthogonalise, steps=steps)
    return _share_out(shards.flatten(0, -3), axes, work).reshape(shards.shape)


def _one_by_one(matrices: Tensor, steps: int) -> Tensor:
    """A kernel's order of sums follows the size of its batch and where it lies in memory, and those the layout."""
    return torch.cat([matrices[:0], *(orthogonalise(matrix[None].clone(), steps) for matrix in matrices)])


class _Axis(NamedTuple):
    """Ranks that hold the same matrices: pieces of the given lengths along `dim` (-2 or -1), or else copies."""

    group: dist.ProcessGroup
    dim: int | None = None
    lengths: Sequence[int] = ()


def _axes(tensor: DTensor) -> list[_Axis]:
    """The mesh's axes, with the last cut first. One that deals out whole experts has shared the work already."""
    mesh, shape = tensor.device_mesh, list(tensor.shape)
    axes = []
    # A strided shard is FSDP's cut of what tensor or expert parallelism left, though it comes first in the mesh.
    for index, placement in sorted(enumerate(tensor.placements), key=lambda pair: hasattr(pair[1], "split_factor")):
        ranks, group = mesh.size(index), mesh.get_group(index)
        if ranks == 1:
            continue
        if placement.is_replicate():
            axes.append(_Axis(group))
        elif (dim := placement.dim % tensor.ndim - tensor.ndim) >= -2:  # type: ignore[attr-defined]
            chunk = -(-shape[dim] // ranks)
            lengths = [max(0, min(chunk, shape[dim] - rank * chunk)) for rank in range(ranks)]
            shape[dim] = lengths[group.rank()]
            axes.append(_Axis(group, dim, lengths))
    return axes[::-1]


def _share_out(stack: Tensor, axes: list[_Axis], work: Callable[[Tensor], Tensor]) -> Tensor:
    """Trade pieces of all the matrices for all the pieces of a few, axis by axis; then trade the results back."""
    if not axes:
        return work(stack)
    (group, dim, lengths), *rest = axes
    shares = stack.tensor_split(group.size())
    own = shares[group.rank()]
    if dim is None:
        results = [_share_out(own, rest, work)] * group.size()
    else:
        shapes = [[*own.shape[:dim], length, *own.shape[3 + dim + 1 :]] for length in lengths]
        joined = torch.cat(_exchange(shares, shapes, group), dim)
        results = list(_share_out(joined, rest, work).split(list(lengths), dim))
    return torch.cat(_exchange(results, [share.shape for share in shares], group))


def _exchange(outgoing: Sequence[Tensor], shapes: Sequence[Sequence[int]], group: dist.ProcessGroup) -> list[Tensor]:
    """Send one tensor to each rank, and receive one of a known shape from each."""
    sizes = [math.prod(shape) for shape in shapes]
    sent = torch.cat([tensor.flatten() for tensor in outgoing])
    received = sent.new_empty(sum(sizes))
    dist.all_to_all_single(received, sent, sizes, [tensor.numel() for tensor in outgoing], group)
    return [flat.view(*shape) for flat, shape in zip(received.split(sizes), shapes, strict=True)]
