"""Every choice that a block makes by the kind of device."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from functools import cache, lru_cache
from importlib import import_module, metadata
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtitan_like.nn.attend import Attend, Mask


def installed_version(name: str) -> tuple[int, ...]:
    """Empty if the package is not installed."""
    versions = [each.version for each in metadata.distributions(name=name)]
    return tuple(int(number) for number in re.findall(r"\d+", versions[0])[:3]) if versions else ()


def is_fla_good(fla: tuple[int, ...], triton: tuple[int, ...]) -> bool:
    """Other versions of flash-linear-attention, or an older Triton, give wrong gradients on an H100 or refuse it."""
    return (0, 5, 2) <= fla < (0, 7) and triton >= (3, 7, 1)


# Asked inside a compiled block, it would break the graph.
_HAS_FLA = is_fla_good(installed_version("fla-core"), installed_version("triton"))
_HAS_CUDNN_ATTENTION = installed_version("nvidia-cudnn-cu13") >= (9, 15, 1) or installed_version(
    "nvidia-cudnn-cu12"
) >= (9, 15, 1)


def _generation(like: Tensor) -> int:
    """Of the NVIDIA GPU that it is on: 9 is Hopper, and 10 Blackwell. Anywhere else, 0."""
    return torch.cuda.get_device_properties(like.device).major if like.is_cuda and not torch.version.hip else 0


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    """cuDNN wants all of a call's tensors laid out alike."""
    return [x.contiguous().transpose(1, 2) for x in tensors]


def has_values(tensor: Tensor) -> bool:
    """False for meta and fake tensors, which stand in for real ones in plans and dry runs."""
    return tensor.untyped_storage().device.type != "meta"


class _GPUAttend(Attend):
    def fused(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
        """In float32 or under a mask, shared keys would take the kernel that keeps all the scores."""
        groups = q.shape[2] // k.shape[2]
        if groups > 1 and (v.dtype == torch.float32 or self.mask is not None):
            k, v = (x.repeat_interleave(groups, dim=2) for x in (k, v))
        return super().fused(q, k, v, scale)


@dataclass
class _LastQueries(_GPUAttend):
    """Causal attention for the last of the keys' positions, through the flash kernel if it takes the tensors."""

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float | None = None, sinks: Tensor | None = None
    ) -> Tensor:
        width, padding = v.shape[-1], q.shape[-1] - v.shape[-1]
        if v.dtype != torch.bfloat16 or sinks is not None or q.shape[-1] not in range(8, 193, 8) or padding < 0:
            return super().__call__(q, k, v, scale, sinks)
        k, v = k[:, self.first_key :], F.pad(v[:, self.first_key :], (0, padding))
        # To this operator, causal means aligned at the end. `causal_lower_right` calls it, but cannot be compiled.
        flash = torch.ops.aten._scaled_dot_product_flash_attention
        out = flash(*(x.transpose(1, 2).to(v.dtype) for x in (q, k, v)), is_causal=True, scale=scale)[0]
        return out.transpose(1, 2)[..., :width]


