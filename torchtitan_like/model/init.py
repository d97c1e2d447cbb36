"""Initial weights that depend only on the seed, the parameter's name and the element's position.

The blueprint is the unsplit model on the meta device. One parameter of it at a time gets real storage, and the model's
own `init_weights` runs under a seed made from that parameter's name. Meta tensors draw no random numbers.
"""

import inspect
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.overrides import TorchFunctionMode

from torchtitan_like.errors import ConfigError
from torchtitan_like.model.contract import offered
from torchtitan_like.model.names import local, named_parameters, plain_name, set_tensor
from torchtitan_like.model.writes import NotPlainError, WriteRecorder, Writes
from torchtitan_like.runtime.device import seed_generators, seeded
from torchtitan_like.runtime.torch_private import forget_weak_references, stored_parameter
from torchtitan_like.seeding import derive_seed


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
                modules[owner].register_parameter(attribute, first_use[planned])
    for name, buffer in blueprint.named_buffers(remove_duplicate=False):
        owner, _, attribute = name.rpartition(".")
        if owner in modules and attribute in dict(modules[owner].named_buffers(recurse=False)):
            setattr(modules[owner], attribute, buffer.to(device, copy=True))
    for name, tensor in _plain_tensors(blueprint).items():
        owner, _, attribute = name.rpartition(".")
        if owner in modules and not tensor.is_meta and getattr(vars(modules[owner]).get(attribute), "is_meta", True):
            setattr(modules[owner], attribute, tensor.to(device, copy=True))


def _plain_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Tensors that modules keep as attributes without registering them, such as a mask."""
    return {
        f"{owner}.{attribute}".lstrip("."): value
        for owner, module in model.named_modules(remove_duplicate=False)
        for attribute, value in vars(module).items()
        if isinstance(value, Tensor)
    }


def fill_buffers(blueprint: nn.Module, construct: Callable[[], nn.Module], seed: int, device: torch.device) -> None:
    """Give the blueprint's buffers their values: from `init_weights`, or failing that from the constructor."""

    @cache
    def constructed() -> dict[str, Tensor]:
        with seeded(derive_seed(seed, "constructor"), device), parameters_on_meta(), _EmptyIsZero():
            model = construct()
        return dict(model.named_buffers(remove_duplicate=False)) | _plain_tensors(model)

    def replace(wanted: Callable[[Tensor], bool], value: Callable[[str, Tensor], Tensor]) -> None:
        for name, buffer in list(blueprint.named_buffers(remove_duplicate=False)):
            if wanted(buffer):
                set_tensor(blueprint, name, value(name, buffer))

    def from_constructor(name: str, buffer: Tensor) -> Tensor:
        return constructed()[name].to(device)

    replace(
        lambda b: b.is_floating_point() or b.is_complex(), lambda _, b: torch.full_like(b, torch.nan, device=device)
    )
    replace(lambda b: b.is_meta, from_constructor)
    before = _ties_and_freezes(blueprint)
    _run_init(blueprint, derive_seed(seed, "buffers"), device, mix_seeds=False)
    for name, state in _ties_and_freezes(blueprint).items():
        if state != before.get(name):  # The model that trains was copied from the blueprint, and would miss it.
            raise ConfigError(
                f"{type(blueprint).__name__}.init_weights adds, ties or freezes {name}; do so in __init__"
            )
    replace(lambda b: b.is_meta or bool(b.isnan().any()), from_constructor)
    for name, tensor in _plain_tensors(blueprint).items():
        if tensor.is_meta:
            set_tensor(blueprint, name, constructed().get(name, tensor))


def _ties_and_freezes(model: nn.Module) -> dict[str, tuple[str, bool]]:
    first_names = {parameter: name for name, parameter in model.named_parameters()}
    return {name: (first_names[p], p.requires_grad) for name, p in model.named_parameters(remove_duplicate=False)}


@torch.no_grad()
def initialise(
    parts: list[nn.Module], blueprint: nn.Module, seed: int, device: torch.device, skip: Collection[str] = ()
) -> None:
    """Draw every parameter of this rank that is not in `skip`. Beyond its shards, a rank holds one parameter."""
    forget_weak_references(blueprint)
    planned = dict(blueprint.named_parameters(remove_duplicate=False))
    first_names = {parameter: name for name, parameter in blueprint.named_parameters()}
    wanted = {name: parameter for name, parameter in named_parameters(parts).items() if name not in skip}
    writes = _plain_writes(blueprint, seed, device) if wanted else None
    for name, parameter in wanted.items():
        if name not in planned:
            raise ConfigError(f"the spec's parallelize_fn or pipelining_fn added or renamed {name}; keep the names")
        with _real_storage(planned[name], device):
            own_seed = derive_seed(seed, first_names[planned[name]])
            if writes is None:
                _run_init(blueprint, own_seed, device)
            else:
                with seeded(own_seed, device):
                    for write in writes[planned[name]]:
                        write(planned[name])
            # Read by name, because `init_weights` may have put a new parameter in the place of this one.
            drawn = _take_back(blueprint, planned, name)
            if drawn.is_meta or drawn.isnan().any():
                raise ConfigError(f"{type(blueprint).__name__}.init_weights leaves {name} unset; initialise it there")
            copy_shard(parameter, drawn)


