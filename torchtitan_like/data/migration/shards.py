"""Using the token cache of 0.1.0, whose shards have neither checksums of their blocks nor findings."""

import os
import zlib
from collections import deque
from contextlib import suppress
from itertools import pairwise

import numpy as np
from filelock import FileLock, Timeout

from torchtitan_like.console import notice
from torchtitan_like.data.listing.file_names import is_remote
from torchtitan_like.data.migration.recipes import FirstRecipe
from torchtitan_like.data.preparing.blocks import OpenArray
from torchtitan_like.data.preparing.convert import file_pieces, inspected
from torchtitan_like.data.preparing.prepare import ShardJob
from torchtitan_like.data.preparing.recipe import Recipe
from torchtitan_like.data.preparing.store import Shard
from torchtitan_like.data.reading.unpacking import RecordFaults


class _Unchecked(Shard):
    def open_array(self, name: str) -> OpenArray:
        return OpenArray(self.arrays[name])


def adopted(job: ShardJob, shard: Shard, recipe: Recipe) -> Shard | None:
    """Return the shard with what it lacked. None means that it is to be made anew, or that another rank is at it."""
    is_own = isinstance(recipe, FirstRecipe)
    if any(part.skipped for part in shard.parts) and not (is_own or job.folder.suffix):
        job.folder = job.folder.with_suffix(".anew")  # What was skipped then may be readable, but its runs need it.
        return Shard.open(job.folder)
    if shard.checks:
        return shard
    if not os.access(job.folder, os.W_OK):
        notice(f"{job.folder} has no checksums and cannot be written to, so it is read unchecked.")
        return _Unchecked.open(job.folder)
    holds_tokens = recipe.holds_tokens(job.files[0])
    if not (is_own or holds_tokens or recipe.kind == "text"):
        return None  # The findings of chats come only from making them.
    with suppress(Timeout), FileLock(job.folder / "lock", blocking=False):
        if not (job.folder / "checks.json").exists():
            if not _has_its_checksums(shard):
                return None
            if not (is_own or holds_tokens or recipe.source.parse_special_tokens):
                _add_findings(job, shard, recipe)
            shard.checks = {"adopted": True}
            shard.write_sums()
            shard.seal()
        return Shard.open(job.folder)
    return None


def _add_findings(job: ShardJob, shard: Shard, recipe: Recipe) -> None:
    for file, part in zip(job.files, shard.parts, strict=True):
        if recipe.encoder and not is_remote(file.path):
            faults = RecordFaults(file.path, skip=True)
            pieces = file_pieces(file, recipe, faults, shard.folder / "download", lambda _: None)
            deque(inspected(pieces, recipe.encoder, faults), maxlen=0)
            part.findings = faults.findings


def _has_its_checksums(shard: Shard) -> bool:
    arrays = {name: OpenArray(array).mapped for name, array in shard.arrays.items()}
    bounds, token, document = np.append(0, arrays["ends"]), 0, 0
    for part in shard.parts:
        own, checksum = bounds[document : document + part.documents + 1].tolist(), 0
        if (own[0], own[-1]) != (token, token + part.tokens) or own != sorted(own):
            return False
        for start, stop in pairwise(own) if shard.masked else [(own[0], own[-1])]:
            for name in ("trained", "tokens") if shard.masked else ("tokens",):
                checksum = zlib.crc32(arrays[name][start:stop].data, checksum)
        if checksum != part.checksum:
            return False
        token, document = token + part.tokens, document + part.documents
    return True
