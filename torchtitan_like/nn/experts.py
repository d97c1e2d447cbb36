"""A mixture of SwiGLU experts that drops no token."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchtitan_like.nn.context import Context
from torchtitan_like.nn.decoder import Decoder, DecoderArgs
from torchtitan_like.nn.feed_forward import FeedForward
from torchtitan_like.nn.kernels import has_values, kernels_for
from torchtitan_like.nn.router import Router


@dataclass
class MixtureArgs(DecoderArgs):
    """The shape of a decoder with a mixture of experts."""

    n_experts: int = 0
    """The number of routed experts in a layer."""
    top_k: int = 2
    """The number of experts that each token goes to."""
    expert_dim: int = 0
    """The width of one expert. 0 takes `dim`."""
    normalise_top_k: bool = True
    """Whether the weights of a token's experts are scaled to add up to one."""

    laptop_limits: ClassVar[dict[str, int]] = {"n_experts": 16, "top_k": 4, "expert_dim": 32}

    def complete(self) -> None:
        super().complete()
        self.require_not_negative("n_experts", "expert_dim")
        if self.n_experts:
            self.expert_dim = self.expert_dim or self.dim
            if not 1 <= self.top_k <= self.n_experts:
                raise ValueError(f"top_k = {self.top_k} must be from 1 to n_experts = {self.n_experts}")

    def require_not_negative(self, *names: str) -> None:
        for name in names:
            if getattr(self, name) < 0:
                raise ValueError(f"{name} = {getattr(self, name)} must be 0 or more")


class MixtureDecoder(Decoder):
    """A `Decoder` whose `init_weights` also resets the load balancing of its routers."""

    def init_weights(self, buffer_device: torch.device | None = None) -> None:
        super().init_weights(buffer_device)
        for module in self.modules():
            if isinstance(module, Router):
                module.reset_balance()


def read_counts(counts: Tensor, total: int) -> list[int]:
    """Counts that add up to `total`, on the host. Where there are no values to read, routing is taken to be even."""
    if has_values(counts):
        return counts.tolist()
    return [(total + index) // len(counts) for index in range(len(counts))]


def inverse_of(order: Tensor) -> Tensor:
    """For a permutation, the one that undoes it."""
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))


