"""How an architecture can be run and split, found on a cheap copy of it and never by its name.

Whatever is tried must give the logits of the library's own `forward`.
"""

import copy
import json
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchtitan_like.errors import ConfigError
from torchtitan_like.model.cheap_copy import FewRows, random_like
from torchtitan_like.model.ends import shadowing
from torchtitan_like.model.info import ModelInfo
from torchtitan_like.model.init import parameters_on_meta
from torchtitan_like.model.probe_model import CPU_DEVICE, differ
from torchtitan_like.models.transformers.attention import PassMask
from torchtitan_like.models.transformers.cuts import Cuts, logits_of
from torchtitan_like.models.transformers.depth import repeated_blocks, skip, with_skipped
from torchtitan_like.models.transformers.layers import DealtExperts, RouterLoss, mix_in
from torchtitan_like.models.transformers.library import EXAMPLES, as_plain_linears, build, refusing, set_implementation
from torchtitan_like.models.transformers.precision import find_float32_modules, find_too_narrow, kept_in_float32
from torchtitan_like.models.transformers.splitting import Region, Splitter, deals_rightly, find_experts
from torchtitan_like.models.transformers.trace import (
    ModuleCall,
    ModuleTrace,
    beside,
    cuts_at_blocks,
    cuts_at_body,
    trace,
)
from torchtitan_like.models.transformers.wrapper import WrappedModel, Wrapping, our_name
from torchtitan_like.nn import Sharding
from torchtitan_like.nn.kernels import CPUKernels, on_cpu_tensors
from torchtitan_like.runtime.device import seeded

_SHAPE = (2, 28)  # A length that no model has for a width, or for a number of heads or experts.
_CUT = 15
_ROLE = re.compile(r"\d+(?=\.|$)")


@contextmanager
def probing() -> Iterator[None]:
    with seeded(0, CPU_DEVICE), torch.no_grad(), on_cpu_tensors(CPUKernels()), FewRows():
        yield


@lru_cache(maxsize=32)
def survey_of(text: str) -> "Survey":
    """Of the model that a config.json describes."""
    with refusing("transformers cannot run this model on tokens alone"), torch.device("cpu"):
        with parameters_on_meta():
            blank = build(text)
        as_plain_linears(blank)
        with torch.device("meta"):
            float32_weights = kept_in_float32(build(text, dtype=torch.bfloat16))
        return Survey(blank, float32_weights, is_composite="text_config" in json.loads(text))


def image_survey(text: str) -> Any:
    """Returns the `ImageSurvey` of a model that is to read images, and None for any other."""
    if EXAMPLES not in json.loads(text):
        return None
    from torchtitan_like.models.transformers.images.survey import image_survey_of

    return image_survey_of(text)


