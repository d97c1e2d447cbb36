"""A run's training data: its open sources, and the order over them."""

import bisect
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from torchtitan_like.config import JobConfig
from torchtitan_like.data.encoding.tokenizer import as_encoder
from torchtitan_like.data.listing.files import is_remote
from torchtitan_like.data.opening import open_source
from torchtitan_like.data.ordering.plan import Handover, Timeline, limited_sources, resumes_first_rules
from torchtitan_like.data.ordering.route import Leg, Route, merged_legs
from torchtitan_like.data.ordering.stream import Sample, Samples
from torchtitan_like.errors import ConfigError


class Corpus:
    """Opening it prepares whatever the cache lacks."""

    def __init__(
        self, config: JobConfig, tokenizer: Any, by_first_rules: bool | None = None, saved: Handover | None = None
    ) -> None:
        """Unless told, it follows the rules and the limits of the run that it resumes."""
        self.config, self.encoder = config, as_encoder(tokenizer)
        self.by_first_rules = resumes_first_rules(config) if by_first_rules is None else by_first_rules
        self.sources = limited_sources(config, saved and (saved, True))
        self.names = list(self.sources)
        self.opened = [
            open_source(name, source, self.encoder, config, by_first_rules=self.by_first_rules)
            for name, source in self.sources.items()
        ]
        for source, opened in zip(self.sources.values(), self.opened, strict=True):
            if not len(opened.training):
                raise ConfigError(
                    f"{source.path} has {opened.training.tokens:,} tokens to train on, fewer than the "
                    f"{config.training.seq_len + 1:,} of one sequence; add data, or lower training.seq_len"
                )
        self._planned: object = None
        self.follow(None)

    def follow(self, origin: Handover | None) -> None:
        """Plan the order anew: from the first step, or from after one whose run took its own way."""
        plan = origin, list(self.config.data.skip_steps)
        if plan == self._planned:
            return
        self._planned = plan
        sizes, unclaimed = [len(opened.training) for opened in self.opened], origin.sources() if origin else []
        self.origin, self.timeline = origin, Timeline(self.config, sizes, origin.step if origin else 0)
        self.steps, self.phases = self.timeline.steps, self.timeline.phases
        self.earlier: list[dict[str, Any]] = []
        """For each source, what the runs before took of the same tokens; empty for a new one."""
        for samples in (opened.training for opened in self.opened):
            same = (was for was in unclaimed if samples.at_length(was["seq_len"]).fingerprint == was["fingerprint"])
            self.earlier.append(next(same, {}))
            unclaimed = [was for was in unclaimed if was is not self.earlier[-1]]
        vars(self).pop("routes", None)

    def key(self, source: int) -> int:
        return self.earlier[source].get("key", source)

    def legs(self, source: int, until: int) -> list[Leg]:
        seed = self.config.training.seed if self.config.data.shuffle else None
        own = [Leg(seq_len, seed, count) for seq_len, count in self.timeline.stretches(source, until)]
        return merged_legs([*(Leg(*leg) for leg in self.earlier[source].get("legs", ())), *own])

    @cached_property
    def routes(self) -> list[tuple[Route, int]]:
        """Each with the number of samples that the runs before took."""
        until = max(self.timeline.after + 1, self.config.training.seq_lens[-1][0])
        return [
            (
                Route(name, opened.training, self.key(source), self.legs(source, until)),
                sum(count for *_, count in self.earlier[source].get("legs", ())),
            )
            for source, (name, opened) in enumerate(zip(self.names, self.opened, strict=True))
        ]

    def find(self, index: int) -> tuple[int, Samples, int]:
        """The source of sample `index` of the run, the cut of it that has the sample, and its number there."""
        source, count = self.timeline.order.at(index)
        route, before = self.routes[source]
        return source, *route.at(before + count)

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
            epochs = self.routes[number][0].epochs(sum(leg.samples for leg in self.legs(number, steps)))
            shown, share = f"{epochs:,.2f}" if epochs >= 0.1 else f"{epochs:.2g}", tokens[number] / max(1, sum(tokens))
            lines.append(f"{name:<{width}} {opened.training.tokens:>17,} {share:>7.1%} {shown:>8}")
            remarks += [*opened.remarks, *self._repeats(number)]
            if epochs > 1 and source.max_tokens and is_remote(source.path):
                remarks.append(f"{name} repeats within its max_tokens of {source.max_tokens:,}, which a resume keeps")
        if jumps := self.steps.jumps:
            remarks.append(f"data.skip_steps: from step {jumps[-1]} on, step N takes batch N + {len(jumps)}")
        return "\n".join(lines + remarks)

    def _repeats(self, source: int) -> Iterator[str]:
        """In a run of stages, from which steps on a source has nothing unseen to give."""
        training, (route, before) = self.config.training, self.routes[source]
        if self.config.checkpoint.initial_load_model_only and not (self.origin or training.seq_len_schedule):
            return
        steps = range(self.timeline.after + 1, training.steps + 1)
        firsts: dict[int, int] = {}
        for count, seq_len in route.exhausted:
            place = bisect.bisect_right(steps, max(0, count - before), key=lambda n: self.timeline.counts(n)[source])
            if place < len(steps) and training.seq_len_at(steps[place]) == seq_len:
                firsts[steps[place]] = seq_len
        for step, seq_len in firsts.items():
            left = f"has no unseen sample of {seq_len:,} tokens left at step {step}"
            yield f"{self.names[source]} {left}, and repeats text from there"
