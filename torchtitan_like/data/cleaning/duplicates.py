"""Documents that are exact copies of earlier ones."""

import itertools

import numpy as np
from xxhash import xxh3_128, xxh3_128_digest

from torchtitan_like.data.ordering.stream import NO_RANGES, Stream, ends_within
from torchtitan_like.data.preparing.remembered import Arrays, remembered

DOCUMENTS_AT_ONCE = 2**22
"""More are compared in several passes, each for some of the hashes."""
_TOKENS_AT_ONCE = 2**20


def find_duplicates(stream: Stream, dropped: np.ndarray, limit: int | None = None) -> tuple[np.ndarray, str]:
    """Return the ranges of the copies, and words on the first. It passes over the sorted ranges `dropped`.

    With `limit`, it looks only at the files that begin before that token.
    """
    files = [file for file in stream.files if limit is None or file.start < limit]
    documents = sum(file.part.documents for file in files)
    if not files:
        return NO_RANGES, ""

    def find() -> Arrays:
        passes, found = -(-documents // DOCUMENTS_AT_ONCE), [np.empty((0, 3), np.int64)]
        for remainder in range(passes):
            rows = []
            for file in files:
                hashes, bounds = file.column("hashes"), file.documents()
                chosen = (hashes % passes == remainder) & ~ends_within(bounds, dropped)
                rows.append(np.column_stack([hashes[chosen], bounds[chosen]]))
            found.append(_copies(stream, np.concatenate(rows)))
        copies = np.concatenate(found)
        return {"copies": copies[copies[:, 0].argsort()]}

    key = ("duplicates", stream.fingerprint, documents, xxh3_128_digest(dropped.tobytes()))
    copies = remembered(files[0].shard.folder, key, find)["copies"]
    if not len(copies):
        return NO_RANGES, ""
    places = (*stream.place(copies[0, 0]), *stream.place(copies[0, 2]))
    return copies[:, :2], ", the first at {}, line {}, which is a copy of {}, line {}".format(*places)


def _copies(stream: Stream, rows: np.ndarray) -> np.ndarray:
    """Turn rows of [hash, start, stop] into [start, stop, the original's start] for each copy.

    The stored hash is short, so the tokens decide.
    """
    keys = rows[:, 0] << 31 | (rows[:, 2] - rows[:, 1]) % 2**31
    order = keys.argsort(kind="stable")
    is_same = np.diff(keys[order]) == 0
    suspects = order[np.append(is_same, False) | np.append(False, is_same)] if len(rows) else order
    copies, count = np.empty((len(suspects), 3), np.int64), 0
    for _, group in itertools.groupby(suspects, keys.__getitem__):
        originals: dict[bytes, int] = {}
        for start, stop in (rows[row, 1:].tolist() for row in group):
            if (original := originals.setdefault(_content(stream, start, stop), start)) != start:
                copies[count] = start, stop, original
                count += 1
    return copies[:count]


def _content(stream: Stream, start: int, stop: int) -> bytes:
    content = xxh3_128()
    for first in range(start, stop, _TOKENS_AT_ONCE):
        for name in ("tokens", "trained") if stream.masked else ("tokens",):
            content.update(stream.read(first, min(stop, first + _TOKENS_AT_ONCE), name).astype(np.int64).tobytes())
    return content.digest()
