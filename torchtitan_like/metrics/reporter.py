"""The callback that measures speed, memory and time between logged steps, and feeds `trainer.metrics`."""

import time
from functools import cache, partial
from typing import Any

import torch

from torchtitan_like.callback import Callback, StepResult, TrainState
from torchtitan_like.console import Dispensable, notice
from torchtitan_like.metrics.memory import peak_memory
from torchtitan_like.metrics.peak import peak_flops
from torchtitan_like.metrics.processor import MetricsLogger, log_figures
from torchtitan_like.metrics.samples import losses_by_source
from torchtitan_like.metrics.stragglers import Stragglers
from torchtitan_like.model.fingerprint import Fingerprint
from torchtitan_like.model.flops import count_parameters, needed_flops
from torchtitan_like.model.info import blocks_of, image_encoder_of

SECTIONS = ("data", "compute", "optimizer", "checkpoint", "validation")


class Reporter(Callback):
    name = "Reporter"

    def __init__(self) -> None:
        self._logger: MetricsLogger | None = None  # A spec's own processor has only the protocol's methods.
        self._flops: int | None = None  # So far, in the whole job.
        self._guard = Dispensable("The spec's metrics processor")

    def on_train_start(self, trainer: TrainState) -> None:
        training = trainer.config.training
        if trainer.step >= training.steps:
            return
        self._per_token = cache(partial(needed_flops, trainer.blueprint, trainer.model_args))
        if self._flops is None:
            self._flops = trainer.tokens * self._per_token(training.seq_len)
        total, active = count_parameters(trainer.blueprint)
        self._size = {"parameters": total, "active_parameters": active}
        whole = self._flops + self._cost(trainer, trainer.step, training.steps)
        cost = f"{whole:.3g} FLOPs" + (", and more for its images" if image_encoder_of(trainer.blueprint) else "")
        notice(f"{total:,} parameters{f' ({active:,} active)' * (active < total)}; the run takes {cost}.")
        self._peak_flops = peak_flops(trainer.device, trainer.parallel_dims.compute_dtype)
        self._fingerprint = Fingerprint(trainer.model_parts, trainer.blueprint, trainer.parallel_dims)
        if trainer.parallel_dims.world_size > 1:
            for part in trainer.model_parts:
                for block in blocks_of(part).values():
                    trainer.stopwatch.watch(block, "blocks")
        self._stragglers = Stragglers(trainer.parallel_dims)
        self._open(trainer)

    def _open(self, trainer: TrainState) -> None:
        if isinstance(trainer.metrics, MetricsLogger):
            self._logger = trainer.metrics
            self._logger.open(trainer.step)
        trainer.stopwatch.take()
        self._since = (trainer.step, trainer.tokens, self._flops or 0, time.perf_counter())

    def after_step(self, trainer: TrainState, result: StepResult) -> None:
        self._flops = (self._flops or 0) + self._cost(trainer, trainer.step - 1, trainer.step)
        if result.batch and result.batch.pixel_values:
            from torchtitan_like.model.image_cost import image_cost

            self._flops += image_cost(trainer.blueprint).flops_of(result.batch.pixel_values)
        if self._logger:
            self._logger.display.advance(trainer.step)
        if trainer.metrics.should_log(trainer.step) or result.skipped:
            losses = float(result.loss), float(result.max_rank_loss), float(result.grad_norm)
            totals = {"tokens": trainer.tokens, "flops": float(self._flops), **self._size}
            extra = {"lr": result.lr, **totals, "fingerprint": self._fingerprint()}
            extra |= {**self._measure(trainer), **result.logged_terms(), **result.metrics}
            extra |= losses_by_source(trainer, result)
            with self._guard:
                trainer.metrics.log(trainer.step, *losses, extra_metrics=extra)
        elif result.metrics.keys() - result.routine:
            log_figures(trainer, result.metrics)

    def on_checkpoint(self, trainer: TrainState) -> None:
        if self._logger:
            self._logger.flush()

    def on_rollback(self, trainer: TrainState) -> None:
        self._open(trainer)

    def on_train_end(self, trainer: TrainState) -> None:
        if self._logger:
            self._logger.display.hide_bar()

    def state_dict(self) -> dict[str, Any]:
        return {} if self._flops is None else {"flops": self._flops}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._flops = state["flops"]

    def _cost(self, trainer: TrainState, after: int, until: int) -> int:
        training = trainer.config.training
        return training.cost_after(until, self._per_token) - training.cost_after(after, self._per_token)

    def _measure(self, trainer: TrainState) -> dict[str, float]:
        """Means since the last logged step. Validation does not count against the speed."""
        seconds = trainer.stopwatch.take()
        before, self._since = self._since, (trainer.step, trainer.tokens, self._flops or 0, time.perf_counter())
        steps, tokens, work, elapsed = (now - then for now, then in zip(self._since, before, strict=True))
        elapsed -= seconds["validation"]
        flops = work / elapsed / trainer.parallel_dims.world_size
        self._peak_flops = max(self._peak_flops, flops)  # The run is a measurement too.
        return {
            "tokens_per_second": tokens / elapsed,
            "tflops": flops / 1e12,
            "mfu": flops / self._peak_flops,
            "step_seconds": elapsed / steps,
            **{f"{section}_seconds": seconds[section] / steps for section in SECTIONS},
            **self._compare_ranks(trainer, seconds["data"] + seconds["blocks"] + seconds["optimizer"], elapsed),
        }

    def _compare_ranks(self, trainer: TrainState, own_seconds: float, elapsed: float) -> dict[str, float]:
        """The highest memory of any rank, and the slowest by the time in which it waited for no other."""
        dims = trainer.parallel_dims
        table = torch.zeros(dims.world_size, 4, dtype=torch.float64)
        table[dims.rank] = table.new_tensor([*peak_memory(trainer.device), own_seconds, elapsed])
        used, reserved, seconds, whole = dims.all_reduce(table.to(trainer.device), "world").cpu().T
        figures: dict[str, float] = {"peak_memory_bytes": int(used.max()), "reserved_memory_bytes": int(reserved.max())}
        if dims.world_size > 1:
            self._stragglers.note(seconds.contiguous(), float(whole.median()))
            figures |= {
                "slowest_rank": int(seconds.argmax()),
                "slowest_rank_ratio": float(seconds.max() / seconds.median()),
            }
        return figures
