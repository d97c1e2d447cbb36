"""The token store. A shard is a folder for one large file or several small ones, and never changes once finished.

`tokens` holds the ids, unless they are read in place, and for chats `trained` holds whether each is a label. For each
document, `ends` holds where it ends, `hashes` the CRC-32 of its content, and `lines` where it starts in its file.
`shard.json` marks the shard as finished. `blocks` has the checksums of all these arrays, and `checks.json` the
findings. Its time says when all of the shard was last known to be intact.
"""

import json
import mmap
import os
import zlib
from bisect import bisect_right
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property, lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np

from torchtitan_like.data.listing.files import DataFile
from torchtitan_like.data.preparing.blocks import Array, Damaged, OpenArray, sums_of
from torchtitan_like.errors import ConfigError
from torchtitan_like.redact import redact
from torchtitan_like.runtime.cache import make_cache_folder, restrict_like
from torchtitan_like.runtime.store import Location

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
    lost_bytes: int = 0
    """How many more bytes its text has than its tokens spell, where a tokenizer normalises or drops some."""
    findings: dict[str, Any] = field(default_factory=dict)
    """As `RecordFaults` has them."""

    def __post_init__(self) -> None:
        self.path = redact(self.path) if "://" in self.path else self.path


@dataclass(eq=False)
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
    blobs: dict[str, int] = field(default_factory=dict)
    """The size of each further file of bytes, as for images."""

    def __post_init__(self) -> None:
        self.has_sums = False
        self.is_adopted = True
        """Whether it was made without checksums, as release 0.1.0 did."""
        self.is_trusted = False
        """Whether none of its files has been written to since all were checked."""
        self.files: Sequence[DataFile] = ()
        """The user's file for each part."""
        self.mend: Callable[[Shard, Path], None] | None = None
        """Makes the shard whole again, given a file that is damaged."""

    @classmethod
    def open(cls, folder: Path) -> Self | None:
        """The finished shard in a folder, if there is one. One with a file of the wrong size counts as none."""
        try:
            fields = json.loads(mark := (folder / "shard.json").read_bytes())
            if (version := fields.pop("version")) <= VERSION:
                shard = cls(folder, [Part(**part) for part in fields.pop("parts")], **fields)
                return shard if shard._is_whole(mark) else None
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return None
        raise ConfigError(f"{folder} has format {version}, and this version reads {VERSION}; upgrade, or delete it")

    @cached_property
    def arrays(self) -> dict[str, Array]:
        """In the order of their checksums."""
        tokens, documents = sum(part.tokens for part in self.parts), sum(part.documents for part in self.parts)
        arrays = {"tokens": Array(self.folder / self.tokens_path, self.dtype, self.offset, tokens)}
        arrays |= {name: Array(self.folder / name, dtype, 0, documents) for name, dtype in _COLUMNS.items()}
        arrays |= {name: Array(self.folder / name, "u1", 0, size) for name, size in self.blobs.items()}
        return arrays | ({"trained": Array(self.folder / "trained", "?", 0, tokens)} if self.masked else {})

    def _is_whole(self, mark: bytes) -> bool:
        changed = 0
        for path, dtype, offset, length in self.arrays.values():
            status = os.stat(path)
            if status.st_size != offset + length * np.dtype(dtype).itemsize:
                return False
            changed = max(changed, status.st_ctime_ns if path.parent == self.folder else 0)
        with suppress(OSError, ValueError, KeyError, TypeError):
            checks, sums = json.loads((self.folder / "checks.json").read_text()), os.stat(self.folder / "blocks")
            if checks["shard"] != zlib.crc32(mark):
                return False
            for part, findings in zip(self.parts, checks["findings"], strict=True):
                part.findings = findings
            self.has_sums = checks["version"] == VERSION and sums.st_size == sum(
                a.sum_bytes for a in self.arrays.values()
            )
            self.is_adopted = checks["adopted"]
            checked = os.stat(self.folder / "checks.json").st_mtime_ns
            self.is_trusted = self.has_sums and max(changed, sums.st_ctime_ns) <= checked
        return True

    def read(self, name: str, start: int, stop: int) -> np.ndarray:
        """A stretch of one of the arrays, checked."""
        try:
            return _opened(self, name).read(start, stop)
        except (Damaged, OSError):
            if self.mend is None:
                raise ConfigError(f"{self.arrays[name].path} is damaged; delete {self.folder}") from None
        self.mend(self, self.arrays[name].path)
        _opened.cache_clear()
        return _opened(self, name).read(start, stop)

    def documents_at(self, start: int, stop: int) -> tuple[int, list[int]]:
        """The number of the document that holds the token `start`, and where others begin before `stop`."""
        for _ in range(2):  # The search is unchecked, so its result is believed only if the checked ends bear it out.
            try:
                ends = _opened(self, "ends")
                first, last = bisect_right(view := ends.mapped.data, start), bisect_right(view, stop - 1)
                around = [0] * (not first) + ends.read(max(0, first - 1), last + 1).tolist()
                if around[0] <= start < around[1] and around[-2] < stop <= around[-1]:
                    return first, around[1:-1]
            except (Damaged, OSError, ValueError, IndexError):
                pass
            self.column("ends")  # Which mends them.
        raise ConfigError(f"{self.folder / 'ends'} is damaged; delete {self.folder}")

    def tokens(self) -> np.ndarray:
        return self.column("tokens")

    def trained(self) -> np.ndarray:
        return self.column("trained")

    def column(self, name: str) -> np.ndarray:
        return self.read(name, 0, self.arrays[name].length)

    def is_intact(self) -> bool:
        """By a pass over all of it: against its blocks' checksums, or without those, against its parts'."""
        try:
            if self.has_sums:
                return all(all(piece.size for piece in _open(self, name).pieces()) for name in self.arrays)
            return self._has_its_checksums()
        except (Damaged, OSError):
            return False

    def _has_its_checksums(self) -> bool:
        arrays = {name: OpenArray(array).mapped for name, array in self.arrays.items()}
        bounds, token, document = np.append(0, arrays["ends"]), 0, 0
        for part in self.parts:
            own, checksum = bounds[document : document + part.documents + 1].tolist(), 0
            if (own[0], own[-1]) != (token, token + part.tokens) or own != sorted(own):
                return False
            for start, stop in pairwise(own) if self.masked else [(own[0], own[-1])]:
                for name in ("trained", "tokens")[not self.masked :]:
                    checksum = zlib.crc32(arrays[name][start:stop].data, checksum)
            if checksum != part.checksum:
                return False
            token, document = token + part.tokens, document + part.documents
        return True

    def seal(self, mark: bytes | None = None, token_sums: bytes | None = None) -> None:
        """Record that the shard is intact as it stands. `mark` is what `shard.json` is about to hold."""
        if not self.has_sums:
            with (self.folder / "blocks.partial").open("wb") as sums:
                for name, array in self.arrays.items():
                    pieces = (sums_of(piece.data.cast("B"), piece.itemsize) for piece in OpenArray(array).pieces())
                    sums.writelines([token_sums] if name == "tokens" and token_sums else pieces)
            (self.folder / "blocks.partial").replace(self.folder / "blocks")
        checksum = zlib.crc32(mark or (self.folder / "shard.json").read_bytes())
        checks: dict[str, Any] = {"version": VERSION, "shard": checksum, "adopted": self.is_adopted and mark is None}
        checks |= {"findings": [part.findings for part in self.parts]}
        Location.at(self.folder / "checks.json").write(json.dumps(checks).encode())


