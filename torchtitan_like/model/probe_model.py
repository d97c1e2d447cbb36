"""`ProbeModel`: a cheap copy of a model with a batch of two samples, and ways to compare two passes over it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from torchtitan_like.model.cheap_copy import FewRows, cheap_copy
from torchtitan_like.model.ends import Enter, Inputs, Leave, call, made_up_inputs, shadowing
from torchtitan_like.model.info import Absent, ModelInfo, maskings_of

CPU_DEVICE = torch.device("cpu")
_TOLERANCE = 1e-4


class Unsteady(ValueError):
    """The same inputs gave other outputs."""


class ProbeModel:
    """Call its methods under `seeded` and `torch.no_grad`."""

    def __init__(self, model: nn.Module, vocabulary: int, stand_ins: dict[int, Tensor] | None = None) -> None:
        self.model, self.runs = cheap_copy(model, stand_ins)
        self.info, self.vocabulary = ModelInfo(self.model.train()), vocabulary
        self.of_head: Any = None
        self.windows: set[int | None] = set()
        for masking in maskings_of(self.model):
            vars(masking)["build"] = partial(self._noting_window, masking.build)

    def _noting_window(self, build: Callable[..., Any], *args: Any, **options: Any) -> Any:
        self.windows.add(options.get("window"))
        return build(*args, **options)

    def draw_batch(self, length: int) -> "ProbeModel":
        """Draws random inputs and makes a first pass, which sets `predictions`, `head`, `hidden` and `work`."""
        self.places = torch.arange(length).expand(2, length)
        self.cuts = torch.tensor([[length // 2 + 1], [length // 2]])  # No chunk size divides both.
        self.late = self.places >= self.cuts
        self.inputs = made_up_inputs(self.info, torch.randint(self.vocabulary, (2, length)))
        self.of_head, before = None, torch.get_rng_state()
        with FewRows() as mode:
            self.predictions = call(self.model, self.inputs, leave=self._keep_head if self.info.has_head else None)
        self.work = mode.work
        if torch.equal(before, torch.get_rng_state()):
            return self
        if not self.model.training:
            raise ValueError("it draws random numbers even in evaluation mode")
        self.model.eval()
        return self.draw_batch(length)

    def _keep_head(self, head: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        self.head, self.hidden, self.of_head = head, hidden, head(hidden)
        return self.of_head

    def run(self, inputs: Inputs, enter: Enter | None = None, leave: Leave | None = None) -> Any:
        with FewRows():
            return call(self.model, inputs, enter, leave)

    def apply_head(self, name: str, hidden: Tensor) -> Tensor:
        """The name `head` means the head that `forward` ends in. Any other is a method or module of the model."""
        with FewRows():
            return (self.head if name == "head" else getattr(self.model, name))(hidden)

    def packed(self) -> Inputs:
        """Returns the inputs with a second document in each sample."""
        positions = {"positions": self.places - self.cuts * self.late} if self.info.takes("positions") else {}
        return self.inputs | positions | {"document_ids": self.late.long()}

    def altered(self, inputs: Inputs, where: Tensor) -> Inputs:
        """Returns the inputs with other tokens at `where` [2, seq].

        A sample that changes whole gets new extra inputs.
        """
        others = {"input": (inputs["input"] + where) % self.vocabulary}
        for name in (name for name in self.info.extra_inputs if inputs[name].is_floating_point()):
            others[name] = inputs[name].clone()
            others[name][where.all(1)] = torch.rand_like(inputs[name][where.all(1)])
        return inputs | others

    @contextmanager
    def masking_with(self, **attributes: Any) -> Iterator[None]:
        with ExitStack() as stack:
            for masking in maskings_of(self.model):
                stack.enter_context(shadowing(masking, **attributes))
            yield

    @contextmanager
    def as_stage(self, name: str) -> Iterator[None]:
        """Within it, the model has only what a pipeline stage with `embed`, `head` or the named block would have."""
        info, before = self.info, dict(self.runs)
        held = {"embed": info.first_stage, "head": info.last_stage_with_ties}.get(name, ())
        with ExitStack() as stack:
            stack.callback(self.runs.update, before)
            self.runs.update({block: block == name for block in before})
            for path in {*info.first_stage, *info.last_stage}.difference(held):
                owner, _, attribute = path.rpartition(".")
                stack.enter_context(shadowing(info.modules[owner], **{attribute: Absent()}))
            yield

    def reach(self, inputs: Inputs, changed: Tensor) -> str | None:
        """Returns the module through which the tokens at `changed` reach the outputs elsewhere, if they do."""

        def elsewhere(x: Tensor) -> Tensor:
            return x[~changed]

        first, second = partial(self.run, inputs), partial(self.run, self.altered(inputs, changed))
        return self.compare(first, second, elsewhere, elsewhere, self.predictions if inputs is self.inputs else None)

    def compare(
        self,
        first: Callable[[], Any],
        second: Callable[[], Any],
        of_first: Callable[[Tensor], Tensor],
        of_second: Callable[[Tensor], Tensor] = lambda x: x,
        known: Any = None,
    ) -> str | None:
        """If two passes differ in the chosen parts, returns the first module with equal inputs and unequal outputs.

        The `first` is over whole samples, and its result may be `known`.
        """
        expected = _first_tensor(first() if known is None else known)
        if expected.shape[:2] != self.places.shape or not expected.sum().isfinite():
            raise ValueError("it does not give finite predictions for each token")
        try:
            if not differ(of_second(_first_tensor(second())), of_first(expected)):
                return None
        except RuntimeError as error:  # Such as shapes that fit only the whole sequence.
            return f"{self.info.name}, which then raises {str(error)[:120]!r},"
        if differ(_first_tensor(first()), expected):
            raise Unsteady("it gives other predictions each time")

        def agree(one: Any, two: Any) -> bool | None:
            if not (isinstance(one, Tensor) and one.shape[:2] == self.places.shape):
                return None
            one, two = of_first(one), of_second(two)
            return not differ(two, one) if one.shape == two.shape else None

        calls = zip(self._trace(first), self._trace(second), strict=False)
        for (name, given, result), (_, other_given, other_result) in calls:
            takes_tokens = isinstance(given, Tensor) and not given.is_floating_point()
            if (takes_tokens or agree(given, other_given)) and agree(result, other_result) is False:
                return self.title(name)
        return self.info.name

    def title(self, module: str) -> str:
        return f"{module} ({type(self.info.modules[module]).__name__})" if module else self.info.name

    def _trace(self, run: Callable[[], Any]) -> list[tuple[str, Any, Any]]:
        calls: list[tuple[str, Any, Any]] = []

        def note(name: str, _: nn.Module, args: Any, output: Any) -> None:
            calls.append((name, args[0] if args else None, output[0] if isinstance(output, tuple) else output))

        with ExitStack() as hooks:
            for name, module in self.info.modules.items():
                hooks.enter_context(module.register_forward_hook(partial(note, name)))
            run()
        return calls


def _first_tensor(predictions: Any) -> Tensor:
    """A spec's own loss may take a tuple or a mapping."""
    return next(leaf for leaf in tree_leaves(predictions) if isinstance(leaf, Tensor))


def differ(actual: Any, expected: Any) -> bool:
    actual, expected = _first_tensor(actual).float(), _first_tensor(expected).float()
    return actual.shape != expected.shape or not (actual - expected).abs().max() <= _TOLERANCE * expected.abs().max()
