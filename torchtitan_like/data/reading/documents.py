"""The documents of a file that has many: its lines, its pages, or one field of each record."""

from collections.abc import Iterable, Iterator
from typing import IO, Any

from torchtitan_like.data.listing.file_names import IMAGE_ENDINGS, is_remote
from torchtitan_like.data.reading.corpora import Documents, watching_for_lines, wikitext_articles
from torchtitan_like.data.reading.readers import HALF_A_PAIR, Reader, text_lines
from torchtitan_like.data.reading.records import (
    Record,
    field_paths,
    find_field,
    image_fields,
    is_turn,
    list_fields,
    look_up,
    shown,
    unfolded,
)
from torchtitan_like.data.reading.unpacking import TABLES, RecordFaults, is_valid


def documents_in(reader: Reader, content: IO[Any], format: str, field: str) -> Documents:
    faults, is_wikitext = reader.faults, reader.format == "wikitext"
    if format == "wet":
        rows = ((line, record["text"]) for line, record in reader.records_in(content, format))
        return wikitext_articles(rows) if is_wikitext else rows
    if format in ("lines", "text"):
        lines = text_lines(content, faults, keep_blank=is_wikitext)
        return wikitext_articles(lines) if is_wikitext else lines
    texts = _texts(reader.records_in(content, format, only=field), field, faults, format)
    return wikitext_articles(texts) if is_wikitext else watching_for_lines(texts, faults, reader.refuses_wikitext)


def _texts(
    records: Iterable[tuple[int, Record]], field: str, faults: RecordFaults, format: str
) -> Iterator[tuple[int, str]]:
    unit = "row" if format in TABLES else "record" if format == "tar" else "line"
    for number, record in _unfolded(records, field, faults, unit):
        try:
            document = look_up(record, field)
        except KeyError:
            fields = list_fields(field_paths(record)) + (", as its first row names them" if format == "csv" else "")
            faults.add(number, f"no field {field!r}; its fields are {fields} ({_advice(record, field)})", unit)
            continue
        if isinstance(document, bytes):
            document = document.decode(errors="mark_as_surrogate")
        if not isinstance(document, str):
            held = "null" if document is None else f"{type(document).__name__} {shown(document)}"
            what = f"the {'column' if unit == 'row' else 'field'} {field!r} holds {held}, not text"
            fix = f" ({_advice_for(document, field)})" if isinstance(document, list | dict) and document else ""
            faults.add(number, what + fix, unit)
        elif not is_valid(document):
            faults.add(number, "not valid UTF-8 text" if unit == "row" else HALF_A_PAIR, unit)
        else:
            yield number, document


def _unfolded(
    records: Iterable[tuple[int, Record]], field: str, faults: RecordFaults, unit: str
) -> Iterator[tuple[int, Record]]:
    for number, record in records:
        for name in image_fields(record):
            if _holds_image(record[name]) and name != field.partition(".")[0]:
                faults.pass_over_images(f"{name!r} in {unit} {number}")
        for each in unfolded(record, field):
            yield number, each


def _holds_image(value: Any) -> bool:
    """Whether a field has image data or a local image path. A URL, or a name such as `python:3.12`, is neither."""
    if isinstance(value, list):
        return any(map(_holds_image, value))
    if isinstance(value, dict):
        return _holds_image(value.get("bytes") or value.get("path"))
    if isinstance(value, str):
        return value.startswith("data:image/") or (value.lower().endswith(IMAGE_ENDINGS) and not is_remote(value))
    return isinstance(value, bytes) and bool(value)


def _advice(record: Record, field: str) -> str:
    from torchtitan_like.data.reading.forms import NAME_THE_FIELDS, example_fields

    if example_fields(record):
        return 'format = "chat" in [[data.sources]] reads chats'
    if "input_ids" in record:
        return 'format = "ids" in [[data.sources]] reads token ids'
    for start, value in (("", record), *((f"{key}.", value) for key, value in record.items())):
        if isinstance(first := _first_item(value), dict) and (name := _likely_field(first, field)):
            return f'text_field = "{start}*.{name}" in [[data.sources]] reads each item'
    return f"text_field in [[data.sources]] chooses one, and {NAME_THE_FIELDS.replace(' in [[data.sources]]', '')}"


def _advice_for(value: Any, field: str) -> str:
    if isinstance(value, list) and (is_turn(value[0]) or isinstance(value[0], int)):
        return f'format = "{"chat" if is_turn(value[0]) else "ids"}" in [[data.sources]] reads such records'
    if (first := _first_item(value)) is None:
        return f"a text_field that ends in .{next(iter(value)) if isinstance(value, dict) else '*'} looks inside it"
    inner = f".{_likely_field(first, 'text') or next(iter(first))}" if first and isinstance(first, dict) else ""
    return f'text_field = "{field}.*{inner}" in [[data.sources]] reads each item'


def _first_item(value: Any) -> Any:
    """Return the first item of a list, or of an object that numbers its items, as pandas writes a column."""
    items = list(value.values()) if isinstance(value, dict) and all(map(str.isdecimal, value)) else value
    return items[0] if isinstance(items, list) and items else None


def _likely_field(record: Record, field: str) -> str | None:
    return next(filter(None, (find_field(name, record) for name in (field, "messages", "conversations"))), None)
