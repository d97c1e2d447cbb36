"""RMSNorm with a short backward pass on CPUs, where torch has no fused kernel for it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        plain = type(x) is Tensor and x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if plain and weight is not None and self.eps and not torch.compiler.is_compiling():
            return _FewPasses.apply(x, weight, self.eps)
        return F.rms_norm(x, self.normalized_shape, None if weight is None else weight.to(x.dtype), self.eps)


class _FewPasses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, scale = ctx.saved_tensors
        products = (gradient * x).reshape(-1, x.shape[-1])
        along_x = (products @ weight).view_as(scale) * scale**3 / x.shape[-1]
        return (gradient * weight).mul_(scale).addcmul_(x, along_x, value=-1), scale.flatten() @ products, None
