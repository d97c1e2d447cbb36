"""The probe for each of `Traits`, which returns the module at fault, if there is one.

Each runs the twin in two ways that must agree on some outputs. They agree to 1e-6, or differ by 1e-3 and more.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchtitan_like.model.calls import input_name, map_input, map_output
from torchtitan_like.model.passing import Inputs, shadowing
from torchtitan_like.model.ported import is_cut_by_name, masks_for, stage_members
from torchtitan_like.model.replaying import replaying
from torchtitan_like.model.thin import FewRows
from torchtitan_like.model.twin import Twin, Unsteady, differ
from torchtitan_like.nn import KVCache
from torchtitan_like.nn.sequence import SequenceSplit

FAULTS = {
    "causal": "{} lets a token see later ones, and so its own label; mend it, or declare `traits = "
    "Traits(causal=False)` if that is meant",
    "separate_samples": "{} lets the samples of a batch affect each other, as a batch norm or a running mean does; "
    "make it act on each sample alone",
    "separate_documents": "{} reads across the boundaries between documents; let it read other positions through "
    "`context.attend` or `context.sequence`",
    "context_parallel": "{} mixes positions outside attention, or counts them itself; let it read other positions "
    "through `context.attend` or `context.sequence`, and its own from `positions`",
    "tensor_parallel": "{} needs more than the slice of the sequence that it would get; name it in "
    "`sharding.whole_sequence`, or let it read other positions through `context.sequence`",
    "pipeline_parallel": "{} needs a module of another stage, or what that leaves in the context or an attribute; let "
    "the hidden state carry it, with `nn.Shared` (see docs/contract.md)",
    "recomputable": "{} does otherwise when it runs again, since it reads something in the context, a module or a "
    "shared object that has changed by then; let `nn.Shared` carry that (see docs/contract.md), or do not recompute",
    "cached_generation": "{} mixes or counts positions outside the cache; let it read other positions through "
    "`context.attend` or `context.sequence`, and its own from `positions`",
}


def causal(twin: Twin) -> str | None:
    return twin.reach(twin.inputs, changed=twin.late)


def separate_documents(twin: Twin) -> str | None:
    return twin.reach(twin.packed(), changed=~twin.late)


def separate_samples(twin: Twin) -> str | None:
    try:
        return twin.reach(twin.inputs, changed=torch.tensor([[True], [False]]).expand_as(twin.late))
    except Unsteady:  # One microbatch leaves something to the next.
        return twin.info.name


def tokenwise_head(twin: Twin, name: str = "head") -> str | None:
    parts = [twin.apply_head(name, part[None]) for part in twin.hidden.flatten(0, 1).tensor_split(3)]
    whole = twin.predictions if name == "head" else twin.apply_head(name, twin.hidden)
    return f"{twin.info.name}.{name}" if differ(torch.cat(parts, dim=1)[0], whole.flatten(0, 1)) else None


def context_parallel(twin: Twin, documents: bool) -> str | None:
    """One rank runs the real code, and gets the other's parts from a pass over the whole sequence."""
    split = _Replay(0, 2, balanced=True)
    inputs = twin.packed() if documents else twin.inputs | {"positions": twin.places}
    own = {name: x if name in twin.info.extra_inputs else split.own(x) for name, x in inputs.items()}

    def run(inputs: Inputs, split: SequenceSplit) -> Tensor:
        with twin.masking_with(context_split=split):
            return twin.run(inputs)

    return twin.compare(lambda: run(inputs, split.recorder()), lambda: run(own, split), split.own)


