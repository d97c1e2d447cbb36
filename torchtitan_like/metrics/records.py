"""`metrics.jsonl`: one JSON object for each logged step, and one for each validation."""

import contextlib
import json
import math
import os
from pathlib import Path
from typing import Any

from torchtitan_like.console import notice
from torchtitan_like.errors import ConfigError, RunError

FILE_NAME = "metrics.jsonl"
VERSION = 1
Record = dict[str, Any]


def read_records(dump_folder: str | Path) -> list[Record]:
    """A run's records so far. A line that is being written, or that a kill tore, is left out."""
    path = Path(dump_folder) / FILE_NAME
    records, damaged = [], []
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if record := _parse(line, path):
                records.append(record)
            elif line.strip() and line.endswith(b"\n"):
                damaged.append(number)
    if damaged:
        notice(f"{path}: left out {len(damaged)} lines that are no JSON object with a step, first line {damaged[0]}.")
    return records


class RecordFile:
    """Appends to a run's file, having cut off what came after `steps_done`, since those steps will run again."""

    def __init__(self, dump_folder: Path, steps_done: int) -> None:
        path = dump_folder / FILE_NAME
        dump_folder.mkdir(parents=True, exist_ok=True)
        self._file = path.open("a+b")
        self._file.seek(0)
        position, keep, unended = 0, 0, False
        for line in self._file:
            position += len(line)
            if (record := _parse(line, path)) and record["step"] <= steps_done:
                keep, unended = position, not line.endswith(b"\n")
        self._file.truncate(keep)
        self._file.write(b"\n" * unended)

    def write(self, record: Record) -> None:
        try:
            self._file.write(json.dumps({**_finite(record), "version": VERSION}).encode() + b"\n")
            self._file.flush()
        except OSError as error:
            raise RunError(f"{self._file.name} cannot be written: {error.strerror}") from None

    def write_text(self, step: int, name: str, text: str) -> None:
        """The file is for figures only."""

    def flush(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        with contextlib.suppress(OSError):  # Only what `write` has already reported can be left to fail.
            self._file.close()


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
