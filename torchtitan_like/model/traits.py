"""Each of `Traits` has a probe, here or in `layout_traits.py`. It returns the module at fault, or None.

Each runs the probe model in two ways that must agree on some outputs. They agree to 1e-6, or differ by 1e-3 and more.
"""

import torch

from torchtitan_like.model.cheap_copy import FewRows
from torchtitan_like.model.probe_model import ProbeModel, Unsteady, differ
from torchtitan_like.nn import KVCache

FAULTS = {
    "causal": "{} lets a token see later ones, and so the label that it should predict; mend it, or if the model is "
    "not meant to be causal, declare `traits = Traits(causal=False)`",
    "separate_samples": "{} lets the samples of a batch affect each other, as a batch norm or a running mean does; "
    "make it act on each sample alone",
    "separate_documents": "{} reads across the boundaries between documents; let it read other positions through "
    "`context.attend` or `context.sequence`",
    "context_parallel": "{} mixes positions outside attention, or assumes that its first token is at position 0; let "
    "it read other positions through `context.attend` or `context.sequence`, and take its position from `positions`",
    "tensor_parallel": "{} needs more than the slice of the sequence that it would get; name it in "
    "`sharding.whole_sequence`, or let it read other positions through `context.sequence`",
    "pipeline_parallel": "{} uses a module or a tensor that would be on another pipeline stage. Only the hidden state "
    "goes from stage to stage, so pass such a tensor with `nn.Shared` (see docs/contract.md)",
    "recomputable": "{} gives another result when it is recomputed, because it reads a value that has changed by "
    "then, in the context, a module or another object; pass that value with `nn.Shared` (see docs/contract.md), or set "
    'activation_checkpoint.mode = "none"',
    "cached_generation": "{} mixes or counts positions outside the cache; let it read other positions through "
    "`context.attend` or `context.sequence`, and take its position from `positions`",
}


def causal(probed: ProbeModel) -> str | None:
    return probed.reach(probed.inputs, changed=probed.late)


def separate_documents(probed: ProbeModel) -> str | None:
    return probed.reach(probed.packed(), changed=~probed.late)


def separate_samples(probed: ProbeModel) -> str | None:
    try:
        return probed.reach(probed.inputs, changed=torch.tensor([[True], [False]]).expand_as(probed.late))
    except Unsteady:  # One microbatch leaves something to the next.
        return probed.info.name


def tokenwise_head(probed: ProbeModel, name: str = "head") -> str | None:
    parts = [probed.apply_head(name, part[None]) for part in probed.hidden.flatten(0, 1).tensor_split(3)]
    whole = probed.predictions if name == "head" else probed.apply_head(name, probed.hidden)
    return f"{probed.info.name}.{name}" if differ(torch.cat(parts, dim=1)[0], whole.flatten(0, 1)) else None


def cached_generation(probed: ProbeModel) -> str | None:
    tokens, cache, was_training = probed.inputs["input"], KVCache(), probed.model.training
    try:
        with FewRows():
            _, *steps = (probed.model.eval()(piece, cache=cache) for piece in tokens.tensor_split([-2, -1], dim=1))
            return probed.info.name if differ(torch.cat(steps, dim=1), probed.model(tokens)[:, -2:]) else None
    finally:
        probed.model.train(was_training)
