"""`eject`: write a config, its model and the loop as one file; and the command line of such a file."""

import importlib.util
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tomli

from torchtitan_like.cli.parser import Parser
from torchtitan_like.cli.train import train_and_report
from torchtitan_like.config import load_config
from torchtitan_like.errors import ConfigError

MAX_FILE_BYTES = 2**22


def main(arguments: Sequence[str]) -> int:
    parser = Parser("eject", overrides=True)
    parser.add_argument("config", help="a TOML file or a shipped config's name")
    parser.add_argument("out", metavar="OUT.py", help="the file to write; it must not exist")
    parser.add_argument("--check", action="store_true", help="compare OUT.py with today's; exit 1 if they differ")
    options = parser.parse(arguments)
    config, out = load_config(options.config, options.overrides), Path(options.out).expanduser()
    if out.suffix != ".py":
        raise ConfigError(f"{out} must end in .py")
    if not options.check and os.path.lexists(out):
        raise ConfigError(f"{out} exists, and may hold your edits; add --check to compare it, or name another file")
    text = _read(out) if options.check else ""

    from torchtitan_like.tools.eject import assemble, compare, with_record

    if not options.check:
        _write(out, with_record(assemble(config)))
        print(f"Wrote {out}. It runs under python or torchrun, and takes any --section.key value.")
        return 0
    differences = compare(assemble(config), text, str(out))
    for difference in differences:
        print(f"{difference.name}: {difference.verdict}\n{difference.diff}\n")
    print(f"{out} {'differs from' if differences else 'matches'} the installed version.")
    return 1 if differences else 0


def _read(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ConfigError(f"{path} is larger than 4 MiB, the limit for an ejected file")
        return importlib.util.decode_source(path.read_bytes())
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except (SyntaxError, UnicodeDecodeError):
        raise ConfigError(f"{path} is not UTF-8, so Python cannot run it; save it as UTF-8") from None


def _write(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, "utf-8")
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None


def run_recipe(config_toml: str, trainer_cls: Any, file: str) -> None:
    """What an ejected file does when it is run: apply the overrides, then `trainer_cls(config).train()`."""
    from torchtitan_like.runtime.failure import reporting_failure

    parser = Parser("train", overrides=True)
    parser.prog = f"python {sys.argv[0]}"
    with reporting_failure():
        try:
            config = load_config(tomli.loads(config_toml), parser.parse(sys.argv[1:]).overrides)
        except tomli.TOMLDecodeError as error:
            raise ConfigError(f"{file}: line {error.lineno - 1} of CONFIG: {error.msg}") from None
        # So that `generate`, `eval` and `export` get the model as it is written in this file.
        config.job.imports = [*config.job.imports, os.path.abspath(file)]
        if status := train_and_report(config, trainer_cls):
            sys.exit(status)
