"""The probes of those `Traits` that only a split or recomputed model needs. They work as those of `traits.py` do."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchtitan_like.model.ends import Inputs, input_name, made_up_inputs, map_input, map_output, shadowing
from torchtitan_like.model.ported import is_cut_by_name, masks_for, stage_members
from torchtitan_like.model.probe_model import ProbeModel, differ
from torchtitan_like.model.rerun import rerunning
from torchtitan_like.nn.sequence import SequenceSplit


def context_parallel(probed: ProbeModel, documents: bool) -> str | None:
    """Plays one of two ranks, and takes the other rank's part from a pass over the whole sequence."""
    split = _Replay(0, 2, balanced=True)
    inputs = probed.packed() if documents else probed.inputs | {"positions": probed.places}
    own = {name: x if name in probed.info.extra_inputs else split.own(x) for name, x in inputs.items()}

    def run(inputs: Inputs, split: SequenceSplit) -> Tensor:
        with probed.masking_with(context_split=split):
            return probed.run(inputs)

    return probed.compare(lambda: run(inputs, split.recorder()), lambda: run(own, split), split.own)


def tensor_parallel(probed: ProbeModel) -> str | None:
    """Plays one of two ranks that has every feature. `embed`, `head` and some modules get the whole sequence."""
    split = _Replay(1, 2)

    def on_whole(split: _Replay, name: str | None, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        args, kwargs = map_input(split.gather, name, args, kwargs) if name else (args, kwargs)
        split.paused = True
        whole, split.paused = function(*args, **kwargs), False
        return map_output(split.own, whole)

    def run(split: _Replay) -> Tensor:
        with probed.masking_with(tensor_split=split), ExitStack() as stack:
            for module in map(probed.model.get_submodule, probed.info.whole_sequence):
                forward = partial(on_whole, split, input_name(module), module.forward)
                stack.enter_context(shadowing(module, forward=forward))
            return probed.run(probed.inputs, enter=partial(on_whole, split, None), leave=lambda head, hidden: hidden)

    return probed.compare(lambda: run(split.recorder()), lambda: run(split), split.own)


def pipeline_parallel(probed: ProbeModel) -> str | None:
    """Runs each block as a stage. A second batch follows through each stage, and overwrites cached state."""
    if is_cut_by_name(probed.model):
        return _stages_by_name(probed)
    blocks = {name: block for name, block in probed.info.blocks.items() if probed.runs.get(name)}
    outputs: dict[nn.Module, Tensor] = {}
    with ExitStack() as hooks:
        for block in blocks.values():
            hooks.enter_context(block.register_forward_hook(lambda own, _, x: outputs.update({own: x.clone()})))
        predictions = probed.run(probed.inputs)

    def stage(name: str, inputs: Inputs, received: Tensor | None) -> Tensor:
        with probed.as_stage(name):
            return probed.run(
                inputs,
                enter=lambda embed: embed() if received is None else received,
                leave=lambda head, hidden: head(hidden) if name == "head" else hidden,
            )

    batches = [probed.inputs, probed.altered(probed.inputs, torch.ones_like(probed.late))]
    states: list[Any] = [None, None]
    for name in ["embed", *blocks, "head"]:
        where = probed.title(name) if name in blocks else f"{probed.info.name}.{name}"
        try:
            states = [stage(name, inputs, state) for inputs, state in zip(batches, states, strict=True)]
        except (AttributeError, LookupError, TypeError):  # What it looks for is not there.
            return where
        if name != "embed" and differ(states[0], outputs[blocks[name]] if name in blocks else predictions):
            return where
    return None


def _stages_by_name(probed: ProbeModel) -> str | None:
    def stage(inputs: Inputs, received: Tensor) -> Tensor:
        others = {name: x for name, x in inputs.items() if name != "input"}
        return probed.run(others | masks_for(probed.model, inputs["input"], others) | {"input": received})

    fault = f"{probed.info.name}.forward, which must only skip the modules that are None,"
    batches = [probed.inputs, probed.altered(probed.inputs, torch.ones_like(probed.late))]
    states = [inputs["input"] for inputs in batches]
    blocks = ([name] for name in probed.info.blocks if probed.runs.get(name))
    for keep in [probed.info.first_stage, *blocks, probed.info.last_stage]:
        try:
            with shadowing(probed.model, **stage_members(probed.model, keep)):
                states = [stage(inputs, state) for inputs, state in zip(batches, states, strict=True)]
        except (AttributeError, LookupError, TypeError, ValueError, RuntimeError):
            return fault
    return fault if differ(states[0], probed.predictions) else None


def recomputable(probed: ProbeModel, pipelined: bool) -> str | None:
    with rerunning(probed.model, with_gradients=True, across_passes=pipelined) as faults:
        probed.run(probed.inputs)
        if pipelined:
            others = probed.packed() if probed.info.takes("document_ids") else probed.inputs
            probed.run(probed.altered(others, torch.ones_like(probed.late)))
    return next(iter(faults), None)


def same_blocks(probed: ProbeModel) -> str | None:
    """Each pass has one token throughout, so that a choice by the data leaves out as much as it can."""
    passes: list[Counter[str]] = []
    with ExitStack() as stack:
        stack.callback(probed.model.train, probed.model.training)
        probed.model.train()
        for name, block in probed.info.blocks.items():
            stack.enter_context(block.register_forward_pre_hook(lambda *_, name=name: passes[-1].update([name])))
        for token in torch.randint(probed.vocabulary, (6,)):
            passes.append(Counter())
            probed.run(made_up_inputs(probed.info, token.expand(2, 8)))
    return next((name for name in probed.info.blocks if len({calls[name] for calls in passes}) > 1), None)


@dataclass
class _Replay(SequenceSplit):
    """As one rank, it records what is gathered. As one of two, it takes the other rank's part from that record."""

    record: list[Tensor] = field(default_factory=list)
    paused: bool = False
    """Inside a module that has the whole sequence already, where only the recorder would be asked to gather."""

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
