"""Expert parallel, and load balancing over the global batch.

Each rank of an expert-parallel group holds a run of the experts. It sends its tokens to the ranks that hold their
experts, and gets the results back, so an expert's gradient already covers the tokens of the whole group.
"""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from torchtitan_like.callback import Callback, StepResult, TrainState
from torchtitan_like.model.info import ModelInfo, mixtures_of
from torchtitan_like.nn import Experts, Router
from torchtitan_like.nn.experts import Mixture, TakeRows, has_values, inverse_of, read_counts
from torchtitan_like.parallel.recompute import compile_forward
from torchtitan_like.parallel.tensor import distribute_parameters
from torchtitan_like.runtime.collectives import RowExchange
from torchtitan_like.runtime.torch_private.collectives import group_name, start_all_to_all, wait_for
from torchtitan_like.runtime.torch_private.compiler import vary_first_dimension


def apply_expert_parallel(model: nn.Module, mesh: DeviceMesh, waves: int = 1) -> None:
    """With several `waves`, some rows travel while the experts work on others."""
    for mixture in mixtures_of(model):
        for module in mixture.experts.modules():  # Whatever a plugin added is stacked by expert too.
            by_expert = {name: 0 for name, _ in module.named_parameters(recurse=False)}
            distribute_parameters(module, mesh, by_expert, {})
        mixture.dispatch, mixture.waves = partial(_dispatch, mesh, waves), waves


def _dispatch(
    mesh: DeviceMesh,
    waves: int,
    experts: Callable[[Tensor, Tensor], Tensor],
    rows: Tensor,
    counts: Tensor,
    meanwhile: Callable[[], object] | None = None,
) -> Tensor:
    """`experts(rows, counts)`, wherever the experts are. Every rank takes part in full, even one that gets no rows."""
    group, one_each = group_name(mesh), [1] * mesh.size()
    sent = counts.view(waves, mesh.size(), -1).transpose(0, 1)  # [rank, wave, that rank's expert]
    received = wait_for(start_all_to_all(sent, one_each, one_each, group))
    totals = torch.stack([sent.sum(2), received.sum(2)]).to("cpu", copy=True)  # The layer's one wait for the device.
    starts = [math.ceil(wave * len(rows) / waves) for wave in range(waves + 1)]
    lengths = [end - start for start, end in itertools.pairwise(starts)]
    sizes = [[read_counts(way[:, wave], lengths[wave]) for way in totals] for wave in range(waves)]

    parts = rows.split(lengths) if waves > 1 else [rows]
    arriving = [
        RowExchange(part, to_each, from_each, group) for part, (to_each, from_each) in zip(parts, sizes, strict=True)
    ]
    returning = []
    for wave, (to_each, from_each) in enumerate(sizes):
        results = _run_by_expert(experts, arriving[wave].finish(), received[:, wave])
        returning.append(RowExchange(results, from_each, to_each, group))
    if meanwhile:
        meanwhile()
    returned = [exchange.finish() for exchange in returning]
    return torch.cat(returned) if waves > 1 else returned[0]


def _run_by_expert(experts: Callable[[Tensor, Tensor], Tensor], rows: Tensor, counts: Tensor) -> Tensor:
    """The rows are sorted by sender first, and by expert only within that. `counts` is [sender, expert]."""
    own = torch.arange(counts.shape[1], device=rows.device).repeat(len(counts))
    order = own.repeat_interleave(counts.flatten(), output_size=len(rows)).argsort(stable=True)
    places = inverse_of(order)
    results = experts(TakeRows.apply(rows, order, places[:, None]), counts.sum(0))
    return TakeRows.apply(results, places, order[:, None])


