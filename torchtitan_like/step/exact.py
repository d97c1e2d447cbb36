"""`training.exact`: each unit of samples takes the same way through the model, whichever rank and stage computes it."""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from torchtitan_like.callback import Callback, TrainState
from torchtitan_like.config import JobConfig
from torchtitan_like.console import notice
from torchtitan_like.errors import ConfigError
from torchtitan_like.model.info import Absent, ModelInfo
from torchtitan_like.model.names import named_parameters, named_weights
from torchtitan_like.parallel.exact import OrderedSum, deal_rows
from torchtitan_like.parallel.rules import largest_batch, microbatch_rows
from torchtitan_like.parallel.stage import stage_of
from torchtitan_like.protocols import IGNORE_INDEX, Batch
from torchtitan_like.runtime.device import DeviceKind, device_name, repeatable, seed_generators
from torchtitan_like.runtime.dims import ParallelDims
from torchtitan_like.runtime.threads import on_threads, usable_threads
from torchtitan_like.runtime.torch_private import compiling_for_one_thread, is_real
from torchtitan_like.seeding import derive_seed
from torchtitan_like.step.batches import each_tensor, real_rows
from torchtitan_like.step.runner import Runner

FORWARD, BACKWARD, GRADIENT, SUMMED = range(4)
"""The stages of the work that an audit compares, in the order of cause and effect."""
Witness = Callable[[tuple[Any, ...], int, Tensor], None]
"""Gets each result of a unit: its stage of the work with its place in that, the unit's number, and the value."""
_UNIT = "unit of the batch"  # The key of a microbatch that holds its number, as far as the model's first hook.


def with_units_decided(config: JobConfig, kind: DeviceKind, separate_samples: bool) -> JobConfig:
    """Make the unit every layout's microbatch, and settle what else must not follow the launch."""
    config = config.model_copy(deep=True)
    training, recomputing = config.training, config.activation_checkpoint
    unit = min(training.local_batch_size, largest_batch(config))
    training.local_batch_size = microbatch_rows(unit, training.seq_len, kind, threads=1) if separate_samples else unit
    config.parallelism.pipeline_parallel_microbatch_size = training.local_batch_size
    if config.compile.enable is True and (recomputing.mode, recomputing.selective_ac_option) == ("selective", "op"):
        notice("With training.exact, compiled blocks are recomputed in full, since a part would compile to other code.")
        recomputing.mode = "full"
    return config


def runner_class(dims: ParallelDims) -> type[Runner]:
    return ExactRunner if dims.exact else Runner


