"""A table that comes in batches, written to Parquet and read from it in bounded memory.

Row groups are cut by the rows' own sizes, so the bytes do not depend on how the batches were cut.
"""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from kfm_dagster.model.errors import NotStorable
from kfm_dagster.store.codecs import Out, arrow, parquet
from kfm_dagster.versioning.reads.deferred import for_the_body, native_threads

# These decide checksums, so they may not change.
_GROUP_BYTES = 8 << 20
_OTHER_BYTES = 8


def pulled(start: Callable[[], Iterable[Any]]) -> Iterator[Any]:
    """The batches that a library gives. What it reads for them, the body reads."""
    batches = for_the_body(iter, for_the_body(start))
    while (batch := for_the_body(next, batches, None)) is not None:
        yield batch


def write(schema: Any, batches: Iterable[Any], out: Out) -> int:
    """Gives the number of rows."""
    if not schema.names:
        raise NotStorable("Cannot store a lazy table that has no columns. Keep a column.")
    with native_threads():
        return parquet.write_groups((_canonical(schema, each) for each in _groups(batches)), out)


def read(path: Path) -> Iterator[Any]:
    """A table for each row group."""
    with pq.ParquetFile(path, pre_buffer=False) as file:
        schema = parquet.schema_of(file)
        for group in range(file.num_row_groups):
            yield parquet.with_types(file.read_row_group(group), schema)


def schema_of(path: Path) -> Any:
    with pq.ParquetFile(path) as file:
        return parquet.schema_of(file)


def _groups(batches: Iterable[Any]) -> Iterator[list[Any]]:
    """There is at least one group, which may be empty."""
    group, size, first = list[Any](), 0, True
    for batch in batches:
        ends = size + np.cumsum(sum(map(_sizes, batch.columns)))
        start = before = 0
        while (end := int(np.searchsorted(ends, before + _GROUP_BYTES)) + 1) <= len(ends):
            yield [*group, batch.slice(start, end - start)]
            group, first, start, before = [], False, end, int(ends[end - 1])
        if len(ends):
            size = int(ends[-1]) - before
            group += [batch.slice(start)] if start < len(ends) else []
    if group or first:
        yield group


def _sizes(column: Any) -> Any:
    """Roughly the bytes of each row, from nothing but its values."""
    kind, least = column.type, np.full(len(column), _OTHER_BYTES, np.int64)
    if kind in (pa.string_view(), pa.binary_view()):
        return _sizes(column.cast(pa.large_binary()))
    if parquet.is_text(kind):
        return least + pc.binary_length(column).fill_null(0).to_numpy()
    if pa.types.is_struct(kind):
        return least + sum(map(_sizes, column.flatten()))
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        if pa.types.is_map(kind):
            return least
        ends = np.cumsum(pc.list_value_length(column).fill_null(0).to_numpy())
        totals = np.concatenate([[0], np.cumsum(_sizes(column.flatten()))])
        return least + np.diff(totals[ends], prepend=0)
    return least


def _canonical(schema: Any, group: list[Any]) -> Any:
    columns = [
        arrow.checked(_joined(field, [each.column(at) for each in group]), field)
        for at, field in enumerate(schema)
    ]
    return pa.Table.from_arrays(columns, schema=schema)


def _joined(field: Any, pieces: list[Any]) -> Any:
    kind = field.type
    try:
        if not pa.types.is_dictionary(kind) or kind.ordered:
            return pa.chunked_array([each.cast(kind) for each in pieces] or [pa.nulls(0, kind)], kind)
        # Each batch has a dictionary of its own, so the codes are given out afresh.
        values = pa.chunked_array([each.dictionary_decode() for each in pieces], kind.value_type)
        return values.combine_chunks().dictionary_encode().cast(kind)
    except parquet.REFUSALS:
        raise parquet.refusal(f"column {field.name!r}", kind) from None
