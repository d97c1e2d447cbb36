"""The streamed tokens on the disk: fetching a window, making room for it, and the process that does so ahead of time.

Nothing here decides a batch. Whoever needs a window prepares what is missing of it, and a shard that is evicted while
it is in use is made again like a damaged one.
"""

from __future__ import annotations

import multiprocessing
import os
import re
import shutil
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from filelock import FileLock, Timeout

from torchtitan_like.config.faults import STOP_SIGNALS
from torchtitan_like.console import notice
from torchtitan_like.data.listing.file_names import is_remote
from torchtitan_like.data.preparing.prepare import ShardJob, explaining_disk_errors, finish_one
from torchtitan_like.data.preparing.store import Shard, close_files
from torchtitan_like.data.streaming.windows import FIRST_BYTES, Group
from torchtitan_like.errors import ConfigError
from torchtitan_like.runtime.parent import ending_with_parent

if TYPE_CHECKING:
    from torchtitan_like.data.streaming.source import StreamedSource

FILES_AT_ONCE = 8
POLL_SECONDS = 0.05
_SHARD_NAME = re.compile(r"[0-9a-f]{32}(-\d+)?(\.anew)?")
_SHARD_FILES = ("shard.json", "lock", "ends", "download", "again", "found-*")


class NoRoom(ConfigError):
    pass


