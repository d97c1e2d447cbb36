"""Models that were written for torchtitan have two conventions: stages lack modules, and masks come from outside."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from torchtitan_like.errors import ConfigError
from torchtitan_like.model.args import fields_of
from torchtitan_like.model.contract import offered
from torchtitan_like.model.info import sharding_of

_ENDS = ("tok_embeddings", "norm", "output")


def is_cut_by_name(model: Any) -> bool:
    """Without a `sharding`, these names promise a `forward` that skips whichever of them is None or left out."""
    children = dict(model.named_children())
    has_names = children.keys() >= {*_ENDS, "layers"} and isinstance(model.layers, nn.ModuleDict)
    return has_names and isinstance(model.tok_embeddings, nn.Embedding) and sharding_of(model) is None


def stage_members(model: Any, keep: Collection[str]) -> dict[str, nn.Module | None]:
    """Returns the attributes of a stage that has only the modules and blocks named in `keep`."""
    layers = nn.ModuleDict({key: block for key, block in model.layers.items() if f"layers.{key}" in keep})
    return {"layers": layers} | {name: None for name in _ENDS if name not in keep}


def masks_for(model: nn.Module, tokens: Tensor, inputs: dict[str, Any]) -> dict[str, Any]:
    """Returns the argument `attention_masks` for a model that wants it and has not got it, and otherwise nothing."""
    make_masks = getattr(model, "make_attention_masks", None)
    if make_masks is None or "attention_masks" in inputs:
        return {}
    return {"attention_masks": make_masks(model, tokens, inputs)}


def supply_masks(model: nn.Module, model_args: Any, tokenizer: Any) -> None:
    """Makes each call of the model, and of its copies, get `attention_masks` if its args ask for them."""
    fields = fields_of(model_args)
    is_masked = fields.get("attn_type") in ("flex", "varlen") or fields.get("use_flex_attn")
    if not (is_masked and offered(model, "get_attention_masks")):
        return
    if tokenizer is None:
        raise ConfigError(f"{type(model).__name__}.get_attention_masks needs the spec to have a build_tokenizer_fn")

    def make_masks(part: nn.Module, tokens: Tensor, inputs: dict[str, Any]) -> Any:
        with torch.device(tokens.device):
            return offered(part, "get_attention_masks")(input_batch=tokens, tokenizer=tokenizer, extra_inputs=inputs)

    vars(model)["make_attention_masks"] = make_masks
    model.register_forward_pre_hook(_add_masks, with_kwargs=True)


def _add_masks(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Serves callers that know nothing of masks, such as generation and the probes."""
    return args, kwargs | masks_for(model, args[0], kwargs)
