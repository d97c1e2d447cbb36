"""Getting a source's shards into the cache. Ranks and jobs share the work through file locks alone."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Self

from filelock import FileLock, Timeout

from torchtitan_like.console import is_speaker, notice
from torchtitan_like.data.cache import digest, wait_until
from torchtitan_like.data.listing.files import DataFile, has_changed
from torchtitan_like.data.ordering.order import permute
from torchtitan_like.data.preparing.recipe import Recipe
from torchtitan_like.data.preparing.store import VERSION, Shard, make_shard_folder, shard_folder
from torchtitan_like.data.reading.unpacking import RecordFaults
from torchtitan_like.errors import ConfigError
from torchtitan_like.redact import redact
from torchtitan_like.runtime import world
from torchtitan_like.seeding import derive_seed

if TYPE_CHECKING:
    from torchtitan_like.data.preparing.scan import Scanner

SMALL_FILE_BYTES = 2**20
FEW_FILES = 64
BUNDLE_BYTES = 2**22
Advance = Callable[[int], None]
"""It is told how many more bytes of input are done."""


@dataclass
class ShardJob:
    """The files of one shard. A rank takes one job at a time, and a kill wastes no more than that."""

    files: list[DataFile]
    folder: Path
    shard: Shard | None = None

    @classmethod
    def of(cls, files: list[DataFile], recipe: Recipe, cache: Path) -> Self:
        identities = {repr(each): each for each in map(recipe.identity, files)}
        return cls(files, shard_folder(cache, digest(VERSION, files, *identities.values())))

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)


def prepare(
    name: str, files: list[DataFile], recipe: Recipe, cache: Path, seed: int | None, only_cached: bool = False
) -> list[tuple[Shard, int]]:
    """Return (shard, number of a part) for each file that the source takes, sorted by path.

    `max_tokens` takes files in the order that `seed` gives, or without a seed in the order of their paths.
    """
    limit = recipe.source.max_tokens
    if limit and seed is not None:
        key = derive_seed(seed, "files")
        files = [files[permute(place, len(files), key)] for place in range(len(files))]
    jobs = [ShardJob.of(group, recipe, cache) for group in _groups(files, recipe)]
    with explaining_disk_errors(name, cache):
        while (missing := [job for job in _wanted(jobs, limit, recipe) if job.shard is None]) and not only_cached:
            _finish(name, missing, recipe)

    taken, tokens = [], 0
    for shard in (job.shard for job in jobs if job.shard):
        for number, part in enumerate(shard.parts):
            if limit is None or tokens < limit:
                taken.append((shard, number))
                tokens += part.tokens
    return sorted(taken, key=lambda entry: entry[0].parts[entry[1]].path)


@contextmanager
def explaining_disk_errors(name: str, cache: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        place = str(error.filename or cache)
        fix = "; set data.cache_folder to a folder with room" if place.startswith(str(cache)) else ""
        raise ConfigError(f"cannot prepare {name}: {place}: {error.strerror or error}{fix}") from None


def _groups(files: list[DataFile], recipe: Recipe) -> Iterator[list[DataFile]]:
    """Give the files of each shard. Among many, small neighbours share one, so that the source opens quickly."""
    bundle: list[DataFile] = []
    size = 0
    for file in files:
        alone = file.size >= SMALL_FILE_BYTES or len(files) <= FEW_FILES or recipe.holds_tokens(file)
        if bundle and (alone or size >= BUNDLE_BYTES):
            yield bundle
            bundle, size = [], 0
        if alone:
            yield [file]
        else:
            bundle.append(file)
            size += file.size
    if bundle:
        yield bundle


def _wanted(jobs: list[ShardJob], limit: int | None, recipe: Recipe) -> Iterator[ShardJob]:
    """Give the first shards that should reach the limit, with a guess for the tokens of those not yet finished."""
    tokens, seen_tokens, seen_bytes = 0.0, 4, 1  # The first guess is high, so that it prepares too little.
    for job in jobs:
        if limit is not None and tokens >= limit:
            return
        job.shard = job.shard or _usable_shard(job, recipe)
        yield job
        if job.shard:
            count = sum(part.tokens for part in job.shard.parts)
            tokens, seen_tokens, seen_bytes = tokens + count, seen_tokens + count, seen_bytes + job.size
        else:
            tokens += job.size * seen_tokens / seen_bytes if job.size else limit or 0


def _usable_shard(job: ShardJob, recipe: Recipe, just_checked: bool = False) -> Shard | None:
    """Return the finished shard, unless it is missing or has to be checked first."""
    shard = Shard.open(job.folder)
    if shard and shard.needs_migration:
        from torchtitan_like.data.migration.shards import adopted

        shard = adopted(job, shard, recipe)
    if shard is None or (not (shard.is_trusted or just_checked) and os.access(job.folder, os.W_OK)):
        return None
    broken = next((part for part in shard.parts if part.skipped), None)
    if broken and not recipe.skip_errors:  # Another job may have prepared it with skipping on.
        raise ConfigError(f"{broken.examples[0]}; mend it, or {RecordFaults.how_to_skip}")
    shard.files, shard.recipe = job.files, recipe
    return shard


def _finish(name: str, jobs: list[ShardJob], recipe: Recipe) -> None:
    """Prepare each job that no other process is at, and then wait for the others, one at a time."""
    verb = "checking" if all((job.folder / "shard.json").exists() for job in jobs) else "preparing"
    size, first = sum(job.size for job in jobs), world.rank() * len(jobs) // world.size()
    scanning: AbstractContextManager[Scanner | None] = nullcontext()
    if any(recipe.holds_tokens(job.files[0]) for job in jobs):
        from torchtitan_like.data.preparing import scan

        scanning = scan.Scanner(size)
    with progress_bar(f"{verb} {name}", size) as advance, scanning as scanner:
        for job in [job for job in jobs[first:] + jobs[:first] if not _try(job, recipe, advance, scanner)]:
            wait_until(partial(_try, job, recipe, advance, scanner))


def finish_one(job: ShardJob, recipe: Recipe, wait: bool) -> None:
    """Prepare a job without a progress bar. If another process is at it, wait for that, or leave it unfinished."""
    wait_until(lambda: _try(job, recipe, lambda _: None, None) or not wait)


def _try(job: ShardJob, recipe: Recipe, advance: Advance, scanner: "Scanner | None") -> bool:
    job.shard = _usable_shard(job, recipe)
    if job.shard:
        advance(job.size)
        return True
    if not (job.folder / "shard.json").exists():  # One that is only to be checked keeps its permissions.
        make_shard_folder(job.folder, [file.path for file in job.files])
    try:
        lock = FileLock(job.folder / "lock").acquire(blocking=False)  # The system frees it when its holder dies.
    except Timeout:
        return False
    with lock:
        if (shard := Shard.open(job.folder)) and (shard.is_trusted or shard.is_intact()):
            if not shard.is_trusted:  # It was written to or copied.
                shard.seal()
            advance(job.size)
        else:
            if (job.folder / "shard.json").exists():
                print_here(f"{job.folder} is damaged, so {job.files[0].path} is prepared again.")
                (job.folder / "shard.json").unlink()
            for path in (file.path for file in job.files if has_changed(file)):
                raise ConfigError(f"{path} has changed since the run began; put it back, or start a new run")
            make_shard(job.files, job.folder, recipe, advance, scanner)
    job.shard = _usable_shard(job, recipe, just_checked=True)
    return job.shard is not None or (job.folder / "shard.json").exists()  # Another job may have evicted it.


def make_shard(
    files: list[DataFile], folder: Path, recipe: Recipe, advance: Advance, scanner: "Scanner | None"
) -> None:
    if recipe.holds_tokens(files[0]):
        from torchtitan_like.data.preparing.in_place import index_tokens

        index_tokens(files[0], folder, recipe, advance, scanner)
    elif recipe.with_images:
        from torchtitan_like.data.images.prepare import store_with_images

        store_with_images(files, folder, recipe, advance)
    elif recipe.kind == "text":
        from torchtitan_like.data.preparing.convert import tokenise

        tokenise(files, folder, recipe, advance)
    else:
        from torchtitan_like.data.preparing.examples import store_ids, tokenise_chats

        (tokenise_chats if recipe.kind == "chat" else store_ids)(files, folder, recipe, advance)


def print_here(text: str) -> None:
    """Print on this rank, since no other may know of it."""
    print(redact(text), file=sys.stderr, flush=True)


@contextmanager
def progress_bar(title: str, total: int) -> Iterator[Advance]:
    """Show progress in bytes: a bar on a terminal, and a line every ten seconds elsewhere."""
    from rich.console import Console
    from rich.filesize import decimal
    from rich.markup import escape
    from rich.progress import DownloadColumn, Progress, TransferSpeedColumn

    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), DownloadColumn(), TransferSpeedColumn())
    drawn = console.is_terminal and is_speaker()
    bar = Progress(*columns, console=console, transient=True)
    task, last_line = bar.add_task(escape(title), total=total), time.monotonic()

    def advance(size: int) -> None:
        nonlocal last_line
        bar.advance(task, size)
        if not drawn and time.monotonic() > last_line + 10:
            notice(f"{title}: {bar.tasks[0].percentage:.0f}%")
            last_line = time.monotonic()

    if drawn:
        with bar:
            yield advance
    else:
        notice(f"{title} ({decimal(total)})")
        yield advance
