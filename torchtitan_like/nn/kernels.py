"""Every choice that a block makes by the kind of device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtitan_like.nn.attend import Attend, Mask


def has_values(tensor: Tensor) -> bool:
    """False for meta and fake tensors, which stand in for real ones in plans and dry runs."""
    return tensor.untyped_storage().device.type != "meta"


class Kernels:
    """A GPU's choices."""

    attend = Attend

    def attention(self, mask: Mask, device: torch.device) -> Attend:
        queries, keys = mask.queries, mask.keys
        if mask.document_ids is None and (mask.window is None or len(keys) <= mask.window):
            if not mask.causal or queries.start == keys.stop - 1:
                return self.attend(first_key=keys.start)
            if len(queries) == len(keys):
                return self.attend(is_causal=True, first_key=keys.start)
        return self.masked_attention(mask, device)

    def masked_attention(self, mask: Mask, device: torch.device) -> Attend:
        """Flex attention skips masked blocks, but pays only on long sequences."""
        if len(mask.queries) < 128 or device.type == "meta":
            return self.attend(mask=mask.dense(device), first_key=mask.keys.start)
        build, flex = _compiled_flex()
        blocks = build(mask.rule(), mask.rows, None, len(mask.queries), len(mask.keys), device=device)
        return self.attend(mask=blocks, flex=flex, first_key=mask.keys.start)

    def any_attention(self, mask: Mask) -> Callable[..., Tensor] | None:
        """A kernel that skips all that a mask hides by itself, where the trainer has put one."""
        return None

    def query_chunks(self, length: int, window: int | None, documents: bool) -> int:
        """Into how many equal chunks to cut so many causal queries."""
        return 1

    def value_width(self, k: Tensor, v: Tensor) -> int:
        return v.shape[-1]

    def rms_norm(self, x: Tensor, shape: Any, weight: Tensor | None, eps: float | None) -> Tensor:
        return F.rms_norm(x, shape, None if weight is None else weight.to(x.dtype), eps)

    def take_rows(self, rows: Tensor, indices: Tensor) -> Tensor:
        """Each device has one way to gather whose backward pass adds in a fixed order."""
        return rows[indices]

    def can_group(self, rows: Tensor) -> bool:
        """Whether `grouped_mm` takes these rows."""
        return rows.dtype == torch.bfloat16

    def delta_rule(self, k: Tensor, v: Tensor) -> Callable[..., Any] | None:
        """flash-linear-attention's `chunk_gated_delta_rule`, if it is installed and takes these tensors."""
        fits = v.dtype == torch.bfloat16 and k.shape[-1] <= 256 and k.shape[-1] % 2 == v.shape[-1] % 2 == 0
        return _fla_delta_rule() if fits and v.is_cuda else None


class _CPUAttend(Attend):
    def fused(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
        """The kernel is faster on many queries, and the heads that share keys can pass for more of them."""
        groups = q.shape[2] // k.shape[2]
        if groups == 1 or self.mask is None:
            return super().fused(q, k, v, scale)
        stacked = q.unflatten(2, (-1, groups)).transpose(2, 3).flatten(1, 2)
        out = Attend(mask=self.mask.repeat_interleave(groups, dim=-2))(stacked, k, v, scale)
        return out.unflatten(1, (-1, groups)).transpose(2, 3).flatten(2, 3)


class CPUKernels(Kernels):
    attend = _CPUAttend

    def masked_attention(self, mask: Mask, device: torch.device) -> Attend:
        """Flex attention has no backward pass here."""
        return self.attend(mask=mask.dense(device), first_key=mask.keys.start)

    def query_chunks(self, length: int, window: int | None, documents: bool) -> int:
        """The kernel skips no work under an explicit mask, and under `is_causal` only whole blocks of 512 keys."""
        if window is not None and window < length:
            return max(n for n in range(1, 17) if n == 1 or (length % n == 0 and length // n >= max(64, window // 4)))
        return 4 if length >= 512 and (documents or length < 1024) and length % 4 == 0 else 1

    def value_width(self, k: Tensor, v: Tensor) -> int:
        """The fused kernel needs values as wide as keys."""
        return max(k.shape[-1], v.shape[-1])

    def rms_norm(self, x: Tensor, shape: Any, weight: Tensor | None, eps: float | None) -> Tensor:
        """torch has no fused kernel for it here, and its backward pass is long."""
        plain = type(x) is Tensor and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if plain and weight is not None and eps and not torch.compiler.is_compiling():
            return _FewPasses.apply(x, weight, eps)
        return super().rms_norm(x, shape, weight, eps)

    def take_rows(self, rows: Tensor, indices: Tensor) -> Tensor:
        return rows.index_select(0, indices)

    def can_group(self, rows: Tensor) -> bool:
        """Its shape function does not take float32."""
        return super().can_group(rows) or (rows.dtype == torch.float32 and has_values(rows))


_IN_USE = {"cuda": Kernels(), "cpu": CPUKernels()}


def kernels_for(device: torch.device) -> Kernels:
    return _IN_USE["cpu" if device.type == "cpu" else "cuda"]


@contextmanager
def on_cpu_tensors(kernels: Kernels) -> Iterator[None]:
    """For a while, let CPU tensors take other kernels, as when they stand in for a GPU's."""
    before, _IN_USE["cpu"] = _IN_USE["cpu"], kernels
    try:
        yield
    finally:
        _IN_USE["cpu"] = before


@cache
def _fla_delta_rule() -> Callable[..., Any] | None:
    return import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule if find_spec("fla") else None


@cache
def _compiled_flex() -> tuple[Callable[..., Any], Callable[..., Any]]:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    return torch.compile(create_block_mask), torch.compile(flex_attention)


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
