"""The attention kernel for use outside a run, which chooses its kernels by itself."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from torchtitan_like.kernels.attention import attention
from torchtitan_like.kernels.library import library
from torchtitan_like.kernels.own import OwnKernels
from torchtitan_like.nn.kernels import on_cpu_tensors
from torchtitan_like.nn.masking import Masking

OPERATOR = torch.ops.torchtitan_like.attention.default


def causal_attention(q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Over [batch, seq, heads, dim]. Returns the result, and what the backward pass needs of each softmax."""
    return attention(q, k, v, None, None, [0, 0, k.shape[1]], scale)


def use_own_attention(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is Masking and library() is not None:
            module.__class__ = _OwnMasking


class _OwnMasking(Masking):
    def forward(self, tokens: Tensor, document_ids: Tensor | None = None, past: int = 0) -> Callable[..., Tensor]:
        with on_cpu_tensors(OwnKernels()):
            return super().forward(tokens, document_ids, past)
