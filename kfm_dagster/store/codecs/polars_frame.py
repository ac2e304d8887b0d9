"""Polars frames and series, written by Arrow so that all tables share one encoding."""

from typing import Any

import polars as pl
import pyarrow as pa

from kfm_dagster.model.errors import NotStorable
from kfm_dagster.model.records import Profile
from kfm_dagster.store.codecs import Out, parquet

_SERIES = b"kfm.series"


def write(value: Any, out: Out) -> Profile:
    series = isinstance(value, pl.Series)
    frame = value.to_frame() if series else value
    if frame.height and not frame.width:
        raise NotStorable("Cannot store a Polars frame that has rows but no columns. Keep a column.")
    encoded = [encode(column) for column in frame]
    schema = pa.schema([field for field, _ in encoded], metadata={_SERIES: b""} if series else None)
    parquet.write(pa.Table.from_arrays([array for _, array in encoded], schema=schema), out)
    return profile(frame)


def profile(frame: pl.DataFrame) -> Profile:
    return Profile(frame.height, tuple((name, _type_name(dtype)) for name, dtype in frame.schema.items()))


def read(data: bytes) -> Any:
    table = parquet.read(data)
    frame = from_table(table)
    return frame.to_series() if _SERIES in (table.schema.metadata or {}) else frame


def from_table(table: Any) -> pl.DataFrame:
    columns = [_decode(field, column) for field, column in zip(table.schema, table.columns, strict=True)]
    return pl.DataFrame({column.name: column for column in columns})


def encode(column: pl.Series) -> tuple[Any, Any]:
    try:
        if column.dtype != pl.Object:
            table = _to_arrow(column)
            field, array = table.field(0), parquet.canonical(table.column(0))
            if column.dtype == pl.Categorical:
                # Its codes tell what else the process has seen, so they are given out afresh.
                array = array.dictionary_decode().dictionary_encode().cast(field.type)
            back = _decode(field, array[:0] if parquet.is_safe(field.type) else parquet.round_trip(array))
            if back.dtype == column.dtype and (parquet.is_safe(field.type) or back.equals(column)):
                return field, array
    except (*parquet.REFUSALS, pl.exceptions.PolarsError):
        pass
    raise parquet.refusal(f"column {column.name!r}", _type_name(column.dtype))


def _to_arrow(column: pl.Series) -> Any:
    if column.dtype != pl.String:
        return column.to_frame().to_arrow(compat_level=pl.CompatLevel.oldest())
    # Polars would copy the text into fresh memory each time, where Arrow uses its pool again.
    views = column.to_arrow(compat_level=pl.CompatLevel.newest())
    return pa.table({column.name: views.cast(pa.large_string())})


def _decode(field: Any, column: Any) -> pl.Series:
    table = pa.Table.from_arrays([column], schema=pa.schema([field]))
    return pl.DataFrame(table).to_series().alias(field.name)


def _type_name(dtype: Any) -> str:
    """An Enum prints its categories, which are data."""
    return str(dtype.base_type() if "Enum(" in str(dtype) else dtype)
