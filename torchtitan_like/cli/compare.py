"""`compare`: set groups of runs side by side, over their seeds."""

import json
from collections.abc import Sequence

from torchtitan_like.cli.parser import Parser, comma_separated
from torchtitan_like.console import notice, printable


def add_runs(parser: Parser) -> None:
    """The arguments of every command that groups runs."""
    parser.add_argument(
        "runs", nargs="+", metavar="RUN", help="a dump folder, a checkpoint in one, or a sweep's folder"
    )
    parser.add_argument(
        "--ignore", type=comma_separated, default=[], metavar="A,B", help="settings that do not set groups apart"
    )


def main(arguments: Sequence[str]) -> int:
    parser = Parser("compare")
    add_runs(parser)
    parser.add_argument("--metric", help="a figure of metrics.jsonl (default: val_loss if all have it, or else loss)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options = parser.parse(arguments)

    from torchtitan_like.tools.compare import as_text, compare

    report = compare(options.runs, options.metric, options.ignore)
    print(json.dumps(report) if options.json else as_text(report), flush=True)
    for warning in report["warnings"]:
        notice(printable(f"Warning: {warning}."))
    return 0
