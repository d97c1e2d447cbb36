"""Documents from text, JSON Lines, Parquet and Arrow files, in pieces of bounded size."""

import io
import json
import re
from collections.abc import Callable, Collection, Generator, Iterator
from typing import IO, Any, NamedTuple

from torchtitan_like.data.unpacking import ARCHIVE_ERRORS, TABLES, Faults, broken_archive, is_valid, unpacked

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
    """The line or row where the document starts."""
    first: bool
    last: bool


def read_pieces(file: IO[bytes], format: str, text_field: str, faults: Faults) -> Iterator[Piece]:
    """The documents of an open file."""
    with unpacked(file, format, faults) as (format, content):
        if format == "text":
            yield from _whole_text(content, faults)
            return
        if format in TABLES:
            documents = _table_texts(content, format, text_field, faults)
        else:
            documents = _lines(content, faults) if format == "lines" else _json_texts(content, text_field, faults)
        for line, document in documents:
            yield from _in_pieces(document, line)


def read_records(file: IO[bytes], faults: Faults) -> Generator[tuple[int, dict[str, Any]], None, None]:
    """(line or row, its fields) for each record of JSON Lines or a table."""
    with unpacked(file, "auto", faults) as (format, content):
        if format not in TABLES:
            yield from _json_objects(content, faults)
            return
        for first, batch in _table_batches(content, format, None, faults):
            yield from enumerate(map(_without_nulls, batch), first)


