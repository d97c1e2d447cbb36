"""Layouts as plain numbers: which exist for a number of processes, and which are nearest to one that fails."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torchtitan_like.config.parallelism import Parallelism
from torchtitan_like.errors import ConfigError, did_you_mean

KEYS = {
    "dp_replicate": "data_parallel_replicate_degree",
    "dp_shard": "data_parallel_shard_degree",
    "cp": "context_parallel_degree",
    "tp": "tensor_parallel_degree",
    "pp": "pipeline_parallel_degree",
    "ep": "expert_parallel_degree",
}


class Layout(NamedTuple):
    dp_replicate: int = 1
    dp_shard: int = 1
    cp: int = 1
    tp: int = 1
    pp: int = 1
    ep: int = 1

    @property
    def world_size(self) -> int:
        return self.dp_replicate * self.dp_shard * self.cp * self.tp * self.pp

    def __str__(self) -> str:
        return ",".join(f"{axis}={degree}" for axis, degree in self._asdict().items() if degree != 1) or "one process"

    def fewest_ranks(self) -> "Layout":
        """Return the smallest layout in which `training.exact` gives the same bits as in this one."""
        return Layout(1, self.ep // math.gcd(self.ep, self.cp * self.tp), self.cp, self.tp, 1, self.ep)

    def overrides(self) -> dict[str, int]:
        """Return the config keys that select this layout."""
        return {f"parallelism.{KEYS[axis]}": degree for axis, degree in self._asdict().items()}

    def flags(self) -> str:
        return " ".join(f"--{key} {degree}" for key, degree in self.overrides().items() if degree != 1)


def parse_layout(text: str) -> Layout:
    """Read `dp_shard=2,tp=2`."""
    degrees = {}
    for part in text.lower().replace(" ", "").replace("-", "_").split(","):
        axis, _, degree = part.partition("=")
        if axis not in KEYS:
            raise ConfigError(f"layout {text!r}: {axis!r} is not one of {', '.join(KEYS)}{did_you_mean(axis, KEYS)}")
        if not degree.isdecimal() or not 0 < int(degree[:9]) < 10**6 or axis in degrees:
            raise ConfigError(f"layout {text!r}: give {axis} one degree of 1 or more, as in {axis}=2")
        degrees[axis] = int(degree)
    return Layout(**degrees)


def divisors(number: int) -> list[int]:
    small = [factor for factor in range(1, math.isqrt(number) + 1) if number % factor == 0]
    return sorted({*small, *(number // factor for factor in small)})


def all_layouts(world_size: int, experts: bool = False) -> Iterator[Layout]:
    for pp in divisors(world_size):
        for tp in divisors(world_size // pp):
            for cp in divisors(world_size // pp // tp):
                data = world_size // pp // tp // cp
                for shard in divisors(data):
                    for ep in divisors(shard * cp * tp) if experts else [1]:
                        yield Layout(data // shard, shard, cp, tp, pp, ep)


def nearest_layouts(wanted: Layout, world_size: int, works: Callable[[Layout], bool]) -> str:
    """Return a sentence that names the working layouts whose degrees differ least from those wanted."""

    def distance(layout: Layout) -> float:
        gaps = {axis: abs(math.log(layout[i] / wanted[i])) for i, axis in enumerate(Layout._fields)}
        added = sum(degree > 1 and was == 1 for degree, was in zip(layout, wanted, strict=True))
        return sum(gaps.values()) - 0.9 * gaps["dp_shard"] + added / 10  # Sharding is the axis that always works.

    candidates = sorted(all_layouts(world_size, experts=wanted.ep > 1), key=distance)
    nearest = [f"\n  {layout}  ({layout.flags()})" for layout in itertools.islice(filter(works, candidates), 3)]
    if world_size == 1:
        return "" if wanted.world_size == 1 else f". Start {wanted.world_size} processes (NGPU or --nproc)"
    return f". Nearest layouts for {world_size} processes:{''.join(nearest)}" if nearest else ""


def wanted_layout(config: Parallelism, world_size: int | None = None) -> Layout:
    """Read the config's degrees. A shard degree of -1 takes what is left of `world_size`, or else the least."""
    layout = Layout(**{axis: getattr(config, key) for axis, key in KEYS.items()})
    if layout.dp_shard != -1:
        return layout
    if world_size is None:
        return layout._replace(dp_shard=layout.fewest_ranks().dp_shard)
    return layout._replace(dp_shard=max(1, world_size // -layout.world_size))


def degree_problem(layout: Layout, world_size: int) -> str | None:
    if layout.world_size != world_size:
        named = [f"{key} = {degree}" for key, degree in layout._replace(ep=1).overrides().items() if degree != 1]
        degrees = " x ".join(named) or "parallelism.data_parallel_shard_degree = 1"
        return f"{degrees} needs {layout.world_size} processes, but the job has {world_size}"
    if (lenders := layout.dp_shard * layout.cp * layout.tp) % layout.ep:
        return (
            f"parallelism.expert_parallel_degree = {layout.ep} does not divide {lenders}, the product of the shard, "
            "context and tensor degrees, whose ranks it reuses"
        )
    return None


def resolve_layout(config: Parallelism, world_size: int) -> Layout:
    layout = wanted_layout(config, world_size)
    if problem := degree_problem(layout, world_size):
        raise ConfigError(problem + nearest_layouts(layout, world_size, lambda _: True))
    return layout
