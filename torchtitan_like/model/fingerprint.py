"""A hash of the weights that does not depend on how they are sharded.

It is the sum, modulo 2**64, of each element's bits times an odd number that follows from its name and position. So each
rank hashes what it holds, and a change to any one element changes the result.
"""

from collections.abc import Iterable

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from torchtitan_like.model.names import first_names, is_first_copy, local, named_weights, offsets_of
from torchtitan_like.runtime.device import kind_of
from torchtitan_like.runtime.dims import ParallelDims
from torchtitan_like.seeding import derive_seed


class Fingerprint:
    """All ranks build it and call it together."""

    def __init__(self, parts: list[nn.Module], blueprint: nn.Module, dims: ParallelDims) -> None:
        self.parts, self.dims = parts, dims
        same, weights = first_names(blueprint), named_weights(parts)
        own = {same.get(name, name): name for name in weights}  # A stage may know a tied weight by its second name.
        counted = {first: own[first] for first in _not_on_earlier_stages(own, same.values(), dims)}
        offsets = offsets_of(weights)
        self.factors = {
            name: _factors(first, local(weights[name]), offsets[name])
            for first, name in counted.items()
            if is_first_copy(weights[name], dims)
        }

    def __call__(self) -> int:
        """It has 53 bits, which every reader of JSON keeps."""
        weights, total = named_weights(self.parts), torch.zeros((), dtype=torch.long, device=self.dims.device)
        for name, factors in self.factors.items():
            total += checksum(local(weights[name].detach()), factors).to(total.device)
        return derive_seed(int(self.dims.all_reduce(total, "world"))) >> 10


def _not_on_earlier_stages(own: Iterable[str], planned: Iterable[str], dims: ParallelDims) -> list[str]:
    own, names = list(own), list(dict.fromkeys(planned))
    held = set(own)
    stages = torch.tensor([dims.index("pp") if name in held else dims.pp for name in names], device=dims.device)
    first = dict(zip(names, dims.all_reduce(stages, "pp", op=dist.ReduceOp.MIN).tolist(), strict=True))
    return [name for name in own if first.get(name, dims.index("pp")) == dims.index("pp")]


def _factors(name: str, part: Tensor, offsets: tuple[int, ...]) -> list[Tensor]:
    """For each dimension, an odd number for each index that a part of a tensor has."""
    factors = []
    for dim, (start, size) in enumerate(zip(offsets or (0,), part.shape or (1,), strict=True)):
        stream = np.random.PCG64(derive_seed(dim, name)).advance(start)
        factors.append(torch.from_numpy((stream.random_raw(size) | np.uint64(1)).view(np.int64)).to(part.device))
    return factors


def checksum(tensor: Tensor, factors: list[Tensor] | None = None) -> Tensor:
    """Returns the checksum of a plain tensor, on its device."""
    factors = factors or _factors("", tensor, (0,) * tensor.ndim)
    x = tensor.reshape([len(factor) for factor in factors])
    if (words := x.itemsize // 4) > 1:  # A product would lose a wide element's high bits.
        x = x.contiguous().view(torch.int32).view(*x.shape, words)
        factors = [*factors, *_factors("words", x.new_empty(words), (0,))]
    x = x.view({1: torch.int8, 2: torch.int16, 4: torch.int32}[x.itemsize])
    for factor in reversed(factors):
        if kind_of(x.device).is_accelerator:
            x = (x * factor).sum(-1)
        else:  # numpy widens the elements as it goes, in half the time.
            x = torch.as_tensor(np.einsum("...i,i->...", x.numpy(), factor.numpy()))
    return x
