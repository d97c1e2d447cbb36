"""The whole model's gradient, wherever its pieces are: completing it, its norm, and clipping."""

import math

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from torchtitan_like.console import notice
from torchtitan_like.errors import RunError
from torchtitan_like.model.names import first_names, is_first_copy, local, named_parameters
from torchtitan_like.parallel.data_parallel import fsdp_modules
from torchtitan_like.runtime.device import kind_of
from torchtitan_like.runtime.dims import ParallelDims
from torchtitan_like.runtime.torch_private import foreach_norm, foreach_scale, is_real


class Gradients:
    """Completes, measures and clips the gradients of this rank's parts, as those of one model.

    A rank that is `alone`, as in a dry run, leaves out whatever needs an answer from the others.
    """

    def __init__(self, parts: list[nn.Module], blueprint: nn.Module, dims: ParallelDims, alone: bool = False) -> None:
        self.dims = dims
        self.parameters = {name: p for name, p in named_parameters(parts).items() if p.requires_grad}
        own_stage = {name: [dims.index("pp")] for name in self.parameters}
        self.stages = own_stage if alone or dims.pp == 1 else self._stages_holding(blueprint)
        # Weighting each rank's sum of squares by this counts every element once in the sum over all ranks.
        ranks = dims.world_size // dims.pp
        shares = [_count_shards(p) / ranks / len(self.stages[name]) for name, p in self.parameters.items()]
        self.shares = torch.tensor(shares, dtype=torch.float64, device=dims.device)
        self.checked = alone
        self.unused = None
        if (dims.world_size > dims.pp or fsdp_modules(parts)) and not (alone or dims.exact):
            from torchtitan_like.parallel.branching import UnusedWeights

            self.unused = UnusedWeights(parts, self.parameters, dims)
        if dims.tp > 1 and all(_is_copied(p, "tp", dims) for p in named_parameters(parts).values()):
            notice("The spec's parallelize_fn ignores tensor_parallel_degree, so those ranks repeat each other's work.")

    def finish(self) -> None:
        """Sum what the backward pass left partial: over tensor-parallel ranks, and over stages that share a weight."""
        if self.unused:
            self.unused.finish()
        for name, parameter in self.parameters.items():
            gradient = parameter.grad
            wanted = parameter.placements if isinstance(parameter, DTensor) else None
            if isinstance(gradient, DTensor) and wanted and gradient.placements != wanted:
                parameter.grad = gradient.redistribute(placements=wanted)
            if len(self.stages[name]) > 1:
                self._sum_over_stages(parameter, self.stages[name])
        if not self.checked:
            self.checked = True
            self._check_copies_agree()

    def norm(self) -> Tensor:
        if self.dims.exact:
            from torchtitan_like.parallel.exact import exact_norm

            counted = (p.grad for name, p in self.parameters.items() if self.stages[name][0] == self.dims.index("pp"))
            return exact_norm([local(g) for g in counted if g is not None and is_first_copy(g, self.dims)], self.dims)
        total = (self._squares() * self.shares).sum()
        return self.dims.all_reduce(total, "world").sqrt().float()

    def clip(self, norm: Tensor, max_norm: float) -> None:
        """Scale the gradients down to `max_norm`. A GPU scales even by 1, since reading the norm would cost a wait."""
        gradients = [local(p.grad) for p in self.parameters.values() if p.grad is not None]
        if not gradients or not max_norm:
            return
        factor = (max_norm / (norm + 1e-6)).clamp(max=1)
        if kind_of(factor.device).is_accelerator or not is_real(factor):
            foreach_scale(gradients, factor.to(gradients[0].device))
        elif factor != 1:
            foreach_scale(gradients, float(factor))

    def _squares(self) -> Tensor:
        """The sum of squares of this rank's part of each gradient."""
        nothing = torch.zeros(1, device=self.dims.device)
        gradients = [nothing if p.grad is None else local(p.grad) for p in self.parameters.values()]
        if not gradients:
            return self.shares
        if all(kind_of(gradient.device).is_accelerator for gradient in gradients):
            return torch.stack(foreach_norm(gradients)).double().square()
        # On a CPU one long float32 sum loses digits, by an amount that would depend on the shard's size.
        by_row = [torch.linalg.vector_norm(gradient, dim=-1).double().square().sum() for gradient in gradients]
        return torch.stack([squares.to(self.dims.device) for squares in by_row])

    def _stages_holding(self, blueprint: nn.Module) -> dict[str, list[int]]:
        """For each parameter, the pipeline ranks that have it, under any of its names."""
        same = first_names(blueprint)
        order = {name: index for index, name in enumerate(dict.fromkeys(same.values()))}
        self.parameters = dict(sorted(self.parameters.items(), key=lambda item: order.get(same.get(item[0], ""), -1)))
        by_stage: list[set[str]] = [set()] * self.dims.pp
        own = {same.get(name, name) for name in self.parameters}
        dist.all_gather_object(by_stage, own, group=self.dims.get_group("pp"))
        return {
            name: [stage for stage, names in enumerate(by_stage) if same.get(name, name) in names]
            for name in self.parameters
        }

    def _sum_over_stages(self, parameter: nn.Parameter, stages: list[int]) -> None:
        """Every holder adds the same terms in the same order, so the copies stay equal bit for bit."""
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        own, group = local(parameter.grad).to(self.dims.device).contiguous(), self.dims.get_group("pp")
        terms = {stage: own if stage == self.dims.index("pp") else torch.empty_like(own) for stage in stages}
        operations = [
            dist.P2POp(operation, tensor, group=group, group_peer=stage)
            for stage, term in terms.items()
            if term is not own
            for operation, tensor in ((dist.isend, own), (dist.irecv, term))
        ]
        for work in dist.batch_isend_irecv(operations):
            work.wait()
        first, *rest = terms.values()
        local(parameter.grad).copy_(sum(rest, first))

    def _check_copies_agree(self) -> None:
        """Catch a `parallelize_fn` that leaves copies of a weight to drift apart, at the first step."""
        for axis in ("loss", "tp"):
            copied = [_is_copied(parameter, axis, self.dims) for parameter in self.parameters.values()]
            if self.dims.size(axis) == 1 or not any(copied):
                continue
            squares = self._squares()
            high, low = self.dims.all_reduce(torch.stack([squares, -squares]), axis, op=dist.ReduceOp.MAX)
            differs = (high + low > 1e-3 * high + 1e-10 * high.max()).tolist()
            for name, is_copied, is_different in zip(self.parameters, copied, differs, strict=True):
                if is_copied and is_different:
                    ranks = "data-parallel" if axis == "loss" else "tensor-parallel"
                    raise RunError(
                        f"the gradient of {name} differs between the {ranks} ranks that each hold a copy of it: "
                        "the spec's parallelize_fn must sum it over them"
                    )


def _count_shards(parameter: Tensor) -> int:
    if not isinstance(parameter, DTensor):
        return 1
    axes = zip(parameter.device_mesh.shape, parameter.placements, strict=True)
    return math.prod(size for size, placement in axes if not placement.is_replicate())


def _is_copied(parameter: Tensor, axis: str, dims: ParallelDims) -> bool:
    """Whether ranks along an axis hold copies of a parameter of which torch knows nothing."""
    if not isinstance(parameter, DTensor):
        return True
    names = set(parameter.device_mesh.mesh_dim_names or ())
    if parameter.device_mesh.size() == dims.world_size // dims.pp or not names:
        return False
    return "tp" not in names if axis == "tp" else names == {"tp"}
