"""What only a real batch shows: whether the loader's form is ours, and the traits of a model that has no probe."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from torchtitan_like.data.loader import Loader
from torchtitan_like.engine.unsplit import UnsplitModel
from torchtitan_like.errors import ConfigError
from torchtitan_like.model.args import fields_of
from torchtitan_like.model.traits import FAULTS
from torchtitan_like.protocols import IGNORE_INDEX, Batch
from torchtitan_like.runtime.device import seeded
from torchtitan_like.step.batches import split_rows
from torchtitan_like.step.objective.losses import CrossEntropy
from torchtitan_like.step.runner import Runner

_FORM = (
    'A batch is ({"input": tokens}, labels): two int64 tensors [rows, training.seq_len], in which each label is the '
    'token after its input, or -100. From ids [rows, seq_len + 1], that is ({"input": ids[:, :-1]}, ids[:, 1:])'
)
_CAUSALITY_STEPS = (0, 10, 100)  # Weights that start at zero hide a leak until they have been trained.


def checked_batches(loader: Iterable[Batch], run: UnsplitModel, runner: Runner) -> Iterator[Batch]:
    """Yield the loader's batches, and check the first one in full.

    Of the others only the length is checked, since a step counts `training.seq_len` tokens for each sample.
    """
    lengths, rows = run.config.training.lengths, range(0)
    share = math.ceil(run.config.training.batch_size_at(1) / runner.dims.size("batch"))
    for index, batch in enumerate(loader):
        if index == 0:
            if problem := _form_problem(batch) or _token_problem(batch, run, runner):
                raise ConfigError(f"the first batch of the spec's dataloader {problem}. {_FORM}")
            _check_recomputation(batch, run, runner)
        rows = range(rows.stop, rows.stop + len(batch[1]))  # Ranks agree on these, but may batch them differently.
        for steps in _CAUSALITY_STEPS:
            if steps * share in rows and runner.is_causal and not run.probes.trait("causal").holds:
                from torchtitan_like.engine.causality import check_causality

                check_causality(split_rows(batch, runner.rows)[0], run, runner)
        tokens = batch[0]["input"]
        if not (isinstance(loader, Loader) or tokens.is_floating_point() or tokens.shape[1] in lengths):
            raise ConfigError(
                f"the spec's dataloader gives samples of {tokens.shape[1]} tokens, and training.seq_len = "
                f"{lengths[-1]} sets the run's count of tokens and FLOPs; make them equal, or pad with labels of -100"
            )
        yield batch


def _outline(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!r}: {_outline(each)}" for key, each in value.items()) + "}"
    if isinstance(value, tuple | list) and len(value) <= 4:
        return f"({', '.join(map(_outline, value))})"
    return type(value).__name__


def _form_problem(batch: Any) -> str | None:
    is_pair = isinstance(batch, tuple | list) and len(batch) == 2
    if not (is_pair and isinstance(batch[0], Mapping) and "input" in batch[0]):
        return f"is {_outline(batch):.300}"
    images = batch[0].get("images") if hasattr(batch[0].get("images"), "samples") else None
    tensors = [x for x in (*batch[0].values(), batch[1]) if images is None or x is not images]
    if not all(isinstance(x, Tensor) and x.ndim for x in tensors) or batch[0]["input"].ndim < 2:
        return f"is {_outline(batch):.300}, which is not all tensors with a row for each sample"
    if len({len(x) for x in (*batch[0].values(), batch[1])}) > 1 or not len(batch[1]):
        return f"is {_outline(batch):.300}, whose tensors differ in their rows, or have none"
    return None


def _token_problem(batch: Batch, run: UnsplitModel, runner: Runner) -> str | None:
    """Under the default loss, inputs and labels are ids. A spec's own may take anything."""
    tokens, labels = batch[0]["input"], batch[1]
    size = fields_of(run.model_args).get("vocab_size")
    if type(runner.objective.loss_fn) is not CrossEntropy:
        return None
    if labels.dtype != torch.int64:
        return f"is {_outline(batch):.300}, whose labels are not int64"
    probed = run.probes.probe_model()
    takes_ids = probed is not None and tokens.ndim == 2
    if takes_ids and tokens.dtype not in (torch.int64, torch.int32) and not tokens.is_floating_point():
        return f"is {_outline(batch):.300}, whose tokens are not int64"
    if probed is None or not takes_ids or tree_leaves(probed.predictions)[0].shape[:-1] != probed.places.shape:
        return None
    if tokens.shape != labels.shape or tokens.is_floating_point():
        return f"is {_outline(batch):.300}"
    trained = labels != IGNORE_INDEX
    classes = tree_leaves(probed.predictions)[0].shape[-1]
    if len(odd := labels[trained & ((labels < 0) | (labels >= classes))]):
        return f"has the label {int(odd[0])}, and the model predicts {classes} tokens"
    if size and tokens.max() >= size:
        return f"has the token {int(tokens.max())}, past the vocabulary of {size}; see model.args.vocab_size"
    is_copy = (labels == tokens)[trained].all() and (labels[:, :-1] != tokens[:, 1:])[trained[:, :-1]].sum() >= 4
    return "has labels that equal its inputs, so they are not shifted" if runner.is_causal and is_copy else None


def _check_recomputation(batch: Batch, run: UnsplitModel, runner: Runner) -> None:
    """Test on the real model that its blocks can be recomputed, if the probe model could not show that."""
    mode, dims = run.config.activation_checkpoint.mode, runner.dims
    if mode == "none" or run.probes.trait("recomputable", dims.pp > 1).holds is not None:
        return
    from torchtitan_like.model.rerun import rerunning

    with ExitStack() as stack, seeded(0, dims.device):
        faults = [stack.enter_context(rerunning(part, False, across_passes=dims.pp > 1)) for part in runner.parts]
        runner.evaluate(split_rows(batch, runner.rows)[0])
    found = [fault for of_part in faults for fault in of_part]
    if dims.all_reduce(torch.tensor(len(found), device=dims.device), "world"):
        block = found[0] if found else "a block of another stage"
        raise ConfigError(f"activation_checkpoint.mode = {mode!r}, but {FAULTS['recomputable'].format(block)}")
