"""`Plugin`: what a plugin may declare and do, and the helpers that check its settings."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from pydantic import BeforeValidator, ValidationError
from torch import Tensor, nn

from torchtitan_like.callback import Callback, TrainState
from torchtitan_like.checkpoint import SavedCheckpoint
from torchtitan_like.config import JobConfig
from torchtitan_like.config.load import explain
from torchtitan_like.config.section import Section
from torchtitan_like.errors import ConfigError, did_you_mean
from torchtitan_like.model.probes import Probes
from torchtitan_like.protocols import Spec

if TYPE_CHECKING:
    from torchtitan_like.step.objective.sequences import SequenceLoss

Settings = TypeVar("Settings", bound=Section)
ABSENT: Any = object()


def _split_commas(value: Any) -> Any:
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value


Names = Annotated[list[str], BeforeValidator(_split_commas)]
"""A list of names, which the command line may give as `a,b`."""


def look_up(tables: Mapping[str, Any], path: str) -> Any:
    """The value at a dotted path of nested tables, or `ABSENT`."""
    node: Any = tables
    for part in path.split("."):
        node = node.get(part, ABSENT) if isinstance(node, Mapping) else ABSENT
    return node


class PluginConfigError(ConfigError):
    """A plugin's setting is wrong. The message is the dotted `key` under `[plugins]`, followed by the `problem`."""

    def __init__(self, plugin: str, key: str, problem: str) -> None:
        super().__init__(plugin, key, problem)
        self.plugin, self.key, self.problem = plugin, key, problem

    def __str__(self) -> str:
        return f"plugin {self.plugin}: plugins.{self.key} {self.problem}"


@dataclass(frozen=True)
class Weights:
    """A model's weights by name, each read only when it is asked for."""

    names: list[str]
    read: Callable[[str], Tensor]


@dataclass(frozen=True)
class AdapterBase:
    """The Hugging Face model that an adapter is for."""

    name: str
    """A hub id or a folder; empty if the run did not start from one."""
    hf_name: Callable[[str], str]
    """Gives its name for one of our weights."""
    is_causal: bool = True
    ties: Sequence[Sequence[str]] = ()
    """Our names for each weight that has several."""
    hf_tensor: Callable[[str, Tensor], Tensor] = lambda name, weight: weight
    """Gives one of our weights as that model holds it."""


