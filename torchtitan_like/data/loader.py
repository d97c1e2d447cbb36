"""The default `build_dataloader_fn`: one batch a step, found by index, so that it resumes on any layout."""

import itertools
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import Dataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from torchtitan_like.capabilities import declares
from torchtitan_like.checkpoint.manifest import SavedState
from torchtitan_like.config import JobConfig
from torchtitan_like.data.batches import (
    DocumentTransform,
    Transform,
    collate,
    counting_samples,
    share_of,
    with_images,
)
from torchtitan_like.data.corpus import Corpus
from torchtitan_like.data.ordering.history import describe_past
from torchtitan_like.data.ordering.plan import STATE_VERSION
from torchtitan_like.data.ordering.stream import Sample
from torchtitan_like.data.sources import training_sources
from torchtitan_like.errors import ConfigError, RunError
from torchtitan_like.protocols import Batch
from torchtitan_like.runtime.device import device_type
from torchtitan_like.seeding import derive_seed


@dataclass
class Shares(Dataset[Batch]):
    """A data rank's share of each step's global batch, by step."""

    corpus: Corpus
    dp_world_size: int = 1
    dp_rank: int = 0
    transform: Transform | None = None
    document_transforms: Mapping[str, DocumentTransform] = field(default_factory=dict)

    def sample(self, index: int) -> Sample:
        source, samples, number = self.corpus.find(index)
        name, config = self.corpus.names[source], self.corpus.config
        if name not in self.document_transforms:
            return samples.sample(number, config.data.document_masking)
        if (sample := samples.sample(number, True)).trained is not None:
            raise ConfigError(f"the spec transforms the documents of {name}, which would lose their trained parts")
        from torchtitan_like.data.transforms import with_documents_changed

        seed = derive_seed(config.training.seed, "documents", index)
        return with_documents_changed(sample, self.document_transforms[name], seed)

    def __getitem__(self, step: int) -> Batch:
        corpus, config = self.corpus, self.corpus.config
        indices, rows = share_of(corpus.steps.samples(step), self.dp_world_size, self.dp_rank)
        try:
            samples = [self.sample(index) for index in indices]
            batch = collate(samples, rows, config.training.seq_len_at(step), config.data.document_masking)
            batch = with_images(batch, samples, corpus.encoder and corpus.encoder.images)
        except (ConfigError, RunError):
            if get_worker_info() is None:
                raise
            return ()  # type: ignore[return-value]  # The rank then meets it too, without a worker's traceback.
        if config.data.pairs:
            batch = counting_samples(batch)
        if self.transform is None:
            return batch
        from torchtitan_like.data.transforms import transformed

        return transformed(batch, self.transform, [derive_seed(config.training.seed, "sample", i) for i in indices])


@dataclass
class Position:
    """The steps that have been handed out. As a sampler, it gives the steps after them."""

    steps: int = 0

    def __iter__(self) -> Iterator[int]:
        return itertools.count(self.steps + 1)


def _as_it_is(batch: Batch) -> Batch:
    return batch


