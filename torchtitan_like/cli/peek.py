"""`peek`: show the global batch of any step."""

import json
import os
import sys
from collections.abc import Sequence

from torchtitan_like.cli.generate import add_imports
from torchtitan_like.cli.parser import Parser, positive_int
from torchtitan_like.config import load_config, shipped_configs
from torchtitan_like.errors import ConfigError

MAX_STEP = 10**12


def main(arguments: Sequence[str]) -> int:
    parser = Parser("peek", overrides=True)
    parser.add_config()
    parser.add_argument("--step", type=positive_int, default=1, help="the step, counted from 1 (default: 1)")
    parser.add_argument("--json", action="store_true", help="print inputs, labels and documents as one JSON object")
    add_imports(parser)
    options = parser.parse(arguments)
    if options.step > MAX_STEP:
        raise ConfigError(f"--step must be at most {MAX_STEP:,}")

    from torchtitan_like.tools.peek import as_text, config_of_run, peek

    place = os.path.expanduser(options.config or "")
    is_run = os.path.isdir(place) and options.config not in shipped_configs()
    config = config_of_run(place, options.imports, options.overrides) if is_run else None
    if config is None and options.imports is not None:
        parser.error("--imports is for a run's dump folder; a config has job.imports")
    as_trained = config is not None and not options.overrides
    found = peek(config or load_config(options.config, options.overrides), options.step, as_trained)
    text, encoding = json.dumps(found) if options.json else as_text(found), sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
    return 0
