"""The layouts of two well-known corpora: Common Crawl's WET files, and WikiText's rows."""

import re
from collections.abc import Iterable, Iterator
from typing import IO

from torchtitan_like.data.reading.unpacking import ARCHIVE_ERRORS, RecordFaults, broken_archive, is_valid
from torchtitan_like.errors import ConfigError

Documents = Iterator[tuple[int, str]]
"""Each with the line or row at which it starts."""
WIKITEXT_TITLE = re.compile(r" = [^=\n][^\n]* = \n")
_LONGEST_HEADER = 2**16


def wet_documents(file: IO[bytes], faults: RecordFaults, limit: int) -> Documents:
    """Give each page's text. A record is a line `WARC/1.0`, headers, a blank line and `Content-Length` bytes."""
    line = 1
    try:
        while first := file.readline(_LONGEST_HEADER):
            start, line, headers = line, line + 1, {}
            if not first.strip():
                continue
            while (header := file.readline(_LONGEST_HEADER)).strip():
                name, _, value = header.decode(errors="replace").partition(":")
                headers[name.lower()], line = value.strip(), line + 1
            length, kind = headers.get("content-length", ""), headers.get("warc-type")
            if not first.startswith(b"WARC/") or not length.isdecimal() or int(length) > limit:
                return faults.add(start, f"no WARC record of up to {limit:,} bytes starts here, so the rest is lost")
            if kind not in ("conversion", "warcinfo"):
                raise ConfigError(
                    f"{faults.path} is a WARC file of {kind} records, not text; take the crawl's WET files"
                )
            body = file.read(int(length))
            text, line = body.decode(errors="mark_as_surrogate"), line + 1 + body.count(b"\n")
            if len(body) < int(length) or not is_valid(text):
                faults.add(start, "the WARC record is cut short, or is not valid UTF-8 text")
            elif kind == "conversion":
                yield start, text
    except ARCHIVE_ERRORS as error:
        faults.add(line, broken_archive(error))


def wikitext_articles(rows: Iterable[tuple[int, str]]) -> Documents:
    """Join rows, each of which is a line, into articles. One starts with its title between blank rows."""
    start, lines = 0, list[str]()
    for number, row in rows:
        if not row.strip() and len(lines) > 2 and WIKITEXT_TITLE.fullmatch(lines[-1]) and not lines[-2].strip():
            yield start, "".join(lines[:-1]).rstrip("\n") + "\n"
            start, lines = number - 1, lines[-1:]
        if lines or row.strip():
            start = start if lines else number
            lines.append(row if row.endswith("\n") else f"{row}\n")
    if lines:
        yield start, "".join(lines).rstrip("\n") + "\n"


def watching_for_lines(rows: Iterable[tuple[int, str]], faults: RecordFaults, may_refuse: bool) -> Documents:
    """Pass the rows on, noting if the first look like the lines of one text and not like documents."""
    seen = list[str]()
    for number, row in rows:
        if len(seen) < 20:
            if may_refuse and not "".join(seen).strip() and WIKITEXT_TITLE.fullmatch(row):
                raise ConfigError(
                    f"{faults.path} has WikiText's layout, in which each row is a line of an article; "
                    'format = "wikitext" in [[data.sources]] joins them'
                )
            seen.append(row)
            are_lines = len(seen) == 20 and not any("\n" in each[:-1] for each in seen)
            if are_lines and 2 < sum(not each.strip() for each in seen) < 20:
                faults.note("lines", number)
        yield number, row
