"""An optimizer of your own: Adam with one mean square for each row of a matrix, in place of one for each element.

torchtitan-like train debug --job.imports examples/row_adam.py --optimizer.name row_adam.RowAdam
"""

from collections.abc import Iterable

import torch


class RowAdam(torch.optim.Optimizer):
    def __init__(self, params: Iterable[torch.Tensor], lr: float, weight_decay: float, beta: float = 0.9) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "beta": beta})

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                state, squares = self.state[weight], weight.grad.square().mean(-1, keepdim=True)
                if not state:
                    state.update(mean=weight.grad.clone(), squares=squares)
                state["mean"].lerp_(weight.grad, 1 - group["beta"])
                state["squares"].lerp_(squares, 0.05)
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.addcdiv_(state["mean"], state["squares"].sqrt() + 1e-8, value=-group["lr"])
