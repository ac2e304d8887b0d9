"""A Polars `LazyFrame`."""

import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow as pa

from kfm_dagster.model.records import Profile
from kfm_dagster.store.codecs import Out, batches, polars_frame
from kfm_dagster.versioning.reads.deferred import for_the_body

# Polars queues several batches between each two stages, so their size decides its memory.
_ROWS = 1 << 13
# They are the whole process's.
_SETTINGS = threading.RLock()


def write(value: Any, out: Out) -> Profile:
    empty = pl.DataFrame(schema=for_the_body(value.collect_schema))
    schema = pa.schema([polars_frame.encode(column)[0] for column in empty])
    with _SETTINGS, pl.Config(streaming_chunk_size=_ROWS):
        rows = batches.write(schema, _arrow(value), out)
    return Profile(rows, polars_frame.profile(empty).columns)


def _arrow(value: Any) -> Iterator[Any]:
    for frame in batches.pulled(value.collect_batches):
        yield from frame.to_arrow(compat_level=pl.CompatLevel.oldest()).to_batches()


def load(path: Path, schema: Any = None) -> Any:
    """`schema` may leave columns out."""
    types = polars_frame.from_table(
        (batches.schema_of(path) if schema is None else schema).empty_table()
    ).schema
    scan = pl.scan_parquet(path, glob=False, hive_partitioning=False)
    scan = scan.select(pl.nth(scan.collect_schema().names().index(n)).cast(t) for n, t in types.items())

    def holding(frame: pl.DataFrame, _copy: Path = path) -> pl.DataFrame:
        """A copy lasts while its Path is held, and every query that is built on the scan holds this."""
        return frame

    return scan.map_batches(
        holding,
        predicate_pushdown=True,
        projection_pushdown=True,
        slice_pushdown=True,
        streamable=True,
        validate_output_schema=False,
    )


def collected(value: Any) -> Any:
    return for_the_body(value.collect)


def deferred(table: Any) -> Any:
    return table.lazy()
