"""Which modules of a block tensor and expert parallel can split, found by running each share against the whole."""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchtitan_like.model.ends import first_output, input_name, map_input, shadowing
from torchtitan_like.model.probe_model import differ
from torchtitan_like.models.transformers.trace import ModuleTrace, outermost

_MOST_LINEARS = 7


@dataclass(frozen=True)
class Region:
    """The names are within the module, and `module` within the model."""

    module: str
    columns: tuple[str, ...]
    row: str
    per_head: tuple[str, ...]


@dataclass
class Splitter:
    model: nn.Module
    seen: ModuleTrace
    shape: tuple[int, ...]
    """Of the tokens."""
    may_mix: bool
    """Whether a region may mix positions. The model's own attention may choose among keys only in long sequences."""

    def of_block(self, block: str) -> tuple[list[Region], list[str]]:
        """Its regions, and its other modules that need the whole sequence."""
        regions, whole = [], []
        for name in outermost(self.seen.inside(block)):
            mixes = self._mixes(name)
            if (self.may_mix or not mixes) and (region := self._region(name)):
                regions.append(region)
            elif mixes:
                whole.append(name)
            else:
                inner = {each: self._region(each) for each in self.seen.inside(name)}
                regions += [inner[each] for each in outermost(each for each in inner if inner[each])]  # type: ignore[misc]
        return regions, whole

    def _again(self, name: str, change: Any = torch.clone) -> Tensor:
        module, call = self.model.get_submodule(name), self.seen.calls[name]
        args, kwargs = map_input(change, input_name(module), call.args, call.kwargs)
        return first_output(module(*args, **kwargs))

    def _takes_sequence(self, name: str) -> bool:
        call = self.seen.calls[name]
        given = call.args[0] if call.args else call.kwargs.get(input_name(self.model.get_submodule(name)))
        return isinstance(given, Tensor) and given.shape[:2] == self.shape and call.times == 1

    def _mixes(self, name: str) -> bool:
        if not self._takes_sequence(name):
            return False
        half = self.shape[1] // 2
        with suppress(Exception):
            late = self._again(name, lambda x: x[:, half:].clone())
            return differ(late, first_output(self.seen.calls[name].output)[:, half:])
        return True

    def _region(self, name: str) -> Region | None:
        return next((region for region in self._candidates(name) if self.splits(region, 2)), None)

    def _candidates(self, name: str) -> Iterator[Region]:
        """The last linear is the row. The fewest columns come first, so that what does not matter here stays whole."""
        module = self.model.get_submodule(name)
        plain = {key for key, child in module.named_children() if type(child).forward is nn.Linear.forward}
        inside = (each.removeprefix(f"{name}.") for each in self.seen.inside(name) if self.seen.calls[each].times == 1)
        linears = [key for key in inside if key in plain]
        if 1 < len(linears) <= _MOST_LINEARS and self._takes_sequence(name):
            own = tuple(key for key, _ in module.named_parameters(recurse=False))
            for count, per_head in itertools.product(range(1, len(linears)), dict.fromkeys([(), own])):
                for columns in itertools.combinations(linears[:-1], count):
                    yield Region(name, columns, linears[-1], per_head)

    def splits(self, region: Region, degree: int) -> bool:
        """Whether the row gets just its share of its input, and the module's outputs add up as the row's do."""
        module, row = self.model.get_submodule(region.module), self.seen.calls[f"{region.module}.{region.row}"]
        noise = torch.randn_like(row.output) * row.output.std()
        outputs = []

        def share(x: Tensor, rank: int, dim: int = -1) -> Tensor:
            return x.unflatten(dim, (degree, -1)).select(dim - 1 if dim else 0, rank).contiguous()

        def as_row(rank: int, given: Tensor) -> Tensor:
            if differ(given, share(row.values[0], rank)):
                raise ValueError
            return row.output - noise if rank else noise.clone()

        for rank in (0, degree - 1):
            try:
                with ExitStack() as stack:
                    for key in region.columns:
                        own = share(self.seen.calls[f"{region.module}.{key}"].output, rank)
                        stack.enter_context(shadowing(module.get_submodule(key), forward=lambda _, own=own: own))
                    stack.enter_context(shadowing(module.get_submodule(region.row), forward=partial(as_row, rank)))
                    heads = {key: share(getattr(module, key), rank, 0) for key in region.per_head}
                    stack.enter_context(shadowing(module, **heads))
                    stack.enter_context(self._same_inputs(module, region))
                    outputs.append(self._again(region.module))
            except Exception:
                return False
        return not differ(outputs[0] + outputs[1], first_output(self.seen.calls[region.module].output))

    def _same_inputs(self, module: nn.Module, region: Region) -> ExitStack:
        """A column must get all of its input, and so not the output of another."""

        def check(key: str, _: nn.Module, args: Any) -> None:
            if differ(args[0], self.seen.calls[f"{region.module}.{key}"].args[0]):
                raise ValueError

        stack = ExitStack()
        for key in region.columns:
            stack.enter_context(module.get_submodule(key).register_forward_pre_hook(partial(check, key)))
        return stack


def find_experts(model: nn.Module, seen: ModuleTrace) -> dict[str, tuple[int, int]]:
    """The modules that take hidden states, choices and weights, and stack all by expert; with their number and k."""
    found = {}
    for name, call in seen.calls.items():
        module, given = model.get_submodule(name), call.values
        kinds = [isinstance(x, Tensor) and x.ndim == 2 and ("float" if x.is_floating_point() else "int") for x in given]
        count = getattr(module, "num_experts", None)
        is_called_so = kinds == ["float", "int", "float"] and not list(module.buffers())
        if is_called_so and {len(weight) for weight in module.parameters()} == {count}:
            found[name] = count, given[1].shape[1]
    return found  # type: ignore[return-value]


def deals_rightly(experts: Any, x: Tensor) -> bool:
    """Whether a `DealtExperts` that holds only its last experts computes with them what it does with all."""
    counts = torch.zeros(experts.n_experts, dtype=torch.long)
    counts[-1] = len(x)
    half = experts.n_experts // 2
    with suppress(Exception), ExitStack() as stack:
        whole = experts.on_rows(x, counts)
        for module in experts.modules():
            own = {name: weight[half:] for name, weight in module.named_parameters(recurse=False)}
            stack.enter_context(shadowing(module, **own))
        return not differ(experts.on_rows(x, counts[half:]), whole)
    return False
