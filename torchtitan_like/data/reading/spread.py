"""Records that may be spread over several lines, each with the line where it starts: JSON arrays, and CSV."""

import csv
import json
import re
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any

from torchtitan_like.data.listing.file_names import extension
from torchtitan_like.data.reading.records import Record, is_turn
from torchtitan_like.data.reading.unpacking import ARCHIVE_ERRORS, RecordFaults, broken_archive, is_valid, not_text

_AHEAD = 2**16
_BETWEEN = re.compile(r"[\s,\ufeff]*")
_QUOTED = re.compile(r'"[^"]*"')
_NEXT_RECORD = re.compile(r"\n(?=[\[{])")
_decode = json.JSONDecoder(strict=False).raw_decode


class _Window:
    """The part of a text that is being parsed."""

    def __init__(self, text: IO[str]) -> None:
        self.text, self.held, self.at, self.line, self.ended = text, "", 0, 1, False

    def grow(self) -> None:
        more = self.text.read(max(_AHEAD, len(self.held) - self.at))
        self.held, self.at, self.ended = self.held[self.at :] + more, 0, not more

    def move_to(self, place: int) -> None:
        self.line, self.at = self.line + self.held.count("\n", self.at, place), place

    def past_gap(self, place: int) -> int:
        return _BETWEEN.match(self.held, place).end()  # type: ignore[union-attr]


def json_values(text: IO[str], faults: RecordFaults, limit: int) -> Iterator[tuple[int, Any]]:
    """Values that follow one another. An array gives its elements, unless they are the turns of one chat."""
    window, in_array = _Window(text), False
    try:
        while True:
            window.move_to(window.past_gap(window.at))
            held, at = window.held, window.at
            if len(held) - at < _AHEAD // 2 and not window.ended:
                window.grow()
                continue
            if at == len(held):
                return faults.add(window.line, "the JSON array is cut short") if in_array else None
            try:
                if held[at] == "[]"[in_array] and (in_array or not _starts_a_chat(window)):
                    in_array, window.at = not in_array, at + 1
                    continue
                value, end = _decode(held, at)
            except (ValueError, RecursionError) as error:
                if not _recovers(window, error, faults, limit, in_array):
                    return
                continue
            if end - at > limit:
                faults.add(window.line, _too_long(limit))
            elif is_valid(held[at:end]):
                yield window.line, value
            else:
                faults.add(window.line, not_text(text))
            window.move_to(end)
    except ARCHIVE_ERRORS as error:
        faults.add(window.line, broken_archive(error))


def _starts_a_chat(window: _Window) -> bool:
    first = window.past_gap(window.at + 1)
    return window.held.startswith("{", first) and is_turn(_decode(window.held, first)[0])


def _recovers(window: _Window, error: Exception, faults: RecordFaults, limit: int, in_array: bool) -> bool:
    """Read on if the value may only be incomplete. Otherwise it is a fault, after which the next line may be whole."""
    problem, place = "broken JSON (too large)", window.at
    if isinstance(error, json.JSONDecodeError):
        problem, place = f"broken JSON ({error.msg}: column {error.colno})", error.pos
        if not window.ended and (error.msg.startswith("Unterminated") or place > len(window.held) - 16):
            if len(window.held) - window.at <= limit:
                window.grow()
                return True
            problem, place = _too_long(limit), window.at
    if in_array:
        line = window.line + window.held.count("\n", window.at, place)
        faults.add(line, f"{problem}, so the rest of the array cannot be read")
        return False
    faults.add(window.line, problem)
    while not (found := _NEXT_RECORD.search(window.held, window.at)) and not window.ended:
        window.move_to(len(window.held) - 1)
        window.grow()
    window.move_to(found.end() if found else len(window.held))
    return True


def _too_long(limit: int) -> str:
    return f"longer than {limit:,} characters, the limit for one record"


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
            self.faults.add(self.number - len(self.taken), _too_long(self.limit))
            while line and not line.endswith("\n"):
                line = self.text.readline(_AHEAD)
            raise OverflowError
        self.taken.append(line)
        return line

    def begin_record(self) -> int:
        self.taken, self.size = [], 0
        return self.number + 1

    def go_back(self) -> None:
        self.ahead.extendleft(reversed(self.taken))
        self.number -= len(self.taken)


def csv_rows(text: IO[str], faults: RecordFaults, limit: int, rules: int) -> Iterator[tuple[int, Record]]:
    """The first row names the columns. Not by pyarrow, which takes all after an unclosed quote for one cell."""
    csv.field_size_limit(max(limit, csv.field_size_limit()))
    lines, names, line = _Lines(text, faults, limit), list[str](), 1
    try:
        dialect = _dialect(lines, faults.path, rules)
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
            if rules > 2 and dialect["delimiter"] == "\t" and _is_plain_tsv(lines.taken, len(names), bool(broken)):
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


def _dialect(lines: _Lines, path: str, rules: int) -> dict[str, Any]:
    """From the header and the first row, which are left to be read."""
    head = next(lines, "")
    while head and (not head.strip(" \t\n,;|") or re.fullmatch(r"sep=.\s*", head)):  # Excel's hint
        lines.begin_record()
        head = next(lines, "")
    separator, first = _separator(head, path), ""
    with suppress(OverflowError):
        first = next(lines, "")
    lines.go_back()
    is_spaced = f"{separator} " in _QUOTED.sub("", head) or f'{separator} "' in _QUOTED.sub('"', first)
    return {"delimiter": separator, "strict": True, "skipinitialspace": rules > 2 and is_spaced}


def _is_plain_tsv(record: list[str], columns: int, is_broken: bool) -> bool:
    """Many tools write tabs between cells and quote nothing. Then a quotation mark is text, and every line a row."""
    if is_broken:
        return columns > 1 and record[0].count("\t") == columns - 1 and '"' in record[0]
    rows = [line for line in record if line.strip()]
    return len(rows) > 1 and columns > 1 and all(line.count("\t") == columns - 1 for line in rows)


def _separator(header: str, path: str) -> str:
    """The one that the header has most of, outside its quotes."""
    usual = "\t" if extension(path) == ".tsv" else ","
    return max(usual + ",;\t|", key=_QUOTED.sub("", header).count)
