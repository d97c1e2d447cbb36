"""All that optimizers remember between steps, under names that no layout changes.

torch's own keep it in `state`. Others also count in `param_groups`, in attributes, or in an optimizer that they wrap.
Those places hold settings too, which a resume takes from the config. So there, state is what has changed since the
optimizer was built.
"""

import copy
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed import tensor as dtensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from torchtitan_like.errors import ConfigError
from torchtitan_like.model.names import named_parameters
from torchtitan_like.runtime.device import kind_of
from torchtitan_like.seeding import derive_seed

_VALUES = (type(None), bool, int, float, str, bytes, set, frozenset, np.generic, np.ndarray)
_RATES = ("lr", "initial_lr")
_TENSOR, _SCALAR, _PARAMETER, _GENERATOR = "$tensor", "$scalar", "$parameter", "$generator"


class _Table(NamedTuple):
    """A dict outside `optimizer.state[parameter]` in which an optimizer may keep something."""

    place: str
    """Such as `Prodigy.param_groups`."""
    members: tuple[str, ...]
    """The parameters that it is about."""
    entries: dict[Any, Any]
    ignored: tuple[str, ...] = ()

    @property
    def key(self) -> str:
        return f"{self.place}/{derive_seed(0, *self.members):x}"


@dataclass
class Packed:
    """State as tensors, and as plain values that refer to them. A key starts with a parameter's name or a table's."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)


@dataclass
class OptimizerTraits:
    """What a few trial steps have shown about a spec's own optimizers. The default ones need no trial."""

    makers: dict[str, Callable[..., Tensor]] = field(default_factory=dict)
    """For each tensor of the state, what makes an empty one on its device and with its sharding."""
    sets_own_rate: bool = False


@runtime_checkable
class PacksItself(Protocol):
    """An optimizer whose state is not where torch's optimizers keep theirs."""

    seed: int

    def pack_state(self) -> Packed: ...
    def unpack_state(self, saved: Packed) -> dict[str, Tensor]: ...


