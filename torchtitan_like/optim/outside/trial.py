"""Trying an outside optimizer on a few small tensors, before a run relies on it."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from torchtitan_like.errors import ConfigError, did_you_mean
from torchtitan_like.optim.outside.classes import Group, named_arguments
from torchtitan_like.optim.outside.instance import Instance
from torchtitan_like.optim.state import Packed
from torchtitan_like.seeding import derive_seed

_STEPS, _RESUME_AT = 14, 7
_LOUD = "first"
_SHAPES = {_LOUD: (8, 6, 4, 3, 2, 2), "second": (7, 5, 4, 3, 2, 2)}  # Equal ones might be batched, and round otherwise.


class Trial:
    """The group's class and settings, on two tensors for each number of dimensions that its parameters have."""

    def __init__(self, group: Group, device: torch.device) -> None:
        ranks = sorted({parameter.ndim for parameter in group["params"]})
        self.shapes = {f"{which} {ndim}": shape[:ndim] for which, shape in _SHAPES.items() for ndim in ranks}
        rate = group["lr"] or 1e-3  # At a rate of zero, any optimizer would pass.
        self.group: Group = group | {"param_names": list(self.shapes), "lr": rate}
        self.device = device
        self.name, self.example = group["name"], group["param_names"][0]

    def check(self) -> None:
        """Refuse an optimizer that fails, ignores one of its `args`, or would step otherwise after a resume."""
        try:
            outcome, (instance,) = self._run([self.shapes])
        except ConfigError:  # Packing its state has failed.
            raise ConfigError(
                f"optimizer.name: {self.name} keeps objects in its state that only pickle could save; take another "
                "class, or let it keep only numbers, text, lists, tuples, dicts and tensors"
            ) from None
        except Exception as error:
            raise ConfigError(
                f"optimizer.name: {self.name} fails on parameters like {self.example} ({type(error).__name__}: "
                f"{error!s:.200}); correct optimizer.args, or give it other parameters with optimizer.groups"
            ) from None
        known = named_arguments(self.name) | set(instance.optimizer.defaults)
        for key in self.group["args"].keys() - known:
            if self._is_ignored(key, outcome):
                raise ConfigError(f"optimizer.args: {self.name} has no argument {key!r}{did_you_mean(key, known)}")
        try:
            resumed, _ = self._run([self.shapes], resumes=True)
        except Exception as error:
            raise ConfigError(f"optimizer.name: {self.name} could not be resumed: {error}") from None
        if not _are_same(outcome, resumed):
            raise ConfigError(
                f"optimizer.name: {self.name} steps otherwise after a resume; it must keep its state in `state`, "
                "`param_groups` or attributes, and draw random numbers from torch"
            )

    def couples_parameters(self) -> bool:
        """Whether one parameter's update depends on another, so that they cannot have an instance each."""
        together, (quiet,) = self._run([self.shapes])
        beside_loud, (loud,) = self._run([self.shapes], loudness=1000)
        others = {key: x for key, x in beside_loud.items() if not key.startswith(_LOUD)}
        # A statistic may be gathered for many steps before it has any effect on the weights.
        if not _are_same(others | self._shared(loud), together | self._shared(quiet)):
            return True
        is_random = not _are_same(together, self._run([self.shapes], seed=1)[0])
        return not is_random and not _are_same(together, self._run([[name] for name in self.shapes])[0])

    def _is_ignored(self, key: str, outcome: dict[str, Tensor]) -> bool:
        without = self.group | {"args": {other: x for other, x in self.group["args"].items() if other != key}}
        with contextlib.suppress(Exception):
            return _are_same(outcome, Trial(without, self.device)._run([self.shapes])[0])
        return False

    def _shared(self, instance: Instance) -> dict[str, Tensor]:
        """What it keeps outside any one parameter's state, less the copies of whole parameters."""
        packed = instance.pack()
        found = {key: _numbers(record) for key, record in packed.values.items() if len(record.get("members", ())) > 1}
        for key, tensor in packed.tensors.items():
            if key.partition("/")[0] not in self.shapes and tensor.shape not in self.shapes.values():
                found[key] = tensor
        return found

    def _run(
        self, members: Sequence[Iterable[str]], resumes: bool = False, loudness: int = 1, seed: int = 0
    ) -> tuple[dict[str, Tensor], list[Instance]]:
        """The last weights and each parameter's state, from an instance for each set of `members`."""
        scales = {name: loudness if name.startswith(_LOUD) else 1 for name in self.shapes}
        weights = {name: self._noise(name, 0, scales[name]) for name in self.shapes}
        instances = [Instance([self.group], {name: weights[name] for name in names}) for names in members]
        for step in range(1, 1 + _STEPS):
            if resumes and step == _RESUME_AT:
                instances = [self._resumed(instance) for instance in instances]
            if len(members) > 1:  # As on an owner, each step gets new tensors.
                weights = {name: weight.clone() for name, weight in weights.items()}
            gradients = {name: self._noise(name, step, scales[name]) for name in self.shapes}
            for instance in instances:
                instance.step(weights, gradients, seed)
        for packed in (instance.pack() for instance in instances):
            weights |= {key: x for key, x in packed.tensors.items() if key.partition("/")[0] in self.shapes}
            weights |= {f"{key}/numbers": _numbers(values) for key, values in packed.values.items() if "/" not in key}
        return weights, instances

    def _resumed(self, instance: Instance) -> Instance:
        saved = instance.pack()
        blanks = {name: torch.zeros(self.shapes[name], device=self.device) for name in instance.parameters}
        resumed = Instance([self.group], blanks)
        for key, target in resumed.unpack(saved).items():
            target.detach().copy_(saved.tensors[key])
        return resumed

    def _noise(self, name: str, step: int, scale: int) -> Tensor:
        """It leans one way, as real gradients do. Another scale draws other values, since a rule may use only signs."""
        generator = torch.Generator().manual_seed(derive_seed(step, name, scale))
        noise = torch.randn(self.shapes[name], generator=generator, device="cpu")
        return (0.02 * scale * (noise + 0.5)).to(self.device)


def state_size(group: Group, shape: Sequence[int]) -> float:
    """The bytes of a parameter's state, as a multiple of its own, after one step on the meta device."""
    weights, gradients = ({"weight": torch.empty(shape, device="meta")} for _ in range(2))
    packed = Packed()
    with contextlib.suppress(Exception):
        instance = Instance([group | {"param_names": ["weight"]}], weights)
        with contextlib.suppress(Exception):  # One that reads a value fails, but as a rule has made its state by then.
            instance.step(weights, gradients, seed=0)
        packed = instance.pack()
    return sum(tensor.nbytes for tensor in packed.tensors.values()) / max(1, weights["weight"].nbytes)


def _are_same(some: dict[str, Tensor], others: dict[str, Tensor]) -> bool:
    """Whether `others` has each of these, up to rounding."""
    if any(key not in others or others[key].shape != x.shape for key, x in some.items()):
        return False
    return all(torch.allclose(x, others[key], rtol=1e-6, atol=0, equal_nan=True) for key, x in some.items())


def _numbers(values: Any) -> Tensor:
    return torch.tensor([leaf for leaf in tree_leaves(values) if isinstance(leaf, float)], dtype=torch.float64)
