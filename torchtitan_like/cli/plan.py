"""`plan`: rank a config's layouts by memory and estimated speed."""

import json
from collections.abc import Sequence

from torchtitan_like.cli.parser import Parser, positive_int
from torchtitan_like.config import load_config
from torchtitan_like.config.overrides import split_flags
from torchtitan_like.config.torchtitan import our_key
from torchtitan_like.console import notice


def main(arguments: Sequence[str]) -> int:
    parser = Parser("plan", overrides=True)
    parser.add_config()
    parser.add_argument("--gpus", type=positive_int, required=True, metavar="N", help="GPUs in the whole job")
    parser.add_argument(
        "--gpu", default="h100", metavar="NAME", help="a name from the GPU table, or cpu (default: h100)"
    )
    parser.add_argument("--top", type=positive_int, default=20, metavar="N", help="rows of the table (default: 20)")
    parser.add_argument("--json", action="store_true", help="print all layouts as a JSON list")
    options = parser.parse(arguments)
    config = load_config(options.config, options.overrides)

    from torchtitan_like.tools.plan import Planner, report

    pinned = [our_key(key) for key, _ in split_flags(options.overrides)]
    planner = Planner(config, options.gpus, options.gpu, pinned)
    if own := planner.job.own_builders:
        notice(f"The plan takes the defaults for this spec's {' and '.join(own)}; the dry run takes its own.")
    entries = planner.rank()
    if options.json:
        print(json.dumps([report.as_json(entry) for entry in entries], indent=2))
    else:
        print(report.as_text(planner, entries, options.gpu, options.top))
    return 0
