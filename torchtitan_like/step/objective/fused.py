"""The output layer and cross-entropy as one computation, in which the logits become their own gradient.

On a CPU, torch's `linear_cross_entropy` is as fast given the same chunks, but torch 2.11 lacks it.
"""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor, nn

from torchtitan_like.nn.kernels import kernels_for
from torchtitan_like.parallel.gradient_sum import add_product, sum_of
from torchtitan_like.protocols import IGNORE_INDEX
from torchtitan_like.runtime.device import kind_of
from torchtitan_like.runtime.threads import on_threads, usable_threads
from torchtitan_like.runtime.torch_private import has_hooks
from torchtitan_like.step.objective.chunked import KnownGradients


def ends_in_plain_linear(head: Callable[[Tensor], Tensor], output: nn.Module | None, hidden: Tensor) -> bool:
    """Whether the head returns just what a bare linear layer gives it, seen by trying it on one token."""
    if not isinstance(output, nn.Linear) or type(output).forward is not nn.Linear.forward:
        return False
    if output.bias is not None or "forward" in vars(output) or has_hooks(output):
        return False
    # Logits so large show a cap or a clamp that works in place.
    logits = 1e4 * torch.linspace(-1, 1, output.out_features, device=hidden.device)[None, None]
    given: list[Tensor] = []

    def swap(*_: object) -> Tensor:
        given.append(logits.clone())
        return given[-1]

    with output.register_forward_hook(swap), torch.no_grad(), torch.random.fork_rng(devices=[]):
        result = head(hidden[:1, :1])
    return len(given) == 1 and result is given[0] and not (result != logits).any()


def fused_loss(
    head: Callable[[Tensor], Tensor],
    output: nn.Linear,
    hidden: Tensor,
    labels: Tensor,
    weights: Tensor | float,
    size: int | None = None,
    note: Callable[[Tensor], None] | None = None,
) -> Tensor:
    """The sum of `weights` times the cross-entropy of `head(hidden)`, where the head ends in `output`.

    `note` gets the terms of that sum.
    """
    kind, device = kind_of(hidden.device), hidden.device.type
    size, features = size or kind.loss_chunk_tokens, _input_of(output, head, hidden)
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else features.dtype
    losses_and_errors = _compiled_losses_and_errors if kind.is_accelerator else _losses_and_errors
    # Where the step's sum is at hand, the gradient goes straight there: the step's backward pass starts from 1.
    step_sum = sum_of(output)
    with torch.no_grad(), torch.autocast(device, enabled=False):
        rows, matrix = features.flatten(0, 1).to(dtype), output.weight.to(dtype)
        weights = (weights * (labels != IGNORE_INDEX)).reshape(-1, 1)
        labels = labels.where(labels != IGNORE_INDEX, 0).reshape(-1, 1)
        total = rows.new_zeros((), dtype=torch.float32)
        row_gradient, matrix_gradient = torch.empty_like(rows), None
        if output.weight.requires_grad and step_sum is None:
            summed_in = output.weight.dtype if len(rows) <= size else torch.float32  # One chunk has no sum to round.
            matrix_gradient = torch.empty_like(matrix, dtype=summed_in)
        for start in range(0, len(rows), size):
            chunk = slice(start, start + size)
            losses, errors = losses_and_errors(rows[chunk], matrix, labels[chunk])
            total += losses.mul_(weights[chunk]).sum()
            if note:
                note(losses)
            # The weights scale the narrow side of each product, which saves a pass over the logits.
            torch.mm(errors, matrix, out=row_gradient[chunk]).mul_(weights[chunk])
            if step_sum is not None:
                step_sum.add_product(errors.T, (rows[chunk] * weights[chunk]).to(dtype))
            elif matrix_gradient is not None:
                add_product(matrix_gradient, errors.T, (rows[chunk] * weights[chunk]).to(dtype), first=start == 0)
            del errors
    return KnownGradients.apply(total, [row_gradient.view_as(features), matrix_gradient], features, output.weight)


def _input_of(output: nn.Linear, head: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    """What the head gives its output layer, which gets none of the tokens and so does no work."""
    given: list[Tensor] = []

    def take(_: nn.Module, args: tuple[Tensor, ...]) -> Tensor:
        given.append(args[0])
        return args[0][:, :0]

    with output.register_forward_pre_hook(take):
        head(hidden)
    return given[0]


def _losses_and_errors(rows: Tensor, matrix: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's loss, and its gradient for the logits: the probabilities less one at the label."""
    # Rows that are an odd number of cache lines apart do not evict each other, which saves the products a tenth.
    size = len(matrix)
    padded = rows.new_empty(len(rows), size + (16 - size) % 32)
    padded[:, size:] = -torch.inf
    torch.mm(rows, matrix.T, out=padded[:, :size])
    padded[:, :size].gather(1, labels)  # It refuses a label that is out of range, which the kernel would not.
    with on_threads(usable_threads()):  # Each row's softmax is one thread's.
        right = (kernels_for(rows.device).replacement("softmax_at", padded) or _softmax_at)(padded, labels)
    losses = -right.log()
    lost = right[:, 0] < 1e-18  # Too small for the softmax to keep; such tokens are rare, and done again.
    if lost.any():
        losses[lost] = -(rows[lost] @ matrix.T).float().log_softmax(-1).gather(1, labels[lost])
    return losses, padded[:, :size].scatter_(1, labels, (right - 1).to(rows.dtype))


def _softmax_at(logits: Tensor, labels: Tensor) -> Tensor:
    """Turn logits into probabilities in place. Returns those at the labels, in float32."""
    wide = logits.float()
    logits.copy_(torch.softmax(wide, -1, out=wide))
    return wide.gather(1, labels)


def _compiled_losses_and_errors(rows: Tensor, matrix: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """`_losses_and_errors` for a GPU, whose fast products need rows that start at aligned addresses."""
    size = len(matrix)
    padded = rows.new_empty(len(rows), size + -size % 64)
    padded[:, size:] = -torch.inf
    logits = torch.mm(rows, matrix.T, out=padded[:, :size])
    picked = logits.gather(1, labels)
    return _compiled_errors()(padded, labels) - picked, logits


def _errors_in_place(logits: Tensor, labels: Tensor) -> Tensor:
    """Turn logits into the probabilities less one at the label. Returns the log of each softmax's denominator."""
    wide = logits.float()
    peak = wide.amax(-1, keepdim=True)
    total = (wide - peak).exp().sum(-1, keepdim=True)
    is_label = torch.arange(logits.shape[-1], device=logits.device) == labels
    logits.copy_((wide - peak).exp() / total - is_label.float())
    return peak + total.log()


@cache
def _compiled_errors() -> Callable[[Tensor, Tensor], Tensor]:
    return torch.compile(_errors_in_place, dynamic=False)
