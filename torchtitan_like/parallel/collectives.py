"""Differentiable collectives on local tensors, through DTensor, which also keeps gloo's inputs contiguous."""

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard


def _move(x: Tensor, mesh: DeviceMesh, source: Placement, target: Placement, gradient: Placement) -> Tensor:
    spread = DTensor.from_local(x.contiguous(), mesh, [source], run_check=False)
    return spread.redistribute(mesh, [target]).to_local(grad_placements=[gradient])


def gather_sequence(x: Tensor, mesh: DeviceMesh) -> Tensor:
    """All ranks' slices along dimension 1. Each rank goes on to do a share of the work, so gradients are summed."""
    return _move(x, mesh, Shard(1), Replicate(), Partial())


def sum_and_scatter_sequence(x: Tensor, mesh: DeviceMesh) -> Tensor:
    """This rank's slice, along dimension 1, of the sum over ranks."""
    return _move(x, mesh, Partial(), Shard(1), Shard(1))


def sum_for_shared_work(x: Tensor, mesh: DeviceMesh) -> Tensor:
    """The sum over ranks, where each goes on to do a share of the work."""
    return _move(x, mesh, Partial(), Replicate(), Partial())


def sum_for_same_work(x: Tensor, mesh: DeviceMesh) -> Tensor:
    """The sum over ranks, where all go on to do the same work, and so get the whole gradient."""
    return _move(x, mesh, Partial(), Replicate(), Replicate())


def shard_start(size: int, mesh: DeviceMesh) -> int:
    """Where this rank's shard of `size` rows begins. As with `torch.chunk`, only the last ones are short."""
    return -(-size // mesh.size()) * mesh.get_local_rank()