def shard_folder(cache: Path, key: str) -> Path:
    """In a shared cache, this user gets another if the key's folder is private to another user, or unfinished."""
    folder = cache / key
    is_usable = not os.path.exists(folder) or os.access(folder, os.W_OK) or os.access(folder / "shard.json", os.R_OK)
    return folder if is_usable else cache / f"{key}-{os.geteuid()}"


def make_shard_folder(folder: Path, sources: Sequence[str]) -> None:
    """Tokens are as good as the text, so only those who can read that may read them."""
    try:
        make_cache_folder(folder.parent)
        folder.mkdir(exist_ok=True)
    except OSError as error:
        raise ConfigError(
            f"cannot make the cache folder {error.filename}: {error.strerror}; "
            "set TORCHTITAN_LIKE_CACHE or data.cache_folder to a folder that you can write to, with room"
        ) from None
    restrict_like(folder, sources)


def _open(shard: Shard, name: str) -> OpenArray:
    if not shard.has_sums or not shard.arrays["tokens"].length:
        return OpenArray(shard.arrays[name])
    before = list(shard.arrays.values())[: list(shard.arrays).index(name)]
    with (shard.folder / "blocks").open("rb") as file:
        is_small = os.fstat(file.fileno()).st_size <= 2**16  # A map takes another file descriptor.
        sums = file.read() if is_small else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return OpenArray(shard.arrays[name], sums, sum(array.sum_bytes for array in before))


