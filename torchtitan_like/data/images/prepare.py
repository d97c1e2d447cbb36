"""Making a shard of records with images. Each image is decoded once here, so that a bad one stops no run midway.

Beside the tokens, the shard has two blobs. `images` has an `ImageEntry` in JSON for each image, followed by the image's
file as it came unless that is read in place. `image_rows` has five int64 for each: the start and the stop of its
placeholder among the shard's tokens, where its entry starts, where that ends, and where its file ends.
"""

import json
import os
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from torchtitan_like.data.encoding.chat import Notes
from torchtitan_like.data.images.encoding import Encoded, ImageEncoder, ImageExample, Size
from torchtitan_like.data.images.files import ImageFile, decode, fetch_image
from torchtitan_like.data.images.records import (
    document_of,
    listed_images,
    refuse_unread_images,
    with_messages,
    without_parts,
)
from torchtitan_like.data.images.samples import ImageEntry
from torchtitan_like.data.images.sources import records_of
from torchtitan_like.data.listing.file_names import format_by_name, is_remote
from torchtitan_like.data.listing.files import DataFile
from torchtitan_like.data.ordering.stream import HASH_FACTOR
from torchtitan_like.data.preparing.convert import map_ahead, parts_of, reading, token_dtype
from torchtitan_like.data.preparing.prepare import Advance
from torchtitan_like.data.preparing.recipe import Recipe
from torchtitan_like.data.preparing.store import Part, Shard, ShardWriter
from torchtitan_like.data.reading.records import Record, unfolded
from torchtitan_like.data.reading.unpacking import TABLES, RecordFaults
from torchtitan_like.errors import ConfigError
from torchtitan_like.runtime.cores import usable_cores

VERSION = 1
_RECORDS_AT_ONCE = 32
_DOWNLOADS_AT_ONCE = 16


class Loaded(NamedTuple):
    """A record whose images have been read and taken out of it."""

    record: Record
    listed: list[Any]
    files: list[ImageFile]
    sizes: list[Size]


def identity(recipe: Recipe, file: DataFile) -> tuple[object, ...]:
    """Everything besides the file that decides what its shard holds."""
    source, encoder = recipe.source, _encoder_of(recipe)
    reading = recipe.kind, recipe.format_of(file), source.text_field, source.image_field, source.fetch_images
    return (
        "images",
        VERSION,
        *reading,
        source.image_folder and _folder(recipe, file),
        encoder.identity,
        encoder.processor.fingerprint,
    )


def _encoder_of(recipe: Recipe) -> ImageEncoder:
    source = recipe.source
    parses, may_drop = bool(source.parse_special_tokens), source.may_drop or ()
    return ImageEncoder(recipe.encoder, recipe.names, parses, may_drop=may_drop, today=recipe.today)


def _folder(recipe: Recipe, file: DataFile) -> str:
    folder = recipe.source.image_folder or os.path.dirname(file.path)
    return folder if is_remote(folder) else os.path.abspath(folder)


def store_with_images(files: list[DataFile], folder: Path, recipe: Recipe, advance: Advance) -> None:
    encoder = _encoder_of(recipe)
    shard = Shard(folder, [Part(file.path) for file in files], token_dtype(encoder.vocab_size), masked=True)
    with ShardWriter(shard, in_place=False) as writer:
        for file, part, faults in parts_of(files, shard, recipe):
            read = partial(records_of, file=file, recipe=recipe, faults=faults)
            examples = _examples(
                reading(file, recipe, folder / "download", advance, read), file, recipe, encoder, faults
            )
            while batch := list(islice(examples, _RECORDS_AT_ONCE)):
                encodings = encoder.encode_with_images([example for example, _ in batch])
                for (example, loaded), encoded in zip(batch, encodings, strict=True):
                    _add(writer, part, example, encoded, loaded)


