"""Context parallel: each rank holds two chunks of every sequence, and gathers the keys and values.

Rank r of n holds chunks r and 2n - 1 - r, so under a causal mask every rank does the same amount of work.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from torchtitan_like.nn.masking import AttendInChunks, Masking
from torchtitan_like.runtime.collectives import gather_sequence


def own_chunks(seq_len: int, rank: int, size: int) -> list[range]:
    length = seq_len // (2 * size)
    return [range(chunk * length, (chunk + 1) * length) for chunk in (rank, 2 * size - 1 - rank)]


def take_own_chunks(x: Tensor, rank: int, size: int) -> Tensor:
    return torch.cat([x[:, chunk.start : chunk.stop] for chunk in own_chunks(x.shape[1], rank, size)], dim=1)


def _gather_in_order(x: Tensor, mesh: DeviceMesh) -> Tensor:
    chunks = gather_sequence(x, mesh).chunk(2 * mesh.size(), dim=1)
    return torch.cat([*chunks[::2], *chunks[:0:-2]], dim=1)


@dataclass
class _GatheringAttend:
    mesh: DeviceMesh
    attend: AttendInChunks

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor:
        k, v = _gather_in_order(torch.cat([k, v], dim=-1), self.mesh).split([k.shape[-1], v.shape[-1]], dim=-1)
        return self.attend(q, k, v, scale)


class _GatheringMasking(nn.Module):
    def __init__(self, masking: Masking, mesh: DeviceMesh) -> None:
        super().__init__()
        self.masking, self.mesh = masking, mesh

    def forward(self, tokens: Tensor, document_ids: Tensor | None = None, past: int = 0) -> _GatheringAttend:
        seq_len = tokens.shape[1] * self.mesh.size()
        if document_ids is not None:
            document_ids = _gather_in_order(document_ids, self.mesh)
        chunks: list[tuple[int, Callable[..., Tensor]]] = []
        for queries in own_chunks(seq_len, self.mesh.get_local_rank(), self.mesh.size()):
            end = queries.stop if self.masking.causal else seq_len
            chunks.append((end, self.masking.build(queries, end, document_ids, tokens.device)))
        return _GatheringAttend(self.mesh, AttendInChunks(chunks))


def apply_context_parallel(model: nn.Module, mesh: DeviceMesh) -> None:
    """A second call changes nothing."""
    done = {module.masking for module in model.modules() if isinstance(module, _GatheringMasking)}
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if isinstance(module, Masking) and module not in done:
            model.set_submodule(name, _GatheringMasking(module, mesh))
