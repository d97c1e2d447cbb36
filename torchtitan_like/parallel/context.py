"""Context parallel: each rank holds an early and a late chunk of every sequence, and gathers the keys and values."""

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from torchtitan_like.model.info import maskings_of
from torchtitan_like.nn.sequence import SequenceSplit
from torchtitan_like.runtime.collectives import MeshSplit


def own_chunks(seq_len: int, rank: int, size: int) -> list[range]:
    return SequenceSplit(rank, size, balanced=True).ranges(seq_len)


def take_own_chunks(x: Tensor, rank: int, size: int) -> Tensor:
    return SequenceSplit(rank, size, balanced=True).own(x)


def apply_context_parallel(model: nn.Module, mesh: DeviceMesh) -> None:
    for masking in maskings_of(model):
        masking.context_split = MeshSplit(mesh, balanced=True)