class OptimizerState:
    """To be made once the optimizers and their schedulers are built, and before any step."""

    def __init__(
        self, optimizers: Any, parts: list[nn.Module] | dict[str, nn.Parameter], habits: OptimizerTraits | None = None
    ) -> None:
        self.optimizers, self.traits = optimizers, habits or OptimizerTraits()
        self.parameters = parts if isinstance(parts, dict) else named_parameters(parts)
        self._self_packing = [optimizer for optimizer in optimizers if isinstance(optimizer, PacksItself)]
        self.was_loaded = False
        self._names = {id(parameter): name for name, parameter in self.parameters.items()}
        self._built = {table.key: self._settings(table) for table in self._tables()}
        self._built_with_state = {name for name, (optimizer, _) in self.holders().items() if self._of(optimizer, name)}

    def holders(self) -> dict[str, tuple[Optimizer, dict[str, Any]]]:
        """The first optimizer and group that hold each parameter."""
        holders: dict[str, tuple[Optimizer, dict[str, Any]]] = {}
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    if id(parameter) not in self._names:
                        raise ConfigError("build_optimizers_fn optimizes a tensor that is no parameter of the model")
                    holders.setdefault(self._names[id(parameter)], (optimizer, group))
        return holders

    def pack(self) -> Packed:
        """The tensors are the live ones."""
        packer = _Packer(self._names)
        packed = Packed(packer.tensors)
        for name, (optimizer, _) in self._plain_holders().items():
            for key, value in self._of(optimizer, name).items():
                if isinstance(value, Tensor) and isinstance(key, str) and "/" not in key:
                    packer.add(value, f"{name}/{key}")
                else:
                    packed.values.setdefault(name, {})[key] = packer.pack(value, f"{name}/others/{key}")
        for table in self._tables():
            if changed := self._changed(table, packer):
                packed.values[table.key] = {"place": table.place, "members": list(table.members), "entries": changed}
        for packing in self._self_packing:
            own = packing.pack_state()
            packed.tensors.update(own.tensors)
            packed.values.update(own.values)
        return packed

    def unpack(self, saved: Packed) -> dict[str, Tensor]:
        """Take the values, and return the tensors that the caller is to fill. The saved ones give shapes and types."""
        unpacker = _Unpacker(saved.tensors, self.pack().tensors, self.parameters, self.traits)
        keys_of: dict[str, list[str]] = {}
        for key in saved.tensors:
            name, _, part = key.rpartition("/")
            keys_of.setdefault(name, []).append(part)
        for name, (optimizer, group) in self._plain_holders().items():
            state = {part: unpacker.tensor(f"{name}/{part}", name, group) for part in keys_of.get(name, ())}
            state |= unpacker.unpack(saved.values.get(name, {}), name)
            if state or name not in self._built_with_state:
                optimizer.state.pop(self.parameters[name], None)
            if state:
                optimizer.state[self.parameters[name]] = state
        records = [record for key, record in saved.values.items() if "/" in key]
        for table in self._tables():
            self._unpack_table(table, _entries_for(table, records), unpacker)
        for packing in self._self_packing:
            unpacker.targets |= packing.unpack_state(saved)
        self.was_loaded = True
        return unpacker.targets

    def _plain_holders(self) -> dict[str, tuple[Optimizer, dict[str, Any]]]:
        return {name: holder for name, holder in self.holders().items() if holder[0] not in self._self_packing}

    def _of(self, optimizer: Optimizer, name: str) -> dict[Any, Any]:
        return optimizer.state.get(self.parameters[name], {})

    def _unpack_table(self, table: _Table, saved: dict[Any, Any], unpacker: "_Unpacker") -> None:
        """What has changed since the checkpoint, as before a rollback, goes back to how it was built."""
        built, packer = self._built.get(table.key, {}), _Packer(self._names)
        as_built = {key: value for key, value in built.items() if value is not ... and not packer.holds_tensors(value)}
        gone = as_built.keys() - table.entries.keys()
        for key in (self._changed(table, packer).keys() | gone) - saved.keys():
            if key in as_built:
                saved = saved | {key: as_built[key]}
            elif key not in built:
                del table.entries[key]
        for key, value in unpacker.unpack(saved, next(iter(table.members), None)).items():
            present = table.entries.get(key)
            if isinstance(present, dict) and isinstance(value, dict):  # It may be a defaultdict.
                present.clear()
                present.update(value)
            else:
                table.entries[key] = value

    def _settings(self, table: _Table) -> dict[Any, Any]:
        """An entry that is no data, such as the model or a process group, is `...`."""
        settings = {}
        for key, value in self._own_entries(table):
            try:
                settings[key] = _Packer(self._names).pack(value, f"{table.key}/{key}")
            except ConfigError:
                settings[key] = ...
        return settings

    def _changed(self, table: _Table, packer: "_Packer") -> dict[Any, Any]:
        built, changed = self._built.get(table.key, {}), {}
        for key, value in self._own_entries(table):
            if built.get(key) is not ...:
                value = packer.pack(value, f"{table.key}/{key}")
                if key not in built or repr(value) != repr(built[key]) or packer.holds_tensors(value):
                    changed[key] = value
        return changed

    def _own_entries(self, table: _Table) -> Iterator[tuple[Any, Any]]:
        for key, value in table.entries.items():
            if not (isinstance(key, Tensor) or key in table.ignored or callable(value) or _is_hook(key)):
                yield key, value

    def _tables(self) -> Iterator[_Table]:
        holders, seen = self.holders(), {id(optimizer) for optimizer in self.optimizers}
        for optimizer, _ in holders.values():
            seen.add(id(optimizer.state))
        for optimizer in self.optimizers:
            if optimizer not in self._self_packing:
                yield from self._tables_in(optimizer, type(optimizer).__name__, (), seen, holders)
        if not isinstance(self.optimizers, Optimizer):
            yield from self._tables_in(self.optimizers, "optimizers", tuple(holders), seen, holders)

    def _tables_in(
        self, owner: Any, place: str, members: tuple[str, ...], seen: set[int], holders: Mapping[str, Any]
    ) -> Iterator[_Table]:
        """Of an optimizer, or of an object that it keeps."""
        ignored: tuple[str, ...] = ()
        if isinstance(owner, Optimizer):
            ignored, is_outermost = ("state", "param_groups", "defaults"), not members
            rates = _RATES if is_outermost and not self.traits.sets_own_rate else ()
            members = self._members(owner.param_groups) or members
            for index, group in enumerate(owner.param_groups):
                if group["params"] and id(group) not in seen:
                    seen.add(id(group))
                    own = self._members([group])  # None, if it steps copies of the parameters.
                    where = f"{place}.param_groups" if own else f"{place}.param_groups.{index}"
                    yield _Table(where, own or members, group, ("params", "param_names", *rates))
            if is_outermost or id(owner.state) not in seen:
                yield _Table(f"{place}.state", members, owner.state)
                for name in (name for name in members if holders.get(name, [None])[0] is not owner):
                    yield _Table(f"{place}.state_of", (name,), owner.state[self.parameters[name]])
        attributes = getattr(owner, "__dict__", {})
        yield _Table(place, members, attributes, ignored)
        for name, value in list(attributes.items()):
            for index, inner in enumerate(value if isinstance(value, list | tuple) else [value]):
                if name not in ignored and id(inner) not in seen and _may_keep_state(inner):
                    seen.add(id(inner))
                    yield from self._tables_in(inner, f"{place}.{name}.{index}", members, seen, holders)

    def _members(self, groups: list[dict[str, Any]]) -> tuple[str, ...]:
        return tuple(self._names[id(p)] for group in groups for p in group["params"] if id(p) in self._names)


