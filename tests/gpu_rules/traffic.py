"""What a rank sends, and when its host would wait for the device."""

from contextlib import contextmanager
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensor
from torch.distributed.distributed_c10d import _resolve_process_group
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from torchtitan_like import Trainer
from torchtitan_like.callback import Callback
from torchtitan_like.runtime.dims import ParallelDims

_NAMES = {"allreduce": "all_reduce", "allgather": "all_gather", "alltoall": "all_to_all"}
_KINDS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "send", "recv")
_READS = {"item", "tolist", "cpu", "numpy", "nonzero", "__bool__", "__int__", "__float__", "__index__"}


class Call(NamedTuple):
    kind: str
    axis: str
    members: tuple
    """The group's name, then its ranks."""
    dtype: str
    elements: int
    """Of the whole tensor, or of all that this rank sends."""
    by_fsdp: bool = False
    peer: int | None = None
    batch: int | None = None


class Traffic(TorchDispatchMode):
    """The calls on the mesh's groups, which on GPUs go over NCCL. Objects and other groups go over gloo there too."""

    supports_higher_order_operators = True

    def __init__(self):
        super().__init__()
        self.calls, self.reads = [], 0
        self._batch, self._paused, self._on_host = None, False, {}

    @contextmanager
    def recording(self):
        def during(function, name, value):
            def call(*args, **kwargs):
                with pytest.MonkeyPatch.context() as patch:
                    patch.setattr(self, name, value())
                    return function(*args, **kwargs)

            return call

        with pytest.MonkeyPatch.context() as patch, self, _Reads(self):
            patch.setattr(dist, "batch_isend_irecv", during(dist.batch_isend_irecv, "_batch", lambda: len(self.calls)))
            patch.setattr(dist, "all_gather_object", during(dist.all_gather_object, "_paused", lambda: True))
            yield self

    def train(self, config, callbacks=()):
        """Records the making of the mesh and the steps. The probes of the model would be slow to record."""
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(ParallelDims, "connect", self.recording()(ParallelDims.connect))
            trainer = Trainer(config, callbacks)
        with self.recording():
            trainer.train()
        return trainer

    def read(self, tensor, result=None):
        self.reads += tensor.untyped_storage().data_ptr() not in self._on_host
        if isinstance(result, torch.Tensor):
            self._on_host[result.untyped_storage().data_ptr()] = result

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if FakeTensor in types:  # DTensor finds shapes so.
            return func(*args, **(kwargs or {}))
        if any(kind not in (torch.Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented
        result = func(*args, **(kwargs or {}))
        if func.namespace in ("c10d", "_c10d_functional") and not self._paused:
            self._note(func, args, result)
        elif func is torch.ops.aten._to_copy.default and "device" in kwargs and args[0].dtype == torch.long:
            self.read(args[0], result)
        return result

    def _note(self, func, args, result):
        name = func.name().partition("::")[2].strip("_")
        kind = next((ours for theirs, ours in _NAMES.items() if name.startswith(theirs)), name)
        if not (kind := next((each for each in _KINDS if kind.startswith(each)), None)):
            return
        boxed = [argument for argument in args if isinstance(argument, torch.ScriptObject)]
        group = dist.ProcessGroup.unbox(boxed[0]) if boxed else args[-1]
        group = _resolve_process_group(group) if isinstance(group, str) else group
        if not group.group_desc.startswith(("mesh", "default")):
            return
        ranks = dist.get_process_group_ranks(group)
        tensors = [leaf for leaf in tree_leaves([args, result]) if isinstance(leaf, torch.Tensor)]
        whole = tensors[0] if kind == "all_to_all" and not boxed else max(tensors, key=torch.numel)
        peer = ranks[args[2]] if kind in ("send", "recv") else None
        axis, dtype = group.group_desc.removeprefix("mesh_"), str(whole.dtype).removeprefix("torch.")
        members, by_fsdp = (group.group_name, *ranks), name.endswith("_base") and kind != "all_to_all"
        self.calls.append(Call(kind, axis, members, dtype, whole.numel(), by_fsdp, peer, self._batch))


class _Reads(TorchFunctionMode):
    """On a CPU, most reads pass no dispatcher. The host also waits for the copy of a tensor made from numbers."""

    def __init__(self, traffic):
        super().__init__()
        self.traffic = traffic

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") in _READS:
            self.traffic.read(args[0], result)
        self.traffic.reads += func is torch.tensor and "device" in (kwargs or {})
        return result


class SecondStep(Callback):
    """It neither starts the run nor is logged."""

    def __init__(self, traffic):
        self.traffic, self.marks = traffic, []

    def before_step(self, trainer):
        self.marks.append((len(self.traffic.calls), self.traffic.reads))

    def found(self):
        (start, reads_before), (end, reads_after) = self.marks[1:3]
        return self.traffic.calls[start:end], reads_after - reads_before


def nccl_faults(calls_by_rank):
    """What NCCL would hang on, though gloo does not."""
    yield from _unmade_communicators(calls_by_rank)
    yield from _unordered_collectives(calls_by_rank)
    yield from _unmatched_sends(calls_by_rank)


def _communicator(rank, call):
    """A send or a receive outside a batch has one for its two ranks, apart from the group's."""
    is_alone = call.peer is not None and call.batch is None
    return (call.members[0], *sorted([rank, call.peer]), "pair") if is_alone else call.members


def _unmade_communicators(calls_by_rank):
    for rank, calls in enumerate(calls_by_rank):
        firsts = {_communicator(rank, call): call for call in reversed(calls)}
        for call in (call for call in firsts.values() if call.batch is not None):
            yield f"rank {rank} first uses the group {call.axis} for a batch, in which not all members need take part"


def _unordered_collectives(calls_by_rank):
    """A rank waits in each collective, and in the first use of a pair's communicator, until the others are there."""
    queues = []
    for rank, calls in enumerate(calls_by_rank):
        queue = []
        for call in calls:
            if call.peer is None:
                queue.append((call.members, call.kind, call.dtype, call.kind != "all_to_all" and call.elements))
            elif call.batch is None and (entry := (_communicator(rank, call)[:-1], "first send")) not in queue:
                queue.append(entry)
        queues.append(queue)
    while ready := [q[0] for q in queues if q and all(queues[other][:1] == q[:1] for other in q[0][0][1:])]:
        for rank in ready[0][0][1:]:
            del queues[rank][0]
    yield from (f"rank {rank} waits for ever in {queue[0]}" for rank, queue in enumerate(queues) if queue)


def _unmatched_sends(calls_by_rank):
    """A communicator works on one batch at a time, so a send must meet its receive in the peer's foremost."""
    streams = {}
    for rank, calls in enumerate(calls_by_rank):
        for place, call in ((place, call) for place, call in enumerate(calls) if call.peer is not None):
            batches = streams.setdefault((rank, _communicator(rank, call)), {})
            batches.setdefault(place if call.batch is None else call.batch, []).append(call)

    def foremost(rank, communicator):
        return next(filter(None, streams.get((rank, communicator), {}).values()), [])

    def meet_one():
        for rank, communicator in streams:
            for send in (call for call in foremost(rank, communicator) if call.kind == "send"):
                own, theirs = foremost(rank, communicator), foremost(send.peer, communicator)
                receive = next((call for call in theirs if (call.kind, call.peer) == ("recv", rank)), None)
                if receive and (receive.dtype, receive.elements) == (send.dtype, send.elements):
                    own.remove(send), theirs.remove(receive)
                    return True
        return False

    while meet_one():
        pass
    yield from (f"rank {key[0]} waits for ever in {left[0]}" for key in streams if (left := foremost(*key)))
