"""From a config to the unsplit model with its plugins applied. It needs no process group, data or GPU."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, is_dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from torchtitan_like.config import JobConfig
from torchtitan_like.config.imports import import_all
from torchtitan_like.console import notice, quiet
from torchtitan_like.engine.auto_settings import decide_length, length_needs_model
from torchtitan_like.engine.model_args import resolve_model_args
from torchtitan_like.engine.start import resolve_tokenizer
from torchtitan_like.errors import ConfigError
from torchtitan_like.model.args import fields_of, narrowed, override
from torchtitan_like.model.contract import offered
from torchtitan_like.model.init import fill_buffers
from torchtitan_like.model.names import named_weights, set_tensor
from torchtitan_like.model.ported import supply_masks
from torchtitan_like.model.probe_model import CPU_DEVICE
from torchtitan_like.model.probes import Probes
from torchtitan_like.plugins import Plugin, active_plugins
from torchtitan_like.seeding import derive_seed
from torchtitan_like.train_spec import TrainSpec, get_train_spec

if TYPE_CHECKING:
    from torchtitan_like.optim.scaling import Scaling

# These chose the spec, the model, the layout and the plugins themselves, so a plugin's change would come too late.
_FIXED_SECTIONS = ("job", "model", "parallelism", "plugins")


@dataclass(frozen=True)
class UnsplitModel:
    """The whole model before any parallelism, with all that it was built from."""

    config: JobConfig
    """A copy of the config, with the plugins' changes."""
    spec: TrainSpec
    tokenizer: Any
    model_args: Any
    blueprint: nn.Module
    """The whole model, with its parameters on the meta device."""
    plugins: list[Plugin]
    given: dict[str, Tensor]
    """The values that plugins gave to parameters and buffers, by name. `fill_weights` takes them, and empties this."""

    def fill_buffers(self, device: torch.device, model: nn.Module | None = None) -> None:
        """Give values to the buffers of the blueprint or of a copy. Those that a plugin has set keep theirs."""
        model = self.blueprint if model is None else model
        from_plugins = {name: tensor for name, tensor in self.given.items() if not isinstance(tensor, nn.Parameter)}
        for name in from_plugins:
            set_tensor(model, name, None)
        fill_buffers(model, lambda: self.spec.model_cls(self.model_args), self.config.training.seed, device)
        for name, buffer in from_plugins.items():
            set_tensor(model, name, buffer.to(device))

    @cached_property
    def probes(self) -> Probes:
        """The probes leave out plugins whose rounding depends on the batch, which would look like a leak."""
        plugins = [plugin for plugin in self.plugins if not plugin.depends_on_layout]
        probed = self if plugins == self.plugins else self._rebuilt(self.model_args, plugins)
        probes = probed._new_probes()
        if narrow := narrowed(self.model_args):
            probes.narrow = lambda: self._rebuilt(override(self.model_args, narrow, "model.args"), [])._new_probes()
        return probes

    def _rebuilt(self, model_args: Any, plugins: list[Plugin]) -> "UnsplitModel":
        with quiet():
            return apply_plugins(self.config, self.spec, self.tokenizer, model_args, plugins)

    def _new_probes(self) -> Probes:
        vocabulary = fields_of(self.model_args).get("vocab_size") or getattr(self.tokenizer, "vocab_size", None)
        longest = self.config.training.lengths[-1]
        return Probes(self.blueprint, longest, partial(self.fill_buffers, CPU_DEVICE), vocabulary)

    @cached_property
    def scaling(self) -> "Scaling | None":
        """How the model scales from `model.base_args`. It is None if those are unset, or equal to the model's."""
        if not self.config.model.base_args:
            return None
        from torchtitan_like.optim.scaling import Scaling

        config = self.config.model_copy(deep=True)
        config.model.args = config.model.args | config.model.base_args
        try:
            args = resolve_model_args(self.spec, config, self.tokenizer)
        except ConfigError as error:
            raise ConfigError(f"model.base_args: {str(error).removeprefix('model.args.')}") from None
        with quiet():
            base = apply_plugins(config, self.spec, self.tokenizer, args, active_plugins(config, self.spec))
        scaling = Scaling(self.blueprint, base.blueprint, self.probes)
        if scaling.changes_nothing:
            return None
        notice(f"Scaled from model.base_args to {scaling.width:.3g} times the width and {scaling.depth:.3g} the depth.")
        if len({fields_of(each).get("head_dim") for each in (args, self.model_args)}) > 1:
            notice(f"head_dim is {fields_of(args)['head_dim']} at the base shape. Keep it, and add heads instead.")
        return scaling


def find_spec(config: JobConfig) -> TrainSpec:
    import_all(config.job.imports)
    return get_train_spec(config.model.name)


def build_blueprint(spec: TrainSpec, model_args: Any) -> nn.Module:
    """Build the whole model with its parameters on the meta device, which costs no memory at any size."""
    with torch.device("meta"):
        model = spec.model_cls(model_args)
    if not callable(offered(model, "init_weights")):
        raise ConfigError(f"{type(model).__name__} needs an init_weights() method that sets every parameter")
    return model


