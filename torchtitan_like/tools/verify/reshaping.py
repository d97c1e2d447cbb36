"""The same examples in another shape: with more or less padding, and packed or each in a row of its own."""

import copy
from collections.abc import Collection

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtitan_like.protocols import IGNORE_INDEX, Batch
from torchtitan_like.step.batches import images_of, real_tokens
from torchtitan_like.tools.verify.findings import NotCheckedError


def _by_token(batch: Batch, whole: Collection[str]) -> list[str]:
    """`whole` names the inputs that each sample has once."""
    return [
        name
        for name, x in batch[0].items()
        if isinstance(x, Tensor) and x.shape[:2] == batch[1].shape[:2] and name not in whole
    ]


def _used_length(batch: Batch, causal: bool) -> int:
    return int(real_tokens(batch, causal).any(0).nonzero().max()) + 1


def padded(batch: Batch, causal: bool) -> Batch:
    """Returns the batch with padding at the end of every row. If it has none, padding replaces the last quarter."""
    inputs, labels = copy.deepcopy(batch)
    if _used_length(batch, causal) == (length := labels.shape[1]):
        if images_of(inputs):
            raise NotCheckedError("the batch has a full row, and padding in its place might cut an image")
        end = length - max(1, length // 4)
        labels[:, end:] = IGNORE_INDEX
        for name in inputs.keys() & {"input", "token_mask", "attention_mask", "loss_weights"}:
            inputs[name][:, end:] = 0
    return inputs, labels


def cropped(batch: Batch, causal: bool, whole: Collection[str]) -> Batch:
    """Returns the batch without the positions that are padding in every row."""
    end = _used_length(batch, causal)
    return batch[0] | {name: batch[0][name][:, :end] for name in _by_token(batch, whole)}, batch[1][:, :end]


def packed(batch: Batch) -> Batch:
    """Returns the batch with several documents in a row. If it has none such, each row is cut amid its labels."""
    inputs, labels = batch
    if images_of(inputs):
        raise NotCheckedError("a batch does not say which of a row's documents has which image")
    if "document_ids" in inputs and (inputs["document_ids"] != inputs["document_ids"][:, :1]).any():
        return batch
    trained = (labels != IGNORE_INDEX).reshape(*labels.shape[:2], -1).any(-1)
    labels_before = trained.cumsum(1) - trained.long()
    is_second = labels_before >= (trained.sum(1, keepdim=True) // 2).clamp(min=1)
    is_second &= trained.sum(1, keepdim=True) > 1
    positions = torch.arange(labels.shape[1]) - is_second * (~is_second).sum(1, keepdim=True)
    return inputs | {"document_ids": is_second.long(), "positions": positions}, labels


def unpacked(batch: Batch, whole: Collection[str]) -> Batch:
    """Returns the batch with each document alone in a row, and padding after it."""
    if "document_ids" not in batch[0]:
        return batch
    inputs, labels = {name: x for name, x in batch[0].items() if name not in ("document_ids", "positions")}, batch[1]
    spans = []
    for row, ids in enumerate(batch[0]["document_ids"]):
        ends = ids.unique_consecutive(return_counts=True)[1].cumsum(0).tolist()
        spans += [(row, slice(start, end)) for start, end in zip([0, *ends], ends, strict=False)]
    rows, length = torch.tensor([row for row, _ in spans]), max(span.stop - span.start for _, span in spans)

    def apart(x: Tensor, blank: int) -> Tensor:
        pieces = [x[row, span] for row, span in spans]
        return torch.stack([F.pad(p, (0, 0) * (p.ndim - 1) + (0, length - len(p)), value=blank) for p in pieces])

    by_token = _by_token((inputs, labels), whole)
    inputs = {name: apart(x, 0) if name in by_token else x[rows] for name, x in inputs.items()}
    if "loss_denominator" in inputs:
        inputs["loss_denominator"] = inputs["loss_denominator"].double() / rows.bincount()[rows]
    return inputs, apart(labels, IGNORE_INDEX)
