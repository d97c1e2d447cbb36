"""Bringing each parameter whole to one rank, its owner, and taking its new values back to all that hold a part."""

from collections.abc import Collection, Mapping, Sequence
from itertools import zip_longest

import torch
import torch.distributed as dist
from torch import Tensor

from torchtitan_like.model.names import local, offsets_of
from torchtitan_like.runtime.dims import ParallelDims

Block = tuple[tuple[int, int], ...]
"""The first index and the length of a rank's part, in each dimension."""


class Owners:
    """All ranks make it together, each with its pipeline stage's parameters. A stage's ranks then call it alike."""

    def __init__(self, parameters: Mapping[str, Tensor], dims: ParallelDims, together: Collection[str] = ()) -> None:
        """The parameters named in `together` all go to the stage's first rank, and are in none of the `rounds`."""
        self.rank, self.shapes = dims.rank, {name: parameter.shape for name, parameter in parameters.items()}
        offsets = offsets_of(parameters)
        own = {name: tuple(zip(offsets[name], local(p).shape, strict=True)) for name, p in parameters.items()}
        everyones = [own] * dims.world_size
        if dims.world_size > 1:
            dist.all_gather_object(everyones, own)
        stage_size = dims.world_size // dims.pp
        stage = range(dims.index("pp") * stage_size, (dims.index("pp") + 1) * stage_size)
        self.blocks = {name: {rank: everyones[rank][name] for rank in stage} for name in parameters}

        owned: dict[int, list[str]] = {rank: [] for rank in stage}
        loads, self.owner = dict.fromkeys(stage, 0), dict.fromkeys(together, stage[0])
        loads[stage[0]] = sum(self.shapes[name].numel() for name in together)
        for name in sorted(parameters.keys() - self.owner.keys(), key=lambda name: (-self.shapes[name].numel(), name)):
            rank = self.owner[name] = min(stage, key=loads.__getitem__)
            loads[rank] += self.shapes[name].numel()
            owned[rank].append(name)
        self.rounds = [[name for name in names if name] for names in zip_longest(*owned.values())]
        """In a round, each rank has at most one whole parameter, and they are of similar sizes."""

    def gather(self, parts: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The whole of those tensors that this rank owns. Where its own part is the whole, that is not copied."""
        wholes, messages, arrivals = {}, [], []
        for name, part in parts.items():
            owner, blocks = self.owner[name], self.blocks[name]
            senders = {block: rank for rank, block in blocks.items() if _has_elements(block)}
            senders[blocks[owner]] = owner
            if self.rank != owner:
                if senders.get(blocks[self.rank]) == self.rank:
                    messages.append(dist.P2POp(dist.isend, part.contiguous(), owner))
            elif part.shape == self.shapes[name]:
                wholes[name] = part
            else:
                wholes[name] = part.new_empty(self.shapes[name])
                for block, sender in senders.items():
                    place = _cut(wholes[name], block)
                    arrivals.append((place, part if sender == owner else place.new_empty(place.shape)))
                    if sender != owner:
                        messages.append(dist.P2POp(dist.irecv, arrivals[-1][1], sender))
        _exchange(messages, arrivals)
        return wholes

    def scatter(self, wholes: Mapping[str, Tensor], parts: Mapping[str, Tensor]) -> None:
        """Fill every rank's `parts` from the owners' `wholes`."""
        messages, arrivals = [], []
        for name, part in parts.items():
            if self.rank == self.owner[name]:
                blocks = self.blocks[name]
                pieces = {block: _cut(wholes[name], block).contiguous() for block in set(blocks.values())}
                arrivals.append((part, pieces[blocks[self.rank]]))
                for rank, block in blocks.items():
                    if rank != self.rank and _has_elements(block):
                        messages.append(dist.P2POp(dist.isend, pieces[block], rank))
            elif part.numel():
                arrivals.append((part, torch.empty_like(part, memory_format=torch.contiguous_format)))
                messages.append(dist.P2POp(dist.irecv, arrivals[-1][1], self.owner[name]))
        _exchange(messages, arrivals)


def _has_elements(block: Block) -> bool:
    return all(length for _, length in block)


def _cut(whole: Tensor, block: Block) -> Tensor:
    return whole[tuple(slice(first, first + length) for first, length in block)]


def _exchange(messages: list[dist.P2POp], arrivals: Sequence[tuple[Tensor, Tensor]]) -> None:
    """Send and receive, and then copy each arrival to its place."""
    if messages:
        for work in dist.batch_isend_irecv(messages):
            work.wait()
    for place, arrival in arrivals:
        place.copy_(arrival)
