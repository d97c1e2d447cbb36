"""Initial weights by the library's own rules, for the few parameters that have storage at a time."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from torchtitan_like.models.transformers.wrapper import our_name
from torchtitan_like.runtime.device import seeded
from torchtitan_like.runtime.torch_private import without_function_modes


@torch.no_grad()
def init_weights(model: Any, constructed: Callable[[], dict[str, Tensor]]) -> None:
    """`constructed` has the values that the constructor gives, for the parameters that no rule sets."""
    real = {name: weight for name, weight in model.named_parameters(remove_duplicate=False) if not weight.is_meta}
    with _untied(model):
        names = list(real) or [name for name, _ in model.named_buffers()]
        _apply_rules(model, names)
        if unset := [name for name, weight in real.items() if weight.isnan().any() and name in constructed()]:
            for name in unset:
                real[name].copy_(constructed()[name])
            _apply_rules(model, names)


def _apply_rules(model: Any, names: list[str]) -> None:
    """As `initialize_weights` does, from the inside out, but only on the way to these tensors."""
    paths = {".".join(name.split(".")[:depth]) for name in names for depth in range(name.count(".") + 1)}

    def visit(path: str, module: nn.Module, owner: Any) -> None:
        owner = module if isinstance(module, transformers.PreTrainedModel) else owner
        for key, child in module.named_children():
            if (inner := f"{path}.{key}".lstrip(".")) in paths:
                visit(inner, child, owner)
        with suppress(NotImplementedError):  # It copies from a parameter without storage.
            owner._init_weights(module)

    visit("", model, model)


@contextmanager
def _untied(model: Any) -> Iterator[None]:
    """The library ties afterwards, so the rule for a head must not reach the embedding."""
    with ExitStack() as stack:
        for name, source in model.all_tied_weights_keys.items():
            path, _, key = our_name(name).rpartition(".")
            owner, source_owner = model.get_submodule(path), model.get_submodule(our_name(source).rpartition(".")[0])
            if owner is not source_owner and isinstance(weight := getattr(owner, key, None), nn.Parameter):
                stack.callback(setattr, owner, key, weight)
                setattr(owner, key, nn.Parameter(torch.empty_like(weight, device="meta")))
        yield


def constructor_values(build: Callable[[], nn.Module]) -> dict[str, Tensor]:
    """Of all parameters but the large ones, which are never left to the constructor."""

    def drop_large(module: nn.Module, name: str, weight: nn.Parameter) -> nn.Parameter:
        return nn.Parameter(weight.to("meta")) if weight.numel() > 2**20 and not weight.is_meta else weight

    hook = nn.modules.module.register_module_parameter_registration_hook(drop_large)  # type: ignore[arg-type]
    # The mode under which a parameter is drawn would mix in its seed, and which is first to ask depends on the layout.
    with hook, without_function_modes(), seeded(0, torch.device("cpu")):
        return {our_name(name): weight for name, weight in build().named_parameters() if not weight.is_meta}
