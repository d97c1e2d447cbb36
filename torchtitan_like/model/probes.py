"""What a model does with positions, samples and documents, found by running its twin.

Each probe runs it twice, in ways that must agree on some outputs. They agree to 1e-6, or differ by 1e-3 and more.
"""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchtitan_like.model.info import ModelInfo
from torchtitan_like.model.twin import CPU_DEVICE, Inputs, Twin, differ, twin_of
from torchtitan_like.nn.kernels import CPUKernels, on_cpu_tensors
from torchtitan_like.nn.sequence import SequenceSplit
from torchtitan_like.runtime.device import seeded

_MOST_ELEMENTS = 2**22  # In the widest activation of one sample.


class Verdict(NamedTuple):
    holds: bool | None
    """None if the probe could not run."""
    detail: str = ""
    """The module at fault, or why the probe could not run."""


_FAULTS = {
    "causal": "{where} lets a token see later ones, and so its own label; mend it, or declare `traits = "
    "Traits(causal=False)` if that is meant",
    "separate_samples": "{where} lets the samples of a microbatch affect each other, as a batch norm does; make it act "
    "on each sample alone",
    "separate_documents": "{where} reads across the boundaries between documents; let it read other positions through "
    "`context.attend` or `context.sequence`",
    "context_parallel": "{where} mixes positions outside attention, or counts them itself; let it read other positions "
    "through `context.attend` or `context.sequence`, and its own from `positions`",
    "tensor_parallel": "{where} needs more than the slice of the sequence that it would get; name it in "
    "`sharding.whole_sequence`, or let it read other positions through `context.sequence`",
}


