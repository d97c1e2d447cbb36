"""`training.exact` gives the same bits in every layout.

The global batch is cut into units of a fixed number of samples. Each unit is one microbatch, and takes the same way
through the model whichever rank and stage computes it. `parallel/exact.py` adds up their gradients in a fixed order.
"""

import copy
import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from torchtitan_like.callback import BatchResult, Callback, TrainState
from torchtitan_like.config import JobConfig
from torchtitan_like.console import notice
from torchtitan_like.errors import ConfigError
from torchtitan_like.model.fingerprint import checksum
from torchtitan_like.model.info import Absent, ModelInfo
from torchtitan_like.model.names import named_parameters, named_weights
from torchtitan_like.parallel.exact import OrderedSum, deal_rows
from torchtitan_like.parallel.rules import largest_batch, microbatch_rows
from torchtitan_like.protocols import IGNORE_INDEX, Batch
from torchtitan_like.runtime.device import DeviceKind, device_name, repeatable, seed_generators
from torchtitan_like.runtime.dims import ParallelDims
from torchtitan_like.runtime.threads import on_threads, usable_threads
from torchtitan_like.runtime.torch_private import is_real
from torchtitan_like.runtime.torch_private.compiler import compiling_for_one_thread
from torchtitan_like.seeding import derive_seed
from torchtitan_like.step.batches import NumberedRows, images_of, real_rows
from torchtitan_like.step.microbatch import Microbatch, MicrobatchResult, Readout
from torchtitan_like.step.objective.total import Objective
from torchtitan_like.step.runner import KernelContext, Runner
from torchtitan_like.step.split_model import SplitModel
from torchtitan_like.step.stage import Change, Stage, StageOutput

if TYPE_CHECKING:
    from torchtitan_like.step.teacher import RunningTeacher

FORWARD, BACKWARD, GRADIENT, SUMMED = range(4)
"""The phases of a step whose results an audit compares, in the order of cause and effect."""


def with_units_decided(config: JobConfig, kind: DeviceKind, separate_samples: bool) -> JobConfig:
    """Make the unit every layout's microbatch, and fix what else must not follow the launch."""
    config = config.model_copy(deep=True)
    training, recomputing = config.training, config.activation_checkpoint
    unit = min(training.local_batch_size, largest_batch(config))
    training.local_batch_size = microbatch_rows(unit, training.seq_len, kind, threads=1) if separate_samples else unit
    config.parallelism.pipeline_parallel_microbatch_size = training.local_batch_size
    if config.compile.enable is True and (recomputing.mode, recomputing.selective_ac_option) == ("selective", "op"):
        notice("With training.exact, compiled blocks are recomputed in full, since a part would compile to other code.")
        recomputing.mode = "full"
    return config


class Checksums:
    """Collects those of a step's intermediate results, in the steps that `faults.audit_every` checks."""

    def __init__(self, every: int | None, dims: ParallelDims) -> None:
        self.every, self._axes = every, (dims.index("pp"), dims.index("cp"), dims.index("tp"))
        self._sums: dict[tuple[Any, ...], Tensor] = {}

    def are_wanted(self, step: int) -> bool:
        return bool(self.every and step % self.every == 0)

    def add(self, place: tuple[Any, ...], unit: int, value: Tensor) -> None:
        """`place` is a phase and a position within it. No key depends on the data rank that computed the value."""
        key = (place, unit, *self._axes)
        self._sums[key] = checksum(value.detach()) + self._sums.get(key, 0)

    def take(self) -> dict[tuple[Any, ...], Tensor]:
        sums, self._sums = self._sums, {}
        return sums


