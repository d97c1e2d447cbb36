"""Samples with images: which documents share one, which images it has, and their pixels."""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import get_worker_info
from xxhash import xxh3_64_intdigest

from torchtitan_like.config import JobConfig
from torchtitan_like.data.images.processor import ImageProcessor
from torchtitan_like.data.ordering.examples import ExampleSamples
from torchtitan_like.data.ordering.stream import NO_RANGES, Sample, Stream, ends_within
from torchtitan_like.data.preparing.store import Shard
from torchtitan_like.errors import ConfigError
from torchtitan_like.nn.images import Images

if TYPE_CHECKING:
    from PIL.Image import Image


class ImageEntry(NamedTuple):
    """What a shard keeps of an image."""

    name: str
    width: int
    height: int
    checksum: int
    path: str | None
    """The file that has it from `offset` on, unless the shard has."""
    offset: int
    size: int


class PlacedImage(NamedTuple):
    start: int
    stop: int
    """The two bound its placeholder among the sample's tokens."""
    stream: Stream
    position: int
    """Where that begins in the stream."""
    shard: Shard
    bounds: list[int]
    """Where its entry begins and ends in the shard's blob, and where its file ends."""

    @property
    def entry(self) -> ImageEntry:
        return ImageEntry(*json.loads(self.shard.read("images", *self.bounds[:2]).tobytes()))

    def pixels(self) -> "Image":
        from torchtitan_like.data.images.files import ImageFile, decode, read_file

        entry = self.entry
        try:
            if entry.path:
                content = read_file(entry.path, entry.offset, entry.size)
            else:
                content = self.shard.read("images", *self.bounds[1:]).tobytes()
            if xxh3_64_intdigest(content) != entry.checksum:
                raise ValueError(f"the image {entry.name} has changed since it was prepared")
            return decode(ImageFile(entry.name, content))
        except ConfigError:
            raise
        except ValueError as error:
            path, line = self.stream.place(self.position)
            fix = f"put it back, or for a new run `touch {path}`, which has it prepared again"
            raise ConfigError(f"{path}, line {line}: {error}; {fix}") from None


@lru_cache(maxsize=256)
def _rows_of(shard: Shard) -> np.ndarray:
    if "image_rows" not in shard.blobs:
        return np.empty((0, 5), np.int64)
    return np.asfortranarray(shard.column("image_rows").view("<i8").reshape(-1, 5))


def images_within(stream: Stream, start: int, stop: int, place: int = 0) -> list[PlacedImage]:
    """Return the images that begin in a stretch of one document, which begins at `place` in its sample."""
    ((_, shard, first, last),) = stream.spans(start, stop)
    rows = _rows_of(shard)
    own = rows[slice(*rows[:, 0].searchsorted([first, last]))].tolist()
    return [
        PlacedImage(place + begin - first, place + end - first, stream, start + begin - first, shard, bounds)
        for begin, end, *bounds in own
    ]


def cut_documents(stream: Stream, documents: np.ndarray, seq_len: int) -> np.ndarray:
    """Return the documents in pieces that fit a sample. One whose images leave no place to cut stays too long."""
    is_long = np.diff(documents)[:, 0] > seq_len + 1
    pieces = [documents[~is_long]]
    for start, stop in documents[is_long].tolist():
        is_text = np.ones(stop - start, bool)
        for image in images_within(stream, start, stop):
            is_text[image.start : image.stop] = False
        pieces.append(start + _pieces(np.flatnonzero(is_text), stop - start, seq_len))
    joined = np.concatenate([NO_RANGES, *pieces])
    return joined[joined[:, 0].argsort()]


def _pieces(cuts: np.ndarray, length: int, seq_len: int) -> np.ndarray:
    """Neighbours share one of the `cuts`, which is the last label of one and the first input of the next."""
    edges = [0]
    while edges[-1] + seq_len + 1 < length:
        within = cuts[cuts.searchsorted(edges[-1], "right") : cuts.searchsorted(edges[-1] + seq_len, "right")]
        if not len(within):
            return np.array([[0, length]])
        edges.append(int(within[-1]))
    return np.array([edges, [*(edge + 1 for edge in edges[1:]), length]]).T


