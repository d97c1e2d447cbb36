"""Making one shard: tokenising text on all cores or chats, or indexing tokens that are ready-made."""

import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import IO, TypeVar

import numpy as np

from torchtitan_like.config.data import Source
from torchtitan_like.data.chat import ChatEncoder
from torchtitan_like.data.files import STDLIB, DataFile, download, format_by_name, is_remote
from torchtitan_like.data.readers import Piece, read_pieces, read_records
from torchtitan_like.data.store import Part, Shard, ShardWriter
from torchtitan_like.data.token_files import read_layout
from torchtitan_like.data.tokenizer import Encoder
from torchtitan_like.data.unpacking import TABLES, Faults, unpacked
from torchtitan_like.errors import ConfigError
from torchtitan_like.runtime.cores import usable_cores

BATCH_CHARACTERS = 2**18
SCAN_TOKENS = 2**22
Item = TypeVar("Item")
Advance = Callable[[int], None]
"""Told how many more bytes of input are done."""


@dataclass
class Recipe:
    """How the files of a source become tokens."""

    source: Source
    encoder: Encoder | None
    vocab_size: int | None
    """The model's."""
    skip_errors: bool = False

    @property
    def eos_id(self) -> int | None:
        """What ends a document in ready-made tokens."""
        return self.encoder.eos_id if self.source.eos_id is None and self.encoder else self.source.eos_id

    @cached_property
    def chat(self) -> ChatEncoder:
        return ChatEncoder(self.encoder)

    def holds_tokens(self, file: DataFile) -> bool:
        if self.source.format != "auto":
            return self.source.format in ("uint16", "uint32")
        return format_by_name(file.path) == "tokens" and not file.path.lower().endswith(("gz", "gzip", "zst", "zstd"))

    def check_text_field(self, files: list[DataFile]) -> None:
        chosen = self.source.text_field
        if chosen != Source.model_fields["text_field"].default and not any(map(self._has_fields, files)):
            raise ConfigError(
                f"text_field = {chosen!r} is for texts in JSON Lines or a table, and {self.source.path} holds plain "
                'text, tokens or chats; remove it, or set the source\'s format, such as "jsonl"'
            )

    def _has_fields(self, file: DataFile) -> bool:
        format = _format_of(self.source)
        if format == "auto":
            format = format_by_name(file.path) or format
        if format == "auto" and not is_remote(file.path):
            faults = Faults(file.path, self.skip_errors)  # Preparing explains a file that does not open.
            with suppress(OSError), open(file.path, "rb") as opened, unpacked(opened, format, faults) as (found, _):
                format = found
        return format in ("auto", "jsonl", *TABLES)

    def identity(self, file: DataFile) -> tuple[object, ...]:
        """Everything besides the file that decides what its shard holds."""
        if self.holds_tokens(file):
            return self.source.format, self.eos_id, (self.vocab_size or 0) > 2**16
        if self.encoder is None:
            raise ConfigError(f"{file.path} is text, but this spec has no tokenizer; give ready-made token files")
        if self.source.format == "chat":
            return self.source.format, self.chat.identity
        return self.source.format, self.source.text_field, self.encoder.fingerprint


def _format_of(source: Source) -> str:
    return "text" if source.path == STDLIB else source.format


def fetch(file: DataFile, target: Path) -> Path:
    """A path on this machine with the file's content; `target` if it had to be downloaded."""
    return download(file, target) if is_remote(file.path) else Path(file.path)


def file_pieces(file: DataFile, source: Source, faults: Faults, scratch: Path, advance: Advance) -> Iterator[Piece]:
    format = _format_of(source)
    return _reading(file, scratch, advance, lambda opened: read_pieces(opened, format, source.text_field, faults))


def _reading(
    file: DataFile, scratch: Path, advance: Advance, read: Callable[[IO[bytes]], Iterator[Item]]
) -> Iterator[Item]:
    try:
        with fetch(file, scratch).open("rb") as opened:
            done = 0
            for count, item in enumerate(read(opened)):
                yield item
                if count % 64 == 0 and not opened.closed:
                    advance(-done + (done := opened.tell()))
            advance(file.size - done)
    finally:
        scratch.unlink(missing_ok=True)


def tokenise(files: list[DataFile], folder: Path, recipe: Recipe, advance: Advance) -> None:
    encoder = recipe.encoder
    assert encoder is not None
    shard = Shard(folder, [Part(file.path) for file in files], _dtype(encoder.vocab_size))

    def batches() -> Iterator[tuple[Part, list[Piece]]]:
        for file, part in zip(files, shard.parts, strict=True):
            faults = Faults(file.path, recipe.skip_errors)
            for batch in _batched(file_pieces(file, recipe.source, faults, folder / "download", advance)):
                yield part, batch
            part.skipped, part.examples = faults.count, faults.examples

    checksum = 0  # Of the current document's text, so that any tokenizer holds out the same documents.
    with ShardWriter(shard, in_place=False) as writer:
        for part, batch, (tokens, ends) in _encoded(batches(), encoder, shard.dtype):
            hashes = []
            for piece in batch:
                checksum = zlib.crc32(piece.text.encode(), 0 if piece.first else checksum)
                hashes += [checksum] * piece.last
            writer.add(
                part, tokens, None, ends=ends, hashes=hashes, lines=[piece.line for piece in batch if piece.last]
            )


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


