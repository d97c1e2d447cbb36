"""The command line: argument parsing and printing only. Each command is a module with `main(arguments) -> int`."""

import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from torchtitan_like import __version__
from torchtitan_like.errors import ConfigError, RunError, did_you_mean
from torchtitan_like.redact import redact

COMMANDS = {
    "train": "train a model, or resume its run",
    "status": "say whether a run is alive, and how far it has come",
    "request": "ask a live run to save, validate or stop",
    "list": "show the specs, flavors, plugins and shipped configs",
    "config": "print a resolved config as TOML",
    "prepare": "tokenise a config's data ahead of the run",
    "peek": "show the global batch of any step",
    "tokenizer": "train a BPE tokenizer",
    "verify": "check that a run is what plain PyTorch would train, in every layout",
    "replay": "take a step of an exact run again, and compare it with the log",
    "plan": "rank layouts by memory and estimated speed",
    "checkpoints": "list and check a run's checkpoints",
    "average": "make a run from the mean of checkpoints",
    "grow": "make a run of a larger model that computes the same function",
    "generate": "continue a prompt with a trained model",
    "eval": "measure a trained model",
    "export": "write a model that transformers loads",
    "compare": "set groups of runs side by side, over their seeds",
    "plot": "draw what runs have logged",
    "sweep": "search over config keys",
    "coordinates": "check that updates keep their size as a model grows",
    "snapshot": "copy the project's source for a run",
    "eject": "write a config, its model and the loop as one file",
    "new-model": "write the folder of a new model",
}


def _usage() -> str:
    commands = "\n".join(f"  {name:<12} {summary}" for name, summary in COMMANDS.items())
    return (
        f"usage: torchtitan-like COMMAND [--help] ...\n\n{commands}\n\n"
        "`torchtitan-like train --help` lists every setting."
    )


def main(arguments: Sequence[str]) -> int:
    """Run one command and return its exit status: 0 done, 2 bad config or input, 1 anything else."""
    command, *rest = arguments or ["--help"]
    if command in ("-h", "--help", "help", "--version"):
        print(__version__ if command == "--version" else _usage())
        return 0
    try:
        if command not in COMMANDS:
            raise ConfigError(f"{command} is not a command{did_you_mean(command, COMMANDS) or '; see --help'}")
        return import_module(f"{__name__}.{command.replace('-', '_')}").main(rest)
    except (ConfigError, RunError) as error:
        print(f"error: {redact(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 1


def run() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Configs and samples are UTF-8, whatever the locale can show.
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    try:
        status = main(sys.argv[1:])
        sys.stdout.flush()
    except BrokenPipeError:  # The reader, such as `head`, has seen enough. Python would flush again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 1
    sys.exit(status)
