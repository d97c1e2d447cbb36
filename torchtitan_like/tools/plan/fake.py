"""Ranks that send nothing, tensors that hold nothing, and a count of live tensors. It leans on torch's internals."""

import os
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._subclasses import FakeTensor, FakeTensorMode, fake_tensor
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from torchtitan_like.errors import RunError
from torchtitan_like.model.info import ModelInfo
from torchtitan_like.model.names import local
from torchtitan_like.nn.attend import Attend, Mask
from torchtitan_like.nn.kernels import CPUKernels, Kernels, on_cpu_tensors

_FUNCTIONAL = torch.ops._c10d_functional
COLLECTIVES = {
    _FUNCTIONAL.all_gather_into_tensor.default: 1,
    _FUNCTIONAL.reduce_scatter_tensor.default: 1,
    _FUNCTIONAL.all_to_all_single.default: 1,
    _FUNCTIONAL.all_reduce.default: 2,
}
"""How often each sends its whole tensor round the group, whose name is its last argument."""
_NEED_VALUES = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.UnsupportedOperatorException,
)


@contextmanager
def fake_world(size: int, rank: int = 0) -> Iterator[None]:
    if dist.is_initialized():
        raise RunError("a plan or dry run makes its own process group; start it outside the job")
    dist.init_process_group("fake", rank=rank, world_size=size)
    try:
        yield
    except RuntimeError as error:
        cause = error.__cause__ or error  # A pipeline stage wraps its model's errors.
        if not isinstance(cause, _NEED_VALUES) and "data is not allocated" not in str(cause):
            raise
        raise RunError(
            f"{_caller(cause)} needs a tensor's values, and those of a plan or dry run have none (nor can they go "
            "through DistributedDataParallel); measure a short real run with profiling.enable_memory_snapshot"
        ) from None
    finally:
        dist.destroy_process_group()


def _caller(error: BaseException) -> str:
    """The innermost line on an error's way that is not torch's."""
    skipped = os.path.dirname(torch.__file__) + os.sep, os.path.dirname(__file__) + os.sep
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((frame for frame in reversed(frames) if not frame.filename.startswith(skipped)), frames[-1])
    return f"{frame.filename}, line {frame.lineno}"


def fake_mode() -> FakeTensorMode:
    return FakeTensorMode(allow_non_fake_inputs=True)


def extra_inputs(model: nn.Module, rows: int) -> dict[str, Tensor]:
    return {
        name: torch.zeros(rows, *shape, dtype=dtype) for name, (shape, dtype) in ModelInfo(model).extra_inputs.items()
    }


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def kernels_of(device_type: str) -> AbstractContextManager[None]:
    """Fake tensors live on the CPU. This makes them keep and skip what real ones do on the given kind of device."""
    return on_cpu_tensors(_FakeGPU() if device_type == "cuda" else _FakeCPU())


class _FakeCPU(CPUKernels):
    def rms_norm(self, x: Tensor, shape: Any, weight: Tensor | None, eps: float | None) -> Tensor:
        return _FusedNorm.apply(x, None if weight is None else weight.to(x.dtype))


class _FakeGPU(Kernels):
    rms_norm = _FakeCPU.rms_norm

    def attention(self, mask: Mask, device: torch.device) -> Attend:
        """A block mask takes no room."""
        return _FusedAttend()


class _FusedAttend(Attend):
    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: Any = None, sinks: Tensor | None = None) -> Tensor:
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else v.dtype
        q, k, v = (x.transpose(1, 2).to(dtype) for x in (q, k, v))
        out = torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, v, None, True)[0].transpose(1, 2)
        return out if sinks is None else out * sinks[:, None].to(dtype)


def skip_shape_vote(schedule: Any) -> None:
    """Stages agree by message that all of their shapes are stated, and no answer would come here."""
    if not hasattr(schedule, "_warmup_p2p"):  # torch 2.11 has no vote.
        return
    from torch.distributed.pipelining._utils import InferenceMode

    def agree(stages: list[Any], *_: Any) -> None:
        for stage in stages:
            stage._inference_mode = InferenceMode.STATIC

    vars(schedule)["_warmup_p2p"] = agree


