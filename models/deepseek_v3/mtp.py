"""Multi-token prediction: a term of the objective for each `PredictionBlock`, logged as `loss/mtp_1` and so on."""

import copy
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from torchtitan_like.protocols import IGNORE_INDEX, Batch
from torchtitan_like.step.objective.terms import MAIN, LastStage, Term


def build_terms(job_config: Any, parallel_dims: Any, args: Any) -> dict[str, Term]:
    return {
        f"mtp_{depth}": Term(
            weight=args.mtp_weight / args.mtp_layers,
            head="output",
            labels=partial(_labels, depth),
            hidden=partial(_hidden, depth),
        )
        for depth in range(1, getattr(args, "mtp_layers", 0) + 1)
    }


def _ahead(x: Tensor, depth: int, fill: int) -> Tensor:
    return F.pad(x, (0, depth), value=fill)[:, depth:]


def _labels(depth: int, batch: Batch) -> Tensor:
    """None lies beyond the end of the sample or, under document masking, of the document."""
    labels, ids = _ahead(batch[1], depth, IGNORE_INDEX), batch[0].get("document_ids")
    return labels if ids is None else labels.where(_ahead(ids, depth, 0) == ids, IGNORE_INDEX)


def _hidden(depth: int, last: LastStage) -> Tensor:
    """As in `transformers`, each block reads the normalised output of the one before."""
    model: Any = last.model
    tokens, sequence = last.inputs["input"], last.context.sequence
    embedded = model.embed(sequence.own(_ahead(sequence.gather(tokens), depth, 0), like=tokens))
    before = model.norm(last.hidden[MAIN]) if depth == 1 else last.hidden[f"mtp_{depth - 1}"]
    return model.mtp[depth - 1](before, _context(depth, last.context), last.split.own(embedded))


def _context(depth: int, context: Any) -> Any:
    """To a block's router, a position is padding too if the token that it is joined to is."""
    if context.sample_weights is None:
        return context
    sequence, context = context.sequence, copy.copy(context)
    weights, ids = _ahead(sequence.gather(context.sample_weights), depth, 0), sequence.document_ids
    if ids is not None:
        weights = weights * (_ahead(ids, depth, 0) == ids)
    context.sample_weights = context.sample_weights * (sequence.own(weights, like=context.sample_weights) != 0)
    return context
