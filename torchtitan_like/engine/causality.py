"""Tests on a real batch that no token is predicted from itself or a later one, where the probes could not show that."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from torchtitan_like.engine.unsplit import UnsplitModel
from torchtitan_like.errors import ConfigError
from torchtitan_like.model.names import whole
from torchtitan_like.model.traits import FAULTS
from torchtitan_like.protocols import IGNORE_INDEX, Batch
from torchtitan_like.runtime.device import seeded
from torchtitan_like.step.microbatch import Microbatch, MicrobatchResult
from torchtitan_like.step.objective.terms import MAIN, LastStage
from torchtitan_like.step.runner import Runner


def check_causality(batch: Batch, run: UnsplitModel, runner: Runner) -> None:
    """Refuses a model that sees later tokens, if the labels are the next tokens. All ranks call this together."""
    if _on_any_rank(not _has_next_tokens(batch), runner):
        return
    # A real leak shows at both cuts, unlike a tie between experts that rounding decided.
    if all(_on_any_rank(_sees_past(cut, batch, run, runner), runner) for cut in (1 / 3, 3 / 5)):
        raise ConfigError(f"model.name = {run.config.model.name!r}: {FAULTS['causal'].format(run.probes.info.name)}")


def _on_any_rank(holds: bool, runner: Runner) -> bool:
    return bool(runner.dims.all_reduce(torch.tensor(int(holds), device=runner.dims.device), "world"))


def _has_next_tokens(batch: Batch) -> bool:
    tokens, labels = batch[0]["input"], batch[1]
    if tokens.shape != labels.shape or tokens.ndim != 2 or tokens.is_floating_point():
        return False
    return bool(((labels[:, :-1] == tokens[:, 1:]) | (labels[:, :-1] == IGNORE_INDEX)).all())


def _sees_past(cut: float, batch: Batch, run: UnsplitModel, runner: Runner) -> bool:
    """Whether changing the end of a row changes the prediction just before it. `cut` is the share that stays.

    Only trained tokens change, since a model may read a prompt in both directions, and an image needs its placeholder.
    """
    inputs, labels = batch
    is_trained = labels != IGNORE_INDEX
    is_late = is_trained & (is_trained.cumsum(1) > cut * is_trained.sum(1, keepdim=True))
    watched = labels.where(is_late & (is_late.cumsum(1) == 1), IGNORE_INDEX)
    tokens, is_changed = inputs["input"], is_late.roll(1, dims=1)
    is_changed[:, 0] = False
    altered = tokens
    if is_trained.any():
        lowest, highest = labels[is_trained].aminmax()
        altered = torch.where(is_changed, torch.where(tokens == lowest, highest, lowest), tokens).to(tokens.dtype)

    if run.probes.info.takes("sample_weights"):  # As in training.
        inputs = inputs | {"sample_weights": is_trained / is_trained.sum().clamp(min=1)}
    is_tokenwise = "head" not in runner.objective.unchunked
    before, after = _Outputs(is_tokenwise), _Outputs(is_tokenwise)
    for ids, readout in ((tokens, before), (altered, after)):
        with seeded(0, runner.dims.device):
            runner.read_out((inputs | {"input": ids}, watched), readout)
    is_coarse = any(plugin.depends_on_layout for plugin in run.plugins)  # Float8 scales by the whole batch.
    tolerance = 0.3 if is_coarse else max(1e-4, 4 * torch.finfo(runner.dims.compute_dtype).eps)
    pairs = zip(before.found, after.found, strict=True)
    return any((one - other).norm() > tolerance * one.norm() for one, other in pairs)


@dataclass
class _Outputs:
    """The `Readout` that keeps the model's predictions at the positions that have a label, at most one in a row."""

    has_tokenwise_head: bool
    found: list[Tensor] = field(default_factory=list)

    def of_hidden(self, last: LastStage, microbatch: Microbatch) -> MicrobatchResult:
        hidden, labels = last.split.gather(last.hidden[MAIN]), microbatch.labels[MAIN]
        if self.has_tokenwise_head:  # The logits of all positions might not fit in memory.
            rows = torch.arange(len(labels), device=labels.device)[:, None]
            places = (labels != IGNORE_INDEX).int().argmax(1, keepdim=True)
            hidden, microbatch = hidden[rows, places], replace(microbatch, labels={MAIN: labels[rows, places]})
        return self.of_predictions(last.head(hidden), microbatch)

    def of_predictions(self, predictions: Tensor, microbatch: Microbatch) -> MicrobatchResult:
        is_watched = microbatch.labels[MAIN] != IGNORE_INDEX
        tensors = [whole(x) for x in tree_leaves(predictions) if isinstance(x, Tensor)]
        tensors += [x.unflatten(0, is_watched.shape) for x in tensors if x.shape[:1] == (is_watched.numel(),)]
        by_token = next((x for x in tensors if x.shape[:2] == is_watched.shape), None)
        if by_token is None:
            raise ConfigError(
                "the model's predictions are not [rows, positions, ...], so nothing shows that no token sees later "
                "ones; if that is so, declare `traits = Traits(causal=True)`"
            )
        self.found.append(by_token[is_watched].float())
        return MicrobatchResult(by_token.new_zeros((), dtype=torch.float32))
