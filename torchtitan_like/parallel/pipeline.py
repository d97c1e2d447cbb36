"""Pipeline parallel, on torch's schedules."""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from torchtitan_like.config import JobConfig
from torchtitan_like.console import notice
from torchtitan_like.model.ends import token_shape
from torchtitan_like.model.flops import block_flops, module_flops
from torchtitan_like.model.info import ModelInfo, sharding_of, without
from torchtitan_like.model.ported import is_cut_by_name, stage_members
from torchtitan_like.model.probes import NoProbes
from torchtitan_like.model.weight_reuse import may_reuse_weights
from torchtitan_like.nn import Sharding
from torchtitan_like.parallel.axis_checks import AxisRules
from torchtitan_like.parallel.data_parallel import fsdp_modules
from torchtitan_like.parallel.pipeline_rules import (
    balance,
    count_stages,
    defers_weight_gradients,
    own_stages,
    plan_microbatches,
    splits_backward,
)
from torchtitan_like.protocols import LossFunction, ParallelizeFn
from torchtitan_like.runtime.dims import ParallelDims
from torchtitan_like.runtime.torch_private.fsdp import reshards_after_forward

if TYPE_CHECKING:
    from torchtitan_like.parallel.schedule import Forward, TorchStage


@dataclass
class Pipeline:
    """Decides when each of this rank's stages runs on which microbatch, and sends the hidden states and gradients."""

    parts: dict[int, nn.Module]
    """By the number of their stage."""
    n_stages: int
    microbatch_size: int
    n_microbatches: int
    token_shape: tuple[int, ...]
    """The shape of one token's hidden state."""
    name: str
    """That of torch's schedule."""
    whole_backward: bool
    """Whether a zero-bubble schedule must compute the gradients of inputs and weights together."""
    dims: ParallelDims
    loss_fn: LossFunction
    length: int
    """How many tokens of each sample this rank gets."""
    schedule: Any = field(init=False)

    def __post_init__(self) -> None:
        self._build_schedule()

    @property
    def rows(self) -> int:
        """How many samples one pass takes."""
        return self.microbatch_size * self.n_microbatches

    def step(self, forward: "Forward", length: int) -> None:
        """Takes `n_microbatches` forward and backward, whose samples have `length` tokens on this rank."""
        self._run("step", forward, length)

    def eval(self, forward: "Forward", length: int) -> None:
        self._run("eval", forward, length)

    def hidden_dtype(self, stage: int) -> torch.dtype:
        """Autocast, unlike FSDP, leaves the hidden state in float32."""
        return self.dims.compute_dtype if fsdp_modules([self.parts[stage]]) else torch.float32

    def _run(self, method: str, forward: "Forward", length: int) -> None:
        if length != self.length:  # torch's schedule keeps its first shapes.
            self.length = length
            self._build_schedule()
        # torch insists on an input and a target. `forward` reads neither, since it has the microbatches.
        tokens = torch.empty(self.rows, length, dtype=torch.long, device="meta")
        inputs = [tokens] if 0 in self.parts else []
        target = tokens if self.n_stages - 1 in self.parts else None
        with ExitStack() as stack:
            for stage in self._stages:
                stack.enter_context(stage.calling(forward))
            getattr(self.schedule, method)(*inputs, target=target, return_outputs=False)

    def _build_schedule(self) -> None:
        from torchtitan_like.parallel.schedule import build_schedule

        self._stages = [self._torch_stage(index) for index in self.parts]
        self.schedule = build_schedule(self.name, self._stages, self.n_microbatches)

    def _torch_stage(self, index: int) -> "TorchStage":
        from torchtitan_like.parallel.schedule import TorchStage

        # Stated shapes spare a trial pass, which torch would repeat around each validation.
        tokens = torch.empty(self.microbatch_size, self.length, dtype=torch.long, device="meta")
        shape = self.microbatch_size, self.length // self.dims.tp, *self.token_shape
        hidden = torch.empty(shape, dtype=self.hidden_dtype(index), device="meta", requires_grad=True)
        loss = torch.empty((), device="meta", requires_grad=True)
        # torch cannot put off the gradient of a weight that is used again further on, as later blocks use the head's.
        # And it looks for the weights before the backward pass, so it would silently miss those that FSDP has freed.
        part = self.parts[index]
        cannot_defer = bool(ModelInfo(part).later_blocks) or frees_weights(part)
        return TorchStage(
            part,
            index,
            self.n_stages,
            self.dims.device,
            input_args=tokens if index == 0 else hidden,
            output_args=loss if index == self.n_stages - 1 else hidden,
            group=self.dims.get_group("pp"),
            whole_backward=self.whole_backward or (splits_backward(self.name) and cannot_defer),
        )


