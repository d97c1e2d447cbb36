"""What the embedding, each kind of block and the head allocate, read and send, seen on fake tensors.

One pass serves every batch size: it has so many rows that a tensor's size tells whether it grows with them.
"""

import copy
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchtitan_like.engine.objective import build_objective
from torchtitan_like.errors import RunError
from torchtitan_like.model.info import ModelInfo, accepts, blocks_of, has_head, sharding_of, without
from torchtitan_like.model.names import local
from torchtitan_like.parallel.context import apply_context_parallel
from torchtitan_like.parallel.tensor import apply_tensor_parallel
from torchtitan_like.runtime.device import kind_of
from torchtitan_like.runtime.dims import ParallelDims
from torchtitan_like.runtime.torch_private.compiler import costly_ops
from torchtitan_like.step.microbatch import Microbatch
from torchtitan_like.step.objective.terms import MAIN
from torchtitan_like.step.stage import Stage, StageWithEnds
from torchtitan_like.tools.plan import fake
from torchtitan_like.tools.plan.job import PlannedJob

EMBED, HEAD = "embed", "head"
_TOKENS = 2**38
_LARGEST_WEIGHT = 2**36
_MOST_OPERATORS = 20_000
_COSTLY = frozenset(costly_ops())
_KEPT_WHEN_COMPILED = _COSTLY | {torch.ops.aten.bmm.default}
_REDUCE_SCATTER = torch.ops._c10d_functional.reduce_scatter_tensor.default


@dataclass
class Pass:
    """One segment going one way. Each curve has the bytes gained after each allocation and release."""

    by_row: np.ndarray
    fixed: np.ndarray
    gradients: np.ndarray
    counts: defaultdict[str, float]
    """Bytes for each row: `costly` to recompute, kept if `compiled`, of `traffic`, and sent on `tp` and `cp`."""
    operators: float


@dataclass
class Trace:
    passes: dict[tuple[str, str], Pass]
    """By segment, and `forward` or `backward`."""
    shapes: dict[str, torch.Size]
    """Of each traced parameter on a tensor-parallel rank."""
    hidden: float
    """The bytes for each row that pass between blocks."""


def block_kinds(model: nn.Module) -> dict[str, str]:
    """Each block's name, and that of the first one like it. Only a model with a `sharding` can run without the rest."""
    info = ModelInfo(model)
    return info.kinds(count_numbers=False) if info.sharding else {name: name for name in info.blocks}


def one_of_each_kind(model: nn.Module) -> nn.Module:
    return without(model, [name for name, kind in block_kinds(model).items() if name != kind])


def trace(job: PlannedJob, short: nn.Module, tp: int, cp: int, autocast: bool) -> Trace:
    """`short` is `one_of_each_kind`. Without `autocast` the weights come in the job's precision, as under FSDP."""
    model, config = copy.deepcopy(short), job.run.config.model_copy(deep=True)
    config.compile.enable = False
    seq_len = config.training.seq_len // cp
    rows = _TOKENS * tp // seq_len | 1
    for parameter in () if autocast else model.parameters():
        parameter.data = parameter.data.to(job.dtype) if parameter.is_floating_point() else parameter.data
    with fake.fake_world(tp * cp), fake.kernels_of(job.device_type):
        dims = ParallelDims(tp=tp, cp=cp)
        dims.connect(torch.device("cpu"), job.dtype, kind_of(job.device_type))
        if tp > 1 and (sharding := sharding_of(model)):
            apply_tensor_parallel(model, sharding, dims.get_mesh("tp"))
        if cp > 1:
            apply_context_parallel(model, dims.get_mesh("cp"))
        objective = build_objective(job.run, config, dims)
        objective.terms = {name: term.self_taught() for name, term in objective.terms.items()}
        scales = dict.fromkeys(objective.terms, torch.ones(()))
        # `memory.py` works out the chunks of the loss from the whole.
        stage = StageWithEnds(model, may_chunk=False) if has_head(model) else Stage(model)
        axes = {str(dims.get_group(axis).group_name): axis for axis in ("tp", "cp") if dims.size(axis) > 1}
        recorder = _Recorder(rows, axes, dims)
        with fake.fake_mode():
            model.to_empty(device="cpu")
            recorder.watch(model)
            tokens = torch.zeros(rows, seq_len, dtype=torch.long)
            masked = config.data.document_masking
            wanted = {"positions": masked or cp > 1, "document_ids": masked}
            inputs = {name: tokens for name in wanted if wanted[name] and accepts(model, name)}
            inputs |= fake.extra_inputs(model, rows)
            inputs["input"] = tokens
            labels = {name: term.labels((inputs, tokens)) for name, term in objective.terms.items() if term.labels}
            microbatch = Microbatch(inputs, {MAIN: tokens, **labels}, scales=scales)
            for tensor in (*inputs.values(), *labels.values()):
                recorder.add(tensor)
            with recorder:
                recorder.phase = EMBED, "forward"
                with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                    loss = stage.run(microbatch, objective).tensor
                recorder.phase = HEAD, "backward"
                loss.backward()
            shapes = {name: local(p.detach()).shape for name, p in model.named_parameters(remove_duplicate=False)}
    return Trace(recorder.passes(), shapes, recorder.hidden)