Encoded = tuple[np.ndarray, list[int]]


def _encoded(
    batches: Iterable[tuple[Part, list[Piece]]], encoder: Encoder, dtype: str
) -> Iterator[tuple[Part, list[Piece], Encoded]]:
    """Encode in threads, which both tokenizer libraries let run, while this one reads a bounded way ahead."""
    threads = usable_cores() + 2  # The spare ones keep the cores busy while others wait for the interpreter.
    pending: deque[tuple[Part, list[Piece], Future[Encoded]]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for part, batch in batches:
            pending.append((part, batch, pool.submit(_encode, batch, encoder, dtype)))
            if len(pending) > threads + 2:
                part, batch, future = pending.popleft()
                yield part, batch, future.result()
        for part, batch, future in pending:
            yield part, batch, future.result()


def _encode(batch: list[Piece], encoder: Encoder, dtype: str) -> Encoded:
    """The tokens of the pieces with BOS and EOS around each document, and where the documents end."""
    bos = np.array([] if encoder.bos_id in (None, encoder.eos_id) else [encoder.bos_id], dtype)
    eos = np.array([] if encoder.eos_id is None else [encoder.eos_id], dtype)
    # SentencePiece marks the start of a text, so a later piece is encoded behind a word that is then dropped.
    leads = ["a" if not piece.first and piece.text.startswith(" ") else "" for piece in batch]
    lead_tokens = len(encoder.encode("a")) if any(leads) else 0
    encoded = encoder.encode_batch([lead + piece.text for lead, piece in zip(leads, batch, strict=True)])
    arrays, ends, position = [], [], 0
    for piece, lead, ids in zip(batch, leads, encoded, strict=True):
        body = np.asarray(ids)[lead_tokens if lead else 0 :]
        arrays += [bos] * piece.first + [body] + [eos] * piece.last
        position += len(bos) * piece.first + len(body) + len(eos) * piece.last
        ends += [position] * piece.last
    tokens = np.concatenate(arrays)
    if tokens.min(initial=0) < 0 or tokens.max(initial=0) >= encoder.vocab_size:
        raise ConfigError(f"the tokenizer gave ids outside its own vocab_size of {encoder.vocab_size:,}")
    return tokens.astype(dtype, copy=False), ends


def tokenise_chats(files: list[DataFile], folder: Path, recipe: Recipe, advance: Advance) -> None:
    """Each example is a document, with `trained` marking the tokens that the model is to learn."""
    chat = recipe.chat
    shard = Shard(folder, [Part(file.path) for file in files], _dtype(chat.vocab_size), masked=True)
    with ShardWriter(shard, in_place=False) as writer:
        for file, part in zip(files, shard.parts, strict=True):
            faults = Faults(file.path, recipe.skip_errors)
            records = _reading(file, folder / "download", advance, partial(read_records, faults=faults))
            examples = chat.examples(records, faults)
            while batch := list(islice(examples, 256)):
                for example, (tokens, trained) in zip(batch, chat.encode(batch), strict=True):
                    if trained.any():
                        columns = {"ends": [len(tokens)], "hashes": [example.checksum], "lines": [example.line]}
                        writer.add(part, tokens.astype(shard.dtype), trained, **columns)
                    else:
                        part.untrainable += 1
                        part.first_untrainable = part.first_untrainable or example.line
            part.skipped, part.examples = faults.count, faults.examples


def _dtype(vocab_size: int) -> str:
    return "<u2" if vocab_size <= 2**16 else "<u4"


def index_tokens(file: DataFile, folder: Path, recipe: Recipe, advance: Advance) -> None:
    """Read a token file once, for its documents and its largest id. The ids stay where they are."""
    path = fetch(file, folder / "tokens")
    index = str(fetch(file.idx, folder / "index")) if file.idx else None
    layout = read_layout(str(path), index, recipe.source.format, recipe.vocab_size, file.path)
    part = Part(file.path)
    shard = Shard(folder, [part], layout.dtype, 0, "tokens" if is_remote(file.path) else file.path, layout.offset)
    shard.indexed, checksum = layout.ends is not None, 0
    with ShardWriter(shard, in_place=True) as writer, path.open("rb") as opened:
        opened.seek(layout.offset)
        for start in range(0, layout.count, SCAN_TOKENS):
            tokens = np.fromfile(opened, layout.dtype, min(SCAN_TOKENS, layout.count - start))
            if tokens.min() < 0:
                raise ConfigError(f"{file.path} holds {tokens.min()}, and token ids are never negative")
            stop = start + len(tokens)
            if layout.ends is not None:
                ends = layout.ends[slice(*layout.ends.searchsorted([start, stop], "right"))] - start
            else:
                is_end = tokens == recipe.eos_id if recipe.eos_id is not None else np.zeros(len(tokens), bool)
                is_end[-1] |= stop == layout.count
                ends = np.flatnonzero(is_end) + 1
            hashes, begin = [], 0
            for end in ends.tolist():
                hashes.append(zlib.crc32(tokens[begin:end].data, checksum))
                checksum, begin = 0, end
            checksum = zlib.crc32(tokens[begin:].data, checksum)
            writer.add(part, tokens, None, ends=ends, hashes=hashes, lines=np.arange(len(ends)) + part.documents + 1)
            advance(tokens.nbytes)
