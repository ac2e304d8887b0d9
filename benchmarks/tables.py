"""A large table, written beside Polars, and read beside the stock IO manager, which pickles it."""

from collections.abc import Callable, Iterator
from typing import Any

import dagster as dg
import numpy as np
import pandas as pd
import polars as pl

from benchmarks.measure import Bench, Row, Side, expect, in_turn, timed
from kfm_dagster.engine import lifecycle
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.definition import Definition
from kfm_dagster.engine.work import Produced, Work
from kfm_dagster.model.records import Slot
from kfm_dagster.store.local import sync


def synthetic_table(length: int) -> pd.DataFrame:
    """Twenty columns: measurements, counts, text, times and flags."""
    draw = np.random.default_rng(0)
    names = np.array([f"synthetic place {number}" for number in range(1000)], dtype=object)
    columns = {"id": np.arange(length), "label": [f"row-{number}" for number in range(length)]}
    columns |= {f"real_{n}": draw.normal(size=length) for n in range(3)}
    columns |= {f"reading_{n}": draw.normal(20, 10, length).round(2) for n in range(3)}
    columns |= {f"count_{n}": draw.integers(0, 10 ** (n + 1), length) for n in range(5)}
    columns |= {f"place_{n}": names[draw.integers(0, 10 ** (n + 1), length)] for n in range(3)}
    columns |= {f"time_{n}": pd.to_datetime(draw.integers(0, 10**9, length), unit="s") for n in range(2)}
    columns |= {f"flag_{n}": draw.random(length) < 0.5 for n in range(2)}
    return pd.DataFrame(columns)


def rows(bench: Bench) -> Iterator[Row]:
    table = synthetic_table(bench.size(1_000_000))
    frame = pl.from_pandas(table)
    engine = Engine(home=bench.folder / "home")

    def publishing(name: str, changed: Callable[[int], Any]) -> Side:
        def side(number: int) -> float:
            # Other bytes each time, or the store would have nothing to do.
            value = changed(number)
            work = Work(
                definition=Definition(dataset=f"{name}_{number}"), body=lambda *_: Produced(value=value)
            )
            return timed(lambda _: expect(lifecycle.run(engine, [work])[0].attempt.outcome, "published"))(
                number
            )

        return side

    def write_parquet(number: int) -> None:
        frame.write_parquet(path := bench.folder / f"{number}.parquet")
        sync(path)

    *ours, theirs = in_turn(
        bench.size(9),
        publishing("pandas", lambda number: table.assign(id=table["id"] + number)),
        publishing("polars", lambda number: frame.with_columns(pl.col("id") + number)),
        timed(write_parquet),
    )
    for library, times in zip(("pandas", "Polars"), ours, strict=True):
        work = f"Publishing {len(table):,} rows by 20 columns, from {library}"
        yield Row(work, times, "Polars' `write_parquet` and fsync", theirs, 1.3)
    yield from _beside_pickle(bench, engine, table)


def _beside_pickle(bench: Bench, engine: Engine, table: pd.DataFrame) -> Iterator[Row]:
    stock = dg.FilesystemIOManager(base_dir=str(bench.folder)).create_io_manager(
        dg.build_init_resource_context()
    )
    slot, pickled, reading = Slot("pandas_0"), bench.folder / "pickled", dg.build_input_context()
    stock.dump_to_path(dg.build_output_context(), table, pickled)
    peer = "the pickle IO manager"
    yield Row("Its size", [engine.artifact(slot).size], peer, [pickled.stat().st_size], 0.5, in_bytes=True)
    ours, theirs = in_turn(
        bench.size(7),
        timed(lambda _: expect(engine.load(engine.artifact(slot)).shape, table.shape)),
        timed(lambda _: expect(stock.load_from_path(reading, pickled).shape, table.shape)),
    )
    yield Row("Reading it, verified", ours, peer, theirs, 1)
