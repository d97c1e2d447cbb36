"""`peek`: show the global batch of any step, or find the steps that take a text."""

import json
import os
import re
import sys
from collections.abc import Sequence

from torchtitan_like.cli.generate import add_imports
from torchtitan_like.cli.parser import Parser, positive_int
from torchtitan_like.config import load_config, shipped_configs
from torchtitan_like.console import notice
from torchtitan_like.errors import ConfigError

MAX_STEP = 10**12


def main(arguments: Sequence[str]) -> int:
    parser = Parser("peek", overrides=True)
    parser.add_config()
    parser.add_argument("--step", type=positive_int, help="the step, counted from 1 (default: 1)")
    parser.add_argument("--find", metavar="TEXT", help="list each step, file and line at which the run takes this text")
    parser.add_argument("--steps", metavar="A:B", help="with --find, search from step A to step B (default: all)")
    parser.add_argument("--json", action="store_true", help="print inputs, labels and documents as one JSON object")
    add_imports(parser)
    options = parser.parse(arguments)
    if (options.step or 1) > MAX_STEP:
        raise ConfigError(f"--step must be at most {MAX_STEP:,}")
    if options.find == "" or (options.steps and (options.step or not options.find)):
        parser.error("--find needs a text, and --steps goes with it in place of --step")
    steps = _steps(options.steps or options.step)

    from torchtitan_like.tools.peek import as_text, config_of_run, peek

    place = os.path.expanduser(options.config or "")
    is_run = os.path.isdir(place) and options.config not in shipped_configs()
    config = config_of_run(place, options.imports, options.overrides) if is_run else None
    if config is None and options.imports is not None:
        parser.error("--imports is for a run's dump folder; a config has job.imports")
    as_trained = config is not None and not options.overrides
    config = config or load_config(options.config, options.overrides)
    if options.find is None:
        found = peek(config, options.step or 1, as_trained)
        _show(json.dumps(found) if options.json else as_text(found))
        return 0

    from torchtitan_like.tools.find_text import as_line, find_text

    matches = find_text(config, options.find, steps, as_trained)
    if options.json:
        _show(json.dumps({"matches": [match._asdict() for match in matches]}))
        return 0
    count = 0
    for match in matches:
        count += 1
        _show(as_line(match))
    notice(f"Matches: {count:,}." if count else "These steps do not take the text.")
    return 0


def _steps(given: str | int | None) -> range | None:
    if given is None:
        return None
    found = re.fullmatch(r"(\d{1,12})(?::(\d{1,12}))?", str(given).strip())
    if not (found and 1 <= int(found[1]) <= int(found[2] or found[1])):
        raise ConfigError(f"--steps {given}: give the first and the last step, counted from 1, such as 100:200")
    return range(int(found[1]), int(found[2] or found[1]) + 1)


def _show(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
