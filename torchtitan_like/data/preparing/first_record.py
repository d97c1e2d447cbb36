"""What the first record of a source shows of its kind: text, WikiText's lines, chats or token ids."""

import itertools
from contextlib import closing, suppress

from torchtitan_like.config.data import Source
from torchtitan_like.data.listing.files import DataFile
from torchtitan_like.data.preparing.recipe import TEXT_FIELD, Recipe
from torchtitan_like.data.reading.corpora import WIKITEXT_TITLE
from torchtitan_like.data.reading.records import Record, is_turn, parsed, unfolded, value_of
from torchtitan_like.data.reading.unpacking import RecordFaults
from torchtitan_like.errors import ConfigError


def first_records(recipe: Recipe, file: DataFile) -> list[Record]:
    """Return up to two, since WikiText starts with an empty row. A fault is left for preparing to explain."""
    reader, found = recipe.reader(file, RecordFaults(file.path, recipe.skip_errors)), []
    with suppress(OSError, ConfigError), open(file.path, "rb") as opened, closing(reader.records(opened)) as records:
        for _, record in itertools.islice(records, 2):
            found.append(record)
    return found


def kind_shown(records: list[Record], source: Source) -> tuple[str | None, bool, list[str]]:
    """Return `chat`, `ids` or None for text, whether it is WikiText, and the fields of another kind beside these."""
    field, record = source.text_field, records[0] if records else {}
    start = "".join(text for each in records if isinstance(text := value_of(each, field), str))
    is_wikitext = source.format == "auto" and bool(WIKITEXT_TITLE.fullmatch(start))
    value = value_of(next(iter(unfolded(record, field)), {}), field)
    if field != TEXT_FIELD:
        if not (isinstance(listed := parsed(value), list) and listed):
            return None, is_wikitext, []
        return "chat" if is_turn(listed[0]) else "ids" if isinstance(listed[0], int) else None, is_wikitext, []
    from torchtitan_like.data.reading.forms import example_fields

    chats, ids = example_fields(record), [] if value_of(record, "input_ids") is None else ["input_ids"]
    if value is not None:
        return None, is_wikitext, chats + ids if source.format == "auto" else []
    if chats:
        return "chat", is_wikitext, ids
    return "ids" if ids else None, is_wikitext, []