class Kernels:
    """A GPU's choices."""

    attend: type[Attend] = _GPUAttend

    def attention(self, mask: Mask, device: torch.device) -> Attend:
        queries, keys = mask.queries, mask.keys
        if mask.document_ids is None and (mask.window is None or len(keys) <= mask.window):
            if not mask.causal or queries.start == keys.stop - 1:
                return self.attend(first_key=keys.start)
            if len(queries) == len(keys):
                return self.attend(is_causal=True, first_key=keys.start)
            if queries.stop == keys.stop and self.has_flash(device):
                return _LastQueries(**vars(self.masked_attention(mask, device)))
        return self.masked_attention(mask, device)

    def has_flash(self, device: torch.device) -> bool:
        return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)

    def has_parts(self, q: Tensor, v: Tensor) -> bool:
        """Whether `attention_part` takes these. It is cuDNN's, whose gradients add up in any order."""
        fits = v.dtype == torch.bfloat16 and q.shape[-1] == v.shape[-1] in range(8, 129, 8) and q.shape[1] >= 256
        is_allowed = _HAS_CUDNN_ATTENTION and not torch.are_deterministic_algorithms_enabled()
        return fits and is_allowed and _generation(v) >= 9

    def attention_part(
        self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float | None
    ) -> tuple[Tensor, Tensor]:
        """Attention, and the log of each softmax's denominator as [batch, heads, seq]."""
        q, k, v = _heads_first(q, k, v)
        attend = torch.ops.aten._scaled_dot_product_cudnn_attention
        out, log_totals, *_ = attend(q, k, v, None, True, 0.0, causal, False, scale=scale)
        return out.transpose(1, 2), log_totals.flatten(2)

    def attention_part_backward(
        self, d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, log_totals: Tensor, causal: bool, scale: Any
    ) -> list[Tensor]:
        tensors, unused_seed = _heads_first(d_out, q, k, v, out), q.new_empty((), dtype=torch.long)
        unmasked = None, None, None, q.shape[1], k.shape[1], 0.0
        backward = torch.ops.aten._scaled_dot_product_cudnn_attention_backward
        gradients = backward(*tensors, log_totals[..., None], unused_seed, unused_seed, *unmasked, causal, scale=scale)
        return [x.transpose(1, 2) for x in gradients]

    def masked_attention(self, mask: Mask, device: torch.device) -> Attend:
        """Flex attention skips masked blocks, but is compiled for each length, and pays only on long sequences."""
        queries, keys = len(mask.queries), len(mask.keys)
        if queries < 128 or device.type == "meta" or (not torch.is_grad_enabled() and queries * keys <= 2048**2):
            return self.attend(mask=mask.dense(device), first_key=mask.keys.start)
        is_fixed = mask.document_ids is None and torch.is_grad_enabled() and not torch.compiler.is_compiling()
        blocks = _fixed_blocks(astuple(mask), device) if is_fixed else _blocks(mask, device)
        return self.attend(mask=blocks, flex=_flex, first_key=mask.keys.start)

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

    def replacement(self, name: str, like: Tensor) -> Callable[..., Tensor] | None:
        """One kernel for a whole operation, such as `delta_rule` or `route`, where the trainer has put one."""
        return None

    def delta_rule(self, k: Tensor, v: Tensor) -> Callable[..., Any] | None:
        """flash-linear-attention's `chunk_gated_delta_rule`, if a good version is installed and takes these tensors.

        It chooses its kernels by timing them, so two ranks need not get the same bits.
        """
        fits = v.dtype == torch.bfloat16 and k.shape[-1] <= 256 and k.shape[-1] % 2 == v.shape[-1] % 2 == 0
        if not (_HAS_FLA and fits and v.is_cuda) or torch.are_deterministic_algorithms_enabled():
            return None
        return _fla_delta_rule

    def grouped_product(self, rows: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
        weight = weight.to(rows.dtype)
        return _grouped_product(
            rows, weight if _generation(rows) == 9 else _ZeroWhereIdle.apply(weight, counts), counts
        )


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
        plain = type(x) is Tensor and x.dtype == torch.float32
        if plain and weight is not None and weight.dtype == x.dtype and eps and not torch.compiler.is_compiling():
            return _FewPasses.apply(x, weight, eps)
        return super().rms_norm(x, shape, weight, eps)

    def take_rows(self, rows: Tensor, indices: Tensor) -> Tensor:
        return rows.index_select(0, indices)

    def grouped_product(self, rows: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
        return _grouped_product(rows, weight.to(rows.dtype), counts)

    def can_group(self, rows: Tensor) -> bool:
        """Its shape function does not take float32."""
        return super().can_group(rows) or (rows.dtype == torch.float32 and has_values(rows))


_IN_USE = {"cuda": Kernels(), "cpu": CPUKernels()}


def kernels_for(device: torch.device) -> Kernels:
    """Returns the implementations of attention, norms and products that suit a device."""
    return _IN_USE["cpu" if device.type == "cpu" else "cuda"]


@contextmanager
def on_cpu_tensors(kernels: Kernels) -> Iterator[None]:
    """For a while, let CPU tensors take other kernels, as when they stand in for a GPU's."""
    before, _IN_USE["cpu"] = _IN_USE["cpu"], kernels
    try:
        yield
    finally:
        _IN_USE["cpu"] = before


def _fla_delta_rule(*args: Any, **kwargs: Any) -> Any:
    return import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule(*args, **kwargs)


def _blocks(mask: Mask, device: torch.device) -> Any:
    from torch.nn.attention.flex_attention import create_block_mask

    return _run_compiled(create_block_mask, mask.rule(), mask.rows, None, len(mask.queries), len(mask.keys), device)


@lru_cache(maxsize=32)
def _fixed_blocks(fields: tuple[Any, ...], device: torch.device) -> Any:
    return _blocks(Mask(*fields), device)


def _flex(*tensors: Tensor, **options: Any) -> Any:
    from torch.nn.attention.flex_attention import flex_attention

    return _run_compiled(flex_attention, *tensors, **options)


def _run_compiled(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Each chunk and window has a version. Past torch's limit of 8 it would run eagerly, and keep all the scores."""
    if torch.compiler.is_compiling():
        return function(*args, **kwargs)
    compiled = _compiled(function)
    with torch._dynamo.config.patch(recompile_limit=128):
        return compiled(*args, **kwargs)


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """As one operator, whose result selective checkpointing can keep."""
    return torch.compile(function, dynamic=False, options={"wrap_inductor_compiled_regions": True})


def _grouped_product(rows: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
    return F.grouped_mm(rows, weight.mT, offs=counts.cumsum(0, dtype=torch.int32))


class _ZeroWhereIdle(torch.autograd.Function):
    """On Blackwell and on AMD's GPUs, `grouped_mm` leaves the gradient of an expert without rows unwritten."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, counts: Tensor) -> Tensor:
        ctx.save_for_backward(counts)
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.where(ctx.saved_tensors[0][:, None, None] > 0, 0), None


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
        with torch.autocast("cpu", enabled=False):
            along_x, of_weight = (products @ weight).view_as(scale) * scale**3 / x.shape[-1], scale.flatten() @ products
        return (gradient * weight).mul_(scale).addcmul_(x, along_x, value=-1), of_weight, None
