"""Counts the matrix products of one pass, by running the probe model on a short sequence."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from torchtitan_like.model.cheap_copy import FewRows, zeros_for_buffers
from torchtitan_like.model.contract import offered
from torchtitan_like.model.ends import call, shadowing
from torchtitan_like.model.info import ModelInfo, is_causal, maskings_of
from torchtitan_like.model.probe_model import CPU_DEVICE, ProbeModel
from torchtitan_like.nn.kernels import CPUKernels, on_cpu_tensors
from torchtitan_like.runtime.device import seeded

Cost = Callable[[int], float]
"""From a sequence's length to FLOPs for each token, forward and backward."""
_LENGTHS = (56, 12)  # Widths are seldom so, which lets a product show whether it is between two positions.
_aten = torch.ops.aten
_LEFT_FACTOR = {_aten.mm: 0, _aten.bmm: 0, _aten._grouped_mm: 0, _aten.addmm: 1, _aten.baddbmm: 1}


@dataclass
class Work:
    costs: dict[str, list[Cost]] = field(default_factory=lambda: defaultdict(list))
    """By block, with all that is outside them under the empty name."""
    called: set[str] = field(default_factory=set)
    """The modules that ran."""

    def flops(self, seq_len: int) -> float:
        return sum(cost(seq_len) for costs in self.costs.values() for cost in costs)


_COUNTED: WeakKeyDictionary[nn.Module, Work | None] = WeakKeyDictionary()


def work_of_a_pass(blueprint: nn.Module) -> Work | None:
    """Returns None for a model that takes no tokens, or cannot run on a CPU."""
    if blueprint not in _COUNTED:
        _COUNTED[blueprint] = count_a_pass(blueprint, PassCounter)
    return _COUNTED[blueprint]


def count_a_pass(blueprint: nn.Module, counter: type["PassCounter"]) -> Work | None:
    if not any(isinstance(module, nn.Embedding) for module in blueprint.modules()):
        return None
    for length in _LENGTHS:
        with suppress(Exception), seeded(0, CPU_DEVICE), torch.no_grad(), on_cpu_tensors(CPUKernels()):
            probed = ProbeModel(blueprint, 2, zeros_for_buffers(blueprint)).draw_batch(length)
            work = counter(probed, ModelInfo(blueprint)).count()
            # The probe model is in reference cycles, and a run collects those seldom.
            for parameter in probed.model.parameters():
                parameter.data = parameter.new_empty(0)
            vars(probed).clear()
            return work
    return None


def _declared(module: nn.Module) -> Cost | None:
    """A class's count is for its own `forward`, and not for one that a subclass puts in its place."""
    if isinstance(module, nn.RNNBase):
        weights = sum(weight.numel() for weight in module.parameters() if weight.ndim == 2)
        return lambda seq_len: 6 * weights
    for members in map(vars, (module, *type(module).__mro__)):
        if "flops_per_token" in members:
            return offered(module, "flops_per_token")
        if "forward" in members and members is not vars(module):
            break
    return None


def product_of(func: Any, args: Any, result: Any) -> tuple[int, Sequence[Tensor]]:
    """Returns an operator's FLOPs, forward and backward, and its factors. Only products and attention have any."""
    if (place := _LEFT_FACTOR.get(func.overloadpacket)) is not None:
        return 6 * result.numel() * args[place].shape[-1], args[place : place + 2]
    if func.overloadpacket is _aten.convolution:
        return 6 * result.numel() * args[1].shape[1:].numel(), args[:2]
    if "scaled_dot_product" in func.__name__:
        q, k, v = args[:3]
        return 6 * _attended_features(q, v) * k.shape[-2], (q, k, v)
    return 0, ()


def _attended_features(q: Tensor, v: Tensor) -> int:
    """Returns the multiplications that all queries make with one key and its value."""
    return q.shape[:-1].numel() * (q.shape[-1] + v.shape[-1])


