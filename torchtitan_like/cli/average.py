"""`average`: make a run from the mean of checkpoints."""

from collections.abc import Sequence
from pathlib import Path

from torchtitan_like.cli.generate import add_imports
from torchtitan_like.cli.parser import Parser, comma_separated, positive_int


def main(arguments: Sequence[str]) -> int:
    parser = Parser("average")
    add = parser.add_argument
    add("runs", nargs="+", metavar="RUN", help="a checkpoint, or a dump folder for its newest, as a path or URL")
    add("--out", required=True, help="the folder of the new run")
    add("--last", type=positive_int, metavar="K", help="take each run's newest K checkpoints, oldest first")
    add("--weights", nargs="+", metavar="W", help="each checkpoint's relative weight (default: equal)")
    add_imports(parser)
    options = parser.parse(arguments)
    try:
        weights = options.weights and [float(text) for text in comma_separated(" ".join(options.weights))]
    except ValueError as error:
        parser.error(f"--weights takes numbers ({error})")
    if "://" in options.out:
        parser.error("--out must be a local folder")

    from torchtitan_like.tools.average import average

    out = Path(options.out).expanduser()
    average(options.runs, out.absolute(), weights, options.last, options.imports)
    print(out)
    return 0
