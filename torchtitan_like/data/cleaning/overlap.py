"""Keeping the validation text out of training: its files, exact copies of its documents, and its images.

A checkpoint records the ranges that were left out, so a run keeps its batches even if its validation set changes.
"""

import base64
import os
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from torchtitan_like.config import JobConfig
from torchtitan_like.data.cache import digest
from torchtitan_like.data.cleaning import fim
from torchtitan_like.data.encoding.tokenizer import Encoder, as_encoder
from torchtitan_like.data.listing.file_names import format_by_name, is_remote
from torchtitan_like.data.opening import Opener, OpenSource, Split, edition_of, opener_class
from torchtitan_like.data.ordering.plan import find_saved_step
from torchtitan_like.data.ordering.stream import NO_RANGES, StoredFile, Stream, complement, ends_within, subtract
from torchtitan_like.data.preparing.remembered import Arrays, remembered
from torchtitan_like.data.sources import training_sources, validation_sources
from torchtitan_like.data.validation_set import open_validation_sources
from torchtitan_like.errors import ConfigError
from torchtitan_like.redact import redact

_TOO_LOW = "so val_loss will be too low"


def source_without(opened: OpenSource, sets: Sequence[OpenSource], earlier: Sequence[dict[str, Any]]) -> OpenSource:
    """Return the source without the text that the sets validate on, or without what it left out `earlier`."""
    opener, stream = opened.opener, opened.stream

    def is_this_source(was: dict[str, Any]) -> bool:
        if not was.get("left_out"):
            return opened.continues(was)
        ranges = subtract(opened.split.training, _unpacked(was["left_out"], stream), stream.tokens)
        return replace(opened, training=opener.samples(stream, ranges)).continues(was)

    recorded = next((was.get("left_out", "") for was in earlier if is_this_source(was)), None)
    split, left_out = split_without(opener, stream, opened.split, sets, recorded)
    if not left_out:
        return replace(opened, remarks=opened.remarks + split.remarks[len(opened.split.remarks) :])
    if not len(split.training):
        raise ConfigError(
            f"validation reads all of {opener.name}, which leaves nothing to train on; give it other text, or remove "
            "validation.dataset_path and validation.sources, so that each source holds out a part"
        )
    return replace(opener.cut(stream, split, opened.fraction, opened.choice), left_out=left_out)


def split_without(
    opener: Opener, stream: Stream, split: Split, sets: Sequence[OpenSource], recorded: str | None
) -> tuple[Split, str]:
    """Take what the sets validate on out of training, or else the `recorded` ranges. Also return those, packed."""
    on_purpose = [each for each in sets if _is_named_for_both(opener, each)]
    remarks = [f"{opener.name} is also the validation set, so val_loss is a training loss" for _ in on_purpose]
    others = [each for each in sets if not _is_named_for_both(opener, each)]
    found = _shared(opener, stream, split.training, others)
    left_out = found if recorded is None else _unpacked(recorded, stream)
    if len(left_out):
        remarks.append(f"{opener.name}: leaving out {_described(left_out, stream)}")
    if len(still_trained := subtract(found, left_out, stream.tokens)):
        remarks.append(
            f"{opener.name}: the run has been training on {_described(still_trained, stream)}, {_TOO_LOW}. "
            "It keeps its batches; a new run leaves them out"
        )
    training = subtract(split.training, left_out, stream.tokens)
    return split._replace(training=training, remarks=split.remarks + remarks), _packed(left_out)


def seen_in_training(config: JobConfig, tokenizer: Any) -> Iterator[str]:
    """For `eval`, say which text of the validation sets the run has trained on. It prepares no training data."""
    saved, is_own = find_saved_step(config)
    encoder = as_encoder(tokenizer)
    sets = list(open_validation_sources(config, encoder, (saved, is_own)).values())
    kind = opener_class(edition_of(config, saved))
    validated = {file.path for each in sets for file in each.opener.files}
    for name, source in kind.training_sources(config, saved, is_own).items():
        with suppress(ConfigError):  # The training data may be gone.
            opener = kind(name, source, encoder, config, offline=True)
            if source.stream:
                for path in sorted(validated.intersection(file.path for file in opener.files))[:1]:
                    yield f"{redact(path)} is a file of {name}, {_TOO_LOW}"
            elif opened := opener.open_cached():
                trained = source_without(opened, [], saved.sources() if saved else []).split.training
                if len(found := _shared(opener, opened.stream, trained, sets)):
                    yield f"{name}: the run's training data has {_described(found, opened.stream)}, {_TOO_LOW}"


