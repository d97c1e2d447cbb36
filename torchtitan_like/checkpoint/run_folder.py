"""The dump folder: one live job at a time, its resolved config, and whether its run has finished."""

import errno
import fcntl
import gc
import os
import secrets
import socket
import time
import weakref
from contextlib import ExitStack, closing, suppress
from typing import IO

import tomli_w

from torchtitan_like.checkpoint import catalog
from torchtitan_like.checkpoint.ownership import require_own_folders
from torchtitan_like.checkpoint.past import past_of
from torchtitan_like.checkpoint.record import RunRecord, first_launch
from torchtitan_like.config import JobConfig, to_dict
from torchtitan_like.console import notice
from torchtitan_like.errors import ConfigError
from torchtitan_like.redact import redact
from torchtitan_like.runtime.dims import ParallelDims
from torchtitan_like.runtime.ranks import Ranks
from torchtitan_like.runtime.store import Location, StoreError

_FINISHED = "finished-at-step-"  # An empty file, so that a run without checkpoints is known to be finished.
_LOCK_PATIENCE = 2.0  # Seconds. A job that was just killed may still be dying.
_SHARING_PATIENCE = 10.0  # Seconds. A network file system may show a new file late.
_held: weakref.WeakValueDictionary[str, IO[str]] = weakref.WeakValueDictionary()


class RunFolder:
    """All ranks build it together. Only rank 0 writes to the dump folder, so hosts need not share that."""

    def __init__(self, config: JobConfig, parallel_dims: ParallelDims) -> None:
        self.location = Location.at(config.job.dump_folder)
        self._locks = ExitStack()
        try:
            with closing(Ranks(parallel_dims)) as ranks:
                ranks.first(lambda: self._lock(self.location, "job.dump_folder"))
                ranks.first(lambda: require_own_folders(config))
                _check_same_batch_size(config.training.global_batch_size, ranks)
                if config.checkpoint.enable or config.checkpoint.memory_interval:
                    root = catalog.checkpoint_root(config.job.dump_folder, config.checkpoint.folder)
                    if root.is_local and not root.is_inside(self.location):
                        ranks.first(lambda: self._lock(root, "checkpoint.folder"))
                    _check_shared(root, ranks)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._locks.close()

    def finished_step(self) -> int | None:
        steps = [name.removeprefix(_FINISHED) for name in self.location.names() if name.startswith(_FINISHED)]
        return max((int(step) for step in steps if step.isdecimal()), default=None)

    def record_start(self, config: JobConfig) -> None:
        """Called once nothing can refuse the launch any more, and only if it has steps to run."""
        tables, name = redact(to_dict(config)), self._config_file()
        here = os.path.realpath(self.location.path)
        record = past_of(config).record.with_(dump_folder=here, config=tables, config_file=name)
        record.write(self.location)
        if config.checkpoint.enable:
            record.write(catalog.checkpoint_root(config.job.dump_folder, config.checkpoint.folder))
        (self.location / name).write(tomli_w.dumps(tables).encode())
        while (step := self.finished_step()) is not None:
            (self.location / f"{_FINISHED}{step}").remove()

    def record_finish(self, step: int) -> None:
        with (self.location / f"{_FINISHED}{step}").writing():
            pass

    def _config_file(self) -> str:
        """`config.toml`, unless the user wrote that file or has edited it since."""
        record = RunRecord.read(self.location)
        is_of_release = record is None and first_launch(self.location).get("version") == 1
        last = self.location / os.path.basename((record and record.config_file) or catalog.RUN_CONFIG)
        written = tomli_w.dumps(catalog.stored_config(self.location)).encode() if record or is_of_release else None
        if last.size() and last.read() == written:
            return last.name
        if catalog.RUN_CONFIG not in self.location.names():
            return catalog.RUN_CONFIG
        file = catalog.unused_name(self.location, "config-resolved", ".toml")
        notice(f"{last} is yours and stays as it is; the resolved config goes to {file.name}.")
        return file.name

    def _lock(self, folder: Location, key: str) -> None:
        """A POSIX lock: any death releases it, forked workers do not inherit it, and it works over NFS."""
        path = os.path.realpath((folder / ".lock").path)
        if path in _held:
            gc.collect()  # A trainer that was dropped without `close` holds nothing.
        if path in _held and not _held[path].closed:  # POSIX would grant a process its own lock again.
            raise ConfigError(f"{key}: {folder} is in use by another Trainer of this process; close() that one first")
        try:
            os.makedirs(folder.path, exist_ok=True)
            file = _held[path] = self._locks.enter_context(open(path, "a+"))  # noqa: SIM115
        except OSError as error:
            raise ConfigError(f"{key}: cannot write to {folder}: {error.strerror}") from None
        if not _acquire(file, folder):
            file.seek(0)
            raise ConfigError(
                f"{key}: {folder} is in use by a live job ({file.read(200) or 'starting'}); "
                f"wait for it, stop it, or choose another {key}"
            )
        with suppress(OSError):
            file.truncate(0)
            os.write(file.fileno(), f"process {os.getpid()} on {socket.gethostname()}".encode())


def _acquire(file: IO[str], folder: Location) -> bool:
    deadline = time.monotonic() + _LOCK_PATIENCE
    while True:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                if time.monotonic() > deadline:
                    return False
                time.sleep(0.05)
                continue
            notice(f"{folder} cannot be locked ({error.strerror}), so a second job on it would not be refused.")
        return True


def _check_same_batch_size(size: int | None, ranks: Ranks) -> None:
    if ranks.anywhere([size != ranks.first(lambda: size)])[0]:
        raise ConfigError(
            "the hosts see different files of this run, and so differ on training.global_batch_size; set it"
        )


def _check_shared(root: Location, ranks: Ranks) -> None:
    """Rank 0 writes a file that every rank must be able to read."""
    probe = root / ".probe"

    def write() -> bytes:
        token = secrets.token_hex(16).encode()
        probe.write(token)
        return token

    def read(token: bytes) -> None:
        deadline = time.monotonic() + _SHARING_PATIENCE
        while probe.name not in root.names() or probe.read() != token:
            if time.monotonic() > deadline:
                raise ConfigError(
                    f"checkpoint.folder: rank {ranks.rank} on {socket.gethostname()} does not see what rank 0 wrote to "
                    f"{root}; use a folder that all hosts share, or a URL such as s3://bucket/run"
                )
            time.sleep(0.2)

    try:
        token = ranks.first(write)
        ranks.gather(lambda: read(token))
    except StoreError as error:
        raise ConfigError(f"checkpoint.folder: {error}") from None
    finally:
        if ranks.rank == 0:
            with suppress(StoreError):
                probe.remove()