class StreamCache:
    """All streamed sources of a run share it."""

    def __init__(self, folder: Path, max_gb: float | None) -> None:
        self.folder, self.max_gb = folder / "streamed", max_gb
        self._sources: list[StreamedSource] = []
        self._is_ahead = False
        self._growth: dict[str, tuple[float, float]] = {}
        """For each source, the cache's bytes for each byte of the files that were fetched last, and for each group."""

    def add(self, source: StreamedSource) -> Any:
        """Return the first and the last window that the source is using, in memory that forked processes share."""
        self._sources.append(source)
        return multiprocessing.RawArray("q", 2)

    def fetch(self, source: StreamedSource, groups: Sequence[Group]) -> list[Shard]:
        jobs = self._jobs(source, groups)
        with explaining_disk_errors(source.name, self.folder):
            self._make_room(source, groups)
            size = sum(job.size for job in jobs if not (job.folder / "shard.json").exists())
            if size > FIRST_BYTES and not self._is_ahead:
                notice(f"{source.name}: waiting for {size / 1e6:,.0f} MB of its files to be fetched and tokenised")
            with ThreadPool(FILES_AT_ONCE) as pool:  # Unlike an executor's, its threads do not hold up Ctrl-C.
                for wait in (False, True):  # First the files that no other rank is at.
                    missing = [job for job in jobs if job.shard is None]
                    pool.starmap(finish_one, [(job, source.opener.recipe, wait) for job in missing], chunksize=1)
            if self.max_gb:
                self._note_growth(source, jobs)
                self._make_room(source, groups)
        return [job.shard for job in jobs if job.shard]

    def check_limit(self) -> None:
        """Refuse at the start a limit that the widest windows would not fit in."""
        if not self.max_gb:
            return
        needed = 0.0
        for source in self._sources:
            sizes, width = sorted(source.windows.sizes, reverse=True), source.config.data.stream_window
            stored = sizes[:width] * 2 + [source.windows.sizes[group] for group in source.validation_groups]
            downloads = sum(sizes[:width]) if is_remote(source.opener.files[0].path) else 0
            needed += min(self._expected(source, stored), self._expected(source, sizes)) + downloads
        if needed > self.max_gb * 1e9:
            raise self._no_room(needed)

    @contextmanager
    def fetching_ahead(self) -> Iterator[None]:
        """Fetch the next windows meanwhile, in a process, since a thread would hold up the one that trains."""
        if sys.platform != "linux" or multiprocessing.current_process().daemon:
            yield
            return
        tie = ending_with_parent(signal.SIGKILL)
        process = multiprocessing.get_context("fork").Process(target=self._fetch_ahead, args=(tie,), daemon=True)
        process.start()
        try:
            yield
        finally:
            process.kill()
            process.join()

    def _fetch_ahead(self, tie: Callable[[], None]) -> None:
        tie()
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        os.environ["TOKENIZERS_PARALLELISM"] = "false"  # Its threads were not forked, and ours use all cores.
        close_files()
        self._is_ahead = True
        done = [-1] * len(self._sources)
        while True:
            time.sleep(POLL_SECONDS)
            for place, source in enumerate(self._sources):
                first, last = source.in_use
                window = max(done[place], last) + 1
                if window > last + max(1, last - first):  # A step that takes several windows needs several ahead.
                    continue
                try:
                    self.fetch(source, source.windows.groups_of(range(last + 1, window + 1)))
                    source.clean_ahead(window)
                    done[place] = window
                except NoRoom:
                    time.sleep(10 * POLL_SECONDS)
                except Exception:  # The rank tries again when it needs the window, and reports what goes wrong.
                    done[place] = window

    def _jobs(self, source: StreamedSource, groups: Sequence[Group]) -> list[ShardJob]:
        return [ShardJob.of(list(group), source.opener.recipe, self.folder) for group in groups]

    def _note_growth(self, source: StreamedSource, jobs: Sequence[ShardJob]) -> None:
        """Measure the cache's bytes for each byte of the files, apart from the fixed size of a shard's JSON."""
        shards = [job.shard for job in jobs if job.shard]
        arrays = [array for shard in shards for array in shard.arrays.values() if array.path.parent == shard.folder]
        stored = sum(array.length * np.dtype(array.dtype).itemsize + array.sum_bytes for array in arrays)
        marks = sum(_size(job.folder, ".json") for job in jobs)
        size = sum(job.size for job in jobs)
        self._growth[source.name] = stored / size if size else 0, marks / len(jobs)

    def _expected(self, source: StreamedSource, sizes: Sequence[int]) -> float:
        """Return how many bytes groups of these sizes will take in the cache."""
        for_each_byte, for_each_group = self._growth.get(source.name, (0, 0))
        return sum(sizes) * for_each_byte + len(sizes) * for_each_group

    def _make_room(self, asking: StreamedSource, asked: Sequence[Group]) -> None:
        """Evict what was used longest ago, apart from the windows in use and the validation files."""
        if not self.max_gb:
            return
        needed: dict[Path, float] = {}
        for source in self._sources:
            groups = source.windows.groups_of(source.windows_in_use())
            groups += [source.windows.groups[number] for number in source.validation_groups]
            for job in self._jobs(source, [*groups, *(asked if source is asking else ())]):
                if (job.folder / "shard.json").exists():
                    needed[job.folder] = _size(job.folder)
                    with suppress(OSError):
                        os.utime(job.folder)
                else:
                    download = job.size if is_remote(job.files[0].path) else 0
                    needed[job.folder] = self._expected(source, [job.size]) + download
        room = self.max_gb * 1e9 - sum(needed.values())
        if room < 0:
            raise self._no_room(sum(needed.values()))
        others = [
            folder for folder in self.folder.glob("*") if folder not in needed and _SHARD_NAME.fullmatch(folder.name)
        ]
        for folder in sorted(others, key=_last_use, reverse=True):
            room -= _size(folder)
            if room < 0 and _is_shard(folder):
                with suppress(Timeout, OSError), FileLock(folder / "lock", blocking=False):
                    shutil.rmtree(folder)

    def _no_room(self, needed: float) -> NoRoom:
        return NoRoom(
            f"data.cache_max_gb = {self.max_gb:g} cannot hold two windows of each streamed source, which take about "
            f"{needed / 1e9:.2g} GB; raise it, or lower data.stream_window in a new run or a branch"
        )


def _is_shard(folder: Path) -> bool:
    """Tell whether the cache wrote a folder, since it may lie among the user's own files."""
    with suppress(OSError):
        return not folder.is_symlink() and any(any(folder.glob(name)) for name in _SHARD_FILES)
    return False


def _size(folder: Path, ending: str = "") -> int:
    with suppress(OSError):  # Another rank may be evicting it.
        return sum(entry.stat().st_size for entry in os.scandir(folder) if entry.name.endswith(ending))
    return 0


def _last_use(folder: Path) -> float:
    with suppress(OSError):
        return folder.stat().st_mtime
    return 0
