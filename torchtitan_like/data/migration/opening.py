"""How the releases opened a source."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

from torchtitan_like.checkpoint.stored_run import stored_run_of
from torchtitan_like.config import JobConfig
from torchtitan_like.config.data import Source
from torchtitan_like.data.listing.file_names import is_remote
from torchtitan_like.data.listing.files import DRAWN, STDLIB, DataFile
from torchtitan_like.data.listing.paths import Lister
from torchtitan_like.data.migration.extension import ExtendedOrder
from torchtitan_like.data.migration.files import FirstLister, SecondLister
from torchtitan_like.data.migration.recipes import FirstRecipe, SecondRecipe
from torchtitan_like.data.opening import Opener, OpenSource, Split
from torchtitan_like.data.ordering.passes import Segment
from torchtitan_like.data.ordering.plan import Timeline, find_saved_step
from torchtitan_like.data.ordering.stream import Choice, Stream
from torchtitan_like.data.preparing.recipe import Recipe
from torchtitan_like.data.saved_step import SavedStep, origin_in
from torchtitan_like.data.sources import how_read, training_sources
from torchtitan_like.errors import ConfigError


@dataclass
class _Source(OpenSource):
    validated: Sequence[OpenSource] = ()
    was: dict[str, Any] = field(default_factory=dict)
    """What the run's checkpoint says of it."""

    def leaving_out(self, sets: Sequence[OpenSource], earlier: Sequence[dict[str, Any]]) -> OpenSource:
        """The releases left nothing out, also of a source that a run brings in at a later step."""
        config = self.opener.config
        if _is_released_run(config, *find_saved_step(config)):
            earlier = [*earlier, {"seq_len": config.training.seq_len, "fingerprint": self.fingerprint}]
        opened: Any = super().leaving_out(sets, earlier)
        was = next((was for was in earlier if opened.continues(was)), {})
        return replace(opened, validated=[*sets, self] if self.fraction else sets, was=was)

    def order(self, key: int, segments: Sequence[Segment]) -> Any:
        source, given = self.opener.recipe.source, training_sources(self.opener.config)[self.opener.name]
        if is_remote(source.path) and source.max_tokens and not given.max_tokens:
            return ExtendedOrder(self, key, segments, self.validated, self.was)
        return super().order(key, segments)


class SecondOpener(Opener):
    recipe_class: ClassVar[type[Recipe]] = SecondRecipe
    lister_class: ClassVar[type[Lister]] = SecondLister

    @classmethod
    def list_files(
        cls, source: Source, separate: bool, cache: Path | None = None, offline: bool = False
    ) -> list[DataFile]:
        if source.path in (STDLIB, *DRAWN):
            return super().list_files(source, separate, cache)
        return cls.lister_class(source, separate, cache, offline).files()

    @classmethod
    def training_sources(cls, config: JobConfig, saved: SavedStep | None, is_own: bool) -> dict[str, Source]:
        """The releases could not stream. Of a remote source they took what a run needed when it first read it."""
        sources, given = super().training_sources(config, saved, is_own), training_sources(config)
        if not (saved and _is_released_run(config, saved, is_own)):
            return sources
        earlier = saved.sources()
        for number, (name, source) in enumerate(given.items()):
            is_read = any(was["number"] == number or was["how"] == how_read(source) for was in earlier)
            if sources[name].stream and source.stream is None and not is_read:
                limit = _tokens_needed(config, number, origin_in(saved.state))
                sources[name] = source.model_copy(update={"stream": False, "max_tokens": limit})
        return sources

    @property
    def max_left_out(self) -> float:
        """The releases only reported how many examples were lost."""
        return super().max_left_out if self.config.data.pairs else 1

    def cut(self, stream: Stream, split: Split, fraction: float, choice: Choice) -> OpenSource:
        return _Source(**vars(super().cut(stream, split, fraction, choice)))


class FirstOpener(SecondOpener):
    recipe_class, lister_class = FirstRecipe, FirstLister

    def remarks(self, stream: Stream, split: Split, samples: int) -> list[str]:
        remarks = super().remarks(stream, split, samples)
        if difference := self._difference():
            kept = f"{self.name} is read as release 0.1.0 did, so that this run keeps its batches"
            remarks.append(f"{kept}; a new run {difference}")
        return remarks

    def _difference(self) -> str | None:
        recipe = self.recipe
        if is_remote(recipe.source.path):  # It would take another listing to tell.
            return None
        try:
            new = Opener(self.name, recipe.source, recipe.encoder, self.config, self.separate, offline=True)
            if odd := sorted({file.path for file in self.files} ^ {file.path for file in new.files}):
                return f"would take other files ({odd[0]}, for one)"
            if new.files != self.files or any(new.recipe.identity(file) != recipe.identity(file) for file in new.files):
                return f"may read its {'chats' if recipe.kind == 'chat' else 'files'} differently"
        except ConfigError as error:
            return f"would stop ({error})"
        return None


OPENERS: dict[int, type[Opener]] = {1: FirstOpener, 2: SecondOpener}


def _is_released_run(config: JobConfig, saved: SavedStep | None, is_own: bool) -> bool:
    """Tell whether a release began this very run, and its data goes on from where it was."""
    return bool(is_own and saved and saved.kept and stored_run_of(config).record.migrated)


def _tokens_needed(config: JobConfig, source: int, begun: SavedStep | None) -> int:
    timeline, margin = Timeline(config), 1 + 2 * (config.validation.fraction or 0.01)
    tokens = timeline.tokens(source, config.training.steps) - timeline.tokens(source, begun.step if begun else 0)
    return math.ceil((max(tokens, config.training.lengths[-1]) + 1) * margin)
