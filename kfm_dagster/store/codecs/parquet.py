"""The Parquet encoding that all tables share. Its settings decide checksums, so they may not change."""

import base64
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from kfm_dagster.model.errors import NotStorable
from kfm_dagster.store.codecs import parquet_threads

# What Arrow raises for a type or value that it cannot take. Its messages quote data, so none is passed on.
REFUSALS = (pa.ArrowException, TypeError, ValueError, OverflowError, NotImplementedError)

_ROW_GROUP = 1 << 20
_SAMPLE = 1 << 15
# With fewer rows, joining a column to the others takes about as long as writing it.
_THREADED_ROWS = 100_000
# Each column's writer takes in the settings of all.
_THREADED_COLUMNS = 500
_MOST_THREADS = 8


def type_name(kind: object) -> str:
    """A sparse type prints its fill value, which is data."""
    return re.sub(r"(?s)^(Sparse\[[^,]*),.*", r"\1]", str(kind))


def refusal(place: str, kind: object) -> NotStorable:
    return NotStorable(
        f"Cannot store {place}: a column of type {type_name(kind)} with these values would not come back "
        "equal from Parquet. Convert it to numbers, text or dates, or write the table to a file and return "
        "its Path."
    )


def write(table: Any, out: Any) -> None:
    """`table` must hold canonical columns."""
    threads = min(pa.cpu_count(), table.num_columns, _MOST_THREADS)
    is_long = table.num_rows >= _THREADED_ROWS and table.num_columns <= _THREADED_COLUMNS
    if is_long and threads > 1 and threads_agree():
        parquet_threads.write(table, out, _writer(table), _ROW_GROUP, threads)
    else:
        write_groups(iter([table]), out)


@cache
def threads_agree() -> bool:
    """Whether threads give the same bytes as one writer. A later Arrow may put other offsets in a footer."""
    table = pa.table({"a": ["x"] * 3, "b": [1, None, 3], "c": [{"d": [0.5], "e": True}] * 3})
    alone, joined = io.BytesIO(), io.BytesIO()
    with _writer(table)(alone, table.schema) as writer:
        writer.write_table(table, row_group_size=2)
    with suppress(LookupError, ValueError):
        parquet_threads.write(table, joined, _writer(table), 2, 1)
    return alone.getvalue() == joined.getvalue()


def write_groups(tables: Iterator[Any], out: Any) -> int:
    """Write one table after another, encoded as suits the first. Gives the number of rows."""
    first, rows = next(tables), 0
    with _writer(first)(out, first.schema) as writer:
        for table in chain([first], tables):
            writer.write_table(table, row_group_size=_ROW_GROUP)
            rows += table.num_rows
    return rows


def _writer(table: Any) -> parquet_threads.Writer:
    columns = list(zip(table.column_names, table.columns, strict=True))
    repeating = [name for name, column in columns if _repeats(column)]
    # Encodings are chosen by path, which a repeated name or a nested field can share with another column.
    roots = {name.partition(".")[0] for name, column in columns if not _counts(column)}
    counting = [name for name, _ in columns if name.partition(".")[0] not in roots]
    return partial(
        pq.ParquetWriter,
        version="2.6",
        compression="snappy",
        use_dictionary=repeating,
        column_encoding=dict.fromkeys(counting, "DELTA_BINARY_PACKED"),
        write_statistics=False,
    )


def _counts(column: Any) -> bool:
    return bool(pa.types.is_integer(column.type) or pa.types.is_timestamp(column.type))


def _repeats(column: Any) -> bool:
    if pa.types.is_dictionary(column.type):
        return True
    if not (is_text(column.type) or pa.types.is_float64(column.type)):
        return False
    sample = column.slice(0, _SAMPLE)
    return bool(len(pc.unique(sample)) * 2 <= len(sample))


def read(data: bytes) -> Any:
    """The table with the types that it was written with, some of which Parquet itself lacks."""
    # Arrow's threads may let go of the buffer last. If it were Python's, that would abort an exiting process.
    own = pa.allocate_buffer(len(data))
    pa.FixedSizeBufferWriter(own).write(data)
    file = pq.ParquetFile(pa.BufferReader(own), pre_buffer=False)
    return with_types(file.read(), schema_of(file))


def schema_of(file: Any) -> Any:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(file.metadata.metadata[b"ARROW:schema"])))


def with_types(table: Any, schema: Any) -> Any:
    columns = [_as(column, field.type) for column, field in zip(table.columns, schema, strict=True)]
    return pa.Table.from_arrays(columns, schema=schema)


def _as(column: Any, kind: Any) -> Any:
    if column.type.equals(kind, check_metadata=True):
        return column
    if pa.types.is_dictionary(kind) and not pa.types.is_dictionary(column.type):
        column = column.combine_chunks().dictionary_encode()
    return column.cast(kind)


def is_text(kind: Any) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def is_safe(kind: Any) -> bool:
    """Whether every column of this type is known to come back equal."""
    if pa.types.is_timestamp(kind):
        # Seconds are written as milliseconds, which can overflow.
        return bool(kind.unit != "s")
    simple = (pa.bool_(), pa.float32(), pa.float64(), pa.date32(), pa.null())
    return kind in simple or is_text(kind) or pa.types.is_integer(kind) or pa.types.is_duration(kind)


def round_trip(column: Any) -> Any:
    out = io.BytesIO()
    write(pa.table({"column": column}), out)
    return read(out.getvalue()).column(0)


def whole(column: Any) -> Any:
    """The column in one piece, since the edges of chunks would move the edges of pages."""
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def canonical(column: Any, nan: float = float("nan")) -> Any:
    """The column in one piece, with `nan` for each NaN however deep it lies."""
    array = whole(column)
    kind = array.type
    if pa.types.is_floating(kind):
        found = pc.is_nan(array)
        return pc.if_else(found, pa.scalar(nan, kind), array) if pc.any(found).as_py() else array
    if isinstance(kind, pa.BaseExtensionType):
        return pa.ExtensionArray.from_storage(kind, canonical(array.storage, nan))
    if pa.types.is_struct(kind) and kind.num_fields:
        fields = [canonical(array.field(i), nan) for i in range(kind.num_fields)]
        return pa.StructArray.from_arrays(fields, fields=list(kind), mask=array.is_null())
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        buffers, values = array.buffers()[: kind.num_buffers], canonical(array.values, nan)
        return pa.Array.from_buffers(kind, len(array), buffers, offset=array.offset, children=[values])
    return array


def same_column(a: Any, b: Any) -> bool:
    """Equality under which NaN equals NaN."""
    return bool(a.type == b.type and canonical(a, 0.5).equals(canonical(b, 0.5)))
