"""`config`: print a resolved config."""

from collections.abc import Sequence

from torchtitan_like.cli.parser import Parser
from torchtitan_like.config import load_config, to_toml
from torchtitan_like.config.reference import reference_page


def main(arguments: Sequence[str]) -> int:
    parser = Parser("config", overrides=True)
    parser.add_config()
    parser.add_argument("--reference", action="store_true", help="print the reference of all settings as Markdown")
    options = parser.parse(arguments)
    print(reference_page() if options.reference else to_toml(load_config(options.config, options.overrides)), end="")
    return 0
