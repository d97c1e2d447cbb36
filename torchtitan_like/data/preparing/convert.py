"""Making the shard of some text files, by tokenising them on all cores."""

import re
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np

from torchtitan_like.data.encoding.tokenizer import Encoder, HuggingFaceTokenizer, any_of
from torchtitan_like.data.listing.file_names import is_remote
from torchtitan_like.data.listing.files import DataFile, fetch
from torchtitan_like.data.preparing.prepare import Advance
from torchtitan_like.data.preparing.recipe import Recipe
from torchtitan_like.data.preparing.store import Part, Shard, ShardWriter
from torchtitan_like.data.reading.readers import Piece
from torchtitan_like.data.reading.unpacking import RecordFaults
from torchtitan_like.errors import ConfigError
from torchtitan_like.runtime.cores import usable_cores

BATCH_CHARACTERS = 2**18
Item = TypeVar("Item")


def file_pieces(
    file: DataFile, recipe: Recipe, faults: RecordFaults, scratch: Path, advance: Advance
) -> Iterator[Piece]:
    read = partial(recipe.reader(file, faults).pieces, text_field=recipe.source.text_field)
    if recipe.encoder and recipe.encoder.images:
        from torchtitan_like.data.images.sources import refusing_images

        read = partial(refusing_images, read, file, recipe)
    return reading(file, recipe, scratch, advance, read)


def parts_of(files: list[DataFile], shard: Shard, recipe: Recipe) -> Iterator[tuple[DataFile, Part, RecordFaults]]:
    """Give each file with its part and its faults. Those go into the part once the caller moves on."""
    for file, part in zip(files, shard.parts, strict=True):
        faults = RecordFaults(file.path, recipe.skip_errors, refuses_images=recipe.refuses_images)
        yield file, part, faults
        part.skipped, part.examples, part.findings = faults.count, faults.examples, faults.findings


def reading(
    file: DataFile, recipe: Recipe, scratch: Path, advance: Advance, read: Callable[[IO[bytes]], Iterator[Item]]
) -> Iterator[Item]:
    try:
        with fetch(file, scratch).open("rb") as opened:
            done = 0
            for count, item in enumerate(read(opened)):
                yield item
                if count % 64 == 0 and not opened.closed:
                    advance(opened.tell() - done)
                    done = opened.tell()
            advance(file.size - done)
        if recipe.source.where and is_remote(file.path):  # Later, it would take another download.
            from torchtitan_like.data.cleaning.where import verdicts

            verdicts(file, recipe, scratch.parent, downloaded=scratch)
    finally:
        scratch.unlink(missing_ok=True)


def tokenise(files: list[DataFile], folder: Path, recipe: Recipe, advance: Advance) -> None:
    encoder, parses = recipe.encoder, bool(recipe.source.parse_special_tokens)
    assert encoder is not None
    shard = Shard(folder, [Part(file.path) for file in files], token_dtype(encoder.vocab_size))

    def batches() -> Iterator[tuple[Part, list[Piece]]]:
        for file, part, faults in parts_of(files, shard, recipe):
            pieces = file_pieces(file, recipe, faults, folder / "download", advance)
            pieces = _split_at_eos(pieces, encoder) if parses else inspected(pieces, encoder, faults)
            if recipe.source.fim_rate:
                from torchtitan_like.data.cleaning.fim import rearranged

                pieces = rearranged(pieces, recipe.source.fim_rate, encoder, file.path)
            yield from ((part, batch) for batch in _batched(pieces))

    checksum, line = 0, 0  # Of the current document. Its text is hashed, so that any tokenizer holds out the same ones.
    with ShardWriter(shard, in_place=False) as writer:
        for part, batch, (tokens, ends, lost_bytes) in _encoded(batches(), encoder, shard.dtype, parses):
            hashes, lines = [], []
            for piece in batch:
                checksum, line = zlib.crc32(piece.text.encode(), checksum), line or piece.line
                if piece.last:
                    hashes.append(checksum if piece.text_hash is None else piece.text_hash)
                    lines.append(line)
                    checksum, line = 0, 0
            writer.add(part, tokens, None, ends=ends, hashes=hashes, lines=lines)
            part.lost_bytes += lost_bytes


def inspected(pieces: Iterable[Piece], encoder: Encoder, faults: RecordFaults) -> Iterator[Piece]:
    """Pass the pieces on, noting those that hold the spelling of a special token, or look like records."""
    specials, noted = any_of(encoder.special_tokens), False
    starts = {spelling[0] for spelling in encoder.special_tokens}  # Far quicker to look for.
    for piece in pieces:
        if piece.first:
            noted = False
            if piece.is_plain and re.match(r'\s*(\[\s*)?\{\s*"', piece.text):
                faults.note("records", piece.line)
        if not noted and any(start in piece.text for start in starts) and (found := specials.search(piece.text)):
            lines = piece.text.count("\n", 0, found.start()) if piece.is_plain else 0
            noted = True
            faults.note("spelling", piece.line + lines, found[0])
        yield piece


