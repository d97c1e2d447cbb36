"""Each parameter's norm, or that of a tensor that is cut like it, the same in every layout."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from torchtitan_like.callback import TrainState
from torchtitan_like.model.names import local, named_parameters


def squared_norms(
    trainer: TrainState, of: Callable[[nn.Parameter], Tensor | None], dtype: torch.dtype = torch.float64
) -> dict[str, float]:
    """By name, in the model's order. All ranks call it together, and it makes the host wait for the device."""
    planned = dict(trainer.blueprint.named_parameters())
    rows = {parameter: row for row, parameter in enumerate(planned.values())}
    aliases = dict(trainer.blueprint.named_parameters(remove_duplicate=False))
    table = torch.zeros(len(planned), 2, dtype=torch.float64, device=trainer.device)
    for name, parameter in named_parameters(trainer.model_parts).items():
        if name in aliases and parameter.is_floating_point():
            row, tensor = table[rows[aliases[name]]], of(parameter)
            row[0] = local(parameter.detach()).numel()
            if tensor is not None:
                part = local(tensor.detach())
                row[1] = torch.linalg.vector_norm(part, dtype=torch.promote_types(part.dtype, dtype)).double().square()
    totals = trainer.parallel_dims.all_reduce(table, "world").tolist()
    # The elements that the ranks hold between them tell how many copies there are.
    return {
        name: squares * parameter.numel() / max(elements, 1)
        for (name, parameter), (elements, squares) in zip(planned.items(), totals, strict=True)
    }
