"""`Stage`: what a model's `forward` begins and ends with on this rank."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from torchtitan_like.errors import ConfigError
from torchtitan_like.model.info import ModelInfo, accepts, find_module
from torchtitan_like.model.passing import through
from torchtitan_like.model.ported import drop_tokens
from torchtitan_like.nn import Ends
from torchtitan_like.nn.sequence import SequenceSplit
from torchtitan_like.objective.terms import MAIN, LastStage
from torchtitan_like.objective.total import Objective
from torchtitan_like.runtime.torch_private import as_one_call

LABELS = "labels/"
"""Before a term's name, the argument that holds its own labels."""
OWN_GROUP = "is_own_fsdp_group"
"""Marks an output layer that FSDP shards by itself, and that stays gathered for all of the loss."""


class Stage:
    """Gives each call of a model its `ends`. Without a pipeline, the whole model is the first and the last stage.

    A later stage is called with the hidden state, and with the tokens as `tokens=`. Given `labels=`, the last stage
    returns the loss, computed inside `forward`, while FSDP has the head's weights gathered.
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: Any = None,
        first: bool = True,
        last: bool = True,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        info, earlier = ModelInfo(model), stage_of(model)
        self.objective = loss_fn if isinstance(loss_fn, Objective) else Objective(loss_fn)
        self.first, self.last, self.dtype = first, last, dtype
        self.split: SequenceSplit = earlier.split if earlier else SequenceSplit()  # Set by tensor parallel.
        self.may_chunk = _may_chunk(info, self.split)
        self.output = find_module(model, info.sharding.output) if info.sharding else None
        self.after_embedding: Callable[[Tensor], Tensor] | None = None  # Set by `training.exact`.
        self.calls: list[_StageEnds] = []
        vars(model)["stage"] = self
        if earlier is None:
            model.register_forward_pre_hook(_before_forward, with_kwargs=True)
            model.register_forward_hook(_after_forward, prepend=True, always_call=True)


def stage_of(model: nn.Module) -> Stage | None:
    stage = vars(model).get("stage")
    return stage if isinstance(stage, Stage) else None


@dataclass
class _StageEnds(Ends):
    stage: Stage
    model: nn.Module
    received: Tensor
    inputs: dict[str, Any]
    labels: dict[str, Tensor]
    weights: Tensor | None
    result: Tensor | None = None
    undo: ExitStack = field(default_factory=ExitStack)

    def enter(self, embed: Any, *args: Any, **kwargs: Any) -> Tensor:
        if not self.stage.first:
            return self.received
        hidden = self.stage.split.own(embed(*args, **kwargs))
        return self.stage.after_embedding(hidden) if self.stage.after_embedding else hidden

    def leave(self, head: Any, hidden: Tensor, context: Any = None) -> Tensor:
        stage, finish = self.stage, partial(self._finish, head, context)
        if not stage.last:
            self.result = _to_send(hidden, stage.dtype)
        else:
            self.result = (
                as_one_call(stage.output, finish, hidden) if hasattr(stage.output, OWN_GROUP) else finish(hidden)
            )
        return self.result

    def _finish(self, head: Any, context: Any, hidden: Tensor) -> Tensor:
        stage = self.stage
        if not self.labels:
            return head(stage.split.gather(hidden))
        last = LastStage(self.model, head, {MAIN: hidden}, context, self.inputs, self.labels, self.weights, stage.split)
        return stage.objective.of(last, stage.output, stage.may_chunk)


def _to_send(hidden: Tensor, dtype: torch.dtype) -> Tensor:
    """The schedule expects a new tensor that needs a gradient, even of a stage with all weights frozen."""
    sent = hidden.to(dtype, copy=True)
    return sent if sent.requires_grad else sent.requires_grad_(torch.is_grad_enabled()).clone()


def stage_by_name(part: nn.Module, loss_fn: Any, last: bool, dtype: torch.dtype) -> None:
    """In place of `Stage`, for a part whose `forward` takes and gives the hidden state by itself."""
    targets: list[Tensor] = []

    def take_targets(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        kwargs = dict(kwargs)
        targets[:] = [kwargs.pop(name) for name in ("labels", "loss_weights") if name in kwargs]
        return args, kwargs

    part.register_forward_pre_hook(take_targets, with_kwargs=True, prepend=True)  # Before FSDP rounds the weights.
    part.register_forward_pre_hook(drop_tokens, with_kwargs=True)
    part.register_forward_hook(lambda _, args, x: loss_fn(x, *targets) if last else _to_send(x, dtype))


def _before_forward(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    stage, kwargs = vars(model)["stage"], dict(kwargs)
    tokens, weights = kwargs.pop("tokens", *args[:1]), kwargs.pop("loss_weights", None)
    if kwargs.get("sample_weights") is not None:  # They are for the blocks, which get a slice of the sequence.
        kwargs["sample_weights"] = stage.split.own(kwargs["sample_weights"])
    given = {key: kwargs.pop(key) for key in list(kwargs) if f"{key}/".startswith(LABELS)}
    labels = {key.partition("/")[2]: value for key, value in given.items() if value is not None}
    ends = _StageEnds(stage, model, args[0] if args else tokens, {"input": tokens, **kwargs}, labels, weights)
    stage.calls.append(ends)
    enters = not stage.first or stage.split.size > 1 or stage.after_embedding is not None
    return (tokens, *args[1:]), kwargs | ends.undo.enter_context(through(model, ends, enters))


def _after_forward(model: nn.Module, args: Any, output: Any) -> None:
    """After an error it runs too, with no output."""
    if calls := vars(model)["stage"].calls:
        (ends := calls.pop()).undo.close()
        if output is not None and output is not ends.result:
            raise ConfigError(must_return_head(model))


def must_return_head(model: nn.Module) -> str:
    call = "ends.leave(self.head, hidden)" if accepts(model, "ends") else "self.head(hidden)"
    return f"{type(model).__name__}.forward must return {call} as it is; move the rest into head"


def _may_chunk(info: ModelInfo, split: SequenceSplit) -> bool:
    """Not if the head may hold collectives, as after a spec's own `parallelize_fn`: they expect one call per pass."""
    in_blocks = {module for block in info.all_blocks.values() for module in block.modules()}
    sharded = set(info.of_type(FSDPModule).values()) - in_blocks - {info.model}
    if not all(hasattr(module, OWN_GROUP) for module in sharded):
        return False
    meshes = [p.device_mesh for p in info.model.parameters() if isinstance(p, DTensor)]
    return split.size > 1 or not any("tp" in (mesh.mesh_dim_names or ()) for mesh in meshes)
