"""Each layer's norms, update, activations and attention logits, in the metrics of every logged step."""

import math
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torchtitan_like.callback import Callback, StepResult, TrainState
from torchtitan_like.config.section import Section
from torchtitan_like.metrics.norms import squared_norms
from torchtitan_like.model.ends import tensor_split_of
from torchtitan_like.model.info import blocks_of, hidden_of
from torchtitan_like.model.logits import LogitProbe
from torchtitan_like.model.names import local, named_parameters, plain_name
from torchtitan_like.plugins.contract import Plugin


class WatchSettings(Section):
    per: Literal["layer", "parameter"] = "layer"
    """Log norms and updates for each layer or each parameter. A layer is a block, or a module outside the blocks."""


class Watch(Plugin):
    """Logs each layer's norms, update, activations and attention logits."""

    name = "watch"
    order = 50

    def __init__(self, configurations: dict[str, Any]) -> None:
        super().__init__(configurations)
        self.settings = self.read_table("watch", WatchSettings)

    def callbacks(self, trainer: TrainState) -> list[Callback]:
        return [Norms(trainer.blueprint, self.settings.per), Activations()]


class Norms(Callback):
    """Of the weights that a step used, of their gradients before clipping, and of the update over the weights."""

    def __init__(self, blueprint: nn.Module, per: str) -> None:
        self.planned, blocks = dict(blueprint.named_parameters()), list(blocks_of(blueprint))
        self.groups = {name: name if per == "parameter" else _layer(name, blocks) for name in self.planned}
        self._before: dict[Tensor, Tensor] | None = None

    def before_update(self, trainer: TrainState, result: StepResult) -> None:
        if trainer.metrics.should_log(trainer.step) or result.skipped:
            weights = squared_norms(trainer, lambda parameter: parameter)
            result.metrics |= self._by_group("weight_norm", weights, trained=False)
            result.metrics |= self._by_group("grad_norm", squared_norms(trainer, lambda parameter: parameter.grad))
            self._weights = self._by_group("update_ratio", weights)
            trained = [p for p in named_parameters(trainer.model_parts).values() if p.requires_grad]
            self._before = {parameter: local(parameter.detach()).clone() for parameter in trained}

    def after_step(self, trainer: TrainState, result: StepResult) -> None:
        before, self._before = self._before, None
        if before is not None:
            changes = squared_norms(trainer, lambda p: before.pop(p).sub_(local(p.detach())) if p in before else None)
            updates = self._by_group("update_ratio", changes)
            result.metrics |= {key: size / self._weights[key] for key, size in updates.items() if self._weights[key]}

    def _by_group(self, kind: str, squares: dict[str, float], trained: bool = True) -> dict[str, float]:
        totals: dict[str, float] = defaultdict(float)
        for name, parameter in self.planned.items():
            if parameter.requires_grad or not trained:
                totals[f"{kind}/{self.groups[name]}"] += squares[name]
        return {key: _root(total) for key, total in totals.items()}


class Activations(Callback):
    """Of each block's output, over the global batch. Its hooks exist only during a logged step."""

    def __init__(self) -> None:
        self._hooks, self._logits, self._names = ExitStack(), LogitProbe(), list[str]()

    def before_step(self, trainer: TrainState) -> None:
        self._names = list(blocks_of(trainer.blueprint)) if trainer.metrics.should_log(trainer.step) else []
        if not self._names:
            return
        self._sums = torch.zeros(len(self._names), 2, dtype=torch.float64, device=trainer.device)
        self._peaks = torch.full((len(self._names), 2), -math.inf, device=trainer.device)
        self._real: Tensor | None = None
        self._real_queries: Tensor | None = None
        for part in trainer.model_parts:
            self._hooks.enter_context(part.register_forward_pre_hook(self._note_padding, with_kwargs=True))
            self._logits.attach(part, self._hooks)
            for name, block in blocks_of(part).items():
                if plain_name(name) in self._names:
                    measure = partial(self._measure, self._names.index(plain_name(name)))
                    self._hooks.enter_context(block.register_forward_hook(measure, with_kwargs=True, prepend=True))

    def _note_padding(self, part: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self._real = None if kwargs.get("sample_weights") is None else kwargs["sample_weights"] != 0
        self._real_queries = self._real
        if self._real is not None:  # Attention has all of tensor parallel's slices.
            self._real_queries = tensor_split_of(part).gather(kwargs["sample_weights"]) != 0

    def _measure(self, row: int, block: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        """Runs before FSDP's hook, which lets go of the block's weights."""
        if torch.compiler.is_compiling() or not block.training or (hidden := hidden_of(output)) is None:
            return
        hidden = _of_real_tokens(local(hidden.detach()), self._real)
        if hidden.numel():
            self._sums[row, 0] += torch.linalg.vector_norm(hidden, dim=-1, dtype=torch.float32).double().square().sum()
            self._sums[row, 1] += hidden.numel()
            self._peaks[row, 0] = self._peaks[row, 0].maximum(hidden.abs().amax())
        if (logits := self._logits.largest(block, args, kwargs)) is not None:
            logits = _of_real_tokens(logits, self._real_queries).flatten()
            self._peaks[row, 1] = torch.cat([logits, self._peaks[row, 1:]]).amax()

    def before_update(self, trainer: TrainState, result: StepResult) -> None:
        self.close()
        if not self._names:
            return
        sums = trainer.parallel_dims.all_reduce(self._sums, "world").tolist()
        self._peaks.nan_to_num_(math.inf, math.inf, -math.inf)  # A maximum over ranks may drop a NaN.
        peaks = trainer.parallel_dims.all_reduce(self._peaks, "world", op=dist.ReduceOp.MAX).tolist()
        for name, (squares, count), (largest, logit) in zip(self._names, sums, peaks, strict=True):
            if count:
                result.metrics[f"activation_rms/{name}"] = _root(squares / count)
                result.metrics[f"activation_max/{name}"] = largest
            if logit > -math.inf:
                result.metrics[f"attention_logit_max/{name}"] = logit

    def close(self) -> None:
        self._hooks.close()


def _of_real_tokens(x: Tensor, real: Tensor | None) -> Tensor:
    return x if real is None or real.shape != x.shape[:2] else x[real]


def _root(squares: float) -> float:
    """To float32's digits. The last of a float64 sum follow the order of its terms, and so the layout."""
    return torch.tensor(math.sqrt(squares), dtype=torch.float32, device="cpu").item()


def _layer(name: str, blocks: list[str]) -> str:
    return next((block for block in blocks if name.startswith(f"{block}.")), name.rpartition(".")[0] or name)