def _is_on_host(device: torch.device) -> bool:
    return not kind_of(device).is_accelerator


def _is_hook(key: Any) -> bool:
    return isinstance(key, str) and key.startswith("_optimizer_") and key.endswith("_hooks")


def _may_keep_state(value: Any) -> bool:
    """An optimizer, or a helper of one. The objects of torch and of the trainer are neither."""
    is_ours = type(value).__module__.partition(".")[0] in ("torch", "torchtitan_like", "builtins", "logging")
    return isinstance(value, Optimizer) or (hasattr(value, "__dict__") and not callable(value) and not is_ours)


def _entries_for(table: _Table, records: list[dict[str, Any]]) -> dict[Any, Any]:
    """A pipeline cuts each group by stage, so another layout has other tables for the same parameters."""
    members = set(table.members)
    found = [each for each in records if each["place"] == table.place and not members.isdisjoint(each["members"])]
    for record in found:
        if set(record["members"]) == members:
            return record["entries"]
    texts = {repr(record["entries"]) for record in found}
    if len(texts) > 1 or any(repr(tag) in text for text in texts for tag in (_TENSOR, _PARAMETER)):
        raise ConfigError(
            f"the state in {table.place} was saved for other sets of parameters; resume with the same pipeline "
            "stages and groups, or start the optimizer anew with --checkpoint.exclude_from_loading optimizer"
        )
    return found[0]["entries"] if found else {}


