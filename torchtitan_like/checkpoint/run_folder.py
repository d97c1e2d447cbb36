"""A run's folders: one live job at a time, the record and the resolved config, and whether the run has finished."""

import errno
import fcntl
import gc
import os
import secrets
import socket
import sys
import time
import weakref
from contextlib import ExitStack, closing, suppress
from typing import IO, Any

import tomli_w

from torchtitan_like.checkpoint import catalog
from torchtitan_like.checkpoint.history import History
from torchtitan_like.checkpoint.migrate import config_file_of
from torchtitan_like.checkpoint.ownership import require_own_folders
from torchtitan_like.checkpoint.record import RunRecord
from torchtitan_like.checkpoint.stored_run import stored_run_of
from torchtitan_like.config import JobConfig, to_dict
from torchtitan_like.console import Dispensable, notice
from torchtitan_like.errors import ConfigError, RunError
from torchtitan_like.redact import redact
from torchtitan_like.runtime import live
from torchtitan_like.runtime.dims import ParallelDims
from torchtitan_like.runtime.ranks import Ranks
from torchtitan_like.runtime.retry import RetryBudget, first_line, is_transient
from torchtitan_like.runtime.store import Location, StoreError

_FINISHED = "finished-at-step-"  # An empty file, so that a run without checkpoints is known to be finished.
_LOCK_TIMEOUT = 2.0  # Seconds. A job that was just killed may still be dying.
_SHARING_TIMEOUT = 10.0  # Seconds. A network file system may show a new file late.
_lock_files: weakref.WeakValueDictionary[str, IO[str]] = weakref.WeakValueDictionary()


