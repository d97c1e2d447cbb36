"""A streamed source: the samples of each window, its held-out part, and what a checkpoint keeps of them."""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from torchtitan_like.config.data import Source
from torchtitan_like.console import notice
from torchtitan_like.data.cache import cache_folder, digest
from torchtitan_like.data.cleaning.overlap import split_without
from torchtitan_like.data.opening import PROTECTED, Opener, OpenSource, Split
from torchtitan_like.data.ordering.passes import Pass, Segment
from torchtitan_like.data.ordering.stream import NO_RANGES, Samples, Stream, complement, subtract
from torchtitan_like.data.ordering.unseen import unseen
from torchtitan_like.data.preparing.store import Shard, close_files
from torchtitan_like.data.remarks import skip_remarks
from torchtitan_like.data.saved_step import SavedStep
from torchtitan_like.data.streaming import file_list
from torchtitan_like.data.streaming.cache import StreamCache
from torchtitan_like.data.streaming.order import Cut, StreamOrder
from torchtitan_like.data.streaming.windows import Start, Windows, permutation
from torchtitan_like.errors import ConfigError
from torchtitan_like.seeding import derive_seed

Record = dict[str, Any]
"""JSON values from which any past sample is found without fetching another window than its own."""


class OpenWindow(NamedTuple):
    stream: Stream
    split: Split
    samples: Samples
    file_bytes: int
    remarks: list[str]