def tensor_parallel(twin: Twin) -> str | None:
    """Likewise, with every feature on this rank. `embed`, `head` and some modules get the whole sequence."""
    split = _Replay(1, 2)

    def on_whole(split: _Replay, name: str | None, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        args, kwargs = map_input(split.gather, name, args, kwargs) if name else (args, kwargs)
        split.paused = True
        whole, split.paused = function(*args, **kwargs), False
        return map_output(split.own, whole)

    def run(split: _Replay) -> Tensor:
        with twin.masking_with(tensor_split=split), ExitStack() as stack:
            for module in map(twin.model.get_submodule, twin.info.whole_sequence):
                forward = partial(on_whole, split, input_name(module), module.forward)
                stack.enter_context(shadowing(module, forward=forward))
            return twin.run(twin.inputs, enter=partial(on_whole, split, None), leave=lambda head, hidden: hidden)

    return twin.compare(lambda: run(split.recorder()), lambda: run(split), split.own)


def pipeline_parallel(twin: Twin) -> str | None:
    """With a stage for each block. Other tokens follow through each, and replace whatever its modules have kept."""
    if is_cut_by_name(twin.model):
        return _stages_by_name(twin)
    blocks = {name: block for name, block in twin.info.blocks.items() if twin.runs.get(name)}
    outputs: dict[nn.Module, Tensor] = {}
    with ExitStack() as hooks:
        for block in blocks.values():
            hooks.enter_context(block.register_forward_hook(lambda own, _, x: outputs.update({own: x.clone()})))
        predictions = twin.run(twin.inputs)

    def stage(name: str, inputs: Inputs, received: Tensor | None) -> Tensor:
        with twin.as_stage(name):
            return twin.run(
                inputs,
                enter=lambda embed: embed() if received is None else received,
                leave=lambda head, hidden: head(hidden) if name == "head" else hidden,
            )

    batches = [twin.inputs, twin.altered(twin.inputs, torch.ones_like(twin.late))]
    states: list[Any] = [None, None]
    for name in ["embed", *blocks, "head"]:
        where = twin.title(name) if name in blocks else f"{twin.info.name}.{name}"
        try:
            states = [stage(name, inputs, state) for inputs, state in zip(batches, states, strict=True)]
        except (AttributeError, LookupError, TypeError):  # What it looks for is not there.
            return where
        if name != "embed" and differ(states[0], outputs[blocks[name]] if name in blocks else predictions):
            return where
    return None


def _stages_by_name(twin: Twin) -> str | None:
    def stage(inputs: Inputs, received: Tensor) -> Tensor:
        others = {name: x for name, x in inputs.items() if name != "input"}
        return twin.run(others | masks_for(twin.model, inputs["input"], others) | {"input": received})

    fault = f"{twin.info.name}.forward, which must only skip the modules that are None,"
    batches = [twin.inputs, twin.altered(twin.inputs, torch.ones_like(twin.late))]
    states = [inputs["input"] for inputs in batches]
    blocks = ([name] for name in twin.info.blocks if twin.runs.get(name))
    for keep in [twin.info.first_stage, *blocks, twin.info.last_stage]:
        try:
            with shadowing(twin.model, **stage_members(twin.model, keep)):
                states = [stage(inputs, state) for inputs, state in zip(batches, states, strict=True)]
        except (AttributeError, LookupError, TypeError, ValueError, RuntimeError):
            return fault
    return fault if differ(states[0], twin.predictions) else None


def recomputable(twin: Twin, pipelined: bool) -> str | None:
    with replaying(twin.model, with_gradients=True, across_passes=pipelined) as faults:
        twin.run(twin.inputs)
        if pipelined:
            others = twin.packed() if twin.info.takes("document_ids") else twin.inputs
            twin.run(twin.altered(others, torch.ones_like(twin.late)))
    return next(iter(faults), None)


def cached_generation(twin: Twin) -> str | None:
    tokens, cache, was_training = twin.inputs["input"], KVCache(), twin.model.training
    try:
        with FewRows():
            _, *steps = (twin.model.eval()(piece, cache=cache) for piece in tokens.tensor_split([-2, -1], dim=1))
            return twin.info.name if differ(torch.cat(steps, dim=1), twin.model(tokens)[:, -2:]) else None
    finally:
        twin.model.train(was_training)


@dataclass
class _Replay(SequenceSplit):
    """With one rank it records what is gathered, and with two it takes the other's part from that record."""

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
