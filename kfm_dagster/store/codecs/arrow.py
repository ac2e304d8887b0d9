"""Arrow tables and record batches."""

from typing import Any

import pyarrow as pa

from kfm_dagster.model.errors import NotStorable
from kfm_dagster.model.records import Profile
from kfm_dagster.store.codecs import Out, parquet

_BATCH = b"kfm.batch"


def write(value: Any, out: Out) -> Profile:
    if value.num_rows and not value.num_columns:
        raise NotStorable("Cannot store an Arrow table that has rows but no columns. Keep a column.")
    columns = [checked(column, field) for column, field in zip(value.columns, value.schema, strict=True)]
    schema = value.schema
    if isinstance(value, pa.RecordBatch):
        schema = schema.with_metadata({**(schema.metadata or {}), _BATCH: b""})
    parquet.write(pa.Table.from_arrays(columns, schema=schema), out)
    return Profile(value.num_rows, tuple((field.name, str(field.type)) for field in value.schema))


def read(data: bytes) -> Any:
    table = parquet.read(data)
    metadata = table.schema.metadata or {}
    if metadata.pop(_BATCH, None) is None:
        return table
    schema = table.schema.with_metadata(metadata) if metadata else table.schema.remove_metadata()
    return pa.RecordBatch.from_arrays([parquet.whole(column) for column in table.columns], schema=schema)


def checked(column: Any, field: Any) -> Any:
    try:
        array = parquet.canonical(column)
        allowed = field.nullable or not array.null_count
        if allowed and (parquet.is_safe(field.type) or parquet.same_column(array, parquet.round_trip(array))):
            return array
    except parquet.REFUSALS:
        pass
    raise parquet.refusal(f"column {field.name!r}", field.type)
