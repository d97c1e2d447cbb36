"""The training loop: fetch, accumulate, clip, step, then callbacks."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from typing import Any

from torchtitan_like import engine
from torchtitan_like.callback import Callback, StepResult
from torchtitan_like.config import JobConfig
from torchtitan_like.errors import RunError
from torchtitan_like.protocols import Batch
from torchtitan_like.train_spec import TrainSpec


class Trainer:
    """Builds the run that a config describes, resumes it if it has checkpoints, and trains it.

    `Trainer(config).train()` is all that a script needs, in one process or under torchrun. A `dataset` of
    token ids, from torch or `datasets`, takes the place of the config's training data.
    """

    def __init__(
        self, config: JobConfig, callbacks: Sequence[Callback] = (), spec: TrainSpec | None = None, dataset: Any = None
    ) -> None:
        engine.require_pinned(config)
        # This comes before the ranks meet, so that a mistake in the config leaves none of them waiting.
        self._run = run = engine.resolve(config, engine.world.size(), spec, trains_here=True)
        self.spec = run.spec if dataset is None else engine.with_dataset(run, dataset)
        self.config, self.stored_config, self.plugins = run.config, run.stored_config, run.plugins
        self.tokenizer, self.model_args, self.blueprint = run.tokenizer, run.model_args, run.blueprint
        self.step = 0  # Steps done; during a step, the number of that step.
        self.tokens = 0  # Tokens in those steps, over all ranks.
        self.stop_reason: str | None = None  # Set on all ranks alike, it ends the loop after the current step.
        self._resources, self._closed = ExitStack(), False
        try:
            self._build(run)
            self._attach(callbacks)
            loaded = self.checkpointer.restore(self) | engine.import_weights(self)
            engine.fill_weights(run, self.model_parts, self.device, loaded)  # Those that were not loaded.
            engine.follow_weights(run, self.model_parts, self.parallel_dims, self.optimizer_state)
        except BaseException:
            self.close()
            raise

    def train(self) -> None:
        """Run the remaining steps, then release everything."""
        if self._closed:
            raise RunError("this Trainer has ended; build a new one, which resumes from the run's last checkpoint")
        with closing(self):
            self.call("on_train_start")
            batches = self.batches()
            while self.step < self.config.training.steps and self.stop_reason is None:
                self.step += 1
                self.call("before_step")
                result = self.train_step(batches)
                self.call("after_step", result)
            self.call("on_train_end")

    def batches(self) -> Iterator[Batch]:
        return engine.checked_batches(self.dataloader, self._run, self.runner)

    def train_step(self, batches: Iterator[Batch]) -> StepResult:
        training = self.config.training
        batch_size = training.batch_size_at(self.step)
        engine.seed_step(training.seed, self.step, self.parallel_dims.rank, self.device)

        with self.stopwatch("data"):
            share = engine.take_share(batches, batch_size, self.parallel_dims.size("batch"))
        with self.stopwatch("compute"):
            losses = self.runner.accumulate(share, self.step, by_sample=engine.logs_by_source(self))
            self.gradients.finish()
            lr = float(next(iter(self.optimizers)).param_groups[0]["lr"])
            result = StepResult.of(losses, self.gradients.norm(), lr)
            self.call("before_update", result)
        with self.stopwatch("optimizer"):
            if not result.skipped:
                self.gradients.clip(result.nearest_norm(), training.max_norm)
                self.optimizers.step()
            self.lr_schedulers.step()
            self.optimizers.zero_grad()

        self.tokens += batch_size * training.seq_len_at(self.step)
        return result

    def call(self, hook: str, *arguments: Any) -> None:
        """Run one hook of every callback."""
        for callback in self.callbacks:
            getattr(callback, hook)(self, *arguments)

    def close(self) -> None:
        """Release the run's folder, files and threads. `train` does so itself."""
        self._closed = True
        self._resources.close()

    def _build(self, run: engine.ResolvedRun) -> None:
        """Join the other ranks and build each part of the run through the spec."""
        config, spec = self.config, self.spec
        engine.warm_up(run)
        self.parallel_dims = dims = engine.join(config, run.layout)
        self.device, self.run_folder = dims.device, engine.RunFolder(config, dims)
        self._resources.callback(self.run_folder.close)

        self.dataloader = spec.build_dataloader_fn(
            dp_world_size=dims.size("batch"), dp_rank=dims.index("batch"), tokenizer=self.tokenizer, job_config=config
        )
        engine.check_loader(run, self.dataloader)
        engine.world.wait_for_all()  # Preparing data may take longer than any collective would wait.

        self.runner = engine.build_runner(run, dims)
        self.model_parts = self.runner.parts
        self.gradients = engine.Gradients(self.model_parts, self.blueprint, dims)
        traits = engine.try_optimizers(run, self.model_parts, dims)
        self.optimizers = engine.build_optimizers(run, self.model_parts, dims)
        self.lr_schedulers = spec.build_lr_schedulers_fn(self.optimizers, config.lr_scheduler, config.training.steps)
        self.optimizer_state = engine.OptimizerState(self.optimizers, self.model_parts, traits)

        self.stopwatch = engine.Stopwatch(self.device)
        self.metrics = (spec.build_metrics_processor_fn or engine.build_metrics_processor)(config, dims, run.model_args)
        self._resources.callback(self.metrics.close)
        self.validator = engine.build_validator(spec, config, self.tokenizer, self.runner, self.metrics)
        engine.check_validation(config, self.dataloader, self.validator)
        engine.world.wait_for_all()

    def _attach(self, own_callbacks: Sequence[Callback]) -> None:
        """Build the callbacks. The checkpointer comes last, so that it saves the others' state."""
        self.checkpointer = engine.Checkpointer(self.config, self.parallel_dims)
        self.callbacks = [*engine.build_callbacks(self, self.plugins, own_callbacks, self.validator), self.checkpointer]
        for callback in self.callbacks:
            self._resources.callback(callback.close)