_opened = lru_cache(maxsize=192)(_open)  # Each holds file descriptors, and a corpus may have thousands of shards.
close_files = _opened.cache_clear


class ShardWriter:
    """Appends to a shard. The caller holds the shard's lock."""

    def __init__(self, shard: Shard, in_place: bool) -> None:
        self.shard, self.position = shard, 0
        self.token_sums = bytearray()
        """Of tokens in place, which their scan gives."""
        names = [*_COLUMNS, *["tokens"] * (not in_place), *["trained"] * shard.masked]
        self._files = {name: self._new_file(name) for name in names}

    def _new_file(self, name: str) -> Any:
        (self.shard.folder / name).unlink(missing_ok=True)  # A running job may be reading the old one.
        return (self.shard.folder / name).open("wb")

    def add(
        self, part: Part, tokens: np.ndarray, trained: np.ndarray | None, **documents: Sequence[int] | np.ndarray
    ) -> None:
        """Add tokens of a part, and the documents that end among them, with `ends` counted from their start."""
        if "tokens" in self._files:
            self._files["tokens"].write(tokens.data)
        self.add_mask(part, trained, len(tokens))
        part.checksum = zlib.crc32(tokens.data, part.checksum)
        self.add_documents(part, len(tokens), int(tokens.max(initial=0)), **documents)

    def add_blob(self, name: str, data: bytes) -> int:
        """Append to one of the shard's `blobs`, and return where the data starts in it."""
        if name not in self._files:
            self._files[name] = self._new_file(name)
        start = self.shard.blobs.get(name, 0)
        self.shard.blobs[name] = start + self._files[name].write(data)
        return start

    def add_mask(self, part: Part, trained: np.ndarray | None, count: int) -> None:
        """For the next tokens, where None trains them all. A shard has `trained` only once some token is not."""
        if trained is not None:
            part.checksum = zlib.crc32(trained.data, part.checksum)
            if not self.shard.masked and not trained.all():
                self.shard.masked, self._files["trained"] = True, self._new_file("trained")
                for start in range(0, self.position, 2**20):
                    self._files["trained"].write(b"\1" * min(2**20, self.position - start))
        if self.shard.masked:
            self._files["trained"].write(b"\1" * count if trained is None else trained.data)

    def add_documents(self, part: Part, tokens: int, max_id: int, **documents: Sequence[int] | np.ndarray) -> None:
        documents["ends"] = np.asarray(documents["ends"], np.int64) + self.position
        for name, dtype in _COLUMNS.items():
            self._files[name].write(np.asarray(documents[name], dtype).data)
        part.tokens += tokens
        part.documents += len(documents["ends"])
        self.position += tokens
        self.shard.max_id = max(self.shard.max_id, max_id)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: Any) -> None:
        for file in self._files.values():
            with file:
                file.flush()
                os.fsync(file.fileno())  # Or a power cut could leave the mark without the data.
        if error is None:
            fields = {"version": VERSION, **asdict(self.shard)}
            folder = fields.pop("folder")
            if not self.shard.blobs:  # A release that shares the cache does not know the key.
                del fields["blobs"]
            for part in fields["parts"]:
                del part["findings"]
                part["examples"] = redact(part["examples"])
            self.shard.seal(mark := json.dumps(fields).encode(), bytes(self.token_sums))
            Location.at(folder / "shard.json").write(mark)
