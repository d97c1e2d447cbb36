"""Whether a source has images. Answering needs neither Pillow nor a model."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from itertools import islice
from typing import IO, Any

from torchtitan_like.config import JobConfig
from torchtitan_like.data.images.records import has_images_in, with_messages
from torchtitan_like.data.listing.file_names import IMAGE_ENDINGS, is_remote
from torchtitan_like.data.listing.files import STDLIB, DataFile, list_files
from torchtitan_like.data.preparing.recipe import Recipe
from torchtitan_like.data.reading.readers import MAX_RECORD_CHARACTERS
from torchtitan_like.data.reading.records import Record
from torchtitan_like.data.reading.unpacking import RECORDS, RecordFaults, unpacked
from torchtitan_like.data.reading.webdataset import tar_records
from torchtitan_like.data.sources import training_sources, validation_sources
from torchtitan_like.errors import ConfigError, require_extra

LOOKED_AT = 256
"""So many records of a source's first file show whether it has images."""


def has_images(config: JobConfig) -> bool:
    """Whether any source of the run has images. Opening the data reports a source that cannot be listed."""
    for source in (*training_sources(config).values(), *validation_sources(config).values()):
        if source.image_field:
            return True
        if source.image_field is None and source.path != STDLIB and not is_remote(source.path):
            with suppress(ConfigError):
                if _begins_with_images(Recipe(source, None, None), list_files(source, offline=True)[0]):
                    return True
    return False


def reads_images(recipe: Recipe, files: list[DataFile]) -> bool:
    """Whether this package prepares the source. It takes every chat, since the template may want text in parts."""
    source, can_have = recipe.source, recipe.kind != "ids" and not recipe.pairs and _has_records(recipe, files[0])
    keys = [key for key in ("image_field", "image_folder", "fetch_images") if getattr(source, key)]
    if keys and not (recipe.encoder and recipe.encoder.images):
        raise ConfigError(f'{source.path} has {keys[0]}, but the model reads only text; model.name = "vision" sees too')
    is_found = source.image_field is None and can_have and _begins_with_images(recipe, files[0])
    with_images = can_have and (recipe.kind == "chat" or bool(source.image_field) or is_found)
    if keys and not with_images:
        fix = "image_field names their field" if can_have else "they need records of text, and cannot be in pairs"
        raise ConfigError(f"{source.path} has {keys[0]}, but no images were found; {fix}")
    if source.image_field is None and not with_images and (beside := _image_beside(files[0].path)):
        raise ConfigError(
            f"{files[0].path} looks like the caption of {beside}, which would not be read; pack both into a tar file, "
            'or list them in a metadata.jsonl. image_field = "" in [[data.sources]] reads only the text'
        )
    if with_images and source.fim_rate:
        raise ConfigError(f"fim_rate would tear the images of {source.path} from their text; remove it")
    if with_images:
        require_extra("PIL", "images", "reading images")
        if recipe.kind == "text" and _begins_with_pairs(recipe, files[0]):
            recipe.found = "chat"
    return with_images


def records_of(opened: IO[bytes], file: DataFile, recipe: Recipe, faults: RecordFaults) -> Iterator[tuple[int, Record]]:
    """As `Reader.records`, but with the images of a tar file."""
    reader = recipe.reader(file, faults)
    with unpacked(opened, RecordFaults(file.path, skip=True), reader.format_of) as (found, content):
        if found == "tar":
            yield from tar_records(content, faults, MAX_RECORD_CHARACTERS, IMAGE_ENDINGS)
            return
    opened.seek(0)
    yield from reader.records(opened)


def refusing_images(
    read: Callable[[IO[bytes]], Iterator[Any]], file: DataFile, recipe: Recipe, opened: IO[bytes]
) -> Iterator[Any]:
    """Read a file as text, unless it turns out to have images, which the model would never get to see."""
    if recipe.source.image_field is None and (line := _first_with_images(opened, file, recipe, None)):
        raise ConfigError(
            f"{file.path}, line {line} has images, which the start of the source did not show; in [[data.sources]], "
            'image_field = "images" reads them, and image_field = "" only the text'
        )
    opened.seek(0)
    return read(opened)


def _image_beside(path: str) -> str | None:
    stem, ending = os.path.splitext(path)
    return next(filter(os.path.isfile, (stem + each for each in IMAGE_ENDINGS)), None) if ending == ".txt" else None


def _has_records(recipe: Recipe, file: DataFile) -> bool:
    return not recipe.holds_tokens(file) and recipe.format_of(file) in ("auto", *RECORDS)


def _begins_with_images(recipe: Recipe, file: DataFile) -> bool:
    if is_remote(file.path):
        return False
    with suppress(OSError, ConfigError), open(file.path, "rb") as opened:  # Preparing explains a fault.
        return _first_with_images(opened, file, recipe, LOOKED_AT) is not None
    return False


def _begins_with_pairs(recipe: Recipe, file: DataFile) -> bool:
    """Whether its first record is a chat in the form that only data sets of images have."""
    if is_remote(file.path):
        return False
    with suppress(OSError, ConfigError), open(file.path, "rb") as opened:
        records: Any = records_of(opened, file, recipe, RecordFaults(file.path, skip=True))
        with closing(records):
            return any(with_messages(record) is not record for _, record in islice(records, 1))
    return False


def _first_with_images(opened: IO[bytes], file: DataFile, recipe: Recipe, limit: int | None) -> int | None:
    faults = RecordFaults(file.path, skip=True)
    if not _has_records(recipe, file):
        return None
    with unpacked(opened, faults, recipe.reader(file, faults).format_of) as (found, _):
        if found not in RECORDS:
            return None
    opened.seek(0)
    records: Any = records_of(opened, file, recipe, faults)
    with closing(records):
        return next((line for line, record in islice(records, limit) if has_images_in(record)), None)
