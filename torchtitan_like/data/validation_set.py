"""The data that validation reads: separate sets, or what the training sources hold out."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

from torchtitan_like.checkpoint.past import past_of
from torchtitan_like.config import JobConfig
from torchtitan_like.console import is_speaker, notice
from torchtitan_like.data.batches import Transform, collate, counting_samples, share_of, transformed, with_images
from torchtitan_like.data.encoding.tokenizer import Encoder, as_encoder
from torchtitan_like.data.listing.files import is_remote, list_files
from torchtitan_like.data.opening import Opener, OpenSource, cache_folder, cached_stream, open_source
from torchtitan_like.data.ordering.plan import SavedStep, find_saved_step, resumes_first_rules, settled_sources
from torchtitan_like.data.ordering.stream import Samples
from torchtitan_like.data.sources import validation_sources
from torchtitan_like.errors import ConfigError
from torchtitan_like.protocols import Batch
from torchtitan_like.redact import redact
from torchtitan_like.seeding import derive_seed

if TYPE_CHECKING:
    from torchtitan_like.data.dataset import Rows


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
    def of_rows(cls, rows: "Rows", config: JobConfig) -> "ValidationSet":
        """Their ids may be any tokenizer's, so there are no bits per byte."""
        return cls("dataset", cast(Samples, rows), _divide(_limit(config), [len(rows)])[0], None, 0, config)

    def shares(
        self, dp_world_size: int = 1, dp_rank: int = 0, transform: Transform | None = None
    ) -> Iterator[tuple[Batch, float]]:
        """A data rank's share of each batch, and the bytes of text in its labels. All ranks get as many shares."""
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
                batch = transformed(batch, transform, [derive_seed(training.seed, "validation", n) for n in numbers])
            yield batch, text_bytes


def open_validation_sets(
    job_config: JobConfig, tokenizer: Any, path: str | None = None, seq_len: int | None = None
) -> list[ValidationSet]:
    """The sets that the config validates on, or the one at `path`. `validation.steps` limits them together."""
    config, encoder = job_config.model_copy(deep=True), as_encoder(tokenizer)
    if path is not None:
        settings = config.validation
        config.validation = type(settings)(dataset_path=path, steps=settings.steps)
    first = path is None and resumes_first_rules(config)
    opened = open_validation_sources(config, encoder, first, seq_len)
    config = config.at_length(seq_len or config.training.seq_len)
    if validation_sources(config):
        for remark in (remark for source in opened.values() for remark in source.remarks):
            notice(remark)
        _check_streamed_files(opened, config, refuses=path is None)
        _report_overlaps(opened, encoder, config)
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
    by_first_rules: bool,
    seq_len: int | None = None,
    saved: SavedStep | None = None,
) -> dict[str, OpenSource]:
    """Open the separate sets, or else the training sources that hold something out. `saved` replaces the run's own."""
    found = (saved, True) if saved else find_saved_step(config)
    sources, config = settled_sources(config, found), config.at_length(seq_len or config.training.seq_len)
    opened = {}
    for name, source in validation_sources(config).items():
        if (samples := _limit(config)) and is_remote(source.path) and source.max_tokens is None:
            source = source.model_copy(update={"max_tokens": samples * config.training.seq_len + 1})
        opened[name] = open_source(name, source, encoder, config, True, by_first_rules)
    if opened:
        return opened
    openers = {
        number: Opener(name, source, encoder, config, False, by_first_rules)
        for number, (name, source) in enumerate(sources.items())
        if source.stream
    }
    streamed = {}
    if openers:
        from torchtitan_like.data.streaming.source import open_held_out

        streamed = open_held_out(openers, *found)
    for number, (name, source) in enumerate(sources.items()):
        held = streamed[number] if source.stream else open_source(name, source, encoder, config, False, by_first_rules)
        if held and held.fraction:
            opened[name] = held
    return opened


def _report_overlaps(sets: dict[str, OpenSource], encoder: Encoder | None, config: JobConfig) -> None:
    """Training data that is not prepared, as where a model is only evaluated, is not fetched for this."""
    if not is_speaker():
        return
    from torchtitan_like.data.overlap import overlap_remarks

    first, sources = resumes_first_rules(config), settled_sources(config)
    streams = {name: cached_stream(each, encoder, config, first) for name, each in sources.items() if not each.stream}
    training = {name: stream for name, stream in streams.items() if stream}
    for name, opened in sets.items():
        if opened.stream.tokens and not config.data.decontaminate:
            for remark in overlap_remarks(name, opened.stream, training):
                notice(remark)


def _check_streamed_files(sets: dict[str, OpenSource], config: JobConfig, refuses: bool) -> None:
    """A streamed source's tokens are not there to be compared with the validation sets', but its files' names are."""
    validated = {file.path for opened in sets.values() for file in opened.opener.files if is_remote(file.path)}
    if not validated or (refuses and config.data.decontaminate):
        return
    first, rules = resumes_first_rules(config), past_of(config).record.rules
    for name, source in settled_sources(config).items():
        files = []
        with suppress(ConfigError):  # Where a model is only evaluated, its training data may never have been listed.
            files = list_files(source, False, cache_folder(config), first, True, rules) if source.stream else []
        for path in sorted(validated.intersection(file.path for file in files))[:1]:
            problem = f"{name} includes {redact(path)}, which validation reads too, so val_loss will be too low"
            if refuses:
                raise ConfigError(f"{problem}; leave it out of the source's path, or set data.decontaminate = true")
            notice(problem)


def _divide(limit: int | None, sizes: Sequence[int]) -> list[int]:
    """Equal parts of the limit, at least one sample each; what a small set cannot use goes to the larger ones."""
    counts = list(sizes)
    if limit is not None:
        for done, place in enumerate(sorted(range(len(sizes)), key=sizes.__getitem__)):
            counts[place] = min(sizes[place], max(1, limit // (len(sizes) - done)))
            limit -= counts[place]
    return counts
