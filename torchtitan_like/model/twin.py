"""A twin of a blueprint that runs on a CPU in a moment, however large the model is.

It has the model's own code and shapes, but only two blocks of each kind. A large weight is a view in which each row is
the one before shifted by an element, so it takes no memory, and a product with it reads only a few of its rows.
"""

import copy
import inspect
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from torchtitan_like.model.info import Absent, ModelInfo, maskings_of
from torchtitan_like.nn.sequence import SequenceSplit
from torchtitan_like.runtime.device import seeded

CPU_DEVICE = torch.device("cpu")
Inputs = dict[str, Tensor]
_TOLERANCE = 1e-4
_SMALL, _TOO_LARGE = 2**16, 2**26  # Elements of a weight that is kept whole, and of one that must never be.
_ROWS = 16
_aten = torch.ops.aten
_PRODUCTS = {_aten.mm: 1, _aten.bmm: 1, _aten.addmm: 2, _aten.baddbmm: 2}  # With the place of the right operand.
_LOOK_UPS = (_aten.embedding, _aten.index, _aten.index_select)


def twin_of(model: nn.Module) -> nn.Module:
    """With random weights, none of them zero, so that no path through the model is switched off."""
    info, seen = ModelInfo(model), Counter[str]()
    parts: dict[int, Any] = {}
    for name, kind in info.kinds().items() if info.sharding else ():
        seen[kind] += 1
        if seen[kind] > 2:
            parts[id(info.blocks[name])] = Absent()
    left_out = tuple(f"{name}." for name, block in info.blocks.items() if id(block) in parts)
    for name, parameter in model.named_parameters():
        if not name.startswith(left_out):
            parts[id(parameter)] = nn.Parameter(_random(parameter), requires_grad=False)
    return copy.deepcopy(model, parts)


def _random(like: Tensor) -> Tensor:
    if not like.is_floating_point():
        return torch.zeros((), dtype=like.dtype).expand(like.shape)
    if like.ndim < 2:
        return torch.empty(like.shape).uniform_(0.5, 1)
    if like.numel() <= _SMALL:
        return torch.randn(like.shape) / math.sqrt(max(1, like.shape[-1]))
    return (torch.randn(sum(like.shape)) / math.sqrt(like.shape[-1])).as_strided(like.shape, [1] * like.ndim)


def _is_view_of_few(value: Any, least: int = _SMALL) -> bool:
    return isinstance(value, Tensor) and value.numel() > least and value.nbytes > 8 * value.untyped_storage().nbytes()


