"""Documents and records from text, JSON, CSV and tables, in pieces of bounded size."""

import io
import itertools
import json
import re
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from typing import IO, Any, NamedTuple

from torchtitan_like.checkpoint.record import RULES
from torchtitan_like.data.reading.corpora import watching_for_lines, wet_documents, wikitext_articles
from torchtitan_like.data.reading.records import (
    Record,
    field_paths,
    find_field,
    is_turn,
    list_fields,
    look_up,
    shown,
    unfolded,
)
from torchtitan_like.data.reading.unpacking import (
    ARCHIVE_ERRORS,
    TABLES,
    RecordFaults,
    broken_archive,
    is_valid,
    not_text,
    unpacked,
)

PIECE_CHARACTERS = 2**16
MAX_RECORD_CHARACTERS = 2**26
HALF_A_PAIR = "the text has half of a \\u surrogate pair, which is no character"

_LAST_WORD_START = re.compile(r".*\S(?= \S)", re.DOTALL)
_LEADING_BLANK_LINES = re.compile(r"\A\s*\n")
_BAD_CHARACTER = re.compile("[\ud800-\udfff\0]")


class Piece(NamedTuple):
    """Part of a document; most documents are one piece."""

    text: str
    line: int
    """The line or row where its record starts, or in a plain text, where it does."""
    first: bool
    last: bool
    is_plain: bool = False
    """Whether it is of a whole file of text."""
    marker: int | None = None
    """A token that comes before its text."""


def read_pieces(
    file: IO[bytes], format: str, text_field: str, faults: RecordFaults, rules: int = RULES
) -> Iterator[Piece]:
    """The documents of an open file."""
    with unpacked(file, "auto" if format == "wikitext" else format, faults, rules) as (found, content):
        if found == "text" and format != "wikitext":
            yield from _whole_text(content, faults)
            return
        if found == "wet":
            documents = wet_documents(content, faults, MAX_RECORD_CHARACTERS)
        elif found in ("lines", "text"):
            documents = _lines(content, faults, keep_blank=format == "wikitext")
        else:
            documents = _texts(_records(content, found, faults, text_field, rules), text_field, faults, found)
            if format != "wikitext":
                documents = watching_for_lines(documents, faults, may_refuse=format == "auto" and rules > 2)
        for line, document in wikitext_articles(documents) if format == "wikitext" else documents:
            yield from in_pieces(document, line)


def read_records(
    file: IO[bytes], faults: RecordFaults, format: str = "auto", rules: int = RULES
) -> Generator[tuple[int, Record], None, None]:
    """(line or row, its fields) for each record."""
    with unpacked(file, format, faults, rules) as (format, content):
        yield from _records(content, format, faults, None, rules)


def first_records(file: IO[bytes], format: str, faults: RecordFaults, rules: int) -> Iterator[Record]:
    with closing(read_records(file, faults, format, rules)) as records:
        yield from (record for _, record in itertools.islice(records, 2))


def _records(
    content: IO[Any], format: str, faults: RecordFaults, only: str | None, rules: int
) -> Iterator[tuple[int, Record]]:
    if format in TABLES:
        from torchtitan_like.data.reading.tables import table_rows

        return table_rows(content, format, only, faults, parse_json=rules > 1)
    if format == "wet":
        return ((line, {"text": text}) for line, text in wet_documents(content, faults, MAX_RECORD_CHARACTERS))
    if format == "tar":
        from torchtitan_like.data.reading.webdataset import tar_records

        return tar_records(content, faults, MAX_RECORD_CHARACTERS)
    if format == "csv":
        from torchtitan_like.data.reading.spread import csv_rows

        return csv_rows(content, faults, MAX_RECORD_CHARACTERS, rules)
    if format == "json":
        from torchtitan_like.data.reading.spread import json_values

        return _as_records(json_values(content, faults, MAX_RECORD_CHARACTERS), faults, texts=True)
    return _as_records(_json_lines(content, faults), faults, texts=False)


