"""Getting a source's shards into the cache. Ranks and jobs share the work through file locks alone."""

import os
import shutil
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from torchtitan_like.console import is_speaker, notice
from torchtitan_like.data.encoding.tokenizer import digest
from torchtitan_like.data.listing.files import DataFile, has_changed, is_remote
from torchtitan_like.data.ordering.order import permute
from torchtitan_like.data.preparing.convert import (
    Advance,
    file_pieces,
    store_ids,
    tokenise,
    tokenise_chats,
)
from torchtitan_like.data.preparing.findings import inspected
from torchtitan_like.data.preparing.recipe import Recipe
from torchtitan_like.data.preparing.scan import Scanner
from torchtitan_like.data.preparing.store import VERSION, Shard, make_shard_folder, shard_folder
from torchtitan_like.data.reading.unpacking import RecordFaults
from torchtitan_like.data.waiting import wait_until
from torchtitan_like.errors import ConfigError
from torchtitan_like.redact import redact
from torchtitan_like.runtime import world
from torchtitan_like.seeding import derive_seed

SMALL_FILE_BYTES = 2**20
FEW_FILES = 64
BUNDLE_BYTES = 2**22


@dataclass
class Unit:
    """The files of one shard: the work that one rank takes at a time, and the most that a kill can waste."""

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
    """(shard, number of a part) for each file that the source takes, sorted by path.

    `max_tokens` takes files in the order that `seed` gives, or without a seed in the order of their paths.
    """
    limit = recipe.source.max_tokens
    if limit and seed is not None:
        key = derive_seed(seed, "files")
        files = [files[permute(place, len(files), key)] for place in range(len(files))]
    units = [Unit.of(group, recipe, cache) for group in _groups(files, recipe)]
    with explaining_disk_errors(name, cache):
        while (missing := [unit for unit in _wanted(units, limit, recipe) if unit.shard is None]) and not only_cached:
            _finish(name, missing, recipe)

    taken, tokens = [], 0
    for shard in (unit.shard for unit in units if unit.shard):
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
    """Among many files, neighbouring small ones share a shard, so that the source opens quickly."""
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


def _wanted(units: list[Unit], limit: int | None, recipe: Recipe) -> Iterator[Unit]:
    """The first units that should reach the limit, with a guess for the tokens of those not yet finished."""
    tokens, seen_tokens, seen_bytes = 0.0, 4, 1  # The first guess is high, so that it prepares too little.
    for unit in units:
        if limit is not None and tokens >= limit:
            return
        unit.shard = unit.shard or _usable_shard(unit, recipe)
        yield unit
        if unit.shard:
            count = sum(part.tokens for part in unit.shard.parts)
            tokens, seen_tokens, seen_bytes = tokens + count, seen_tokens + count, seen_bytes + unit.size
        else:
            tokens += unit.size * seen_tokens / seen_bytes if unit.size else limit or 0


def _usable_shard(unit: Unit, recipe: Recipe, just_checked: bool = False) -> Shard | None:
    if (shard := Shard.open(unit.folder)) is None:
        return None
    if (
        shard.is_adopted
        and any(part.skipped for part in shard.parts)
        and not (recipe.by_first_rules or unit.folder.suffix)
    ):
        unit.folder = unit.folder.with_suffix(".anew")  # What was skipped then may be readable, but its runs need it.
        return _usable_shard(unit, recipe)
    if not (shard.is_trusted or just_checked) and os.access(unit.folder, os.W_OK):
        return None
    if not shard.has_sums:
        notice(f"{unit.folder} has no checksums and cannot be written to, so it is read unchecked.")
    if not recipe.skip_errors:  # Another job may have prepared it with skipping on.
        for part in (part for part in shard.parts if part.skipped):
            raise ConfigError(f"{part.examples[0]}; mend it, or {RecordFaults.how_to_skip}")
    shard.files = unit.files
    shard.mend = partial(_mend, unit.files, replace(recipe))
    return shard


def _finish(name: str, units: list[Unit], recipe: Recipe) -> None:
    """Prepare each unit that no other process is at, and then wait for the others, one at a time."""
    verb = "checking" if all((unit.folder / "shard.json").exists() for unit in units) else "preparing"
    size, first = sum(unit.size for unit in units), world.rank() * len(units) // world.size()
    with progress_bar(f"{verb} {name}", size) as advance, Scanner(size) as scanner:
        for unit in [unit for unit in units[first:] + units[:first] if not _try(unit, recipe, advance, scanner)]:
            wait_until(partial(_try, unit, recipe, advance, scanner))


def finish_one(unit: Unit, recipe: Recipe, wait: bool) -> None:
    """Prepare a unit without a progress bar. If another process is at it, wait for that, or leave it unfinished."""
    wait_until(lambda: _try(unit, recipe, lambda _: None, None) or not wait)


