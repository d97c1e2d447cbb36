"""How an architecture takes images, found on the cheap copy of its text survey and never by its name.

Whatever is tried on a batch must give the logits that the library's own `forward` gives for each sample alone.
"""

import copy
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from torchtitan_like.errors import ConfigError
from torchtitan_like.model.ends import call
from torchtitan_like.model.image_cost import FewKeys
from torchtitan_like.model.probe_model import differ
from torchtitan_like.models.transformers.attention import PassMask
from torchtitan_like.models.transformers.cuts import Cuts
from torchtitan_like.models.transformers.depth import SHALLOW, skip
from torchtitan_like.models.transformers.images.examples import Example, read_examples
from torchtitan_like.models.transformers.images.wrapper import ImageWrapping, ReadsImages
from torchtitan_like.models.transformers.layers import mix_in
from torchtitan_like.models.transformers.library import EXAMPLES, refusing
from torchtitan_like.models.transformers.survey import Survey, probing, survey_of
from torchtitan_like.models.transformers.trace import cuts_at_body, outermost
from torchtitan_like.models.transformers.wrapper import WrappedModel, Wrapping, our_name
from torchtitan_like.nn import KVCache, Sharding
from torchtitan_like.nn.images import Images
from torchtitan_like.step.images import leaves_of

_TEXT, _COMPARED = 6, 24
_NUMBER = re.compile(r"\.\d+(?=\.|$)")


@lru_cache(maxsize=32)
def image_survey_of(text: str) -> "ImageSurvey":
    survey = survey_of(text)
    failure = f"transformers cannot run {survey.name} on what its processor makes of an image"
    with refusing(failure), torch.device("cpu"), probing():
        return ImageSurvey(survey, read_examples(json.loads(text)[EXAMPLES]))


@dataclass
class _Sample:
    """Text with an image in it, or without one."""

    tokens: Tensor
    token_inputs: dict[str, Tensor]
    image_inputs: dict[str, Tensor]

    @property
    def places(self) -> Tensor:
        """Those whose logits are compared, since all would not fit in memory."""
        length = len(self.tokens)
        spread = torch.linspace(0, length - 1, _COMPARED).long()
        return torch.cat([spread, torch.arange(max(0, length - _TEXT - 1), length)]).unique()