def build_unsplit(config: JobConfig, spec: TrainSpec | None = None) -> UnsplitModel:
    """Build the tokenizer, the args and the blueprint, and apply the plugins.

    This writes the flavor, the shape of any initial weights and the number of steps into `config`. The plugins change
    only the copy in the result.
    """
    spec = spec or find_spec(config)
    plugins = active_plugins(config, spec)
    tokenizer = resolve_tokenizer(config, spec)
    if length_needs_model(config):  # Beforehand, since the args and the plugins may read `training.steps`.
        with quiet():
            args = resolve_model_args(spec, config, tokenizer)
            blueprint = apply_plugins(config, spec, tokenizer, args, active_plugins(config, spec)).blueprint
        decide_length(config, blueprint, args)
    unsplit = apply_plugins(config, spec, tokenizer, resolve_model_args(spec, config, tokenizer), plugins)
    if length_needs_model(unsplit.config):  # A plugin has asked for it.
        decide_length(unsplit.config, unsplit.blueprint, unsplit.model_args)
    if plugins and not any(parameter.requires_grad for parameter in unsplit.blueprint.parameters()):
        raise ConfigError(f"the plugins ({', '.join(p.name for p in plugins)}) leave nothing to train; freeze less")
    return unsplit


def apply_plugins(
    config: JobConfig, spec: TrainSpec, tokenizer: Any, model_args: Any, plugins: list[Plugin]
) -> UnsplitModel:
    """Build the model, or have a plugin load it, and let each plugin change it."""
    config = config.model_copy(deep=True)
    loader = next((plugin for plugin in plugins if plugin.requires_custom_loading), None)

    with torch.random.fork_rng(devices=[]):  # Whatever plugins draw, every rank draws the same.
        torch.default_generator.manual_seed(derive_seed(config.training.seed, "plugins"))
        if loader:
            model = _as_model(loader.model_loader(spec, model_args, config), loader, "model_loader")
            before_plugins = set()
        else:
            model = build_blueprint(spec, model_args)
            before_plugins = {tensor for _, tensor in _tensors(model)}
        supply_masks(model, model_args, tokenizer)
        for plugin in plugins:
            plugin.spec, plugin.model_args = spec, model_args
            if plugin.requires_augmentation:
                model = _augment(plugin, model, config)

    if any((loss := plugin.main_loss()) and loss.reference for plugin in plugins):
        _turn_dropout_off(model)
    if not offered(model, "init_weights"):  # A loaded model with all of its values needs none.
        vars(model)["init_weights"] = lambda: None
    return UnsplitModel(config, spec, tokenizer, model_args, model, plugins, _take_values(model, before_plugins))


def _turn_dropout_off(model: nn.Module) -> None:
    from torchtitan_like.model.dropout import stop_dropout

    if [module for module in model.modules() if stop_dropout(module)]:
        notice("Dropout is off, since the loss would take its noise for a difference from the reference model.")


def _augment(plugin: Plugin, model: nn.Module, config: JobConfig) -> nn.Module:
    """Let one plugin change the model and the config, and announce or refuse its changes to the config."""
    before = config.model_dump()
    as_it_was = outline(model) if plugin.main_loss() else None
    returned = plugin.augmentation(model, config)
    if as_it_was and as_it_was != outline(returned or model):  # `eval` and `export` leave such a plugin out.
        raise ConfigError(f"plugin {plugin.name} has a main_loss and changes the model; make it two plugins")
    for section, settings in config.model_dump().items():
        if settings != before[section] and section in _FIXED_SECTIONS:
            raise ConfigError(f"plugin {plugin.name} changes [{section}], which is fixed before plugins act")
        for key, value in settings.items():
            if value != before[section][key]:
                notice(f"Plugin {plugin.name} changes {section}.{key} from {before[section][key]} to {value}.")
    return model if returned is None else _as_model(returned, plugin, "augmentation")


def outline(model: nn.Module) -> dict[str, Any]:
    """Describe each module's class, settings and hooks, which a plugin can change without renaming a weight."""

    def brief(value: Any) -> Any:
        if isinstance(value, dict):
            return len(value)
        is_setting = isinstance(value, int | float | str | tuple | list) or is_dataclass(value)
        return re.sub(r" at 0x\w+", "", repr(value)) if is_setting else getattr(value, "__qualname__", type(value))

    shapes = {name: tensor.shape for name, tensor in named_weights([model]).items()}
    return shapes | {
        name: (type(module), {key: brief(value) for key, value in vars(module).items() if key != "training"})
        for name, module in model.named_modules()
    }


def _as_model(value: Any, plugin: Plugin, method: str) -> nn.Module:
    if not isinstance(value, nn.Module):
        raise ConfigError(f"plugin {plugin.name}: {method} must return an nn.Module, not a {type(value).__name__}")
    return value


def _tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from model.named_parameters(remove_duplicate=False)
    yield from model.named_buffers(remove_duplicate=False)


def _take_values(model: nn.Module, before_plugins: set[Tensor]) -> dict[str, Tensor]:
    """Return the values that plugins have put into the model, and move those parameters back to the meta device.

    Tied parameters stay tied.
    """
    values = {name: tensor for name, tensor in _tensors(model) if not tensor.is_meta and tensor not in before_plugins}
    emptied: dict[Tensor, nn.Parameter] = {}
    for name, tensor in values.items():
        if isinstance(tensor, nn.Parameter):
            dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype  # Weights are kept in float32.
            empty = nn.Parameter(torch.empty_like(tensor, dtype=dtype, device="meta"), tensor.requires_grad)
            set_tensor(model, name, emptied.setdefault(tensor, empty))
    return values
