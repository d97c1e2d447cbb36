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
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from torchtitan_like.data.listing.files import DataFile
from torchtitan_like.data.preparing.blocks import Array, Damaged, OpenArray, sums_of
from torchtitan_like.errors import ConfigError
from torchtitan_like.redact import redact
from torchtitan_like.runtime.cache import make_cache_folder, restrict_like
from torchtitan_like.runtime.store import Location

if TYPE_CHECKING:
    from torchtitan_like.data.preparing.recipe import Recipe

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
        self.checks: dict[str, Any] = {}
        """What `checks.json` holds."""
        self.is_trusted = False
        """Whether none of its files has been written to since all were checked."""
        self.files: Sequence[DataFile] = ()
        """The user's file for each part."""
        self.recipe: Recipe | None = None
        """With `files`, it can make the shard again."""

    @classmethod
    def open(cls, folder: Path) -> Self | None:
        """Return the finished shard in a folder, or None if there is none or it is plainly damaged."""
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
        """They are in the order of their checksums in `blocks`."""
        tokens, documents = sum(part.tokens for part in self.parts), sum(part.documents for part in self.parts)
        arrays = {"tokens": Array(self.folder / self.tokens_path, self.dtype, self.offset, tokens)}
        arrays |= {name: Array(self.folder / name, dtype, 0, documents) for name, dtype in _COLUMNS.items()}
        arrays |= {name: Array(self.folder / name, "u1", 0, size) for name, size in self.blobs.items()}
        return arrays | ({"trained": Array(self.folder / "trained", "?", 0, tokens)} if self.masked else {})

    def _is_whole(self, mark: bytes) -> bool:
        """Compare the files' sizes with `shard.json`, whose bytes are `mark`, and read `checks.json`."""
        changed = 0
        for path, dtype, offset, length in self.arrays.values():
            status = os.stat(path)
            if status.st_size != offset + length * np.dtype(dtype).itemsize:
                return False
            if path.parent == self.folder:
                changed = max(changed, status.st_ctime_ns)
        try:
            self.checks = json.loads((self.folder / "checks.json").read_text())
        except FileNotFoundError:
            return True
        for part, findings in zip(self.parts, self.checks["findings"], strict=True):
            part.findings = findings
        changed = max(changed, os.stat(self.folder / "blocks").st_ctime_ns)
        self.is_trusted = changed <= os.stat(self.folder / "checks.json").st_mtime_ns
        return bool(self.checks["shard"] == zlib.crc32(mark))

    @property
    def needs_migration(self) -> bool:
        return bool(self.checks.get("adopted", True))

    def open_array(self, name: str) -> OpenArray:
        if not self.arrays["tokens"].length:
            return OpenArray(self.arrays[name])
        before = list(self.arrays.values())[: list(self.arrays).index(name)]
        with (self.folder / "blocks").open("rb") as file:
            is_small = os.fstat(file.fileno()).st_size <= 2**16  # A map takes another file descriptor.
            sums = file.read() if is_small else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return OpenArray(self.arrays[name], sums, sum(array.sum_bytes for array in before))

    def read(self, name: str, start: int, stop: int) -> np.ndarray:
        """Read a stretch of one of the arrays. If it differs from its checksums, the shard is made again first."""
        try:
            return _opened(self, name).read(start, stop)
        except (Damaged, OSError):
            from torchtitan_like.data.preparing.repair import repair

            repair(self, self.arrays[name].path)
        _opened.cache_clear()
        return _opened(self, name).read(start, stop)

    def documents_at(self, start: int, stop: int) -> tuple[int, list[int]]:
        """Return the number of the document that holds the token `start`, and where others begin before `stop`."""
        for _ in range(2):  # The search is unchecked, so its result is believed only if the checked ends bear it out.
            try:
                ends = _opened(self, "ends")
                first, last = bisect_right(view := ends.mapped.data, start), bisect_right(view, stop - 1)
                around = ([] if first else [0]) + ends.read(max(0, first - 1), last + 1).tolist()
                if around[0] <= start < around[1] and around[-2] < stop <= around[-1]:
                    return first, around[1:-1]
            except (Damaged, OSError, ValueError, IndexError):
                pass
            self.column("ends")  # Reading them repairs them.
        raise ConfigError(f"{self.folder / 'ends'} is damaged; delete {self.folder}")

    def column(self, name: str) -> np.ndarray:
        return self.read(name, 0, self.arrays[name].length)

    def is_intact(self) -> bool:
        """Read all of the shard, and compare it with its checksums."""
        try:
            return bool(self.checks) and all(
                piece.size for name in self.arrays for piece in self.open_array(name).pieces()
            )
        except (Damaged, OSError):
            return False

    def write_sums(self, token_sums: bytes = b"") -> None:
        """Write `blocks`. The tokens' checksums are computed unless they are given."""
        (self.folder / "blocks").unlink(missing_ok=True)  # A running job may have mapped the old one.
        with (self.folder / "blocks").open("wb") as sums:
            for name, array in self.arrays.items():
                pieces = (sums_of(piece.data.cast("B"), piece.itemsize) for piece in OpenArray(array).pieces())
                sums.writelines([token_sums] if name == "tokens" and token_sums else pieces)

    def seal(self, mark: bytes | None = None) -> None:
        """Record that the shard is intact as it stands. `mark` is what `shard.json` is about to hold."""
        checksum = zlib.crc32(mark or (self.folder / "shard.json").read_bytes())
        checks = {"version": VERSION, "shard": checksum, "adopted": False} | self.checks
        checks |= {"shard": checksum, "findings": [part.findings for part in self.parts]}
        Location.at(self.folder / "checks.json").write(json.dumps(checks).encode())


def shard_folder(cache: Path, key: str) -> Path:
    """Return the folder of a shard.

    In a shared cache, a user gets another if the key's folder is another user's, and private or unfinished.
    """
    folder = cache / key
    is_usable = not os.path.exists(folder) or os.access(folder, os.W_OK) or os.access(folder / "shard.json", os.R_OK)
    return folder if is_usable else cache / f"{key}-{os.geteuid()}"


def make_shard_folder(folder: Path, sources: Sequence[str]) -> None:
    """Create a shard's folder. Tokens give away the text, so only those who can read that may enter it."""
    try:
        make_cache_folder(folder.parent)
        folder.mkdir(exist_ok=True)
    except OSError as error:
        raise ConfigError(
            f"cannot make the cache folder {error.filename}: {error.strerror}; "
            "set TORCHTITAN_LIKE_CACHE or data.cache_folder to a folder that you can write to, with room"
        ) from None
    restrict_like(folder, sources)


@lru_cache(maxsize=192)  # Each holds file descriptors, and a corpus may have thousands of shards.
def _opened(shard: Shard, name: str) -> OpenArray:
    return shard.open_array(name)


close_files = _opened.cache_clear


class ShardWriter:
    """Appends to a shard. The caller holds the shard's lock."""

    def __init__(self, shard: Shard, in_place: bool) -> None:
        self.shard, self.position = shard, 0
        self.token_sums = bytearray()
        """The checksums of tokens that are read in place, which their scan gives."""
        names = [*_COLUMNS, *([] if in_place else ["tokens"]), *(["trained"] if shard.masked else [])]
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
        """Note which of the next tokens are trained; None means all. The file is begun at the first that is not."""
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
            self.shard.write_sums(bytes(self.token_sums))
            self.shard.seal(mark := json.dumps(fields).encode())
            Location.at(folder / "shard.json").write(mark)
