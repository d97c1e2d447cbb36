"""Making the shard of some files of chats, or of records that hold token ids."""

import zlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from torchtitan_like.data.listing.files import DataFile
from torchtitan_like.data.preparing.convert import parts_of, reading, token_dtype
from torchtitan_like.data.preparing.prepare import Advance
from torchtitan_like.data.preparing.recipe import Recipe
from torchtitan_like.data.preparing.store import Part, Shard, ShardWriter
from torchtitan_like.data.reading import ids
from torchtitan_like.data.reading.records import Record, renamed, unfolded
from torchtitan_like.data.reading.unpacking import RecordFaults


def file_records(
    file: DataFile, recipe: Recipe, faults: RecordFaults, scratch: Path, advance: Advance
) -> Iterator[tuple[int, Record]]:
    for line, record in reading(file, recipe, scratch, advance, recipe.reader(file, faults).records):
        if isinstance(record.get("text"), list):  # The default `text_field` names it.
            record.setdefault("input_ids" if recipe.kind == "ids" else "conversation", record["text"])
        yield from ((line, each) for each in unfolded(record, recipe.source.text_field))


def tokenise_chats(files: list[DataFile], folder: Path, recipe: Recipe, advance: Advance) -> None:
    """Store each example as a document, with `trained` marking the tokens that the model is to learn."""
    chat = recipe.chat
    shard = Shard(folder, [Part(file.path) for file in files], token_dtype(chat.vocab_size), masked=True)
    with ShardWriter(shard, in_place=False) as writer:
        for file, part, faults in parts_of(files, shard, recipe):
            examples = chat.examples(file_records(file, recipe, faults, folder / "download", advance), faults)
            while batch := list(islice(examples, 256)):
                for example, (tokens, trained) in zip(batch, chat.encode(batch), strict=True):
                    _add_example(writer, part, tokens, trained, example.checksum, example.line)


def store_ids(files: list[DataFile], folder: Path, recipe: Recipe, advance: Advance) -> None:
    """Store each sequence of ids as a document, as it stands."""
    limit, stops = recipe.id_limit, recipe.encoder.stop_ids if recipe.encoder else []
    shard = Shard(folder, [Part(file.path) for file in files], token_dtype(limit), indexed=True)
    with ShardWriter(shard, in_place=False) as writer:
        for file, part, faults in parts_of(files, shard, recipe):
            for line, record in file_records(file, recipe, faults, folder / "download", advance):
                try:
                    found = list(ids.sequences(renamed(record, recipe.names), limit))
                except ValueError as error:
                    faults.add(line, str(error))
                    continue
                for tokens, trained in found:
                    is_answer = trained is not None and trained[1:].any() and not trained.all()
                    if is_answer and stops and not np.isin(tokens[trained][-3:], stops).any():
                        faults.note("no stop", line, f"end it with the id {stops[0]}; it may have been cut short")
                    _add_example(writer, part, tokens, trained, zlib.crc32(tokens.astype(shard.dtype).data), line)


def _add_example(
    writer: ShardWriter, part: Part, tokens: np.ndarray, trained: np.ndarray | None, checksum: int, line: int
) -> None:
    if trained is None or trained[1:].any():
        writer.add(
            part, tokens.astype(writer.shard.dtype), trained, ends=[len(tokens)], hashes=[checksum], lines=[line]
        )
    else:
        part.untrainable += 1
        part.first_untrainable = part.first_untrainable or line
