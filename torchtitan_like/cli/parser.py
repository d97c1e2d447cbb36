"""The argument parser that every command starts from."""

import argparse
from collections.abc import Sequence
from typing import NoReturn

from torchtitan_like.cli import COMMANDS
from torchtitan_like.config.overrides import split_flags
from torchtitan_like.config.reference import help_text
from torchtitan_like.errors import ConfigError, did_you_mean


class Parser(argparse.ArgumentParser):
    """With `overrides`, the command also takes any `--section.key value`, collected in `.overrides`."""

    def __init__(self, command: str, overrides: bool = False) -> None:
        super().__init__(
            prog=f"torchtitan-like {command}",
            description=COMMANDS[command.split()[0]],
            epilog=help_text() if overrides else None,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        self.epilog = self.epilog and self.epilog.replace("%(", "%%(")
        self.takes_overrides = overrides

    def add_config(self) -> None:
        self.add_argument("config", nargs="?", help="a TOML file or a shipped config's name (default: debug)")

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}; see `{self.prog} --help`")

    def parse(self, arguments: Sequence[str]) -> argparse.Namespace:
        own: list[str] = []
        overrides: list[str] = []
        wants_value = False
        for argument in arguments:
            is_override = self.takes_overrides and argument.startswith("--") and "." in argument.split("=")[0]
            is_value = wants_value and not argument.startswith("--") and argument != "-h"
            (overrides if is_override or is_value else own).append(argument)
            wants_value = is_override and "=" not in argument and ".no_" not in argument.replace("-", "_")
        options, unknown = self.parse_known_args(own)
        if unknown:
            self._refuse(unknown[0])
        options.overrides = overrides
        return options

    def _refuse(self, argument: str) -> NoReturn:
        if not argument.startswith("--"):
            self.error(f"unexpected argument {argument!r}")
        name = split_flags([argument])[0][0]
        flags = [word.strip("[],") for word in self.format_help().split() if word.lstrip("[").startswith("--")]
        moved = [flag for flag in flags if flag.endswith(f".{name}")]
        hint = f"; did you mean {moved[0]}?" if moved else did_you_mean(argument, flags)
        raise ConfigError(f"{argument} is not an option{hint or f'; see `{self.prog} --help`'}")


def comma_separated(text: str) -> list[str]:
    return text.replace(",", " ").split()


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)