def _examples(
    records: Iterator[tuple[int, Record]], file: DataFile, recipe: Recipe, encoder: ImageEncoder, faults: RecordFaults
) -> Iterator[tuple[ImageExample, Loaded]]:
    """Threads read and decode the images of the next records meanwhile."""
    source, folder, format = recipe.source, _folder(recipe, file), format_by_name(file.path)
    unit = "row" if format in TABLES else "record" if format == "tar" else "line"
    archive = file.path if _is_plain_tar(file) else None

    def load(numbered: tuple[int, Record]) -> tuple[int, Loaded | Exception]:
        line, whole = numbered
        try:
            record, listed = listed_images(with_messages(whole), source.image_field)
            if source.image_field == "":
                record, _ = without_parts(record, [], source.text_field, mark="")
            record, of_parts = without_parts(record, listed, source.text_field)
            if None in of_parts:
                raise ValueError(f"it has {len(of_parts)} parts of the type image, and {len(listed)} images")
            given = of_parts or filter(None, listed)
            files = [fetch_image(each, folder, source.fetch_images, archive, is_remote(file.path)) for each in given]
            refuse_unread_images(whole, source.image_field, has_some=bool(files))
            sizes = [decode(each).size for each in files]
            for size in sizes:
                encoder.processor.placeholder(*size)  # It may be slow for a new size, which it then remembers.
            return line, Loaded(record, listed, files, sizes)
        except (ValueError, RecursionError) as error:
            return line, error

    threads = _DOWNLOADS_AT_ONCE if source.fetch_images else usable_cores()
    records = ((line, whole | each) for line, whole in records for each in unfolded(whole, source.text_field))
    with ThreadPoolExecutor(threads) as pool:
        for line, loaded in map_ahead(pool, load, records, 2 * threads):
            notes: Notes = {}
            try:
                if isinstance(loaded, Exception):
                    raise loaded
                if recipe.kind == "chat":
                    example = encoder.chat(loaded.record, loaded.sizes, line, notes)
                elif (text := document_of(loaded.record, loaded.listed, source.text_field)) or loaded.files:
                    example = encoder.document(text, loaded.sizes, line, notes)
                else:
                    continue
            except ConfigError:
                raise
            except (ValueError, RecursionError) as error:
                faults.add(line, str(error), unit)
                continue
            for kind, detail in notes.items():
                faults.note(kind, line, detail)
            if not any(kind.startswith("lost answer") for kind in notes):
                yield example, loaded


def _is_plain_tar(file: DataFile) -> bool:
    """Whether it is a local tar file without compression, whose members can be read where they lie."""
    if is_remote(file.path):
        return False
    with open(file.path, "rb") as opened:
        return opened.read(262)[257:] == b"ustar"


def _add(writer: ShardWriter, part: Part, example: ImageExample, encoded: Encoded, loaded: Loaded) -> None:
    (tokens, trained, spans), line = encoded, example.example.line
    if not trained.any():
        part.untrainable += 1
        part.first_untrainable = part.first_untrainable or line
        return
    if spans and spans[-1][1] == len(tokens):  # A sample's last token is no input, so it cannot be an image's.
        tokens, trained = np.append(tokens, 0), np.append(trained, False)
    checksums = [xxh3_64_intdigest(file.content) for file in loaded.files]
    for file, size, checksum, (start, stop) in zip(loaded.files, loaded.sizes, checksums, spans, strict=True):
        entry = json.dumps(ImageEntry(file.name, *size, checksum, file.path, file.offset, len(file.content))).encode()
        content = b"" if file.path else file.content
        first = writer.add_blob("images", entry + content)
        row = [writer.position + start, writer.position + stop, first, first + len(entry), first + len(entry + content)]
        writer.add_blob("image_rows", np.array(row, "<i8").tobytes())
    # Whatever compares documents or files, as holding out and resuming do, is to tell other images apart too.
    of_images = np.array(checksums, "<u8").tobytes()
    part.checksum = zlib.crc32(of_images, part.checksum)
    own_hash = zlib.crc32(of_images, example.example.checksum)
    own_hash = _held_out_together(of_images, own_hash) if checksums else own_hash
    writer.add(part, tokens.astype(writer.shard.dtype), trained, ends=[len(tokens)], hashes=[own_hash], lines=[line])


def _held_out_together(of_images: bytes, own_hash: int) -> int:
    """Return a hash by which all captions of an image fall on the same side of validation.

    Holding out goes by the high bits of a hash times `HASH_FACTOR`, so here the images alone decide those.
    """
    product = xxh3_64_intdigest(of_images) & 0xFFFFF000 | own_hash & 0xFFF
    return product * pow(HASH_FACTOR, -1, 2**32) % 2**32
