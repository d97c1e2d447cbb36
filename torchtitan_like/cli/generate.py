"""`generate`: continue a prompt with a trained model."""

import sys
from collections.abc import Sequence

from torchtitan_like.cli.parser import Parser, positive_int
from torchtitan_like.console import printable
from torchtitan_like.errors import ConfigError


def add_imports(parser: Parser) -> None:
    parser.add_argument(
        "--imports", nargs="*", metavar="CODE", help="modules or .py files to load in place of the run's job.imports"
    )


def add_run(parser: Parser, device: bool = True, *, or_imported: bool = False) -> None:
    """The arguments of every command that uses a trained model."""
    imported = "; or a Hugging Face folder or hub id" if or_imported else ""
    parser.add_argument("run", help=f"a dump folder or one checkpoint, as a path or URL{imported}")
    add_imports(parser)
    if device:
        parser.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto", help="default: a GPU if any")


def main(arguments: Sequence[str]) -> int:
    parser = Parser("generate")
    add_run(parser, or_imported=True)
    add = parser.add_argument
    add("--prompt", default="", metavar="TEXT", help="the text to continue (default: start a new document)")
    add("--image", action="append", default=[], metavar="FILE", help="goes before the prompt, or at its next <image>")
    add("--max-new-tokens", type=positive_int, default=200, metavar="N", help="stop after so many (default: 200)")
    add("--temperature", type=float, default=0.8, metavar="T", help="0 takes the likeliest token (default: 0.8)")
    add("--top-k", type=int, default=0, metavar="K", help="sample among the K likeliest tokens (default: all)")
    add("--top-p", type=float, default=1.0, metavar="P", help="and among the fewest that add up to P (default: 1)")
    add("--seed", type=int, default=0, help="the same seed gives the same text (default: 0)")
    add("--chat", action="store_true", help="the prompt is a user's message in the run's chat template")
    add("--window", type=positive_int, metavar="N", help="the most tokens that the model sees at once")
    options = parser.parse(arguments)

    from torchtitan_like.engine.hf_model import open_model
    from torchtitan_like.tools.generate import Sampling, continue_prompt

    sampling = Sampling(options.temperature, options.top_k, options.top_p, options.seed)
    prompt = options.prompt.encode(errors="replace").decode()  # A shell can pass bytes that are no UTF-8.
    trained = open_model(options.run, options.imports, reads_images=bool(options.image))
    if options.window and hasattr(trained.blueprint, "generate"):
        raise ConfigError(f"--window: {trained.config.model.name} has its own sampler, which takes none; leave it out")
    count = options.max_new_tokens
    text = continue_prompt(
        trained, prompt, count, sampling, options.window, options.device, options.chat, options.image
    )
    print(printable(text) if sys.stdout.isatty() else text)
    return 0
