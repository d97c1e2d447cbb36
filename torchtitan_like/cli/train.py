"""`train`: train a model, or resume its run."""

from collections.abc import Sequence

from torchtitan_like.cli.parser import Parser
from torchtitan_like.config import load_config


def main(arguments: Sequence[str]) -> int:
    parser = Parser("train", overrides=True)
    parser.add_config()
    options = parser.parse(arguments)
    config = load_config(options.config, options.overrides)

    from torchtitan_like.trainer import Trainer

    Trainer(config).train()
    return 0