class ImageSamples(ExampleSamples):
    """Chats stay whole, and share a sample only under document masking. Documents always pack, as text does."""

    def __init__(
        self,
        stream: Stream,
        documents: np.ndarray,
        seq_len: int,
        are_chats: bool,
        masking: bool,
        without: Sequence[int] = (),
    ) -> None:
        self._documents, self._settings = documents, (are_chats, masking)
        pieces = documents if are_chats else cut_documents(stream, documents, seq_len)
        super().__init__(stream, pieces[~np.isin(pieces[:, 0], without)], seq_len, masking or not are_chats)

    def at_length(self, seq_len: int, without: Sequence[int] = ()) -> "ImageSamples":
        return ImageSamples(self.stream, self._documents, seq_len, *self._settings, without)

    def sample(self, index: int, with_starts: bool) -> Sample:
        sample = super().sample(index, with_starts)
        placed = zip(self.ranges(index), [0, *sample.starts], strict=True)
        images = [image for bounds, place in placed for image in images_within(self.stream, *bounds, place)]
        return sample._replace(images=images)


def report_documents(name: str, stream: Stream, split: Any, samples: int, config: JobConfig) -> str:
    """Say how the documents of a `Split` fill so many samples. Losing too many of them is refused."""
    documents, seq_len = stream.documents(), config.training.seq_len
    documents = documents[ends_within(documents, split.training) | ends_within(documents, split.validation)]
    pieces = cut_documents(stream, documents, seq_len)
    lengths = np.diff(pieces)[:, 0]
    too_long = pieces[lengths > seq_len + 1]
    full = lengths[lengths <= seq_len + 1].sum() / max(1, samples * (seq_len + 1))
    summary = f"{name}: {len(documents) - len(too_long):,} documents in {samples:,} samples, {full:.0%} full"
    if bare := [part for part in stream.parts if part.untrainable]:
        count, first = sum(part.untrainable for part in bare), f"{bare[0].path}, line {bare[0].first_untrainable}"
        summary += f"\n  left out {count:,} with images but no text, the first at {first}"
    if not len(too_long):
        return summary
    path, line = stream.place(too_long[0, 0])
    problem = (
        f"{len(too_long):,} of its {len(documents):,} documents have images that take more than training.seq_len = "
        f"{seq_len:,} tokens in a row, the first at {path}, line {line}"
    )
    if len(too_long) > config.data.max_left_out * len(documents):
        raise ConfigError(f"{name}: {problem}; raise that, or data.max_left_out if losing them is meant")
    return f"{summary}\n  {problem}, and are left out"


def image_inputs(samples: Sequence[Sample], shape: Sequence[int], processor: ImageProcessor) -> dict[str, Any]:
    """Read and decode the samples' images. Every batch has the same keys, also one without any."""
    rows, seq_len = shape
    keys = processor.token_inputs(np.zeros(1, np.int64), [])
    inputs = {key: torch.zeros(rows, seq_len, dtype=value.dtype) for key, value in keys.items()}
    pixels: list[dict[str, torch.Tensor]] = [{} for _ in range(rows)]
    for row, sample in enumerate(samples):
        if sample.images:
            tokens = sample.tokens[:-1].astype(np.int64)
            for key, value in processor.token_inputs(tokens, [image[:2] for image in sample.images]).items():
                inputs[key][row, : len(tokens)] = value
            pixels[row] = processor.image_inputs([image.pixels() for image in sample.images])
    return {**inputs, "images": Images(pixels) if get_worker_info() is None else _SentAsOne(pixels)}


class _SentAsOne(Images):
    """Each tensor that leaves a worker takes a file descriptor, so a large share would run out of them."""

    def __reduce__(self) -> tuple[Any, ...]:
        shapes = [{name: x.shape for name, x in sample.items()} for sample in self.samples]
        names = {name for sample in self.samples for name in sample}
        flat = {name: torch.cat([each[name].flatten() for each in self.samples if name in each]) for name in names}
        return _unpacked, (flat, shapes)


def _unpacked(flat: dict[str, torch.Tensor], shapes: list[dict[str, torch.Size]]) -> Images:
    pieces = {name: iter(x.split([each[name].numel() for each in shapes if name in each])) for name, x in flat.items()}
    return Images({name: next(pieces[name]).view(shape) for name, shape in each.items()} for each in shapes)
