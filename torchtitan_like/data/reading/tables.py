"""Records from Parquet and Arrow files."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from torchtitan_like.data.reading.records import Record, find_field, image_fields
from torchtitan_like.data.reading.unpacking import RecordFaults


def table_rows(
    file: Any, format: str, only: str | None, faults: RecordFaults, parse_json: bool = True
) -> Iterator[tuple[int, Record]]:
    """Give a table's rows. With `only`, just the column that holds that field is read, if there is one."""
    import pyarrow

    row = 1
    try:
        schema, read = _open_table(file, format)
        name = only and (find_field(only, schema.names) or find_field(only.partition(".")[0], schema.names))
        if faults.refuses_images and image_fields(schema.names):
            name = None  # Only whole rows show whether that column has any.
        for batch in read(name):
            batch.validate()  # Arrow trusts a file's offsets, and would read outside it.
            for record in _column(batch, name) if name else _rows(batch, parse_json):
                yield row, record
                row += 1
    except (pyarrow.ArrowException, OSError, MemoryError, UnicodeError, json.JSONDecodeError) as error:
        faults.add(row, f"truncated, damaged or not {format.title()} ({error})", "row")


def _open_table(file: Any, format: str) -> tuple[Any, Callable[[str | None], Any]]:
    """Return the schema, and a function that gives the record batches with at least a named column."""
    import pyarrow.ipc
    import pyarrow.parquet

    if format == "parquet":
        table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        return table.schema_arrow, lambda name: table.iter_batches(256, columns=[name] if name else None)
    if file.peek(6).startswith(b"ARROW1"):
        table = pyarrow.ipc.open_file(file)
        return table.schema, lambda _: map(table.get_batch, range(table.num_record_batches))
    table = pyarrow.ipc.open_stream(file)  # The format that `datasets` saves.
    return table.schema, lambda _: table


def _column(batch: Any, name: str) -> Iterator[Record]:
    """Give one column's rows. Text comes as bytes, so that an invalid value is a fault of its own row alone."""
    import pyarrow

    values = batch.column(batch.schema.names.index(name))
    if not values.type.num_fields and "string" in str(values.type):
        values = values.cast(pyarrow.large_binary())
    values.validate(full=True)
    return ({name: _as_written(value, values.type, True)} for value in values.to_pylist())


def _rows(batch: Any, parse_json: bool) -> Iterator[Record]:
    import pyarrow

    batch.validate(full=True)
    kind = pyarrow.struct(batch.schema)
    for start in range(0, len(batch), 256):
        yield from (_as_written(row, kind, parse_json) for row in batch.slice(start, 256).to_pylist())


def _as_written(value: Any, kind: Any, parse_json: bool) -> Any:
    """Return a value as it was before it went into the table.

    A table gives each record the fields of all the others too, as nulls, or keeps those of mixed shape as JSON.
    """
    if isinstance(value, dict):
        return {key: _as_written(v, kind[key].type, parse_json) for key, v in value.items() if v is not None}
    if isinstance(value, list) and value and not isinstance(value[0], int | tuple):
        return [_as_written(item, kind.value_type, parse_json) for item in value]
    if parse_json and isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    return value