def _is_named_for_both(opener: Opener, other: OpenSource) -> bool:
    """Tell whether the config names the same files for training and validation, and so asks for a training loss.

    The same folder does not count, since the user may expect it to have splits.
    """
    if not other.opener.separate:
        return False
    ours, theirs = training_sources(opener.config)[opener.name], validation_sources(opener.config)[other.opener.name]
    keys = {"text_field", "fields", "where", "max_tokens"}
    names_files = bool(format_by_name(ours.path)) or os.path.isfile(ours.path)
    return (
        names_files
        and opener.files == other.opener.files
        and ours.model_dump(include=keys) == theirs.model_dump(include=keys)
    )


def _shared(opener: Opener, stream: Stream, training: np.ndarray, sets: Sequence[OpenSource]) -> np.ndarray:
    """Return the parts of the ranges `training` whose text one of the sets validates on."""
    found = [_task_files(opener, stream)]
    for other in sets if stream.files else ():
        found.append(in_files := _same_files(opener, stream, other))
        if other.choice != "end" and other.stream.files:
            key = ("copies", stream.fingerprint, _fingerprint(other), digest(in_files.tobytes()))
            search = partial(_copies, opener, stream, other, in_files)
            found.append(remembered(stream.files[0].shard.folder, key, search)["copies"])
            if opener.recipe.with_images and other.opener.recipe.with_images:
                from torchtitan_like.data.images.overlap import with_validated_images

                key = ("same images", *key[1:])
                search = partial(with_validated_images, stream, other)
                found.append(remembered(stream.files[0].shard.folder, key, search)["documents"])
    ranges = np.concatenate(found)
    if opener.recipe.pairs:  # A pair is two documents, and goes as a whole.
        documents = stream.documents()
        is_shared = ~ends_within(documents, subtract(np.array([[0, stream.tokens]]), ranges, stream.tokens))
        ranges = documents.reshape(-1, 4)[is_shared.reshape(-1, 2).any(1)][:, [0, 3]]
    rest = subtract(np.array([[0, stream.tokens]]), ranges, stream.tokens)
    return subtract(complement(rest, stream.tokens), complement(training, stream.tokens), stream.tokens)


def _task_files(opener: Opener, stream: Stream) -> np.ndarray:
    """Return the ranges of the files of `validation.tasks`, unless the source's path names just that file."""
    paths = {_real(task.path) for task in opener.config.validation.tasks if task.path}
    paths.discard(_real(opener.recipe.source.path))
    files = [file for file in stream.files if paths and _real(file.part.path) in paths]
    return np.array([[file.start, file.start + file.part.tokens] for file in files], np.int64).reshape(-1, 2)


def _same_files(opener: Opener, stream: Stream, other: OpenSource) -> np.ndarray:
    """Return the ranges of the files, or parts of files, that validation reads. A copy of a file counts too."""
    by_tokens = {(file.part.tokens, file.part.checksum): file for file in other.stream.files}
    ours, theirs = opener.recipe.source, other.opener.recipe.source
    takes_whole_files = other.choice == "all" and not theirs.where
    reads_same_text = takes_whole_files and (ours.text_field, ours.fields) == (theirs.text_field, theirs.fields)
    paths = {_real(file.part.path) for file in other.stream.files} if reads_same_text else set()
    found, held = [NO_RANGES], other.split.validation
    for file in stream.files:
        if same := by_tokens.get((file.part.tokens, file.part.checksum)):
            inside = held.clip(same.start, same.start + same.part.tokens)
            found.append(inside[inside[:, 1] > inside[:, 0]] - same.start + file.start)
        elif paths and _real(file.part.path) in paths:  # It is cut into other documents, or rearranged.
            found.append(np.array([[file.start, file.start + file.part.tokens]]))
    return np.concatenate(found)


def _real(path: str) -> str:
    return path if is_remote(path) else os.path.realpath(path)


