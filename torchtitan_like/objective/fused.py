"""The output layer and cross-entropy as one computation, for a CPU, where every pass over the logits shows.

torch's `linear_cross_entropy` is as fast given the same chunks, but torch 2.11 lacks it.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from torchtitan_like.nn.kernels import kernels_for
from torchtitan_like.objective.chunked import CHUNK_TOKENS, KnownGradients
from torchtitan_like.protocols import IGNORE_INDEX
from torchtitan_like.runtime.threads import on_threads, usable_threads
from torchtitan_like.runtime.torch_private import has_hooks


def ends_in_plain_linear(head: Callable[[Tensor], Tensor], output: nn.Module | None, hidden: Tensor) -> bool:
    """Whether the head returns just what a bare linear layer gives it, seen by trying it on one token."""
    if type(output) is not nn.Linear or output.bias is not None or "forward" in vars(output) or has_hooks(output):
        return False
    # Logits so large show a cap or a clamp that works in place.
    logits = 1e4 * torch.linspace(-1, 1, output.out_features, device=hidden.device)[None, None]
    given: list[Tensor] = []

    def swap(*_: object) -> Tensor:
        given.append(logits.clone())
        return given[-1]

    with output.register_forward_hook(swap), torch.no_grad(), torch.random.fork_rng(devices=[]):
        result = head(hidden[:1, :1])
    return len(given) == 1 and result is given[0] and torch.equal(result, logits)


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
    size, features = size or CHUNK_TOKENS["cpu"], _input_of(output, head, hidden)
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else features.dtype
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        rows, matrix = features.flatten(0, 1).to(dtype), output.weight.to(dtype)
        weights = (weights * (labels != IGNORE_INDEX)).reshape(-1, 1)
        labels = labels.where(labels != IGNORE_INDEX, 0).reshape(-1, 1)
        total = torch.zeros((), dtype=torch.float32)
        row_gradient = torch.empty_like(rows)
        summed_in = output.weight.dtype if len(rows) <= size else torch.float32  # One chunk has no sum to round.
        matrix_gradient = torch.empty_like(matrix, dtype=summed_in) if output.weight.requires_grad else None
        for start in range(0, len(rows), size):
            chunk = slice(start, start + size)
            losses, errors = _losses_and_errors(rows[chunk], matrix, labels[chunk])
            total += losses.mul_(weights[chunk]).sum()
            if note:
                note(losses)
            # The weights scale the narrow side of each product, which saves a pass over the logits.
            torch.mm(errors, matrix, out=row_gradient[chunk]).mul_(weights[chunk])
            if matrix_gradient is not None:
                _accumulate(matrix_gradient, errors.T, (rows[chunk] * weights[chunk]).to(dtype), first=start == 0)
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


def _accumulate(total: Tensor, left: Tensor, right: Tensor, first: bool) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right, beta=0 if first else 1)
    else:
        (total.copy_ if first else total.add_)(left @ right)
