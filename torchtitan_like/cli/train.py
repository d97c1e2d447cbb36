"""`train`: train a model, or resume its run.

One process loads the config and trains it here. For several ranks, or for restarts, this process becomes their
launcher. Each rank then runs this command again with the same file and flags, and loads the config for itself.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from torchtitan_like.cli.parser import Parser, positive_int
from torchtitan_like.config import JobConfig, load_config, to_dict, trust
from torchtitan_like.config.faults import LAUNCHED_AT
from torchtitan_like.config.load import find_config, toml_without_secrets
from torchtitan_like.config.overrides import split_flags
from torchtitan_like.config.torchtitan import refuse_lacking
from torchtitan_like.console import notice
from torchtitan_like.errors import ConfigError, RunError
from torchtitan_like.launch.settings import TRAIN_MODULE, Launch, refuse_unread_job, variable_set
from torchtitan_like.runtime import spare


def main(arguments: Sequence[str]) -> int:
    with variable_set(LAUNCHED_AT, str(time.time())):
        is_rank = "TORCHELASTIC_RUN_ID" in os.environ  # Our launcher and torchrun both set it.
        if not is_rank:
            return _start(arguments)
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Until training starts, end without a traceback per rank.
        from torchtitan_like.runtime.failure import reporting_failure

        with reporting_failure(), spare.silent_while_spare():
            return _start(arguments, is_rank=True)


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = Parser("train", overrides=True)
    parser.add_config()
    parser.add_argument("--nproc", type=positive_int, metavar="N", help="processes to start on this host (default: 1)")
    parser.add_argument(
        "--from-environment",
        action="store_true",
        help="as run_train.sh does, obey CONFIG_FILE, NGPU, NNODES, MAX_RESTARTS, Slurm's variables and the rest",
    )
    options = parser.parse(arguments)
    names_config = options.config or "job.config_file" in dict(split_flags(options.overrides))
    if options.from_environment and not names_config:
        options.config = os.environ.get("CONFIG_FILE") or None
    return options


def _start(arguments: Sequence[str], is_rank: bool = False) -> int:
    """Load the config. Then make a dry run, start again from a snapshot of the code, train as a rank, or launch."""
    options = _parse(arguments)
    if is_rank and (options.nproc or options.from_environment):
        raise ConfigError("torchrun has started the ranks; give it `-m torchtitan_like.train` without --nproc")
    if not (is_rank or options.from_environment):
        refuse_unread_job(os.environ)
    launch = Launch()
    if options.from_environment:
        from torchtitan_like.launch.variables import read_launch

        launch = read_launch(os.environ)
    launch = replace(launch, nproc=options.nproc or launch.nproc)
    if launch.train_file != TRAIN_MODULE:  # Another program checks its own config, which may have other settings.
        return _launch(launch, None, options)

    config = load_config(options.config, options.overrides)
    refuse_lacking(config, quiet=True)
    if launch.dry_run:
        from torchtitan_like.tools.dry_run import main as dry_run

        return dry_run(config, (launch.nproc or 1) * launch.hosts[-1])
    if config.job.snapshot:
        from torchtitan_like import snapshot

        if source := options.config or dict(split_flags(options.overrides)).get("job.config_file"):
            trust.check_file(find_config(source), to_dict(config), config.overridden, trust.SNAPSHOT)
        if environment := snapshot.pin(config):
            return _start_again(arguments, environment)
    if is_rank:
        return train_and_report(config)
    return _launch(launch, config, options)


def _start_again(arguments: Sequence[str], environment: dict[str, str]) -> int:
    """Run this command in an environment that imports the snapshot's code."""
    command = [sys.executable, "-m", "torchtitan_like", "train", *arguments]
    if sys.argv[1:] == ["train", *arguments]:  # This process is the command, so signals will come to its id.
        os.execve(sys.executable, command, environment)
    return subprocess.call(command, env=environment)


def _launch(launch: Launch, config: JobConfig | None, options: argparse.Namespace) -> int:
    """Start this host's ranks. A single process that needs no restarts trains here instead."""
    # torch reads this on import. Its warnings about a lost host are pages of C++ frames, and we say it in a line.
    with variable_set("TORCH_CPP_LOG_LEVEL", "ERROR") if launch.rendezvous else nullcontext():
        from torchtitan_like.launch.checks import complete_launch

    launch = complete_launch(launch, config)
    if not options.from_environment and os.environ.get("MAX_RESTARTS", "").strip() not in ("", "0"):
        notice("MAX_RESTARTS is read only with --from-environment, so a failure will end this job.")
    if config and launch.nproc == 1 and not launch.rendezvous and not launch.max_restarts:
        return train_and_report(config)
    from torchtitan_like.launch.launcher import launch_ranks

    try:
        arguments = [*(["--job.config_file", options.config] if options.config else []), *options.overrides]
        return launch_ranks(launch, arguments, config.training.device if config else "auto")
    except (ConfigError, RunError) as error:
        if launch.speaks:
            raise
        return 2 if isinstance(error, ConfigError) else 1


def train_and_report(config: JobConfig, trainer_cls: Any = None) -> int:
    """Train in this process, and print the outcome. An ejected file passes its own copy of `Trainer`."""
    from torchtitan_like.engine.host_memory import explaining_lack_of_memory
    from torchtitan_like.engine.stopping import exit_status, take_exit_status
    from torchtitan_like.runtime import world
    from torchtitan_like.trainer import Trainer

    is_first = world.rank() == 0
    if is_first and config.job.print_config:
        print(toml_without_secrets(config), flush=True)
    with world.left_afterwards(), explaining_lack_of_memory():
        trainer = (trainer_cls or Trainer)(config)
        trainer.train()
    take_exit_status()
    if is_first:
        _print_outcome(trainer.config, trainer.step, trainer.stop_reason, trainer.checkpointer.saved_step is not None)
    return exit_status(trainer)


def _print_outcome(config: JobConfig, step: int, stop_reason: str | None, is_saved: bool) -> None:
    if stop_reason and step < config.training.steps:
        then = "The same command continues the run" if is_saved else "Checkpoints are off, so nothing was saved"
        print(f"Stopped at step {step} of {config.training.steps} ({stop_reason}). {then}.")
    elif config.job.sample_tokens > 0 and is_saved:
        from torchtitan_like.tools.generate import sample_after_training

        if sample := sample_after_training(config):
            print(f"A sample from the trained model:\n\n{sample}\n")
    print(f"Results are in {os.path.abspath(config.job.dump_folder)}")
