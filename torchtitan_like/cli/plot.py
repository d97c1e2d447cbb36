"""`plot`: draw what runs have logged."""

from collections.abc import Sequence
from pathlib import Path

from torchtitan_like.cli.compare import add_runs
from torchtitan_like.cli.parser import Parser, comma_separated


def main(arguments: Sequence[str]) -> int:
    parser = Parser("plot")
    add_runs(parser)
    parser.add_argument("-o", "--output", default="plot.png", help="a .png, .svg or .pdf file (default: plot.png)")
    parser.add_argument(
        "--x", choices=["tokens", "step", "flops", "time"], default="tokens", help="the x axis (default: tokens)"
    )
    parser.add_argument(
        "--metric", type=comma_separated, default=[], metavar="A,B", help="figures to draw (default: loss and speed)"
    )
    options = parser.parse(arguments)

    from torchtitan_like.tools.plot import plot

    output = Path(options.output).expanduser()
    plot(options.runs, output, options.x, options.metric, options.ignore)
    print(output)
    return 0