def _copies(opener: Opener, stream: Stream, other: OpenSource, known: np.ndarray) -> Arrays:
    """Find the documents outside `known` that equal one of validation's. Hashes are short, so the tokens decide."""
    documents = other.stream.documents()
    is_validated = ends_within(documents, other.split.validation)
    theirs, unknown = documents[is_validated], subtract(np.array([[0, stream.tokens]]), known, stream.tokens)
    by_kind: dict[str, tuple[np.ndarray, np.ndarray]] = {}
    copies, encoder = [], opener.recipe.encoder if opener.is_decodable(stream) and other.decodable else None
    for file in stream.files if len(theirs) else ():
        if (kind := _hashed_as(opener, file)) not in by_kind:
            hashes = _hashes(other, kind)[is_validated]
            by_kind[kind] = np.sort(hashes), theirs[hashes.argsort()]
        wanted, bounds = by_kind[kind]
        hashes = file.column("hashes")
        if not (is_suspect := wanted.take(wanted.searchsorted(hashes), mode="clip") == hashes).any():
            continue
        ours = file.documents()
        for number in np.flatnonzero(is_suspect & ends_within(ours, unknown)):
            tokens = stream.read(*ours[number].tolist())
            alike = bounds[wanted.searchsorted(hashes[number]) : wanted.searchsorted(hashes[number], "right")]
            if any(_are_equal(tokens, other.stream.read(*each.tolist()), encoder) for each in alike):
                copies.append(ours[number].tolist())
    return {"copies": np.array(copies, np.int64).reshape(-1, 2)}


def _are_equal(ours: np.ndarray, theirs: np.ndarray, encoder: Encoder | None) -> bool:
    """Compare two documents. One text has other tokens where it is rearranged for fill-in-the-middle."""
    return np.array_equal(ours, theirs) or (encoder is not None and _text(ours, encoder) == _text(theirs, encoder))


def _text(tokens: np.ndarray, encoder: Encoder) -> str:
    tokens = fim.restored(
        tokens[~np.isin(tokens, [*encoder.start_ids, -1 if encoder.eos_id is None else encoder.eos_id])], encoder
    )
    return encoder.decode(tokens.tolist())


def _hashed_as(opener: Opener, file: StoredFile) -> str:
    """Return what a file's stored hashes are of: `text`, or for ready-made ids their type in the shard."""
    is_ids = opener.recipe.kind == "ids" or opener.recipe.holds_tokens(file.shard.files[file.number])
    return file.shard.dtype if is_ids else "text"


def _hashes(other: OpenSource, kind: str) -> np.ndarray:
    """Return the hash that each document of a validation set would have in a training file of that kind."""
    encoder = other.opener.recipe.encoder

    def hashed(start: int, stop: int) -> int:
        tokens = other.stream.read(start, stop)
        if kind != "text":
            return zlib.crc32(tokens.astype(kind).data)
        return zlib.crc32(_text(tokens, encoder).encode()) if encoder and other.decodable else 0

    def of_file(file: StoredFile) -> Arrays:
        return {"hashes": np.array([hashed(*bounds) for bounds in file.documents().tolist()], np.uint32)}

    return np.concatenate(
        [
            file.column("hashes")
            if _hashed_as(other.opener, file) == kind
            else remembered(file.shard.folder, ("hashes", kind, file.number), partial(of_file, file))["hashes"]
            for file in other.stream.files
        ]
    )


def _fingerprint(other: OpenSource) -> str:
    return digest(
        other.stream.fingerprint, sum(part.documents for part in other.stream.parts), other.split.validation.tobytes()
    )


def _described(ranges: np.ndarray, stream: Stream) -> str:
    path, line = stream.place(int(ranges[0, 0]))
    return f"{np.diff(ranges).sum():,} tokens that validation reads too, the first at {path}, line {line}"


def _packed(ranges: np.ndarray) -> str:
    """Compress ranges into a string, since every manifest holds them and they may be many."""
    steps = np.diff(ranges.ravel(), prepend=0).astype("<i8")
    return base64.b64encode(zlib.compress(steps.tobytes())).decode() if len(ranges) else ""


def _unpacked(packed: str, stream: Stream) -> np.ndarray:
    if not packed:
        return NO_RANGES
    return (
        np.frombuffer(zlib.decompress(base64.b64decode(packed)), "<i8").cumsum().reshape(-1, 2).clip(max=stream.tokens)
    )
