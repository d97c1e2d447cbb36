"""Text from a run's model."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from torchtitan_like.config import JobConfig
from torchtitan_like.console import notice, printable
from torchtitan_like.engine.trained import TrainedModel
from torchtitan_like.errors import ConfigError
from torchtitan_like.hub.inference.sampling import Sampling, generate, prompt_ids
from torchtitan_like.model.contract import offered
from torchtitan_like.model.info import accepts
from torchtitan_like.runtime.device import device_type

__all__ = ["Sampling", "continue_prompt", "generate", "load_model", "sample_after_training"]

_PROMPTS = {"python-stdlib": "def "}
_LARGEST_SAMPLED = 2e9  # Parameters. One rank of a finished job must not try to hold a model that took many.


def load_model(
    run: str | os.PathLike[str], device: str = "auto", imports: Sequence[str] | None = None
) -> tuple[nn.Module, Any]:
    """Return the model and the tokenizer of a run, a checkpoint or a Hugging Face model, in evaluation mode."""
    from torchtitan_like.engine.hf_model import open_model  # The sample after training does without the hub.

    trained = open_model(run, imports)
    return trained.build(torch.device(device_type(device))), trained.tokenizer


def continue_prompt(
    trained: TrainedModel,
    prompt: str,
    max_new_tokens: int,
    sampling: Sampling,
    window: int | None,
    device: str,
    chat: bool = False,
    images: Sequence[str] = (),
) -> str:
    """The prompt and what follows it; for a chat, the answer alone. `images` are files or URLs."""
    if trained.tokenizer is None:
        raise ConfigError(f"{trained.config.model.name} has no build_tokenizer_fn, so it cannot read or write text")
    seen = None
    if getattr(trained.tokenizer, "images", None) and (images or chat):
        from torchtitan_like.data.images.prompt import image_prompt

        start, token_inputs, image_inputs = image_prompt(trained.tokenizer, prompt, images, chat)
        seen = (token_inputs, image_inputs) if images else None
    elif images:
        raise ConfigError(f"--image: this {type(trained.blueprint).__name__} reads only text")
    elif chat:
        from torchtitan_like.data.encoding.chat import ChatEncoder

        start = ChatEncoder(trained.tokenizer, parses=bool(trained.config.data.parse_special_tokens)).prompt(prompt)
    else:
        start = prompt_ids(trained.tokenizer, prompt)
    # A model without a cache may have no positions past those that it trained on.
    most = offered(trained.blueprint, "max_positions")
    window = window or (most if accepts(trained.blueprint, "cache") else trained.config.training.seq_len)
    model = trained.build(torch.device(device_type(device)))
    text = generate(model, trained.tokenizer, start, max_new_tokens, sampling, window, images=seen)
    return text if chat else prompt + text


def sample_after_training(config: JobConfig) -> str | None:
    """`job.sample_tokens` tokens from the last checkpoint, for a terminal. If there can be none, a notice says why."""
    training = config.training
    corpus = None if training.dataset_path or config.data.sources else training.dataset or "python-stdlib"
    try:
        trained = TrainedModel(config.job.dump_folder, config.job.imports)
        if sum(parameter.numel() for parameter in trained.blueprint.parameters()) > _LARGEST_SAMPLED:
            raise ConfigError("the model may be too large for one process; try `torchtitan-like generate`")
        prompt = _PROMPTS.get(corpus or "", "" if getattr(trained.tokenizer, "bos_id", None) is not None else "\n")
        sampling = Sampling(top_p=0.95, seed=training.seed)
        window = trained.config.training.seq_len
        text = continue_prompt(trained, prompt, config.job.sample_tokens, sampling, window, training.device)
        return printable(text)
    except ConfigError as error:  # The run itself has succeeded.
        notice(f"There is no sample: {error}.")
        return None
