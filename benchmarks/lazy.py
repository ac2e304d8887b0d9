"""A lazy table that is far larger than the memory which publishing and reading it may take."""

import re
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from benchmarks.measure import Bench, Row, expect

_COLUMNS, _ROWS_IN_A_PIECE = 10, 125_000


def rows(bench: Bench) -> Iterator[Row]:
    pieces = bench.size(200)
    # Each in a new process, since a process's peak never falls.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        pool.submit(_write_source, bench.folder / "source.parquet", pieces).result()
        peak = pool.submit(_publish_and_read, bench.folder, pieces * _ROWS_IN_A_PIECE).result()
    megabytes = pieces * _ROWS_IN_A_PIECE * _COLUMNS * 8 // 10**6
    title = f"Peak memory, a lazy table of {megabytes:,} MB published and read by the next asset"
    yield Row(title, [peak], "the limit", [500e6], 1, in_bytes=True)


def _write_source(path: Path, pieces: int) -> None:
    """Random numbers, which no compression makes smaller."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    random, schema = np.random.default_rng(0), pa.schema([(f"c{n}", "float64") for n in range(_COLUMNS)])
    with pq.ParquetWriter(path, schema, use_dictionary=False, compression="none") as writer:
        for _ in range(pieces):
            writer.write_table(pa.table(list(random.random((_COLUMNS, _ROWS_IN_A_PIECE))), schema=schema))


def _publish_and_read(folder: Path, count: int) -> int:
    """The whole process's peak, with Dagster and all imports."""
    import polars as pl

    import kfm_dagster as kfm
    from benchmarks.runs import instance_in, materialize, shown

    @kfm.asset(source=kfm.Source(folder / "source.parquet"))
    def shifted(step: kfm.Step) -> pl.LazyFrame:
        return pl.scan_parquet(step.source).with_columns(pl.col("c0") + 1)

    @kfm.asset
    def means(shifted: pl.LazyFrame) -> pl.LazyFrame:
        return shifted.select(pl.len(), pl.all().mean())

    manager = kfm.IdempotentIOManager(home=folder / "home")
    with instance_in(folder / "dagster") as instance:
        expect(shown(materialize([shifted, means], instance, manager), "kfm/outcome"), ["published"] * 2)
    found = manager.load("means").collect().row(0)
    expect([round(each, 1) for each in found], [count, 1.5, *[0.5] * (_COLUMNS - 1)])
    return int(re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024
