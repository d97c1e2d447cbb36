"""Records from JSON Lines, and from JSON arrays of any size, each with the line where it starts."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import IO, Any

from torchtitan_like.data.reading.readers import Records, text_lines, too_long
from torchtitan_like.data.reading.records import Record, is_turn, shown
from torchtitan_like.data.reading.unpacking import ARCHIVE_ERRORS, RecordFaults, broken_archive, is_valid, not_text

_AHEAD = 2**16
_BETWEEN = re.compile(r"[\s,\ufeff]*")
_NEXT_RECORD = re.compile(r"\n(?=[\[{])")
_decode = json.JSONDecoder(strict=False).raw_decode


def json_records(text: IO[str], format: str, faults: RecordFaults, limit: int) -> Records:
    """`json` is an array, or values that are spread over lines. Any other format is read as JSON Lines."""
    if format == "json":
        return _as_records(_spread_values(text, faults, limit), faults, texts=True)
    return _as_records(_line_values(text, faults), faults, texts=False)


def _line_values(text: IO[str], faults: RecordFaults) -> Iterator[tuple[int, Any]]:
    decode = json.JSONDecoder(strict=False).decode  # Not strict: a bare tab is unambiguous.
    for number, line in text_lines(text, faults):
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


class _Window:
    """The part of a text that is being parsed."""

    def __init__(self, text: IO[str]) -> None:
        self.text, self.buffer, self.at, self.line, self.ended = text, "", 0, 1, False

    def grow(self) -> None:
        more = self.text.read(max(_AHEAD, len(self.buffer) - self.at))
        self.buffer, self.at, self.ended = self.buffer[self.at :] + more, 0, not more

    def move_to(self, place: int) -> None:
        self.line, self.at = self.line + self.buffer.count("\n", self.at, place), place

    def past_gap(self, place: int) -> int:
        return _BETWEEN.match(self.buffer, place).end()  # type: ignore[union-attr]


def _spread_values(text: IO[str], faults: RecordFaults, limit: int) -> Iterator[tuple[int, Any]]:
    """Give values that follow one another. An array gives its elements, unless they are the turns of one chat."""
    window, in_array = _Window(text), False
    try:
        while True:
            window.move_to(window.past_gap(window.at))
            buffer, at = window.buffer, window.at
            if len(buffer) - at < _AHEAD // 2 and not window.ended:
                window.grow()
                continue
            if at == len(buffer):
                return faults.add(window.line, "the JSON array is cut short") if in_array else None
            try:
                if buffer[at] == "[]"[in_array] and (in_array or not _starts_a_chat(window)):
                    in_array, window.at = not in_array, at + 1
                    continue
                value, end = _decode(buffer, at)
            except (ValueError, RecursionError) as error:
                if not _recovers(window, error, faults, limit, in_array):
                    return
                continue
            if end - at > limit:
                faults.add(window.line, too_long(limit))
            elif is_valid(buffer[at:end]):
                yield window.line, value
            else:
                faults.add(window.line, not_text(text))
            window.move_to(end)
    except ARCHIVE_ERRORS as error:
        faults.add(window.line, broken_archive(error))


def _starts_a_chat(window: _Window) -> bool:
    first = window.past_gap(window.at + 1)
    return window.buffer.startswith("{", first) and is_turn(_decode(window.buffer, first)[0])


def _recovers(window: _Window, error: Exception, faults: RecordFaults, limit: int, in_array: bool) -> bool:
    """Read on if the value may only be incomplete. Otherwise it is a fault, after which the next line may be whole."""
    problem, place = "broken JSON (too large)", window.at
    if isinstance(error, json.JSONDecodeError):
        problem, place = f"broken JSON ({error.msg}: column {error.colno})", error.pos
        if not window.ended and (error.msg.startswith("Unterminated") or place > len(window.buffer) - 16):
            if len(window.buffer) - window.at <= limit:
                window.grow()
                return True
            problem, place = too_long(limit), window.at
    if in_array:
        line = window.line + window.buffer.count("\n", window.at, place)
        faults.add(line, f"{problem}, so the rest of the array cannot be read")
        return False
    faults.add(window.line, problem)
    while not (found := _NEXT_RECORD.search(window.buffer, window.at)) and not window.ended:
        window.move_to(len(window.buffer) - 1)
        window.grow()
    window.move_to(found.end() if found else len(window.buffer))
    return True
