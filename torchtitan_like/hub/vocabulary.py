"""An imported model with a tokenizer that has tokens which the model has never seen."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchtitan_like.data.encoding.chat_template import templates_of
from torchtitan_like.hub.files import CONFIG, ModelFiles

_ALIKE = 0.999
"""The cosine above which two rows have had the same gradients. SmolLM2's unused ones have 0.9998, and 0.993 if used."""


def extends(tokenizer: Any, own: Any) -> bool:
    """Whether it has the model's own tokens under the same ids. A few may be renamed, as reserved ones are."""
    ids = range(0, min(own.vocab_size, tokenizer.vocab_size), own.vocab_size // 500 + 1)
    return sum(tokenizer.decode([id]) != own.decode([id]) for id in ids) <= len(ids) // 50


def _by_token(model: nn.Module) -> dict[str, nn.Parameter]:
    """The parameters that have a row for each token: those of the embedding, and of any head as wide."""
    embeddings = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    size = embeddings[0].num_embeddings if embeddings else None
    heads = [module for module in model.modules() if isinstance(module, nn.Linear) and module.out_features == size]
    own = {
        getattr(module, name)
        for module in embeddings[:1] + heads[-1:]
        for name in ("weight", "bias")
        if hasattr(module, name)
    }
    return {name: parameter for name, parameter in model.named_parameters() if parameter in own}


def can_grow(weight: Tensor, stored: Sequence[int], model: nn.Module, files: ModelFiles) -> bool:
    """Whether the stored shape lacks just the rows of tokens past the imported vocabulary."""
    is_by_token = any(weight is parameter for parameter in _by_token(model).values())
    config = files.read_json(CONFIG)
    size = config.get("vocab_size") or config.get("model_args", {}).get("vocab_size")
    return is_by_token and tuple(stored) == (size, *weight.shape[1:]) and stored[0] < len(weight)


def grown(weight: Tensor, shape: Sequence[int]) -> Tensor:
    """New rows are the mean of the others, as in `resize_token_embeddings`, so new tokens are at first unlikely."""
    if not weight.ndim or len(weight) >= shape[0]:
        return weight
    mean = weight.mean(0, keepdim=True, dtype=torch.float32).to(weight.dtype)
    return torch.cat([weight, mean.expand(shape[0] - len(weight), *weight.shape[1:])])


def remarks(files: ModelFiles, sources: dict[str, list[str]], model: nn.Module, tokenizer: Any) -> list[str]:
    """On rows that were added, and on untrained rows that the run will need but not train."""
    said, untrained = [], {}
    added: dict[str, int] = getattr(tokenizer, "added_tokens", {})
    template = "".join(templates_of(getattr(tokenizer, "settings", {})).values())
    used = {name: id for name, id in added.items() if name in template or (template and id == tokenizer.eos_id)}
    for name, weight in _by_token(model).items():
        if weight.ndim == 2 and name in sources:
            rows = files.tensors[sources[name][0]].shape[0]
            said += [f"{name} grows from {rows:,} to {len(weight):,} rows, each new one the mean."] * (
                rows < len(weight)
            )
            if not weight.requires_grad and (used or rows < len(weight)):
                new = {token: id for token, id in added.items() if id >= rows}
                untrained[name] = [*new, *_untrained(files.read(sources[name][0]), used, added)]
    if tokens := list(dict.fromkeys(token for each in untrained.values() for token in each)):
        modules = ",".join(name.removesuffix(".weight") for name in untrained)
        said.append(
            f"The model has not learnt {', '.join(tokens[:5])}{' and others' * (len(tokens) > 5)}, and cannot now, as "
            f"its embeddings are frozen. Under LoRA, --plugins.lora.modules_to_save {modules} trains them."
        )
    return said


def _untrained(weight: Tensor, used: dict[str, int], added: dict[str, int]) -> list[str]:
    """Tokens that never occurred in training have rows near zero, or all alike."""
    ids = [id for id in added.values() if id < len(weight)]
    rows = weight[ids].float()
    is_small = rows.norm(dim=1) < 0.01 * weight[:: len(weight) // 1000 + 1].float().norm(dim=1).median()
    directions = F.normalize(rows)
    return [
        token
        for token, id in used.items()
        if id in ids and (is_small[(row := ids.index(id))] or (directions @ directions[row] > _ALIKE).sum() > 1)
    ]
