"""Finding the training documents that have an image of validation's, whatever their text."""

from torchtitan_like.data.images.samples import images_within
from torchtitan_like.data.opening import OpenSource
from torchtitan_like.data.ordering.stream import Stream, ends_within
from torchtitan_like.data.preparing.remembered import Arrays


def with_validated_images(stream: Stream, other: OpenSource) -> Arrays:
    """Return [start, stop] of those documents of the stream. Two images are the same if their files' bytes are."""
    theirs, ours = other.stream.documents(), stream.documents()
    validated = theirs[ends_within(theirs, other.split.validation)].tolist()
    wanted = {checksum for bounds in validated for checksum in _checksums(other.stream, *bounds)}
    if not wanted:
        return {"documents": ours[:0]}
    return {"documents": ours[[not wanted.isdisjoint(_checksums(stream, *bounds)) for bounds in ours.tolist()]]}


def _checksums(stream: Stream, start: int, stop: int) -> list[int]:
    return [image.entry.checksum for image in images_within(stream, start, stop)]
