"""A run's training data: its open sources, and the order over them."""

import bisect
import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import TYPE_CHECKING, Any

from torchtitan_like.config import JobConfig
from torchtitan_like.config.data import Data
from torchtitan_like.data.encoding.tokenizer import as_encoder
from torchtitan_like.data.listing.files import is_remote
from torchtitan_like.data.opening import Opener, OpenSource, cache_folder, open_source
from torchtitan_like.data.ordering.passes import Segment, SourceOrder, merged_segments
from torchtitan_like.data.ordering.plan import SavedStep, Timeline, resumes_first_rules, settled_sources
from torchtitan_like.data.ordering.stream import Sample, Samples
from torchtitan_like.errors import ConfigError
from torchtitan_like.redact import redact

if TYPE_CHECKING:
    from torchtitan_like.data.streaming.cache import StreamCache
    from torchtitan_like.data.streaming.order import StreamOrder
    from torchtitan_like.data.streaming.source import StreamedSource


class Corpus:
    """Opening it prepares whatever the cache lacks, except of streamed sources."""

    def __init__(
        self, config: JobConfig, tokenizer: Any, by_first_rules: bool | None = None, saved: SavedStep | None = None
    ) -> None:
        """Unless told, it follows the rules and the limits of the run that it resumes."""
        self.config, self.encoder = config, as_encoder(tokenizer)
        self.by_first_rules = resumes_first_rules(config) if by_first_rules is None else by_first_rules
        self.sources = settled_sources(config, saved and (saved, True))
        self.names = list(self.sources)
        self.cache: StreamCache | None = None
        self.protected = None
        if config.data.decontaminate:
            from torchtitan_like.data.cleaning.protected import protected_text

            self.protected = protected_text(config, self.encoder, saved)
        for key in ("cache_max_gb", "stream_window"):
            is_set = getattr(config.data, key) != Data.model_fields[key].default
            if is_set and not any(source.stream for source in self.sources.values()):
                raise ConfigError(f"data.{key} is for streamed sources, and none is; set a source's stream = true")
        self.opened = [self._open(name) for name in self.names]
        self.streamed = {place: each for place, each in enumerate(self.opened) if not isinstance(each, OpenSource)}
        for source in self.streamed.values():
            others = (other for other in self.opened if other is not source and other.fraction)
            source.overlapping = [other for other in others if _paths(source) & _paths(other)]
        self._planned: tuple[SavedStep | None, list[int]] | None = None
        self.follow(None)

    def _open(self, name: str) -> "OpenSource | StreamedSource":
        source, config = self.sources[name], self.config
        if source.stream:
            from torchtitan_like.data.streaming.cache import StreamCache
            from torchtitan_like.data.streaming.source import StreamedSource

            self.cache = self.cache or StreamCache(cache_folder(config), config.data.cache_max_gb)
            opener = Opener(name, source, self.encoder, config, False, self.by_first_rules, self.protected)
            return StreamedSource(opener, self.cache)
        opened = open_source(name, source, self.encoder, config, False, self.by_first_rules, self.protected)
        if not len(opened.training):
            problem = (
                f"{source.path} has {opened.tokens:,} tokens to train on, fewer than the "
                f"{config.training.seq_len + 1:,} of one sequence; add data, or lower training.seq_len"
            )
            raise ConfigError(". ".join([problem, *opened.split.remarks]))
        return opened

    def follow(self, origin: SavedStep | None) -> None:
        """Plan the order anew: from the first step, or from after one whose run took its own way."""
        plan = origin, list(self.config.data.skip_steps)
        if plan == self._planned:
            return
        if self._planned is None or origin != self._planned[0]:
            self._match_sources(origin.sources() if origin else [])
        self._planned = plan
        sizes = [len(each.training) for each in self.opened if isinstance(each, OpenSource)]
        self.origin = origin
        self.timeline = Timeline(self.config, None if self.streamed else sizes, origin.step if origin else 0)
        self.steps, self.phases = self.timeline.steps, self.timeline.phases
        vars(self).pop("orders", None)

    def _match_sources(self, unclaimed: list[dict[str, Any]]) -> None:
        self.earlier: list[dict[str, Any]] = []
        """For each source, what the runs before took of the same tokens; empty for a new one."""
        before = unclaimed
        for number, opened in enumerate(self.opened):
            self.earlier.append(next((was for was in unclaimed if opened.continues(was)), {}))
            unclaimed = [was for was in unclaimed if was is not self.earlier[-1]]
            if number in self.streamed:
                self.streamed[number].begin(self.earlier[-1].get("stream"), self.key(number), before)

    def recall(self, past: dict[str, Any]) -> None:
        """Tell the streamed sources what a loader's state says they have read, so that they need not read it again."""
        for number, source in self.streamed.items():
            if (was := past["sources"].get(str(number))) and source.continues(was):
                source.resume(was["stream"])
                vars(self).pop("orders", None)

    def key(self, source: int) -> int:
        return self.earlier[source].get("key", source)

    def segments(self, source: int, until: int) -> list[Segment]:
        seed = self.config.training.seed if self.config.data.shuffle else None
        own = [Segment(seq_len, seed, count) for seq_len, count in self.timeline.stretches(source, until)]
        return merged_segments([*(Segment(*segment) for segment in self.earlier[source].get("legs", ())), *own])

    @cached_property
    def orders(self) -> "list[tuple[SourceOrder | StreamOrder, int]]":
        """Each with the number of samples that the runs before took."""
        until = max(self.timeline.after + 1, self.config.training.seq_lens[-1][0])
        return [
            (
                opened.order(self.key(source), self.segments(source, until)),
                sum(count for *_, count in self.earlier[source].get("legs", ())),
            )
            for source, opened in enumerate(self.opened)
        ]

    def taken(self, source: int, step: int) -> int:
        """How many of a source's samples this run and those before it have taken by the end of a step."""
        return self.orders[source][1] + self.timeline.counts(step)[source]

    def reach(self, step: int) -> None:
        """Wait until the streamed sources have the windows of a step, and let go of those before the last step's."""
        for source in self.streamed:
            order: Any = self.orders[source][0]
            order.reach(self.taken(source, step - 2), self.taken(source, step))

    def check_streams(self) -> None:
        """Open each streamed source where the run is, so that what would stop it later does so at the start."""
        self._refuse_training_on_held_text()
        for number, source in self.streamed.items():
            order: Any = self.orders[number][0]
            source.open_current(first=order.visit_of(0).cut.window)
        if self.cache:
            self.cache.check_limit()

    def _refuse_training_on_held_text(self) -> None:
        """Only a streamed source can leave out what another holds out, and only if that is whole documents."""
        for holder, other in itertools.permutations(self.opened if self.streamed else (), 2):
            are_whole = isinstance(holder, OpenSource), isinstance(other, OpenSource)
            if all(are_whole) or not (held := holder.held_out) or (held.holds_documents and not are_whole[1]):
                continue
            held_paths = {file.shard.files[file.number].path for file in held.stream.files}
            for path in sorted(_paths(other) & held_paths)[:1]:
                raise ConfigError(
                    f"{other.opener.name} would train on what {holder.opener.name} holds out of {redact(path)}; "
                    "give them different files, or set validation.dataset_path"
                )

    def fetching_ahead(self) -> AbstractContextManager[None]:
        return self.cache.fetching_ahead() if self.cache else nullcontext()

    def find(self, index: int) -> tuple[int, Samples, int]:
        """The source of sample `index` of the run, the cut of it that has the sample, and its number there."""
        source, count = self.timeline.order.at(index)
        order, before = self.orders[source]
        return source, *order.at(before + count)

    def locate(self, index: int) -> tuple[int, int]:
        source, _, number = self.find(index)
        return source, number

    def sample(self, index: int) -> Sample:
        _, samples, number = self.find(index)
        return samples.sample(number, self.config.data.document_masking)

    def summary(self) -> str:
        """Each source's tokens, its share of the whole run, and how often the run goes through it."""
        steps, width = self.config.training.steps, max(len("source"), *map(len, self.names))
        tokens = [self.timeline.tokens(source, steps) for source in range(len(self.names))]
        lines = [f"{'source':<{width}} {'tokens':>17} {'share':>7} {'epochs':>8}"]
        remarks: list[str] = []
        for number, ((name, source), opened) in enumerate(zip(self.sources.items(), self.opened, strict=True)):
            epochs = self.orders[number][0].epochs(sum(segment.samples for segment in self.segments(number, steps)))
            shown, share = f"{epochs:,.2f}" if epochs >= 0.1 else f"{epochs:.2g}", tokens[number] / max(1, sum(tokens))
            size = f"about {opened.tokens:,}" if source.stream else f"{opened.tokens:,}"
            lines.append(f"{name:<{width}} {size:>17} {share:>7.1%} {shown:>8}")
            remarks += [*opened.remarks, *self._repeats(number)]
            if epochs > 1 and source.max_tokens and is_remote(source.path):
                remarks.append(f"{name} repeats within its max_tokens of {source.max_tokens:,}, which a resume keeps")
        if jumps := self.steps.jumps:
            remarks.append(f"data.skip_steps: from step {jumps[-1]} on, step N takes batch N + {len(jumps)}")
        return "\n".join(lines + remarks)

    def _repeats(self, source: int) -> Iterator[str]:
        """In a run of stages, from which steps on a source has nothing unseen to give."""
        training, (order, before) = self.config.training, self.orders[source]
        if self.config.checkpoint.initial_load_model_only and not (self.origin or training.seq_len_schedule):
            return
        steps = range(self.timeline.after + 1, training.steps + 1)
        firsts: dict[int, int] = {}
        for count, seq_len in order.exhausted:
            place = bisect.bisect_right(steps, max(0, count - before), key=lambda n: self.timeline.counts(n)[source])
            if place < len(steps) and training.seq_len_at(steps[place]) == seq_len:
                firsts[steps[place]] = seq_len
        for step, seq_len in firsts.items():
            left = f"has no unseen sample of {seq_len:,} tokens left at step {step}"
            yield f"{self.names[source]} {left}, and repeats text from there"


def _paths(source: "OpenSource | StreamedSource") -> set[str]:
    return {file.path for file in source.opener.files}
