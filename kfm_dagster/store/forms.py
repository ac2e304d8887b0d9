"""A stored table in a form other than the one that its asset returned."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import pyarrow as pa

from kfm_dagster.store.codecs import FORMATS, LazyCodec, Unreadable, batches, codec_named, parquet, tagged
from kfm_dagster.store.tables import with_whole_numbers


def table_as(form: str, stored: str, copy: Callable[[], Path], data: Callable[[], bytes]) -> Any:
    """`form` and `stored` name codecs. A lazy form reads a local `copy`, and any other the `data`."""
    if FORMATS[form].kind == "lazy":
        path = copy()
        return cast(LazyCodec, codec_named(form)).load(path, _shared(batches.schema_of(path), stored, form))
    table = parquet.read(data())
    schema = _shared(table.schema, stored, form)
    table = pa.Table.from_arrays([table.column(name) for name in schema.names], schema=schema)
    if form == "polars":
        from kfm_dagster.store.codecs import polars_frame

        return polars_frame.from_table(table)
    return with_whole_numbers(table) if form == "pandas" else table


def _shared(schema: Any, stored: str, form: str) -> Any:
    """The columns that another library gets, without the notes that only their own library reads."""
    if len(set(schema.names)) < len(schema):
        raise Unreadable(f"two of its columns share a name, so it cannot load as {form}. Rename one.")
    notes, fields = schema.metadata or {}, list(schema)
    if stored not in ("pandas", "geopandas"):
        return pa.schema(fields, {key: note for key, note in notes.items() if not key.startswith(b"kfm")})
    layout = tagged.read(notes[b"kfm"])
    for field, note in zip(fields, layout["notes"], strict=True):
        if note["kind"] == "tagged":
            raise Unreadable(
                f"its column {field.name!r} holds objects that only pandas gets back. Annotate the input "
                "with pd.DataFrame, or give that column one plain type."
            )
    # An index of whole numbers with no name only tells which rows a filter has left.
    if "range" not in layout["index"] and layout["index"]["names"] == [None]:
        fields = fields[:-1] if pa.types.is_integer(fields[-1].type) else fields
    return pa.schema(fields, {key: note for key, note in notes.items() if key == b"geo"})
