"""One view of all the table types, for code that inspects tables."""

import sys
from typing import Any, cast

from kfm_dagster.store.codecs import LazyCodec, Unreadable, codec_named, lazy_codec, table_library


def collected(value: Any) -> Any:
    """A lazy table as one in memory, and any other value as it is. An Arrow reader is used up by this."""
    name = lazy_codec(value)
    return cast(LazyCodec, codec_named(name)).collected(value) if name else value


def as_lazy_as(original: Any, table: Any) -> Any:
    """A table that was made from `collected(original)`, of the original's kind."""
    name = lazy_codec(original)
    return cast(LazyCodec, codec_named(name)).deferred(table) if name else table


def as_pandas(value: Any) -> Any:
    """The table as a pandas DataFrame, or None if it is no table. A pandas frame is returned uncopied."""
    if table_library(value := collected(value)) in ("polars", "pyarrow"):
        value = value.to_pandas()
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(value, pandas.Series):
        return value.to_frame()
    return value if pandas and isinstance(value, pandas.DataFrame) else None


def with_whole_numbers(value: Any) -> Any:
    """A Polars or Arrow table in pandas. By default a null would turn large integers into inexact floats."""
    import pandas as pd
    import pyarrow as pa

    names = [f"{sign}Int{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)]
    nullable = {pa.type_for_alias(name.lower()): pd.api.types.pandas_dtype(name) for name in names}
    frame = (value.to_frame() if hasattr(value, "to_frame") else value).to_pandas(types_mapper=nullable.get)
    for at, (_, column) in enumerate(list(frame.items())):
        if column.dtype.name in names and not column.hasnans:
            frame.isetitem(at, column.astype(column.dtype.numpy_dtype))
    return frame


def only_columns(table: Any, names: list[str]) -> Any:
    """Raises Unreadable unless it is a table with these columns."""
    library = type(table).__module__.partition(".")[0].strip("_")
    schema = table.collect_schema() if hasattr(type(table), "collect_schema") else None
    has = schema.names() if schema else getattr(table, "column_names", getattr(table, "columns", None))
    if has is None or library not in ("pandas", "geopandas", "polars", "pyarrow", "duckdb"):
        raise Unreadable(f"Its input asks for columns, which cannot be chosen from a {type(table).__name__}.")
    if missing := [each for each in names if each not in has]:
        raise Unreadable(f"It has no column {missing[0]!r}, which the input's metadata asks for.")
    if library == "duckdb":
        return table.select(", ".join('"' + each.replace('"', '""') + '"' for each in names))
    return table[names] if library in ("pandas", "geopandas") else table.select(names)