def _cut(text: str, start: int = 0) -> int:
    """Where the piece from `start` ends: before a lone space if there is one, where tokenizers start a word anyway."""
    word = _LAST_WORD_START.match(text, start + PIECE_CHARACTERS // 2, start + PIECE_CHARACTERS)
    return word.end() if word else start + PIECE_CHARACTERS


def in_pieces(document: str, line: int) -> Iterator[Piece]:
    start = 0
    while len(document) - start > PIECE_CHARACTERS:
        end = _cut(document, start)
        yield Piece(document[start:end], line, start == 0, False)
        start = end
    if document:
        yield Piece(document[start:], line, start == 0, True)


def _whole_text(text: IO[str], faults: RecordFaults) -> Iterator[Piece]:
    """A file as one document, without blank lines at either end, and with a newline after its last line."""
    held, first, line = "", True, 1
    for chunk in _valid_chunks(text, faults):
        held += chunk
        if first and (blank := _LEADING_BLANK_LINES.match(held)):
            held, line = held[blank.end() :], line + blank[0].count("\n")
        while len(held) > 2 * PIECE_CHARACTERS:
            end = _cut(held)
            yield Piece(held[:end], line, first, False, True)
            held, first, line = held[end:], False, line + held.count("\n", 0, end)
    end = len(held.rstrip())
    if end or not first:
        yield Piece(held[:end] + held[end:].partition("\n")[0] + "\n", line, first, True, True)


def _valid_chunks(text: IO[str], faults: RecordFaults) -> Iterator[str]:
    line = 1
    try:
        while chunk := text.read(PIECE_CHARACTERS // 8) + text.readline(PIECE_CHARACTERS):
            if is_valid(chunk) and "\0" not in chunk:
                yield chunk
            else:
                for number, part in enumerate(io.StringIO(chunk), line):
                    if _BAD_CHARACTER.search(part):
                        faults.add(number, "a NUL character, which text lacks" if is_valid(part) else not_text(text))
                    else:
                        yield part
            line += chunk.count("\n")
    except ARCHIVE_ERRORS as error:
        faults.add(line, broken_archive(error))


def _lines(text: IO[str], faults: RecordFaults, keep_blank: bool = False) -> Iterator[tuple[int, str]]:
    number = 1
    try:
        while line := text.readline(MAX_RECORD_CHARACTERS + 1):
            if len(line) > MAX_RECORD_CHARACTERS and not line.endswith("\n"):
                faults.add(number, f"longer than {MAX_RECORD_CHARACTERS:,} characters, the limit for one record")
                while line and not line.endswith("\n"):
                    line = text.readline(PIECE_CHARACTERS)
            elif not is_valid(line):
                faults.add(number, not_text(text))
            elif (line := line.lstrip("\ufeff")) and (keep_blank or not line.isspace()):  # Joined files have BOMs.
                yield number, line.removesuffix("\n")
            number += 1
    except ARCHIVE_ERRORS as error:
        faults.add(number, broken_archive(error))


def _json_lines(text: IO[str], faults: RecordFaults) -> Iterator[tuple[int, Any]]:
    decode = json.JSONDecoder(strict=False).decode  # Not strict: a bare tab is unambiguous.
    for number, line in _lines(text, faults):
        try:
            value = decode(line)
        except (ValueError, RecursionError) as error:
            reason = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else "too large"
            faults.add(number, f"broken JSON ({reason}), where JSON Lines has one whole object on each line")
        else:
            yield number, value


def _as_records(values: Iterable[tuple[int, Any]], faults: RecordFaults, texts: bool) -> Iterator[tuple[int, Record]]:
    for number, value in values:
        if isinstance(value, dict):
            yield number, value
        elif isinstance(value, list) and value and is_turn(value[0]):  # As nanochat saves a chat.
            yield number, {"conversations": value}
        elif texts and isinstance(value, str):
            yield number, {"text": value}
        else:
            faults.add(number, f"not an object, but {shown(value)}, where each record is one {{...}}")


def _texts(
    records: Iterable[tuple[int, Record]], field: str, faults: RecordFaults, format: str
) -> Iterator[tuple[int, str]]:
    unit = "row" if format in TABLES else "record" if format == "tar" else "line"
    for number, record in ((number, each) for number, whole in records for each in unfolded(whole, field)):
        try:
            document = look_up(record, field)
        except KeyError:
            fields = list_fields(field_paths(record)) + ", as its first row names them" * (format == "csv")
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
    """Of a list, or of an object that numbers its items, as pandas writes a column."""
    items = list(value.values()) if isinstance(value, dict) and all(map(str.isdecimal, value)) else value
    return items[0] if isinstance(items, list) and items else None


def _likely_field(record: Record, field: str) -> str | None:
    return next(filter(None, (find_field(name, record) for name in (field, "messages", "conversations"))), None)
