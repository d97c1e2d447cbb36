"""A checkpoint's weights as the run's plugins want them used. Outside plugins must have been imported."""

from torch import Tensor

from torchtitan_like.checkpoint import SavedCheckpoint
from torchtitan_like.checkpoint.keys import EVALUATION_WEIGHTS
from torchtitan_like.config import JobConfig
from torchtitan_like.errors import ConfigError
from torchtitan_like.plugins.contract import AdapterBase, Plugin, Weights
from torchtitan_like.plugins.registry import active_plugins


def lasting_plugins(config: JobConfig) -> list[Plugin]:
    """List the plugins that a trained model still needs: they change it, and have no `final_weights`."""
    changing = (
        plugin for plugin in active_plugins(config) if plugin.requires_custom_loading or plugin.requires_augmentation
    )
    staying = (plugin for plugin in changing if type(plugin).final_weights is Plugin.final_weights)
    return [plugin for plugin in staying if not plugin.main_loss()]


def _evaluated_weights(checkpoint: SavedCheckpoint) -> Weights:
    """A schedule-free optimizer's take the place of those that it trained."""
    others = set(checkpoint.callback_tensor_names(EVALUATION_WEIGHTS))

    def read(name: str) -> Tensor:
        if name in others:
            return checkpoint.read_callback_tensor(EVALUATION_WEIGHTS, name)
        return checkpoint.read_weight(name)

    return Weights(checkpoint.weight_names, read)


def final_weights(checkpoint: SavedCheckpoint) -> Weights:
    """Return the weights of the spec's plain model: averaged under `ema`, and merged under `lora`."""
    weights = _evaluated_weights(checkpoint)
    for plugin in reversed(active_plugins(checkpoint.config)):
        weights = plugin.final_weights(weights, checkpoint)
    return weights


def export_adapter(checkpoint: SavedCheckpoint, base: AdapterBase) -> dict[str, bytes]:
    """Return the files of an adapter for `base`, by name."""
    weights = _evaluated_weights(checkpoint)
    for plugin in reversed(active_plugins(checkpoint.config)):
        if files := plugin.export_adapter(weights, base):
            return files
        weights = plugin.final_weights(weights, checkpoint)
    raise ConfigError(f"--adapter: {checkpoint.location} was trained without [plugins.lora]; leave the option out")
