"""The training loop: fetch, accumulate, clip, step, then callbacks."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from typing import Any

from torchtitan_like import engine, hub
from torchtitan_like.callback import Callback, StepResult
from torchtitan_like.checkpoint import Checkpointer, RunFolder, settle_config
from torchtitan_like.config import JobConfig
from torchtitan_like.config.torchtitan import refuse_lacking
from torchtitan_like.engine.garbage import GarbageCollection
from torchtitan_like.errors import RunError
from torchtitan_like.faults import build_fault_callbacks
from torchtitan_like.metrics import Stopwatch, build_metrics_callbacks, build_metrics_processor
from torchtitan_like.parallel.expert import balancing_callbacks
from torchtitan_like.parallel.gradients import Gradients
from torchtitan_like.plugins import plugin_callbacks
from torchtitan_like.protocols import Batch
from torchtitan_like.runtime import world
from torchtitan_like.runtime.device import compute_dtype, seed_step
from torchtitan_like.runtime.dims import ParallelDims
from torchtitan_like.runtime.layouts import wanted_layout
from torchtitan_like.snapshot import Provenance, require_pinned
from torchtitan_like.step.batches import take_share
from torchtitan_like.step.validation import ValidationCallback
from torchtitan_like.train_spec import TrainSpec


class Trainer:
    """Builds the run that a config describes, resumes it if it has checkpoints, and trains it.

    `Trainer(config).train()` is all that a script needs, in one process or under torchrun.
    """

    def __init__(self, config: JobConfig, callbacks: Sequence[Callback] = (), spec: TrainSpec | None = None) -> None:
        self.stored_config = config.model_copy(deep=True)  # Without the plugins' changes, which a rerun makes again.
        self.step = 0  # Steps done; during a step, the number of that step.
        self.tokens = 0  # Tokens in those steps, over all ranks.
        self.stop_reason: str | None = None  # Set on all ranks alike, it ends the loop after the current step.
        self._resources, self._closed = ExitStack(), False
        try:
            draft = self._plan(spec)
            self._build(draft)
            self._attach(callbacks)
            loaded = self.checkpointer.restore(self) | hub.import_weights(self)
            engine.fill_weights(draft, self.model_parts, self.device, loaded)
        except BaseException:
            self.close()
            raise

    def train(self) -> None:
        """Run the remaining steps, then release everything."""
        if self._closed:
            raise RunError("this Trainer has ended; build a new one, which resumes from the run's last checkpoint")
        with closing(self):
            self.call("on_train_start")
            batches = iter(self.dataloader)
            while self.step < self.config.training.steps and self.stop_reason is None:
                self.step += 1
                self.call("before_step")
                result = self.train_step(batches)
                self.call("after_step", result)
            self.call("on_train_end")

    def train_step(self, batches: Iterator[Batch]) -> StepResult:
        training = self.config.training
        batch_size = training.batch_size_at(self.step)
        seed_step(training.seed, self.step, self.parallel_dims.rank, self.device)

        with self.stopwatch("data"):
            share = take_share(batches, batch_size, self.parallel_dims.size("batch"))
        with self.stopwatch("compute"):
            loss, max_rank_loss = self.runner.accumulate(share)
            self.gradients.finish()
            lr = float(next(iter(self.optimizers)).param_groups[0]["lr"])
            result = StepResult(loss, self.gradients.norm(), max_rank_loss, lr)
            self.call("before_update", result)
        with self.stopwatch("optimizer"):
            if not result.skipped:
                self.gradients.clip(result.grad_norm, training.max_norm)
                self.optimizers.step()
            self.lr_schedulers.step()
            self.optimizers.zero_grad()

        self.tokens += batch_size * training.seq_len
        return result

    def call(self, hook: str, *arguments: Any) -> None:
        """Run one hook of every callback."""
        for callback in self.callbacks:
            getattr(callback, hook)(self, *arguments)

    def close(self) -> None:
        """Release the run's folder, files and threads. `train` does so itself."""
        self._closed = True
        self._resources.close()

    def _plan(self, spec: TrainSpec | None) -> engine.UnsplitModel:
        """Settle and check everything that needs no other rank, so that a mistake keeps none waiting."""
        refuse_lacking(self.stored_config)
        require_pinned(self.stored_config)
        layout = wanted_layout(self.stored_config.parallelism, world.size())
        self.parallel_dims = ParallelDims(**layout._asdict(), rank=world.rank())
        settle_config(self.stored_config, self.parallel_dims.size("batch"))
        draft = engine.draft_model(self.stored_config, spec)
        self.config, self.spec, self.plugins = draft.config, draft.spec, draft.plugins
        self.tokenizer, self.model_args = draft.tokenizer, draft.model_args
        self.blueprint = draft.blueprint  # Unsplit, on the meta device.
        self.config.training.settle(self.parallel_dims.size("batch"))  # A plugin may have given the length in tokens.
        engine.check_settings(self.spec, self.blueprint, self.config)
        engine.layout_rules(self.spec, self.blueprint, self.model_args, self.config).check(layout, world.size())
        hub.check_import(self.config, self.spec, self.model_args, self.blueprint)
        return draft

    def _build(self, draft: engine.UnsplitModel) -> None:
        """Join the other ranks and build each part of the run through the spec."""
        config, spec, dims = self.config, self.spec, self.parallel_dims
        self.device = world.join(config)
        dims.connect(self.device, compute_dtype(config.training.mixed_precision_param, self.device))
        self.run_folder = RunFolder(config, dims)
        self._resources.callback(self.run_folder.close)

        for_data = engine.with_vocabulary(config, self.model_args)
        self.dataloader = spec.build_dataloader_fn(
            dp_world_size=dims.size("batch"), dp_rank=dims.index("batch"), tokenizer=self.tokenizer, job_config=for_data
        )
        world.wait_for_all()  # Preparing data may take longer than any collective would wait.

        self.runner = engine.build_runner(draft, dims)
        self.model_parts = self.runner.parts
        self.gradients = Gradients(self.model_parts, self.blueprint, dims)
        self.optimizers = spec.build_optimizers_fn(self.model_parts, config.optimizer, dims)
        self.lr_schedulers = spec.build_lr_schedulers_fn(self.optimizers, config.lr_scheduler, config.training.steps)

        self.stopwatch = Stopwatch(self.device)
        self.metrics = (spec.build_metrics_processor_fn or build_metrics_processor)(config, dims, self.model_args)
        self._resources.callback(self.metrics.close)
        self.validator = engine.build_validator(spec, for_data, self.tokenizer, self.runner, self.metrics)
        world.wait_for_all()

    def _attach(self, own_callbacks: Sequence[Callback]) -> None:
        """Guards come first, so that others see a skipped step; the checkpoint last, so that it saves their state."""
        self.checkpointer = Checkpointer(self.config, self.parallel_dims)
        self.callbacks: list[Callback] = [
            *build_fault_callbacks(self.config),
            *balancing_callbacks(self.blueprint),
            Provenance(),
            *plugin_callbacks(self.plugins, self),
            *own_callbacks,
            *build_metrics_callbacks(self.config),
            *([ValidationCallback(self.validator)] if self.validator else []),
            GarbageCollection(self.config.training.gc_freq),
            self.checkpointer,
        ]
        for callback in self.callbacks:
            self._resources.callback(callback.close)
