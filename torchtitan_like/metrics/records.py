"""`metrics.jsonl`: one JSON object for each logged step, and one for each validation."""

import json
import math
import mmap
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torchtitan_like.console import notice
from torchtitan_like.errors import ConfigError

FILE_NAME = "metrics.jsonl"
VERSION = 1
Record = dict[str, Any]


def read_records(dump_folder: str | Path) -> list[Record]:
    """A run's records so far. A line that is being written, or that a kill tore, is left out."""
    return list(each_record(dump_folder))


def each_record(dump_folder: str | Path) -> Iterator[Record]:
    path, damaged = Path(dump_folder) / FILE_NAME, []
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if record := _parse(line, path):
                yield record
            elif line.strip() and line.endswith(b"\n"):
                damaged.append(number)
    if damaged:
        notice(f"{path}: left out {len(damaged)} lines that are no JSON object with a step, first line {damaged[0]}.")


class GrowingFile:
    """What a full disk refuses is kept, and written once there is room, so the file never has a gap."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file, self._waiting = path.open("a+b", buffering=0), bytearray()

    def append(self, data: bytes) -> None:
        self._waiting += data
        while self._waiting:
            del self._waiting[: os.write(self._file.fileno(), self._waiting)]

    def flush(self) -> None:
        self.append(b"")
        os.fsync(self._file.fileno())

    def close(self) -> None:
        with self._file:
            self.append(b"")


class RecordFile(GrowingFile):
    """Appends to a run's file, having cut off what came after `steps_done`, since those steps will run again."""

    def __init__(self, dump_folder: Path, steps_done: int) -> None:
        super().__init__(path := dump_folder / FILE_NAME)
        if path.stat().st_size:
            with mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) as text:
                end = len(text)
                while end:  # From the end, so that a restart does not read a long run's whole log.
                    start = text.rfind(b"\n", 0, end - 1) + 1
                    if (record := _parse(text[start:end], path)) and record["step"] <= steps_done:
                        break
                    end = start
                self._waiting += b"\n" * (text[end - 1 : end] not in b"\n")
            self._file.truncate(end)

    def write(self, record: Record) -> None:
        self.append(as_line(record))

    def write_text(self, step: int, name: str, text: str) -> None:
        """The file is for figures only."""


def as_line(record: Record) -> bytes:
    return json.dumps({**_finite(record), "version": VERSION}).encode() + b"\n"


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _parse(line: bytes, path: Path) -> Record | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    if not isinstance(record, dict) or not isinstance(record.get("step"), int):
        return None
    if (version := record.pop("version", VERSION)) != VERSION:
        raise ConfigError(f"{path} has version {version!r}, and this release reads version {VERSION}; upgrade it")
    return record