def compile_around_experts(module: nn.Module, options: dict[str, Any] | None = None, experts: bool = False) -> None:
    """Compile a block's attention and dense layers one by one. With `experts`, also those and the way to them.

    Routers count on the host's side, and expert parallel has shapes that depend on the data. Inside a checkpointed
    block, either would leave all of the block eager.
    """
    options = {**(options or {}), "wrap_inductor_compiled_regions": True}  # So that selective checkpointing sees them.
    if experts and isinstance(module, Mixture) and _are_groupable(module.experts):
        _compile_routing(module, options)
    for child in module.children():
        if mixtures_of(child):
            compile_around_experts(child, options, experts)
        elif not isinstance(child, Router | Experts) and list(child.children()):
            vars(child)["forward"] = torch.compile(child.forward, dynamic=False, options=options)


def _are_groupable(experts: nn.Module) -> bool:
    """Widths that `grouped_mm` refuses take a loop over the counts, which no graph holds."""
    return isinstance(experts, Experts) and not any(size % 8 for size in experts.w1.shape[1:])


def _compile_routing(mixture: Mixture, options: dict[str, Any]) -> None:
    """Compiles all of `route` if the experts are on this rank, and else its parts around the exchanges."""
    if mixture.dispatch is None:
        vars(mixture)["route"] = partial(_route_here, compile_forward(type(mixture).route, options), mixture)
        return
    for name in ("spread", "combine"):
        vars(mixture)[name] = partial(compile_forward(getattr(type(mixture), name), options), mixture)
    compiled = compile_forward(type(mixture.experts).forward, options)
    vars(mixture.experts)["forward"] = partial(_on_any_rows, compiled, mixture.experts)


def _route_here(compiled: Callable[..., Tensor], mixture: Mixture, *arguments: Any) -> Tensor:
    """Leaves out `meanwhile`, which is a new function at each call and has no exchange to overlap with."""
    return compiled(mixture, *arguments[:4])


def _on_any_rows(compiled: Callable[..., Tensor], experts: nn.Module, rows: Tensor, counts: Tensor) -> Tensor:
    if len(rows) < 2:  # torch compiles these sizes apart.
        return type(experts).forward(experts, rows, counts)
    vary_first_dimension(rows)
    return compiled(experts, rows, counts)


class LoadBalancing(Callback):
    """Gives each router the global batch's counts after a step, and logs them. A frozen router stays as it is."""

    def __init__(self, planned: dict[str, Router]) -> None:
        self.planned = planned  # The routers of all pipeline stages, on the meta device.
        self.own: dict[str, Router] = {}

    def on_train_start(self, trainer: TrainState) -> None:
        self.own = _routers(trainer.model_parts)

    def after_step(self, trainer: TrainState, result: StepResult) -> None:
        sizes = [router.n_experts for router in self.planned.values()]
        table = torch.zeros(sum(sizes), dtype=torch.long, device=trainer.device)
        counts = dict(zip(self.planned, table.split(sizes), strict=True))
        for name, router in self.own.items():
            if (own := router.take_counts()) is not None:
                counts[name].copy_(own)
        trainer.parallel_dims.all_reduce(table, "world")  # No token is routed by two ranks.
        for name, router in self.own.items():
            if not result.skipped and self.planned[name].weight.requires_grad:
                router.rebalance(counts[name])
        may_read = trainer.metrics.should_log(trainer.step) or not trainer.parallel_dims.kind.is_accelerator
        if may_read and has_values(table):
            result.metrics |= (figures := load_figures(list(table.cpu().split(sizes))))
            result.routine |= figures.keys()


def load_figures(counts: list[Tensor]) -> dict[str, float]:
    """Turns each layer's tokens by expert into figures for the log. A load of 1 is an even share."""
    loads = [layer / layer.double().mean() for layer in counts if layer.any()]
    if not loads:
        return {}
    every = torch.cat(loads)
    return {
        "expert_load/max": float(every.max()),
        "expert_load/mean_max": sum(float(layer.max()) for layer in loads) / len(loads),
        "expert_load/min": float(every.min()),
        "expert_load/idle": float((every == 0).sum()),
    }


def _routers(parts: list[nn.Module]) -> dict[str, Router]:
    return {name: router for part in parts for name, router in ModelInfo(part).routers.items()}
