"""The arithmetic that training needs for one token: forward and backward, with nothing recomputed."""

from collections import Counter
from typing import Any

from torch import nn

from torchtitan_like.model.contract import offered
from torchtitan_like.model.counting import Work, work_of_a_pass
from torchtitan_like.model.info import ModelInfo, mixtures_of, sharding_of


def needed_flops(blueprint: nn.Module, model_args: Any, seq_len: int) -> int:
    """Returns `flops_per_token` without the gradients that frozen weights make needless."""
    flops = flops_per_token(blueprint, model_args, seq_len)
    if not has_frozen_weights(blueprint):
        return flops
    from torchtitan_like.model.frozen_flops import needed_share

    return round(flops * needed_share(blueprint, seq_len))


def has_frozen_weights(model: nn.Module) -> bool:
    return not all(weight.requires_grad for weight in model.parameters())


def flops_per_token(blueprint: nn.Module, model_args: Any, seq_len: int, runs_model: bool = True) -> int:
    """Counts what a pass of the unsplit model calls, as if every weight were trained.

    If the model cannot run here, each module counts once. The args' `get_nparams_and_flops`, or the model's own
    `flops_per_token`, has the last word.
    """
    if count := offered(model_args, "get_nparams_and_flops"):
        return int(count(blueprint, seq_len)[1])
    if own := offered(blueprint, "flops_per_token"):
        return own(seq_len)
    if runs_model and (work := work_of_a_pass(blueprint)):
        in_terms = sum(module_flops(module, seq_len) for module in _left_to_terms(blueprint, work))
        return round(work.flops(seq_len)) + in_terms
    return module_flops(blueprint, seq_len) + _embedding_as_head(blueprint)


def block_flops(blueprint: nn.Module, seq_len: int) -> list[float]:
    """Returns the FLOPs for one token in each of the model's blocks."""
    blocks, work = ModelInfo(blueprint).blocks, work_of_a_pass(blueprint)
    if work is None:
        return [module_flops(block, seq_len) for block in blocks.values()]
    return [sum(cost(seq_len) for cost in work.costs.get(name, ())) for name in blocks]


def _left_to_terms(model: nn.Module, work: Work) -> list[nn.Module]:
    """The further heads and blocks, which the objective runs and `forward` does not."""
    info = ModelInfo(model)
    if info.sharding:
        names = [name for name in info.last_stage if name in info.modules]
    else:
        names = [name for name, _ in model.named_children()] if info.has_head else []
    idle = (name for name in names if not any(f"{called}.".startswith(f"{name}.") for called in work.called))
    return [info.modules[name] for name in idle if name != (info.sharding and info.sharding.output)]


def count_parameters(blueprint: nn.Module) -> tuple[int, int]:
    """Returns the number of all parameters, and of those that a token uses, without its idle experts."""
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
