"""QK-clip, from Kimi K2's MuonClip: after a step, each head whose logits were too large is scaled back to the limit.

A head's factor is the limit over its largest logit in the global batch. Its query and key rows share that factor.
"""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torchtitan_like.callback import Callback, StepResult, TrainState
from torchtitan_like.errors import ConfigError, RunError
from torchtitan_like.model.contract import offered
from torchtitan_like.model.ends import tensor_split_of
from torchtitan_like.model.info import Absent, ModelInfo, maskings_of
from torchtitan_like.model.logits import LogitProbe
from torchtitan_like.model.names import local, named_parameters, offsets_of, plain_name
from torchtitan_like.model.probe_model import ProbeModel, differ
from torchtitan_like.model.probes import Probes
from torchtitan_like.nn import Masking, has_values

_QUERIES_AND_KEYS = (("wq", "wk"), ("q_proj", "k_proj"))


@dataclass(frozen=True)
class Heads:
    """The attention heads of one block."""

    count: int
    powers: dict[str, list[float]]
    """For each linear, by its name in the block: the power of a head's factor that each of the head's rows takes."""

    @classmethod
    def of(cls, block: nn.Module) -> "Heads | None":
        """Returns None unless the block has exactly one attention module that we can scale."""
        found = [(name, powers) for name, module in block.named_modules() if (powers := _powers_of(module))]
        if len(found) != 1:
            return None
        owner, powers = found[0]
        powers = {f"{owner}.{name}".removeprefix("."): of_rows for name, of_rows in powers.items()}
        name, of_rows = next(iter(powers.items()))
        return cls(len(block.get_parameter(f"{name}.weight")) // len(of_rows), powers)

    def row_factors(self, factors: Tensor) -> dict[str, Tensor]:
        """From a factor on each head's logits to one on each row of each linear."""
        return {name: (factors[:, None] ** factors.new_tensor(rows)).flatten() for name, rows in self.powers.items()}


def _powers_of(module: Any) -> Mapping[str, list[float]]:
    if declared := offered(module, "qk_clip_powers"):
        return declared()
    for query, key in _QUERIES_AND_KEYS:
        linears = [getattr(module, name, None) for name in (query, key)]
        if hasattr(module, "head_dim") and all(isinstance(linear, nn.Linear) for linear in linears):
            if getattr(module, key).out_features < getattr(module, query).out_features:
                return {query: [1.0] * module.head_dim}  # Other heads share the key, and must not change.
            return {query: [0.5] * module.head_dim, key: [0.5] * module.head_dim}
    return {}


def _blocks(model: nn.Module) -> dict[str, nn.Module]:
    info = ModelInfo(model)
    blocks = info.blocks | info.later_blocks
    return {plain_name(name): block for name, block in blocks.items() if not isinstance(block, Absent)}


def _trained_heads(model: nn.Module) -> dict[str, Heads]:
    """By block. A frozen block stays as it is."""
    blocks = {name: block for name, block in _blocks(model).items() if any(p.requires_grad for p in block.parameters())}
    return {name: heads for name, block in blocks.items() if (heads := Heads.of(block))}


def check_qk_clip(model: nn.Module, probes: Probes) -> None:
    """Refuse a model whose logits the clip could not measure, or could not bring down."""
    if problem := _structural_problem(model):
        raise ConfigError(f"optimizer.qk_clip: {problem}")
    problems: list[str | None] = []

    def probe(probed: ProbeModel) -> str | None:  # The probe model with short sequences is enough.
        if not problems:
            problems.append(_probed_problem(probed))
        return problems[0]

    holds, detail = probes.verdict(probe)
    if holds is None:
        raise ConfigError(f"optimizer.qk_clip: the model could not be probed ({detail}); remove the setting")
    if not holds:
        raise ConfigError(f"optimizer.qk_clip: {detail}")


def _structural_problem(model: nn.Module) -> str | None:
    info, planned = ModelInfo(model), _trained_heads(model)
    if not planned:
        return _unknown_attention(info.name)
    if not info.takes("sample_weights"):
        return f"{info.name}.forward must take `sample_weights`, so that the logits of padding can be left out"
    if any(type(masking).build is not Masking.build for masking in maskings_of(model)):
        return f"{info.name} builds its own mask, so the logits that count are unknown; remove the setting"
    linears = [f"{block}.{name}" for block, heads in planned.items() for name in heads.powers]
    weights = {name: model.get_parameter(f"{name}.weight") for name in linears}
    if frozen := [name for name, weight in weights.items() if not weight.requires_grad]:
        return f"it would change {frozen[0]}.weight, which is frozen, as under LoRA; remove the setting"
    if len(set(weights.values())) < len(weights):
        return "several blocks share their query or key weights, which can take only one factor; remove the setting"
    return None


def _unknown_attention(name: str) -> str:
    return (
        f"{name} has no attention that it can scale. A block needs one attention module, with `wq`, `wk` and "
        "`head_dim`, or with `qk_clip_powers`; see docs/optimizers.md"
    )


def _probed_problem(probed: ProbeModel) -> str | None:
    """Gives each head a factor of its own, which its logits must then show."""
    logits, problems = LogitProbe(), list[str]()

    def try_block(name: str, block: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        before, heads = logits.largest(block, args, kwargs), Heads.of(block)
        if before is None or heads is None:
            if heads:
                problems.append(f"{name} attends without `context.attend` or `scaled_dot_product_attention`")
            elif before is not None:
                problems.append(_unknown_attention(name))
            return
        factors = torch.linspace(0.3, 0.7, heads.count)
        with ExitStack() as scaling:
            for linear, of_rows in heads.row_factors(factors).items():
                scaling.enter_context(block.get_submodule(linear).register_forward_hook(partial(_scaled, of_rows)))
            after = logits.largest(block, args, kwargs) if before.shape[-1] == heads.count else None
        if after is None or differ(after, before * factors):
            problems.append(
                f"scaling the query and key weights of {name} does not scale its logits. With QK-norm, which bounds "
                "them already, remove the setting"
            )

    with ExitStack() as hooks:
        logits.attach(probed.model, hooks)
        for name in filter(probed.runs.get, probed.info.blocks):
            block = probed.info.blocks[name]
            hooks.enter_context(block.register_forward_pre_hook(partial(try_block, name), with_kwargs=True))
        probed.run(probed.inputs)
    return next(iter(problems), None)


def _scaled(factors: Tensor, linear: nn.Module, args: Any, output: Tensor) -> Tensor:
    """A subclass with its own `forward` may normalise its weights, so scaling those may do nothing."""
    return output * factors if type(linear).forward is nn.Linear.forward else output


class HeadClipper:
    """Measures the logits of the training passes of this rank's `parts`, and scales their weights."""

    def __init__(self, blueprint: nn.Module, parts: list[nn.Module], device: torch.device, tp_rank: int = 0) -> None:
        self.planned, self.parts, self.tp_rank = _trained_heads(blueprint), parts, tp_rank
        counts = [heads.count for heads in self.planned.values()]
        self.largest = torch.full([sum(counts)], -math.inf, device=device)
        """The largest logit of every head of the whole model, as far as this rank has seen it."""
        self._by_block = dict(zip(self.planned, self.largest.split(counts), strict=True))
        self._logits, self._real = LogitProbe(), torch.empty(0)
        self.unmeasured: set[str] = set()

    def attach(self, hooks: ExitStack) -> None:
        """Begins a new measurement, which lasts until `hooks` is closed."""
        self.largest.fill_(-math.inf)
        for part in self.parts:
            hooks.enter_context(part.register_forward_pre_hook(self._note_padding, with_kwargs=True))
            self._logits.attach(part, hooks)
            for name, block in _blocks(part).items():
                if name in self.planned:  # It must run before FSDP's hook, which lets go of the block's weights.
                    measure = partial(self._measure, name)
                    hooks.enter_context(block.register_forward_hook(measure, with_kwargs=True, prepend=True))
                    self.unmeasured.add(name)

    def _note_padding(self, part: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if (weights := kwargs.get("sample_weights")) is not None:  # Attention has all of tensor parallel's slices.
            self._real = tensor_split_of(part).gather(weights) != 0

    def _measure(self, name: str, block: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        if torch.compiler.is_compiling() or not block.training:
            return
        if (logits := self._logits.largest(block, args, kwargs)) is not None:
            own = logits.masked_fill(~self._real[..., None], -math.inf).amax((0, 1))
            shares = self._by_block[name].view(-1, len(own))  # Tensor parallel gives each rank a run of the heads.
            shares[self.tp_rank % len(shares)].clamp_(min=own.nan_to_num(math.inf, math.inf, -math.inf))
            self.unmeasured.discard(name)

    @torch.no_grad()
    def clip(self, limit: float) -> Tensor:
        """Scales the weights by `largest`, and returns which heads it has changed."""
        is_over = (self.largest > limit) & self.largest.isfinite()
        factors = torch.where(is_over, limit / self.largest, 1).split([each.count for each in self.planned.values()])
        of_rows = {
            f"{block}.{linear}.{kind}": rows
            for (block, heads), of_heads in zip(self.planned.items(), factors, strict=True)
            for linear, rows in heads.row_factors(of_heads).items()
            for kind in ("weight", "bias")
        }
        parameters = {name: parameter for name, parameter in named_parameters(self.parts).items() if name in of_rows}
        for name, (first_row, *_) in offsets_of(parameters).items():
            shard = local(parameters[name])
            own = of_rows[name][first_row : first_row + len(shard)].to(shard.device)
            shard.mul_(own[:, None] if shard.ndim == 2 else own)
        return is_over


class QKClip(Callback):
    """It keeps no state between steps, so a run can take it up or drop it at any resume."""

    def __init__(self, trainer: TrainState, limit: float) -> None:
        self.limit, self.dims, self._hooks = limit, trainer.parallel_dims, ExitStack()
        self.clipper = HeadClipper(trainer.blueprint, trainer.model_parts, trainer.device, self.dims.index("tp"))
        self._has_measured = False

    def before_step(self, trainer: TrainState) -> None:
        self.clipper.attach(self._hooks)

    def before_update(self, trainer: TrainState, result: StepResult) -> None:
        self.close()
        if self.clipper.unmeasured and not self._has_measured:
            raise RunError(
                f"optimizer.qk_clip cannot see the attention of {min(self.clipper.unmeasured)}, as happens if a "
                "spec compiles or wraps it; use the default parallelize_fn, or remove the setting"
            )
        self._has_measured = True
        self.dims.all_reduce(self.clipper.largest, "world", op=dist.ReduceOp.MAX)

    def after_step(self, trainer: TrainState, result: StepResult) -> None:
        if result.skipped:
            return
        is_over = self.clipper.clip(self.limit)
        if trainer.metrics.should_log(trainer.step) and has_values(is_over):
            result.metrics["qk_clip/max_logit"] = float(self.clipper.largest.max())
            result.metrics["qk_clip/heads"] = float(is_over.sum())

    def close(self) -> None:
        self._hooks.close()
