"""The data that validation reads: separate sets, or what the training sources hold out."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from torchtitan_like.config import JobConfig
from torchtitan_like.console import notice
from torchtitan_like.data.batches import Transform, collate, counting_samples, share_of, with_images
from torchtitan_like.data.encoding.tokenizer import Encoder, as_encoder
from torchtitan_like.data.listing.file_names import is_remote
from torchtitan_like.data.opening import OpenSource, edition_of, open_source, opener_class
from torchtitan_like.data.ordering.plan import find_saved_step
from torchtitan_like.data.ordering.stream import Samples
from torchtitan_like.data.sources import validation_sources
from torchtitan_like.errors import ConfigError
from torchtitan_like.protocols import Batch
from torchtitan_like.seeding import derive_seed

if TYPE_CHECKING:
    from torchtitan_like.data.dataset import Rows
    from torchtitan_like.data.saved_step import SavedStep


@dataclass
class ValidationSet:
    """The same samples in every validation and in every layout."""

    name: str
    samples: Samples
    count: int
    """How many of the samples are read, spread evenly over the set."""
    encoder: Encoder | None
    """None when the run's tokenizer does not know these tokens."""
    lost_bytes: float
    """For each token, the bytes of its source's text that the tokenizer normalised away."""
    config: JobConfig
    image_processor: Any = None

    @classmethod
    def of_rows(cls, rows: Rows, config: JobConfig) -> ValidationSet:
        """Their ids may be any tokenizer's, so there are no bits per byte."""
        return cls("dataset", cast(Samples, rows), _divide(_limit(config), [len(rows)])[0], None, 0, config)

    def shares(
        self, dp_world_size: int = 1, dp_rank: int = 0, transform: Transform | None = None
    ) -> Iterator[tuple[Batch, float]]:
        """Give a data rank's share of each batch, and the bytes of text in its labels. All ranks get as many."""
        training, masking = self.config.training, self.config.data.document_masking
        batch_size = training.batch_size_at(1)
        for first in range(0, self.count, batch_size):
            places, _ = share_of(range(first, first + batch_size), dp_world_size, dp_rank)
            numbers = [place * len(self.samples) // self.count for place in places if place < self.count]
            samples = [self.samples.sample(number, masking) for number in numbers]
            batch = collate(samples, -(-batch_size // dp_world_size), training.seq_len, masking)
            batch = with_images(batch, samples, self.image_processor)
            scored = batch[1] >= 0
            labels, before = batch[1][scored].numpy(), batch[0]["input"][scored].numpy()
            text_bytes = self.encoder.count_bytes(labels, before) + self.lost_bytes * len(labels) if self.encoder else 0
            if self.config.data.pairs:
                batch, text_bytes = counting_samples(batch), 0
            if transform is not None:
                from torchtitan_like.data.transforms import transformed

                batch = transformed(batch, transform, [derive_seed(training.seed, "validation", n) for n in numbers])
            yield batch, text_bytes


def open_validation_sets(
    job_config: JobConfig, tokenizer: Any, path: str | None = None, seq_len: int | None = None
) -> list[ValidationSet]:
    """Open the sets that the config validates on, or the one at `path`. `validation.steps` limits them together."""
    config, encoder = job_config.model_copy(deep=True), as_encoder(tokenizer)
    if path is not None:
        settings = config.validation
        config.validation = type(settings)(dataset_path=path, steps=settings.steps)
    opened = open_validation_sources(config, encoder, find_saved_step(config), seq_len)
    config = config.at_length(seq_len or config.training.seq_len)
    if validation_sources(config):
        for remark in (remark for source in opened.values() for remark in source.remarks):
            notice(remark)
    if not opened:
        raise ConfigError("this run holds nothing out, so there is no validation data; set validation.dataset_path")
    for name, source in opened.items():
        if not len(source.validation):
            raise ConfigError(f"{name} has too little text to validate on; add data, or set validation.dataset_path")
    counts = _divide(_limit(config), [len(source.validation) for source in opened.values()])
    images = encoder and encoder.images
    return [
        ValidationSet(
            name, source.validation, count, encoder if source.decodable else None, source.lost_bytes, config, images
        )
        for (name, source), count in zip(opened.items(), counts, strict=True)
    ]


def _limit(config: JobConfig) -> int | None:
    return config.validation.steps * config.training.batch_size_at(1) if config.validation.steps > 0 else None


def open_validation_sources(
    config: JobConfig,
    encoder: Encoder | None,
    found: tuple[SavedStep | None, bool],
    seq_len: int | None = None,
    known: Mapping[str, OpenSource] | None = None,
) -> dict[str, OpenSource]:
    """Open the separate sets, or else the training sources that hold something out.

    `found` is what `find_saved_step` gives, and `known` has training sources that are open already.
    """
    edition = edition_of(config, found[0])
    sources = opener_class(edition).training_sources(config, *found)
    config, opened = config.at_length(seq_len or config.training.seq_len), {}
    for name, source in validation_sources(config).items():
        if (samples := _limit(config)) and is_remote(source.path) and source.max_tokens is None:
            source = source.model_copy(update={"max_tokens": samples * config.training.seq_len + 1})
        opened[name] = open_source(name, source, encoder, config, edition, separate=True)
    if opened:
        return opened
    held: dict[str, OpenSource | None] = dict(known or {})
    if any(source.stream for source in sources.values()):
        from torchtitan_like.data.streaming.source import open_held_out

        held |= open_held_out(sources, partial(opener_class(edition), encoder=encoder, config=config), *found)
    for name, source in sources.items():
        each = held[name] if name in held else open_source(name, source, encoder, config, edition)
        if each and each.fraction:
            opened[name] = each
    return opened


def _divide(limit: int | None, sizes: Sequence[int]) -> list[int]:
    """Give each set an equal part of the limit, of at least one sample. What a small set leaves goes to the others."""
    counts = list(sizes)
    if limit is not None:
        for done, place in enumerate(sorted(range(len(sizes)), key=sizes.__getitem__)):
            counts[place] = min(sizes[place], max(1, limit // (len(sizes) - done)))
            limit -= counts[place]
    return counts