class ExactRunner(Runner):
    def __init__(
        self,
        model: SplitModel,
        objective: Objective,
        config: JobConfig,
        rows: int,
        kernels: KernelContext,
        teachers: Mapping[str, "RunningTeacher"],
    ) -> None:
        training, dims = config.training, model.dims
        self.unit_rows = training.local_batch_size
        self._sums = OrderedSum(model.parts, dims)
        self._checksums = Checksums(config.faults.audit_every, dims)
        self._stages = [_ExactStage(stage, config, dims, self._sums, self._checksums) for stage in model.stages]
        super().__init__(dataclasses.replace(model, stages=self._stages), objective, config, rows, kernels, teachers)
        reshards_as_usual = config.parallelism.fsdp_reshard_after_forward == "default"
        self._casts_once = dims.world_size == 1 and reshards_as_usual and not training.enable_cpu_offload
        self._has_trained = False

    def accumulate(self, share: Batch, step: int, by_sample: bool = False, shift: int = 0) -> BatchResult:
        """With a `shift`, each unit goes to a data rank that many further on, which must not change the result."""
        before = {} if self._has_trained else {name: buffer.clone() for name, buffer in self._buffers().items()}
        result = self._accumulate(share, self._place(share, shift), step, by_sample)
        self._has_trained = True
        if objection := next(self._objections(before), None):
            raise ConfigError(f"training.exact cannot be used with this model: {objection}")
        return dataclasses.replace(result, checksums=self._checksums.take())

    def _objections(self, buffers_before: dict[str, Tensor]) -> Iterator[str]:
        """They are raised only after a step's passes, so that no rank is left waiting in the middle of one."""
        buffers = self._buffers() if buffers_before else {}
        for name, before in buffers_before.items():
            if is_real(before) and not torch.equal(buffers[name], before):
                yield f"the model changes {name} as it runs, which each rank would do in its own way"
        yield from (stage.objection for stage in self._stages if stage.objection)

    def _buffers(self) -> dict[str, Tensor]:
        parameters = named_parameters(self.parts)
        return {name: weight for name, weight in named_weights(self.parts).items() if name not in parameters}

    def _place(self, share: Batch, shift: int = 0) -> NumberedRows:
        """Deals out the units: unit j goes to data rank j + shift, modulo their number."""
        images = images_of(share[0])
        tensors = {key: x for key, x in share[0].items() if x is not images}
        inputs, labels = share = self._on_device((tensors, share[1]))
        is_used = real_rows(share) | real_rows(({}, labels))
        rows = -(-len(labels) // self.rows) * self.rows

        def dealt(x: Tensor, blank: int) -> Tensor:
            # All padding is made alike, since it goes through the same products as the samples.
            x = x.masked_fill(~is_used.view(-1, *[1] * (x.ndim - 1)), blank)
            x = deal_rows(x, self.unit_rows, shift, self.dims)
            return torch.cat([x, x.new_full((rows - len(x), *x.shape[1:]), blank)])

        ranks = self.dims.size("batch")
        first_unit = (self.dims.index("batch") - shift) % ranks
        units = [first_unit + turn * ranks for turn in range(rows // self.unit_rows)]
        numbers = [unit * self.unit_rows + row for unit in units for row in range(self.unit_rows)]
        own: dict[str, Any] = {key: dealt(x, 0) for key, x in inputs.items()}
        if images is not None:
            from torchtitan_like.step.images import dealt_images

            own["images"] = dealt_images(images, partial(dealt, blank=0), self.dims)
        return NumberedRows((own, dealt(labels, IGNORE_INDEX)), numbers)

    def _run(self, rows: Microbatch, readout: Readout, train: bool) -> list[MicrobatchResult]:
        if not train:
            return super()._run(rows, readout, train)
        units = [number // self.unit_rows for number in rows.samples[:: self.unit_rows]]
        shift = (self.dims.index("batch") - units[0]) % self.dims.size("batch")

        def add_checksum(name: str, turn: int, gradient: Tensor) -> None:
            self._checksums.add((GRADIENT, name), units[turn], gradient)

        watch = add_checksum if self._checksums.are_wanted(rows.step) else None
        with self._sums.summing(shift, len(units), watch), self._cast_once():
            return super()._run(rows, readout, train)

    @contextmanager
    def _cast_once(self) -> Iterator[None]:
        """In one process FSDP only casts the weights, and once a step will do. Autocast keeps such a copy too."""
        modules = self.model.sharded if self._casts_once else []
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


class _ExactStage(Stage):
    """Wraps a stage, so that a unit's pass is the same wherever a pipeline or FSDP may cut the model.

    The model's own `forward` runs its blocks, so only hooks can act between them.
    """

    def __init__(
        self, inner: Stage, config: JobConfig, dims: ParallelDims, sums: OrderedSum, checksums: Checksums
    ) -> None:
        super().__init__(inner.model, inner.first, inner.last, inner.dtype)
        self.inner, self.dims, self.sums, self.checksums = inner, dims, sums, checksums
        self.seed, self.unit_rows = config.training.seed, config.training.local_batch_size
        self.objection: str | None = None
        info = ModelInfo(self.model)
        self.layers = list(self.model.get_submodule(info.sharding.blocks).children()) if info.sharding else []
        """With those of other stages, so that every stage counts the same places where the model may be cut."""
        first_own = next((index for index, layer in enumerate(self.layers) if not isinstance(layer, Absent)), -1)
        self.depth = 2**30 if self.last else first_own
        """It sorts the stages of a pipeline in the order of the forward pass."""
        self.shares_weights = bool(info.later_blocks) or _has_tied_weights(self.model)
        for block in info.all_blocks.values():
            block.register_forward_pre_hook(lambda _, *given: _apart(given), with_kwargs=True, prepend=True)

    def run(
        self,
        microbatch: Microbatch,
        readout: Readout,
        received: Tensor | None = None,
        after_embedding: Change | None = None,
    ) -> StageOutput:
        if not microbatch.scales:  # Evaluation draws no random numbers, and has no gradients to add up.
            return self.inner.run(microbatch, readout, received)
        unit, cuts = microbatch.samples[0] // self.unit_rows, itertools.count()
        is_audited = self.checksums.are_wanted(microbatch.step)

        def reseed(place: str | int) -> None:
            within = self.dims.index("cp"), self.dims.index("tp")
            seed_generators(derive_seed(self.seed, "unit", microbatch.step, unit, *within, place), self.dims.device)

        def after_layer(layer: nn.Module, args: Any, output: Any) -> Any:
            reseed(next(cuts))
            self._check_precision(output)
            return _apart(output)

        def after_embed(hidden: Tensor) -> Tensor:
            reseed("embedded")
            self._check_precision(hidden)
            return self._cut_off(hidden) if self.shares_weights and hidden.requires_grad else hidden

        reseed("start" if self.first else "embedded")
        if is_audited and received is not None and received.requires_grad:
            received = received.view_as(received)
            received.register_hook(partial(self.checksums.add, (BACKWARD, -self.depth), unit))
        with ExitStack() as hooks:
            for layer in self.layers:
                hooks.enter_context(layer.register_forward_hook(after_layer))
            output = self.inner.run(microbatch, readout, received, after_embed if self.layers else None)
        if is_audited:
            self.checksums.add((FORWARD, self.depth), unit, output.tensor)
        return output

    def _cut_off(self, embedded: Tensor) -> Tensor:
        """Gives the embedding a backward pass of its own.

        Autograd would add up a shared weight's gradients from both ends of the model, which a pipeline cannot do.
        """

        def go_on(gradient: Tensor) -> None:
            with self.sums.in_embedding():
                embedded.backward(gradient)

        cut = embedded.detach().requires_grad_()
        cut.register_hook(go_on)
        return cut.clone()

    def _check_precision(self, hidden: Any) -> None:
        if not self.last and isinstance(hidden, Tensor) and hidden.dtype != self.dtype:
            self.objection = f"the hidden state is {hidden.dtype}, and a pipeline sends it as {self.dtype}"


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
        self._is_repeatable = False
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
                f"training.exact works in units of {self.runner.unit_rows} samples. A batch has {units}, so "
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
        if not self._is_repeatable:
            self.kernels.enter_context(repeatable(trainer.device))
            self.kernels.enter_context(compiling_for_one_thread())
            self._is_repeatable = True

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