def _split_at_eos(pieces: Iterable[Piece], encoder: Encoder) -> Iterator[Piece]:
    """End a document at each EOS of a plain text. Records stay whole, since there it may end only a turn."""
    after_eos = re.compile(f"(?<={re.escape(encoder.decode([encoder.eos_id or 0]))})")
    for piece in pieces:
        *whole, rest = after_eos.split(piece.text) if piece.is_plain else [piece.text]
        for text in whole:
            yield piece._replace(text=text, last=True)
            piece = piece._replace(line=piece.line + text.count("\n"), first=False)
        if not whole or not piece.last or rest.strip():
            yield piece._replace(text=rest)


def _batched(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece.text) + 16
        if size >= BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


Encoded = tuple[np.ndarray, list[int], int]
"""Tokens, where their documents end, and how many more bytes the text has than they spell."""


def _encoded(
    batches: Iterable[tuple[Part, list[Piece]]], encoder: Encoder, dtype: str, parses: bool
) -> Iterator[tuple[Part, list[Piece], Encoded]]:
    """Encode in threads, which both tokenizer libraries let run, while this one reads a bounded way ahead."""
    threads = usable_cores() + 2  # The spare ones keep the cores busy while others wait for the interpreter.
    with ThreadPoolExecutor(threads) as pool:
        yield from map_ahead(pool, lambda each: (*each, _encode(each[1], encoder, dtype, parses)), batches, threads + 2)


def _encode(batch: list[Piece], encoder: Encoder, dtype: str, parses: bool) -> Encoded:
    """Return the tokens of the pieces, with BOS and EOS around each document that lacks them."""
    bos = np.array(encoder.start_ids, dtype)
    eos = np.array([] if encoder.eos_id is None else [encoder.eos_id], dtype)
    # SentencePiece marks the start of a text, so a later piece is encoded behind a word that is then dropped.
    leads = ["a" if not piece.first and piece.text.startswith(" ") else "" for piece in batch]
    lead_tokens = len(encoder.encode("a")) if any(leads) else 0
    encode = encoder.encode_with_specials if parses else encoder.encode_batch
    encoded = encode([lead + piece.text for lead, piece in zip(leads, batch, strict=True)])
    spelled_eos = encoder.decode(eos.tolist()) if parses else ""
    arrays, ends, position = [], [], 0
    for piece, lead, own in zip(batch, leads, encoded, strict=True):
        body = np.asarray(own)[lead_tokens if lead else 0 :]
        if piece.marker is not None:
            body = np.append(piece.marker, body).astype(np.int64)
        starts = piece.first and not (parses and np.array_equal(body[: len(bos)], bos))
        stops = piece.last and not (parses and piece.text.rstrip().endswith(spelled_eos))
        if starts:
            arrays.append(bos)
            position += len(bos)
        arrays.append(body)
        position += len(body)
        if stops:
            arrays.append(eos)
            position += len(eos)
        if piece.last:
            ends.append(position)
    tokens = np.concatenate(arrays)
    if tokens.min(initial=0) < 0 or tokens.max(initial=0) >= encoder.vocab_size:
        raise ConfigError(f"the tokenizer gave ids outside its own vocab_size of {encoder.vocab_size:,}")
    tokens, lost_bytes = tokens.astype(dtype, copy=False), 0
    if isinstance(encoder, HuggingFaceTokenizer) and not parses and len(tokens):  # The others spell every byte.
        before = np.concatenate([eos if batch[0].first else tokens[:1], tokens[:-1]])
        lost_bytes = sum(len(piece.text.encode()) for piece in batch) - encoder.count_bytes(tokens, before)
    return tokens, ends, lost_bytes


def token_dtype(vocab_size: int) -> str:
    return "<u2" if vocab_size <= 2**16 else "<u4"


def map_ahead(pool: Executor, work: Callable[[Any], Any], items: Iterable[Any], ahead: int) -> Iterator[Any]:
    """Do as `pool.map`, which before Python 3.14 takes all of the items at once."""
    pending: deque[Future[Any]] = deque()
    for item in items:
        pending.append(pool.submit(work, item))
        if len(pending) > ahead:
            yield pending.popleft().result()
    yield from (future.result() for future in pending)
