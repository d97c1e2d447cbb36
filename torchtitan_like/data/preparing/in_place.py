"""Making the shard of a file of ready-made tokens, which stay where they are."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from torchtitan_like.data.listing.file_names import is_remote
from torchtitan_like.data.listing.files import DataFile, fetch
from torchtitan_like.data.preparing import blocks
from torchtitan_like.data.preparing.prepare import Advance
from torchtitan_like.data.preparing.recipe import Recipe
from torchtitan_like.data.preparing.scan import Chunk, Scanner, crc_of_both
from torchtitan_like.data.preparing.store import Part, Shard, ShardWriter
from torchtitan_like.data.reading.token_files import TokenLayout, read_mask_offset
from torchtitan_like.errors import ConfigError

SCAN_TOKENS = 2**21


def index_tokens(
    file: DataFile, folder: Path, recipe: Recipe, advance: Advance, scanner: Scanner | None = None
) -> None:
    """Read a token file once, for its documents, its largest id and its checksums. The ids stay where they are."""
    path = str(fetch(file, folder / "tokens"))
    index = str(fetch(file.idx, folder / "index")) if file.idx else None
    layout = recipe.token_layout(file, path, index)
    mask = str(fetch(file.mask, folder / "mask")) if file.mask else None
    mask_offset = read_mask_offset(mask, layout.count, file.mask.path) if mask and file.mask else 0
    part, itemsize = Part(file.path), np.dtype(layout.dtype).itemsize
    shard = Shard(folder, [part], layout.dtype, 0, "tokens" if is_remote(file.path) else file.path, layout.offset)
    shard.indexed = layout.ends is not None or layout.bos_id is not None
    unfinished = 0  # The hash so far of a document that chunks divide.
    with ShardWriter(shard, in_place=True) as writer:
        for found in (scanner or Scanner()).map(_chunks(path, layout, recipe)):
            if found.least < 0:
                raise ConfigError(f"{file.path} holds {found.least}, and token ids are never negative")
            if mask:
                flags = np.fromfile(mask, "u1", found.length, offset=mask_offset + part.tokens)
                writer.add_mask(part, flags != 0, found.length)
            head = int(found.ends[0]) if len(found.ends) else found.length
            *hashes, unfinished = crc_of_both(unfinished, found.hashes[0], head * itemsize), *found.hashes[1:]
            part.checksum = crc_of_both(part.checksum, found.checksum, found.length * itemsize)
            writer.token_sums += found.sums
            lines = np.arange(len(hashes)) + part.documents + 1
            writer.add_documents(part, found.length, found.most, ends=found.ends, hashes=hashes, lines=lines)
            advance(found.length * itemsize)


def _chunks(path: str, layout: TokenLayout, recipe: Recipe) -> Iterator[Chunk]:
    size, itemsize = -(-SCAN_TOKENS // blocks.BLOCK) * blocks.BLOCK, np.dtype(layout.dtype).itemsize
    bos = recipe.bos_id
    if layout.bos_id is not None and recipe.source.eos_id in (None, layout.bos_id):
        bos = layout.bos_id
    # llm.c's Llama 3 shards, for one, start each document with BOS and have no EOS.
    head = np.fromfile(path, layout.dtype, 0 if bos is None else min(2**20, layout.count), offset=layout.offset)
    marks_start = bos in head and (bos in (layout.bos_id, recipe.eos_id) or recipe.eos_id not in head)
    for start in range(0, layout.count, size):
        stop = min(start + size, layout.count)
        ends = None if layout.ends is None else layout.ends[slice(*layout.ends.searchsorted([start, stop], "right"))]
        marker = (bos if marks_start else recipe.eos_id, marks_start)
        place = (path, layout.dtype, layout.offset + start * itemsize, stop - start)
        yield Chunk(*place, None if ends is None else ends - start, *marker, start == 0, stop == layout.count)