class Survey:
    def __init__(self, blank: Any, float32_weights: set[str], is_composite: bool) -> None:
        self.float32_weights, self.is_composite = float32_weights, is_composite
        self.name, self.config = type(blank).__name__, blank.config.get_text_config(decoder=True)
        self.wants_balance = bool(getattr(self.config, "output_router_logits", False))
        silence_routers(blank)
        self.no_blocks = self.no_attention = ""
        """Why the model is not cut at its blocks, and why it keeps its own attention."""
        self._objections: dict[tuple[str, int, int], str | None] = {}
        with probing():
            self.plain = copy.deepcopy(blank, {id(weight): random_like(weight) for weight in blank.parameters()})
            self.repeated = repeated_blocks(blank)
            skip(self.plain, self.repeated)
            classes = [*map(type, self.plain.modules())]
            self.tokens = torch.randint(min(self.config.vocab_size, 200), _SHAPE)
            if (padding := getattr(self.config, "pad_token_id", -1)) in range(self.config.vocab_size):
                self.tokens[1, 3] = padding
            seen = trace(self.plain.train(), lambda: logits_of(self.plain, self.tokens))
            self.draws = differ(seen.result, logits_of(self.plain, self.tokens))
            if self.draws:
                seen = trace(self.plain.eval(), lambda: logits_of(self.plain, self.tokens))
            self.seen = with_skipped(seen, self.repeated)
            if not self.seen.result.isfinite().all() or self.seen.result.shape[:2] != _SHAPE:
                raise ConfigError(f"{self.name} does not give finite logits for each token")
            if [*map(type, self.plain.modules())] != classes:
                raise ConfigError(f"{self.name} replaces its own modules as it runs; choose another attention type")
            shared = {id(weight): weight for weight in self.plain.parameters()}
            self.wrapping = Wrapping(Cuts(blank.to("meta")), trains=not self.draws)
            self.wrapped = WrappedModel(copy.deepcopy(self.plain, shared), self.wrapping)
            self._find_cuts(blank)
            self._find_attention()
            self._find_precisions()
            self.experts = find_experts(self.plain, self.seen)
            self.balance = self._router_loss() if self.wants_balance else None
            self.sharding = self._sharding() if self.wrapping.cuts.has_blocks else None
        self.unused = [name for name in _unused(blank, self.seen) if list(blank.get_submodule(name).parameters())]

    def _fault(self, make: Callable[[], Wrapping], usual: str = "") -> str:
        """Why a wrapping is wrong. One that is right is kept."""
        try:
            self.wrapped.wrap(wrapping := make())
            if differ(self.wrapped(self.tokens), self.seen.result):
                raise NotImplementedError(usual)
            self.wrapping = wrapping
        except Exception as error:
            return (isinstance(error, NotImplementedError) and str(error)) or usual
        finally:
            self.wrapped.wrap(self.wrapping)
        return ""

    def _find_cuts(self, blank: nn.Module) -> None:
        self.no_blocks = self._fault(
            lambda: replace(self.wrapping, cuts=cuts_at_blocks(blank, self.seen, _SHAPE)),
            "they get more than the hidden state from other modules with weights",
        )
        if self.no_blocks:
            self._fault(lambda: replace(self.wrapping, cuts=cuts_at_body(blank, self.seen, _SHAPE)))

    def _find_attention(self) -> None:
        """Ours stands for the model's if a fused kernel could, whose arguments say all that it does."""
        is_fused = self.plain._supports_sdpa or self.plain._supports_flash_attn
        for always_native in (False, True) if is_fused else (True,):
            wrapping = partial(replace, self.wrapping, own_attention=True, always_native=always_native)
            self.no_attention = self._fault(wrapping, "it reads or builds masks itself")
            if not self.no_attention:
                break
        self.own_seen = with_skipped(trace(self.wrapped, lambda: self.wrapped(self.tokens)), self.repeated)
        masks = [x for call in self.own_seen.calls.values() for x in call.values if isinstance(x, PassMask)]
        if self.wrapping.own_attention and not masks:
            self.no_attention = "it has none"
            self.wrapping = replace(self.wrapping, own_attention=False)
        self.wrapping.windows = tuple(dict.fromkeys(mask.window for mask in masks if mask.dense is None))
        self.wrapped.wrap(self.wrapping)

    def _find_precisions(self) -> None:
        def rounded(is_rounded: Callable[[str, Tensor], bool]) -> tuple[Any, Callable[[], Tensor]]:
            weights = {
                id(x): _in_bfloat16(x) if is_rounded(name, x) else x for name, x in self.plain.named_parameters()
            }
            model = copy.deepcopy(self.plain, weights)
            return model, lambda: logits_of(model, self.tokens[:1, :8])

        found = find_float32_modules(*rounded(lambda name, _: name not in self.float32_weights))
        self.float32_modules = {other: whole for name, whole in found.items() for other in self._alike(name)}
        # Autocast would make each cheap weight whole as it casts it.
        self.too_narrow = find_too_narrow(*rounded(lambda _, weight: not weight.is_contiguous()))

    def _alike(self, name: str) -> list[str]:
        """A module, and those in its place in the skipped blocks."""
        skipped = ((block, first) for block, first in self.repeated.items() if name.startswith(f"{first}."))
        return [name, *(block + name.removeprefix(first) for block, first in skipped)]

    @cached_property
    def idle_linears(self) -> list[str]:
        """Those that get no gradient through a call: an image encoder's, an indexer's, and those that are only read.

        Also those of a subclass that computes something else, such as a grouped product.
        """
        linears = {name: module for name, module in self.plain.named_modules() if isinstance(module, nn.Linear)}
        others = [
            name for name in linears if name in self.seen.calls and not _is_linear(linears[name], self.seen.calls[name])
        ]
        linears = {name: module for name, module in linears.items() if name not in others}
        marks = {_ROLE.sub("", name): torch.zeros((), requires_grad=True) for name in linears}  # An expert may be idle.
        with probing(), torch.enable_grad(), ExitStack() as hooks:
            for name, linear in linears.items():
                mark = marks[_ROLE.sub("", name)]
                hooks.enter_context(linear.register_forward_hook(lambda _, args, output, mark=mark: output + mark))
            unseen, nodes = [logits_of(self.plain, self.tokens).grad_fn], set[Any]()
        while unseen:
            if (node := unseen.pop()) is not None and node not in nodes:
                nodes.add(node)
                unseen += [earlier for earlier, _ in node.next_functions]
        reached = {node.variable for node in nodes if hasattr(node, "variable")}
        return others + [name for name in linears if marks[_ROLE.sub("", name)] not in reached]

    def has_router_loss(self) -> bool:
        with suppress(ConfigError), probing(), refusing("its router loss"):
            return hasattr(self.config, "output_router_logits") and bool(self._router_loss())
        return False

    def _setting(self, key: str) -> str:
        return f"model.args.{'text_config.' if self.is_composite else ''}{key}"

    def _router_loss(self) -> RouterLoss:
        """Ours must give the model's own, from the results of the modules that it takes for routers."""
        with suppress(Exception), shadowing(self.plain, _loss_function=lambda *args, **kwargs: torch.zeros(())):
            given = {"input_ids": self.tokens, "labels": self.tokens, "use_cache": False}
            output = self.plain(**given, output_router_logits=True)
            sources = (self._source_of(logits) for logits in output.router_logits)
            routers = {other: place for name, place in sources for other in self._alike(name)}
            scores = torch.cat([logits.reshape(*_SHAPE, -1) for logits in output.router_logits], 1).softmax(-1)
            for top_k in range(1, scores.shape[-1] + 1) if self.wrapping.cuts.has_blocks else ():
                loss = RouterLoss(routers, scores.shape[-1], top_k, float(f"{output.loss / output.aux_loss:.6g}"))
                if not differ(loss.by_token(scores, loss.counts(scores, torch.ones(2))).sum(), output.aux_loss):
                    return loss
        raise ConfigError(
            f"output_router_logits is true, but {self.name} has no router loss that we can sum over the global batch; "
            f"set {self._setting('output_router_logits')} = false"
        )

    def _source_of(self, logits: Tensor) -> tuple[str, int | None]:
        skipped = tuple(f"{block}." for block in self.repeated)
        for name, call in (item for item in reversed(self.seen.calls.items()) if not item[0].startswith(skipped)):
            results = enumerate(call.output) if isinstance(call.output, tuple) else [(None, call.output)]
            for place, x in results:
                if isinstance(x, Tensor) and x.numel() == logits.numel() and not differ(x.flatten(), logits.flatten()):
                    return name, place
        raise LookupError

    def _sharding(self) -> Sharding | None:
        cuts, names = self.wrapping.cuts, {module: name for name, module in self.plain.named_modules()}
        ends = [names.get(end) for end in (self.plain.get_input_embeddings(), self.plain.get_output_embeddings())]
        if not all(ends):
            self.no_blocks = "it does not name its embedding and its output layer"
            return None
        self.splitter = Splitter(self.wrapped, self.own_seen, _SHAPE, self.wrapping.own_attention)
        kinds = ModelInfo(self.wrapped, Sharding(blocks=cuts.body)).kinds(count_numbers=False)
        kinds = {block: first for block, first in kinds.items() if block not in self.repeated}
        found = [self.splitter.of_block(block) for block in dict.fromkeys(kinds.values())]
        regions, whole = [r for of_block, _ in found for r in of_block], [w for _, of_block in found for w in of_block]

        def within(name: str) -> str:
            return name.removeprefix(f"{cuts.body}.").partition(".")[2]

        def agrees(region: Region) -> bool:  # A name stands for every block that has it.
            linears = [f"{within(region.module)}.{key}" for key in (*region.columns, region.row)]
            holders = {block for block in kinds.values() for key in linears if f"{block}.{key}" in self.own_seen.calls}
            return all(replace(region, module=f"{block}.{within(region.module)}") in regions for block in holders)

        self.regions = [region for region in regions if agrees(region)]
        whole += [region.module for region in regions if region not in self.regions]

        def listed(names: Iterator[str]) -> tuple[str, ...]:
            return tuple(dict.fromkeys(map(within, names)))

        return Sharding(
            column=listed(f"{region.module}.{key}" for region in self.regions for key in region.columns),
            row=listed(f"{region.module}.{region.row}" for region in self.regions),
            per_head=listed(f"{region.module}.{key}" for region in self.regions for key in region.per_head),
            whole_sequence=listed(iter(whole)),
            blocks=cuts.body,
            embedding=our_name(str(ends[0])),
            output=our_name(str(ends[1])),
            before=tuple(our_name(name) for name in beside(self.plain, cuts.body) if name not in cuts.after),
            after=tuple(map(our_name, cuts.after)),
        )

    def problem(self, seq_len: int) -> str | None:
        """Why it cannot be trained at all."""
        if not self.is_causal:
            fix = (
                f"; set {self._setting('is_decoder')} = true" if getattr(self.config, "is_decoder", 1) is False else ""
            )
            return f"{self.name} lets a token see later ones, and so its own label{fix}"
        if seq_len > (self.max_positions or seq_len):
            most = f"the {self.max_positions} positions that {self.name} has"
            return f"training.seq_len = {seq_len} is more than {most}; set training.seq_len = {self.max_positions}"
        return None

    @cached_property
    def max_positions(self) -> int | None:
        """If it has a table of them, in which a few rows may be spare."""
        most = getattr(self.config, "max_position_embeddings", None) or getattr(self.config, "max_target_positions", 0)
        tokens = self.plain.get_input_embeddings()
        tables = [m.weight for m in self.plain.modules() if isinstance(m, nn.Embedding) and m is not tokens]
        rows = (len(table) for table in (*tables, *self.plain.buffers()) if table.ndim == 2)
        return most if most > 2 and any(0 <= count - most <= 2 for count in rows) else None

    @cached_property
    def is_causal(self) -> bool:
        with probing():
            other = torch.cat([self.tokens[:, :_CUT], self.tokens[:, _CUT:].roll(1, 0) // 2 + 5], dim=1)
            return not differ(logits_of(self.plain, other)[:, :_CUT], self.seen.result[:, :_CUT])

    def objection(self, setting: str, value: int, seq_len: int) -> str | None:
        if (key := (setting, value, seq_len)) not in self._objections:
            self._objections[key] = self._objection(*key)
        return self._objections[key]

    def _objection(self, setting: str, value: int, seq_len: int) -> str | None:
        try:
            with probing(), refusing(f"{self.name} could not be probed for that"):
                if setting == "expert_parallel_degree":
                    return self._against_dealing()
                if setting in ("document_masking", "context_parallel_degree"):
                    return self._against_positions(seq_len)
                if not self.sharding:
                    return f"{self.name} cannot be cut at its blocks ({self.no_blocks})"
                return self._against_splitting(value) if setting == "tensor_parallel_degree" else None
        except ConfigError as error:
            return str(error)

    def _against_dealing(self) -> str | None:
        if not self.experts:
            return f"{self.name} has no experts with the library's common interface"
        name, (count, top_k) = next(reversed(self.experts.items()))
        wrapped = copy.deepcopy(self.plain, {id(weight): weight for weight in self.plain.parameters()})
        set_implementation(wrapped, "experts", "eager")  # On a cheap copy, a grouped product reads one expert only.
        mix_in(experts := wrapped.get_submodule(name), DealtExperts, n_experts=count, top_k=top_k)
        is_right = deals_rightly(experts, self.seen.calls[name].values[0][:4])
        return None if is_right else f"{name} ({type(experts).__name__}) is wrong with a share of its experts"

    def _against_splitting(self, degree: int) -> str | None:
        if not self.regions:
            return f"no module of {self.name}'s blocks is right on a share of its features"
        for region in self.regions:
            if degree != 2 and not self.splitter.splits(region, degree):
                return f"the heads or features of {region.module} do not go into {degree} shares; try fewer ranks"
        output = self.wrapped.inner.get_output_embeddings()
        uses = [weight for _, weight in self.wrapped.named_parameters(remove_duplicate=False)]
        with output.register_forward_hook(lambda _, args, logits: logits.roll(1, -1)):
            is_even = not differ(self.wrapped(self.tokens), self.seen.result.roll(1, -1))
        if not is_even or sum(weight is getattr(output, "bias", None) for weight in uses) > 1:
            return f"the head of {self.name} cannot be split by vocabulary"
        return None

    def _against_positions(self, seq_len: int) -> str | None:
        """Context parallel and document masking both need positions to be given, and to meet only in attention."""
        if not self.wrapping.own_attention:
            return f"{self.name} does not leave its attention to the library's interface ({self.no_attention})"
        places = torch.arange(_SHAPE[1]).expand(_SHAPE)
        packed = self.wrapped(self.tokens, places - _CUT * (late := (places >= _CUT).long()), late)
        if differ(packed[:, _CUT:], logits_of(self.plain, self.tokens[:, _CUT:])):
            return f"{self.name} mixes positions outside attention, or does not take them from `position_ids`"
        far = max(0, seq_len - _SHAPE[1])
        with _CountingFrom(far):
            counts = differ(self.wrapped(self.tokens, places), self.seen.result)
        if counts:
            return f"{self.name} counts positions itself in sequences of {seq_len}; shorter ones may do"
        if differ(self.wrapped(self.tokens, places + torch.tensor([[0], [far]]))[0], self.seen.result[0]):
            return (
                f"the rotary table of {self.name} depends on the last position that a rank holds, in sequences of "
                f"{seq_len}; use shorter ones, or a rope_type such as yarn"
            )
        return None


class _CountingFrom(TorchFunctionMode):
    """Whatever counts the tokens of the short sequence finds itself at the end of a long one."""

    def __init__(self, start: int) -> None:
        super().__init__()
        self.start = start

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return result + self.start if func is torch.arange and len(result) == _SHAPE[1] else result


def _is_linear(module: nn.Linear, call: ModuleCall) -> bool:
    return isinstance(call.output, Tensor) and call.output.shape == (*call.values[0].shape[:-1], module.out_features)


def _in_bfloat16(weight: Tensor) -> Tensor:
    """A large one stays a view of a few numbers."""
    if not weight.is_floating_point():
        return weight
    stored = weight.as_strided([weight.untyped_storage().nbytes() // weight.element_size()], [1]).bfloat16()
    return nn.Parameter(stored.as_strided(weight.shape, weight.stride()), requires_grad=False)


def silence_routers(model: nn.Module) -> None:
    """We add the router loss ourselves."""
    for module in model.modules():
        if hasattr(module, "post_init") and getattr(module.config, "output_router_logits", False):
            module.config.output_router_logits = False  # type: ignore[union-attr]


def _unused(model: nn.Module, seen: ModuleTrace) -> Iterator[str]:
    """Such as an image encoder. A module without children may be read instead of called."""

    def runs(name: str) -> bool:
        return not name or name in seen.calls or bool(seen.inside(name))

    for name, module in model.named_modules():
        parent = name.rpartition(".")[0]
        if list(module.children()) and not runs(name) and runs(parent):
            yield name
