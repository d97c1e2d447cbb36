"""`new-model`: write the folder of a model that trains and verifies as it is."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from torchtitan_like.cli.parser import Parser


def main(arguments: Sequence[str]) -> int:
    parser = Parser("new-model")
    parser.add_argument("name", help="the spec's name, for model.name: lower-case letters, digits and _")
    parser.add_argument(
        "--folder", type=Path, help="where to make the folder NAME (default: models/ in a checkout, otherwise here)"
    )
    options = parser.parse(arguments)

    from torchtitan_like.tools.new_model import write_model

    config = write_model(options.name, options.folder)
    print(f"Wrote {config.parent}. The model is in {config.with_name('model.py')}; try it with")
    for command in ("train", "verify"):
        print(f"  torchtitan-like {command} {shlex.quote(str(config))}")
    return 0
