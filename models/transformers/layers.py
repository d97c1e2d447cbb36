"""What is mixed into the classes of the library's blocks and experts, so that they meet our contract."""

from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchtitan_like.model.ends import first_output
from torchtitan_like.models.transformers.cuts import BlockCall
from torchtitan_like.nn import AuxiliaryLoss, BatchTotal, Mixture


def mix_in(module: nn.Module, mixin: type, **attributes: Any) -> None:
    """The module keeps its parameters, their names, and what `isinstance` says of it."""
    module.__class__ = _mixed(mixin, type(module))  # type: ignore[arg-type]
    for name, value in attributes.items():
        setattr(module, name, value)


@cache
def _mixed(mixin: type, cls: type) -> type:
    return type(cls.__name__, (mixin, cls), {})


def without_hub_kernels(model: nn.Module) -> None:
    """`kernels`, if installed, wraps some `forward`s to set a global, at which recomputed blocks cannot compile."""
    for module in model.modules():
        if "kernels" in Path(type(module).forward.__code__.co_filename).parts and "_kernel_funcs" in vars(module):
            module.__class__ = _unwrapped(type(module))  # type: ignore[arg-type]


@cache
def _unwrapped(cls: Any) -> type:
    return type(cls.__name__, (cls,), {"forward": cls.forward.__wrapped__})


@dataclass
class RouterLoss:
    """The library's `weight * n_experts * sum(load * mean score)`, with both means over all tokens of all layers."""

    routers: dict[str, int | None]
    """Each module that gives router logits, and their place among its results."""
    n_experts: int
    top_k: int
    weight: float

    def counts(self, scores: Tensor, real: Tensor) -> Tensor:
        """How often each expert is chosen for the `real` tokens of [batch, seq, ..., experts]."""
        choices = scores.topk(self.top_k).indices
        ones = real.view(*real.shape, *[1] * (choices.ndim - real.ndim)).expand_as(choices).flatten().double()
        return ones.new_zeros(self.n_experts).scatter_add_(0, choices.flatten(), ones)

    def by_token(self, scores: Tensor, counts: Tensor) -> Tensor:
        """The unweighted loss is the sum of these over all tokens and layers."""
        rows = counts.sum() / self.top_k
        return scores @ (self.n_experts * counts / rows.clamp(min=1) ** 2).to(scores.dtype)


class CalledBlock(nn.Module):
    """Takes `block(hidden, call)`, and returns the hidden state alone. The library's own call still works."""

    own_routers: tuple[str, ...] = ()
    balance: AuxiliaryLoss

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 2 or not isinstance(call := args[1], BlockCall):
            return super().forward(*args, **kwargs)
        return call.around(partial(self._called, call), args[0]) if call.around else self._called(call, args[0])

    def _called(self, call: BlockCall, hidden: Tensor) -> Tensor:
        hidden = first_output(super().forward(hidden, *call.args, **call.kwargs))
        logits: list[Any] = []
        for router in map(self.get_submodule, self.own_routers):
            logits.append(router.noted)
            router.noted = None  # type: ignore[assignment]
        return self._balanced(hidden, logits, *call.balance) if call.balance and logits else hidden

    def watch_routers(self, places: dict[str, int | None]) -> None:
        """`places` is this block's part of `RouterLoss.routers`."""
        self.own_routers, self.balance = tuple(places), AuxiliaryLoss("balance")
        for name, place in places.items():
            self.get_submodule(name).register_forward_hook(partial(_note, place))

    def _balanced(
        self, x: Tensor, logits: list[Tensor], loss: RouterLoss, total: BatchTotal, weights: Tensor
    ) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            scores = torch.stack([each.float().reshape(*x.shape[:2], -1) for each in logits], dim=2).softmax(-1)
            if (counts := total(loss.counts(scores.detach(), weights != 0))) is None:
                return x
            layers = len(loss.routers) // len(logits)  # The log has the mean over them.
            return self.balance(x, loss.by_token(scores, counts).sum(2), layers * (weights != 0), loss.weight / layers)


def _note(place: int | None, router: Any, args: Any, output: Any) -> None:
    router.noted = output if place is None else output[place]


class DealtExperts(Mixture):
    """For experts that are called with each token's hidden state, choices and weights."""

    @property
    def experts(self) -> nn.Module:  # type: ignore[override]
        return self

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        if self.dispatch is None:
            return super().forward(*args, **kwargs)
        x, choices, weights = *args, *kwargs.values()
        return self.route(self.on_rows, x, choices, weights).to(x.dtype)

    def on_rows(self, rows: Tensor, counts: Tensor) -> Tensor:
        """The library's own code, on those experts that are here. A spare row gives all a gradient, even if idle."""
        choices = F.pad(torch.repeat_interleave(counts, output_size=len(rows)), (0, 1))[:, None]
        self.num_experts = len(counts)
        try:
            return super().forward(F.pad(rows, (0, 0, 0, 1)), choices, torch.ones_like(choices, dtype=rows.dtype))[:-1]
        finally:
            self.num_experts = self.n_experts

    def flops_per_token(self, seq_len: int) -> int:
        return 6 * self.top_k * sum(weight[0].numel() for weight in self.parameters() if weight.ndim > 2)
