"""`Trainer(config, dataset=...)`: each row of a torch or `datasets` data set of token ids is a sample."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset
from xxhash import xxh3_64_intdigest

from torchtitan_like.config import JobConfig
from torchtitan_like.data.batches import Transform, collate, share_of
from torchtitan_like.data.cache import digest
from torchtitan_like.data.opening import DEFAULT_FRACTION, DEFAULT_HELD_OUT_TOKENS
from torchtitan_like.data.ordering.order import Steps, permute, visit
from torchtitan_like.data.ordering.stream import Sample
from torchtitan_like.data.transforms import transformed
from torchtitan_like.errors import ConfigError
from torchtitan_like.protocols import IGNORE_INDEX, Batch
from torchtitan_like.seeding import derive_seed

_FORMS = 'a row is a sequence of token ids, or {"input_ids": ids} with optional "labels" and "attention_mask"'
_LOOKED_AT = 64
"""So many rows, spread over the data set, are checked at the start and recognised at a resume."""
_EMPTY = Sample(np.zeros(1, np.int64))
"""Like any row of one token, it trains nothing."""


@dataclass
class Rows:
    """Some rows of a data set. `places` count in one fixed shuffle, of which validation takes the start."""

    dataset: Any
    places: range
    seq_len: int
    vocab_size: int | None
    held_out: frozenset[int] = frozenset()
    """The hashes of validation's rows. A copy of one trains nothing, so that no start has to read every row."""

    def __len__(self) -> int:
        return len(self.places)

    def sample(self, index: int, with_starts: bool = False) -> Sample:
        is_whole = len(self.places) == len(self.dataset)
        number = index if is_whole else permute(self.places[index], len(self.dataset), key=0)
        row = self.dataset[number]
        try:
            sample = self._checked(*_ids_and_labels(row))
        except (TypeError, ValueError) as error:
            raise ConfigError(f"row {number} of the data set: {error}") from None
        return _EMPTY if _hash(sample) in self.held_out else sample

    def spread(self) -> list[Sample]:
        return [self.sample(index) for index in range(0, len(self), -(-len(self) // _LOOKED_AT))]

    def _checked(self, ids: np.ndarray, labels: np.ndarray | None) -> Sample:
        if len(ids) > self.seq_len + 1:
            raise ValueError(
                f"it has {len(ids):,} ids, and training.seq_len = {self.seq_len:,} takes one more than itself; "
                "raise that, or cut the rows"
            )
        if len(outside := ids[(ids < 0) | (ids >= (self.vocab_size or np.inf))]):
            raise ValueError(
                f"the id {outside[0]:,} is outside the model's vocabulary; set model.tokenizer to the one that made "
                "it, or model.args.vocab_size"
            )
        if labels is not None and (labels.shape != ids.shape or ((labels != ids) & (labels != IGNORE_INDEX)).any()):
            raise ValueError(f"each label must be its own position's id, or {IGNORE_INDEX}; the trainer shifts them")
        if not len(ids):
            return _EMPTY
        return Sample(ids, trained=None if labels is None else labels != IGNORE_INDEX)


def _hash(sample: Sample) -> int:
    return xxh3_64_intdigest(sample.tokens.tobytes())


def _ids_and_labels(row: Any) -> tuple[np.ndarray, np.ndarray | None]:
    if isinstance(row, Mapping):
        key = next((key for key in ("input_ids", "tokens", "ids") if key in row), None)
        if key is None:
            raise ValueError(f"it has the keys {', '.join(map(str, row))}; {_FORMS}")
        ids, labels = _ids(row[key]), _ids(row["labels"]) if "labels" in row else None
        if "attention_mask" not in row:
            return ids, labels
        real = np.asarray(row["attention_mask"]) != 0
        if real.shape != ids.shape or (labels is not None and labels.shape != ids.shape):
            raise ValueError("its columns differ in length")
        return ids[real], None if labels is None else labels[real]
    if not isinstance(row, tuple | list) or not len(row) or not np.ndim(row[0]):
        return _ids(row), None
    if len(row) == 1:  # As a `TensorDataset` gives it.
        return _ids(row[0]), None
    if len(row) == 2 and not isinstance(row[0], Mapping):
        inputs, labels = map(_ids, row)
        ids = np.append(inputs, labels[-1:].clip(min=0))
        if inputs.shape == labels.shape and ((labels == ids[1:]) | (labels == IGNORE_INDEX)).all():
            return ids, np.append(IGNORE_INDEX, labels)
    raise ValueError(f"it is no pair of inputs and the tokens after them; {_FORMS}")


def _ids(value: Any) -> np.ndarray:
    ids = np.asarray(value)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        what = "text" if ids.dtype.kind in "US" else f"{ids.dtype} values of the shape {list(ids.shape)}"
        raise ValueError(f"it holds {what}; {_FORMS}")
    return ids.astype(np.int64)


def split_rows(dataset: Any, config: JobConfig, vocab_size: int | None, holds_out: bool) -> tuple[Rows, Rows]:
    """Divide a data set into the rows for training and those for validation."""
    if isinstance(dataset, dict):
        raise ConfigError(f"the data set has the splits {', '.join(map(str, dataset))}; give one of them")
    if isinstance(dataset, IterableDataset | str) or not (
        hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    ):
        raise ConfigError(
            f"dataset= needs rows that can be counted and indexed, so that every layout takes the same, and got a "
            f"{type(dataset).__name__}; name files in training.dataset_path, or give a stream to a build_dataloader_fn"
        )
    size, fraction, seq_len = len(dataset), config.validation.fraction, config.training.seq_len
    wanted = size * fraction if fraction else min(size * DEFAULT_FRACTION, DEFAULT_HELD_OUT_TOKENS / seq_len)
    held = max(1, round(wanted)) if fraction or holds_out else 0
    if size <= held:
        raise ConfigError(f"the data set has {size} rows, which leaves none to train on")
    validation = Rows(dataset, range(held), seq_len, vocab_size)
    hashes = frozenset(_hash(validation.sample(index)) for index in range(held))
    training = Rows(dataset, range(held, size), seq_len, vocab_size, hashes)
    if held and all(sample is _EMPTY for sample in training.spread()):
        raise ConfigError("the data set's rows are copies of those that validation holds out; give it other rows")
    return training, validation


class RowLoader:
    """Sample i of the run is a function of the seed and i, as with the default loader. An epoch has each row once."""

    def __init__(
        self,
        rows: Rows,
        transform: Transform | None,
        *,
        dp_world_size: int,
        dp_rank: int,
        job_config: JobConfig,
        **_: Any,
    ) -> None:
        self.rows, self.transform, self.config, self.share = rows, transform, job_config, (dp_world_size, dp_rank)
        self.order, self.steps = Steps(job_config.training, job_config.data.skip_steps), 0
        self.seed = job_config.training.seed if job_config.data.shuffle else None
        self.fingerprint = digest(len(rows), *(sample.tokens.tobytes() for sample in rows.spread()))

    def __iter__(self) -> Iterator[Batch]:
        training = self.config.training
        while True:
            self.steps += 1
            indices, count = share_of(self.order.samples(self.steps), *self.share)
            samples = [self.rows.sample(visit(index, len(self.rows), 0, self.seed)) for index in indices]
            batch = collate(samples, count, training.seq_len, self.config.data.document_masking)
            seeds = [derive_seed(training.seed, "sample", index) for index in indices] if self.transform else []
            yield transformed(batch, self.transform, seeds) if self.transform else batch

    def start_after(self, step: int) -> None:
        self.steps = step

    def state_dict(self) -> dict[str, Any]:
        past = {"rows": self.fingerprint, "seed": self.seed, "samples": self.order.end(self.steps)}
        return {"layout_independent": True, "dataset_version": 1, "steps": self.steps, **past}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps = state.get("steps", 0)
        if state != self.state_dict():
            raise ConfigError(
                "the run's earlier steps took other samples than this data set, seed and batch size give; undo the "
                "change, or start the data over with --checkpoint.exclude_from_loading dataloader"
            )
