"""A large table, beside the stock IO manager, which pickles it."""

from collections.abc import Iterator

import dagster as dg
import numpy as np
import pandas as pd

from benchmarks.measure import Bench, Row, expect, in_turn, timed
from kfm_dagster.engine import lifecycle
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.work import Definition, Produced, Work
from kfm_dagster.model.records import Slot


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
    engine = Engine(home=bench.folder / "home")
    stock = dg.FilesystemIOManager(base_dir=str(bench.folder)).create_io_manager(
        dg.build_init_resource_context()
    )
    writing, reading = dg.build_output_context(), dg.build_input_context()

    def publish(number: int) -> None:
        # Other bytes each time, or the store would have nothing to do.
        table.loc[0, "id"] = -number
        definition = Definition(dataset=f"table_{number}")
        work = Work(definition=definition, body=lambda *_: Produced(value=table))
        expect(lifecycle.run(engine, [work])[0].attempt.outcome, "published")

    def pickle(number: int) -> None:
        stock.dump_to_path(writing, table, bench.folder / f"table_{number}")

    def load(number: int) -> None:
        expect(engine.load(engine.artifact(Slot(f"table_{number}"))).shape, table.shape)

    def unpickle(number: int) -> None:
        expect(stock.load_from_path(reading, bench.folder / f"table_{number}").shape, table.shape)

    peer = "the pickle IO manager"
    ours, theirs = in_turn(bench.size(7), timed(publish), timed(pickle))
    yield Row(f"Writing {len(table):,} rows by 20 columns", ours, peer, theirs, 1.6)
    sizes = engine.artifact(Slot("table_0")).size, (bench.folder / "table_0").stat().st_size
    yield Row("Its size", sizes[:1], peer, sizes[1:], 0.5, in_bytes=True)
    ours, theirs = in_turn(bench.size(7), timed(load), timed(unpickle))
    yield Row("Reading it, verified", ours, peer, theirs, 1)