class Plugin:
    """Subclass it, override what you need, and pass the class to `register_plugin`."""

    name = "Plugin"
    """The name in messages and records. By default it is the name of the class."""
    order = 0
    """Plugins with a lower `order` act first. Those with the same act in the order of their names."""
    restricted_model_archs: Collection[str] = ()
    """The only specs (`model.name`) or model classes that the plugin works with. Empty means all."""
    require_packages: Collection[str] = ()
    """The packages that must be installed, as pip spells them: `torchao` or `torchao>=0.18`."""
    requires_custom_loading = False
    """Whether `model_loader` is called. Defining that method turns this on."""
    requires_augmentation = False
    """Whether `augmentation` is called. Defining that method turns this on."""
    depends_on_layout = False
    """True if the layout changes its results by more than float32 rounding. `verify` then leaves it out."""
    spec: Any = None
    """The run's spec, which is set before `augmentation` is called."""
    model_args: Any = None
    """The model's args, which are set at the same time."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "name" not in vars(cls):
            cls.name = cls.__name__
        for flag, method in {
            "requires_custom_loading": "model_loader",
            "requires_augmentation": "augmentation",
        }.items():
            if method in vars(cls) and flag not in vars(cls):
                setattr(cls, flag, True)

    def __init__(self, configurations: dict[str, Any]) -> None:
        self.configurations = configurations
        """The subtrees of `[plugins]` that activated this plugin, nested as they are there."""

    def model_loader(self, spec: Spec, model_args: Any, config: JobConfig) -> nn.Module:
        """Return the whole model, in place of the spec's. Its tensors that have values are the initial weights."""
        raise ConfigError(f"plugin {self.name} sets requires_custom_loading, but has no model_loader method")

    def augmentation(self, model: nn.Module, config: JobConfig) -> nn.Module | None:
        """Change the unsplit model and the config in place, or return another model."""
        raise ConfigError(f"plugin {self.name} sets requires_augmentation, but has no augmentation method")

    def main_loss(self) -> "SequenceLoss | None":
        """Return a `SequenceLoss` to replace the spec's cross-entropy. Such a plugin must not change the model."""
        return None

    def check(self, probes: Probes) -> None:
        """Raise a `ConfigError` for what would fail later. It is called before a new run prepares its data."""

    def callbacks(self, trainer: TrainState) -> Sequence[Callback]:
        """Return the plugin's callbacks. By now the model is split, but no weight or state is restored."""
        return ()

    def final_weights(self, weights: Weights, checkpoint: SavedCheckpoint) -> Weights:
        """Return a trained run's weights as the model without this plugin needs them.

        `weights` has `names` and `read(name)`, and so must the result. Plugins are asked in reverse order.
        """
        return weights

    def export_adapter(self, weights: Weights, base: AdapterBase) -> dict[str, bytes]:
        """Return the files that `export --adapter` writes, as bytes by name."""
        return {}

    def error(self, key: str, problem: str) -> PluginConfigError:
        """Return the error to raise for the setting at a dotted path."""
        return PluginConfigError(self.name, key, problem)

    def required(self, key: str) -> Any:
        """Return the value at a dotted path, which must be present."""
        value = look_up(self.configurations, key)
        if value is ABSENT:
            raise self.error(key, "is missing; it has no default")
        return value

    def optional(self, key: str, default: Any = None) -> Any:
        """Return the value at a dotted path, or `default`."""
        value = look_up(self.configurations, key)
        return default if value is ABSENT else value

    def one_of(self, key: str, values: Collection[Any], default: Any = ABSENT) -> Any:
        """Return the value, which must be in `values`. A table stands for its only key: `[plugins.a.b]` means `b`."""
        value = self.required(key) if default is ABSENT else self.optional(key, default)
        if isinstance(value, Mapping):
            if len(value) != 1:
                found = f"is ambiguous: it has {' and '.join(value)}" if value else "is empty"
                raise self.error(key, f"{found}; give exactly one of {_listed(values)}")
            (value,) = value
        if value is not default and not any(_same(value, allowed) for allowed in values):
            hint = did_you_mean(str(value), map(str, values))
            raise self.error(key, f"= {value!r:.200}: expected one of {_listed(values)}{hint}")
        return value

    def equal(self, key: str, expected: Any) -> Any:
        """Return the value at a dotted path, which must be `expected`."""
        if not _same(value := self.required(key), expected):
            raise self.error(key, f"= {value!r:.200}: it must be {expected!r}")
        return value

    def only_choice(self, key: str, choices: Collection[str]) -> tuple[str, Any]:
        """Return the name and the settings of the one entry in a table of alternatives."""
        choice, table = self.one_of(key, choices), self.required(key)
        return choice, table[choice] if isinstance(table, Mapping) else {}

    def read_table(self, key: str, schema: type[Settings]) -> Settings:
        """Return a table as an instance of `schema`, a `Section`. Unknown keys and wrong types are refused."""
        table = self.required(key)
        if table is not True and not isinstance(table, Mapping):
            raise self.error(key, f"= {table!r:.200}: expected a table with {', '.join(schema.model_fields)}")
        table = {} if table is True else table
        for name in table:
            if name not in schema.model_fields:
                hint = did_you_mean(name, schema.model_fields) or f"; it has {', '.join(schema.model_fields)}"
                raise self.error(f"{key}.{name:.200}", f"is not a setting{hint}")
        try:
            return schema.model_validate(table)
        except ValidationError as error:
            name, _, problem = explain(schema, error).partition(" ")
            raise self.error(f"{key}.{name}", problem) from None


def _same(value: Any, other: Any) -> bool:
    return value == other and isinstance(value, bool) == isinstance(other, bool)


def _listed(values: Collection[Any]) -> str:
    return ", ".join(sorted(map(repr, values)))
