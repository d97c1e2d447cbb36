"""Text from a run's model."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from torchtitan_like.config import JobConfig
from torchtitan_like.errors import ConfigError
from torchtitan_like.hardware import device_type
from torchtitan_like.hub.sampling import Sampling, can_generate, generate
from torchtitan_like.parallel.structure import accepts
from torchtitan_like.tools.trained import TrainedModel

__all__ = ["Sampling", "continue_prompt", "generate", "load_model", "sample_after_training"]

_PROMPTS = {"python-stdlib": "def "}
_LARGEST_SAMPLED = 2e9  # Parameters. One rank of a finished job must not try to hold a model that took many.


def load_model(
    run: str | os.PathLike[str], device: str = "auto", imports: Sequence[str] | None = None
) -> tuple[nn.Module, Any]:
    """The whole model of a run or a checkpoint, in evaluation mode, and its tokenizer."""
    trained = TrainedModel(run, imports)
    return trained.build(torch.device(device_type(device))), trained.tokenizer


def continue_prompt(
    trained: TrainedModel, prompt: str, max_new_tokens: int, sampling: Sampling, window: int | None, device: str
) -> str:
    """The prompt and what follows it. A model without a cache may have no positions past those it trained on."""
    if trained.tokenizer is None:
        raise ConfigError(f"{trained.config.model.name} has no build_tokenizer_fn, so it cannot read or write text")
    window = window or (None if accepts(trained.blueprint, "cache") else trained.config.training.seq_len)
    model = trained.build(torch.device(device_type(device)))
    return prompt + generate(model, trained.tokenizer, prompt, max_new_tokens, sampling, window)


def sample_after_training(config: JobConfig) -> str | None:
    """`job.sample_tokens` tokens from the run's last checkpoint; None for a model that cannot give them here."""
    trained, training = TrainedModel(config.job.dump_folder, config.job.imports), config.training
    size = sum(parameter.numel() for parameter in trained.blueprint.parameters())
    if trained.tokenizer is None or not can_generate(trained.blueprint) or size > _LARGEST_SAMPLED:
        return None
    corpus = None if training.dataset_path or config.data.sources else training.dataset or "python-stdlib"
    prompt = _PROMPTS.get(corpus or "", "" if getattr(trained.tokenizer, "bos_id", None) is not None else "\n")
    sampling = Sampling(top_p=0.95, seed=training.seed)
    return continue_prompt(trained, prompt, config.job.sample_tokens, sampling, training.seq_len, training.device)
