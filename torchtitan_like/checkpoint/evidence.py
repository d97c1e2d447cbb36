"""`bad_steps.jsonl`: for each bad step, where in the model and in the data to look.

A line has `step`, `problem`, `skipped` and `version`. `first_non_finite` is the embedding, a block or the head, or if
the forward pass was finite, the last parameter whose gradient is not. `gradients` and `samples` have the five with the
largest norm and loss. A spec's own loss gives only sums, so for `samples` a skipped batch goes through the model again.
"""

import math
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torchtitan_like.callback import StepResult, TrainState
from torchtitan_like.console import Dispensable
from torchtitan_like.metrics.norms import squared_norms
from torchtitan_like.metrics.records import as_line
from torchtitan_like.metrics.samples import losses_by_sample
from torchtitan_like.model.info import ModelInfo, hidden_of
from torchtitan_like.model.names import local
from torchtitan_like.protocols import TracesSamples

FILE_NAME = "bad_steps.jsonl"
_MOST = 5


class Evidence:
    """Every step leaves a sum of each block's output on the device. Only a bad step reads them."""

    def __init__(self) -> None:
        self._places: list[str] = []
        self._sums: dict[int, list[Tensor]] = defaultdict(list)
        self._hooks = ExitStack()
        self._guard = Dispensable(f"Writing {FILE_NAME}")

    def attach(self, trainer: TrainState) -> None:
        self._places = ["the embedding", *ModelInfo(trainer.blueprint).blocks]
        for part in trainer.model_parts:
            for name, block in ModelInfo(part).blocks.items():
                if name in self._places:
                    self._hooks.enter_context(
                        block.register_forward_hook(partial(self._note, self._places.index(name)))
                    )

    def detach(self) -> None:
        self._hooks.close()

    def clear(self) -> None:
        self._sums.clear()

    def _note(self, place: int, block: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        if block.training and not torch.compiler.is_compiling():
            seen = {place: hidden_of(output)}
            if place == 1:  # The first block's input is the embedding's output.
                seen[0] = hidden_of(inputs)
            for at, hidden in seen.items():
                if hidden is not None:
                    self._sums[at].append(
                        local(hidden.detach()).sum(dtype=torch.promote_types(hidden.dtype, torch.bfloat16))
                    )

    def record(self, trainer: TrainState, result: StepResult, problem: str) -> str:
        """All ranks call it together, before the gradients are clipped. Returns a sentence that sums it up."""
        norms = {name: math.sqrt(each) for name, each in squared_norms(trainer, lambda p: p.grad).items()}
        layer = self._first_non_finite(trainer, result, norms)
        # The backward pass spreads what is not finite towards the input, so the last such parameter is the nearest.
        largest = sorted(norms, key=lambda name: _badness(norms[name]))[::-1][:_MOST]
        samples = losses_by_sample(trainer, result)
        samples = sorted(samples, key=lambda sample: _badness(sample.loss), reverse=True)[:_MOST]
        path, loader = Path(trainer.config.job.dump_folder, FILE_NAME), trainer.dataloader
        if trainer.parallel_dims.rank == 0:
            with self._guard:
                origin = loader.origin_of if isinstance(loader, TracesSamples) else lambda index: {}
                record = {
                    "step": trainer.step,
                    "problem": problem,
                    "skipped": result.skipped,
                    "first_non_finite": layer,
                    "gradients": {name: norms[name] for name in largest},
                    "samples": [{"sample": each.number, "loss": each.loss, **origin(each.place)} for each in samples],
                }
                _append_once(path, as_line(record))
        where = (
            f"The first value that is not finite is in {layer}" if layer else f"{largest[0]} has the largest gradient"
        )
        return f"{where}; see {path}"

    def _first_non_finite(self, trainer: TrainState, result: StepResult, norms: dict[str, float]) -> str | None:
        non_finite = torch.zeros(len(self._places), device=trainer.device)
        for place, sums in self._sums.items():
            non_finite[place] = ~torch.stack(sums).isfinite().all()
        flags = trainer.parallel_dims.all_reduce(non_finite, "world").tolist()
        found = [place for place, flag in zip(self._places, flags, strict=True) if flag]
        found += [] if math.isfinite(result.loss) else ["the head or the loss"]
        found += [f"the gradient of {name}" for name in reversed(norms) if not math.isfinite(norms[name])]
        return next(iter(found), None)


def _badness(value: float) -> float:
    return math.inf if math.isnan(value) else value


def _append_once(path: Path, line: bytes) -> None:
    """Append a line unless it is there already, as when a step is redone. A rollback does not cut this file."""
    with path.open("a+b") as file:
        file.seek(max(0, file.tell() - 2**20))
        if line not in (before := file.read(2**20)):
            is_torn = before and not before.endswith(b"\n")
            file.write(b"\n" + line if is_torn else line)
