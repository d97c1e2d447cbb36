"""`Stage` calls one part of the model on a microbatch. Without a pipeline, the whole model is the only stage."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from torchtitan_like.errors import ConfigError
from torchtitan_like.model.ends import must_return_head, tensor_split_of, through, with_own_weights
from torchtitan_like.model.info import ModelInfo, find_module
from torchtitan_like.model.ported import masks_for
from torchtitan_like.nn import Ends
from torchtitan_like.parallel.data_parallel import is_own_group
from torchtitan_like.runtime.torch_private import storage_of
from torchtitan_like.step.microbatch import Microbatch, MicrobatchResult, Readout
from torchtitan_like.step.objective.terms import MAIN, LastStage

Change = Callable[[Tensor], Tensor]


class StageOutput(NamedTuple):
    tensor: Tensor
    """The backward pass starts here. It is the loss on the last stage, and the hidden state on the others."""
    result: MicrobatchResult | None
    """Only the last stage has one. It holds on to no graph."""


class Stage:
    """For a model whose `forward` runs whole: it returns the predictions, or on an earlier stage the hidden state.

    Those are the models without a `head`, and those that a pipeline cuts in torchtitan's way.
    """

    def __init__(
        self, model: nn.Module, first: bool = True, last: bool = True, dtype: torch.dtype = torch.float32
    ) -> None:
        self.model, self.first, self.last = model, first, last
        self.dtype = dtype
        """A pipeline sends the hidden state in this precision."""

    def run(
        self,
        microbatch: Microbatch,
        readout: Readout,
        received: Tensor | None = None,
        after_embedding: Change | None = None,
    ) -> StageOutput:
        """`received` is the hidden state from the stage before. `after_embedding` needs a model that has `embed`."""
        inputs = microbatch.other_inputs
        masks = masks_for(self.model, microbatch.tokens, inputs)
        output = self.model(microbatch.tokens if self.first else received, **inputs, **masks)
        if not self.last:
            return StageOutput(_to_send(output, self.dtype), None)
        result = readout.of_predictions(output, microbatch)
        return StageOutput(result.loss, _detached(result))


class StageWithEnds(Stage):
    """For a model with a `head`. Its `forward` gets `Ends` that receive, split and send the hidden state.

    The last stage computes the loss inside `forward`, because FSDP has the head's weights gathered only there.
    """

    def __init__(
        self,
        model: nn.Module,
        first: bool = True,
        last: bool = True,
        dtype: torch.dtype = torch.float32,
        may_chunk: bool = True,
    ) -> None:
        super().__init__(model, first, last, dtype)
        info = ModelInfo(model)
        self.split = tensor_split_of(model)
        self.output = find_module(model, info.sharding.output) if info.sharding else None
        self.may_chunk = may_chunk and _head_may_repeat(info)

    def run(
        self,
        microbatch: Microbatch,
        readout: Readout,
        received: Tensor | None = None,
        after_embedding: Change | None = None,
    ) -> StageOutput:
        microbatch = replace(microbatch, inputs=with_own_weights(microbatch.inputs, self.split))
        ends = _StageEnds(self, microbatch, readout, received, after_embedding)
        changes_embedding = (
            not self.first or self.split.size > 1 or bool(after_embedding or microbatch.around_embedding)
        )
        with through(self.model, ends, changes_embedding) as argument:
            output = self.model(microbatch.tokens, **microbatch.other_inputs, **argument)
        if not _is_same(output, ends.returned):
            raise ConfigError(must_return_head(self.model))
        return StageOutput(output, ends.result)


class _StageEnds(Ends):
    """The ends of one call. It is no dataclass, because FSDP would look into one and copy it."""

    def __init__(
        self,
        stage: StageWithEnds,
        microbatch: Microbatch,
        readout: Readout,
        received: Tensor | None,
        after_embedding: Change | None,
    ) -> None:
        self.stage, self.microbatch, self.readout = stage, microbatch, readout
        self.received, self.after_embedding = received, after_embedding
        self.returned: Tensor | None = None
        self.result: MicrobatchResult | None = None

    def enter(self, embed: Any, *args: Any, **kwargs: Any) -> Tensor:
        if self.received is not None:
            return self.received
        around, call = self.microbatch.around_embedding, partial(embed, *args, **kwargs)
        hidden = self.stage.split.own(around(call) if around else call())
        return self.after_embedding(hidden) if self.after_embedding else hidden

    def leave(self, head: Any, hidden: Tensor, context: Any = None) -> Tensor:
        stage = self.stage
        if not stage.last:
            self.returned = _to_send(hidden, stage.dtype)
        elif is_own_group(stage.output):
            from torchtitan_like.runtime.torch_private.fsdp import as_one_call

            self.returned = as_one_call(stage.output, partial(self._loss, head, context), hidden)
        else:
            self.returned = self._loss(head, context, hidden)
        return self.returned

    def _loss(self, head: Any, context: Any, hidden: Tensor) -> Tensor:
        stage, microbatch = self.stage, self.microbatch
        last = LastStage(
            model=stage.model,
            head=head,
            hidden={MAIN: hidden},
            context=context,
            inputs=microbatch.inputs,
            labels=microbatch.labels,
            weights=microbatch.weights,
            split=stage.split,
            output=stage.output,
            may_chunk=stage.may_chunk,
        )
        result = self.readout.of_hidden(last, microbatch)
        self.result = _detached(result)
        return result.loss


def _detached(result: MicrobatchResult) -> MicrobatchResult:
    return replace(result, loss=result.loss.detach())


def _is_same(output: Any, returned: Tensor | None) -> bool:
    """The hooks of FSDP may put an alias in a tensor's place."""
    if not isinstance(output, Tensor) or returned is None:
        return False
    return output.shape == returned.shape and storage_of(output) is storage_of(returned)


def _to_send(hidden: Tensor, dtype: torch.dtype) -> Tensor:
    """torch's schedules expect a new tensor that needs a gradient, even from a stage whose weights are all frozen."""
    sent = hidden.to(dtype, copy=True)
    return sent if sent.requires_grad else sent.requires_grad_(torch.is_grad_enabled()).clone()


def _head_may_repeat(info: ModelInfo) -> bool:
    """A spec's own `parallelize_fn` may have put collectives into the head, and they expect one call in each pass."""
    in_blocks = {module for block in info.all_blocks.values() for module in block.modules()}
    sharded = set(info.of_type(FSDPModule).values()) - in_blocks - {info.model}
    if not all(map(is_own_group, sharded)):
        return False
    meshes = [p.device_mesh for p in info.model.parameters() if isinstance(p, DTensor)]
    has_tensor_parallel = any("tp" in (mesh.mesh_dim_names or ()) for mesh in meshes)
    return tensor_split_of(info.model).size > 1 or not has_tensor_parallel
