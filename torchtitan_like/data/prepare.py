"""Getting a source's shards into the cache. Ranks and jobs share the work through file locks alone."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from torchtitan_like.console import is_speaker, notice
from torchtitan_like.data.convert import Advance, Recipe, index_tokens, tokenise, tokenise_chats
from torchtitan_like.data.files import DataFile
from torchtitan_like.data.order import permute
from torchtitan_like.data.store import VERSION, Shard
from torchtitan_like.data.tokenizer import digest
from torchtitan_like.data.unpacking import Faults
from torchtitan_like.errors import ConfigError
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

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)


def prepare(name: str, files: list[DataFile], recipe: Recipe, cache: Path, seed: int | None) -> list[tuple[Shard, int]]:
    """(shard, number of a part) for each file that the source takes, sorted by path.

    `max_tokens` takes files in the order that `seed` gives, or without a seed in the order of their paths.
    """
    limit = recipe.source.max_tokens
    if limit and seed is not None:
        key = derive_seed(seed, "files")
        files = [files[permute(place, len(files), key)] for place in range(len(files))]
    units = [Unit(group, cache / digest(VERSION, group, recipe.identity(group[0]))) for group in _groups(files, recipe)]
    try:
        while missing := [unit for unit in _wanted(units, limit, recipe) if unit.shard is None]:
            _finish(name, missing, recipe)
    except OSError as error:
        fix = (
            "; set data.cache_folder to a folder with room"
            if str(error.filename or cache).startswith(str(cache))
            else ""
        )
        raise ConfigError(f"cannot prepare {name}: {error.filename or cache}: {error.strerror or error}{fix}") from None

    taken, tokens = [], 0
    for shard in (unit.shard for unit in units if unit.shard):
        for number, part in enumerate(shard.parts):
            if limit is None or tokens < limit:
                taken.append((shard, number))
                tokens += part.tokens
    return sorted(taken, key=lambda entry: entry[0].parts[entry[1]].path)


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


def _usable_shard(unit: Unit, recipe: Recipe) -> Shard | None:
    shard = Shard.open(unit.folder)
    if shard and not recipe.skip_errors:  # Another job may have prepared it with skipping on.
        for part in (part for part in shard.parts if part.skipped):
            raise ConfigError(f"{part.examples[0]}; mend it, or {Faults.how_to_skip}")
    return shard


def _finish(name: str, units: list[Unit], recipe: Recipe) -> None:
    """Prepare each unit that no other process is at, until all are finished."""
    with progress_bar(f"preparing {name}", sum(unit.size for unit in units)) as advance:
        while units := [unit for unit in units if not _try(unit, recipe, advance)]:
            time.sleep(0.1)


def _try(unit: Unit, recipe: Recipe, advance: Advance) -> bool:
    unit.folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(unit.folder / "lock").acquire(blocking=False)  # The system frees it when its holder dies.
    except Timeout:
        return False
    with lock:
        if Shard.open(unit.folder):
            advance(unit.size)
        else:
            (unit.folder / "shard.json").unlink(missing_ok=True)
            if recipe.holds_tokens(unit.files[0]):
                index_tokens(unit.files[0], unit.folder, recipe, advance)
            elif recipe.source.format == "chat":
                tokenise_chats(unit.files, unit.folder, recipe, advance)
            else:
                tokenise(unit.files, unit.folder, recipe, advance)
    unit.shard = _usable_shard(unit, recipe)
    return True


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
