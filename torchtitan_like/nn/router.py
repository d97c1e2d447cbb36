"""Which experts each token goes to, and the two ways of keeping their loads even."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchtitan_like.nn.auxiliary import AuxiliaryLoss, weights_by_token


class Router(nn.Module):
    """Chooses each token's experts. This base class does no load balancing.

    A subclass may change its balancing state only in `rebalance`, between steps, so that no layout changes the run.
    """

    def __init__(self, dim: int, n_experts: int, top_k: int, normalise: bool = True, scale: float = 1.0) -> None:
        super().__init__()
        self.n_experts, self.top_k, self.normalise, self.scale = n_experts, top_k, normalise, scale
        self.weight = nn.Parameter(torch.empty(n_experts, dim))
        self.counts: Tensor | None = None

    def forward(self, x: Tensor, sample_weights: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Each token's weights and experts, both [batch, seq, top_k]."""
        with torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False):  # bfloat16 scores often tie.
            scores = self.score(F.linear(x.float(), self.weight.float()))
        choices = self.choose(scores.detach())
        if sample_weights is not None and scores.requires_grad:
            sample_weights = weights_by_token(sample_weights, scores)
            scores.register_hook(partial(self._count, choices, sample_weights))
            scores = self.add_losses(scores, sample_weights)
        weights = scores.gather(-1, choices)
        if self.normalise:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return weights * self.scale, choices

    def _count(self, choices: Tensor, sample_weights: Tensor, gradient: Tensor) -> None:
        """Runs on the way backward, which validation never takes and recomputation does not repeat."""
        if self.counts is None:
            self.counts = choices.new_zeros(self.n_experts)
        real = (sample_weights != 0).long()[..., None].expand_as(choices)
        self.counts.scatter_add_(0, choices.flatten(), real.flatten())

    def take_counts(self) -> Tensor | None:
        """Returns this rank's tokens for each expert since the last call, or None if no backward pass has come by."""
        counts, self.counts = self.counts, None
        return counts

    def score(self, logits: Tensor) -> Tensor:
        """Turns the logits [batch, seq, experts] into scores."""
        return logits.softmax(-1)

    def choose(self, scores: Tensor) -> Tensor:
        """Returns each token's experts, [batch, seq, top_k]."""
        return scores.topk(self.top_k).indices

    def add_losses(self, scores: Tensor, sample_weights: Tensor) -> Tensor:
        """Returns the scores. A subclass passes them through an `AuxiliaryLoss` here."""
        return scores

    def reset_balance(self) -> None:
        """Forgets what `rebalance` has learnt."""

    def rebalance(self, counts: Tensor) -> None:
        """Is called after each step, with the number of tokens that each expert got in the global batch."""


class AuxiliaryLossRouter(Router):
    """Softmax scores, with the loss `coefficient * n_experts * sum(load * mean score)` of Switch Transformer.

    The load, in choices per token, is that of the step before. The loss is then a plain sum over tokens, whose gradient
    any pipeline stage can add by itself.
    """

    excess_load: Tensor

    def __init__(self, dim: int, n_experts: int, top_k: int, normalise: bool, coefficient: float) -> None:
        super().__init__(dim, n_experts, top_k, normalise)
        self.coefficient = coefficient
        self.balance = AuxiliaryLoss("balance")
        self.register_buffer("excess_load", torch.zeros(n_experts))

    def add_losses(self, scores: Tensor, sample_weights: Tensor) -> Tensor:
        # Scores add up to one, so the even part of the load adds a constant.
        losses = self.n_experts * (scores * self.excess_load).sum(-1) + self.top_k
        return self.balance(scores, losses, sample_weights, self.coefficient)

    def reset_balance(self) -> None:
        self.excess_load.zero_()

    def rebalance(self, counts: Tensor) -> None:
        total = counts.sum()
        self.excess_load.copy_(self.top_k * (counts - total / self.n_experts) / total.clamp(min=1))


class BiasRouter(Router):
    """DeepSeek-V3's router: sigmoid scores, and a bias that sways which experts are chosen but not their weights.

    A token's experts all come from its `top_groups` best groups, which bounds the hosts that it is sent to.
    """

    expert_bias: Tensor
    float32_parameters = ("weight",)  # As `transformers` holds it.

    def __init__(
        self,
        dim: int,
        n_experts: int,
        top_k: int,
        normalise: bool,
        scale: float,
        *,
        rate: float,
        n_groups: int = 1,
        top_groups: int = 1,
    ) -> None:
        super().__init__(dim, n_experts, top_k, normalise, scale)
        self.rate, self.n_groups, self.top_groups = rate, n_groups, top_groups
        self.register_buffer("expert_bias", torch.zeros(n_experts))

    def score(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def choose(self, scores: Tensor) -> Tensor:
        scores = scores + self.expert_bias
        if self.top_groups < self.n_groups:
            groups = scores.unflatten(-1, (self.n_groups, -1))
            best = groups.topk(2).values.sum(-1).topk(self.top_groups).indices
            shut = scores.new_full(groups.shape[:-1], -torch.inf).scatter(-1, best, 0.0)
            scores = (groups + shut[..., None]).flatten(-2)
        return super().choose(scores)

    def reset_balance(self) -> None:
        self.expert_bias.zero_()

    def rebalance(self, counts: Tensor) -> None:
        self.expert_bias += self.rate * (counts.sum() - self.n_experts * counts).sign()
