"""Documents and records from text, JSON, CSV and tables, in pieces of bounded size."""

import io
import re
from collections.abc import Generator, Iterator
from typing import IO, Any, NamedTuple

from torchtitan_like.data.reading.unpacking import (
    ARCHIVE_ERRORS,
    TABLES,
    RecordFaults,
    broken_archive,
    container_format,
    guess_format,
    is_valid,
    not_text,
    unpacked,
)

PIECE_CHARACTERS = 2**16
MAX_RECORD_CHARACTERS = 2**26
HALF_A_PAIR = "the text has half of a \\u surrogate pair, which is no character"

Records = Iterator[tuple[int, dict[str, Any]]]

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
    text_hash: int | None = None
    """In the pieces of a rearranged document, the CRC-32 of the text as it was."""


class Reader:
    """Reads open files of one format. The reader of each format is imported when a file needs it."""

    def __init__(self, faults: RecordFaults, format: str = "auto") -> None:
        self.faults, self.format = faults, format

    def pieces(self, file: IO[bytes], text_field: str) -> Iterator[Piece]:
        """Give the file's documents."""
        with unpacked(file, self.faults, self.format_of) as (format, content):
            if format == "text" and self.format != "wikitext":
                yield from _whole_text(content, self.faults)
                return
            from torchtitan_like.data.reading.documents import documents_in

            for line, document in documents_in(self, content, format, text_field):
                yield from in_pieces(document, line)

    def records(self, file: IO[bytes]) -> Generator[tuple[int, dict[str, Any]], None, None]:
        """Give each record's line or row, and its fields."""
        with unpacked(file, self.faults, self.format_of) as (format, content):
            yield from self.records_in(content, format)

    def format_of(self, head: bytes) -> str:
        """Tell a file's format from its first bytes, its name and the format that the source gives."""
        given, path = "auto" if self.format == "wikitext" else self.format, self.faults.path
        return container_format(head, path, given) or (guess_format(head, path) if given == "auto" else given)

    def records_in(self, content: IO[Any], format: str, only: str | None = None) -> Records:
        """With `only`, a table gives just that field."""
        if format in TABLES:
            from torchtitan_like.data.reading.tables import table_rows

            return table_rows(content, format, only, self.faults)
        if format == "wet":
            from torchtitan_like.data.reading.corpora import wet_documents

            return ((line, {"text": text}) for line, text in wet_documents(content, self.faults, MAX_RECORD_CHARACTERS))
        if format == "tar":
            from torchtitan_like.data.reading.webdataset import tar_records

            return tar_records(content, self.faults, MAX_RECORD_CHARACTERS)
        if format == "csv":
            from torchtitan_like.data.reading.csv_files import csv_rows

            return csv_rows(content, self.faults, MAX_RECORD_CHARACTERS)
        from torchtitan_like.data.reading.json_files import json_records

        return json_records(content, format, self.faults, MAX_RECORD_CHARACTERS)

    @property
    def refuses_wikitext(self) -> bool:
        """Whether rows that are the lines of WikiText stop the run, so that they are not taken for documents."""
        return self.format == "auto"


def _cut(text: str, start: int = 0) -> int:
    """Find the end of the piece from `start`. It is before a lone space if possible, where any token ends anyway."""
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
    """Read a file as one document, without blank lines at either end, and with a newline after its last line."""
    buffer, first, line = "", True, 1
    for chunk in _valid_chunks(text, faults):
        buffer += chunk
        if first and (blank := _LEADING_BLANK_LINES.match(buffer)):
            buffer, line = buffer[blank.end() :], line + blank[0].count("\n")
        while len(buffer) > 2 * PIECE_CHARACTERS:
            end = _cut(buffer)
            yield Piece(buffer[:end], line, first, False, True)
            buffer, first, line = buffer[end:], False, line + buffer.count("\n", 0, end)
    end = len(buffer.rstrip())
    if end or not first:
        yield Piece(buffer[:end] + buffer[end:].partition("\n")[0] + "\n", line, first, True, True)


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


def text_lines(text: IO[str], faults: RecordFaults, keep_blank: bool = False) -> Iterator[tuple[int, str]]:
    number = 1
    try:
        while line := text.readline(MAX_RECORD_CHARACTERS + 1):
            if len(line) > MAX_RECORD_CHARACTERS and not line.endswith("\n"):
                faults.add(number, too_long(MAX_RECORD_CHARACTERS))
                while line and not line.endswith("\n"):
                    line = text.readline(PIECE_CHARACTERS)
            elif not is_valid(line):
                faults.add(number, not_text(text))
            elif (line := line.lstrip("\ufeff")) and (keep_blank or not line.isspace()):  # Joined files have BOMs.
                yield number, line.removesuffix("\n")
            number += 1
    except ARCHIVE_ERRORS as error:
        faults.add(number, broken_archive(error))


def too_long(limit: int) -> str:
    return f"longer than {limit:,} characters, the limit for one record"