def _try(unit: Unit, recipe: Recipe, advance: Advance, scanner: Scanner | None) -> bool:
    unit.shard = _usable_shard(unit, recipe)
    if unit.shard:
        advance(unit.size)
        return True
    if not (unit.folder / "shard.json").exists():  # One that is only to be checked keeps its permissions.
        make_shard_folder(unit.folder, [file.path for file in unit.files])
    try:
        lock = FileLock(unit.folder / "lock").acquire(blocking=False)  # The system frees it when its holder dies.
    except Timeout:
        return False
    with lock:
        if (shard := Shard.open(unit.folder)) and (shard.is_trusted or _check_again(shard, unit.files, recipe)):
            advance(unit.size)
        else:
            if (unit.folder / "shard.json").exists():
                _tell(f"{unit.folder} is damaged, so {unit.files[0].path} is prepared again.")
                (unit.folder / "shard.json").unlink()
            for path in (file.path for file in unit.files if has_changed(file)):
                raise ConfigError(f"{path} has changed since the run began; put it back, or start a new run")
            _make(unit.files, unit.folder, recipe, advance, scanner)
    unit.shard = _usable_shard(unit, recipe, just_checked=True)
    return unit.shard is not None or (unit.folder / "shard.json").exists()  # Another job may have evicted it.


def _make(files: list[DataFile], folder: Path, recipe: Recipe, advance: Advance, scanner: Scanner | None) -> None:
    if recipe.holds_tokens(files[0]):
        from torchtitan_like.data.preparing.in_place import index_tokens

        index_tokens(files[0], folder, recipe, advance, scanner)
    elif recipe.with_images:
        from torchtitan_like.data.images.prepare import store_with_images

        store_with_images(files, folder, recipe, advance)
    else:
        {"text": tokenise, "chat": tokenise_chats, "ids": store_ids}[recipe.kind](files, folder, recipe, advance)


def _check_again(shard: Shard, files: list[DataFile], recipe: Recipe) -> bool:
    """For a shard that was written to or copied, or that was made without checksums and findings."""
    is_text = recipe.kind == "text" and not recipe.holds_tokens(files[0])
    if not (shard.has_sums or is_text or recipe.by_first_rules or recipe.holds_tokens(files[0])):
        return False  # The findings of chats come only from making them.
    if not shard.is_intact():
        return False
    if is_text and recipe.encoder and not shard.has_sums and not recipe.source.parse_special_tokens:
        for file, part in zip(files, shard.parts, strict=True):
            if not is_remote(file.path) and not recipe.by_first_rules:
                faults = RecordFaults(file.path, skip=True)
                pieces = file_pieces(file, recipe, faults, shard.folder / "download", lambda _: None)
                deque(inspected(pieces, recipe.encoder, faults), maxlen=0)
                part.findings = faults.findings
    shard.seal()
    return True


def _mend(files: list[DataFile], recipe: Recipe, shard: Shard, damaged: Path) -> None:
    """During a run, only the very tokens that it began with may take the place of damaged ones."""

    def is_the_same(other: Shard | None) -> bool:
        contents = [
            [(part.tokens, part.documents, part.checksum) for part in each.parts] for each in (shard, other or shard)
        ]
        return other is not None and contents[0] == contents[1]

    changed = next((file.path for file in files if has_changed(file)), None)
    problem = f"{changed or files[0].path} has changed since the run began; put it back, or start a new run"
    if changed == str(damaged):
        raise ConfigError(problem)
    again = shard.folder / "again"
    try:
        make_shard_folder(shard.folder, [file.path for file in files])
        with FileLock(shard.folder / "lock"):
            if is_the_same(stored := Shard.open(shard.folder)) and stored and stored.has_sums and stored.is_intact():
                return  # Another rank has mended it.
            _tell(f"{damaged} differs from its checksums, so {files[0].path} is read again.")
            shutil.rmtree(again, ignore_errors=True)
            again.mkdir()
            _make(files, again, recipe, lambda _: None, None)
            if not is_the_same(Shard.open(again)):
                raise ConfigError(problem)
            for path in sorted(again.iterdir(), key=lambda path: path.suffix):  # The marks come last.
                path.replace(shard.folder / path.name)
            again.rmdir()
            os.utime(shard.folder / "checks.json")
    except OSError as error:
        raise ConfigError(f"{damaged} is damaged, and cannot be made again: {error}") from None


def _tell(text: str) -> None:
    """On whichever rank found it."""
    print(redact(text), file=sys.stderr, flush=True)


@contextmanager
def progress_bar(title: str, total: int) -> Iterator[Advance]:
    """Progress in bytes: a bar on a terminal, and a line every ten seconds elsewhere."""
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
