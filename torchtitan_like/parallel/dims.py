"""`ParallelDims`: the degrees of a layout, and the mesh that gives each axis its ranks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from torchtitan_like.config.parallelism import Parallelism
from torchtitan_like.parallel.layouts import Layout, resolve_layout
from torchtitan_like.torch_private import view_mesh

# The same ranks seen four ways, slowest axis first. `batch` ranks read different samples, `loss` ranks hold different
# tokens, `fsdp` ranks share a copy of the weights, and `efsdp` ranks share a copy of one group of experts.
_VIEWS = (
    ("pp", "dp_replicate", "fsdp", "tp"),
    ("pp", "batch", "cp", "tp"),
    ("pp", "loss", "tp"),
    ("pp", "dp_replicate", "efsdp", "ep"),
)


@dataclass
class ParallelDims:
    """A layout as one rank sees it. Sizes and indices are arithmetic; meshes exist after `connect`."""

    dp_replicate: int = 1
    dp_shard: int = 1
    cp: int = 1
    tp: int = 1
    pp: int = 1
    ep: int = 1
    rank: int = 0

    def __post_init__(self) -> None:
        self.device, self.compute_dtype = torch.device("cpu"), torch.float32
        self._meshes: dict[tuple[str, ...], DeviceMesh] = {}

    @classmethod
    def from_config(cls, config: Parallelism, world_size: int, rank: int = 0) -> Self:
        return cls(**resolve_layout(config, world_size)._asdict(), rank=rank)

    @property
    def layout(self) -> Layout:
        return Layout(self.dp_replicate, self.dp_shard, self.cp, self.tp, self.pp, self.ep)

    @property
    def world_size(self) -> int:
        return self.layout.world_size

    def size(self, axis: str) -> int:
        derived = {
            "batch": self.dp_replicate * self.dp_shard,
            "fsdp": self.dp_shard * self.cp,
            "loss": self.dp_replicate * self.dp_shard * self.cp,
            "efsdp": self.dp_shard * self.cp * self.tp // self.ep,
            "world": self.world_size,
        }
        return derived.get(axis) or getattr(self, axis)

    def index(self, axis: str) -> int:
        """This rank's place along an axis."""
        view = next(view for view in _VIEWS if axis in view)
        stride = math.prod(self.size(faster) for faster in view[view.index(axis) + 1 :])
        return self.rank // stride % self.size(axis)

    def connect(self, device: torch.device, compute_dtype: torch.dtype = torch.float32) -> None:
        """Build the mesh, on all ranks together. A lone process needs one only to offload through FSDP."""
        self.device, self.compute_dtype = device, compute_dtype
        if dist.is_initialized():
            self.world_mesh = init_device_mesh(device.type, (self.world_size,), mesh_dim_names=("world",))
            self._meshes = {("world",): self.world_mesh}
            for view in _VIEWS if self.ep > 1 else _VIEWS[:-1]:
                self._meshes[view] = view_mesh(self.world_mesh, {axis: self.size(axis) for axis in view})

    def get_mesh(self, axes: str | Sequence[str]) -> DeviceMesh:
        """The mesh of one axis, or of several that share a view, such as `["dp_replicate", "fsdp"]`."""
        names = (axes,) if isinstance(axes, str) else tuple(axes)
        for view, mesh in self._meshes.items():
            if set(names) <= set(view):
                return mesh[names]
        raise ValueError(f"this layout has no mesh {names}; it has {list(self._meshes) or 'one process'}")

    def get_optional_mesh(self, axes: str | Sequence[str]) -> DeviceMesh | None:
        """`get_mesh`, or None when any of the axes has a single rank."""
        names = (axes,) if isinstance(axes, str) else axes
        return self.get_mesh(names) if all(self.size(name) > 1 for name in names) else None

    def all_reduce(self, tensor: Tensor, *axes: str, op: Any = dist.ReduceOp.SUM) -> Tensor:
        """Reduce a contiguous tensor in place over each of the axes, and return it."""
        for axis in axes:
            if self.size(axis) > 1:
                mesh = next(mesh for view, mesh in self._meshes.items() if axis in view)
                dist.all_reduce(tensor, op=op, group=mesh.get_group(axis))
        return tensor
