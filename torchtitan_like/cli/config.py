"""`config`: print a config with every default filled in, and mark what `train` would refuse."""

import re
import sys
from collections.abc import Sequence

from torchtitan_like.cli.parser import Parser, positive_int
from torchtitan_like.config import JobConfig, load_config, to_toml
from torchtitan_like.config.reference import reference_page
from torchtitan_like.console import printable, quiet
from torchtitan_like.errors import ConfigError


def main(arguments: Sequence[str]) -> int:
    parser = Parser("config", overrides=True)
    parser.add_config()
    parser.add_argument("--reference", action="store_true", help="print the reference of all settings as Markdown")
    parser.add_argument(
        "--nproc", type=positive_int, metavar="N", help="ranks in the job (default: as few as it needs)"
    )
    options = parser.parse(arguments)
    if options.reference:
        print(reference_page(), end="")
        return 0
    config = load_config(options.config, options.overrides)
    refusals = _refusals(config, options.nproc)
    print(_marked(to_toml(config), refusals), end="")
    for refusal in refusals:
        print(f"train would refuse: {refusal}", file=sys.stderr)
    return 0


def _refusals(config: JobConfig, world_size: int | None) -> list[str]:
    from torchtitan_like.engine import find_spec, resolve
    from torchtitan_like.engine.checks import missing_inputs

    errors: list[ConfigError] = []
    for check in (
        lambda: resolve(config, world_size, refuse=errors.append),
        lambda: errors.extend(map(ConfigError, missing_inputs(find_spec(config), config))),
    ):
        try:
            with quiet():
                check()
        except ConfigError as error:
            errors.append(error)
    # One error may list a setting on each line.
    texts = dict.fromkeys(map(str, errors))
    return [part for text in texts for part in re.findall(r"(?m)^  (\w+\.[\w.]+ = .*)", text) or [text]]


def _marked(toml: str, refusals: list[str]) -> str:
    """Each refusal as a comment: beside the first key or table that it names, or else at the top."""
    lines, places, table = toml.split("\n"), dict[str, int](), ""
    for number, line in enumerate(lines):
        if header := re.fullmatch(r"\[+(.+?)\]+", line):
            places.setdefault(table := header[1], number)
        elif key := re.match(r"([\w-]+) = ", line):
            places.setdefault(f"{table}.{key[1]}", number)
    unplaced = []
    for refusal in refusals:
        comment = "# REFUSED: " + printable(" ".join(refusal.split()))
        named = (
            key.rsplit(".", cut)[0]
            for key in re.findall(r"\w+(?:\.\w+)+", refusal)
            for cut in range(key.count(".") + 1)
        )
        if (place := next((places[key] for key in named if key in places), None)) is None:
            unplaced.append(comment)
        else:
            lines[place] += f"  {comment}"
    return "\n".join([*unplaced, *lines])
