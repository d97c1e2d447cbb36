"""The arithmetic that training needs for one token: forward and backward, with nothing recomputed."""

from collections import Counter
from typing import Any

from torch import nn

from torchtitan_like.model.contract import offered
from torchtitan_like.model.info import mixtures_of, sharding_of


def flops_per_token(blueprint: nn.Module, model_args: Any, seq_len: int) -> int:
    """Of the unsplit model. Its args' `get_nparams_and_flops`, or any module's `flops_per_token`, has the last word."""
    if count := offered(model_args, "get_nparams_and_flops"):
        return int(count(blueprint, seq_len)[1])
    own = offered(blueprint, "flops_per_token")
    return own(seq_len) if own else module_flops(blueprint, seq_len) + _embedding_as_head(blueprint)


def count_parameters(blueprint: nn.Module) -> tuple[int, int]:
    """All of them, and those that are active: without the experts to which a token is not routed."""
    total, idle = sum(parameter.numel() for parameter in blueprint.parameters()), 0
    for layer in mixtures_of(blueprint):
        in_experts = sum(parameter.numel() for parameter in layer.experts.parameters())
        idle += in_experts * (layer.n_experts - layer.top_k) // layer.n_experts
    return total, total - idle


def sparsity_of(model: nn.Module) -> int:
    """How many weights it has for each that a token uses, rounded down."""
    total, active = count_parameters(model)
    return max(1, total // max(1, active))


def width_of(blueprint: nn.Module) -> int:
    """The length that the most weights have as a side of their matrix: a transformer's `dim`."""
    weights: Counter[int] = Counter()
    for parameter in blueprint.parameters():
        weights.update(dict.fromkeys(parameter.shape[-2:] if parameter.ndim >= 2 else (), parameter.numel()))
    return min(weights, key=lambda side: (-weights[side], side), default=0)


def module_flops(module: nn.Module, seq_len: int) -> int:
    """A weight in a matrix product costs a multiplication and an addition forward, and twice that backward."""
    if own := offered(module, "flops_per_token"):
        return own(seq_len)
    if isinstance(module, nn.Embedding):
        return 0
    weights = sum(parameter.numel() for parameter in module.parameters(recurse=False) if parameter.ndim >= 2)
    return 6 * weights + sum(module_flops(child, seq_len) for child in module.children())


def _embedding_as_head(model: nn.Module) -> int:
    """A model with no layer that gives logits multiplies by its embedding instead."""
    embedding = next((module for module in model.modules() if isinstance(module, nn.Embedding)), None)
    if embedding is None or sharding_of(model):
        return 0
    others = (module for module in model.modules() if not isinstance(module, nn.Embedding))
    matrices = (weight for module in others for weight in module.parameters(recurse=False) if weight.ndim == 2)
    has_head = any(embedding.num_embeddings in weight.shape for weight in matrices)
    return 0 if has_head else 6 * embedding.weight.numel()
