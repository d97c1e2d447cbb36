"""Making a shard again while a run reads it, because it is damaged or was evicted."""

import os
import shutil
from pathlib import Path

from filelock import FileLock

from torchtitan_like.data.listing.files import has_changed
from torchtitan_like.data.preparing.prepare import make_shard, print_here
from torchtitan_like.data.preparing.store import Shard, make_shard_folder
from torchtitan_like.errors import ConfigError


def repair(shard: Shard, damaged: Path) -> None:
    """Make a shard again. Only the very tokens that the run began with may replace the damaged ones."""
    files, again = list(shard.files), shard.folder / "again"
    if shard.recipe is None:
        raise ConfigError(f"{damaged} is damaged; delete {shard.folder}")
    changed = next((file.path for file in files if has_changed(file)), None)
    problem = f"{changed or files[0].path} has changed since the run began; put it back, or start a new run"
    if changed == str(damaged):
        raise ConfigError(problem)
    try:
        make_shard_folder(shard.folder, [file.path for file in files])
        with FileLock(shard.folder / "lock"):
            stored = Shard.open(shard.folder)
            if stored and _contents(stored) == _contents(shard) and stored.is_intact():
                return  # Another rank has repaired it.
            print_here(f"{damaged} differs from its checksums, so {files[0].path} is read again.")
            shutil.rmtree(again, ignore_errors=True)
            again.mkdir()
            make_shard(files, again, shard.recipe, lambda _: None, None)
            if not (made := Shard.open(again)) or _contents(made) != _contents(shard):
                raise ConfigError(problem)
            for path in sorted(again.iterdir(), key=lambda path: path.suffix):  # The JSON files come last.
                path.replace(shard.folder / path.name)
            again.rmdir()
            os.utime(shard.folder / "checks.json")
    except OSError as error:
        raise ConfigError(f"{damaged} is damaged, and cannot be made again: {error}") from None


def _contents(shard: Shard) -> list[tuple[int, int, int]]:
    return [(part.tokens, part.documents, part.checksum) for part in shard.parts]