class ExactRunner(Runner):
    def __init__(self, parts: list[nn.Module], parallel_dims: ParallelDims, job_config: JobConfig, *rest: Any) -> None:
        super().__init__(parts, parallel_dims, job_config, *rest)
        self.seed, self.unit_rows = job_config.training.seed, job_config.training.local_batch_size
        as_usual = job_config.parallelism.fsdp_reshard_after_forward == "default"
        self.casts_once = self.dims.world_size == 1 and as_usual and not job_config.training.enable_cpu_offload
        self.step = 0
        self.shift = 0
        """How many ranks further than usual each unit is dealt. An audit sets it for the rest of its step."""
        self.witness: Witness | None = None
        self.share: Batch | None = None
        """The last that `accumulate` got."""
        self._objection: str | None = None

    def accumulate(self, share: Batch) -> tuple[Tensor, Tensor]:
        buffers = {} if self.share else {name: buffer.clone() for name, buffer in self._buffers().items()}
        self.share = share
        losses = super().accumulate(share)
        for name, buffer in self._buffers().items() if buffers else ():
            if is_real(buffer) and not torch.equal(buffer, buffers[name]):
                self._objection = f"the model changes {name} as it runs, which each rank would do in its own way"
        if self._objection:
            raise ConfigError(f"training.exact cannot hold: {self._objection}")
        return losses

    def sample_losses(self, may_rerun: bool = False) -> Tensor:
        """Back in the rows of the share."""
        if not len(dealt := super().sample_losses(may_rerun)) or self.share is None:
            return dealt
        ranks, rank = self.dims.size("batch"), self.dims.index("batch")
        table = dealt.new_zeros(len(dealt) // self.unit_rows, ranks, self.unit_rows, 2)
        table[:, self._unit_number(0)] = dealt.view(-1, self.unit_rows, 2)
        return self.dims.all_reduce(table, "batch").view(-1, 2).split(len(self.share[1]))[rank]

    def _buffers(self) -> dict[str, Tensor]:
        parameters = named_parameters(self.parts)
        return {name: weight for name, weight in named_weights(self.parts).items() if name not in parameters}

    def _padded(self, share: Batch) -> Batch:
        """This rank's units. All padding is alike, since it goes through the same products as the samples."""
        inputs, labels = share = each_tensor(share, lambda x: x.to(self.dims.device, non_blocking=True))
        used = real_rows(share) | real_rows(({}, labels))
        rows = -(-len(labels) // self.rows) * self.rows

        def dealt(x: Tensor, blank: int) -> Tensor:
            x = x.masked_fill(~used.view(-1, *[1] * (x.ndim - 1)), blank)
            x = deal_rows(x, self.unit_rows, self.shift, self.dims)
            return torch.cat([x, x.new_full((rows - len(x), *x.shape[1:]), blank)])

        return {key: dealt(x, 0) for key, x in inputs.items()}, dealt(labels, IGNORE_INDEX)

    def _run_all(self, share: Batch, train: bool) -> Tensor:
        if not train:
            return super()._run_all(share, train)
        inputs, labels = share
        self._sums.witness = partial(self._show_gradient, self.witness) if self.witness else None
        turns = torch.arange(len(labels), device="cpu") // self.unit_rows
        with self._sums.summing(self.shift, len(labels) // self.unit_rows), self._weights_kept():
            return super()._run_all((inputs | {_UNIT: turns}, labels), train)

    def _show_gradient(self, witness: Witness, name: str, turn: int, gradient: Tensor) -> None:
        witness((GRADIENT, name), self._unit_number(turn), gradient)

    @contextmanager
    def _weights_kept(self) -> Iterator[None]:
        """In one process FSDP only casts the weights, which once a step will do. Autocast keeps such a copy too."""
        modules = self.sharded if self.casts_once else []
        with on_threads(usable_threads()):
            for module in modules:
                module.set_reshard_after_forward(False, recurse=False)
                module.set_reshard_after_backward(False, recurse=False)
                module.unshard()
        try:
            yield
        finally:
            for module in modules:
                module.reshard()

    def _unit_number(self, turn: int) -> int:
        ranks = self.dims.size("batch")
        return turn * ranks + (self.dims.index("batch") - self.shift) % ranks

    @cached_property
    def _sums(self) -> OrderedSum:
        """Made for the first step, so that a runner that only validates leaves the model alone."""
        for info in self.infos:
            _UnitPass(self, info)
        return OrderedSum(self.parts, self.dims)


class _UnitPass:
    """Hooks that make a forward and backward pass the same wherever a pipeline or FSDP may cut the model."""

    def __init__(self, runner: ExactRunner, info: ModelInfo) -> None:
        self.runner, self.stage, self.unit = runner, stage_of(info.model), -1
        self.cuts: Iterator[int] = itertools.count()
        layers = list(info.model.get_submodule(info.sharding.blocks).children()) if info.sharding else []
        first_own = next((index for index, layer in enumerate(layers) if not isinstance(layer, Absent)), -1)
        self.depth = 2**30 if self.stage and self.stage.last else first_own
        """Sorts the stages of a pipeline in the order of the forward pass."""
        self.shares_weights = bool(info.later_blocks) or _has_tied_weights(info.model)
        info.model.register_forward_pre_hook(self._begin, with_kwargs=True, prepend=True)
        info.model.register_forward_hook(self._end)
        for block in info.all_blocks.values():
            block.register_forward_pre_hook(lambda _, *given: _apart(given), with_kwargs=True, prepend=True)
        for layer in layers:  # Those of other stages too, so that every stage counts the same cuts.
            layer.register_forward_hook(self._after_layer)
        if self.stage and layers:
            self.stage.after_embedding = self._after_embedding

    def _reseed(self, place: str | int) -> None:
        runner, dims = self.runner, self.runner.dims
        if self.unit >= 0:
            within = dims.index("cp"), dims.index("tp")
            seed_generators(derive_seed(runner.seed, "unit", runner.step, self.unit, *within, place), dims.device)

    def _begin(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        kwargs, self.cuts = dict(kwargs), itertools.count()
        turn = kwargs.pop(_UNIT, None)
        self.unit = unit = -1 if turn is None else self.runner._unit_number(int(turn[0]) if is_real(turn) else 0)
        self._reseed("start" if not self.stage or self.stage.first else "embedded")
        if (witness := self.runner.witness) and args and args[0].requires_grad:
            args = (args[0].view_as(args[0]), *args[1:])
            args[0].register_hook(partial(witness, (BACKWARD, -self.depth), unit))
        return args, kwargs

    def _end(self, _: nn.Module, args: Any, output: Any) -> None:
        if self.runner.witness and isinstance(output, Tensor):
            self.runner.witness((FORWARD, self.depth), self.unit, output.detach())
        self.unit = -1

    def _after_layer(self, layer: nn.Module, args: Any, output: Any) -> Any:
        self._reseed(next(self.cuts))
        self._check_sent(output)
        return _apart(output)

    def _after_embedding(self, hidden: Tensor) -> Tensor:
        self._reseed("embedded")
        self._check_sent(hidden)
        if self.unit < 0 or not (self.shares_weights and hidden.requires_grad):
            return hidden
        # Autograd would add a weight's gradients from both ends of the model, which a pipeline has on different ranks.
        cut = hidden.detach().requires_grad_()
        cut.register_hook(partial(self._back_through_embedding, hidden))
        return cut.clone()

    def _back_through_embedding(self, hidden: Tensor, gradient: Tensor) -> None:
        self.runner._sums.in_embedding = True
        try:
            hidden.backward(gradient)
        finally:
            self.runner._sums.in_embedding = False

    def _check_sent(self, hidden: Any) -> None:
        stage = self.stage
        if stage and not stage.last and isinstance(hidden, Tensor) and hidden.dtype != stage.dtype:
            self.runner._objection = f"the hidden state is {hidden.dtype}, and a pipeline sends it as {stage.dtype}"


def _has_tied_weights(model: nn.Module) -> bool:
    return len(list(model.parameters())) < len(list(model.named_parameters(remove_duplicate=False)))


def _apart(value: Any) -> Any:
    """Give each tensor a node of its own, as FSDP does, and the strides that it has when it comes from another stage.

    Autograd then adds up a block's gradients for it before it adds any others.
    """
    if isinstance(value, Tensor) and value.requires_grad:
        value = value.contiguous().view_as(value)
        if value.requires_grad:
            value.register_hook(lambda gradient: None if gradient is None else gradient.contiguous())
    elif type(value) in (tuple, list):
        value = type(value)(map(_apart, value))
    elif type(value) is dict:
        value = {key: _apart(each) for key, each in value.items()} if any(map(_has_gradient, value.values())) else value
    elif dataclasses.is_dataclass(value) and _has_gradient(value):
        value = copy.copy(value)
        vars(value).update(_apart(vars(value)))
    return value


def _has_gradient(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return any(map(_has_gradient, value))
    if dataclasses.is_dataclass(value):
        return any(isinstance(each, Tensor) and each.requires_grad for each in getattr(value, "__dict__", {}).values())
    return isinstance(value, Tensor) and value.requires_grad


class Exactness(Callback):
    """Keeps the kernels repeatable, and says when a resume changes what the bits depend on."""

    name = "training.exact"

    def __init__(self, trainer: TrainState, runner: ExactRunner) -> None:
        config, dims = trainer.config, trainer.parallel_dims
        self.runner, self.kernels = runner, ExitStack()
        overlaps = config.parallelism.enable_async_tensor_parallel
        self.conditions = {
            "the unit that training.local_batch_size gives": runner.unit_rows,
            "training.mixed_precision_param": config.training.mixed_precision_param,
            "compile.enable": config.compile.enable,
            "compile.components": sorted(config.compile.components) if config.compile.enable else None,
            "parallelism.tensor_parallel_degree": dims.tp,
            "parallelism.enable_async_tensor_parallel": overlaps and dims.tp > 1 and dims.kind.is_accelerator,
            "parallelism.context_parallel_degree": dims.cp,
            "parallelism.expert_parallel_degree": dims.ep,
            "training.enable_cpu_offload": config.training.enable_cpu_offload and dims.kind.is_accelerator,
            "whether our C++ kernels are in use": runner.kernels is not nullcontext,
            "the device": device_name(dims.device),
            "torch's version": str(torch.__version__),
        }

    def on_train_start(self, trainer: TrainState) -> None:
        training, ranks = trainer.config.training, trainer.parallel_dims.size("batch")
        if differing := trainer.parallel_dims.disagreements(self.conditions):
            raise ConfigError(
                f"training.exact needs ranks that compute alike, and these differ in {' and '.join(differing)}; "
                "use hosts of one kind, with the same software"
            )
        if (units := -(-training.batch_size_at(trainer.step + 1) // self.runner.unit_rows)) % ranks:
            notice(
                f"training.exact deals whole units of {self.runner.unit_rows} samples. A batch has {units}, so "
                f"{-units % ranks} of the {ranks} data ranks work on padding in its last round. Make "
                f"training.global_batch_size a multiple of {self.runner.unit_rows * ranks}"
                f"{', or lower training.local_batch_size' if self.runner.unit_rows > 1 else ''}."
            )
        state: Any = getattr(trainer.dataloader, "state_dict", dict)()
        if ranks > 1 and not (isinstance(state, dict) and state.get("layout_independent")):
            raise ConfigError(
                "training.exact needs the same batches on any number of data ranks, and the state of the spec's "
                "dataloader does not say layout_independent; use the default loader, or one data rank"
            )

    def before_step(self, trainer: TrainState) -> None:
        if not self.runner.step:
            self.kernels.enter_context(repeatable(trainer.device))
            self.kernels.enter_context(compiling_for_one_thread())
        self.runner.step, self.runner.shift = trainer.step, 0

    def close(self) -> None:
        self.kernels.close()

    def state_dict(self) -> dict[str, Any]:
        return dict(self.conditions)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if changed := self.changes_since(state):
            notice(f"From here the bits will differ from an unbroken run's. Changed: {'; '.join(changed)}.")

    def changes_since(self, state: dict[str, Any]) -> list[str]:
        both = [(key, state.get(key), now) for key, now in self.conditions.items()]
        return [f"{key} from {old} to {now}" for key, old, now in both if old != now and None not in (old, now)]
