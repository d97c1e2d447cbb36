"""`Probes` finds out what a model does with positions, samples and documents, unless the model declares it.

One probe model has the real shapes, and so takes only short sequences. For faults that begin further on, another is
narrow and skips the work of attention, and its sequences are as long as the run's.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from torchtitan_like.model import traits
from torchtitan_like.model.info import ModelInfo
from torchtitan_like.model.probe_model import CPU_DEVICE, ProbeModel
from torchtitan_like.nn.attend import Attend, Mask
from torchtitan_like.nn.kernels import CPUKernels, on_cpu_tensors
from torchtitan_like.runtime.device import seeded

_MOST_ELEMENTS = 2**22  # In the widest activation of one of the short probe model's samples.
_MOST_WORK = 2**26  # The long probe model's sequences double until a pass takes more.

Probe = Callable[..., str | None]


class Verdict(NamedTuple):
    holds: bool | None
    """None if the probe could not run."""
    detail: str = ""
    """The module at fault, or why the probe could not run."""


@dataclass
class Probes:
    model: nn.Module
    seq_len: int
    fill_buffers: Callable[[nn.Module], None] = lambda model: None
    """Gives the buffers of a copy of a blueprint their values."""
    vocabulary: int | None = None
    narrow: Callable[[], "Probes"] | None = None
    """Those of the same model with few features."""
    _verdicts: dict[Any, Verdict] = field(default_factory=dict)
    _built_models: dict[bool, ProbeModel | Exception] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.info = ModelInfo(self.model)
        self.vocabulary = self.vocabulary or _vocabulary_of(self.info)

    def objection(self, trait: str, *options: Any) -> str | None:
        """Returns why a run cannot rely on a trait, with the fix, or None if it can."""
        holds, detail = self.trait(trait, *options)
        if holds is None:
            return (
                f"{self.info.name} could not be probed ({detail}); if it has the trait `{trait}` (see "
                f"docs/contract.md), declare `traits = Traits({trait}=True)`"
            )
        return None if holds else traits.FAULTS[trait].format(detail)

    def trait(self, name: str, *options: Any) -> Verdict:
        """Returns the verdict on one of `Traits`. A declaration is trusted, and anything else is probed."""
        if (declared := getattr(self.info.traits, name)) is not None:
            return Verdict(declared, f"{self.info.name} (by its `traits`)")
        verdict = self.verdict(_probe(name), *options)
        if verdict.holds is None and name == "separate_samples":  # The usual cause shows without a pass.
            for place, module in self.info.of_type(_BatchNorm).items():
                return Verdict(False, f"{place} ({type(module).__name__})")
        return verdict

    def head(self, name: str) -> Verdict:
        """Whether the model's method or module of this name acts on each token alone."""
        return self.trait("tokenwise_head") if name == "head" else self.verdict(traits.tokenwise_head, name)

    def of_predictions(self, head: str, holds: Callable[[Any], bool]) -> Verdict:
        """Tests the predictions that a head gives, or made-up logits if the probe model cannot run."""

        def probe(probed: ProbeModel) -> str | None:
            return (
                None
                if holds(probed.predictions if head == "head" else probed.apply_head(head, probed.hidden))
                else head
            )

        if self.probe_model():
            return self.verdict(probe)
        return self._attempt(lambda: None if holds(torch.randn(2, 8, self.vocabulary or 1)) else head)

    def varying_block(self) -> str | None:
        """Returns a block that only some passes call, as with LayerDrop, if a few short ones show any."""
        if not (probed := self.probe_model()):
            return None
        verdict = self._attempt(partial(_probe("same_blocks"), probed))
        return verdict.detail if verdict.holds is False else None

    def fails_at(self, length: int) -> str | None:
        """Returns why a model that runs at some length fails at this one. Very long ones are not tried."""
        if not self.probe_model() or length * max(length, self.vocabulary or 1) > 16 * _MOST_ELEMENTS:
            return None

        def run() -> None:
            self._new_model().draw_batch(length)

        return self._attempt(run).detail or None

    def probe_model(self) -> ProbeModel | None:
        """Returns the one with the real shapes, or None if it cannot run."""
        self._attempt(partial(self._fault, lambda probed: None, (), long=False))
        return probed if isinstance(probed := self._built_models.get(False), ProbeModel) else None

    def verdict(self, probe: Probe, *options: Any) -> Verdict:
        if (probe, options) not in self._verdicts:
            verdict = self._attempt(partial(self._fault, probe, options, long=False))
            if verdict.holds and (far := self._attempt(partial(self._fault, probe, options, long=True))).holds is False:
                verdict = far
            self._verdicts[probe, options] = verdict
        return self._verdicts[probe, options]

    def _attempt(self, find_fault: Callable[[], str | None]) -> Verdict:
        try:
            with seeded(0, CPU_DEVICE), torch.no_grad(), on_cpu_tensors(CPUKernels()):  # Also inside a dry run.
                fault = find_fault()
        except Exception as error:
            return Verdict(None, f"{type(error).__name__}: {error!s:.200}")
        return Verdict(fault is None, fault or "")

    def _fault(self, probe: Probe, options: tuple[Any, ...], long: bool) -> str | None:
        """A real fault shows on a second batch too, unlike a tie between experts that rounding decided."""
        with on_cpu_tensors(_OwnKeyKernels() if long else CPUKernels()):
            probed = self._built(long)
            return probe(probed, *options) and probe(probed.draw_batch(probed.places.shape[1]), *options)

    def _built(self, long: bool) -> ProbeModel:
        """Builds each probe model once. A failure to build it is remembered too."""
        if long not in self._built_models:
            try:
                with seeded(1, CPU_DEVICE):
                    self._built_models[long] = self._long_model() if long else self._short_model()
            except Exception as error:
                self._built_models[long] = error
        if isinstance(probed := self._built_models[long], Exception):
            raise probed
        return probed

    def _new_model(self) -> ProbeModel:
        model = self.model
        held = (value for module in model.modules() for value in vars(module).values() if isinstance(value, Tensor))
        if any(tensor.is_meta for tensor in (*model.buffers(), *held)):
            self.fill_buffers(model := copy.deepcopy(model))
        return ProbeModel(model, self.vocabulary or 1)

    def _short_model(self) -> ProbeModel:
        probed, widest = self._new_model(), max(max(each.shape, default=1) for each in self.model.parameters())
        try:
            return probed.draw_batch(max(4, min(self.seq_len, 512, max(32, _MOST_ELEMENTS // widest)) // 4 * 4))
        except Exception:  # It may take only sequences of the run's length.
            if self.seq_len * widest > 16 * _MOST_ELEMENTS:
                raise
            return probed.draw_batch(self.seq_len)

    def _long_model(self) -> ProbeModel:
        length, most = self._built(long=False).places.shape[1], self.seq_len // 4 * 4
        if length >= most:
            raise ValueError("the short probe model takes whole sequences")
        probed = (self.narrow() if self.narrow else self)._new_model()
        while probed.draw_batch(length := min(2 * length, most)).work < _MOST_WORK and length < most:
            pass
        return probed


class NoProbes(Probes):
    """Takes every trait for granted, for a process that must not run the model."""

    def _attempt(self, find_fault: Callable[[], str | None]) -> Verdict:
        return Verdict(True)


def _probe(name: str) -> Probe:
    if hasattr(traits, name):
        return getattr(traits, name)
    from torchtitan_like.model import layout_traits

    return getattr(layout_traits, name)


def _vocabulary_of(info: ModelInfo) -> int:
    """Returns how many ids the token embedding takes, as far as one can tell which embedding that is."""
    embeddings = info.of_type(nn.Embedding)
    if info.sharding and info.sharding.embedding in embeddings:
        return embeddings[info.sharding.embedding].num_embeddings
    return min(256, max((module.num_embeddings for module in embeddings.values()), default=256))


class _OwnKeyKernels(CPUKernels):
    def attention(self, mask: Mask, device: torch.device) -> Attend:
        return _OwnKey(first_key=mask.queries.start)


class _OwnKey(Attend):
    """Each query meets only the key at its own position."""

    def fused(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
        k, v = (x[:, : q.shape[1]].repeat_interleave(q.shape[2] // x.shape[2], dim=2) for x in (k, v))
        return v * (q * k).mean(-1, keepdim=True).sigmoid()
