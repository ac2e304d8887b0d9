"""A stored table in a form other than the one that its asset returned."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import pyarrow as pa

from kfm_dagster.store.codecs import FORMATS, LazyCodec, Unreadable, batches, codec_named, parquet, tagged
from kfm_dagster.store.tables import with_whole_numbers

_PANDAS = ("pandas", "geopandas")


def table_as(form: str, stored: str, copy: Callable[[], Path], data: Callable[[], bytes]) -> Any:
    """`form` and `stored` name codecs. A lazy form reads a local `copy`, and any other the `data`."""
    if FORMATS[form].kind != "lazy":
        return _as(form, _whole(parquet.read(data()), stored, form))
    path = copy()
    schema = batches.schema_of(path)
    if not (stored in _PANDAS and (_named_range(schema) or any(map(_is_lost_in_a_scan, schema)))):
        return cast(LazyCodec, codec_named(form)).load(path, _shared(schema, stored, form))
    # It was in memory when pandas had it.
    table = _whole(parquet.read(path.read_bytes()), stored, form)
    if form == "duckdb":
        import duckdb

        return duckdb.connect().from_df(with_whole_numbers(table))
    return _as("polars", table).lazy() if form == "polars.lazy" else table.to_reader()


def spell_out_index(path: Path) -> None:
    """Give a pandas table's file a column for its named index, if that is stored only as a range."""
    if found := _named_range(batches.schema_of(path)):
        import pyarrow.parquet as pq

        table = parquet.read(path.read_bytes()).append_column(*found)
        pq.write_table(
            table.replace_schema_metadata(
                {key: note for key, note in table.schema.metadata.items() if key == b"geo"}
            ),
            path,
        )


def _whole(table: Any, stored: str, form: str) -> Any:
    schema, index = _shared(table.schema, stored, form), stored in _PANDAS and _named_range(table.schema)
    table = pa.Table.from_arrays([table.column(name) for name in schema.names], schema=schema)
    return table.append_column(*index) if index else table


def _as(form: str, table: Any) -> Any:
    if form != "polars":
        return with_whole_numbers(table) if form == "pandas" else table
    import polars as pl

    from kfm_dagster.store.codecs import polars_frame

    frame = polars_frame.from_table(table)
    ordered = (each.name for each in table.schema if pa.types.is_dictionary(each.type) and each.type.ordered)
    levels = {
        name: table[name].combine_chunks().dictionary.to_pylist()
        for name in ordered
        if not isinstance(frame.schema[name], pl.Enum)
    }
    enums = {
        name: pl.Enum(each) for name, each in levels.items() if all(isinstance(one, str) for one in each)
    }
    return (
        frame.with_columns(pl.col(name).cast(pl.String).cast(kind) for name, kind in enums.items())
        if enums
        else frame
    )


def _named_range(schema: Any) -> tuple[str, Any] | None:
    notes = schema.metadata or {}
    index = tagged.read(notes[b"kfm"])["index"] if b"kfm" in notes else {}
    if "range" not in index or index["names"] == [None]:
        return None
    name = str(index["names"][0])
    return f"{name}_{len(schema)}" if name in schema.names else name, pa.array(index["range"], pa.int64())


def _is_lost_in_a_scan(field: Any) -> bool:
    return bool(
        pa.types.is_duration(field.type) or (pa.types.is_dictionary(field.type) and field.type.ordered)
    )


def _shared(schema: Any, stored: str, form: str) -> Any:
    """The columns that another library gets, without the notes that only their own library reads."""
    if len(set(schema.names)) < len(schema):
        raise Unreadable(f"two of its columns share a name, so it cannot load as {form}. Rename one.")
    notes, fields = schema.metadata or {}, list(schema)
    if stored not in _PANDAS:
        return pa.schema(fields, {key: note for key, note in notes.items() if not key.startswith(b"kfm")})
    layout = tagged.read(notes[b"kfm"])
    for field, note in zip(fields, layout["notes"], strict=True):
        if note["kind"] == "tagged" or note.get("dtype", "").startswith("period"):
            raise Unreadable(
                f"its column {field.name!r} holds objects that only pandas gets back. Annotate the input "
                "with pd.DataFrame, or give that column one plain type."
            )
    # An index of whole numbers with no name only tells which rows a filter has left.
    if "range" not in layout["index"] and layout["index"]["names"] == [None]:
        fields = fields[:-1] if pa.types.is_integer(fields[-1].type) else fields
    return pa.schema(fields, {key: note for key, note in notes.items() if key == b"geo"})
