"""The sums of `training.exact`, which come out the same wherever their terms were computed.

The global batch is cut into units, and unit j goes to data rank j modulo their number. Each unit's gradient travels by
all-to-all to the owners of its pieces, who add them to one running sum in the order of j, as one process would.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from torchtitan_like.errors import ConfigError
from torchtitan_like.model.names import local, plain_name
from torchtitan_like.parallel.branching import SameOrder
from torchtitan_like.parallel.data_parallel import fsdp_modules
from torchtitan_like.runtime.device import kind_of
from torchtitan_like.runtime.dims import ParallelDims
from torchtitan_like.runtime.threads import on_threads, usable_threads
from torchtitan_like.runtime.torch_private import stored_parameter

_SOURCES = {"fsdp": "loss", "efsdp": "eloss"}
"""For the ranks that share one copy of a weight, the ranks that each compute a gradient for it."""
Watch = Callable[[str, int, Tensor], None]
"""It gets each gradient's name, the number of this rank's earlier units, and its value."""


def deal_rows(x: Tensor, unit: int, shift: int, dims: ParallelDims) -> Tensor:
    """Exchanges this rank's block of the batch's rows for its units, each dealt `shift` ranks further than usual."""
    ranks, rank, rows = dims.size("batch"), dims.index("batch"), len(x)
    if ranks == 1:
        return x
    takers = [(row // unit + shift) % ranks for row in range(rows * ranks)]
    own = takers[rank * rows : (rank + 1) * rows]
    to_each, from_each = Counter(own), Counter(row // rows for row, taker in enumerate(takers) if taker == rank)
    by_taker = (
        torch.tensor(own).argsort(stable=True).to(x.device, non_blocking=True)
    )  # A list would make the host wait.
    sent, received = x[by_taker], x.new_empty(from_each.total(), *x.shape[1:])
    incoming, outgoing = ([counts[other] for other in range(ranks)] for counts in (from_each, to_each))
    dist.all_to_all_single(received, sent.contiguous(), incoming, outgoing, dims.get_group("batch"))
    return received


@dataclass(eq=False)
class _RunningSum:
    name: str
    parameter: nn.Parameter
    total: Tensor | None = None
    """Between ranks, it is flat, and replicas each hold a part of their shard."""
    units: int = 0

    def __post_init__(self) -> None:
        sharding: dict[str, Any] = {}
        if isinstance(self.parameter, DTensor):
            sharding = dict(
                zip(self.parameter.device_mesh.mesh_dim_names or (), self.parameter.placements, strict=True)
            )
        self.axis = next((axis for axis in _SOURCES if axis in sharding), None)
        self.dim = sharding[self.axis].dim if self.axis else 0


@dataclass
class _Bucket:
    pieces: dict[_RunningSum, Tensor] = field(default_factory=dict)
    """Each [replica, shard, elements]."""
    elements: int = 0


class OrderedSum:
    """Takes each gradient as the backward pass leaves it, so that neither autograd nor FSDP adds any up."""

    def __init__(self, parts: list[nn.Module], dims: ParallelDims) -> None:
        self.dims, self.shift, self.is_on = dims, 0, False
        self._in_embedding = False
        self._watch: Watch | None = None
        self._sums: dict[tuple[nn.Parameter, bool], _RunningSum] = {}
        self._buckets: dict[str, _Bucket] = {}
        self._arrive: Callable[[], None] | None = None
        self._hooked: set[Tensor] = set()
        self._order = SameOrder(
            dims,
            "training.exact needs all ranks to use the same weights in each pass, and the model has chosen others on "
            "some. Use every weight, if only on no tokens, or turn training.exact off",
        )
        for part in parts:
            names = {parameter: plain_name(name) for name, parameter in part.named_parameters()}
            for module in dict.fromkeys([part, *fsdp_modules([part])]):
                places = [
                    (owner, attribute, names[parameter], parameter)
                    for owner in module.modules()  # type: ignore[attr-defined]
                    for attribute, parameter in owner.named_parameters(recurse=False)
                ]
                module.register_forward_pre_hook(partial(self._hook_leaves, places))  # type: ignore[attr-defined]

    @contextmanager
    def summing(self, shift: int, units: int, watch: Watch | None = None) -> Iterator[None]:
        """It surrounds the passes of so many units. Afterwards the parameters have their gradients."""
        self.shift, self._watch, self.is_on = shift, watch, True
        try:
            yield
            for axis in list(self._buckets):
                self._send(axis)
            self._wait()
            self._order.check()
            if repeated := next((each.name for each in self._sums.values() if each.units > units), None):
                raise ConfigError(
                    f"training.exact needs one gradient of {repeated} for each microbatch, and the model gives more; "
                    "where it calls torch.utils.checkpoint, pass use_reentrant=False"
                )
            while self._sums:
                self._hand_over(self._sums.pop(next(iter(self._sums))))
        finally:
            self._sums, self._buckets, self._arrive, self.is_on = {}, {}, None, False

    @contextmanager
    def in_embedding(self) -> Iterator[None]:
        """Gradients that arrive within it are summed apart from other uses of the same weights, as in a pipeline."""
        self._in_embedding = True
        try:
            yield
        finally:
            self._in_embedding = False

    def _hook_leaves(self, places: list[tuple[nn.Module, str, str, nn.Parameter]], *_: Any) -> None:
        """FSDP puts other tensors in the parameters' places, which first exist when their module is called."""
        for owner, attribute, name, parameter in places:
            leaf = stored_parameter(owner, attribute)
            if leaf is not None and leaf.requires_grad and leaf not in self._hooked:
                self._hooked.add(leaf)
                leaf.register_post_accumulate_grad_hook(partial(self._take, name, parameter))

    def _take(self, name: str, parameter: nn.Parameter, leaf: Tensor) -> None:
        if not self.is_on or leaf.grad is None:
            return
        if (key := (parameter, self._in_embedding)) not in self._sums:
            self._sums[key] = _RunningSum(name, parameter)
        running, gradient, leaf.grad = self._sums[key], leaf.grad, None
        self._order.note(name)
        if self._watch:
            self._watch(name, running.units, local(gradient))
        if isinstance(gradient, DTensor) and isinstance(leaf, DTensor):  # Tensor parallel's sum, within the unit.
            gradient = gradient.redistribute(placements=leaf.placements).to_local()
        if running.axis and self.dims.size(_SOURCES[running.axis]) > 1:
            self._queue(running, running.axis, gradient)
        else:
            # From +0, no sum is ever -0, so the zeros of a unit that is only padding change nothing.
            with on_threads(usable_threads()):
                running.total = torch.zeros_like(local(parameter)) if running.total is None else running.total
            _add(running.total, gradient.to(running.total.device))
        running.units += 1

    def _queue(self, running: _RunningSum, axis: str, gradient: Tensor) -> None:
        if axis in self._buckets and next(iter(self._buckets[axis].pieces)).units != running.units + 1:
            self._send(axis)  # It holds the end of another unit.
        shards = _cut(gradient, running.dim, self.dims.size(axis)).flatten(1)
        bucket = self._buckets.setdefault(axis, _Bucket())
        bucket.pieces[running] = _cut(shards, 1, self.dims.dp_replicate)
        bucket.elements += running.parameter.numel()
        if bucket.elements >= (2**27 if self.dims.kind.is_accelerator else 2**22):
            self._send(axis)

    def _send(self, axis: str) -> None:
        """One exchange at a time is under way, beside the backward pass."""
        self._wait()
        pieces, sources = self._buckets.pop(axis).pieces, _SOURCES[axis]
        sent = torch.cat(list(pieces.values()), dim=2).flatten(0, 1)
        received, sizes = torch.empty_like(sent), {running: piece.shape[2] for running, piece in pieces.items()}
        work: Any = dist.all_to_all_single(received, sent, group=self.dims.get_group(sources), async_op=True)
        first = self.shift * len(received) // self.dims.size("batch")

        def arrive() -> None:
            work.wait()
            weight = local(next(iter(sizes)).parameter)
            totals = torch.cat([weight.new_zeros(n) if each.total is None else each.total for each, n in sizes.items()])
            terms = received.to(totals.device).unbind()
            for term in (*terms[first:], *terms[:first]):
                _add(totals, term)
            for running, total in zip(sizes, totals.split(list(sizes.values())), strict=True):
                running.total = total

        self._arrive = arrive

    def _wait(self) -> None:
        arrive, self._arrive = self._arrive, None
        if arrive:
            arrive()

    @torch.no_grad()
    def _hand_over(self, running: _RunningSum) -> None:
        parameter, total, own = running.parameter, running.total, local(running.parameter)
        assert total is not None
        if self.dims.dp_replicate > 1:
            part = total.to(self.dims.device)
            total = part.new_empty(self.dims.dp_replicate, len(part))
            dist.all_gather(list(total.unbind()), part, group=self.dims.get_group("dp_replicate"))
        if total.shape != own.shape:  # Any padding is at the end, since FSDP cuts only the first dimension unevenly.
            total = total.flatten()[: own.numel()].view(own.shape)
        total = total.to(own.device)
        if isinstance(parameter, DTensor):
            layout = {"shape": parameter.shape, "stride": parameter.stride()}
            total = DTensor.from_local(total, parameter.device_mesh, parameter.placements, **layout)  # type: ignore[arg-type]
        parameter.grad = total if parameter.grad is None else parameter.grad.add_(total)