class _Packer:
    """Copies containers, with a tagged tuple in the place of each tensor and generator."""

    def __init__(self, names: Mapping[int, str]) -> None:
        self.names, self.tensors, self._keys = names, dict[str, Tensor](), dict[int, str]()

    def add(self, tensor: Tensor, key: str) -> str:
        self.tensors[key] = tensor
        return self._keys.setdefault(id(tensor), key)

    def pack(self, value: Any, key: str) -> Any:
        if id(value) in self.names:
            return _PARAMETER, self.names[id(value)]
        if type(value) is int and value in self.names:  # A table by `id(parameter)`.
            return _PARAMETER, self.names[value], "id"
        if type(value) is Tensor and value.ndim == 0:
            return _SCALAR, value.item(), str(value.dtype).removeprefix("torch."), _is_on_host(value.device)
        if isinstance(value, Tensor):
            return _TENSOR, self._keys.get(id(value)) or self.add(value, key)
        if isinstance(value, torch.Generator):
            return _GENERATOR, value.get_state().numpy().tobytes(), _is_on_host(value.device)
        if isinstance(value, Mapping):
            pairs = enumerate(value.items())
            return {self.pack(k, f"{key}/key-{n}"): self.pack(v, f"{key}/{n}") for n, (k, v) in pairs}
        if type(value) in (list, tuple, deque):
            items = [self.pack(item, f"{key}/{index}") for index, item in enumerate(value)]
            return deque(items, value.maxlen) if isinstance(value, deque) else type(value)(items)
        if isinstance(value, torch.Size):
            return tuple(value)
        if isinstance(value, _VALUES):
            return copy.copy(value)
        raise ConfigError(
            f"the optimizer keeps a {type(value).__name__} in {key.partition('/')[0]}, which a checkpoint cannot hold "
            "without pickle; use numbers, text, lists, tuples, dicts and tensors, or set checkpoint.enable = false"
        )

    @staticmethod
    def holds_tensors(packed: Any) -> bool:
        """Those may have changed in place."""
        return repr(_TENSOR) in repr(packed) or "array(" in repr(packed)


@dataclass
class _Unpacker:
    """Undoes `_Packer`. `name` is a parameter that the value is about, whose device a new tensor gets."""

    saved: Mapping[str, Tensor]
    present: Mapping[str, Tensor]
    parameters: Mapping[str, nn.Parameter]
    traits: OptimizerTraits
    targets: dict[str, Tensor] = field(default_factory=dict)

    def unpack(self, value: Any, name: str | None) -> Any:
        device = self.parameters[name].device if name else torch.device("cpu")
        match value:
            case ("$parameter", str(own)):
                return self.parameters[own]
            case ("$parameter", str(own), "id"):
                return id(self.parameters[own])
            case ("$tensor", str(key)):
                return self.tensor(key, name, {})
            case ("$scalar", number, str(dtype), on_cpu):
                return torch.tensor(number, dtype=getattr(torch, dtype), device="cpu" if on_cpu else device)
            case ("$generator", bytes(state), on_cpu):
                generator = torch.Generator("cpu" if on_cpu else device)
                return generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
            case dict():
                return {self.unpack(key, name): self.unpack(item, name) for key, item in value.items()}
            case deque():
                return deque((self.unpack(item, name) for item in value), value.maxlen)
            case list() | tuple():
                return type(value)(self.unpack(item, name) for item in value)
        return value.to(device) if isinstance(value, Tensor) else copy.copy(value)

    def tensor(self, key: str, name: str | None, group: Mapping[str, Any]) -> Tensor:
        if key not in self.targets:
            self.targets[key] = self._empty(key, self.parameters[name] if name else torch.empty(0), group)
        return self.targets[key]

    def _empty(self, key: str, parameter: Tensor, group: Mapping[str, Any]) -> Tensor:
        shape, dtype, present = self.saved[key].shape, self.saved[key].dtype, self.present.get(key)
        if present is not None and (present.shape, present.dtype) == (shape, dtype):
            return present  # The optimizer may have other views of it.
        if key in self.traits.makers:
            return self.traits.makers[key](shape, dtype)
        if key.endswith("/step"):  # torch's optimizers count on the CPU, unless they are fused or capturable.
            on_device = group.get("fused") or group.get("capturable")
            return torch.empty(shape, dtype=dtype, device=parameter.device if on_device else "cpu")
        if shape == parameter.shape:
            return torch.empty_like(parameter, dtype=dtype, requires_grad=False)
        return torch.empty(shape, dtype=dtype, device=parameter.device)


def maker_of(tensor: Tensor) -> Callable[..., Tensor]:
    """For `OptimizerTraits`. It keeps nothing of the tensor's memory."""
    device = tensor.device
    if not isinstance(tensor, DTensor):
        return lambda shape, dtype: torch.empty(shape, dtype=dtype, device=device)
    mesh, placements = tensor.device_mesh, tensor.placements
    return lambda shape, dtype: dtensor.empty(shape, dtype=dtype, device_mesh=mesh, placements=placements).to(device)
