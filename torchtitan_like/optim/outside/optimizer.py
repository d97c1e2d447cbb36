"""Stepping a split model's parameters with outside optimizers, which see only plain tensors.

Each parameter has an instance of the class to itself. So all that the optimizer remembers, also in its groups and
attributes, belongs to one parameter's name, and a checkpoint fits any layout.
"""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from torchtitan_like.console import notice
from torchtitan_like.errors import ConfigError
from torchtitan_like.model.names import local
from torchtitan_like.optim.outside.classes import Group, is_schedule_free
from torchtitan_like.optim.outside.elementwise import OnlyElementwise, is_elementwise
from torchtitan_like.optim.outside.instance import Instance, record_key
from torchtitan_like.optim.outside.owners import Owners
from torchtitan_like.optim.outside.trial import Trial
from torchtitan_like.optim.state import Packed
from torchtitan_like.runtime.dims import ParallelDims
from torchtitan_like.runtime.threads import on_threads

Members = tuple[str, ...]
"""The names of the parameters that share an instance. That is one name, unless the optimizer couples them."""
Tensors = Mapping[str, Tensor]
Change = Callable[[Members, Tensors, Tensors], None]
MOST_COUPLED = 2**28
"""The most elements that one rank takes for an optimizer that couples them. That is 2 GiB with their gradients."""


