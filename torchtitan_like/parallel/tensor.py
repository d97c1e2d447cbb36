"""Tensor and sequence parallel for any model with a `Sharding`.

Parameters become DTensors, but modules compute on plain local tensors, with collectives only where a split region
begins and ends. Outside the regions a rank has a slice of the sequence, and inside them a slice of the features. Either
way it sees a part of the work, so the gradient of every parameter that is not split is a partial sum.
"""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard, distribute_tensor

from torchtitan_like.model.contract import offered
from torchtitan_like.model.ends import Arguments, has_ends, input_name, map_input, map_output, through, with_own_weights
from torchtitan_like.model.info import ModelInfo, find_module, maskings_of
from torchtitan_like.nn import Ends, Sharding
from torchtitan_like.runtime import collectives
from torchtitan_like.runtime.torch_private import stored_parameter

# The dimension along which a linear's parameters are split. One with further parameters, such as an adapter's, has its
# own `split_dims`.
SPLIT_DIMS = {"column": {"weight": 0, "bias": 0}, "row": {"weight": 1}}


def apply_tensor_parallel(model: nn.Module, sharding: Sharding, mesh: DeviceMesh) -> None:
    info, split = ModelInfo(model, sharding), collectives.MeshSplit(mesh)
    vars(model).update(tensor_split=split, forward=partial(_forward_split, model, model.forward, split))
    for masking in maskings_of(model):
        masking.tensor_split = split
    leave: dict[str, Any] = dict.fromkeys(info.in_blocks(sharding.whole_sequence), split.own)
    leave |= dict.fromkeys(info.regions, partial(collectives.sum_and_scatter_sequence, mesh=mesh))
    for path, scatter in leave.items():
        module = model.get_submodule(path)
        gather = partial(_gather_as_multiplied, split) if path in info.regions else split.gather
        module.register_forward_pre_hook(partial(_enter, gather, input_name(module)), with_kwargs=True)
        module.register_forward_hook(partial(_leave, scatter))

    embedding, output = find_module(model, sharding.embedding), find_module(model, sharding.output)
    kinds = dict.fromkeys([embedding, output, *info.in_blocks(sharding.column).values()], "column")
    kinds |= dict.fromkeys(info.in_blocks(sharding.row).values(), "row")
    distributed: dict[Tensor, nn.Parameter] = {}  # So that tied parameters stay tied.
    for path, module in model.named_modules():
        kind, own = kinds.get(module, ""), [name for name, _ in module.named_parameters(recurse=False)]
        split_dims = {name: 0 for name in own if f"{path}.{name}" in info.per_head}
        split_dims |= offered(module, "split_dims", SPLIT_DIMS).get(kind, {})
        distribute_parameters(module, mesh, split_dims, distributed, bias_share=1 / mesh.size() if kind == "row" else 1)

    if isinstance(embedding, nn.Embedding):
        start = collectives.shard_start(embedding.num_embeddings, mesh)
        if (padding := embedding.padding_idx) is not None:
            embedding.padding_idx = padding - start if 0 <= padding - start < len(embedding.weight) else None
        vars(embedding)["forward"] = partial(_embed_shard, embedding, start, mesh)
    if isinstance(output, nn.Linear):
        output.register_forward_hook(partial(_mark_logits, mesh))


def _forward_split(model: nn.Module, forward: Any, split: collectives.MeshSplit, *args: Any, **kwargs: Any) -> Any:
    """The trainer's `ends` slice and gather the sequence. This does so for other callers, such as validators."""
    if has_ends(model, kwargs):
        return forward(*args, **kwargs)
    with through(model, _SplitEnds(split), enters=True) as ends:
        return forward(*args, **with_own_weights(kwargs, split), **ends)


class _SplitEnds(Ends):
    def __init__(self, split: collectives.MeshSplit) -> None:
        self.split = split

    def enter(self, embed: Any, *args: Any, **kwargs: Any) -> Tensor:
        return self.split.own(embed(*args, **kwargs))

    def leave(self, head: Any, hidden: Tensor, context: Any = None) -> Tensor:
        return head(self.split.gather(hidden))


def distribute_parameters(
    module: nn.Module,
    mesh: DeviceMesh,
    split_dims: dict[str, int],
    distributed: dict[Tensor, nn.Parameter],
    bias_share: float = 1,
) -> None:
    """Store a module's own parameters as DTensors, while its code goes on reading plain tensors."""
    own = module.named_parameters(recurse=False)
    plain = {name: parameter for name, parameter in own if not isinstance(parameter, DTensor)}
    for name, parameter in plain.items():
        if parameter not in distributed:
            placement: Placement = Shard(split_dims[name]) if name in split_dims else Replicate()
            spread = distribute_tensor(parameter.detach(), mesh, [placement], src_data_rank=None)
            distributed[parameter] = nn.Parameter(spread, parameter.requires_grad)
        setattr(module, name, distributed[parameter])
    if plain:
        cls: type = type(module)
        module.__class__ = _reading_local(cls, tuple(plain), bias_share)


@cache
def _reading_local(cls: type, names: tuple[str, ...], bias_share: float) -> type:
    """Returns a subclass in which each named parameter reads as its local tensor."""

    def read(name: str) -> property:
        def local(module: nn.Module) -> Tensor | None:
            tensor = stored_parameter(module, name)
            # Between uses FSDP keeps its own shard here, on a mesh with more axes, and expects to find it.
            if isinstance(tensor, DTensor) and tensor.device_mesh.ndim == 1:
                gradient = [Partial() if placement.is_replicate() else placement for placement in tensor.placements]
                tensor = tensor.to_local(grad_placements=gradient)
                if name == "bias" and bias_share != 1:  # A row-parallel linear's outputs are summed over the ranks.
                    tensor = tensor * bias_share
            return tensor

        return property(local)

    # `transformers` looks up which hidden states a model can return by the full name of its class.
    home = {"__module__": cls.__module__} if cls.__module__.startswith("transformers.") else {}
    return type(cls.__name__, (cls,), home | {name: read(name) for name in names})


def _enter(gather: Any, name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    return map_input(gather, name, args, kwargs)


def _gather_as_multiplied(split: collectives.MeshSplit, x: Tensor) -> Tensor:
    """Rounds `x` before it is gathered. Autocast would do so afterwards, when twice the bytes were sent."""
    casts = not x.is_meta and torch.is_autocast_enabled(x.device.type)
    return split.gather(x.to(torch.get_autocast_dtype(x.device.type)) if casts else x)


def _leave(scatter: Any, module: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
    return map_output(scatter, output)


def _embed_shard(embedding: nn.Embedding, start: int, mesh: DeviceMesh, tokens: Tensor) -> Tensor:
    """Each rank looks up the tokens in its part of the vocabulary, with the class's `forward`, which may scale."""
    ids = tokens - start
    mine = (ids >= 0) & (ids < len(embedding.weight))
    return collectives.sum_for_shared_work(type(embedding).forward(embedding, ids * mine) * mine[..., None], mesh)


def _mark_logits(mesh: DeviceMesh, output: nn.Linear, args: tuple[Any, ...], logits: Tensor) -> DTensor:
    """Logits stay split by vocabulary, as a DTensor, which tells the loss so."""
    whole = logits.new_empty((*logits.shape[:-1], output.out_features), device="meta")
    return DTensor.from_local(logits, mesh, [Shard(logits.ndim - 1)], shape=whole.shape, stride=whole.stride())
