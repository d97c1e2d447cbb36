"""`Runner` takes one data rank's share of a batch through the model, for training, validation and scoring."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from torchtitan_like.callback import BatchResult, SampleLosses
from torchtitan_like.config import JobConfig
from torchtitan_like.console import notice
from torchtitan_like.errors import ConfigError
from torchtitan_like.model.info import ModelInfo, is_causal
from torchtitan_like.nn import BatchTotal
from torchtitan_like.nn.sequence import SequenceSplit
from torchtitan_like.protocols import IGNORE_INDEX, Batch, Pair, Score
from torchtitan_like.step.batches import (
    LOSS_KEYS,
    NumberedRows,
    denominator,
    each_tensor,
    images_of,
    pad_rows,
    real_tokens,
    sample_counts,
    with_padding_apart,
    without_padding,
)
from torchtitan_like.step.microbatch import Microbatch, MicrobatchResult, Readout
from torchtitan_like.step.objective.losses import CrossEntropy
from torchtitan_like.step.objective.terms import MAIN
from torchtitan_like.step.objective.total import Objective
from torchtitan_like.step.split_model import SplitModel

if TYPE_CHECKING:
    from torchtitan_like.step.images import EncoderGradients
    from torchtitan_like.step.teacher import RunningTeacher

KernelContext = Callable[[], AbstractContextManager[None]]


class Runner:
    """Takes a share through the model, and adds up the results over the ranks. All ranks call its methods together.

    The whole share first becomes one `Microbatch`, here called `rows`. `_run` then cuts that into passes.
    """

    def __init__(
        self,
        model: SplitModel,
        objective: Objective,
        config: JobConfig,
        rows: int,
        kernels: KernelContext,
        teachers: Mapping[str, "RunningTeacher"],
    ) -> None:
        self.model, self.objective = model, objective
        self.rows = rows
        """How many samples one pass takes: one microbatch, or all that a pipeline's schedule has at once."""
        self.kernels = kernels
        """Every pass runs inside this context."""
        self.teachers = teachers
        """Each teacher, by the name of the loss term that it teaches."""
        self.parts, self.dims = model.parts, model.dims
        self.infos = [ModelInfo(part) for part in self.parts]
        self.is_causal = is_causal(self.parts[0])
        self._takes = set(filter(self.infos[0].takes, ("positions", "document_ids", "sample_weights")))
        self._batch_totals = [list(info.of_type(BatchTotal).values()) for info in self.infos]
        self._gathering = None
        if model.sharded and model.schedule is None:
            from torchtitan_like.step.gathering import Gathering

            self._gathering = Gathering(self.parts, self.dims, config)
        self._keeps_shapes = config.compile.enable is True or self.dims.exact or model.schedule is not None
        self._idle_terms: set[str] = set()

    def accumulate(self, share: Batch, step: int, by_sample: bool = False) -> BatchResult:
        """Adds this share's part of the gradient. `by_sample` asks even a spec's own loss for each sample's."""
        return self._accumulate(share, self._place(share), step, by_sample)

    def evaluate(self, share: Batch) -> Tensor:
        """Returns the sum of the main loss over all ranks' shares."""
        return self.evaluate_with_figures(share)[0]

    def evaluate_with_figures(self, share: Batch) -> Tensor:
        """Returns that sum, and then the sum of each of the objective's `figures`."""
        results = self.read_out(share, self.objective)
        figures = [self._rank_sum([result.terms[name] for result in results]) for name in self.objective.figures]
        loss = self._rank_sum([result.loss for result in results])
        return self.dims.all_reduce(torch.stack([loss, *figures]), "world")

    def read_out(self, share: Batch, readout: Readout) -> list[MicrobatchResult]:
        """Makes a pass in evaluation mode, which ends in the `readout`."""
        with self.evaluating():
            return self._run(self._to_microbatch(self._place(share)), readout, train=False)

    def score(self, pairs: Sequence[Pair], window: int) -> list[Score]:
        """All ranks give the same pairs, and the data ranks divide them. The model sees `window` tokens at most."""
        from torchtitan_like.step.scoring import Scoring, score_pairs

        if not self.is_causal or self.infos[0].extra_inputs:
            raise ConfigError(f"scoring needs a causal model that takes only tokens, which {self.infos[0].name} is not")
        readout = Scoring(None if "head" in self.objective.unchunked else self.objective.chunk_tokens)

        def score_share(share: Batch) -> SampleLosses | None:
            rows = self._to_microbatch(self._place(share))
            return self._by_sample(rows, self._run(rows, readout, train=False))

        with self.evaluating():
            return score_pairs(pairs, window, self.dims, self.rows, self._keeps_shapes, score_share)

    def sample_losses(self, result: BatchResult, may_rerun: bool = False) -> Tensor:
        """Returns [rows, 2]: the main loss and the count of each sample in the share. Unknown ones have a count of 0.

        With `may_rerun`, the share goes through the model again if a spec's own loss has given only sums.
        """
        samples, size = result.samples, len(result.share[1])
        if may_rerun and type(self.objective.loss_fn) is not CrossEntropy:
            rows = replace(self._to_microbatch(self._place(result.share)), by_sample=True)
            with self.evaluating():
                samples = self._by_sample(rows, self._run(rows, self.objective, train=False))
        table = torch.zeros(self.dims.size("batch") * size, 2, dtype=torch.float64, device=self.dims.device)
        if samples is not None:
            is_known = torch.ones_like(samples.values)
            SampleLosses(samples.numbers, torch.stack([samples.values, is_known], 1)).add_to(table)
        losses, known = self.dims.all_reduce(table, "world").split(size)[self.dims.index("batch")].unbind(1)
        return torch.stack([losses, sample_counts(result.share).to(table.device).where(known > 0, 0)], 1)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Within it, the model is in evaluation mode and takes no gradients."""
        modes = [part.training for part in self.parts]
        try:
            for part in self.parts:
                part.eval()
            with torch.no_grad():
                yield
        finally:
            for part, mode in zip(self.parts, modes, strict=True):
                part.train(mode)
            for module in self.model.sharded:  # With no backward pass, FSDP would keep gathered weights that go stale.
                module.reshard()

    def _accumulate(self, share: Batch, placed: NumberedRows, step: int, by_sample: bool) -> BatchResult:
        """Runs the forward and backward passes, and then sums the loss and the other terms over all ranks."""
        rows, counts = self._for_training(placed)
        rows = replace(rows, step=step, by_sample=by_sample)
        if (images := images_of(share[0])) is not None:
            rows = replace(rows, around_embedding=self.encoder.embed)
        with self._batch_totals_of(rows):
            results = self._run(rows, self.objective, train=True)
        pixel_values = 0 if images is None else self.encoder.finish(images)

        rank_terms = self._rank_terms(results)
        rank_loss = self._rank_sum([result.loss for result in results])
        losses, sums = self._sum_over("world", rank_loss, list(rank_terms.values()))
        terms = {name: x / self.objective.auxiliary.get(name, 1) for name, x in zip(rank_terms, sums, strict=True)}
        rank_means = losses / rows.scales[MAIN] / counts.where(counts > 0, 1)
        loss, samples = losses.sum().float(), self._by_sample(rows, results)
        return BatchResult(share, loss, rank_means.max().float(), terms, samples, pixel_values=pixel_values)

    @cached_property
    def encoder(self) -> "EncoderGradients":
        """Completes the gradients of the image encoder. Only a run with images builds it."""
        from torchtitan_like.step.images import EncoderGradients

        return EncoderGradients(self.model)

    def _place(self, share: Batch) -> NumberedRows:
        """Moves a share to the device. A pipeline's schedule keeps its shapes, so its last pass is filled up."""
        size, ranks, rank = len(share[1]), self.dims.size("batch"), self.dims.index("batch")
        batch = self._on_device(share)
        if self.model.schedule is not None:
            batch = pad_rows(batch, self.rows)
        filling = [ranks * size] * (len(batch[1]) - size)
        return NumberedRows(batch, [*range(rank * size, (rank + 1) * size), *filling])

    def _on_device(self, share: Batch) -> Batch:
        """Moves the tensors. It first hides the padding from a bidirectional model, while the mask is on the host."""
        mask = share[0].get("token_mask")
        may_see_padding = not self.is_causal and mask is not None and "document_ids" in self._takes
        # Under `training.exact`, a sample's way through the model must not depend on the rest of the share.
        if may_see_padding and (self.dims.exact or not share[0]["token_mask"].all()):
            share = with_padding_apart(share)
        return each_tensor(share, lambda tensor: tensor.to(self.dims.device, non_blocking=True))

    def _for_training(self, placed: NumberedRows) -> tuple[Microbatch, Tensor]:
        """Adds each term's labels and scale, and the `sample_weights`. Also returns each data rank's main count."""
        batch, terms = placed.batch, self.objective.terms
        real = real_tokens(batch, self.is_causal)
        labels = {name: without_padding(term.labels(batch), batch, real) for name, term in terms.items() if term.labels}
        rank_counts = [real.sum(), *((x != IGNORE_INDEX).sum() for x in labels.values())]
        main_counts, other_counts = self._sum_over("batch", denominator(batch), rank_counts)
        counts = torch.cat([main_counts.sum()[None], other_counts])
        main_scale, token_scale, *term_scales = (1 / counts.where(counts != 0, 1)).float()

        scales = dict.fromkeys([MAIN, *terms], main_scale) | dict(zip(labels, term_scales, strict=True))
        if "sample_weights" in self._takes:
            batch = batch[0] | {"sample_weights": real * token_scale}, batch[1]
        return replace(self._to_microbatch(NumberedRows(batch, placed.numbers), labels), scales=scales), main_counts

    def _to_microbatch(self, placed: NumberedRows, term_labels: Mapping[str, Tensor] = {}) -> Microbatch:
        """Sorts a batch's tensors into those for `forward` and those for the loss. `_run` cuts it into passes."""
        tensors, labels = placed.batch
        inputs = {name: x for name, x in tensors.items() if name not in LOSS_KEYS}
        if "document_ids" in inputs and "positions" not in self._takes:
            inputs.pop("positions", None)
        rows = Microbatch(inputs, {MAIN: labels, **term_labels}, tensors.get("loss_weights"), placed.numbers)
        return self._rank_chunks(rows) if self.dims.cp > 1 else rows

    def _rank_chunks(self, rows: Microbatch) -> Microbatch:
        """Under context parallel, a rank keeps only its chunks of each tensor that has a value for each token."""
        split = SequenceSplit(self.dims.index("cp"), self.dims.cp, balanced=True)
        shape, extra_inputs = rows.labels[MAIN].shape[:2], self.infos[0].extra_inputs

        def own(x: Tensor) -> Tensor:
            return split.own(x) if isinstance(x, Tensor) and x.shape[:2] == shape else x

        inputs = dict(rows.inputs)
        inputs.setdefault("positions", torch.arange(shape[1], device=rows.tokens.device).expand(shape))
        return replace(
            rows,
            inputs={name: x if name in extra_inputs else own(x) for name, x in inputs.items()},
            labels={name: own(x) for name, x in rows.labels.items()},
            weights=None if rows.weights is None else own(rows.weights),
        )

    def _run(self, rows: Microbatch, readout: Readout, train: bool) -> list[MicrobatchResult]:
        """Takes the rows through the model, a pass at a time, and returns the result of each microbatch."""
        model, passes, results = self.model, rows.split(self.rows), []
        backward_passes = math.ceil(len(rows.tokens) / self.rows) if train else 0
        with self.kernels(), model.casts.in_use(backward_passes) if model.casts else nullcontext():
            for one_pass in self._gathering.each(passes, train) if self._gathering else passes:
                microbatches = model.cut(one_pass)
                for name, teacher in self.teachers.items():
                    if train or (name == MAIN and readout is self.objective):  # Evaluation has only the main term.
                        microbatches = teacher.teach(name, microbatches)
                results += model.run(microbatches, readout, train)
        return results

    @contextmanager
    def _batch_totals_of(self, rows: Microbatch) -> Iterator[None]:
        """Makes a forward pass that adds up each `BatchTotal`, if the model has any. They hold their sums within it."""
        sums = [torch.zeros(each.size, dtype=torch.float64, device=self.dims.device) for each in self._batch_totals[0]]
        copies = [pair for of_part in self._batch_totals for pair in zip(of_part, sums, strict=True)]
        with ExitStack() as stack:
            if sums:
                for module, total in copies:  # The copies of a module on this rank's stages share one sum.
                    stack.enter_context(module.adding_to(total))
                with self.evaluating():  # With LoRA, the reference's pass would add to the same sums.
                    self._run(replace(rows, scales={}, by_sample=False), self.objective.without_reference(), False)
                for total in sums:
                    self.dims.all_reduce(total, "world")
                for module, total in copies:
                    stack.enter_context(module.holding(total))
            yield

    def _rank_terms(self, results: list[MicrobatchResult]) -> dict[str, Tensor | float]:
        """Returns this rank's part of each term but the main one: those at the head, then those inside blocks."""
        names = [*self.objective.terms, *self.objective.figures]
        terms: dict[str, Tensor | float] = {
            name: self._rank_sum([result.terms[name] for result in results]) for name in names
        }
        terms |= dict.fromkeys(self.objective.auxiliary, 0.0)
        for module in (module for info in self.infos for module in info.auxiliary_losses.values()):
            total = module.take_total()
            if total is None and module.name not in self._idle_terms:
                self._idle_terms.add(module.name)
                notice(f"An AuxiliaryLoss {module.name} added nothing. It needs sample_weights, and its result used.")
            if total is not None and module.name in terms:
                terms[module.name] = terms[module.name] + total
        return terms

    def _rank_sum(self, losses: list[Tensor]) -> Tensor:
        """Returns this rank's part of a sum. Tensor-parallel ranks have the same losses, so only the first counts."""
        if not losses or self.dims.index("tp"):
            return torch.zeros((), dtype=torch.float64, device=self.dims.device)
        return torch.stack(losses).sum(dtype=torch.float64)

    def _by_sample(self, rows: Microbatch, results: list[MicrobatchResult]) -> SampleLosses | None:
        """Joins the microbatches' losses of each sample, and undoes their scale."""
        known = [result.samples for result in results if result.samples is not None]
        if not results or len(known) < len(results) or self.dims.index("tp"):
            return None
        return SampleLosses(rows.samples, torch.cat(known) / rows.scales.get(MAIN, 1))

    def _sum_over(self, axis: str, value: Tensor, others: Sequence[Tensor | float]) -> tuple[Tensor, Tensor]:
        """Sums `value`, apart for each data rank, and each of the `others`, in one collective."""
        ranks = self.dims.size("batch")
        table = value.new_zeros(ranks + len(others), dtype=torch.float64)
        for place, each in [(self.dims.index("batch"), value), *enumerate(others, ranks)]:
            table[place] = each
        self.dims.all_reduce(table, axis)
        return table[:ranks], table[ranks:]