class FewRows(TorchDispatchMode):
    """What a twin runs under. Every feature of a token still reaches the result, and nothing of any other token."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = list(args), kwargs or {}
        if func.overloadpacket is _aten._grouped_mm and _is_view_of_few(args[1]):  # One expert stands for all.
            func, args, kwargs = _aten.mm.default, [args[0], args[1][0]], {}
        place = _PRODUCTS.get(func.overloadpacket)
        if place and _is_view_of_few(args[place]) and (inner := args[place].shape[-2]) > _ROWS:
            left = torch.nn.functional.pad(args[place - 1], (0, -inner % _ROWS))
            args[place - 1 : place + 1] = left.unflatten(-1, (-1, _ROWS)).sum(-2), args[place][..., :_ROWS, :].clone()
        reads_all = not func.is_view and func.overloadpacket not in _LOOK_UPS
        if reads_all and any(_is_view_of_few(value, _TOO_LARGE) for value in args):
            raise MemoryError(f"{func} needs a whole large weight")
        return func(*args, **kwargs)


class _Ended(Exception):
    """Carries a value out of a forward pass."""


class Twin:
    """The twin with a batch of two samples."""

    def __init__(self, model: nn.Module, length: int) -> None:
        self.model, self.info = model.train(), ModelInfo(model)
        self.vocabulary = next((m.num_embeddings for m in self.info.of_type(nn.Embedding).values()), 256)
        self.places = torch.arange(length).expand(2, length)
        self.cuts = torch.tensor([[length // 2 + 1], [length // 2]])  # No chunk size divides both.
        self.late = self.places >= self.cuts
        self.inputs = {"input": torch.randint(self.vocabulary, (2, length))}
        for name, (shape, dtype) in self.info.extra_inputs.items():
            self.inputs[name] = torch.rand(2, *shape).to(dtype)
        for name, argument in list(inspect.signature(model.forward).parameters.items())[1:]:
            if argument.default is argument.empty and argument.kind not in (
                argument.VAR_KEYWORD,
                argument.VAR_POSITIONAL,
            ):
                self.inputs.setdefault(name, self.places if name == "positions" else torch.zeros_like(self.places))
        self.windows: set[int | None] = set()
        for masking in maskings_of(model):
            vars(masking)["build"] = partial(self._noting, masking.build)
        if self._draws():  # Dropout would hide what the probes look for.
            model.eval()
            self._draws()

    def _noting(self, build: Callable[..., Any], *args: Any, **options: Any) -> Any:
        self.windows.add(options.get("window"))
        return build(*args, **options)

    def _draws(self) -> bool:
        with seeded(0, CPU_DEVICE), torch.no_grad():
            before, self.predictions = torch.get_rng_state(), self.run(self.inputs)
            return not torch.equal(before, torch.get_rng_state())

    def run(self, inputs: Inputs) -> Tensor:
        with FewRows():
            return self.model(inputs["input"], **{name: x for name, x in inputs.items() if name != "input"})

    def packed(self) -> Inputs:
        positions = {"positions": self.places - self.cuts * self.late} if self.info.takes("positions") else {}
        return self.inputs | positions | {"document_ids": self.late.long()}

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        was_training, before = self.model.training, torch.get_rng_state()
        self.model.eval()
        try:
            with FewRows():
                yield
        finally:
            self.model.train(was_training)
        if not torch.equal(before, torch.get_rng_state()):
            raise ValueError("it draws random numbers even in evaluation mode")

    @contextmanager
    def split_by(self, slot: str, split: SequenceSplit) -> Iterator[None]:
        with ExitStack() as stack:
            for masking in maskings_of(self.model):
                setattr(masking, slot, split)
                stack.callback(delattr, masking, slot)
            yield

    def output_of(self, module: nn.Module) -> Tensor:
        def stop(_: nn.Module, args: Any, output: Tensor) -> None:
            raise _Ended(output)

        with module.register_forward_hook(stop):
            try:
                return self.run(self.inputs)
            except _Ended as ended:
                return ended.args[0]

    def last_hidden(self) -> Tensor:
        vars(self.model)["head"] = lambda hidden: hidden
        try:
            return self.run(self.inputs)
        finally:
            del vars(self.model)["head"]

    def reach(self, inputs: Inputs, changed: Tensor) -> str | None:
        """The module through which the tokens at `changed` reach the outputs elsewhere, if they do."""
        other = inputs | {"input": (inputs["input"] + changed) % self.vocabulary}
        for name in self.info.extra_inputs:
            other[name] = torch.stack(
                [
                    x.flip(-1) + 1 if row.all() and x.is_floating_point() else x
                    for x, row in zip(inputs[name], changed, strict=True)
                ]
            )

        def elsewhere(x: Tensor) -> Tensor:
            return x[~changed]

        known = self.predictions if inputs is self.inputs else None
        return self.compare(partial(self.run, inputs), partial(self.run, other), elsewhere, elsewhere, known)

    def compare(
        self,
        first: Callable[[], Tensor],
        second: Callable[[], Tensor],
        of_first: Callable[[Tensor], Tensor],
        of_second: Callable[[Tensor], Tensor] = lambda x: x,
        known: Tensor | None = None,
    ) -> str | None:
        """If two passes differ in the chosen parts: the first module with equal inputs and unequal outputs."""
        expected = first() if known is None else known
        if expected.shape[:2] != self.places.shape or not expected.sum().isfinite():
            raise ValueError("it does not give finite predictions for each token")
        if not differ(of_second(second()), of_first(expected)):
            return None
        if differ(first(), expected):
            raise ValueError("it gives other predictions each time")

        def agree(one: Any, two: Any) -> bool | None:
            if not (isinstance(one, Tensor) and one.shape[:2] == self.places.shape):
                return None
            one, two = of_first(one), of_second(two)
            return not differ(two, one) if one.shape == two.shape else None

        for (name, given, result), (_, other_given, other_result) in zip(
            *map(self._trace, (first, second)), strict=False
        ):
            takes_tokens = isinstance(given, Tensor) and not given.is_floating_point()
            if (takes_tokens or agree(given, other_given)) and agree(result, other_result) is False:
                return f"{name} ({type(self.info.modules[name]).__name__})" if name else self.info.name
        return self.info.name

    def _trace(self, run: Callable[[], Tensor]) -> list[tuple[str, Any, Any]]:
        calls: list[tuple[str, Any, Any]] = []

        def note(name: str, _: nn.Module, args: Any, output: Any) -> None:
            calls.append((name, args[0] if args else None, output[0] if isinstance(output, tuple) else output))

        with ExitStack() as hooks:
            for name, module in self.info.modules.items():
                hooks.enter_context(module.register_forward_hook(partial(note, name)))
            run()
        return calls


def differ(actual: Tensor, expected: Tensor) -> bool:
    if actual.shape != expected.shape:
        return True
    return not (actual.float() - expected.float()).abs().max() <= _TOLERANCE * expected.float().abs().max()
