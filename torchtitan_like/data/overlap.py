"""Validation documents that also occur in training."""

import numpy as np

from torchtitan_like.data.ordering.stream import Stream
from torchtitan_like.data.preparing.remembered import remembered


def overlap_remarks(name: str, validation: Stream, training: dict[str, Stream]) -> list[str]:
    remarks = []
    for source, stream in training.items():
        count, ours, theirs = _remembered(validation, stream)
        if count:
            documents = sum(part.documents for part in validation.parts)
            first, twin = ("{}, line {}".format(*place) for place in (validation.place(ours), stream.place(theirs)))
            remarks.append(
                f"{name}: {count:,} of its {documents:,} documents also occur in the training source {source}, so "
                f"val_loss will be too low; the first is at {first}, and at {twin}"
            )
    return remarks


def _remembered(validation: Stream, training: Stream) -> list[int]:
    """The search reads 4 bytes for each training document, which no later start need do again."""
    key = ("overlap", validation.fingerprint, training.fingerprint)
    folder = validation.files[0].shard.folder
    return remembered(folder, key, lambda: {"shared": np.array(_shared(validation, training))})["shared"].tolist()


def _shared(validation: Stream, training: Stream) -> tuple[int, int, int]:
    """How many, and where the first starts in each stream. Hashes are short, so the tokens decide."""
    hashes, bounds = np.concatenate([file.column("hashes") for file in validation.files]), validation.documents()
    keys = hashes.astype(np.int64) << 31 | np.diff(bounds)[:, 0] % 2**31
    twins, wanted = np.full(len(keys), -1), np.unique(hashes)
    for file in training.files:
        their_hashes = file.column("hashes")
        if len(picked := np.flatnonzero(wanted.take(wanted.searchsorted(their_hashes), mode="clip") == their_hashes)):
            theirs = file.documents()[picked]
            their_keys = their_hashes[picked].astype(np.int64) << 31 | np.diff(theirs)[:, 0] % 2**31
            known, firsts = np.unique(their_keys, return_index=True)
            for document in np.flatnonzero(np.isin(keys, known) & (twins < 0)):
                start, stop = theirs[firsts[known.searchsorted(keys[document])]].tolist()
                if np.array_equal(training.read(start, stop), validation.read(*bounds[document].tolist())):
                    twins[document] = start
    first = int((twins >= 0).argmax())
    return int((twins >= 0).sum()), int(bounds[first, 0]), int(twins[first])
