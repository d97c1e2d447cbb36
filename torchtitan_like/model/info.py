"""Finding a model's blocks, and what its `forward` accepts."""

import inspect
from typing import Any

from torch import Tensor, nn

from torchtitan_like.nn import Sharding


class Absent(nn.Module):
    """Stands for a module that another pipeline stage holds."""

    def forward(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return hidden


def sharding_of(model: nn.Module) -> Sharding | None:
    sharding = getattr(model, "sharding", None)
    return sharding if isinstance(sharding, Sharding) else None


def find_module(root: nn.Module, name: str) -> nn.Module | None:
    """A submodule, if it exists and is on this pipeline stage."""
    module = dict(root.named_modules(remove_duplicate=False)).get(name)
    return None if isinstance(module, Absent) else module


def blocks_of(model: nn.Module) -> dict[str, nn.Module]:
    """This stage's blocks by name. Without a `sharding`: the members of the list of modules with the most weights."""
    if sharding := sharding_of(model):
        name = sharding.blocks
    else:
        lists = {name: m for name, m in model.named_modules() if isinstance(m, nn.ModuleList | nn.ModuleDict) and name}
        if not lists:
            return {}
        # A `ModuleDict` may also be a mere namespace around the embedding and the real list.
        alike = {name: m for name, m in lists.items() if len({type(child) for child in m.children()}) == 1} or lists
        name = max(alike, key=lambda name: sum(p.numel() for p in alike[name].parameters()))
    children = model.get_submodule(name).named_children()
    no_blocks = Absent | nn.ModuleList | nn.ModuleDict
    return {f"{name}.{key}": block for key, block in children if not isinstance(block, no_blocks)}


def accepts(model: nn.Module, argument: str) -> bool:
    """Whether the model's `forward` names an argument; `**kwargs` might swallow it unread."""
    inner = getattr(model, "_orig_mod", model)
    return argument in inspect.signature(type(inner).forward).parameters


def has_head(model: nn.Module) -> bool:
    """A submodule that merely happens to be called `head` promises nothing about `forward`."""
    return sharding_of(model) is not None or inspect.isfunction(getattr(type(model), "head", None))