def _without_nulls(value: Any) -> Any:
    """A table gives each record the fields of all the others too."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _cut(text: str, start: int = 0) -> int:
    """Where the piece from `start` ends: before a lone space if there is one, where tokenizers start a word anyway."""
    word = _LAST_WORD_START.match(text, start + PIECE_CHARACTERS // 2, start + PIECE_CHARACTERS)
    return word.end() if word else start + PIECE_CHARACTERS


def _in_pieces(document: str, line: int) -> Iterator[Piece]:
    start = 0
    while len(document) - start > PIECE_CHARACTERS:
        end = _cut(document, start)
        yield Piece(document[start:end], line, start == 0, False)
        start = end
    if document:
        yield Piece(document[start:], line, start == 0, True)


def _not_text(text: IO[str]) -> str:
    return f"not valid {getattr(text, 'encoding', '').upper().removesuffix('-SIG')} text (save the file as UTF-8)"


def _whole_text(text: IO[str], faults: Faults) -> Iterator[Piece]:
    """A file as one document, without blank lines at either end, and with a newline after its last line."""
    held, first = "", True
    for chunk in _valid_chunks(text, faults):
        held = _LEADING_BLANK_LINES.sub("", held + chunk) if first else held + chunk
        while len(held) > 2 * PIECE_CHARACTERS:
            end = _cut(held)
            yield Piece(held[:end], 1, first, False)
            held, first = held[end:], False
    end = len(held.rstrip())
    if end or not first:
        yield Piece(held[:end] + held[end:].partition("\n")[0] + "\n", 1, first, True)


def _valid_chunks(text: IO[str], faults: Faults) -> Iterator[str]:
    line = 1
    try:
        while chunk := text.read(PIECE_CHARACTERS // 8) + text.readline(PIECE_CHARACTERS):
            if is_valid(chunk) and "\0" not in chunk:
                yield chunk
            else:
                for number, part in enumerate(io.StringIO(chunk), line):
                    if _BAD_CHARACTER.search(part):
                        faults.add(number, "a NUL character, which text lacks" if is_valid(part) else _not_text(text))
                    else:
                        yield part
            line += chunk.count("\n")
    except ARCHIVE_ERRORS as error:
        faults.add(line, broken_archive(error))


def _lines(text: IO[str], faults: Faults) -> Iterator[tuple[int, str]]:
    number = 1
    try:
        while line := text.readline(MAX_RECORD_CHARACTERS + 1):
            if len(line) > MAX_RECORD_CHARACTERS and not line.endswith("\n"):
                faults.add(number, f"longer than {MAX_RECORD_CHARACTERS:,} characters, the limit for one record")
                while line and not line.endswith("\n"):
                    line = text.readline(PIECE_CHARACTERS)
            elif not is_valid(line):
                faults.add(number, _not_text(text))
            elif (line := line.lstrip("\ufeff")) and not line.isspace():  # Joined files keep each one's BOM.
                yield number, line.removesuffix("\n")
            number += 1
    except ARCHIVE_ERRORS as error:
        faults.add(number, broken_archive(error))


def _json_objects(text: IO[str], faults: Faults) -> Iterator[tuple[int, dict[str, Any]]]:
    decode = json.JSONDecoder(strict=False).decode  # Not strict: a bare tab is unambiguous.
    for number, line in _lines(text, faults):
        try:
            record = decode(line)
        except (ValueError, RecursionError) as error:
            reason = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else "too large"
            faults.add(number, f"broken JSON ({reason}), where JSON Lines has one whole object on each line")
            continue
        if isinstance(record, dict):
            yield number, record
        else:
            faults.add(number, "not an object, where JSON Lines has one {...} on each line")


def _json_texts(text: IO[str], text_field: str, faults: Faults) -> Iterator[tuple[int, str]]:
    for number, record in _json_objects(text, faults):
        if (name := find_field(text_field, record)) is None:
            faults.add(number, _missing_field(text_field, record))
        elif not isinstance(document := record[name], str):
            faults.add(number, f"the field {name!r} holds {json.dumps(document)[:40]}, not text")
        elif not is_valid(document):
            faults.add(number, HALF_A_PAIR)
        else:
            yield number, document


def find_field(wanted: str, names: Collection[str]) -> str | None:
    """The name that is `wanted`, or else the only one that is so in another letter case."""
    if wanted in names:
        return wanted
    alike = [name for name in names if name.strip().lower() == wanted.lower()]
    return alike[0] if len(alike) == 1 else None


def list_fields(names: Collection[str]) -> str:
    return ", ".join(repr(name[:40]) for name in list(names)[:20]) or "none"


def _missing_field(wanted: str, names: Collection[str]) -> str:
    is_chat = "messages" in names or "completion" in names
    fix = 'format = "chat" in [[data.sources]] reads chats' if is_chat else "text_field in [[data.sources]] chooses one"
    return f"no field {wanted!r}; its fields are {list_fields(names)} ({fix})"


def _table_texts(file: IO[bytes], format: str, text_field: str, faults: Faults) -> Iterator[tuple[int, str]]:
    for first, values in _table_batches(file, format, text_field, faults):
        for row, value in enumerate(values, first):
            if value is None:
                faults.add(row, f"the column {text_field!r} holds null, not text", "row")
            elif is_valid(document := value.decode(errors="mark_as_surrogate")):
                yield row, document
            else:
                faults.add(row, "not valid UTF-8 text", "row")


def _table_batches(file: Any, format: str, column: str | None, faults: Faults) -> Iterator[tuple[int, list[Any]]]:
    """(first row, rows): each as the bytes of one column, or without a column as a dict of all."""
    import pyarrow

    row = 1
    try:
        schema, read = _open_table(file, format)
        name = column and find_field(column, schema.names)
        if column and not name:
            return faults.add(row, _missing_field(column, schema.names), "row")
        kind = name and schema.types[schema.names.index(name)]
        if kind and (kind.num_fields or not re.search("string|binary", str(kind))):
            return faults.add(row, f"the column {name!r} holds {kind}, not text", "row")
        for batch in read(name):
            batch.validate()  # Arrow trusts a file's offsets, and would read outside it.
            values = batch.column(batch.schema.names.index(name)).cast(pyarrow.large_binary()) if name else batch
            values.validate(full=True)
            yield row, values.to_pylist()
            row += len(values)
    except (pyarrow.ArrowException, OSError, MemoryError, UnicodeError) as error:
        faults.add(row, f"truncated, damaged or not {format.title()} ({error})", "row")


def _open_table(file: Any, format: str) -> tuple[Any, Callable[[str | None], Any]]:
    """The schema, and what gives the record batches, with at least the named column."""
    import pyarrow.ipc
    import pyarrow.parquet

    if format == "parquet":
        table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        return table.schema_arrow, lambda name: table.iter_batches(256, columns=[name] if name else None)
    if file.peek(6).startswith(b"ARROW1"):
        table = pyarrow.ipc.open_file(file)
        return table.schema, lambda _: map(table.get_batch, range(table.num_record_batches))
    table = pyarrow.ipc.open_stream(file)  # The format that `datasets` saves.
    return table.schema, lambda _: table
