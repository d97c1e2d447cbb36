"""A checkpoint's weights as the run's plugins want them used. Outside plugins must have been imported."""

from collections.abc import Callable

from torchtitan_like.checkpoint import SavedCheckpoint
from torchtitan_like.errors import ConfigError
from torchtitan_like.plugins.contract import Weights
from torchtitan_like.plugins.registry import active_plugins


def final_weights(checkpoint: SavedCheckpoint) -> Weights:
    """The weights of the spec's plain model: averaged under `ema`, merged under `lora`."""
    weights = Weights(checkpoint.weight_names, checkpoint.read_weight)
    for plugin in reversed(active_plugins(checkpoint.config)):
        weights = plugin.final_weights(weights, checkpoint)
    return weights


def export_adapter(checkpoint: SavedCheckpoint, hf_name: Callable[[str], str], base_model: str) -> dict[str, bytes]:
    """The files of an adapter for `base_model`, by name. `hf_name` gives a weight's name in `transformers`."""
    weights = Weights(checkpoint.weight_names, checkpoint.read_weight)
    for plugin in reversed(active_plugins(checkpoint.config)):
        if files := plugin.export_adapter(weights, hf_name, base_model):
            return files
        weights = plugin.final_weights(weights, checkpoint)
    raise ConfigError(f"--adapter: {checkpoint.location} was trained without [plugins.lora]; leave the option out")
