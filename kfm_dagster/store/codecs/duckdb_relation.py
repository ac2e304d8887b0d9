"""A DuckDB relation. The footer keeps DuckDB's own types, some of which Arrow and Parquet lack."""

import glob
import json
from collections import Counter
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from kfm_dagster.model.errors import NotStorable
from kfm_dagster.model.records import Profile
from kfm_dagster.store.codecs import Out, batches, parquet
from kfm_dagster.store.copies import held_by
from kfm_dagster.versioning.reads.deferred import for_the_body

_TYPES = b"kfm.duckdb"
_ROWS = 1 << 14
_NESTED = {"list", "array", "struct", "map"}
# These come back equal by way of Arrow.
_FLAT = {
    *("boolean", "tinyint", "smallint", "integer", "bigint", "hugeint", "utinyint", "usmallint", "uinteger"),
    *("ubigint", "float", "double", "decimal", "varchar", "blob", "uuid", "enum", "date", "time", "null"),
    *("timestamp", "timestamp_s", "timestamp_ms", "timestamp_ns", "timestamp with time zone"),
}


def write(value: Any, out: Out) -> Profile:
    # A connection takes no other query while a reader is open.
    with _reader(value) as reader:
        types = {_TYPES: json.dumps(list(map(str, value.types)))}
        rows = batches.write(
            pa.schema(map(_in_utc, reader.schema), types), batches.pulled(reader.__iter__), out
        )
    return Profile(rows, tuple(zip(value.columns, map(_type_name, value.types), strict=True)))


def load(path: Path, schema: Any = None) -> Any:
    """A relation of DuckDB's default connection. `schema` may leave columns out."""
    stored = batches.schema_of(path)
    relation = duckdb.read_parquet(glob.escape(str(path)), hive_partitioning=False)
    types = json.loads((stored.metadata or {}).get(_TYPES, "null")) or list(map(str, relation.types))
    columns = []
    for at, (name, found, kind) in enumerate(zip(stored.names, relation.types, types, strict=True)):
        if schema is None or name in schema.names:
            column = duckdb.SQLExpression(f"#{at + 1}")
            columns.append((column if str(found) == kind else column.cast(duckdb.sqltype(kind))).alias(name))
    return held_by(relation.project(*columns), path)


def collected(value: Any) -> Any:
    with _reader(value) as reader:
        table = pa.Table.from_batches(batches.pulled(reader.__iter__), reader.schema)
    return table.cast(pa.schema(map(_in_utc, table.schema)))


def deferred(table: Any) -> Any:
    return duckdb.from_arrow(table)


def _reader(value: Any) -> Any:
    try:
        names = Counter(name.lower() for name in value.columns)
        for name, kind in zip(value.columns, value.types, strict=True):
            if names[name.lower()] > 1:
                raise NotStorable(f"Cannot store two columns that are both named {name!r}. Rename one.")
            if not _is_kept(kind):
                raise parquet.refusal(f"column {name!r}", _type_name(kind))
        # A new relation, since DuckDB 1 would leave out the rows that were fetched from this one.
        return for_the_body(value.project("*").to_arrow_reader, _ROWS)
    except duckdb.ConnectionException:
        raise NotStorable(
            "The DuckDB relation's connection was closed before its rows could be read. "
            "Leave the connection open, or return relation.to_arrow_table()."
        ) from None


def _is_kept(kind: Any) -> bool:
    if kind.id in _NESTED:
        return all(_is_kept(child) for _, child in kind.children if not isinstance(child, int))
    return kind.id in _FLAT


def _type_name(kind: Any) -> str:
    """An ENUM prints its members, which are data."""
    return str(kind.id.upper() if "ENUM(" in str(kind) else kind)


def _in_utc(field: Any) -> Any:
    """DuckDB keeps no zone with a moment, and gives that of the machine."""
    kind = field.type
    if pa.types.is_timestamp(kind) and kind.tz:
        kind = pa.timestamp(kind.unit, "UTC")
    elif pa.types.is_struct(kind):
        kind = pa.struct(map(_in_utc, kind))
    elif pa.types.is_map(kind):
        kind = pa.map_(_in_utc(kind.key_field), _in_utc(kind.item_field))
    elif pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind):
        kind = pa.list_(_in_utc(kind.value_field).with_name("item"), getattr(kind, "list_size", -1))
    return field.with_type(kind)
