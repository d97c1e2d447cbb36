"""`faults.audit_every`: a step's gradient is computed again on other ranks, and must have the same bits."""

import socket
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchtitan_like.callback import Callback, StepResult, TrainState
from torchtitan_like.errors import RunError
from torchtitan_like.model.fingerprint import checksum
from torchtitan_like.model.names import local, named_parameters
from torchtitan_like.seeding import derive_seed
from torchtitan_like.step.exact import SUMMED, ExactRunner

Evidence = dict[tuple[Any, ...], int]
"""One rank's checksums of one deal. A key is a stage of the work, then what names the result in any deal."""


class Audit(Callback):
    """It keeps checksums, so it needs no room for a second gradient."""

    def __init__(self, every: int, runner: ExactRunner) -> None:
        self.every, self.runner, self.dims = every, runner, runner.dims
        self.seen: dict[tuple[Any, ...], Tensor] = {}
        # The ranks of an expert-parallel group compute their units together, so those move together.
        self.stride = self.dims.layout.fewest_ranks().dp_shard

    def before_step(self, trainer: TrainState) -> None:
        self.runner.witness = self._see if trainer.step % self.every == 0 else None

    def before_update(self, trainer: TrainState, result: StepResult) -> None:
        if self.runner.witness is None:
            return
        counts = {router: router.counts for info in self.runner.infos for router in info.routers.values()}
        for router in counts:
            router.counts = None
        deals = [self._evidence(trainer), self._redo(trainer, 1)]
        if self._differ(*deals):
            # With two places for a unit, the third deal repeats the first, so the second gets to repeat too.
            further = (2, 3) if self.dims.size("batch") == 2 * self.stride else (2,)
            deals += [self._redo(trainer, turn) for turn in further]
            raise RunError(self._report(trainer.step, deals))
        for router, before in counts.items():
            router.counts = before
        self.runner.witness = None

    def _see(self, stage: tuple[Any, ...], unit: int, value: Tensor) -> None:
        key = (stage, unit, self.dims.index("pp"), self.dims.index("cp"), self.dims.index("tp"))
        self.seen[key] = checksum(value.detach()) + self.seen.get(key, 0)

    def _redo(self, trainer: TrainState, turn: int) -> Evidence:
        assert self.runner.share is not None
        for part in self.runner.parts:
            part.zero_grad()
        self.runner.shift = turn * self.stride % self.dims.size("batch")
        self.runner.accumulate(self.runner.share)
        trainer.gradients.finish()
        return self._evidence(trainer)

    def _evidence(self, trainer: TrainState) -> Evidence:
        seen, self.seen = self.seen, {}
        for name, parameter in named_parameters(self.runner.parts).items():
            if parameter.grad is not None:
                seen[(SUMMED,), name, self.dims.rank] = checksum(local(parameter.grad))
        values = torch.stack([value.to(trainer.device) for value in seen.values()]).tolist()
        return dict(zip(seen, values, strict=True))

    def _differ(self, first: Evidence, second: Evidence) -> bool:
        """A result counts once for each deal, on whichever rank, so one sum over the ranks compares them all."""
        sums = [sum(derive_seed(value, repr(key)) for key, value in deal.items()) % 2**63 for deal in (first, second)]
        one, other = self.dims.all_reduce(torch.tensor(sums, device=self.dims.device), "world").tolist()
        return (one - other) % 2**63 != 0

    def _report(self, step: int, deals: list[Evidence]) -> str:
        everyone: list[Any] = [(socket.gethostname(), deals)] * self.dims.world_size
        if self.dims.world_size > 1:
            dist.all_gather_object(everyone, everyone[0])
        ranks = suspects([deals for _, deals in everyone])
        who = " or ".join(f"rank {rank} on {everyone[rank][0]}" for rank in ranks)
        return (
            f"step {step}: the audit found silent corruption on {who}, whose result for the same samples differs from "
            "the other deals'. The step is not in the weights; if this recurs, take that device out of the job"
        )


def suspects(by_rank: Sequence[Sequence[Evidence]]) -> list[int]:
    """The ranks that are outvoted at the earliest stage of the work at which deals differ. The rest only follows."""
    votes: dict[tuple[Any, ...], list[tuple[int, int]]] = defaultdict(list)
    for rank, deals in enumerate(by_rank):
        for key, value in (item for deal in deals for item in deal.items()):
            votes[key].append((rank, value))
    outvoted: dict[tuple[Any, ...], set[int]] = defaultdict(set)
    for (stage, *_), cast in votes.items():
        (best, most), *others = Counter(value for _, value in cast).most_common()
        if others:
            outvoted[stage] |= {rank for rank, value in cast if value != best or most == others[0][1]}
    return sorted(outvoted[min(outvoted)] if outvoted else range(len(by_rank)))