class StreamedSource:
    """It offers a corpus what `OpenSource` does, and fetches nothing until it is asked for samples or figures."""

    def __init__(self, opener: Opener, cache: StreamCache, validated: Sequence[OpenSource] = ()) -> None:
        """It trains on nothing that the `validated` sets or held-out parts have."""
        self.name, self.config, self.opener, self.cache = opener.name, opener.config, opener, cache
        self.fraction = opener.fraction(tokens=0)
        self.in_use = cache.add(self)
        self._validated = validated
        self._can_group = not any(map(opener.recipe.holds_tokens, opener.files))
        self._starts: list[Start] = []
        self._packed: list[str] = []
        """The files of each start, once a record has needed them."""
        self._has_read_documents = False
        """Only the first are searched for the fields that `where` names, since later files may lack them."""
        self._window = lru_cache(2)(self._open)
        self.samples = lru_cache(2)(self._cut)
        self.begin(None, key=0)

    # What a run has read.

    def begin(self, record: Record | None, key: int, earlier: Sequence[dict[str, Any]] = ()) -> None:
        """Follow the config from the first window, or from the one after the record of the run that this branches from.

        `key` sets the source's order apart from the others'. Without a record, it holds out of the same files as one
        of the `earlier` sources did, if it has all of that one's.
        """
        data = self.config.data
        starts, have_moved = self._starts_in(record) if record else ([], False)
        seed = derive_seed(self.config.training.seed, "stream", key) if data.shuffle else None
        for other in (was["stream"] for was in earlier if "stream" in was and not record):
            if self.file_difference(other) is None:
                starts = [Start(0, seed, data.stream_window, self._starts_in(other)[0][0].files)]
                break
        known = {file.path for start in starts for file in start.files}
        files = [file for file in self.opener.files if file.path not in known]
        if files or (starts[-1].seed, starts[-1].width) != (seed, data.stream_window):
            window = record["cuts"][-1][0] + 1 if record and record["cuts"] else 0
            starts.append(Start(window, seed, data.stream_window, files))
        self._follow(starts, have_moved, record)

    def resume(self, record: Record) -> None:
        """Go on with the files and the order of a record, whatever files have been added since."""
        self._follow(*self._starts_in(record), record)

    def continues(self, was: dict[str, Any]) -> bool:
        return self.difference(was) is None

    def difference(self, was: dict[str, Any]) -> str | None:
        """Say why this is not the source that a checkpoint describes. Its tokens are compared when they are read."""
        if not (record := was.get("stream")):
            return f"{was['name']} was prepared whole and would now be streamed"
        for key, value in self._settings().items():
            if (before := record["settings"].get(key)) != value:
                return f"{key} of {was['name']} was {before!r} and is now {value!r}"
        return self.file_difference(record)

    def has_settings_of(self, record: Record) -> bool:
        """Tell whether the source has a record's settings.

        It leaves out the text that `data.decontaminate` looks for, which depends on what is held out.
        """
        return all(record["settings"].get(key) == value for key, value in self._settings().items() if key != PROTECTED)

    def file_difference(self, record: Record) -> str | None:
        try:
            starts, have_moved = self._starts_in(record)
        except file_list.FilesChanged as error:
            return str(error)
        if have_moved and record["cuts"]:  # Another corpus may have files of the same sizes.
            windows = Windows(starts, self._can_group)
            number = windows[record["cuts"][-1][0]].groups[0]
            (shard,) = self.cache.fetch(self, [windows.groups[number]])
            if _checksum(shard) != record["checksums"][str(number)]:
                return f"{shard.parts[0].path} has changed"
        return None

    def record(self, cuts: Sequence[Cut]) -> Record:
        self._packed += [file_list.pack(start.files) for start in self._starts[len(self._packed) :]]
        groups = sorted({group for cut in cuts for group in self.windows[cut.window].groups})
        return {
            "settings": self._settings(),
            "starts": [[*start[:3], files] for start, files in zip(self._starts, self._packed, strict=True)],
            "cuts": [[cut.window, cut.seq_len, list(map(list, cut.earlier)), self._sizes[cut]] for cut in cuts],
            "checksums": {str(group): self._checksums[group] for group in groups},
            "left_out": {str(cut.window): self._left_out[cut.window] for cut in cuts if self._left_out[cut.window]},
        }

    def _settings(self) -> dict[str, Any]:
        own = self.opener.recipe.source.model_dump(include={"text_field", "fields", "eos_id"})
        return own | self.opener.cleaning() | {"validation.fraction": self.fraction}

    def _starts_in(self, record: Record) -> tuple[list[Start], bool]:
        """Also return whether the files have moved, unless the source follows that record already."""
        packed = [files for *_, files in record["starts"]]
        lists, have_moved = [start.files for start in self._starts[: len(packed)]], False
        if packed != self._packed:
            lists, have_moved = file_list.find_again(packed, self.opener.files)
        starts = [Start(*fields)._replace(files=files) for fields, files in zip(record["starts"], lists, strict=True)]
        return starts, have_moved

    def _follow(self, starts: list[Start], have_moved: bool, record: Record | None) -> None:
        if starts != self._starts:
            self._starts, self.windows = starts, Windows(starts, self._can_group)
            self.validation_groups = self.windows.for_validation() if self.fraction else []
            self._sizes: dict[Cut, int] = {}
            self._checksums: dict[int, str] = {}
            self._left_out: dict[int, str] = {}
            """For each window that the run has opened, the packed ranges that it left to validation."""
            self._window.cache_clear()
            self.samples.cache_clear()
            for name in ("held_out", "fingerprint"):
                vars(self).pop(name, None)
        self.new_files = len(self.opener.files) - sum(len(start.files) for start in starts)
        """How many files the source has today that the run does not read."""
        self._packed = [files for *_, files in record["starts"]] if record and not have_moved else []
        self.in_use[:] = [record["cuts"][-1][0] if record and record["cuts"] else 0] * 2
        if record:
            self._has_read_documents |= bool(record["cuts"])
            for window, seq_len, earlier, size in record["cuts"]:
                self._sizes[Cut(window, seq_len, tuple(Segment(*each) for each in earlier))] = size
                self._left_out[window] = record["left_out"].get(str(window), "")
            self._checksums |= {int(group): checksum for group, checksum in record["checksums"].items()}
            self._window.cache_clear()  # What is open has not been compared with these.
            self.samples.cache_clear()

    # Samples.

    def order(self, key: int, segments: Sequence[Segment]) -> StreamOrder:
        """`begin` has put the key into the seed."""
        return StreamOrder(self, segments)

    def size(self, cut: Cut) -> int:
        return self._sizes[cut] if cut in self._sizes else len(self.samples(cut))

    def windows_in_use(self) -> list[int]:
        """Return the windows whose files are needed. A step may span any number that have no sample."""
        first, last = self.in_use
        empty = {cut.window for cut, size in self._sizes.items() if not (size or cut.earlier)}
        return [window for window in range(first, max(first, last) + 1) if window not in empty]

    def seed_of(self, cut: Cut, seed: int | None) -> int | None:
        """Return what shuffles a cut's samples under a segment's seed."""
        own = self._starts[0].seed or 0
        return None if seed is None else derive_seed(seed, "samples", own, cut.window, len(cut.earlier))

    def clean_ahead(self, window: int) -> None:
        """Leave in the cache what cleaning finds in a window's files."""
        if any(self.opener.cleaning().values()):
            self.opener.split(self.opener.checked_stream(self._fetch(self.windows[window].groups)), NO_RANGES, False)

    def _cut(self, cut: Cut) -> Samples:
        whole, passes = self._window(cut.window).samples, list[Pass]()
        for number, (seq_len, seed, taken) in enumerate(cut.earlier):
            own_seed = self.seed_of(Cut(cut.window, seq_len, cut.earlier[:number]), seed)
            passes.append(Pass(unseen(whole.at_length(seq_len), passes), 0, own_seed, 0, taken))
        samples = unseen(whole.at_length(cut.seq_len), passes)
        if self._sizes.setdefault(cut, len(samples)) != len(samples):
            raise ConfigError(
                f"{self.name} gave {self._sizes[cut]:,} samples where it now gives {len(samples):,}, so "
                "data.document_masking has changed; put it back, or start a new run"
            )
        return samples

    def _open(self, number: int) -> OpenWindow:
        close_files()  # The system frees an evicted file only once it is closed.
        opener, (groups, seed) = self.opener, self.windows[number]
        is_new = not self._checksums.keys() >= set(groups)
        stream = opener.checked_stream(self._fetch(groups))
        split = opener.split(stream, NO_RANGES, checks_fields=not self._has_read_documents)
        split, self._left_out[number] = split_without(
            opener, stream, split, self._validated, self._left_out.get(number)
        )
        self._has_read_documents |= bool(stream.files)
        ranges = split.training
        if opener.ends_known(stream) and not (opener.has_answers(stream) or opener.recipe.with_images):
            documents = subtract(stream.documents(), complement(ranges, stream.tokens), stream.tokens)
            ranges = documents[permutation(len(documents), seed)]
        samples = opener.samples(stream, ranges)
        remarks = opener.remarks(stream, split, len(samples))
        if is_new and number:  # The run's summary has those of the first.
            for remark in skip_remarks(self.name, stream):
                notice(remark)
        self.latest = OpenWindow(stream, split, samples, sum(self.windows.sizes[group] for group in groups), remarks)
        return self.latest

    def _fetch(self, groups: Sequence[int]) -> list[tuple[Shard, int]]:
        shards = self.cache.fetch(self, [self.windows.groups[number] for number in groups])
        for group, shard in zip(groups, shards, strict=True):
            if self._checksums.setdefault(group, _checksum(shard)) != _checksum(shard):
                raise ConfigError(
                    f"{' or '.join(part.path for part in shard.parts)} gives other tokens than the run has read from "
                    "it, so the file or the tokenizer has changed; put it back, or start a new run"
                )
        return [(shard, number) for shard in shards for number in range(len(shard.parts))]

    # Validation.

    @cached_property
    def held_out(self) -> OpenSource | None:
        """The validation files, opened as a source that is prepared whole."""
        return self.opener.open(self._fetch(self.validation_groups)) if self.fraction else None

    # What the run reports goes by the window that was opened last.

    def open_current(self, first: int) -> None:
        """Open the window in which the run is. Those before `first` have no samples."""
        self.in_use[:] = [max(first, window) for window in self.in_use]
        self.latest = self._window(self.in_use[0])

    @property
    def tokens(self) -> int:
        """An estimate of the source's tokens, by the files' sizes."""
        if not self.latest.file_bytes:
            return self.latest.samples.tokens * len(self.opener.files) // len(self.latest.stream.parts)
        return self.latest.samples.tokens * sum(self.windows.sizes) // self.latest.file_bytes

    @cached_property
    def fingerprint(self) -> str:
        """It tells the run's sources apart."""
        return digest(self._settings(), self._starts[0].seed, [file.size for file in self._starts[0].files])

    @property
    def decodable(self) -> bool:
        return self.opener.is_decodable(self.latest.stream)

    @property
    def has_answers(self) -> bool:
        return self.opener.has_answers(self.latest.stream)

    @property
    def remarks(self) -> list[str]:
        files, read = len(self.opener.files) - self.new_files, len(self.latest.stream.parts)
        remarks = [f"{self.name} is streamed, so its size is estimated from {read:,} of its {files:,} files"]
        remarks += self.latest.remarks
        if self.held_out:
            remarks.append(f"{self.held_out.remarks[-1]}, from {len(self.held_out.stream.parts):,} of its files")
        if self.new_files:
            remarks.append(f"{self.name} has {self.new_files:,} new files, which only a branch of this run would read")
        return remarks


def open_held_out(
    sources: dict[str, Source], opener_of: Callable[[str, Source], Opener], saved: SavedStep | None, is_own: bool
) -> dict[str, OpenSource | None]:
    """Open what each streamed one of the sources holds out. Each follows the record that its training follows."""
    earlier, held = [was for was in (saved.sources() if saved else []) if "stream" in was], {}
    own = {was["number"]: was for was in earlier if is_own and was["number"] is not None}
    unclaimed = before = [was for was in earlier if not is_own or was["number"] is None]
    for number, (name, settings) in enumerate(sources.items()):
        if not settings.stream:
            continue
        opener = opener_of(name, settings)
        source = StreamedSource(opener, StreamCache(cache_folder(opener.config), max_gb=None))
        alike = (was for was in unclaimed if source.has_settings_of(was["stream"]))
        claimed = next((was for was in alike if source.file_difference(was["stream"]) is None), None)
        unclaimed = [was for was in unclaimed if was is not claimed]
        source.begin(None, 0, [was for was in (own.get(number), claimed, *before) if was])
        held[name] = source.held_out
    return held


def _checksum(shard: Shard) -> str:
    return digest([(part.tokens, part.checksum) for part in shard.parts])[:8]
