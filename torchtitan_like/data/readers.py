"""Documents from text, JSON Lines, Parquet and Arrow files, in pieces of bounded size."""

import codecs
import gzip
import io
import json
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

from torchtitan_like.data.files import format_by_name
from torchtitan_like.errors import ConfigError

PIECE_CHARACTERS = 2**16
MAX_RECORD_CHARACTERS = 2**26

_GZIP, _ZSTD = (b"\x1f\x8b",), (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")
_UNREADABLE = {b"PK\x03\x04": "zip", b"\xfd7zXZ": "xz", b"BZh91AY": "bzip2", b"%PDF-": "PDF"}
_ARCHIVE_ERRORS = (EOFError, OSError, zlib.error)
_LAST_WORD_START = re.compile(r".*\S(?= \S)", re.DOTALL)
_LEADING_BLANK_LINES = re.compile(r"\A\s*\n")
_BAD_CHARACTER = re.compile("[\ud800-\udfff\0]")
# No valid text holds a lone surrogate, so one marks the place of bytes that could not be decoded.
codecs.register_error("mark_as_surrogate", lambda error: ("\udc80", error.end))  # type: ignore[attr-defined]


class Piece(NamedTuple):
    """Part of a document; most documents are one piece."""

    text: str
    line: int
    """The line or row where the document starts."""
    first: bool
    last: bool


@dataclass
class Faults:
    """What is broken in one file: raised, or with `skip` counted."""

    path: str
    skip: bool = False
    how_to_skip: str = 'set data.on_error = "skip"'
    count: int = 0
    examples: list[str] = field(default_factory=list)

    def add(self, line: int, problem: str, unit: str = "line") -> None:
        message = f"{self.path}, {unit} {line}: {problem}"
        if not self.skip:
            raise ConfigError(f"{message}; mend it, or {self.how_to_skip}")
        self.count += 1
        self.examples = [*self.examples, message][:3]


def read_pieces(file: IO[bytes], format: str, text_field: str, faults: Faults) -> Iterator[Piece]:
    """The documents of an open file. Compression and encoding are told from its first bytes."""
    with ExitStack() as stack:
        try:
            stream = _decompressed(file)
            head = stream.peek(4096)[:4096]
            format = _format(head, faults.path) if format == "auto" else format
            if format in ("parquet", "arrow") and stream is not file:  # Both are read out of order.
                file = stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(stream, file)
                file.seek(0)
        except _ARCHIVE_ERRORS as error:
            faults.add(1, _broken_archive(error))
            return
        if format in ("parquet", "arrow"):
            records = _table_records(file, format, text_field, faults)
        else:
            text = io.TextIOWrapper(stream, _encoding(head), errors="mark_as_surrogate")
            stack.callback(lambda: text.closed or text.detach())  # The file is the caller's to close.
            if format == "text":
                yield from _whole_text(text, faults)
                return
            records = _lines(text, faults) if format == "lines" else _json_records(text, text_field, faults)
        for line, document in records:
            yield from _in_pieces(document, line)


def _decompressed(file: Any) -> Any:
    magic = file.peek(4)
    if magic.startswith(_GZIP):
        return gzip.GzipFile(fileobj=file)
    if magic.startswith(_ZSTD):
        import pyarrow

        return io.BufferedReader(pyarrow.CompressedInputStream(file, "zstd"))
    return file


def _broken_archive(error: Exception) -> str:
    return f"the archive is truncated or damaged ({error})"


def _format(head: bytes, path: str) -> str:
    for magic, kind in _UNREADABLE.items():
        if head.startswith(magic):
            raise ConfigError(f"{path} is a {kind} file; unpack its text first (gzip and zstd are read as they are)")
    if head.startswith(b"version https://git-lfs"):
        raise ConfigError(f"{path} is a Git LFS pointer, not the data; run `git lfs pull` in its repository")
    by_name = format_by_name(path)
    if by_name == "tokens":
        raise ConfigError(f"{path} is compressed, but token files are read in place; unpack it")
    start = head.decode(_encoding(head), errors="replace")
    if by_name == "jsonl" and re.match(r"\s*\[\s*\{", start):
        raise ConfigError(f"{path}, line 1: one JSON array, not JSON Lines; convert it, as with `jq -c '.[]'`")
    if by_name:
        return by_name
    if head.startswith((b"PAR1", b"ARROW1")):
        return "parquet" if head.startswith(b"PAR1") else "arrow"
    return "jsonl" if re.match(r'\s*\{\s*"', start) else "text"


def _encoding(head: bytes) -> str:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    even, odd = head[::2].count(0), head[1::2].count(0)  # Without a BOM, UTF-16 shows in every other byte being 0.
    if abs(even - odd) > len(head) / 4:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8-sig"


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


def _is_valid(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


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
            if _is_valid(chunk) and "\0" not in chunk:
                yield chunk
            else:
                for number, part in enumerate(io.StringIO(chunk), line):
                    if _BAD_CHARACTER.search(part):
                        faults.add(number, "a NUL character, which text lacks" if _is_valid(part) else _not_text(text))
                    else:
                        yield part
            line += chunk.count("\n")
    except _ARCHIVE_ERRORS as error:
        faults.add(line, _broken_archive(error))


def _lines(text: IO[str], faults: Faults) -> Iterator[tuple[int, str]]:
    number = 1
    try:
        while line := text.readline(MAX_RECORD_CHARACTERS + 1):
            if len(line) > MAX_RECORD_CHARACTERS and not line.endswith("\n"):
                faults.add(number, f"longer than {MAX_RECORD_CHARACTERS:,} characters, the limit for one record")
                while line and not line.endswith("\n"):
                    line = text.readline(PIECE_CHARACTERS)
            elif not _is_valid(line):
                faults.add(number, _not_text(text))
            elif (line := line.lstrip("\ufeff")) and not line.isspace():  # Joined files keep each one's BOM.
                yield number, line.removesuffix("\n")
            number += 1
    except _ARCHIVE_ERRORS as error:
        faults.add(number, _broken_archive(error))


def _json_records(text: IO[str], text_field: str, faults: Faults) -> Iterator[tuple[int, str]]:
    decode: Callable[[str], Any] = json.JSONDecoder(strict=False).decode  # Not strict: a bare tab is unambiguous.
    for number, line in _lines(text, faults):
        try:
            record = decode(line)
        except (ValueError, RecursionError) as error:
            reason = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else "too deep"
            faults.add(number, f"broken JSON ({reason}), where JSON Lines has one whole object on each line")
            continue
        if not isinstance(record, dict):
            faults.add(number, f'not an object, where JSON Lines has one like {{"{text_field}": "..."}} on each line')
        elif (name := _find_field(text_field, record)) is None:
            faults.add(number, _missing_field(text_field, list(record)))
        elif not isinstance(document := record[name], str):
            faults.add(number, f"the field {name!r} holds {json.dumps(document)[:40]}, not text")
        elif not _is_valid(document):
            faults.add(number, "the text has half of a \\u surrogate pair, which is no character")
        else:
            yield number, document


def _find_field(wanted: str, names: Any) -> str | None:
    if wanted in names:
        return wanted
    alike = [name for name in names if name.strip().lower() == wanted.lower()]
    return alike[0] if len(alike) == 1 else None


def _missing_field(wanted: str, names: list[str]) -> str:
    present = ", ".join(repr(name[:40]) for name in names[:20]) or "none"
    return f"no field {wanted!r}; its fields are {present} (text_field in [[data.sources]] chooses one)"


def _table_records(file: IO[bytes], format: str, text_field: str, faults: Faults) -> Iterator[tuple[int, str]]:
    import pyarrow

    row = 1
    try:
        for column in _text_column(file, format, text_field, faults):
            if not any(kind in str(column.type) for kind in ("string", "binary")) or column.type.num_fields:
                faults.add(row, f"the column {text_field!r} holds {column.type}, not text", "row")
                return
            values = column.cast(pyarrow.large_binary())
            values.validate(full=True)
            for value in values.to_pylist():
                if value is None:
                    faults.add(row, f"the column {text_field!r} holds null, not text", "row")
                elif _is_valid(document := value.decode(errors="mark_as_surrogate")):
                    yield row, document
                else:
                    faults.add(row, "not valid UTF-8 text", "row")
                row += 1
    except (pyarrow.ArrowException, OSError, MemoryError, UnicodeError) as error:
        faults.add(row, f"truncated, damaged or not {format.title()} ({error})", "row")


def _text_column(file: Any, format: str, text_field: str, faults: Faults) -> Iterator[Any]:
    import pyarrow.ipc
    import pyarrow.parquet

    if format == "parquet":
        table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        names = table.schema_arrow.names
    elif file.peek(6).startswith(b"ARROW1"):
        table = pyarrow.ipc.open_file(file)
        names, batches = table.schema.names, map(table.get_batch, range(table.num_record_batches))
    else:  # The stream format, which `datasets` saves.
        table = pyarrow.ipc.open_stream(file)
        names, batches = table.schema.names, table
    if (name := _find_field(text_field, names)) is None:
        faults.add(1, _missing_field(text_field, names), "row")
        return
    for batch in table.iter_batches(256, columns=[name]) if format == "parquet" else batches:
        batch.validate()  # Arrow trusts a file's offsets, and would read outside it.
        yield batch.column(batch.schema.names.index(name))
