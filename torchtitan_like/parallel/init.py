"""Initial weights that depend only on the seed, the parameter's name and the element's position.

The blueprint is the unsplit model on the meta device. One parameter of it at a time gets real storage, and the model's
own `init_weights` runs under a seed made from that parameter's name. Meta tensors draw no random numbers.
"""

import inspect
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.overrides import TorchFunctionMode

from torchtitan_like.errors import ConfigError
from torchtitan_like.hardware import seed_generators
from torchtitan_like.parallel.names import local, named_parameters, plain_name
from torchtitan_like.seeding import derive_seed
from torchtitan_like.torch_private import stored_parameter


def materialise(part: nn.Module, blueprint: nn.Module, device: torch.device, offload: bool) -> None:
    """Give a split model storage, keeping the blueprint's ties and taking its buffers."""
    part.to_empty(device="cpu" if offload else device)
    modules = {plain_name(name): module for name, module in part.named_modules(remove_duplicate=False)}
    first_use: dict[Tensor, Tensor | None] = {}
    present = {plain_name(name) for name, _ in part.named_parameters(remove_duplicate=False)}
    for name, planned in blueprint.named_parameters(remove_duplicate=False):
        if name in present:
            owner, _, attribute = name.rpartition(".")
            actual = stored_parameter(modules[owner], attribute)
            if first_use.setdefault(planned, actual) is not actual:
                if isinstance(actual, DTensor):
                    raise ConfigError(f"the spec's parallelize_fn untied {name}; tie it again before fully_shard")
                modules[owner].register_parameter(attribute, first_use[planned])  # type: ignore[arg-type]
    for name, buffer in blueprint.named_buffers(remove_duplicate=False):
        owner, _, attribute = name.rpartition(".")
        if owner in modules and attribute in dict(modules[owner].named_buffers(recurse=False)):
            setattr(modules[owner], attribute, buffer.to(device, copy=True))


def fill_buffers(blueprint: nn.Module, construct: Callable[[], nn.Module], seed: int, device: torch.device) -> None:
    """Give the blueprint's buffers their values: from `init_weights`, or failing that from the constructor."""
    if not list(blueprint.buffers()):
        return
    constructed: dict[str, Tensor] = {}

    def replace(wanted: Callable[[Tensor], bool], value: Callable[[str, Tensor], Tensor]) -> None:
        for name, buffer in list(blueprint.named_buffers(remove_duplicate=False)):
            if wanted(buffer):
                owner, _, attribute = name.rpartition(".")
                setattr(blueprint.get_submodule(owner), attribute, value(name, buffer))

    def from_constructor(name: str, buffer: Tensor) -> Tensor:
        if not constructed:
            with _seeded(derive_seed(seed, "constructor"), device), _parameters_on_meta():
                constructed.update(construct().named_buffers(remove_duplicate=False))
        return constructed[name].to(device)

    replace(
        lambda b: b.is_floating_point() or b.is_complex(), lambda _, b: torch.full_like(b, torch.nan, device=device)
    )
    replace(lambda b: b.is_meta, from_constructor)
    _run_init(blueprint, derive_seed(seed, "buffers"), device)
    replace(lambda b: b.is_meta or bool(b.isnan().any()), from_constructor)


@torch.no_grad()
def initialise(
    parts: list[nn.Module], blueprint: nn.Module, seed: int, device: torch.device, skip: Collection[str] = ()
) -> None:
    """Draw every parameter of this rank that is not in `skip`. Beyond its shards, a rank holds one parameter."""
    planned = dict(blueprint.named_parameters(remove_duplicate=False))
    first_names = {parameter: name for name, parameter in blueprint.named_parameters()}
    for name, parameter in named_parameters(parts).items():
        if name in skip:
            continue
        if name not in planned:
            raise ConfigError(f"the spec's parallelize_fn or pipelining_fn added or renamed {name}; keep the names")
        with _real_storage(planned[name], device):
            _run_init(blueprint, derive_seed(seed, first_names[planned[name]]), device)
            # Read by name, because `init_weights` may have put a new parameter in the place of this one.
            drawn = _take_back(blueprint, planned, name)
            if drawn.is_meta or drawn.isnan().any():
                raise ConfigError(f"{type(blueprint).__name__}.init_weights leaves {name} unset; initialise it there")
            copy_shard(parameter, drawn)


def copy_shard(target: Tensor, whole: Tensor) -> None:
    """Copy this rank's part of a whole tensor into a parameter of any layout, with no communication."""
    if isinstance(target, DTensor):
        whole = distribute_tensor(whole.detach(), target.device_mesh, target.placements, src_data_rank=None)
    local(target.detach()).copy_(local(whole))


def _take_back(blueprint: nn.Module, planned: dict[str, nn.Parameter], name: str) -> Tensor:
    owner, _, attribute = name.rpartition(".")
    module = blueprint.get_submodule(owner)
    drawn = getattr(module, attribute)
    setattr(module, attribute, planned[name])
    return drawn


def _run_init(blueprint: nn.Module, seed: int, device: torch.device) -> None:
    init_weights: Any = blueprint.init_weights
    takes_device = "buffer_device" in inspect.signature(init_weights).parameters
    with torch.no_grad(), _seeded(seed, device), _SkipMetaWrites():
        init_weights(**({"buffer_device": device} if takes_device else {}))
        for module in blueprint.modules():
            if hasattr(module, "init_added_parameters"):  # What a plugin added, which `init_weights` cannot know.
                module.init_added_parameters()  # type: ignore[operator]


@contextmanager
def _real_storage(parameter: nn.Parameter, device: torch.device) -> Iterator[None]:
    """Swapping keeps the parameter's identity, and with it every tie."""
    other = nn.Parameter(torch.full(parameter.shape, torch.nan, dtype=parameter.dtype, device=device))
    vars(other).update(vars(parameter))
    torch.utils.swap_tensors(parameter, other)
    try:
        yield
    finally:
        torch.utils.swap_tensors(parameter, other)


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        seed_generators(seed, device)
        yield


@contextmanager
def _parameters_on_meta() -> Iterator[None]:
    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield


class _SkipMetaWrites(TorchFunctionMode):
    """In-place calls on meta tensors do nothing, slowly, and there are as many as the parameters squared."""

    _WRITES = frozenset({"normal_", "uniform_", "fill_", "zero_", "constant_", "kaiming_uniform_", "mul_", "copy_"})

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        target = args[0] if args else kwargs.get("tensor")
        if getattr(func, "__name__", "") in self._WRITES and isinstance(target, Tensor) and target.is_meta:
            return target
        return func(*args, **kwargs)