class TakeRows(torch.autograd.Function):
    """`rows[taken]`, where `places` [rows, copies] says where each row goes.

    The backward pass then gathers too. Autograd's would scatter, which on a GPU needs a sort or adds in any order.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, taken: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        return rows.index_select(0, taken)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (places,) = ctx.saved_tensors
        copies = gradient.index_select(0, places.flatten())
        return copies if places.shape[1] == 1 else copies.unflatten(0, places.shape).sum(1), None, None


def grouped_linear(rows: Tensor, weight: Tensor, counts: Tensor, bias: Tensor | None = None) -> Tensor:
    """Multiply the first `counts[0]` rows by `weight[0]`, the next `counts[1]` by `weight[1]`, and so on."""
    if bias is not None:  # In float32, since its gradient adds up one row after another.
        experts = torch.repeat_interleave(counts, output_size=len(rows))
        biases = kernels_for(rows.device).take_rows(bias.float(), experts)
        return grouped_linear(rows, weight, counts) + biases.to(rows.dtype)
    aligned = weight.shape[1] % 8 == weight.shape[2] % 8 == 0
    if aligned and len(rows) and kernels_for(rows.device).can_group(rows):
        return kernels_for(rows.device).grouped_product(rows, weight, counts)
    groups, weight = rows.split(read_counts(counts, len(rows))), weight.to(rows.dtype)
    return torch.cat([F.linear(group, matrix) for group, matrix in zip(groups, weight.unbind(), strict=True)])


class Experts(nn.Module):
    """SwiGLU experts with their weights stacked as [experts, out, in]. One without tokens gets a gradient of zero."""

    def __init__(self, n_experts: int, dim: int, hidden_dim: int) -> None:
        super().__init__()
        self.w1 = nn.Parameter(torch.empty(n_experts, hidden_dim, dim))  # gate
        self.w3 = nn.Parameter(torch.empty(n_experts, hidden_dim, dim))  # up
        self.w2 = nn.Parameter(torch.empty(n_experts, dim, hidden_dim))  # down

    def forward(self, rows: Tensor, counts: Tensor) -> Tensor:
        """`rows` is sorted by expert, and `counts` says how many each has."""
        linear = partial(grouped_linear, counts=counts)
        return linear(F.silu(linear(rows, self.w1)) * linear(rows, self.w3), self.w2)


class Mixture(nn.Module):
    """The base of a layer that expert parallel can split. It sends each token to `top_k` of `n_experts` in `route`."""

    n_experts: int
    top_k: int
    experts: nn.Module
    """Holds the parameters to be dealt out, and no others. Each is stacked by expert."""
    dispatch: Callable[..., Tensor] | None = None
    """Set by expert parallel."""
    waves: int = 1
    """`dispatch` gets the rows in so many equal runs, each sorted by expert, with the counts of each run."""

    def route(
        self,
        run: Callable[[Tensor, Tensor], Tensor],
        x: Tensor,
        choices: Tensor,
        weights: Tensor,
        meanwhile: Callable[[], object] | None = None,
    ) -> Tensor:
        """The weighted sum of each token's experts. `run(rows, counts)` gets the rows for this rank's, sorted.

        Expert parallel calls `meanwhile` while the results travel back.
        """
        choices = choices.flatten()
        if self.waves > 1:
            wave = torch.arange(len(choices), device=choices.device) * self.waves // len(choices)
            choices = choices + self.n_experts * wave
        choices, order = choices.sort(stable=True)
        counts = choices.new_zeros(self.waves * self.n_experts).scatter_add_(0, choices, torch.ones_like(choices))

        is_cast = not x.is_meta and torch.is_autocast_enabled(x.device.type)  # Autocast does not know `grouped_mm`.
        dtype, kernels = torch.get_autocast_dtype(x.device.type) if is_cast else x.dtype, kernels_for(x.device)

        def run_sorted(rows: Tensor) -> Tensor:
            return self.dispatch(run, rows, counts, meanwhile) if self.dispatch else run(rows, counts)

        if in_one_pass := kernels.replacement("route", x):
            return in_one_pass(run_sorted, x, order, weights, dtype)
        places = inverse_of(order).view(-1, weights.shape[-1])
        rows = run_sorted(self.spread(x.flatten(0, -2), order, places).to(dtype))
        return self.combine(rows, weights, order, places)

    def spread(self, x: Tensor, order: Tensor, places: Tensor) -> Tensor:
        """A copy of each token for each of its experts, sorted by expert."""
        return TakeRows.apply(x, order // places.shape[1], places)

    def combine(self, rows: Tensor, weights: Tensor, order: Tensor, places: Tensor) -> Tensor:
        """Each token's weighted sum of the experts' sorted results."""
        by_token = TakeRows.apply(rows, places.flatten(), order[:, None]).view(*weights.shape, -1)
        return (by_token * weights.to(rows.dtype)[..., None]).sum(-2)


class MixtureOfExperts(Mixture):
    """A feed-forward layer: each token's routed experts, plus a shared one of width `shared_dim` if that is not 0."""

    def __init__(self, router: Router, dim: int, expert_dim: int, shared_dim: int = 0) -> None:
        super().__init__()
        self.router, self.n_experts, self.top_k = router, router.n_experts, router.top_k
        self.experts = Experts(router.n_experts, dim, expert_dim)
        self.shared = FeedForward(dim, shared_dim) if shared_dim else None
        self.active_weights = dim * (router.n_experts + 3 * (router.top_k * expert_dim + shared_dim))

    def forward(self, x: Tensor, context: Context) -> Tensor:
        counted = context.sample_weights
        if counted is not None and counted.shape[-1] < x.shape[1] and (split := context.sequence.tensor_split):
            counted = split.gather(counted)  # This is a module of `sharding.whole_sequence`.
        weights, choices = self.router(x, counted)
        shared: list[Tensor] = []
        meanwhile = None if (expert := self.shared) is None else lambda: shared.append(expert(x))
        routed = self.route(self.experts, x, choices, weights, meanwhile)
        return routed if self.shared is None else routed + (shared[0] if shared else self.shared(x))

    def flops_per_token(self, seq_len: int) -> int:
        return 6 * self.active_weights
