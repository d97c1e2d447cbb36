"""`grow`: make a run of a larger model that computes the same function."""

from collections.abc import Sequence
from pathlib import Path

from torchtitan_like.cli.generate import add_imports
from torchtitan_like.cli.parser import Parser
from torchtitan_like.config.overrides import split_flags


def main(arguments: Sequence[str]) -> int:
    parser = Parser("grow", overrides=True)
    parser.epilog = "Give the larger model's args as --model.args.KEY VALUE, such as n_layers, ffn_dim or n_experts."
    parser.add_argument("run", metavar="RUN", help="a checkpoint, or a dump folder for its newest, as a path or URL")
    parser.add_argument("--out", required=True, help="the folder of the new run")
    add_imports(parser)
    options = parser.parse(arguments)
    keys = [key for key, _ in split_flags(options.overrides)]
    if "model.tokenizer" in keys:
        parser.error("for a new tokenizer, start a run from RUN with it and --checkpoint.initial_new_tokenizer")
    if not keys or not all(key.startswith("model.args.") for key in keys):
        parser.error("give what grows as --model.args.KEY VALUE; other settings belong to the run that goes on from it")
    if "://" in options.out:
        parser.error("--out must be a local folder")

    from torchtitan_like.tools.grow import grow

    out = Path(options.out).expanduser()
    grow(options.run, out.absolute(), options.overrides, options.imports)
    print(out)
    return 0