class Probes:
    """`fill_buffers` gives the buffers of a copy of the blueprint their values."""

    def __init__(self, model: nn.Module, seq_len: int, fill_buffers: Callable[[nn.Module], None]) -> None:
        self.info, self.seq_len, self._fill_buffers = ModelInfo(model), seq_len, fill_buffers
        self._verdicts: dict[tuple[Any, ...], Verdict] = {}
        self._twin: Twin | Exception | None = None

    def objection(self, trait: str, *options: Any) -> str | None:
        """Why a run cannot rely on a trait, and the fix."""
        holds, detail = self.trait(trait, *options)
        if holds is None:
            return (
                f"{self.info.name} could not be probed ({detail}); if `{trait}` holds of it (see docs/contract.md), "
                f"declare `traits = Traits({trait}=True)`"
            )
        return None if holds else _FAULTS[trait].format(where=detail)

    def trait(self, name: str, *options: Any) -> Verdict:
        """One of `Traits`, as declared or else as found."""
        if (declared := getattr(self.info.traits, name)) is not None:
            return Verdict(declared, f"{self.info.name} (by its `traits`)")
        return self.verdict(getattr(self, f"_{name}"), *options)

    def head(self, name: str) -> Verdict:
        """Whether the model's method or module of this name acts on each token alone."""
        return self.trait("tokenwise_head") if name == "head" else self.verdict(self._tokenwise_head, name)

    def predictions(self, head: str) -> Tensor:
        """The twin's, or logits that are made up if it cannot run."""
        if self.verdict(self._runs).holds:
            with self.twin.evaluating():
                return (
                    self.twin.predictions if head == "head" else getattr(self.twin.model, head)(self.twin.last_hidden())
                )
        return torch.randn(2, 8, next((m.num_embeddings for m in self.info.of_type(nn.Embedding).values()), 256))

    def windows(self) -> set[int | None]:
        """Those with which blocks call `context.attend`."""
        return self.twin.windows if self.verdict(self._runs).holds else set()

    def _runs(self) -> None:
        self.twin.predictions.isfinite()

    def verdict(self, probe: Callable[..., str | None], *options: Any) -> Verdict:
        if (probe, options) not in self._verdicts:
            try:
                with seeded(0, CPU_DEVICE), torch.no_grad(), on_cpu_tensors(CPUKernels()):  # Also inside a dry run.
                    fault = probe(*options)
                self._verdicts[probe, options] = Verdict(fault is None, fault or "")
            except Exception as error:
                self._verdicts[probe, options] = Verdict(None, f"{type(error).__name__}: {error!s:.200}")
        return self._verdicts[probe, options]

    @property
    def twin(self) -> Twin:
        """A failure to build it is remembered too."""
        if self._twin is None:
            try:
                self._twin = self._build_twin()
            except Exception as error:
                self._twin = error
        if isinstance(self._twin, Exception):
            raise self._twin
        return self._twin

    def _build_twin(self) -> Twin:
        model = self.info.model
        held = (value for module in model.modules() for value in vars(module).values() if isinstance(value, Tensor))
        if any(tensor.is_meta for tensor in (*model.buffers(), *held)):
            self._fill_buffers(model := copy.deepcopy(model))
        with seeded(0, CPU_DEVICE):
            twin = twin_of(model)
            widest = max(max(parameter.shape, default=1) for parameter in twin.parameters())
            try:
                return Twin(twin, max(4, min(self.seq_len, 512, max(32, _MOST_ELEMENTS // widest)) // 4 * 4))
            except Exception:  # It may take only sequences of the run's length.
                if self.seq_len * widest > 16 * _MOST_ELEMENTS:
                    raise
                return Twin(twin, self.seq_len)

    def _causal(self) -> str | None:
        return self.twin.reach(self.twin.inputs, changed=self.twin.late)

    def _separate_documents(self) -> str | None:
        twin = self.twin
        return twin.reach(twin.packed(), changed=~twin.late)

    def _separate_samples(self) -> str | None:
        twin = self.twin
        return twin.reach(twin.inputs, changed=torch.tensor([[True], [False]]).expand_as(twin.late))

    def _tokenwise_head(self, name: str = "head") -> str | None:
        twin = self.twin
        head, hidden = getattr(twin.model, name), twin.last_hidden()
        with twin.evaluating():
            whole, parts = head(hidden), [head(part[None]) for part in hidden.flatten(0, 1).tensor_split(3)]
        return f"{self.info.name}.{name}" if differ(torch.cat(parts, dim=1)[0], whole.flatten(0, 1)) else None

    def _context_parallel(self, documents: bool) -> str | None:
        """One rank runs the real code, and gets the other's parts from a pass over the whole sequence."""
        twin, split = self.twin, _Replay(0, 2, balanced=True)
        inputs = twin.packed() if documents else twin.inputs | {"positions": twin.places}
        own = {name: x if name in self.info.extra_inputs else split.own(x) for name, x in inputs.items()}

        def run(inputs: Inputs, split: SequenceSplit) -> Tensor:
            with twin.split_by("context_split", split):
                return twin.run(inputs)

        with twin.evaluating():
            return twin.compare(lambda: run(inputs, split.recorder()), lambda: run(own, split), split.own)

    def _tensor_parallel(self) -> str | None:
        """Likewise, with every feature on this rank. `embed` and `head` get the whole sequence anyway."""
        twin, split, info = self.twin, _Replay(1, 2), self.twin.info
        whole = [*info.regions, *info.in_blocks(info.sharding.whole_sequence if info.sharding else ())]
        first, *_ = blocks = list(info.blocks.values())

        def enter(split: _Replay, _: nn.Module, args: Any) -> Any:
            args, split.paused = (split.gather(args[0]), *args[1:]), True
            return args

        def leave(split: _Replay, _: nn.Module, args: Any, output: Tensor) -> Tensor:
            split.paused = False
            return split.own(output)

        def run(split: _Replay) -> Tensor:
            with ExitStack() as hooks:
                hooks.enter_context(twin.split_by("tensor_split", split))
                hooks.enter_context(first.register_forward_pre_hook(lambda _, args: (split.own(args[0]), *args[1:])))
                for module in map(twin.model.get_submodule, whole):
                    hooks.enter_context(module.register_forward_pre_hook(partial(enter, split)))
                    hooks.enter_context(module.register_forward_hook(partial(leave, split)))
                split.paused = True  # Until the first block.
                hooks.enter_context(first.register_forward_pre_hook(lambda *_: setattr(split, "paused", False)))
                return twin.output_of(blocks[-1])

        with twin.evaluating():
            return twin.compare(lambda: run(split.recorder()), lambda: run(split), split.own)


class NoProbes(Probes):
    """Takes every trait for granted, for a process that must not run the model."""

    def verdict(self, probe: Callable[..., str | None], *options: Any) -> Verdict:
        return Verdict(True)


@dataclass
class _Replay(SequenceSplit):
    """With one rank it records what is gathered, and with two it takes the other's part from that record."""

    record: list[Tensor] = field(default_factory=list)
    paused: bool = False

    def recorder(self) -> "_Replay":
        self.record.clear()
        return _Replay(record=self.record)

    def gather(self, x: Tensor) -> Tensor:
        if self.size > 1:
            whole = self.record.pop(0)
            return whole.index_copy(1, self.own(torch.arange(whole.shape[1])[None])[0], x)
        if not self.paused:
            self.record.append(x)
        return x
