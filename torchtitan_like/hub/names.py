"""The names of a Hugging Face model's files, and of the parts of its config.json."""

from typing import Any

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"


def text_part(config: dict[str, Any]) -> dict[str, Any]:
    """The table of a config.json that describes the language model."""
    return config["text_config"] if isinstance(config.get("text_config"), dict) else config
