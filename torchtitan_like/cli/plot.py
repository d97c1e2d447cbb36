"""`plot`: draw the loss and throughput of runs."""

from collections.abc import Sequence
from pathlib import Path

from torchtitan_like.cli.parser import Parser


def main(arguments: Sequence[str]) -> int:
    parser = Parser("plot")
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a dump folder, or a checkpoint in one")
    parser.add_argument("-o", "--output", default="plot.png", help="a .png, .svg or .pdf file (default: plot.png)")
    parser.add_argument("--x", choices=["tokens", "step"], default="tokens", help="the x axis (default: tokens)")
    options = parser.parse(arguments)

    from torchtitan_like.tools.plot import plot

    output = Path(options.output).expanduser()
    plot(options.runs, output, options.x)
    print(output)
    return 0