class Loader(StatefulDataLoader[Batch]):
    """Its state is our own count of steps: torchdata's would not load with another number of workers."""

    follows_seq_len_schedule = True

    def __init__(self, shares: Shares, num_workers: int, pin_memory: bool) -> None:
        self._shares, self.corpus, self.position = shares, shares.corpus, Position()
        self.labels_are_next_tokens = shares.transform is None
        start: dict[str, Any] = {}
        if num_workers and sys.platform == "linux":  # Any other start would have to pickle a spec's transform.
            from torchtitan_like.data.workers import end_only_with_the_rank

            start = {"multiprocessing_context": "fork", "worker_init_fn": end_only_with_the_rank}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*set_vital")  # torchdata calls what torch has deprecated.
            super().__init__(
                shares,
                batch_size=None,
                sampler=self.position,
                collate_fn=_as_it_is,
                num_workers=num_workers,
                pin_memory=pin_memory,
                generator=torch.Generator(),  # Or starting would draw from the generator that dropout uses.
                snapshot_every_n_steps=None,
                **start,
            )

    def __iter__(self) -> Iterator[Batch]:
        while True:
            self.corpus.reach(self.position.steps + 1)
            with self.corpus.fetching_ahead():
                for step, batch in enumerate(super().__iter__(), self.position.steps + 1):
                    inputs, labels = batch or self._shares[step]
                    self.position.steps = step
                    yield inputs, labels
                    if self.position.steps != step:  # A state was loaded meanwhile, so what was read ahead is wrong.
                        break
                    self.corpus.reach(step + 1)

    def state_dict(self) -> dict[str, Any]:
        corpus, steps = self.corpus, self.position.steps
        past = describe_past(corpus, steps)
        for key, described in past["sources"].items():
            described |= corpus.orders[int(key)][0].record(corpus.taken(int(key), steps))
        return {
            "version": STATE_VERSION,
            "layout_independent": True,
            "edition": corpus.edition,
            "steps": steps,
            "samples": corpus.steps.end(steps),
            "past": past,
            "origin": corpus.origin and corpus.origin._asdict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        from torchtitan_like.data.resuming import resumed

        self._go_on(resumed(self.corpus, state), state["steps"])

    def go_on_from(self, run: SavedState, is_own: bool) -> None:
        """Do as `load_state_dict`, but a branch may differ in anything, and the data may start over."""
        from torchtitan_like.data.resuming import continued

        self._go_on(*continued(self.corpus, run, is_own))

    def _go_on(self, corpus: Corpus, steps: int) -> None:
        self.corpus = self._shares.corpus = corpus
        self.position.steps = steps

    def start_after(self, step: int) -> None:
        """Skip the steps that another trainer took. Each later step gets the batch that it has in any run."""
        self.position.steps = step

    # What follows is `TracesSamples`.
    @property
    def source_names(self) -> list[str]:
        return self.corpus.names

    def latest_samples(self) -> tuple[range, Sequence[int]]:
        batch = self.corpus.steps.samples(self.position.steps)
        return batch, share_of(batch, self._shares.dp_world_size, self._shares.dp_rank)[0]

    def latest_mix(self) -> Any:
        config = self.corpus.config
        weights = [weights for step, weights in self.corpus.phases if step <= max(1, self.position.steps)][-1]
        tokens = [opened.fingerprint for opened in self.corpus.opened]  # Two corpora may have one name.
        mix = [[source, weight] for source, weight in zip(tokens, weights, strict=True) if weight]
        return mix if config.data.shuffle else None

    def source_of(self, index: int) -> int:
        return self.corpus.timeline.order.at(index)[0]

    def origin_of(self, index: int) -> dict[str, Any]:
        source, samples, number = self.corpus.find(index)
        origins = [each for each in samples.origins(number) if each.start < len(self.corpus.sample(index).tokens) - 1]
        return {"source": self.corpus.names[source], "documents": [f"{each.path}:{each.line}" for each in origins]}

    def latest_batches(self, count: int) -> list[int]:
        return [self.corpus.steps.batch_number(self.position.steps - back) for back in reversed(range(count))]

    def skip(self, batches: list[int]) -> None:
        self.corpus.config.data.skip_steps = list(batches)
        self.corpus.follow(self.corpus.origin)


@declares("reads_sources")
def build_dataloader(
    *,
    dp_world_size: int,
    dp_rank: int,
    tokenizer: Any,
    job_config: JobConfig,
    transform: Transform | None = None,
    document_transforms: Mapping[str, DocumentTransform] | None = None,
) -> Loader:
    """Each batch is this data rank's whole share of a step, padded to the same number of rows on every rank.

    `transform` changes each sample, and `document_transforms` the documents of the sources that it names.
    """
    config = job_config.model_copy(deep=True)
    for name in (document_transforms or {}).keys() - (names := training_sources(config)).keys():
        raise ConfigError(f"the spec transforms the documents of {name!r}, and the sources are {', '.join(names)}")
    config.training.fill_in(dp_world_size)
    corpus = Corpus(config, tokenizer)
    saved, is_own = corpus.found
    if saved and (saved.state or saved.afresh):
        from torchtitan_like.data.resuming import follow_saved_step

        follow_saved_step(corpus, saved, is_own)
    corpus.announce()
    on_gpu = device_type(config.training.device) == "cuda"
    usual = 0 if not on_gpu else 4 if corpus.encoder and corpus.encoder.images else 1
    num_workers = usual if config.data.num_workers is None else config.data.num_workers
    shares = Shares(corpus, dp_world_size, dp_rank, transform, document_transforms or {})
    return Loader(shares, num_workers, pin_memory=on_gpu)
