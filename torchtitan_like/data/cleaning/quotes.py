"""Training documents that quote protected text: they share a run of words with it that is no boilerplate."""

from __future__ import annotations

import re
import unicodedata
import zlib
from collections.abc import Collection, Iterator
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from torchtitan_like.data.cleaning import fim
from torchtitan_like.data.encoding.tokenizer import Encoder
from torchtitan_like.data.ordering.stream import NO_RANGES, StoredFile, Stream, ends_within
from torchtitan_like.data.preparing.remembered import Arrays, remembered
from torchtitan_like.errors import ConfigError
from torchtitan_like.runtime import world

if TYPE_CHECKING:
    from torchtitan_like.data.opening import Opener

WORDS = 13
"""A quote has so many. A shorter text is looked for as a whole."""
FEWEST_WORDS = 8
"""With fewer, even a whole question may be a common phrase."""
BOILERPLATE_TEXTS = 10
"""A run of words that is in more different texts than this is boilerplate."""
_TOKENS_AT_ONCE, _OVERLAP = 2**18, 2**10
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # In Thai, Japanese and Chinese, a character counts as a word.
_WORD = re.compile(rf"[^\W_{_UNSPACED}]+|[{_UNSPACED}]")


class ProtectedText(NamedTuple):
    """The runs of words in the tasks' questions and in the validation documents."""

    hashes: np.ndarray
    """They are sorted."""
    owners: np.ndarray
    """For each hash, the number of the first text that has it. The questions come first."""
    question_sizes: np.ndarray
    """How many hashes each question owns, or 0 for one of fewer than `FEWEST_WORDS`."""
    lengths: list[int]
    """How many words a run may have."""
    places: list[str]
    """Each text's file and line."""
    encoder: Encoder
    fingerprint: str


def words_of(text: str) -> np.ndarray:
    """Hash each word, whatever its letter case, the punctuation around it and the encoding of its accents."""
    text = unicodedata.normalize("NFKC", text)
    return np.fromiter(map(zlib.crc32, map(str.encode, _WORD.findall(text.casefold()))), np.uint64)


def run_hashes(words: np.ndarray, lengths: Collection[int]) -> np.ndarray:
    """Return a hash for each run of words that has one of these lengths."""
    found, hashes = [words if 1 in lengths else words[:0]], words
    for length in range(2, max(lengths) + 1):
        hashes = hashes[:-1] * np.uint64(0x9E3779B97F4A7C15) + words[length - 1 :]
        if length in lengths:
            found.append(hashes)
    return np.concatenate(found)


def own_runs(words: np.ndarray) -> np.ndarray:
    """Return the hashes of the runs by which a text is looked for."""
    return run_hashes(words, [min(WORDS, len(words))])


def document_words(stream: Stream, start: int, stop: int, encoder: Encoder) -> Iterator[np.ndarray]:
    """Give the hashed words of a document. A long one comes in pieces that overlap."""
    specials = np.array(list(encoder.special_tokens.values()), np.int64)
    for first in range(start, stop, _TOKENS_AT_ONCE):
        tokens = fim.restored(stream.read(first, min(stop, first + _TOKENS_AT_ONCE + _OVERLAP)), encoder)
        yield words_of(encoder.decode(tokens[~np.isin(tokens, specials)].tolist()))


def require_text(opener: Opener, stream: Stream) -> None:
    if not opener.is_decodable(stream):
        raise ConfigError(
            f"data.decontaminate compares words, and cannot decode the tokens of {opener.name}; "
            "set model.tokenizer to the one that made them"
        )


def find_quotes(
    stream: Stream, training: np.ndarray, protected: ProtectedText, limit: int | None = None
) -> tuple[np.ndarray, str]:
    """Return the ranges of the documents within `training` that quote protected text, and words on the first.

    With `limit`, it looks only at the documents that begin before that token.
    """
    files = [file for file in stream.files if limit is None or file.start < limit]

    def matches(file: StoredFile) -> Iterator[tuple[np.ndarray, int, np.ndarray]]:
        """Give the range and the hash of each document that has protected runs, and the numbers of those."""
        bounds = file.documents()
        count = len(bounds) if limit is None else int(bounds[:, 0].searchsorted(limit))
        key = ("quotes", protected.fingerprint, file.number, count)
        found = remembered(file.shard.folder, key, partial(_scan, stream, bounds[:count], protected))
        is_trained, hashes = ends_within(bounds, training), file.column("hashes")
        documents, firsts = np.unique(found["documents"], return_index=True)
        for document, runs in zip(documents, np.split(found["runs"], firsts[1:]), strict=False):
            if is_trained[document]:
                yield bounds[document], int(hashes[document]), runs

    counts, counted = np.zeros(len(protected.hashes), np.uint32), set[int]()
    own = world.rank() * len(files) // world.size()  # Each rank starts elsewhere, and finds the others' results.
    for file in files[own:] + files[:own]:
        for _, text_hash, runs in matches(file):
            if (key := hash((text_hash, runs.tobytes()))) not in counted:  # Copies of a text count once.
                counted.add(key)
                counts[runs] += 1

    quoting, first = [NO_RANGES], ""
    for file in files:
        for bounds, _, runs in matches(file):
            if (owner := _quoted(runs, counts, protected)) is not None:
                quoting.append(bounds[None].copy())
                if not first:
                    path, line = stream.place(bounds[0])
                    first = f", the first at {path}, line {line}, which quotes {protected.places[owner]}"
    return np.concatenate(quoting), first


def _scan(stream: Stream, bounds: np.ndarray, protected: ProtectedText) -> Arrays:
    documents, runs = [np.empty(0, np.uint32)], [np.empty(0, np.uint32)]
    for document, (start, stop) in enumerate(bounds):
        found = []
        for words in document_words(stream, int(start), int(stop), protected.encoder):
            hashes = run_hashes(words, protected.lengths)
            places = protected.hashes.searchsorted(hashes).clip(max=len(protected.hashes) - 1)
            found.append(places[protected.hashes[places] == hashes])
        if len(own := np.unique(np.concatenate(found))):
            runs.append(own.astype(np.uint32))
            documents.append(np.full(len(own), document, np.uint32))
    return {"documents": np.concatenate(documents), "runs": np.concatenate(runs)}


def _quoted(runs: np.ndarray, counts: np.ndarray, protected: ProtectedText) -> int | None:
    """Return a text that a document with these runs quotes. A whole question counts however common it is."""
    if len(rare := runs[counts[runs] <= BOILERPLATE_TEXTS]):
        return int(protected.owners[rare[0]])
    owners = protected.owners[runs]
    questions, found = np.unique(owners[owners < len(protected.question_sizes)], return_counts=True)
    whole = questions[found == protected.question_sizes[questions]]
    return int(whole[0]) if len(whole) else None
