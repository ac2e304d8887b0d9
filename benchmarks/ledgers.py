"""The same work on a large ledger and on a small one."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import sqlalchemy as sa
from click.testing import CliRunner

from benchmarks import tiny
from benchmarks.measure import Bench, Row, expect, in_turn, timed
from kfm_dagster.cli.main import main
from kfm_dagster.engine import lifecycle
from kfm_dagster.engine.core import Engine
from kfm_dagster.ledger import schema
from tests.servers import Postgres

_TABLES = (
    schema.slots,
    schema.journal,
    schema.operations,
    schema.publications,
    schema.attempts,
    schema.outbox,
)
_DEFINITIONS = """
import dagster as dg
import kfm_dagster as kfm

manager = kfm.IdempotentIOManager(home={home!r}, ledger_url={ledger!r})
defs = dg.Definitions(assets=[dg.asset(name="tiny")(lambda: 1)], resources=dict(io_manager=manager))
"""


def rows(bench: Bench) -> Iterator[Row]:
    yield from _compare(bench, "SQLite", ["", ""])
    with Postgres() as server:
        yield from _compare(bench, "Postgres", [server.database(), server.database()])


def _compare(bench: Bench, database: str, urls: list[str]) -> Iterator[Row]:
    sizes = (bench.size(1_000_000), 1000)
    engines = [
        _filled(bench.folder / f"{database}-{size}", url, size) for size, url in zip(sizes, urls, strict=True)
    ]
    for name, work in (
        ("Publication", lambda engine, number: tiny.operate_and_deliver(engine, "published", number)),
        ("Duplicate", lambda engine, number: tiny.operate_and_deliver(engine, "duplicate", number)),
        ("`kfm status DATASET`", _status),
    ):
        large, small = in_turn(bench.size(30), *(timed(partial(work, each)) for each in engines))
        yield Row(f"{name} with {sizes[0]:,} rows, {database}", large, "1,000 rows", small, 1.5)


def _filled(home: Path, url: str, size: int) -> Engine:
    """A ledger with one real publication, whose rows are copied into 100 synthetic datasets."""
    engine = Engine(home=home, ledger_url=url)
    lifecycle.run(engine, [tiny.work(0, "model")])
    (home / "definitions.py").write_text(_DEFINITIONS.format(home=str(home), ledger=engine.ledger))
    with engine.session() as session:
        counts = (sa.select(sa.func.count()).where(table.c.dataset == "model") for table in _TABLES)
        copies = size // sum(session.execute(count).scalar_one() for count in counts)
        numbers = sa.select(sa.literal(1).label("n")).cte(recursive=True, nesting=True)
        numbers = numbers.union_all(sa.select(numbers.c.n + 1).where(numbers.c.n < copies))
        number = sa.cast(numbers.c.n, sa.Text)
        for table in _TABLES:
            columns = {column.name: column for column in table.c if column.name != "id"}
            columns |= {"dataset": "synthetic_" + sa.cast(numbers.c.n % 100, sa.Text), "partition": number}
            if "key" in columns:
                columns["key"] = table.c.key + number
            copied = sa.select(*columns.values()).join_from(table, numbers, table.c.dataset == "model")
            with session.transaction():
                session.execute(table.insert().from_select(list(columns), copied))
        if url:
            # As the server would do by itself, long before a real ledger reached this size.
            session.execute(sa.text("ANALYZE"))
            session.execute(sa.text("CHECKPOINT"))
    return engine


def _status(engine: Engine, _: int) -> None:
    arguments = ["-f", str(engine.home / "definitions.py"), "status", "tiny", "--json"]
    expect(CliRunner().invoke(main, arguments, catch_exceptions=False).exit_code, 0)
