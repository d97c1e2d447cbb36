"""Records that hold token ids, with the fields in which `transformers` and TRL say what is trained."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from torchtitan_like.data.reading.records import Record, field_paths, list_fields, parsed, shown, value_of

IGNORED = -100
_MASKS = ("completion_mask", "assistant_masks", "loss_mask")


def sequences(record: Record, limit: int) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
    """Give the ids of each sequence in a record without padding, and which are trained, if the record says."""
    if (ids := _numbers(record, "input_ids")) is None:
        raise ValueError(f"no field 'input_ids'; its fields are {list_fields(field_paths(record))} (see text_field)")
    masks = [mask != 0 for name in _MASKS if (mask := _numbers(record, name, len(ids))) is not None]
    attended = _numbers(record, "attention_mask", len(ids))
    real = np.ones(len(ids), bool) if attended is None else attended != 0
    if (labels := _numbers(record, "labels", len(ids))) is not None:
        if ((labels != ids) & (labels != IGNORED) & real).any():
            raise ValueError(f"each of 'labels' must be the id at its place, not shifted, or {IGNORED}")
        masks.append(labels != IGNORED)
    if ids[real].min(initial=0) < 0 or ids[real].max(initial=0) >= limit:
        raise ValueError(
            f"it holds token ids from {ids[real].min():,} to {ids[real].max():,}, outside the vocabulary "
            "(see model.tokenizer and model.args.vocab_size)"
        )
    trained = np.all(masks, 0) if masks else None
    for places in np.split(np.arange(len(ids)), _starts(record, len(ids), attended)):
        if len(places := places[real[places]]):
            yield ids[places], None if trained is None else trained[places]


def _starts(record: Record, length: int, attended: np.ndarray | None) -> np.ndarray:
    """Return where each sequence starts, in a record that is packed already."""
    if (lengths := _numbers(record, "seq_lengths")) is not None:
        if lengths.sum() > length or lengths.min(initial=0) < 0:
            raise ValueError(f"'seq_lengths' does not divide the {length:,} of 'input_ids'")
        return np.cumsum(lengths)
    if (positions := _numbers(record, "position_ids", length)) is not None:
        return np.flatnonzero(positions == 0)
    return np.flatnonzero([] if attended is None else np.diff(attended)) + 1  # axolotl numbers the sequences in it.


def _numbers(record: Record, name: str, length: int | None = None) -> np.ndarray | None:
    value: Any = parsed(value_of(record, name))
    if value is None:
        return None
    numbers = np.array(value if isinstance(value, list) and not any(isinstance(v, list) for v in value[:1]) else None)
    if numbers.ndim != 1 or (numbers.size and numbers.dtype.kind not in "iub"):
        raise ValueError(f"{name!r} holds {shown(value)}, not a list of whole numbers")
    if length not in (None, len(numbers)):
        raise ValueError(f"{name!r} has {len(numbers):,} entries, and 'input_ids' has {length:,}")
    return numbers.astype(np.int64)