def _attention(width: float, causal: bool, window: int | None, seq_len: int) -> float:
    """`width` has the features of all heads' keys and values. A causal query meets half of the keys, or its window."""
    window = min(window or seq_len, seq_len)
    return 3 * width * (2 * window - window**2 // max(seq_len, 1)) * (1 if causal else 2)


class PassCounter(TorchDispatchMode):
    def __init__(self, probed: ProbeModel, planned: ModelInfo) -> None:
        super().__init__()
        self.probed, self.work, self.causal = probed, Work(), is_causal(probed.model)
        self.length, self.tokens = probed.places.shape[1], probed.places.numel()
        self.kinds, self.of_kind = planned.kinds_to_probe(), dict[str, list[Cost]]()
        self.planned = planned.modules
        self.block = ""
        self.is_paused = False  # Inside something that has been counted as a whole.
        self.is_attending = False  # Inside `context.attend`, which is such a thing.
        self.is_per_sample = False  # Inside a module that encodes an extra input, such as an image.

    def count(self) -> Work:
        info = self.probed.info
        encoders = (*info.sharding.before, *info.sharding.towers) if info.sharding and info.extra_inputs else ()
        with ExitStack() as stack:
            for name, module in info.modules.items():
                stack.enter_context(
                    shadowing(module, forward=partial(self.run_module, name, name in encoders, module.forward))
                )
            for masking in maskings_of(info.model):
                stack.enter_context(masking.register_forward_hook(lambda _, args, attend: _Attend(attend, self)))
            with FewRows(), self:
                call(info.model, self.probed.inputs)
        return self.work

    def add(self, cost: Cost) -> None:
        if self.is_per_sample:
            of_sample = cost(self.length) * self.length
            self.work.costs[self.block].append(lambda seq_len: of_sample / max(seq_len, 1))
        elif not self.is_paused:
            self.work.costs[self.block].append(cost)

    def add_declared(self, cost: Cost) -> None:
        self.add(cost)

    def add_product(self, cost: Cost, factors: Sequence[Tensor]) -> None:
        self.add(cost)

    @contextmanager
    def within(self, **state: Any) -> Iterator[None]:
        before = {key: getattr(self, key) for key in state}
        vars(self).update(state)
        yield
        vars(self).update(before)

    def run_module(self, name: str, is_encoder: bool, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.work.called.add(name)
        if self.probed.runs.get(name) is False:  # The probe model skips it, after two of its kind.
            self.work.costs[name] += self.of_kind[self.kinds[name]]
            return forward(*args, **kwargs)
        declared, earlier = _declared(self.planned[name]), len(self.work.costs.get(name, ()))
        block = name if name in self.kinds else self.block
        with self.within(block=block, is_per_sample=not self.is_paused and (self.is_per_sample or is_encoder)):
            if declared:
                share = self._share(next(iter((*args, *kwargs.values())), None))
                self.add_declared(lambda seq_len: share * declared(seq_len))
            with self.within(is_paused=True, is_per_sample=False) if declared else self.within():
                result = forward(*args, **kwargs)
        if name in self.kinds:
            self.of_kind[self.kinds[name]] = self.work.costs[name][earlier:]
        return result

    def _share(self, x: Any) -> float:
        """Returns the share of the batch's tokens that a module's first argument holds."""
        if not isinstance(x, Tensor) or x.ndim < 2 or not x.is_floating_point():
            return 1
        return x.shape[: min(2, x.ndim - 1)].numel() / self.tokens

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        total, factors = product_of(func, args, result)
        flops = total / self.tokens
        if len(factors) == 3:
            width = flops / 6 / factors[1].shape[-2]
            self.add_product(partial(_attention, width, self.causal and not self.is_per_sample, None), factors)
        elif func.overloadpacket in _LEFT_FACTOR and self._is_between_positions(factors[0], result):
            self.add_product(partial(_attention, flops / 6 / self.length, self.causal, None), factors)
        elif factors:
            self.add_product(lambda seq_len: flops, factors)
        return result

    def _is_between_positions(self, left: Tensor, result: Tensor) -> bool:
        return left.ndim == 3 and [*left.shape[1:], result.shape[-1]].count(self.length) > 1


@dataclass
class _Attend:
    """Takes the place of `context.attend`, and counts attention by its formula."""

    attend: Any
    counter: PassCounter

    def __getattr__(self, name: str) -> Any:
        return getattr(self.attend, name)

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, scale: Any = None, window: int | None = None, *more: Any, **options: Any
    ) -> Tensor:
        width = _attended_features(q, v) / self.counter.tokens
        self.counter.add_product(partial(_attention, width, self.counter.causal, window), (q, k, v))
        with self.counter.within(is_paused=True, is_attending=True, is_per_sample=False):
            return self.attend(q, k, v, scale, *((window, *more) if window or more else ()), **options)
