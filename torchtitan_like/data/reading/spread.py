"""Records that may be spread over several lines, each with the line where it starts: JSON arrays, and CSV."""

import csv
import itertools
import json
import re
from collections.abc import Iterator
from typing import IO, Any

from torchtitan_like.data.listing.file_names import extension
from torchtitan_like.data.reading.records import Record, is_turn
from torchtitan_like.data.reading.unpacking import ARCHIVE_ERRORS, RecordFaults, broken_archive, is_valid, not_text

_AHEAD = 2**16
_BETWEEN = re.compile(r"[\s,\ufeff]*")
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
            if is_valid(held[at:end]):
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
            problem, place = f"longer than {limit:,} characters, the limit for one record", window.at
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


def csv_rows(text: IO[str], faults: RecordFaults, limit: int) -> Iterator[tuple[int, Record]]:
    """The first row names the columns. Not by pyarrow, which takes all after an unclosed quote for one cell."""
    csv.field_size_limit(max(limit, csv.field_size_limit()))
    lines, before, line = iter(lambda: text.readline(limit), ""), 0, 1
    try:
        head = next(lines, "")
        while head and (not head.strip(" \t\n,;|") or re.fullmatch(r"sep=.\s*", head)):  # Excel's hint
            head, before = next(lines, ""), before + 1
        rows = csv.reader(itertools.chain([head], lines), delimiter=_separator(head, faults.path), strict=True)
        names: list[str] = []
        while True:
            line = before + rows.line_num + 1
            try:
                cells = next(rows)
            except StopIteration:
                return
            except csv.Error as error:
                faults.add(line, f'broken CSV ({error}); a cell with a quote is written as "a ""quoted"" word"')
                continue
            if not is_valid(joined := "".join(cells)):
                faults.add(line, not_text(text))
            elif not names:
                names = cells
                if twice := [name for name in names if name and names.count(name) > 1]:
                    return faults.add(line, f"two columns are called {twice[0]!r}, where the header should be")
            elif joined.strip() and (len(cells) < len(names) or any(cells[len(names) :])):
                fix = "the first row must name the columns, and a cell with a separator or a line break be quoted"
                faults.add(line, f"{len(cells)} cells under a header of {len(names)}; {fix}")
            elif joined.strip() and cells != names:  # Joined files repeat their header.
                yield line, dict(zip(names, cells, strict=False))
    except ARCHIVE_ERRORS as error:
        faults.add(line, broken_archive(error))


def _separator(header: str, path: str) -> str:
    """The one that the header has most of, outside its quotes."""
    usual = "\t" if extension(path) == ".tsv" else ","
    return max(usual + ",;\t|", key=re.sub(r'"[^"]*"', "", header).count)
