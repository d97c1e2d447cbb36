"""Records from CSV and TSV files, each with the line where it starts."""

import csv
import re
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any

from torchtitan_like.data.listing.file_names import extension
from torchtitan_like.data.reading.readers import PIECE_CHARACTERS, too_long
from torchtitan_like.data.reading.records import Record
from torchtitan_like.data.reading.unpacking import ARCHIVE_ERRORS, RecordFaults, broken_archive, is_valid, not_text

_QUOTED = re.compile(r'"[^"]*"')


class _Lines:
    """A text's lines for `csv.reader`, of which those of the latest record can be read again."""

    def __init__(self, text: IO[str], faults: RecordFaults, limit: int) -> None:
        self.text, self.faults, self.limit = text, faults, limit
        self.taken, self.ahead = list[str](), deque[str]()
        self.number, self.size = 0, 0

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        line = self.ahead.popleft() if self.ahead else self.text.readline(self.limit + 1)
        if not line:
            raise StopIteration
        self.number, self.size = self.number + 1, self.size + len(line)
        if self.size > self.limit + 1 or (self.size > self.limit and not line.endswith("\n")):
            self.faults.add(self.number - len(self.taken), too_long(self.limit))
            while line and not line.endswith("\n"):
                line = self.text.readline(PIECE_CHARACTERS)
            raise OverflowError
        self.taken.append(line)
        return line

    def begin_record(self) -> int:
        self.taken, self.size = [], 0
        return self.number + 1

    def go_back(self) -> None:
        self.ahead.extendleft(reversed(self.taken))
        self.number -= len(self.taken)


def csv_rows(text: IO[str], faults: RecordFaults, limit: int, tolerant: bool = True) -> Iterator[tuple[int, Record]]:
    """The first row names the columns. pyarrow is not used, since it takes all after an unclosed quote for one cell.

    If `tolerant`, spaces may follow the separators, and a TSV file need not quote its quotation marks.
    """
    csv.field_size_limit(max(limit, csv.field_size_limit()))
    lines, names, line = _Lines(text, faults, limit), list[str](), 1
    try:
        dialect = _dialect(lines, faults.path, tolerant)
        rows = csv.reader(lines, **dialect)
        while True:
            line, broken = lines.begin_record(), None
            try:
                cells = next(rows)
            except StopIteration:
                return
            except OverflowError:
                continue
            except csv.Error as error:
                cells, broken = [], error
            if tolerant and dialect["delimiter"] == "\t" and _is_plain_tsv(lines.taken, len(names), bool(broken)):
                lines.go_back()
                rows = csv.reader(lines, **dialect, quoting=csv.QUOTE_NONE)
            elif broken:
                faults.add(line, f'broken CSV ({broken}); a cell with a quote is written as "a ""quoted"" word"')
            elif not is_valid(joined := "".join(cells)):
                faults.add(line, not_text(text))
            elif not names:
                names = cells
                if twice := [name for name, count in Counter(names).items() if name and count > 1]:
                    return faults.add(line, f"two columns are called {twice[0]!r}, where the header should be")
            elif joined.strip() and (len(cells) < len(names) or any(cells[len(names) :])):
                fix = "the first row must name the columns, and a cell with a separator or a line break be quoted"
                faults.add(line, f"{len(cells)} cells under a header of {len(names)}; {fix}")
            elif joined.strip() and cells != names:  # Joined files repeat their header.
                yield line, dict(zip(names, cells, strict=False))
    except OverflowError:  # The header itself, which was counted as a fault.
        return
    except ARCHIVE_ERRORS as error:
        faults.add(line, broken_archive(error))


def _dialect(lines: _Lines, path: str, tolerant: bool) -> dict[str, Any]:
    """Guess the dialect from the header and the first row, which are left to be read."""
    head = next(lines, "")
    while head and (not head.strip(" \t\n,;|") or re.fullmatch(r"sep=.\s*", head)):  # Excel's hint
        lines.begin_record()
        head = next(lines, "")
    separator, first = _separator(head, path), ""
    with suppress(OverflowError):
        first = next(lines, "")
    lines.go_back()
    is_spaced = f"{separator} " in _QUOTED.sub("", head) or f'{separator} "' in _QUOTED.sub('"', first)
    return {"delimiter": separator, "strict": True, "skipinitialspace": tolerant and is_spaced}


def _is_plain_tsv(record: list[str], columns: int, is_broken: bool) -> bool:
    """Many tools write tabs between cells and quote nothing. Then a quotation mark is text, and every line a row."""
    if is_broken:
        return columns > 1 and record[0].count("\t") == columns - 1 and '"' in record[0]
    rows = [line for line in record if line.strip()]
    return len(rows) > 1 and columns > 1 and all(line.count("\t") == columns - 1 for line in rows)


def _separator(header: str, path: str) -> str:
    """Return the separator that the header has most of, outside its quotes."""
    usual = "\t" if extension(path) == ".tsv" else ","
    return max(usual + ",;\t|", key=_QUOTED.sub("", header).count)
