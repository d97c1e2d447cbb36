"""Naming a host that holds the others up, line after line."""

import socket

import torch
from torch import Tensor

from torchtitan_like.console import notice
from torchtitan_like.runtime.dims import ParallelDims

_SLOWER, _LINES = 1.25, 5
_MATTERS = 0.05  # Of the time for whole steps.


class Stragglers:
    """Ranks are compared within their pipeline stage, since stages differ in their work."""

    def __init__(self, dims: ParallelDims) -> None:
        self.dims = dims
        self._lines = torch.zeros(dims.world_size, dtype=torch.long)  # In a row, on which each rank was slow.

    def note(self, seconds: Tensor, elapsed: float) -> None:
        """On all ranks together, with the same figures: each rank's own time since the last line, and the whole."""
        by_stage = seconds.view(self.dims.pp, -1)
        usual = by_stage.median(1, keepdim=True).values.expand_as(by_stage).flatten()
        is_slow = (seconds > _SLOWER * usual) & (seconds - usual > _MATTERS * elapsed)
        self._lines = (self._lines + 1) * is_slow
        ratios = (seconds / usual).where(self._lines == _LINES, 0)
        if ratios.any():
            rank = int(ratios.argmax())
            notice(
                f"The host {self._host_of(rank)} is steadily slower than the others: for {_LINES} logged steps in a "
                f"row, rank {rank} held them up, lately with {ratios[rank]:.2f} times the median rank's time."
            )

    def _host_of(self, rank: int) -> str:
        name = socket.gethostname().encode()[:255] * (rank == self.dims.rank)
        codes = torch.tensor(list(name.ljust(255, b"\0")), device=self.dims.device)
        return bytes(self.dims.all_reduce(codes, "world").tolist()).rstrip(b"\0").decode(errors="replace")