class ImageSurvey:
    def __init__(self, survey: Survey, examples: list[Example]) -> None:
        self.survey, self.name, self.no_blocks = survey, survey.name, survey.no_blocks
        self.plain = _copy(survey.plain)
        self.samples = self._with_text(examples)
        of_text, _ = self._reached(self.samples[-1])
        encoder = self._encoder(of_text)
        lists = (
            name for name, m in self.plain.named_modules() if isinstance(m, nn.ModuleList) and _within(name, encoder)
        )
        self.towers = outermost(lists)
        self._cheapen_towers()
        self._called: set[str] = set()
        with ExitStack() as hooks:
            for name, module in (item for item in self.plain.named_modules() if _within(item[0], encoder)):
                hooks.enter_context(
                    module.register_forward_hook(lambda *_, n=name: self._called.add(_NUMBER.sub("", n)))
                )
            self.reached, first = self._reached(self.samples[0])
        self.expected = [first, *map(self._plain_logits, self.samples[1:])]
        self._check(of_text, encoder)

        own = (self.plain.config, survey.config, self.plain.config.get_text_config(decoder=True))
        configs = {name: getattr(m, "config", None) for name, m in self.plain.named_modules() if _within(name, encoder)}
        attention = {
            our_name(name): config._attn_implementation
            for name, config in configs.items()
            if isinstance(config, transformers.PreTrainedConfig) and all(config is not each for each in own)
        }
        self.images = ImageWrapping(tuple(map(our_name, encoder)), examples[0], attention)
        self.wrapped: Any = WrappedModel(_copy(self.plain), survey.wrapping)
        self.equip(self.wrapped)
        self.wrapping = self._find_wrapping()

    def equip(self, model: WrappedModel) -> None:
        """Lets a model of this architecture read images."""
        mix_in(model, ReadsImages, images=self.images)
        model.wrap(model.wrapping)

    @property
    def sharding(self) -> Sharding | None:
        if not (self.survey.sharding and self.wrapping.cuts.has_blocks):
            return None
        return replace(self.survey.sharding, towers=tuple(map(our_name, self.towers)))

    def trains_linear(self, name: str) -> bool:
        """Whether it is a plain linear of the encoder that is called, and gets a gradient."""
        is_called = _NUMBER.sub("", name) in self._called
        return is_called and f"{name}.weight" in self.reached and type(self.plain.get_submodule(name)) is nn.Linear

    def _with_text(self, examples: list[Example]) -> list[_Sample]:
        """Returns each example between some text, and then a sample of text alone."""
        taken = {id for example in examples for id in example.ids} | set(_special_ids(self.plain.config))
        words = torch.tensor([id for id in range(min(self.survey.config.vocab_size, 200)) if id not in taken])
        samples = []
        for before, (ids, token_inputs, image_inputs) in enumerate([*examples, ([], {}, {})], 2):
            text = words[torch.randint(len(words), (before + _TEXT,))]
            tokens = torch.cat([text[:before], torch.tensor(ids, dtype=torch.long), text[before:]])
            samples.append(
                _Sample(tokens, {n: F.pad(x, (before, _TEXT)) for n, x in token_inputs.items()}, image_inputs)
            )
        return samples

    def _plain_logits(self, sample: _Sample) -> Tensor:
        inputs = {name: x[None] for name, x in sample.token_inputs.items()} | sample.image_inputs
        output = self.plain.get_output_embeddings()
        with output.register_forward_pre_hook(lambda _, args: args[0][:, sample.places]):
            return self.plain(input_ids=sample.tokens[None], use_cache=False, **inputs).logits[0]

    def _reached(self, sample: _Sample) -> tuple[set[str], Tensor]:
        """Returns the weights that the sample's logits depend on, and those logits."""
        weights = [weight for weight in self.plain.parameters() if weight.is_floating_point()]
        try:
            for weight in weights:
                weight.requires_grad_(True)
            with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(lambda x: None, lambda x: x):
                leaves = leaves_of(logits := self._plain_logits(sample))
        finally:
            for weight in weights:
                weight.requires_grad_(False)
        named = self.plain.named_parameters(remove_duplicate=False)
        return {name for name, weight in named if weight in leaves}, logits.detach()

    def _encoder(self, of_text: set[str]) -> list[str]:
        """Returns the largest modules, and the single weights, outside the language model that text does not reach."""
        decoder = next(name for name, module in self.plain.named_modules() if module is self.plain.get_decoder())
        body = self.survey.wrapping.cuts.body if self.survey.wrapping.cuts.has_blocks else decoder
        holders = {".".join(name.split(".")[:depth]) for name in of_text for depth in range(name.count(".") + 2)}
        weights = dict(self.plain.named_parameters(remove_duplicate=False))
        names = {".".join(name.split(".")[: depth + 1]) for name in weights for depth in range(name.count(".") + 1)}
        idle = (name for name in sorted(names - holders) if name.rpartition(".")[0] in holders)
        return [name for name in idle if not _within(name, [body, decoder])]

    def _cheapen_towers(self) -> None:
        """Of a deep encoder only the first of several like blocks runs, and its attention reads few keys."""
        for tower in self.towers:
            blocks, firsts, repeated = self.plain.get_submodule(tower), dict[Any, str](), {}
            for number, block in enumerate(blocks):
                kind = type(block), *(weight.shape for weight in block.parameters())
                if kind in firsts and len(blocks) > SHALLOW:
                    repeated[f"{tower}.{number}"] = firsts[kind]
                elif len(blocks) > SHALLOW:
                    mix_in(block, _WithFewKeys)
                firsts.setdefault(kind, f"{tower}.{number}")
            skip(self.plain, repeated)

    def _check(self, of_text: set[str], encoder: list[str]) -> None:
        """Refuses what no way of running the model would mend."""
        sample, logits = self.samples[0], self.expected[0]
        roles = {_NUMBER.sub("", name) for name in of_text}  # One of many experts may have been idle.
        for name in sorted(self.reached):
            if not _within(name, encoder) and _NUMBER.sub("", name) not in roles:
                raise ConfigError(
                    f"only images reach {name} within the language model of {self.name}, so a rank without images "
                    "would not keep step with the others"
                )
        if not encoder or not logits.isfinite().all():
            raise ConfigError(f"{self.name} has no image encoder that gives finite logits")
        half = len(sample.tokens) - _TEXT // 2
        other = replace(sample, tokens=torch.cat([sample.tokens[:half], self.samples[-1].tokens[: _TEXT - _TEXT // 2]]))
        if differ(self._plain_logits(other)[sample.places < half], logits[sample.places < half]):
            raise ConfigError(f"with an image, {self.name} lets a token of text see later ones, and so its own label")
        if self.reached <= of_text:  # An encoder that turns an image into tokens has no gradient.
            pixels = {n: x.flip(-1) if x.is_floating_point() else x for n, x in sample.image_inputs.items()}
            if not differ(self._plain_logits(replace(sample, image_inputs=pixels)), logits):
                raise ConfigError(f"the logits of {self.name} do not depend on what its processor makes of an image")

    def _find_wrapping(self) -> Wrapping:
        """Returns the text survey's if it is right with images too, and else one that leaves more to the library."""
        for wrapping in self._wrappings():
            try:
                self._try(wrapping)
                if not self._differs(self._batch(self.samples), [(row, 0) for row in range(len(self.samples))]):
                    return wrapping
            except Exception:  # Whatever the library raises, the next way may do.
                continue
        raise ConfigError(f"{self.name} does not compute a batch of images as it does each sample alone")

    def _wrappings(self) -> Iterator[Wrapping]:
        best = self.survey.wrapping
        ways: list[Callable[[], Cuts]] = [lambda: best.cuts]
        if best.cuts.has_blocks and not self.survey.balance:
            ways.append(lambda: cuts_at_body(best.cuts.blank, self.survey.seen, self.survey.tokens.shape))
        for cuts in ways:
            for own_attention in dict.fromkeys([best.own_attention, False]):
                yield replace(best, cuts=cuts(), own_attention=own_attention)
            self.no_blocks = self.no_blocks or "with images, they get more than the hidden state from the encoder"

    def _try(self, wrapping: Wrapping) -> None:
        """Wraps the model so, and looks at what images change."""
        wrapped, sample, cuts = self.wrapped, self.samples[0], wrapping.cuts
        wrapped.images = self.images = replace(self.images, additions=(), own_positions=False, own_masks=False)
        wrapped.wrap(wrapping)
        tokens, places = sample.tokens[None], torch.arange(len(sample.tokens))[None]
        given = {name: x[None] for name, x in sample.token_inputs.items()} | sample.image_inputs
        sizes = {name: x for name, x in given.items() if not x.is_floating_point()}
        own = wrapped.decoder_positions(tokens, None, sizes)
        found: dict[str, Any] = {"own_positions": own is not None and bool((own != places).any()), "own_masks": True}
        self.needs_sizes = True
        """Whether its blocks get anything but positions and masks that depends on the images."""
        if cuts.has_blocks:
            numbers = tuple(cuts.results)
            hidden, *later = wrapped.block_inputs(tokens, places, numbers, **given)
            found["additions"] = tuple(number for number, x in zip(numbers[1:], later, strict=True) if x.any())
            calls = (wrapped.block_calls(tokens, places, None, hidden, **each) for each in ({}, sizes))
            values = (tree_leaves([(each.args, each.kwargs) for each in of_pass.values()]) for of_pass in calls)
            changed = [one for one, other in zip(*values, strict=False) if not _is_same(one, other)]
            found["own_masks"] = any(isinstance(value, PassMask) for value in changed)
            self.needs_sizes = not all(isinstance(value, PassMask) for value in changed)
        wrapped.images = self.images = replace(self.images, **found)

    def _batch(self, rows: Sequence[_Sample]) -> dict[str, Any]:
        length, word = max(len(row.tokens) for row in rows), int(self.samples[-1].tokens[0])

        def stacked(values: Iterator[Tensor], blank: int) -> Tensor:
            return torch.stack([F.pad(x, (0, length - len(x)), value=blank) for x in values])

        inputs = {"input": stacked((row.tokens for row in rows), word), "images": Images(r.image_inputs for r in rows)}
        for name, like in rows[0].token_inputs.items():
            inputs[name] = stacked((row.token_inputs.get(name, like[:0]) for row in rows), 0)
        return inputs

    def _differs(self, inputs: dict[str, Any], starts: list[tuple[int, int]]) -> bool:
        """Whether any sample, which begins in the given row and place, gets other logits than it does alone."""

        def leave(head: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
            picked = zip(self.samples, starts, strict=False)
            return head(torch.cat([hidden[row, start + sample.places] for sample, (row, start) in picked])[None])[0]

        return differ(call(self.wrapped, inputs, leave=leave), torch.cat(self.expected[: len(starts)]))

    def objection(self, setting: str) -> str | None:
        """Returns what speaks against a setting beyond the text survey's objections."""
        if setting in ("pipeline_parallel_degree", "tensor_parallel_degree") and not self.sharding:
            return f"{self.name} cannot be cut at its blocks ({self.no_blocks})"
        if setting == "tensor_parallel_degree" and self.wrapping.own_attention != self.survey.wrapping.own_attention:
            return f"with images, {self.name} does not leave its attention to the library's interface"
        if setting == "context_parallel_degree" and self.needs_sizes:
            return f"the blocks of {self.name} may need more of an image than a rank's own tokens"
        if setting in ("document_masking", "context_parallel_degree"):
            return self._against_packing
        return self._against_cache if setting == "cache_with_images" else None

    @cached_property
    def _against_packing(self) -> str | None:
        if not self.wrapping.own_attention:
            return f"with images, {self.name} does not leave its attention to the library's interface"
        first, second = self.samples[:2]
        lengths = [len(first.tokens), len(second.tokens)]
        both = _Sample(
            torch.cat([first.tokens, second.tokens]),
            {name: torch.cat([x, second.token_inputs[name]]) for name, x in first.token_inputs.items()},
            Images([first.image_inputs, second.image_inputs]).joined(),
        )
        inputs = self._batch([both]) | {"positions": torch.cat([torch.arange(n) for n in lengths])[None]}
        inputs["document_ids"] = torch.arange(2).repeat_interleave(torch.tensor(lengths))[None]
        if self._fails(lambda: self._differs(inputs, [(0, 0), (0, lengths[0])])):
            return f"{self.name} gives an image other positions or masks in a packed row than in a row of its own"
        return None

    @cached_property
    def _against_cache(self) -> str | None:
        sample, cache = self.samples[0], KVCache()
        prompt: dict[str, Any] = {
            name: x[:, :-1] if isinstance(x, Tensor) else x for name, x in self._batch([sample]).items()
        }
        prompt["cache"] = cache

        def differs() -> bool:
            with self.wrapped.inner.get_output_embeddings().register_forward_pre_hook(lambda _, x: x[0][:, -1:]):
                call(self.wrapped, prompt)
                return differ(self.wrapped(sample.tokens[None, -1:], cache=cache)[0], self.expected[0][-1:])

        return f"{self.name} predicts otherwise from its cache after an image" if self._fails(differs) else None

    def _fails(self, differs: Callable[[], bool]) -> bool:
        try:
            with probing(), refusing(self.name):
                return differs()
        except ConfigError:
            return True


class _WithFewKeys(nn.Module):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with FewKeys():
            return super().forward(*args, **kwargs)


def _copy(model: Any) -> Any:
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


def _within(name: str, modules: Sequence[str]) -> bool:
    return f"{name}.".startswith(tuple(f"{module}." for module in modules))


def _special_ids(config: Any) -> Iterator[int]:
    for key, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            yield from _special_ids(value)
        elif key.endswith(("_id", "_index")) and type(value) is int:
            yield value


def _is_same(one: Any, other: Any) -> bool:
    if isinstance(one, PassMask) and isinstance(other, PassMask):
        return _is_same(one.dense, other.dense)
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return torch.equal(one, other)
    return type(one) is type(other)
