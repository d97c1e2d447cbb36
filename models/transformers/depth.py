"""A deep model's survey runs only two blocks of each kind. The others hand the hidden state on, and count as those."""

from collections import Counter
from typing import Any

from torch import nn

from torchtitan_like.model.ends import input_name
from torchtitan_like.model.info import ModelInfo
from torchtitan_like.models.transformers.cuts import shaped_like
from torchtitan_like.models.transformers.layers import mix_in
from torchtitan_like.models.transformers.trace import ModuleTrace
from torchtitan_like.nn import Sharding

SHALLOW = 8


def repeated_blocks(blank: Any) -> dict[str, str]:
    """Each block that need not run, and the first that is built and configured like it."""
    lists = {name: module for name, module in blank.get_decoder().named_modules() if isinstance(module, nn.ModuleList)}
    blocks = max(lists.values(), key=lambda each: len(list(each.parameters())), default=())
    if len(blocks) <= SHALLOW:
        return {}
    body = next(name for name, module in blank.named_modules() if module is blocks)
    settings = vars(blank.config.get_text_config(decoder=True)).values()
    by_layer = [value for value in settings if isinstance(value, list | tuple) and len(value) == len(blocks)]
    firsts, counts, repeated = dict[Any, str](), Counter[Any](), {}
    kinds = ModelInfo(blank, Sharding(blocks=body)).kinds(count_numbers=False)
    for number, (name, kind) in enumerate(list(kinds.items())[:-1]):
        manner = kind, repr([values[number] for values in by_layer])
        counts[manner] += 1
        if counts[manner] > 2:
            repeated[name] = firsts[manner]
        firsts.setdefault(manner, name)
    return repeated


class _Skipped(nn.Module):
    result_of_first: list[Any]
    input_name: str

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return shaped_like(self.result_of_first[0], args[0] if args else kwargs[self.input_name])


def skip(model: nn.Module, repeated: dict[str, str]) -> None:
    """A skipped block takes the weights of the first of its kind, and returns as many results as that one does."""
    results: dict[str, _Shared] = {}
    for name, first in repeated.items():
        block, like = model.get_submodule(name), model.get_submodule(first)
        if first not in results:
            results[first] = _Shared([None])
            like.register_forward_hook(results[first].note)
        mix_in(block, _Skipped, result_of_first=results[first], input_name=input_name(block))
        for key, weight in like.named_parameters():
            path, _, attribute = key.rpartition(".")
            setattr(block.get_submodule(path), attribute, weight)


class _Shared(list[Any]):
    def note(self, module: nn.Module, args: Any, output: Any) -> None:
        self[0] = output


def with_skipped(seen: ModuleTrace, repeated: dict[str, str]) -> ModuleTrace:
    """As if the modules of each skipped block had been called as those of the first of its kind were."""
    inside = {first: seen.inside(first) for first in set(repeated.values())}
    for name, first in repeated.items():
        seen.calls |= {name + inner.removeprefix(first): seen.calls[inner] for inner in inside[first]}
    return seen
