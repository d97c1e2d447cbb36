"""`nn.scan` as one Triton kernel, where a loop would launch several for each chunk. Importing this puts it in use."""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchtitan_like.console import notice
from torchtitan_like.nn.scan import scan, scan_by_chunk

_SIZES = (16, 32, 64, 128, 256)
"""Of a chunk and of a key. Triton's blocks are powers of two."""
_COLUMNS = 32
"""Of the state, in each program. Columns do not depend on each other."""


@triton.jit(do_not_specialize=["chunks", "batch"])  # So that the binary which was checked is the one that runs.
def _scan_kernel(  # type: ignore[no-untyped-def]
    decay,
    write,
    values,
    read,
    extra,
    first,
    states,
    errors,
    last,
    chunks,
    batch,
    POSITIONS: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    COLUMNS: tl.constexpr,
    REVERSE: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    positions, keys = tl.arange(0, POSITIONS), tl.arange(0, KEYS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    in_keys = positions[:, None] * KEYS + keys[None, :]
    in_values = positions[:, None] * VALUES + columns[None, :]
    in_state = keys[:, None] * VALUES + columns[None, :]

    state = tl.zeros((KEYS, COLUMNS), tl.float32)
    if first is not None:
        state += tl.load(first + row * KEYS * VALUES + in_state)
    for step in range(chunks):
        chunk = (chunks - 1 - step if REVERSE else step) * batch + row
        seen = state.to(states.dtype.element_ty)
        tl.store(states + chunk * KEYS * VALUES + in_state, seen)
        error = tl.load(values + chunk * POSITIONS * VALUES + in_values)
        if read is not None:
            error = (error - tl.dot(tl.load(read + chunk * POSITIONS * KEYS + in_keys), seen)).to(seen.dtype)
        tl.store(errors + chunk * POSITIONS * VALUES + in_values, error)
        written = tl.trans(tl.load(write + chunk * POSITIONS * KEYS + in_keys))
        state = state * tl.load(decay + chunk) + tl.dot(written, error)
        if extra is not None:
            state += tl.load(extra + chunk * KEYS * VALUES + in_state)
    tl.store(last + row * KEYS * VALUES + in_state, state)


def scan_at_once(
    decay: Tensor,
    write: Tensor,
    values: Tensor,
    read: Tensor | None,
    extra: Tensor | None,
    first: Tensor | None,
    reverse: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    (chunks, batch, positions, keys), width = write.shape, values.shape[-1]
    inputs = (None if x is None else x.contiguous() for x in (decay, write, values, read, extra, first))
    states, last = values.new_empty(chunks, batch, keys, width), decay.new_empty(batch, keys, width)
    errors = values.new_empty(values.shape)
    sizes = {"POSITIONS": positions, "KEYS": keys, "VALUES": width, "COLUMNS": _COLUMNS}
    _scan_kernel[batch, width // _COLUMNS](
        *inputs, states, errors, last, chunks, batch, **sizes, REVERSE=reverse, num_warps=4, num_stages=2
    )
    return states, errors, last


@cache
def _is_right(sizes: tuple[int, int, int], given: tuple[bool, ...], reverse: bool, device: torch.device) -> bool:
    """Triton has miscompiled such kernels for some GPUs, so each variant is first compared with the loop."""
    generator, (positions, keys, width), chunks, batch = torch.Generator(device).manual_seed(0), sizes, 5, 3

    def draw(*shape: int) -> Tensor:
        return torch.randn(chunks, batch, *shape, generator=generator, device=device) / shape[-1] ** 0.5

    write, values, read = (draw(positions, size).bfloat16() for size in (keys, width, keys))
    optional = zip((read, draw(keys, width).bfloat16(), draw(keys, width)[0]), given, strict=True)
    inputs: Any = [draw(1, 1).sigmoid(), write, values, *(x if is_given else None for x, is_given in optional), reverse]
    try:
        pairs = zip(scan_at_once(*inputs), scan_by_chunk(*inputs), strict=True)
    except triton.TritonError as error:  # Such as too little shared memory for these sizes.
        notice(f"Triton cannot build the delta rule's kernel for this GPU, so a slower loop takes its place: {error}")
        return False
    is_wrong = any(~((found - wanted).float().norm() <= 0.02 * wanted.float().norm()) for found, wanted in pairs)
    if is_wrong:
        notice("Triton's kernel for the delta rule gives wrong values on this GPU, so a slower loop takes its place.")
    return not is_wrong


@scan.register_kernel("cuda")
def _on_gpu(
    decay: Tensor,
    write: Tensor,
    values: Tensor,
    read: Tensor | None,
    extra: Tensor | None,
    first: Tensor | None,
    reverse: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    (positions, keys), width = write.shape[2:], values.shape[-1]
    fits = values.dtype == torch.bfloat16 and positions in _SIZES and keys in _SIZES and width % _COLUMNS == 0
    given = tuple(x is not None for x in (read, extra, first))
    run = scan_at_once if fits and _is_right((positions, keys, width), given, reverse, values.device) else scan_by_chunk
    return run(decay, write, values, read, extra, first, reverse)
