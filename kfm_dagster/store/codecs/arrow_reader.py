"""An Arrow `RecordBatchReader`."""

from pathlib import Path
from typing import Any
from weakref import WeakSet

import pyarrow as pa

from kfm_dagster.model.errors import NotStorable
from kfm_dagster.model.records import Profile
from kfm_dagster.store.codecs import Out, batches

# A reader that was used up looks like an empty table.
_used: WeakSet[Any] = WeakSet()


def write(value: Any, out: Out) -> Profile:
    if value in _used:
        raise NotStorable(
            "The Arrow reader was read already, and gives its rows only once. "
            "Make a new reader in each call of the body, and materialize the asset again."
        )
    _used.add(value)
    rows = batches.write(value.schema, batches.pulled(value.__iter__), out)
    return Profile(rows, tuple((field.name, str(field.type)) for field in value.schema))


def load(path: Path, schema: Any = None) -> Any:
    """`schema` may leave columns out."""
    kept = batches.schema_of(path) if schema is None else schema
    tables = (each if schema is None else each.select(kept.names) for each in batches.read(path))
    return pa.RecordBatchReader.from_batches(kept, (batch for each in tables for batch in each.to_batches()))


def collected(value: Any) -> Any:
    return pa.Table.from_batches(batches.pulled(value.__iter__), value.schema)


def deferred(table: Any) -> Any:
    return table.to_reader()