class RunFolder:
    """Claims and tends a run's folders. All ranks build it together, but only rank 0 writes to the dump folder."""

    def __init__(self, config: JobConfig, parallel_dims: ParallelDims) -> None:
        self.location = Location.at(config.job.dump_folder)
        self._root = catalog.checkpoint_root(config.job.dump_folder, config.checkpoint.folder)
        self._saves = config.checkpoint.enable
        self._locks = ExitStack()
        # On rank 0:
        self._status_writer: live.StatusWriter | None = None
        self._history: History | None = None
        self._record: RunRecord | None = None  # This launch's, once it trains.
        self._last_launch: RunRecord | None = None  # The one before it, as the checkpoint folder has it.
        try:
            with closing(Ranks(parallel_dims)) as ranks:
                process = live.RankProcessId(rank=ranks.rank, host=socket.gethostname(), pid=os.getpid())
                processes = ranks.gather(lambda: process)
                ranks.first(lambda: self._claim(config, processes))
                _check_same_batch_size(config.training.global_batch_size, ranks)
                if config.checkpoint.enable or config.checkpoint.memory_interval:
                    _check_shared(self._root, ranks)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        writer, self._status_writer = self._status_writer, None
        if writer and self._record:
            if writer.status.state == "running":
                writer.status.state = "failed"
                writer.status.reason = redact(first_line(error)) if (error := sys.exception()) else None
            with suppress(RunError), RetryBudget(0).applied():
                self.before_save()
        if writer:
            writer.close()
        self._locks.close()

    def finished_step(self) -> int | None:
        return finished_step(self.location)

    def fetch_history(self) -> None:
        """Fetch the logs from the checkpoint folder, on rank 0, if the latest launch ran on another machine."""
        shared, local = RunRecord.read(self._root), RunRecord.read(self.location)
        if not (self._history and shared):
            return
        has_latest = local and (local.launch == shared.launch or local.launch_number > shared.launch_number)
        if local and local.id == shared.id and has_latest:
            return
        unfetched = (local or shared.with_(config_file=None)).with_(id=shared.id, launch="", launch_number=0)
        unfetched.write(self.location)  # After a kill, the folder still belongs to the run, and is fetched again.
        self._history.fetch()
        unfetched.with_(launch=shared.launch, launch_number=shared.launch_number).write(self.location)

    def record_start(self, config: JobConfig) -> None:
        """Write the record and the config, on rank 0, once nothing can refuse the launch any more."""
        assert self._status_writer
        tables, name = redact(to_dict(config)), self._config_file()
        earlier = [each.launch_number for each in (RunRecord.read(self.location), self._last_launch) if each]
        self._record = stored_run_of(config).record.with_(
            launch=self._status_writer.status.launch,
            launch_number=max(earlier, default=0) + 1,
            dump_folder=os.path.realpath(self.location.path),
            config=tables,
            config_file=name,
        )
        self._record.write(self.location)
        (self.location / name).write(tomli_w.dumps(tables).encode())
        while (step := self.finished_step()) is not None:
            (self.location / f"{_FINISHED}{step}").remove()
        if self._saves:
            self._record.write(self._root)
        self._status_writer.begin()

    def record_finish(self, step: int) -> None:
        with (self.location / f"{_FINISHED}{step}").writing():
            pass

    def before_save(self) -> None:
        """Store the record and the logs, on rank 0.

        Raise if another job has taken this one for dead and replaced it.
        """
        if self._record and self._history:
            latest = RunRecord.read(self._root)
            if latest and latest.launch not in (self._record.launch, self._last_launch and self._last_launch.launch):
                raise RunError(f"another job has taken over {self._root}, from {latest.dump_folder}; this one ends")
            if latest != self._record:
                self._record.write(self._root)
            with Dispensable("Storing the logs with the checkpoints"):
                self._history.store()

    def report(self, step: int, tokens: int, **fields: Any) -> None:
        """Note the progress that `status` shows."""
        if self._status_writer:
            self._status_writer.note_step(step, tokens, **fields)

    def report_end(self, **fields: Any) -> None:
        if self._status_writer:
            vars(self._status_writer.status).update(fields)

    def take_requests(self) -> set[str]:
        """Return the requests that have arrived since the last call. Only rank 0 gets any."""
        return self._status_writer.take_requests() if self._status_writer else set()

    def _claim(self, config: JobConfig, processes: list[live.RankProcessId]) -> None:
        """Lock the folders, check that they are this run's, and begin to report its status. Rank 0 calls this."""
        root, folders = self._root, [self.location]
        self._lock(self.location, "job.dump_folder")
        if self._saves or config.checkpoint.memory_interval:
            # Also inside the dump folder, since another job may name it by its whole path.
            is_locked = root.is_local and (self.location.is_inside(root) or self._lock(root, "checkpoint.folder"))
            if not is_locked and (other := live.live_job(root)):
                raise live.in_use(root, "checkpoint.folder", other)
        require_own_folders(config)
        if self._saves and not root.is_inside(self.location):
            self._history, self._last_launch = History(config, root), RunRecord.read(root)
            folders.append(root)
        accepted = {"save": self._saves, "validate": config.validation.enable, "stop": True}
        resumed = stored_run_of(config).resumed
        status = live.Status(
            step=resumed.step if resumed else 0,
            steps=config.training.steps,
            ranks=processes,
            accepts=[kind for kind, is_possible in accepted.items() if is_possible],
        )
        self._status_writer = live.StatusWriter(folders, status)
        weakref.finalize(self, self._status_writer.close)
        self._status_writer.start()

    def _config_file(self) -> str:
        """Choose the name for the resolved config: `config.toml`, unless the user wrote or edited that file."""
        name = config_file_of(self.location)
        last = self.location / os.path.basename(name or catalog.RUN_CONFIG)
        if name and last.size() and last.read() == tomli_w.dumps(catalog.stored_config(self.location)).encode():
            return last.name
        if catalog.RUN_CONFIG not in self.location.names():
            return catalog.RUN_CONFIG
        file = catalog.unused_name(self.location, "config-resolved", ".toml")
        notice(f"{last} is yours and stays as it is; the resolved config goes to {file.name}.")
        return file.name

    def _lock(self, folder: Location, key: str) -> bool:
        """Lock a folder, and tell whether its file system has locks.

        A POSIX lock ends with its process, and forked data workers do not inherit it.
        """
        path = os.path.realpath((folder / ".lock").path)
        if path in _lock_files:
            gc.collect()  # A trainer that was dropped without `close` holds nothing.
        if path in _lock_files and not _lock_files[path].closed:  # POSIX would grant a process its own lock again.
            raise ConfigError(f"{key}: {folder} is in use by another Trainer of this process; close() that one first")
        try:
            os.makedirs(folder.path, exist_ok=True)
            file = _lock_files[path] = self._locks.enter_context(open(path, "a+"))  # noqa: SIM115
        except OSError as error:
            raise ConfigError(f"{key}: cannot write to {folder}: {error.strerror}") from None
        deadline = time.monotonic() + _LOCK_TIMEOUT
        while True:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return True
            except OSError as error:
                if error.errno not in (errno.EACCES, errno.EAGAIN):
                    break
            if time.monotonic() > deadline:
                raise live.in_use(folder, key, live.read_status(folder / live.LIVE))
            time.sleep(0.05)
        if other := live.live_job(folder):
            raise live.in_use(folder, key, other)
        return False


def finished_step(dump_folder: Location) -> int | None:
    steps = [name.removeprefix(_FINISHED) for name in dump_folder.names() if name.startswith(_FINISHED)]
    return max((int(step) for step in steps if step.isdecimal()), default=None)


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
        deadline = time.monotonic() + _SHARING_TIMEOUT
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
        is_outage = root.is_remote and is_transient(error)
        raise (StoreError if is_outage else ConfigError)(f"checkpoint.folder: {error}") from None
    finally:
        if ranks.rank == 0:
            with suppress(StoreError):
                probe.remove()
