"""From a file's bytes to its text or table: compression, format and encoding are told from its name and first bytes."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re
import shutil
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import IO, Any

from torchtitan_like.data.listing.file_names import extension, format_by_name
from torchtitan_like.errors import ConfigError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

TABLES = ("parquet", "arrow")
RECORDS = ("jsonl", "json", "csv", "tar", *TABLES)
_GZIP, _ZSTD = (b"\x1f\x8b",), (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")
_XZ, _BZIP2 = b"\xfd7zXZ\0", re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P)")
_TAR = re.compile(rb".{257}ustar(\x0000|  \0)", re.DOTALL)
_UNPACK = "only gzip, zstd, xz and bzip2 are read, so unpack it first"
_UNREADABLE = {
    rb"PK\x03\x04": "a zip file; unpack it, or give the path zip://**::{path}",
    rb"\x04\x22\x4d\x18": f"an lz4 file; {_UNPACK}",
    rb"7z\xbc\xaf\x27\x1c|Rar!\x1a\x07": f"a 7z or RAR archive; {_UNPACK}",
    rb"%PDF-": "a PDF file; extract its text first",
    rb"\x89HDF|SQLite format 3\0|Obj\x01": "an HDF5, SQLite or Avro file; write its records as JSON Lines or Parquet",
    rb'\s*\{\s*("version": 2,\s*)?"shards": \[\s*\{\s*"column_encodings"': (
        "of a data set in MosaicML's MDS format; read it with their `streaming` package, and write JSON Lines"
    ),
}
"""The first bytes of what is not read, with its name and the way out."""
ARCHIVE_ERRORS = (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError)
# No valid text holds a lone surrogate, so one marks the place of bytes that could not be decoded.
codecs.register_error("mark_as_surrogate", lambda error: ("\udc80", error.end))


@dataclass
class RecordFaults:
    """Collects what is wrong in one file. `add` raises for a broken record, or counts it; `note` is for an odd one."""

    path: str
    skip: bool = False
    how_to_skip: str = 'set data.on_error = "skip"'
    count: int = 0
    examples: list[str] = field(default_factory=list)
    findings: dict[str, tuple[int, int, str]] = field(default_factory=dict)
    """For each kind in `remarks.KINDS`: how many, and the line and a detail of the first."""
    refuses_images: bool = False

    def pass_over_images(self, where: str) -> None:
        """A reader calls this where it leaves out a record's images."""
        if self.refuses_images:
            raise ConfigError(
                f'{self.path} has images ({where}), and this model reads none; model.name = "vision" does, and '
                'image_field = "" in [[data.sources]] trains on the text alone'
            )

    def note(self, kind: str, line: int, detail: str = "") -> None:
        count, line, detail = self.findings.get(kind, (0, line, detail))
        self.findings[kind] = (count + 1, line, detail)

    def add(self, line: int, problem: str, unit: str = "line") -> None:
        message = f"{self.path}, {unit} {line}: {problem}"
        if not self.skip:
            raise ConfigError(f"{message}; mend it, or {self.how_to_skip}")
        self.count += 1
        self.examples = [*self.examples, message][:3]


@contextmanager
def unpacked(file: IO[bytes], faults: RecordFaults, format_of: Callable[[bytes], str]) -> Iterator[tuple[str, IO[Any]]]:
    """Give the file's format and content: bytes for a table, WET or tar, else text with bare newlines.

    `format_of` tells the format from the first bytes of the content.
    """
    with ExitStack() as stack:
        try:
            content = _decompressed(file)
            head = content.peek(4096)[:4096]
            format = format_of(head)
            if format == "jsonl" and re.match(r"\s*(\[|\{\s*\n)", _start(head)):
                format = "json"  # An array, or objects that are spread over lines.
            if format not in (*TABLES, "wet", "tar"):
                text = content = io.TextIOWrapper(content, json.detect_encoding(head), errors="mark_as_surrogate")
                stack.callback(lambda: text.closed or text.detach())  # The file is the caller's to close.
            elif format in TABLES and content is not file:  # Tables are read out of order.
                packed, content = content, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(packed, content)
                content.seek(0)
        except ARCHIVE_ERRORS as error:
            faults.add(1, broken_archive(error))
            format, content = "lines", io.StringIO()
        yield format, content


def _decompressed(file: Any) -> Any:
    magic = file.peek(10)
    if magic.startswith(_XZ):
        return lzma.LZMAFile(file)
    if _BZIP2.match(magic):
        return bz2.BZ2File(file)
    if magic.startswith(_GZIP):
        return gzip.GzipFile(fileobj=file)
    if magic.startswith(_ZSTD):
        window = zstd.DecompressionParameter.window_log_max  # `zstd --long` goes past the default.
        return zstd.ZstdFile(file, options={window: window.bounds()[1]})
    return file


def broken_archive(error: Exception) -> str:
    return f"the archive is truncated or damaged ({error})"


def container_format(head: bytes, path: str, given: str) -> str | None:
    """Recognise a WET or a tar file. Any other container is refused, since reading it as text would lose most of it."""
    for magic, what in _UNREADABLE.items():
        if re.match(magic, head, re.DOTALL) or (extension(path) == ".mds" and "MDS" in what):
            raise ConfigError(f"{path} is {what.format(path=path)}")
    if head.startswith((b"WARC/1.0\r\n", b"WARC/1.1\r\n")):
        return "wet"
    if not _TAR.match(head):
        return None
    if given != "auto":
        raise ConfigError(f'{path} is a tar file, as of WebDataset; remove format = "{given}"')
    return "tar"


def guess_format(head: bytes, path: str) -> str:
    if head.startswith(b"version https://git-lfs"):
        raise ConfigError(f"{path} is a Git LFS pointer, not the data; run `git lfs pull` in its repository")
    by_name = format_by_name(path)
    if by_name == "tokens":
        raise ConfigError(f"{path} is compressed, but token files are read in place; unpack it")
    if by_name:
        return by_name
    if head.startswith((b"PAR1", b"ARROW1")):
        return "parquet" if head.startswith(b"PAR1") else "arrow"
    return "jsonl" if re.match(r'\s*\{\s*"', _start(head)) else "text"


def _start(head: bytes) -> str:
    return head.decode(json.detect_encoding(head), errors="replace")


def not_text(text: IO[str]) -> str:
    return f"not valid {getattr(text, 'encoding', '').upper().removesuffix('-SIG')} text (save the file as UTF-8)"


def is_valid(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False