@dataclass(eq=False)
class _Storage:
    freed: bool = False


class _Recorder(fake.LiveTensors):
    def __init__(self, rows: int, axes: dict[str, str], dims: ParallelDims) -> None:
        super().__init__()
        self.rows, self.axes, self.dims = rows, axes, dims
        self.phase = "", ""
        self.hidden = 0.0
        self.calls: dict[tuple[str, str], int] = defaultdict(int)
        self.storages: dict[int, _Storage] = {}
        self.events: dict[tuple[str, str], list[tuple[_Storage, int]]] = defaultdict(list)
        self.counts: dict[tuple[str, str], defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))

    def watch(self, model: nn.Module) -> None:
        for tensor in (*model.parameters(), *model.buffers()):
            self.add(tensor)
        for name, block in (blocks_of(model) | ModelInfo(model).later_blocks).items():
            block.register_forward_pre_hook(partial(self._enter, name))
            block.register_forward_hook(partial(self._leave, name))

    def _enter(self, name: str, block: nn.Module, args: Any) -> None:
        if self.phase[0] == EMBED:
            self._on_gradient(args, EMBED)
        self.phase = name, "forward"

    def _leave(self, name: str, block: nn.Module, args: Any, output: Any) -> None:
        self._on_gradient(output, name)
        self.hidden = fake.tensors_in(output)[0].nbytes / self.rows
        self.phase = HEAD, "forward"

    def _on_gradient(self, values: Any, segment: str) -> None:
        for tensor in fake.tensors_in(values)[:1]:
            if tensor.requires_grad:
                tensor.register_hook(lambda _: setattr(self, "phase", (segment, "backward")))

    def _grows(self, size: int) -> bool:
        return abs(size) > _LARGEST_WEIGHT or size % self.rows == 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """A loop over so many rows would never end."""
        self.calls[self.phase] += _pieces(func, args)
        if self.calls[self.phase] > _MOST_OPERATORS:
            raise RunError(
                "the model or its loss loops over the rows or tokens of a batch, which a plan cannot follow; "
                "the dry run (COMM_MODE=fake_backend) can"
            )
        return super().__torch_dispatch__(func, types, args, kwargs)

    def changed(self, key: int, delta: int) -> None:
        if delta > 0:
            self.storages[key] = _Storage()
        self.storages[key].freed = delta < 0
        self.events[self.phase].append((self.storages[key], delta))

    def ran(self, operator: Any, args: Any, results: list[Tensor]) -> None:
        super().ran(operator, args, results)
        if operator.is_view or "empty" in operator.__name__ or "view" in operator.__name__:
            return
        counts = self.counts[self.phase]
        counts["operators"] += 1
        made, read = (
            [size for t in group if self._grows(size := _bytes(t))] for group in (results, fake.tensors_in(args))
        )
        if operator in _COSTLY:
            counts["costly"] += sum(made) / self.rows
        if operator in _KEPT_WHEN_COMPILED:  # But not a product that is only summed over the ranks.
            counts["compiled"] += (sum(made) - (sum(read) if operator is _REDUCE_SCATTER else 0)) / self.rows
        if operator in fake.COLLECTIVES and (axis := self.axes.get(args[-1])):
            share = 1 - 1 / self.dims.size(axis)
            counts[axis] += max(made + read, default=0) * fake.COLLECTIVES[operator] * share / self.rows
        elif operator not in _COSTLY and "attention" not in operator.__name__:
            counts["traffic"] += sum(made + read) / self.rows

    def passes(self) -> dict[tuple[str, str], Pass]:
        passes = {}
        for segment in {EMBED, HEAD, *(segment for segment, _ in self.events)}:
            for way in ("forward", "backward"):
                deltas = np.zeros((3, len(self.events[segment, way]) + 1))
                for index, (storage, delta) in enumerate(self.events[segment, way], 1):
                    if self._grows(delta):
                        deltas[0, index] = delta / self.rows
                    else:
                        deltas[2 if way == "backward" and not storage.freed else 1, index] = delta
                counts = self.counts[segment, way]
                by_row, fixed, gradients = deltas.cumsum(1)
                passes[segment, way] = Pass(by_row, fixed, gradients, counts, counts["operators"])
        return passes


def _pieces(operator: Any, args: Any) -> int:
    """How many tensors an operator is about to cut its input into."""
    if operator is torch.ops.aten.split.Tensor:
        return args[0].shape[args[2] if len(args) > 2 else 0] // max(1, args[1])
    if operator is torch.ops.aten.unbind.int:
        return args[0].shape[args[1] if len(args) > 1 else 0]
    return 1


def _bytes(tensor: Tensor) -> int:
    return min(tensor.nbytes, tensor.untyped_storage().nbytes())  # An expanded tensor is read once.