def _add(total: Tensor, term: Tensor) -> None:
    """A CPU first makes a float32 copy of a bfloat16 term, so there it goes in pieces that stay in the cache."""
    pieces = 1 if kind_of(total.device).is_accelerator else 1 + total.numel() // 2**18
    with on_threads(usable_threads()):
        for part, piece in zip(total.chunk(pieces), term.chunk(pieces), strict=True) if pieces > 1 else [(total, term)]:
            part.add_(piece)


def _cut(x: Tensor, dim: int, count: int) -> Tensor:
    """`count` equal chunks along `dim`, stacked. Zeros fill the last."""
    if missing := -x.shape[dim] % count:
        x = torch.cat([x, x.new_zeros(*x.shape[:dim], missing, *x.shape[dim + 1 :])], dim)
    return x.unflatten(dim, (count, x.shape[dim] // count)).movedim(dim, 0)


def exact_norm(shards: Sequence[Tensor], dims: ParallelDims) -> Tensor:
    """Returns the norm of all ranks' shards. No data rank cuts a row, so a row's sum is the same in any layout.

    Those sums are added up as whole numbers, one total for each exponent, which no order changes.
    """
    totals = torch.zeros(256, dtype=torch.long, device=dims.device)
    for shard in (shard for shard in shards if shard.numel()):
        rows = shard.flatten(0, -2) if shard.ndim > 1 else shard.reshape(-1, 1)
        at_once = math.ceil((2**26 if kind_of(rows.device).is_accelerator else 2**18) / rows.shape[1])
        with on_threads(usable_threads()):
            bits = torch.cat([_row_squares(some.float()) for some in rows.split(at_once)]).view(torch.int32)
        exponents, mantissas = (bits >> 23 & 255).to(dims.device), (bits & 2**23 - 1).to(dims.device)
        totals.index_add_(0, exponents, mantissas.long() + 2**23 * (exponents > 0))
    dims.all_reduce(totals, "world")
    values = totals.double().ldexp(torch.arange(256, device=dims.device).clamp(min=1).double() - 150)
    return values.sum().sqrt().where(totals[255] == 0, math.nan).float()


def _row_squares(rows: Tensor) -> Tensor:
    """Sums each row's squares by folding it in half repeatedly. A kernel's order would depend on the shape."""
    squares = rows * rows
    while (half := squares.shape[1] // 2) > 0:
        squares[:, :half] += squares[:, -half:]
        squares = squares[:, :-half]
    return squares[:, 0].clone()
