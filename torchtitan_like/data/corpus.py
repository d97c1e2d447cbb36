"""A run's training data: its open sources, and the order over them."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

from torchtitan_like.config import JobConfig
from torchtitan_like.config.data import Data
from torchtitan_like.console import notice
from torchtitan_like.data.cache import cache_folder
from torchtitan_like.data.encoding.tokenizer import as_encoder
from torchtitan_like.data.listing.file_names import is_remote
from torchtitan_like.data.opening import OpenSource, edition_of, open_source, opener_class
from torchtitan_like.data.ordering.passes import Segment, SourceOrder, merged_segments
from torchtitan_like.data.ordering.plan import Timeline, find_saved_step
from torchtitan_like.data.ordering.stream import Sample, Samples
from torchtitan_like.data.sources import validation_sources
from torchtitan_like.data.validation_set import open_validation_sources
from torchtitan_like.errors import ConfigError

if TYPE_CHECKING:
    from torchtitan_like.data.saved_step import SavedStep
    from torchtitan_like.data.streaming.cache import StreamCache
    from torchtitan_like.data.streaming.order import StreamOrder
    from torchtitan_like.data.streaming.source import StreamedSource


class Corpus:
    """Opening it prepares whatever the cache lacks, except of streamed sources."""

    def __init__(self, config: JobConfig, tokenizer: Any, found: tuple[SavedStep | None, bool] | None = None) -> None:
        """It reads its sources as they were read until a saved step: the one in `found`, or else the run's newest."""
        self.config, self.encoder = config, as_encoder(tokenizer)
        self.found = found or find_saved_step(config)
        self.edition = edition_of(config, self.found[0])
        self.sources = opener_class(self.edition).training_sources(config, *self.found)
        self.names = list(self.sources)
        self.cache: StreamCache | None = None
        self.protected = None
        if config.data.decontaminate:
            from torchtitan_like.data.cleaning.protected import protected_text

            self.protected = protected_text(config, self.encoder, self.found)
        for key in ("cache_max_gb", "stream_window"):
            is_set = getattr(config.data, key) != Data.model_fields[key].default
            if is_set and not any(source.stream for source in self.sources.values()):
                raise ConfigError(f"data.{key} is for streamed sources, and none is; set a source's stream = true")
        self.opened = self._open_sources()
        self.streamed = {place: each for place, each in enumerate(self.opened) if not isinstance(each, OpenSource)}
        self._planned: tuple[SavedStep | None, list[int]] | None = None
        self.follow(None)

    def _open_sources(self) -> list[OpenSource | StreamedSource]:
        """No source trains on what validation reads, whether that is a separate set or held out of any source."""
        config, (saved, _) = self.config, self.found
        validated = self._separate_sets()
        whole = {
            name: open_source(name, source, self.encoder, config, self.edition, protected=self.protected)
            for name, source in self.sources.items()
            if not source.stream
        }
        may_hold_out = (
            config.validation.enable or config.validation.fraction or any(each.fraction for each in whole.values())
        )
        if may_hold_out and not validation_sources(config):
            validated = list(open_validation_sources(config, self.encoder, self.found, known=whole).values())
        earlier = saved.sources() if saved else []
        return [
            self._for_training(whole[name], validated, earlier) if name in whole else self._streamed(name, validated)
            for name in self.names
        ]

    def _separate_sets(self) -> list[OpenSource]:
        """Open the separate validation sets.

        With validation off, `eval` may still read them later, so they count if that takes no download.
        """
        config, sources = self.config, validation_sources(self.config).values()
        local = [source for source in sources if not is_remote(source.path)]
        if config.validation.enable:
            for source in local:  # A mistyped path is refused before the long wait.
                opener_class(self.edition).list_files(source, separate=True, cache=cache_folder(config))
        if sources and (config.validation.enable or len(local) == len(sources)):
            with suppress(ConfigError):  # The default validator reports it, and another may read other formats.
                longest = max(config.training.lengths)
                return list(open_validation_sources(config, self.encoder, self.found, longest).values())
        return []

    def _for_training(self, opened: OpenSource, validated: list[OpenSource], earlier: list[Any]) -> OpenSource:
        # What a source holds out by hash includes all of its own copies.
        others = [each for each in validated if each is not opened or each.choice == "one document"]
        opened = opened.leaving_out(others, earlier)
        if not len(opened.training):
            problem = (
                f"{opened.opener.recipe.source.path} has {opened.tokens:,} tokens to train on, fewer than the "
                f"{self.config.training.seq_len + 1:,} of one sequence; add data, or lower training.seq_len"
            )
            raise ConfigError(". ".join([problem, *opened.split.remarks]))
        return opened

    def _streamed(self, name: str, validated: list[OpenSource]) -> StreamedSource:
        from torchtitan_like.data.streaming.cache import StreamCache
        from torchtitan_like.data.streaming.source import StreamedSource

        config = self.config
        self.cache = self.cache or StreamCache(cache_folder(config), config.data.cache_max_gb)
        opener = opener_class(self.edition)(name, self.sources[name], self.encoder, config, protected=self.protected)
        return StreamedSource(opener, self.cache, validated)

    def follow(self, origin: SavedStep | None) -> None:
        """Plan the order anew, from the first step or from after the `origin` of a branch."""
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
    def orders(self) -> list[tuple[SourceOrder | StreamOrder, int]]:
        """Each source's order, with the number of its samples that the runs before took."""
        until = max(self.timeline.after + 1, self.config.training.seq_lens[-1][0])
        return [
            (
                opened.order(self.key(source), self.segments(source, until)),
                sum(count for *_, count in self.earlier[source].get("legs", ())),
            )
            for source, opened in enumerate(self.opened)
        ]

    def taken(self, source: int, step: int) -> int:
        """Return how many of a source's samples this run and those before it have taken by the end of a step."""
        return self.orders[source][1] + self.timeline.counts(step)[source]

    def reach(self, step: int) -> None:
        """Wait until the streamed sources have the windows of a step, and let go of those before the last step's."""
        for source in self.streamed:
            order: Any = self.orders[source][0]
            order.reach(self.taken(source, step - 2), self.taken(source, step))

    def announce(self) -> None:
        """Print the summary. It opens each streamed source where the run is, so that a fault stops it at the start."""
        for number, source in self.streamed.items():
            order: Any = self.orders[number][0]
            source.open_current(first=order.visit_of(0).cut.window)
        if self.cache:
            self.cache.check_limit()
        lines, config = [self.summary()], self.config
        if self.origin or config.training.seq_len_schedule or not config.checkpoint.initial_load_model_only:
            from torchtitan_like.data.resuming import stage_remarks

            lines += stage_remarks(self)
        notice("\n".join(lines))

    def fetching_ahead(self) -> AbstractContextManager[None]:
        return self.cache.fetching_ahead() if self.cache else nullcontext()

    def find(self, index: int) -> tuple[int, Samples, int]:
        """Return the source of the run's sample `index`, the samples among which it is, and its number there."""
        source, count = self.timeline.order.at(index)
        order, before = self.orders[source]
        return source, *order.at(before + count)

    def sample(self, index: int) -> Sample:
        _, samples, number = self.find(index)
        return samples.sample(number, self.config.data.document_masking)

    def summary(self) -> str:
        """Tabulate each source's tokens, its share of the whole run, and how often the run goes through it."""
        steps, width = self.config.training.steps, max(len("source"), *map(len, self.names))
        tokens = [self.timeline.tokens(source, steps) for source in range(len(self.names))]
        lines = [f"{'source':<{width}} {'tokens':>17} {'share':>7} {'epochs':>8}"]
        remarks: list[str] = []
        for number, ((name, source), opened) in enumerate(zip(self.sources.items(), self.opened, strict=True)):
            epochs = self.orders[number][0].epochs(sum(segment.samples for segment in self.segments(number, steps)))
            shown, share = f"{epochs:,.2f}" if epochs >= 0.1 else f"{epochs:.2g}", tokens[number] / max(1, sum(tokens))
            size = f"about {opened.tokens:,}" if source.stream else f"{opened.tokens:,}"
            lines.append(f"{name:<{width}} {size:>17} {share:>7.1%} {shown:>8}")
            remarks += opened.remarks
        if jumps := self.steps.jumps:
            remarks.append(f"data.skip_steps: from step {jumps[-1]} on, step N takes batch N + {len(jumps)}")
        return "\n".join(lines + remarks)