def build_pipeline(
    model: nn.Module,
    dims: ParallelDims,
    job_config: JobConfig,
    model_args: Any,
    parallelize_fn: ParallelizeFn,
    loss_fn: LossFunction,
) -> Pipeline:
    name = job_config.parallelism.pipeline_parallel_schedule
    # `resolve` has made these checks too, unless a spec's wrapper has hidden our `pipeline` from it.
    AxisRules(model, model_args, job_config, NoProbes(model, 0)).check_stages(dims.layout)
    layers = stage_layers(model, job_config, dims.pp)
    size, number = plan_microbatches(job_config, dims.size("batch"), dims.pp)
    notice(f"Pipeline: {layers} layers by stage, {number} microbatches of {size}.")
    defers = defers_weight_gradients(name, job_config.compile.enable is True, job_config.activation_checkpoint.mode)
    whole_backward = splits_backward(name) and (dims.exact or not defers)
    if whole_backward:
        notice(
            "With compile, recomputation, training.exact or torch before 2.13, weight gradients cannot fill the bubble."
        )
    elif splits_backward(name) and may_reuse_weights(model):
        whole_backward = True
        notice("The model may use a weight more than once in a pass, so weight gradients cannot fill the bubble.")

    own = own_stages(name, len(layers), dims.pp, dims.index("pp"))
    parts = {index: parallelize_fn(cut_stage(model, layers, index), dims, job_config) for index in own}
    length = job_config.training.seq_len // dims.cp
    return Pipeline(parts, len(layers), size, number, token_shape(model), name, whole_backward, dims, loss_fn, length)


def stage_layers(model: nn.Module, config: JobConfig, pp: int) -> list[int]:
    """Returns the number of layers in each stage, as the config gives them or else balanced by FLOPs."""
    if config.parallelism.pipeline_parallel_stage_layers:
        return config.parallelism.pipeline_parallel_stage_layers
    sharding = _sharding(model)
    seq_len = config.training.seq_len
    # The embedding does no arithmetic, but its gradient and update cost about one pass over its weights.
    embedding = _weights(model.get_submodule(sharding.embedding).parameters()) * 6 / seq_len
    if ModelInfo(model).image_encoder:
        from torchtitan_like.model.image_cost import image_cost

        embedding += image_cost(model).flops / seq_len  # As if each sample had one image.
    head = _weights(model.get_submodule(sharding.output).parameters()) * 6
    head += sum(module_flops(block, seq_len) for block in ModelInfo(model).later_blocks.values())
    return balance(block_flops(model, seq_len), count_stages(config.parallelism, pp), embedding, head)


def cut_stage(model: nn.Module, layers: list[int], index: int) -> nn.Module:
    """Returns a copy of the model with the same names, in which other stages' modules hold nothing."""
    info, start = ModelInfo(model), sum(layers[:index])
    keep = {*list(info.blocks)[start : start + layers[index]], *(info.first_stage if index == 0 else ())}
    keep.update(info.last_stage_with_ties if index == len(layers) - 1 else ())
    part = without(model, {*info.blocks, *info.first_stage, *info.last_stage} - keep)
    if index > 0:  # An image encoder may have single weights outside its modules, such as that of a line's end.
        for name in dict(part.named_parameters()).keys() & set(info.image_encoder):
            owner, _, key = name.rpartition(".")
            part.get_submodule(owner).register_parameter(key, None)
    if is_cut_by_name(model):
        for name, member in stage_members(part, keep).items():
            part.register_module(name, member)
    return part


def frees_weights(part: nn.Module) -> bool:
    """Whether FSDP frees any of a stage's gathered weights between its forward and its backward pass."""
    return any(map(reshards_after_forward, fsdp_modules([part])))


def _sharding(model: nn.Module) -> Sharding:
    sharding = Sharding() if is_cut_by_name(model) else sharding_of(model)
    if sharding is None:
        raise ValueError(f"pipeline parallel needs {type(model).__name__}.sharding; see docs/parallelism.md")
    return sharding


def _weights(parameters: Iterable[Tensor]) -> int:
    return sum(parameter.numel() for parameter in parameters)
