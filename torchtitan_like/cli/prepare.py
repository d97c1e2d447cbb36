"""`prepare`: tokenise a config's data ahead of the run."""

from collections.abc import Sequence

from torchtitan_like.cli.parser import Parser
from torchtitan_like.config import load_config
from torchtitan_like.console import is_speaker


def main(arguments: Sequence[str]) -> int:
    parser = Parser("prepare", overrides=True)
    parser.add_config()
    options = parser.parse(arguments)
    config = load_config(options.config, options.overrides)

    from torchtitan_like.tools.peek import prepare

    for name, tokens in prepare(config).items():
        if is_speaker():
            print(f"{name}: {tokens:,} tokens ready")
    return 0
