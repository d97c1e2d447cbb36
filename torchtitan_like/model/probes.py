"""`Probes`: what a model does with positions, samples and documents, as it declares or as its twins show.

One twin has the model's real shapes, and so takes only short sequences. For what begins further on, another is narrow
and skips the work of attention, and its sequences are as long as the run's.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchtitan_like.model import traits
from torchtitan_like.model.info import ModelInfo
from torchtitan_like.model.twin import CPU_DEVICE, Twin
from torchtitan_like.nn.attend import Attend, Mask
from torchtitan_like.nn.kernels import CPUKernels, on_cpu_tensors
from torchtitan_like.runtime.device import seeded

_MOST_ELEMENTS = 2**22  # In the widest activation of one of the short twin's samples.
_MOST_WORK = 2**26  # The long twin's sequences double until a pass takes more.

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
    _twins: dict[bool, Twin | Exception] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.info = ModelInfo(self.model)
        self.vocabulary = self.vocabulary or _vocabulary_of(self.info)

    def objection(self, trait: str, *options: Any) -> str | None:
        """Why a run cannot rely on a trait, and the fix."""
        holds, detail = self.trait(trait, *options)
        if holds is None:
            return (
                f"{self.info.name} could not be probed ({detail}); if `{trait}` holds of it (see docs/contract.md), "
                f"declare `traits = Traits({trait}=True)`"
            )
        return None if holds else traits.FAULTS[trait].format(detail)

    def trait(self, name: str, *options: Any) -> Verdict:
        """One of `Traits`, as declared or else as found."""
        if (declared := getattr(self.info.traits, name)) is not None:
            return Verdict(declared, f"{self.info.name} (by its `traits`)")
        return self.verdict(getattr(traits, name), *options)

    def head(self, name: str) -> Verdict:
        """Whether the model's method or module of this name acts on each token alone."""
        return self.trait("tokenwise_head") if name == "head" else self.verdict(traits.tokenwise_head, name)

    def of_predictions(self, head: str, holds: Callable[[Any], bool]) -> Verdict:
        """Of those that a head gives, or of made-up logits if the twin cannot run."""

        def probe(twin: Twin) -> str | None:
            return None if holds(twin.predictions if head == "head" else twin.apply_head(head, twin.hidden)) else head

        if self.twin():
            return self.verdict(probe)
        return self._attempt(lambda: None if holds(torch.randn(2, 8, self.vocabulary or 1)) else head)

    def fails_at(self, length: int) -> str | None:
        """Why the model, which runs at some length, does not at this one. Very long ones are not tried."""
        if not self.twin() or length * max(length, self.vocabulary or 1) > 16 * _MOST_ELEMENTS:
            return None

        def run() -> None:
            self._new_twin().draw_batch(length)

        return self._attempt(run).detail or None

    def twin(self) -> Twin | None:
        """The short one, if it runs."""
        self._attempt(partial(self._fault, lambda twin: None, (), long=False))
        return twin if isinstance(twin := self._twins.get(False), Twin) else None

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
        """A fault shows on a second batch too, unlike a tie between experts that rounding decided."""
        with on_cpu_tensors(_OwnKeyKernels() if long else CPUKernels()):
            twin = self._built(long)
            return probe(twin, *options) and probe(twin.draw_batch(twin.places.shape[1]), *options)

    def _built(self, long: bool) -> Twin:
        """A failure to build it is remembered too."""
        if long not in self._twins:
            try:
                with seeded(1, CPU_DEVICE):
                    self._twins[long] = self._long_twin() if long else self._short_twin()
            except Exception as error:
                self._twins[long] = error
        if isinstance(twin := self._twins[long], Exception):
            raise twin
        return twin

    def _new_twin(self) -> Twin:
        model = self.model
        held = (value for module in model.modules() for value in vars(module).values() if isinstance(value, Tensor))
        if any(tensor.is_meta for tensor in (*model.buffers(), *held)):
            self.fill_buffers(model := copy.deepcopy(model))
        return Twin(model, self.vocabulary or 1)

    def _short_twin(self) -> Twin:
        twin, widest = self._new_twin(), max(max(each.shape, default=1) for each in self.model.parameters())
        try:
            return twin.draw_batch(max(4, min(self.seq_len, 512, max(32, _MOST_ELEMENTS // widest)) // 4 * 4))
        except Exception:  # It may take only sequences of the run's length.
            if self.seq_len * widest > 16 * _MOST_ELEMENTS:
                raise
            return twin.draw_batch(self.seq_len)

    def _long_twin(self) -> Twin:
        length, most = self._built(long=False).places.shape[1], self.seq_len // 4 * 4
        if length >= most:
            raise ValueError("the short twin takes whole sequences")
        twin = (self.narrow() if self.narrow else self)._new_twin()
        while twin.draw_batch(length := min(2 * length, most)).work < _MOST_WORK and length < most:
            pass
        return twin


class NoProbes(Probes):
    """Takes every trait for granted, for a process that must not run the model."""

    def _attempt(self, find_fault: Callable[[], str | None]) -> Verdict:
        return Verdict(True)


def _vocabulary_of(info: ModelInfo) -> int:
    """Ids that the token embedding has, as far as one can tell which that is."""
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
