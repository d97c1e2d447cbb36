"""The arithmetic that a model with frozen weights needs.

The backward pass repeats a product once for each factor that needs a gradient. A frozen weight needs none, and nor does
a value that no trained weight has gone into.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from torchtitan_like.model.counting import Cost, PassCounter, Work, count_a_pass, work_of_a_pass
from torchtitan_like.model.info import ModelInfo
from torchtitan_like.model.probe_model import ProbeModel

_COUNTED: WeakKeyDictionary[nn.Module, Work | None] = WeakKeyDictionary()


def needed_share(blueprint: nn.Module, seq_len: int) -> float:
    """Returns the model's FLOPs as a share of those that it would take if every weight were trained."""
    if blueprint not in _COUNTED:
        _COUNTED[blueprint] = count_a_pass(blueprint, _FrozenCounter)
    needed, whole = _COUNTED[blueprint], work_of_a_pass(blueprint)
    if needed and whole and whole.flops(seq_len):
        return needed.flops(seq_len) / whole.flops(seq_len)
    trained = sum(weight.numel() for weight in blueprint.parameters() if weight.requires_grad)
    return (2 + trained / sum(weight.numel() for weight in blueprint.parameters())) / 3


class GradientTracker:
    """Follows which tensors of a pass over a cheap copy would need a gradient.

    Autograd cannot say, since it is off inside a custom function. Going by storage lets views and writes count.
    """

    def __init__(self, blueprint: nn.Module, copy: nn.Module) -> None:
        self._storages = WeakIdKeyDictionary()
        self.mark([copy.get_parameter(name) for name, weight in blueprint.named_parameters() if weight.requires_grad])

    def mark(self, values: Any) -> None:
        self._storages.update((x.untyped_storage(), True) for x in _floats(values))

    def is_needed(self, values: Any) -> bool:
        return any(x.untyped_storage() in self._storages for x in _floats(values))

    def follow(self, arguments: Any, result: Any) -> None:
        if self.is_needed(arguments):
            self.mark(result)

    def share_of(self, factors: Sequence[Tensor]) -> float:
        """Returns the share of a product's forward and backward FLOPs that is needed. Attention has three factors."""
        needs = [self.is_needed(factor) for factor in factors]
        if len(factors) == 2:
            return (1 + sum(needs)) / 3
        scores_need = needs[0] or needs[1]
        return (2 + sum(needs) + scores_need) / 6


def _floats(values: Any) -> Iterable[Tensor]:
    return (x for x in tree_leaves(values) if isinstance(x, Tensor) and x.is_floating_point())


def _times(share: float, cost: Cost, seq_len: int) -> float:
    return share * cost(seq_len)


class _FrozenCounter(PassCounter):
    """A module that declares its count does so as if all were trained, so its savings are subtracted."""

    def __init__(self, probed: ProbeModel, planned: ModelInfo) -> None:
        super().__init__(probed, planned)
        self.gradients = GradientTracker(planned.model, probed.model)
        self.weights = {id(weight.untyped_storage()) for weight in probed.model.parameters()}
        trained = [name for name, weight in planned.model.named_parameters() if weight.requires_grad]
        self.trains_encoder = any(map(planned.encodes_images, trained))
        self.met: set[tuple[str, bool]] = set()
        self.undeclared = 0.0

    def run_module(self, name: str, is_encoder: bool, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if name in self.probed.runs:
            if self.trains_encoder:  # The probe has no images, whose gradient would pass through every block.
                self.gradients.mark(args[:1])
            case = self.kinds[name], self.gradients.is_needed((args, kwargs))
            if case not in self.met:  # Above a trained block, a frozen one costs more than its kind did below.
                self.probed.runs[name] = True
            self.met.add(case)
        return super().run_module(name, is_encoder, forward, *args, **kwargs)

    def add_declared(self, cost: Cost) -> None:
        if not self.is_paused:
            self.undeclared = -cost(0)
        super().add_declared(cost)

    def add_product(self, cost: Cost, factors: Sequence[Tensor]) -> None:
        share = self.gradients.share_of(factors)
        if not self.is_paused:
            self.add(partial(_times, share, cost))
            return
        has_weight = any(id(factor.untyped_storage()) in self.weights for factor in factors)
        if self.is_attending or not (has_weight or len(factors) == 3):
            return
        costs = self.work.costs[self.block]
        costs.append(partial(_times, share - 1, cost))
        if has_weight:  # Products beyond the declared count, such as an adapter's, are added to it.
            before, self.undeclared = self.undeclared, self.undeclared + cost(0)
            beyond = max(0, self.undeclared) - max(0, before)
            costs.append(lambda seq_len: beyond)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        self.gradients.follow((args, kwargs), result)
        return result