def initial_value(blueprint: nn.Module, name: str, seed: int, device: torch.device) -> Tensor:
    """Draw one parameter whole, as a run would."""
    *path, last = name.split(".")
    holder = owner = nn.Module()
    for level in path:
        owner.add_module(level, nn.Module())
        owner = owner.get_submodule(level)
    owner.register_parameter(last, nn.Parameter(torch.empty_like(blueprint.get_parameter(name), device=device)))
    initialise([holder], blueprint, seed, device)
    return holder.get_parameter(name).detach()


@torch.no_grad()
def initial_size(blueprint: nn.Module, name: str, seed: int, device: torch.device) -> float:
    """The root mean square of a parameter's first million initial values. numpy's sum ignores the number of threads."""
    planned = dict(blueprint.named_parameters(remove_duplicate=False))
    with _real_storage(planned[name], device):
        _run_init(blueprint, derive_seed(seed, name), device)
        values = _take_back(blueprint, planned, name).detach().flatten()[: 2**20].double().cpu().numpy()
    return float((values**2).mean() ** 0.5)


def copy_shard(target: Tensor, whole: Tensor) -> None:
    """Copy this rank's part of a whole tensor into a parameter of any layout, with no communication."""
    if isinstance(target, DTensor):
        whole = distribute_tensor(whole.detach(), target.device_mesh, target.placements, src_data_rank=None)
    local(target.detach()).copy_(local(whole))


def _take_back(blueprint: nn.Module, planned: dict[str, nn.Parameter], name: str) -> Tensor:
    drawn = attrgetter(name)(blueprint)
    set_tensor(blueprint, name, planned[name])
    return drawn


def _plain_writes(blueprint: nn.Module, seed: int, device: torch.device) -> Writes | None:
    """What `init_weights` does to each parameter, if that is all it does. Then it need not run once for each."""
    recorder = WriteRecorder(blueprint)
    with suppress(NotPlainError):
        _run_init(blueprint, derive_seed(seed, "trial"), device, recorder=recorder)
        return recorder.writes
    return None


def _run_init(
    blueprint: nn.Module, seed: int, device: torch.device, mix_seeds: bool = True, recorder: WriteRecorder | None = None
) -> None:
    init_weights: Any = blueprint.init_weights
    takes_device = "buffer_device" in inspect.signature(init_weights).parameters
    with torch.no_grad(), seeded(seed, device), recorder or _OneParameter(seed, device, mix_seeds):
        try:
            init_weights(**({"buffer_device": device} if takes_device else {}))
        except RuntimeError as error:
            if "meta" not in str(error).lower():
                raise
            raise ConfigError(
                f"{type(blueprint).__name__}.init_weights reads a parameter's values, but parameters are drawn one at "
                f"a time while the others are empty; set each without another's values or .item() ({error})"
            ) from error
        for module in blueprint.modules():
            if init_added := offered(module, "init_added_parameters"):
                init_added()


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
def parameters_on_meta() -> Iterator[None]:
    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        yield


class _EmptyIsZero(TorchFunctionMode):
    """A buffer that the constructor leaves empty must hold the same on every rank. Large tensors are parameters."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return result.zero_() if func is torch.empty and result.numel() <= 2**20 else result


class _OneParameter(TorchFunctionMode):
    """Lets an `init_weights` that was written for a whole model run on one whose other parameters are meta tensors."""

    _WRITES = frozenset({"normal_", "uniform_", "fill_", "zero_", "constant_", "kaiming_uniform_", "mul_", "copy_"})

    def __init__(self, seed: int, device: torch.device, mix_seeds: bool) -> None:
        super().__init__()
        self.seed, self.device, self.generators = seed, device, dict[torch.Generator, torch.Generator]()
        self.mix_seeds, self.default_seed = mix_seeds, torch.initial_seed()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        target, name = args[0] if args else kwargs.get("tensor"), getattr(func, "__name__", "")
        on_meta = isinstance(target, Tensor) and target.is_meta
        if on_meta and name in self._WRITES:  # They do nothing, slowly, as many times as the parameters squared.
            return target
        if name == "__set__" and getattr(func.__self__, "__name__", "") == "data":  # It cannot change the device.
            return None if on_meta else func(target, args[1].to(target.device))
        return func(*args, **(self._with_mixed_seeds(kwargs) if self.mix_seeds else kwargs))

    def _with_mixed_seeds(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """A seed of the model's own would start each parameter at one point of the stream, and make layers equal."""
        if torch.initial_seed() != self.default_seed:
            seed_generators(derive_seed(self.seed, torch.initial_seed()), self.device)
            self.default_seed = torch.initial_seed()
        if (own := kwargs.get("generator")) is not None:
            mixed = torch.Generator(own.device).manual_seed(derive_seed(self.seed, own.initial_seed()))
            kwargs = {**kwargs, "generator": self.generators.setdefault(own, mixed)}
        return kwargs
