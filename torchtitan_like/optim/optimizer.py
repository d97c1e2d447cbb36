"""The built-in algorithms, in every layout. They work on local shards, which spares DTensor's slow dispatch."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from torchtitan_like.capabilities import declares
from torchtitan_like.config.optim import BUILT_IN, Optimizer
from torchtitan_like.model.names import local
from torchtitan_like.optim.groups import parameter_groups
from torchtitan_like.optim.rounding import round_into
from torchtitan_like.runtime.dims import ParallelDims
from torchtitan_like.seeding import derive_seed

Group = dict[str, Any]


class ShardedOptimizer(torch.optim.Optimizer):
    """Each group names its algorithm. State has torch's keys, and is a scalar or sharded like its parameter.

    Muon orthogonalises on `device` and in `dtype`; with `exact`, one matrix at a time.
    """

    def __init__(self, groups: list[Group], device: torch.device, dtype: torch.dtype, exact: bool = False) -> None:
        super().__init__([{"params": []}], defaults={})
        self.param_groups = groups  # torch's own check takes an empty group for one that lacks names.
        self.device, self.dtype, self.exact = device, dtype, exact
        self.seed = 0
        """Of the rounding of bfloat16 state. The trainer sets the run's."""
        self._widened: list[tuple[Tensor, str, Tensor]] = []

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        rules = {"AdamW": self._adam, "Adam": self._adam, "SGD": self._sgd, "Muon": self._muon}
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            for batch in _batches(group, parameters):
                rules[group["name"]](group, batch)
                self._round_state()

    def _adam(self, group: Group, parameters: list[Tensor]) -> None:
        weights = [local(parameter) for parameter in parameters]
        for parameter, weight in zip(parameters, weights, strict=True):
            state = self.state[parameter]
            if "step" not in state or state["step"].device != weight.device:  # The fused kernel reads it there.
                state["step"] = torch.tensor(float(state.get("step", 0)), device=weight.device)
        moments = (self._buffers(group, parameters, key) for key in ("exp_avg", "exp_avg_sq"))
        with _in_whole_vectors(weights, _gradients(parameters), *moments) as (weights, gradients, means, squares):
            adam(
                weights,
                gradients,
                means,
                squares,
                [],
                [self.state[parameter]["step"] for parameter in parameters],
                fused=True,
                decoupled_weight_decay=group["name"] == "AdamW",
                amsgrad=False,
                maximize=False,
                **{key: group[key] for key in ("lr", "beta1", "beta2", "eps", "weight_decay")},
            )

    def _sgd(self, group: Group, parameters: list[Tensor]) -> None:
        buffers: list[Any] = self._buffers(group, parameters, "momentum_buffer") if group["momentum"] else []
        weights = [local(parameter) for parameter in parameters]
        with _in_whole_vectors(weights, _gradients(parameters), buffers) as (weights, gradients, buffers):
            sgd(
                weights,
                gradients,
                buffers or [None] * len(parameters),
                fused=True,
                dampening=0.0,
                nesterov=False,
                maximize=False,
                **{key: group[key] for key in ("lr", "momentum", "weight_decay")},
            )

    def _muon(self, group: Group, batch: list[Tensor]) -> None:
        from torchtitan_like.optim import muon

        directions = []
        for gradient, mean in zip(_gradients(batch), self._buffers(group, batch, "momentum_buffer"), strict=True):
            mean.lerp_(gradient, 1 - group["momentum"])
            directions.append(gradient.lerp(mean, group["momentum"]).to(self.device, self.dtype))  # Nesterov.
        updates = muon.orthogonalise_shards(torch.stack(directions), batch[0], group["newton_schulz_steps"], self.exact)
        rate = group["lr"] * muon.adamw_scale(batch[0].shape)
        for weight, update in zip(map(local, batch), updates, strict=True):
            weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update.to(weight.device), alpha=rate)

    def _buffers(self, group: Group, parameters: list[Tensor], key: str) -> list[Tensor]:
        """This rank's part of one kind of state, which starts at zero, in the precision of the weights."""
        buffers = []
        for parameter in parameters:
            state, dtype = self.state[parameter], torch.bfloat16 if _is_narrow(group) else parameter.dtype
            state[key] = state[key].to(dtype) if key in state else torch.zeros_like(parameter, dtype=dtype)
            buffers.append(local(state[key]).to(parameter.dtype))
            if dtype != parameter.dtype:
                self._widened.append((parameter, key, buffers[-1]))
        return buffers

    def _round_state(self) -> None:
        """The draws do not follow the parameter's name, which differs between the stages that share a tied one."""
        for state in (self.state[parameter] for parameter in {parameter for parameter, _, _ in self._widened}):
            state["roundings"] = state.get("roundings", 0) + 1
        while self._widened:
            parameter, key, values = self._widened.pop()
            state = self.state[parameter]
            round_into(state[key], values.float(), derive_seed(self.seed, key, state["roundings"]))


def _is_narrow(group: Group) -> bool:
    return group.get("state_dtype") == "bfloat16"


def _batches(group: Group, parameters: list[Tensor]) -> Iterable[list[Tensor]]:
    """Those that are updated together. Their state is in float32 meanwhile."""
    if group["name"] == "Muon":
        from torchtitan_like.optim import muon

        return muon.batches(parameters)
    return [[parameter] for parameter in parameters] if _is_narrow(group) or not parameters else [parameters]


def _gradients(parameters: list[Any]) -> list[Tensor]:
    """The fused kernels walk raw memory, so a gradient laid out unlike its weight would update the wrong elements."""
    pairs = ((local(parameter), local(parameter.grad)) for parameter in parameters)
    return [g if g.stride() == weight.stride() else torch.empty_like(weight).copy_(g) for weight, g in pairs]


@contextmanager
def _in_whole_vectors(*lists: list[Tensor]) -> Iterator[Any]:
    """A CPU's fused kernels round the elements after the last whole vector otherwise, and shards end anywhere."""
    padded = [[F.pad(x.flatten(), (0, -x.numel() % 16)) if x.numel() % 16 else x for x in each] for each in lists]
    yield padded
    for x, longer in zip(itertools.chain(*lists), itertools.chain(*padded), strict=True):
        if longer is not x:
            x.copy_(longer[: x.numel()].view_as(x))


class OptimizersContainer:
    """Steps any number of torch optimizers as one."""

    def __init__(self, optimizers: Iterable[torch.optim.Optimizer]) -> None:
        self.optimizers = list(optimizers)

    def __iter__(self) -> Iterator[torch.optim.Optimizer]:
        return iter(self.optimizers)

    def step(self) -> None:
        for optimizer in self.optimizers:
            optimizer.step()

    def zero_grad(self) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad()


@declares("follows_optimizer_config")
def build_optimizers(
    model_parts: Sequence[nn.Module], config: Optimizer, parallel_dims: ParallelDims
) -> OptimizersContainer:
    dims = parallel_dims
    groups = parameter_groups(model_parts, config, dims)
    built_in = [group for group in groups if group["name"] in BUILT_IN]
    optimizers: list[torch.optim.Optimizer] = [ShardedOptimizer(built_in, dims.device, dims.compute_dtype, dims.exact)]
    if config.outside_names:
        from torchtitan_like.optim.outside.optimizer import OutsideOptimizer

        outside = OutsideOptimizer([g for g in groups if g["name"] not in BUILT_IN], dims, config.whole_tensors)
        # The first optimizer's first rate is logged, and that is to be the config's own.
        optimizers.insert(1 if config.name in BUILT_IN else 0, outside)
    return OptimizersContainer(optimizers)
