"""`Images` is the input of a batch of which each sample has any number of rows, or none."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class Images:
    """For each sample, the tensors that the model's processor has made of its images, by name.

    Like a batch's tensors, it has a length and is sliced by samples. It is no list, since FSDP would cast its members.
    """

    def __init__(self, samples: Iterable[Mapping[str, Tensor]]) -> None:
        self.samples = tuple(dict(sample) for sample in samples)

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, rows: slice) -> "Images":
        return Images(self.samples[rows])

    def __add__(self, other: "Images") -> "Images":
        return Images([*self.samples, *other.samples])

    @property
    def has_any(self) -> bool:
        return any(self.samples)

    @property
    def n_values(self) -> int:
        """How many pixel values there are, which is what an encoder's work grows with."""
        return sum(x.numel() for sample in self.samples for x in sample.values() if x.is_floating_point())

    def padded(self, rows: int) -> "Images":
        """Adds so many samples without images."""
        return self + Images([{}] * rows)

    def to(self, *args: Any, **kwargs: Any) -> "Images":
        return self._each(lambda x: x.to(*args, **kwargs))

    def pin_memory(self) -> "Images":
        return self._each(Tensor.pin_memory)

    def joined(self) -> dict[str, Tensor]:
        """Returns all samples' tensors as one of each name, as a processor gives them for a batch."""
        names = dict.fromkeys(name for sample in self.samples for name in sample)
        return {name: _join([sample[name] for sample in self.samples if name in sample]) for name in names}

    def _each(self, change: Callable[[Tensor], Tensor]) -> "Images":
        return Images({name: change(x) for name, x in sample.items()} for sample in self.samples)


def _join(tensors: Sequence[Tensor]) -> Tensor:
    """Concatenates along the first dimension. Zeros fill each other dimension up to the largest."""
    largest = [max(sizes) for sizes in zip(*(x.shape[1:] for x in tensors), strict=True)]

    def filled(x: Tensor) -> Tensor:
        missing = [most - size for most, size in zip(largest, x.shape[1:], strict=True)]
        return F.pad(x, [side for count in reversed(missing) for side in (0, count)]) if any(missing) else x

    return tensors[0] if len(tensors) == 1 else torch.cat([filled(x) for x in tensors])
