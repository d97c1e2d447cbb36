"""The token store. A shard is a folder for one large file or several small ones, and never changes once finished.

`tokens` holds the ids, unless they are read in place, and for chats `trained` holds whether each is a label. For each
document, `ends` holds where it ends, `hashes` the CRC-32 of its content, and `lines` where it starts in its file.
`shard.json` is written last, and marks the shard as finished.
"""

import json
import os
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

import numpy as np

from torchtitan_like.errors import ConfigError

VERSION = 1
_COLUMNS = {"ends": "<i8", "hashes": "<u4", "lines": "<i8"}


@dataclass
class Part:
    """What one of the user's files added to a shard."""

    path: str
    tokens: int = 0
    documents: int = 0
    checksum: int = 0
    """The CRC-32 of its tokens."""
    skipped: int = 0
    examples: list[str] = field(default_factory=list)
    """The first few reasons for a skip."""
    untrainable: int = 0
    """Chats that were left out because they have nothing to learn."""
    first_untrainable: int = 0


@dataclass
class Shard:
    folder: Path
    parts: list[Part]
    dtype: str
    max_id: int = 0
    tokens_path: str = "tokens"
    """Inside the folder, or absolute for tokens that are read in place."""
    offset: int = 0
    indexed: bool = False
    """Whether ready-made tokens came with their own record of where documents end."""
    masked: bool = False
    """Whether it has `trained`."""

    @classmethod
    def open(cls, folder: Path) -> Self | None:
        """The finished shard in a folder, if there is one. A damaged one counts as none, and is prepared again."""
        try:
            fields = json.loads((folder / "shard.json").read_text())
            if (version := fields.pop("version")) <= VERSION:
                shard = cls(folder, [Part(**part) for part in fields.pop("parts")], **fields)
                return shard if shard._is_whole() else None
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return None
        raise ConfigError(f"{folder} has format {version}, and this version reads {VERSION}; upgrade, or delete it")

    def _is_whole(self) -> bool:
        tokens, documents = sum(part.tokens for part in self.parts), sum(part.documents for part in self.parts)
        sizes = {name: documents * np.dtype(dtype).itemsize for name, dtype in _COLUMNS.items()}
        sizes[self.tokens_path] = self.offset + tokens * np.dtype(self.dtype).itemsize
        sizes |= {"trained": tokens} if self.masked else {}
        return all(os.path.getsize(self.folder / name) == size for name, size in sizes.items())

    def tokens(self) -> np.ndarray:
        return _mapped(self.folder, self.tokens_path, self.dtype, self.offset)

    def trained(self) -> np.ndarray:
        return _mapped(self.folder, "trained", "?", 0)

    def column(self, name: str) -> np.ndarray:
        return _mapped(self.folder, name, _COLUMNS[name], 0)


@lru_cache(maxsize=256)  # Each map holds a file descriptor, and a corpus may have thousands of shards.
def _mapped(folder: Path, name: str, dtype: str, offset: int) -> np.ndarray:
    if os.path.getsize(folder / name) <= offset:
        return np.empty(0, dtype)
    return np.asarray(np.memmap(folder / name, dtype, "r", offset))


class ShardWriter:
    """Appends to a shard. The caller holds the shard's lock."""

    def __init__(self, shard: Shard, in_place: bool) -> None:
        self.shard, self.position = shard, 0
        names = [*_COLUMNS, *["tokens"] * (not in_place), *["trained"] * shard.masked]
        self._files = {name: (shard.folder / name).open("wb") for name in names}

    def add(
        self, part: Part, tokens: np.ndarray, trained: np.ndarray | None, **documents: Sequence[int] | np.ndarray
    ) -> None:
        """Add tokens of a part, and the documents that end among them, with `ends` counted from their start."""
        if "tokens" in self._files:
            self._files["tokens"].write(tokens.data)
        if trained is not None:
            self._files["trained"].write(trained.data)
            part.checksum = zlib.crc32(trained.data, part.checksum)
        documents["ends"] = np.asarray(documents["ends"], np.int64) + self.position
        for name, dtype in _COLUMNS.items():
            self._files[name].write(np.asarray(documents[name], dtype).data)
        part.tokens += len(tokens)
        part.documents += len(documents["ends"])
        part.checksum = zlib.crc32(tokens.data, part.checksum)
        self.position += len(tokens)
        self.shard.max_id = max(self.shard.max_id, int(tokens.max(initial=0)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: Any) -> None:
        for file in self._files.values():
            with file:
                file.flush()
                os.fsync(file.fileno())  # Or a power cut could leave the mark without the data.
        if error is None:
            fields = {"version": VERSION, **asdict(self.shard)}
            partial = fields.pop("folder") / "shard.partial"
            partial.write_text(json.dumps(fields))
            partial.replace(partial.with_suffix(".json"))
