"""The noise that is added to each sample, and the loss for removing it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtitan_like.config import JobConfig
from torchtitan_like.data.batches import up_to_last
from torchtitan_like.experiments.diffusion.model import MASK
from torchtitan_like.protocols import IGNORE_INDEX, Batch, LossFunction
from torchtitan_like.runtime.dims import ParallelDims


def mask_tokens(inputs: dict[str, Tensor], labels: Tensor, generator: torch.Generator) -> Batch:
    """Mask k of a sample's n trained tokens, with k uniform from 1 to n, and weight each by n / k.

    On average the loss is then that of predicting the tokens one by one in a random order, which bounds the negative
    log-likelihood from above. Tokens that are not trained, such as a prompt's, are never masked.
    """
    unshifted = torch.cat([inputs["input"][:1], labels[:-1]])
    trained = torch.cat([labels[:1], labels[:-1]]) != IGNORE_INDEX
    tokens, (places,) = unshifted.where(trained, inputs["input"]), trained.nonzero(as_tuple=True)
    count = int(torch.randint(max(len(places), 1), (), generator=generator)) + 1
    masked = torch.zeros_like(trained)
    masked[places[torch.randperm(len(places), generator=generator)[:count]]] = True
    documents = inputs["document_ids"][None] if "document_ids" in inputs else None
    noisy = {
        "input": tokens.masked_fill(masked, MASK),
        "loss_weights": masked * (len(places) / count),
        "loss_denominator": trained.sum(),
        "token_mask": up_to_last(trained[None], documents)[0],
    }
    return inputs | noisy, tokens.masked_fill(~masked, IGNORE_INDEX)


def denoising_loss(logits: Tensor, labels: Tensor, weights: Tensor | None = None) -> Tensor:
    losses = F.cross_entropy(logits.flatten(0, -2).float(), labels.flatten(), reduction="none")
    return (losses if weights is None else losses * weights.flatten()).sum()


def build_denoising_loss(job_config: JobConfig, parallel_dims: ParallelDims | None = None) -> LossFunction:
    return denoising_loss