def bytes_kept(schedule: Any) -> int:
    """What a schedule that has run keeps for each microbatch until the step ends."""
    stages = getattr(schedule, "_stages", None) or [schedule._stage]
    infos = [info for stage in stages for by in (stage.args_recv_info, stage.grad_recv_info) for info in by.get(0, ())]
    buffers = sum(info.buffer.nbytes for info in infos if getattr(info, "buffer", None) is not None)
    if buffers or len(stages) == 1:
        return buffers
    # Later versions of torch free what they receive, but an interleaved schedule holds the gradients that it sends.
    inputs = [info.tensor_meta for stage in stages for info in stage.args_recv_info[0] if not info.is_root_arg]
    return sum(each.shape.numel() * each.dtype.itemsize for each in inputs)


class _FusedNorm(torch.autograd.Function):
    """Keeps its input and one number for each token. torch's own would keep every intermediate on a CPU."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight, x.new_empty(x.shape[:-1], dtype=torch.float32))
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        x, weight, _ = ctx.saved_tensors
        return gradient + x, None if weight is None else torch.empty_like(weight)


class LiveTensors(TorchDispatchMode):
    """The bytes in the tensors, real or fake, that were made inside it or given to `add`, and their peak."""

    def __init__(self) -> None:
        super().__init__()
        self.total = self.peak = 0
        self.sizes: dict[int, int] = {}
        self._paused = False
        self._patches = ExitStack()

    def add(self, tensor: Tensor) -> None:
        if tensor.device.type == "meta" or tensor.layout != torch.strided:  # Other layouts have no storage to watch.
            return
        with torch.no_grad():
            storage = local(tensor).untyped_storage()
        if id(storage) not in self.sizes:
            weakref.finalize(storage, self._forget, id(storage)).atexit = False
        self._resize(id(storage), storage.nbytes())

    def changed(self, key: int, delta: int) -> None:
        self.total += delta
        self.peak = max(self.peak, self.total)

    def ran(self, operator: Any, args: Any, results: list[Tensor]) -> None:
        for tensor in results:
            self.add(tensor)

    def _resize(self, key: int, size: int) -> None:
        delta, self.sizes[key] = size - self.sizes.get(key, 0), size
        if delta:
            self.changed(key, delta)

    def _forget(self, key: int) -> None:
        self._resize(key, 0)
        del self.sizes[key]

    def _unseen(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            was, self._paused = self._paused, True
            try:
                return function(*args)
            finally:
                self._paused = was

        return call

    def __enter__(self) -> Any:
        resize = self._unseen(torch.UntypedStorage.resize_)

        def watched(storage: torch.UntypedStorage, size: int) -> Any:  # FSDP frees and refills its buffers in place.
            if id(storage) in self.sizes:
                self._resize(id(storage), size)
            return resize(storage, size)

        self._watch(torch.UntypedStorage, "resize_", watched)
        # DTensor finds an operator's shapes by running it on whole tensors that no rank ever holds.
        name = "_propagate_tensor_meta_non_cached"
        self._watch(ShardingPropagator, name, self._unseen(getattr(ShardingPropagator, name)))
        return super().__enter__()

    def _watch(self, owner: type, name: str, watcher: Callable[..., Any]) -> None:
        """These two calls of torch's pass no dispatcher, and have no hook."""
        self._patches.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, watcher)

    def __exit__(self, *exception: Any) -> None:
        self._patches.close()
        super().__exit__(*exception)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind not in (Tensor, FakeTensor) for kind in types):
            return NotImplemented  # A wrapper such as DTensor comes back with its local tensors.
        if func is _FUNCTIONAL.wait_tensor.default and isinstance(args[0], FakeTensor):
            return args[0]  # As the real one does; the fake one copies.
        result = func(*args, **(kwargs or {}))
        if not self._paused and (results := tensors_in(result)):
            self.ran(func, args, results)
        return result
