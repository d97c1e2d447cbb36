"""One object of an outside optimizer's class, which steps whatever plain tensors it is lent."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchtitan_like.optim.outside.classes import Group, construct
from torchtitan_like.optim.state import OptimizerState, Packed
from torchtitan_like.runtime.device import seeded
from torchtitan_like.seeding import derive_seed


class Instance:
    """It has a parameter for each of the `weights`, with the settings of the group that names it."""

    def __init__(self, groups: Sequence[Group], weights: Mapping[str, Tensor]) -> None:
        self.parameters = {name: nn.Parameter(weight) for name, weight in weights.items()}
        self.groups = [group for group in groups if not self.parameters.keys().isdisjoint(group["param_names"])]
        self.optimizer: Any = construct([self._at_peak(group) for group in self.groups])
        self._peaks = [float(group["lr"]) for group in self.optimizer.param_groups]
        for group, peak in zip(self.optimizer.param_groups, self._peaks, strict=True):
            group.setdefault("initial_lr", peak)  # As torch's schedulers do.
        self.state = OptimizerState([self.optimizer], self.parameters)
        self.device = next(iter(weights.values())).device
        self.steps = 0
        self.watch: Callable[[], AbstractContextManager[Any]] = nullcontext
        """Entered around the optimizer's own `step`."""

    def step(self, weights: Mapping[str, Tensor], gradients: Mapping[str, Tensor], seed: int) -> None:
        """Update `weights` in place. An optimizer's random draws follow from the seed, the step and the parameter."""
        for ours, theirs, peak in zip(self.groups, self.optimizer.param_groups, self._peaks, strict=True):
            theirs["lr"] = ours["lr"] * (peak / _peak_of(ours)) if _peak_of(ours) else 0.0
        self.steps += 1
        own_seed = derive_seed(seed, "optimizer", self.steps, *self.parameters)
        with self._lent(weights), seeded(own_seed, self.device), _seeding_python_and_numpy(own_seed):
            for name, parameter in self.parameters.items():
                parameter.grad = gradients.get(name)
            with self.watch():
                self.optimizer.step()

    def to_evaluation(self, weights: Mapping[str, Tensor]) -> None:
        """Turn `weights` into those that a schedule-free optimizer would have evaluated."""
        with self._lent(weights):
            self.optimizer.eval()
        with self._lent({name: weight.clone() for name, weight in weights.items()}):
            self.optimizer.train()

    def pack(self) -> Packed:
        packed = self.state.pack()
        # A product's rounding depends on how its factors lie in memory, and a checkpoint does not keep that.
        places = {key: [list(x.dim_order()), x.device != self.device] for key, x in packed.tensors.items()}
        entries = {"steps": self.steps, "places": dict(sorted(places.items()))}
        names = list(self.parameters)
        packed.values[record_key(names)] = {"place": "Instance", "members": names, "entries": entries}
        return packed

    def unpack(self, saved: Packed) -> dict[str, Tensor]:
        """Take the values, and return the tensors that the caller is to fill."""
        entries = saved.values[record_key(list(self.parameters))]["entries"]
        self.steps = entries["steps"]
        self.state.traits.makers = {key: partial(self._empty, *place) for key, place in entries["places"].items()}
        targets = self.state.unpack(saved)
        self._release()
        return targets

    def _empty(self, order: list[int], is_on_host: bool, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty_permuted(shape, order, dtype=dtype, device="cpu" if is_on_host else self.device)

    def _at_peak(self, group: Group) -> Group:
        members = [self.parameters[name] for name in group["param_names"] if name in self.parameters]
        return group | {"params": members, "lr": _peak_of(group)}

    @contextmanager
    def _lent(self, weights: Mapping[str, Tensor]) -> Iterator[None]:
        for name, parameter in self.parameters.items():
            parameter.data = weights[name]
        yield
        for name, parameter in self.parameters.items():
            if parameter.data_ptr() != weights[name].data_ptr():  # The optimizer has assigned to `.data`.
                weights[name].copy_(parameter.data)
        self._release()

    def _release(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad, parameter.data = None, parameter.new_empty(0)


@contextmanager
def _seeding_python_and_numpy(seed: int) -> Iterator[None]:
    """Some optimizers draw from these generators, and too seldom for a trial to notice."""
    of_python, of_numpy = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)


def record_key(names: Sequence[str]) -> str:
    """Under which a checkpoint has the record of the instance for these parameters."""
    return f"Instance/{min(names)}"


def _peak_of(group: Group) -> float:
    return group["initial_lr" if "initial_lr" in group else "lr"]
