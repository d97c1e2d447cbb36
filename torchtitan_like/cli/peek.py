"""`peek`: show the global batch of any step."""

import json
import os
import sys
from collections.abc import Sequence

from torchtitan_like.cli.parser import Parser, positive_int
from torchtitan_like.config import load_config, shipped_configs
from torchtitan_like.errors import ConfigError

MAX_STEP = 10**12


def main(arguments: Sequence[str]) -> int:
    parser = Parser("peek", overrides=True)
    parser.add_config()
    parser.add_argument("--step", type=positive_int, default=1, help="the step, counted from 1 (default: 1)")
    parser.add_argument("--json", action="store_true", help="print inputs, labels and documents as one JSON object")
    options = parser.parse(arguments)
    if options.step > MAX_STEP:
        raise ConfigError(f"--step must be at most {MAX_STEP:,}")
    stored = os.path.join(os.path.expanduser(options.config or ""), "config.toml")
    is_run = options.config and os.path.isfile(stored) and options.config not in shipped_configs()
    config = load_config(stored if is_run else options.config, options.overrides)

    from torchtitan_like.tools.peek import as_text, peek

    found = peek(config, options.step)
    text, encoding = json.dumps(found) if options.json else as_text(found), sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
    return 0
