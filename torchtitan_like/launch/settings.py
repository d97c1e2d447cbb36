"""What to start, and on which hosts. Imports no torch."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from torchtitan_like.errors import ConfigError

TRAIN_MODULE = "torchtitan_like.train"
MAX_COUNT = 10**6


@dataclass(frozen=True)
class Rendezvous:
    """Where the launchers of several hosts meet."""

    host: str
    port: int
    run_id: str
    local_address: str | None = None
    options: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Launch:
    nproc: int | None = 1
    """Ranks on each host. None: one for each GPU, or one in all without GPUs."""
    hosts: range = range(1, 2)
    """The numbers of hosts on which the job may run."""
    max_restarts: int = 0
    rendezvous: Rendezvous | None = None
    train_file: str = TRAIN_MODULE
    dry_run: bool = False
    speaks: bool = True
    """Whether to print failures. Slurm joins the output of all hosts, so there only the first does."""


def refuse_unread_job(environment: Mapping[str, str]) -> None:
    """Refuse Kubeflow's variables without `--from-environment`, where each pod would train the run alone."""
    hosts = environment.get("PET_NNODES", "").strip()
    if hosts not in ("", "1", "1:1") and "WORLD_SIZE" not in environment:
        raise ConfigError(f"PET_NNODES={hosts} is read only with --from-environment; add that, or unset the variable")


def parse_count(name: str, text: str, least: int = 1, most: int = MAX_COUNT) -> int:
    if not re.fullmatch("[0-9]{1,9}", text) or not least <= int(text) <= most:
        raise ConfigError(f"{name}: {text[:50]!r} is not a whole number from {least} to {most}")
    return int(text)


@contextmanager
def variable_set(name: str, value: str) -> Iterator[None]:
    """Give an environment variable a value for a while, unless it has one."""
    was_set = name in os.environ
    os.environ.setdefault(name, value)
    try:
        yield
    finally:
        if not was_set:
            os.environ.pop(name, None)
