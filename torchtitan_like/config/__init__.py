"""The typed schema, and how a file and a command line become a `JobConfig`. Imports no torch."""

from torchtitan_like.config.load import config_from_dict, load_config, shipped_configs, to_dict, to_toml
from torchtitan_like.config.schema import JobConfig

__all__ = ["JobConfig", "config_from_dict", "load_config", "shipped_configs", "to_dict", "to_toml"]