class OutsideOptimizer(torch.optim.Optimizer):
    """All ranks build and step it together. Its `state` holds this rank's instances, each made at its first step."""

    def __init__(self, groups: list[Group], dims: ParallelDims, whole_tensors: bool) -> None:
        super().__init__([{"params": []}], defaults={})
        self.param_groups, self.dims = groups, dims
        self.state: Any = {}
        self.seed = 0
        """Of an optimizer's random draws. The trainer sets the run's."""
        self.parameters = {n: p for group in groups for n, p in zip(group["param_names"], group["params"], strict=True)}
        self.in_place: list[Members] = []
        """Those that each rank steps where they are: on its shard, or in a single process."""
        self.on_one_owner: list[Members] = []
        """Those that an optimizer couples, in a run of several ranks."""
        self.watched: set[Members] = set()
        """One of each kind of those shards, to see that the optimizer stays elementwise."""

        used = [group for group in groups if group["params"]]
        # A group may feed a statistic that only another reads, so all groups of such a class go together.
        coupled = {group["name"] for group in used if self._try(group)}
        self._place_coupled([group for group in used if group["name"] in coupled])
        for group in used:
            if group["name"] not in coupled:
                self._place(group, may_use_shards=not (whole_tensors or dims.exact))
        placed = {name for members in self.in_place for name in members}
        together = [name for members in self.on_one_owner for name in members]
        self.owners = Owners({name: p for name, p in self.parameters.items() if name not in placed}, dims, together)

    def _try(self, group: Group) -> bool:
        """Returns whether the group's optimizer couples parameters."""
        trial = Trial(group, group["params"][0].device)
        trial.check()
        return trial.couples_parameters()

    def _place_coupled(self, groups: list[Group]) -> None:
        for name in dict.fromkeys(group["name"] for group in groups):
            alike = [group for group in groups if group["name"] == name]
            why = f"optimizer.name: {name} takes a statistic over several parameters, so"
            members = tuple(member for group in alike for member in group["param_names"])
            if any(group["args"] != alike[0]["args"] for group in alike):
                raise ConfigError(f"{why} all its groups need the same `args`")
            if self.dims.world_size == 1:
                self.in_place.append(members)
                continue
            if self.dims.pp > 1:
                raise ConfigError(f"{why} no pipeline stage has all that it needs; use another axis or optimizer")
            if (size := sum(self.parameters[member].numel() for member in members)) > MOST_COUPLED:
                raise ConfigError(
                    f"{why} one rank would hold all {size:,} weights and their state, and the limit is "
                    f"{MOST_COUPLED:,}; train in one process, or take another optimizer"
                )
            notice(f"{name} takes a statistic over several parameters, so rank 0 steps them all and holds their state.")
            self.on_one_owner.append(members)

    def _place(self, group: Group, may_use_shards: bool) -> None:
        if self.dims.world_size == 1:
            self.in_place += [(name,) for name in group["param_names"]]
            return
        by_shape: dict[torch.Size, list[Members]] = {}
        for name, parameter in zip(group["param_names"], group["params"], strict=True):
            if may_use_shards and parameter.device.type == self.dims.device.type:  # Not under CPU offload.
                by_shape.setdefault(parameter.shape, []).append((name,))
        for shape, alike in by_shape.items():
            if is_elementwise(group, shape):
                self.in_place += alike
                self.watched.add(alike[0])

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        gradients = {name: local(p.grad) for name, p in self.parameters.items() if p.grad is not None}
        self._update(self._step_one, {name: local(p.detach()) for name, p in self.parameters.items()}, gradients)

    def _step_one(self, members: Members, weights: Tensors, gradients: Tensors) -> None:
        if members not in self.state:
            self.state[members] = Instance(self.param_groups, {name: weights[name] for name in members})
        instance = self.state[members]
        if members in self.watched:
            instance.watch = partial(OnlyElementwise, instance.groups[0]["name"])
        instance.step(weights, gradients, self.seed)

    def evaluated_otherwise(self) -> dict[str, Tensor]:
        """The parameters that a schedule-free optimizer holds."""
        groups = [group for group in self.param_groups if is_schedule_free(group["name"])]
        return {name: self.parameters[name] for group in groups for name in group["param_names"]}

    @torch.no_grad()
    def to_evaluation(self, copies: Tensors) -> None:
        """Turn copies of this rank's part of `evaluated_otherwise()` into the weights that are to be evaluated."""

        def convert(members: Members, weights: Tensors, _: Tensors) -> None:
            if members in self.state:
                self.state[members].to_evaluation({name: weights[name] for name in members})

        self._update(convert, copies, {})

    def _update(self, change: Change, weights: Tensors, gradients: Tensors) -> None:
        """Let `change` work on each of the weights in place, or else whole on its owner."""
        with on_threads(1) if self.dims.exact else nullcontext():
            for members in self.in_place:
                if members[0] in weights:
                    change(members, weights, gradients)
            for members in self.on_one_owner:
                if members[0] in weights:
                    self._change_together(change, members, weights, gradients)
            for names in self.owners.rounds:
                parts = {name: weights[name] for name in names if name in weights}
                wholes = self.owners.gather(parts)
                whole_gradients = self.owners.gather({name: gradients[name] for name in parts if name in gradients})
                for name in wholes:
                    change((name,), wholes, whole_gradients)
                self.owners.scatter(wholes, parts)

    def _change_together(self, change: Change, members: Members, weights: Tensors, gradients: Tensors) -> None:
        wholes, whole_gradients = dict[str, Tensor](), dict[str, Tensor]()
        for name in members:
            wholes |= self.owners.gather({name: weights[name]})
            whole_gradients |= self.owners.gather({name: gradients[name]} if name in gradients else {})
        if wholes:
            change(members, wholes, whole_gradients)
        for name in members:
            self.owners.scatter(wholes, {name: weights[name]})

    def pack_state(self) -> Packed:
        packed = Packed()
        for members, instance in self.state.items():
            own = instance.pack()
            packed.tensors |= self._as_saved(members, own.tensors)
            packed.values |= own.values
        return packed

    def unpack_state(self, saved: Packed) -> dict[str, Tensor]:
        self.state.clear()
        targets: dict[str, Tensor] = {}
        on_owners = [*self.on_one_owner, *((name,) for names in self.owners.rounds for name in names)]
        owned = [members for members in on_owners if self.owners.owner[members[0]] == self.dims.rank]
        for members in (*self.in_place, *owned):
            if record_key(members) not in saved.values:
                continue
            shapes = {name: self.parameters[name].shape for name in members}
            tensors = saved.tensors
            if (sharded := self._sharded(members)) is not None:
                shard = shapes[members[0]] = local(sharded).shape
                tensors = {key: x.new_empty(shard) if x.shape == sharded.shape else x for key, x in tensors.items()}
            blanks = {name: local(self.parameters[name].detach()).new_zeros(shapes[name]) for name in members}
            instance = self.state[members] = Instance(self.param_groups, blanks)
            targets |= self._as_saved(members, instance.unpack(Packed(tensors, saved.values)))
        return targets

    def _sharded(self, members: Members) -> DTensor | None:
        """The parameter, if the instance has only this rank's shard of it."""
        parameter = self.parameters[members[0]]
        is_in_place = members[0] not in self.owners.owner
        return parameter if is_in_place and isinstance(parameter, DTensor) and self.dims.world_size > 1 else None

    def _as_saved(self, members: Members, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """A shard's state is given to the checkpoint as its part of the whole parameter's state."""
        if (whole := self._sharded(members)) is None:
            return tensors
        layout: Any = {"shape": whole.shape, "stride": whole.stride(), "run_check": False}
        return {
            key: DTensor.from_local(x, whole.device_mesh, whole.placements, **layout) if x.ndim else x
            for key, x in tensors.items()
        }
