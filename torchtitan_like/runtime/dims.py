"""`ParallelDims`: the degrees of a layout, and the mesh that gives each axis its ranks."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import compress
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from torchtitan_like.config.parallelism import Parallelism
from torchtitan_like.errors import ConfigError
from torchtitan_like.runtime.device import CPU, DeviceKind, kind_of
from torchtitan_like.runtime.layouts import Layout, degree_problem, resolve_layout
from torchtitan_like.runtime.torch_private import view_mesh
from torchtitan_like.seeding import derive_seed

# The same ranks seen six ways, slowest axis first. `batch` ranks read different samples, `loss` ranks hold different
# tokens, `fsdp` ranks share a copy of the weights, and `efsdp` ranks share a copy of one group of experts,
# for which `eloss` ranks hold different tokens.
_VIEWS = (
    ("world",),
    ("pp", "dp_replicate", "fsdp", "tp"),
    ("pp", "batch", "cp", "tp"),
    ("pp", "loss", "tp"),
    ("pp", "dp_replicate", "efsdp", "ep"),
    ("pp", "eloss", "ep"),
)


def _enabled(axis: str) -> Any:
    return property(lambda dims: dims.size(axis) > 1)


@dataclass
class ParallelDims:
    """A layout as one rank sees it. Sizes and indices are arithmetic; meshes exist after `connect`.

    The fields' order, the `_enabled` properties and the names of the meshes are torchtitan's.
    """

    dp_replicate: int = 1
    dp_shard: int = 1
    cp: int = 1
    tp: int = 1
    pp: int = 1
    ep: int = 1
    etp: int = 1
    world_size: int = 0
    """0: the product of the degrees. If it is given, a `dp_shard` of -1 takes the ranks that are left."""
    rank: int = field(default=0, kw_only=True)
    exact: bool = field(default=False, kw_only=True)
    """Whether sums over ranks must not depend on the layout, as `training.exact` asks."""

    dp_enabled, dp_cp_enabled, fsdp_enabled = map(_enabled, ("batch", "loss", "fsdp"))
    dp_replicate_enabled, dp_shard_enabled = map(_enabled, ("dp_replicate", "dp_shard"))
    cp_enabled, tp_enabled, pp_enabled, ep_enabled, etp_enabled = map(_enabled, ("cp", "tp", "pp", "ep", "etp"))

    def __post_init__(self) -> None:
        if self.etp != 1:
            raise ConfigError(f"etp = {self.etp} is not supported; split experts with ep")
        if self.dp_shard == -1:
            self.dp_shard = max(1, self.world_size // -self.layout.world_size)
        if self.world_size and (problem := degree_problem(self.layout, self.world_size)):
            raise ConfigError(problem)
        self.world_size = self.layout.world_size
        self.device, self.compute_dtype, self.kind = torch.device("cpu"), torch.float32, CPU
        self.casts_weights = False  # Whether FSDP is to cast the weights even where it has nothing to shard.
        self._meshes: dict[tuple[str, ...], DeviceMesh] = {}

    @classmethod
    def from_config(cls, config: Parallelism, world_size: int, rank: int = 0) -> Self:
        return cls(**resolve_layout(config, world_size)._asdict(), rank=rank)

    @property
    def layout(self) -> Layout:
        return Layout(self.dp_replicate, self.dp_shard, self.cp, self.tp, self.pp, self.ep)

    @property
    def non_data_parallel_size(self) -> int:
        return self.cp * self.tp * self.pp

    @property
    def seq_len_divisor(self) -> int:
        return math.lcm(self.tp * self.cp, 2 * self.cp if self.cp > 1 else 1)

    @property
    def fsdp_gradient_divide_factor(self) -> int:
        """Gradients are summed, since the loss is already divided by the global batch's tokens."""
        return 1

    def size(self, axis: str) -> int:
        derived = {
            "batch": self.dp_replicate * self.dp_shard,
            "fsdp": self.dp_shard * self.cp,
            "loss": self.dp_replicate * self.dp_shard * self.cp,
            "efsdp": self.dp_shard * self.cp * self.tp // self.ep,
            "eloss": self.world_size // self.pp // self.ep,
            "world": self.world_size,
        }
        return derived.get(axis) or getattr(self, axis)

    def index(self, axis: str) -> int:
        """This rank's place along an axis."""
        size, stride = self.span(axis)
        return self.rank // stride % size

    def span(self, axis: str) -> tuple[int, int]:
        """The size of an axis and the distance between its ranks. Axes with one span have the same groups."""
        view = next(view for view in _VIEWS if axis in view)
        stride = math.prod(self.size(faster) for faster in view[view.index(axis) + 1 :])
        return self.size(axis), stride if self.size(axis) > 1 else 1

    def connect(
        self, device: torch.device, compute_dtype: torch.dtype = torch.float32, kind: DeviceKind | None = None
    ) -> None:
        """Build the mesh, on all ranks together. A lone process needs one only to offload through FSDP.

        `kind` is for a dry run, whose device only stands in for another.
        """
        self.device, self.compute_dtype, self.kind = device, compute_dtype, kind or kind_of(device)
        if not dist.is_initialized():
            return
        for view in _VIEWS:
            spans = {self.span(axis) for built in self._meshes for axis in built}
            has_new_groups = "fsdp" in view or not spans.issuperset(map(self.span, view))
            for_experts = self.ep > 1 and ("efsdp" in view or (self.exact and has_new_groups))
            if for_experts if "ep" in view else has_new_groups:
                sizes = tuple((axis, self.size(axis)) for axis in view)
                self._meshes[view] = _mesh(dist.group.WORLD, device.type, sizes)
        self.world_mesh = self._meshes["world",]
        # NCCL makes a group's communicator at its first use, in which all members must take part. A pipeline's first
        # would be a batch of sends between two of them.
        self.all_reduce(torch.zeros(1, device=device), "pp")

    def build_mesh(self) -> DeviceMesh:
        """`connect`, for a script that made this object and the process group itself."""
        self.rank = dist.get_rank()
        self.connect(torch.device("cuda" if "nccl" in dist.get_backend() else "cpu"))
        return self.world_mesh

    def get_mesh(self, axes: str | Sequence[str]) -> DeviceMesh:
        """The mesh of one axis, or of several that share a view, such as `["dp_replicate", "fsdp"]`."""
        names = (axes,) if isinstance(axes, str) else tuple(axes)
        mesh, names = self._find(names)
        return mesh[names]

    def get_group(self, axis: str) -> dist.ProcessGroup:
        """The ranks of an axis. Unlike a slice of the mesh, it is cheap enough to ask for in every step."""
        mesh, (name,) = self._find((axis,))
        return mesh.get_group(name)

    def _find(self, names: tuple[str, ...]) -> tuple[DeviceMesh, tuple[str, ...]]:
        for view, mesh in self._meshes.items():
            if set(names) <= set(view):
                return mesh, names
        if len(names) == 1 and any(names[0] in view for view in _VIEWS):
            for view, mesh in self._meshes.items():
                for axis in view:
                    if self.span(axis) == self.span(names[0]):
                        return mesh, (axis,)
        raise ValueError(f"this layout has no mesh {names}; it has {list(self._meshes) or 'one process'}")

    def get_optional_mesh(self, axes: str | Sequence[str]) -> DeviceMesh | None:
        """`get_mesh`, or None when any of the axes has a single rank."""
        names = (axes,) if isinstance(axes, str) else axes
        return self.get_mesh(names) if all(self.size(name) > 1 for name in names) else None

    def all_reduce(self, tensor: Tensor, *axes: str, op: Any = dist.ReduceOp.SUM) -> Tensor:
        """Reduce a contiguous tensor in place over each of the axes, and return it."""
        for axis in axes:
            if self.size(axis) > 1:
                dist.all_reduce(tensor, op=op, group=self.get_group(axis))
        return tensor

    def disagreements(self, values: Mapping[str, Any]) -> list[str]:
        """The keys whose values do not have one `repr` on all ranks. A collective."""
        marks = torch.tensor([derive_seed(0, repr(value)) for value in values.values()], device=self.device)
        highest, negated_lowest = self.all_reduce(torch.stack([marks, -marks]), "world", op=dist.ReduceOp.MAX)
        return list(compress(values, (highest != -negated_lowest).tolist()))


@cache
def _mesh(world: object, device_type: str, sizes: tuple[tuple[str, int], ...]) -> DeviceMesh:
    """Each group costs threads or GPU memory for as long as the process lives, so later runs in it reuse them."""
    flat = (("world", dist.get_world_size()),)
    if sizes == flat:
        return init_device_mesh(device_type, (dist.get_world_size(),), mesh_dim_names=("world",))
    return view_mesh(_mesh(world, device_type, flat), dict(sizes))
