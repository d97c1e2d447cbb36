"""Ending a job that has stopped making progress, with the stack of every rank."""

import faulthandler
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from datetime import timedelta
from itertools import groupby
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from torchtitan_like.callback import Callback, StepResult, TrainState
from torchtitan_like.config.faults import Comm
from torchtitan_like.runtime import heartbeat
from torchtitan_like.runtime.failure import Failure, end_rank
from torchtitan_like.runtime.flight_recorder import save_collectives

_GATHER_SECONDS = 10  # How long the first rank to give up waits for the others' stacks.
_AXES = ("world", "pp", "dp_replicate", "fsdp", "tp", "batch", "cp", "loss")
_NO_STACK = "  gave no stack: it is busy elsewhere, stopped, holds the interpreter's lock, or has lost its host\n"
_STDERR = 2


class _Limit(NamedTuple):
    seconds: float
    key: str


class Watchdog(Callback):
    """A thread per rank counts the time since a step began or ended, or a forward pass began."""

    def __init__(self, config: Comm) -> None:
        self._usual = _Limit(config.train_timeout_seconds, "comm.train_timeout_seconds")
        # The first step compiles, and a save takes as long as its disk does.
        self._longer = self._limit = max(self._usual, _Limit(config.init_timeout_seconds, "comm.init_timeout_seconds"))
        self._tick = min(1.0, self._usual.seconds / 4)
        self._stalled = 0.0  # Counted in ticks and not by the clock, so that a suspended job is not taken for hung.
        self._has_stepped = False
        self._closed = threading.Event()
        self._cleanup = ExitStack()

    def on_train_start(self, trainer: TrainState) -> None:
        def on_forward(*_: Any) -> None:  # So that a long validation counts as progress.
            if not torch.compiler.is_compiling():
                self._stalled = 0.0

        for part in trainer.model_parts:
            self._cleanup.enter_context(part.register_forward_pre_hook(on_forward))
        if (dims := trainer.parallel_dims).world_size > 1:
            # A collective that timed out first would end the job without the stacks.
            timeout = self._longer.seconds + 60
            for axis in (*_AXES, "ep", "efsdp") if dims.ep > 1 else _AXES:
                if dims.size(axis) > 1:
                    dims.get_group(axis).set_timeout(timedelta(seconds=timeout))
        thread = threading.Thread(target=self._watch, args=(trainer, threading.get_ident()), daemon=True)
        thread.start()
        self._cleanup.callback(faulthandler.cancel_dump_traceback_later)
        self._cleanup.callback(thread.join)

    def before_step(self, trainer: TrainState) -> None:
        self._allow(self._usual if self._has_stepped else self._longer)

    def after_step(self, trainer: TrainState, result: StepResult) -> None:
        if not self._has_stepped:
            self._has_stepped = True
            heartbeat.report(has_stepped=True)  # The data is prepared and the blocks are compiled, so spares may start.
        self._allow(self._usual)

    def on_checkpoint(self, trainer: TrainState) -> None:
        self._allow(self._longer)

    before_validation = on_train_end = on_checkpoint

    def close(self) -> None:
        self._closed.set()
        self._cleanup.close()

    def _allow(self, limit: _Limit) -> None:
        self._stalled = 0.0
        if limit != self._limit:
            self._limit = limit
            self._arm_backstop()

    def _arm_backstop(self) -> None:
        """Arm faulthandler too. Code that hangs with the interpreter's lock stops our thread, but not that one."""
        faulthandler.dump_traceback_later(self._limit.seconds, file=_STDERR)

    def _watch(self, trainer: TrainState, training_thread: int) -> None:
        dims, store = trainer.parallel_dims, None
        while not self._closed.wait(self._tick):
            self._arm_backstop()
            self._stalled += self._tick
            seconds, key = self._longer if trainer.stopwatch.running == "checkpoint" else self._limit
            if self._stalled < seconds / 2:
                continue
            store = store or _own_store(dims.world_size)
            if self._stalled > seconds or _another_gave_up(store):
                faulthandler.cancel_dump_traceback_later()
                stack = "".join(traceback.format_stack(sys._current_frames()[training_thread]))
                stack += (
                    save_collectives(trainer.run_folder.location, dims.rank, dims.device) if dims.world_size > 1 else ""
                )
                stacks = describe_stacks(_gather(store, stack, dims.rank, dims.world_size))
                headline = f"step {trainer.step} made no progress for {seconds:g} s; if that is normal, raise {key}"
                end_rank(Failure(f"{headline}\n{stacks}"))


def _own_store(world_size: int) -> dist.Store:
    """Open a new connection to the group's store, since the training thread may be stuck in the first."""
    with suppress(dist.DistError):
        if world_size > 1 and dist.group.WORLD:
            store: Any = dist.group.WORLD.get_group_store()  # torch's stubs lack `clone`.
            return dist.PrefixStore("watchdog", store.clone())
    return dist.HashStore()


def _another_gave_up(store: dist.Store) -> bool:
    with suppress(dist.DistError):
        return store.check(["hung"])
    return False


def _gather(store: dist.Store, stack: str, rank: int, world_size: int) -> dict[int, str | None]:
    """Collect all ranks' stacks on the first rank to give up. The others wait, and return their own if it is lost."""
    with suppress(dist.DistError):
        store.set(f"stack/{rank}", stack)
        if store.add("hung", 1) == 1:
            keys = [f"stack/{other}" for other in range(world_size)]
            deadline = time.monotonic() + _GATHER_SECONDS
            while not store.check(keys) and time.monotonic() < deadline:
                time.sleep(0.1)
            return {other: store.get(key).decode() if store.check([key]) else None for other, key in enumerate(keys)}
        time.sleep(2 * _GATHER_SECONDS)
    return {rank: stack}


def describe_stacks(stacks: Mapping[int, str | None]) -> str:
    """Show each distinct stack once. The rarest comes last, since it is most likely the cause."""
    ranks_at = defaultdict(list)
    for rank, stack in sorted(stacks.items()):
        ranks_at[stack or _NO_STACK].append(rank)
    by_rarity = sorted(ranks_at.items(), key=lambda entry: -len(entry[1]))
    return "".join(f"\n{_name_ranks(ranks)}:\n{stack}" for stack, ranks in by_rarity).rstrip()


def _name_ranks(ranks: list[int]) -> str:
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])]
    spans = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"ranks {spans}" if len(ranks) > 1 else f"rank {spans}"
