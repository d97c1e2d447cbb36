"""`faults.audit_every`: a step's gradient is computed again on other ranks, and must have the same bits."""

import socket
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from torchtitan_like.callback import BatchResult, Callback, StepResult, TrainState
from torchtitan_like.errors import RunError
from torchtitan_like.model.fingerprint import checksum
from torchtitan_like.model.names import local, named_parameters
from torchtitan_like.protocols import Batch
from torchtitan_like.seeding import derive_seed
from torchtitan_like.step.exact import SUMMED, ExactRunner

Evidence = dict[tuple[Any, ...], int]
"""One rank's checksums from one deal of the units. A key is a phase, then what names the result in any deal."""


class Audit(Callback):
    """It keeps checksums, so it needs no room for a second gradient."""

    def __init__(self, every: int, runner: ExactRunner) -> None:
        self.every, self.runner, self.dims = every, runner, runner.dims
        # The ranks of an expert-parallel group compute their units together, so those move together.
        self.stride = self.dims.layout.fewest_ranks().dp_shard

    def before_update(self, trainer: TrainState, result: StepResult) -> None:
        if trainer.step % self.every:
            return
        if (batch := result.batch) is None:
            raise RunError("faults.audit_every needs the loop to make its result with StepResult.of")
        deals = [self._evidence(batch), self._redo(trainer, batch.share, 1)]
        if self._differ(*deals):
            # With two places for a unit, the third deal repeats the first, so the second gets to repeat too.
            further = (2, 3) if self.dims.size("batch") == 2 * self.stride else (2,)
            deals += [self._redo(trainer, batch.share, turn) for turn in further]
            raise RunError(self._report(trainer.step, deals))

    def _redo(self, trainer: TrainState, share: Batch, turn: int) -> Evidence:
        """Its gradients and the routers' counts take the place of those before."""
        for info in self.runner.infos:
            info.model.zero_grad()
            for router in info.routers.values():
                router.take_counts()
        batch = self.runner.accumulate(share, trainer.step, shift=turn * self.stride % self.dims.size("batch"))
        trainer.gradients.finish()
        return self._evidence(batch)

    def _evidence(self, batch: BatchResult) -> Evidence:
        sums = dict(batch.checksums)
        for name, parameter in named_parameters(self.runner.parts).items():
            if parameter.grad is not None:
                sums[(SUMMED,), name, self.dims.rank] = checksum(local(parameter.grad))
        values = torch.stack([value.to(self.dims.device) for value in sums.values()]).tolist()
        return dict(zip(sums, values, strict=True))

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
    """The ranks that are outvoted at the earliest phase in which the deals differ. Later ones only follow."""
    votes: dict[tuple[Any, ...], list[tuple[int, int]]] = defaultdict(list)
    for rank, deals in enumerate(by_rank):
        for key, value in (item for deal in deals for item in deal.items()):
            votes[key].append((rank, value))
    outvoted: dict[tuple[Any, ...], set[int]] = defaultdict(set)
    for (phase, *_), cast in votes.items():
        (best, most), *others = Counter(value for _, value in cast).most_common()
        if others:
            outvoted[phase] |= {rank for rank, value in cast if value != best or most == others[0][1]}
    return sorted(outvoted[min(outvoted)] if outvoted else range(len(by_rank)))
