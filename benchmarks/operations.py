"""The engine alone, beside a DBOS workflow with one step."""

from collections.abc import Iterator
from functools import partial

from dbos import DBOS, SetWorkflowID

from benchmarks import tiny
from benchmarks.measure import Bench, Row, expect, in_turn, timed
from kfm_dagster.engine.core import Engine
from tests.servers import Postgres

_steps_run: list[int] = []


@DBOS.step()
def _step(number: int) -> dict[str, int]:
    _steps_run.append(number)
    return {"number": number}


@DBOS.workflow()
def _workflow(number: int) -> dict[str, int]:
    return _step(number)


def _call_workflow(number: int) -> None:
    with SetWorkflowID(str(number)):
        expect(_workflow(number), {"number": number})


def rows(bench: Bench) -> Iterator[Row]:
    files = [f"sqlite:///{bench.folder / name}.db" for name in ("dbos", "alone", "delivering")]
    yield from _compare(bench, "SQLite", files, duplicate_limit=1)
    with Postgres() as server:
        yield from _compare(bench, "Postgres", [server.database() for _ in files], duplicate_limit=1 / 1.5)


def _compare(bench: Bench, database: str, urls: list[str], duplicate_limit: float) -> Iterator[Row]:
    alone, delivering = (
        Engine(home=bench.folder / f"{database}-{index}", ledger_url=urls[index]) for index in (1, 2)
    )
    DBOS(config={"name": "bench", "system_database_url": urls[0], "enable_otlp": False, "log_level": "ERROR"})
    DBOS.launch()
    _steps_run.clear()
    try:
        for work, outcome, limit in (
            ("First operation", "published", 1),
            ("Duplicate", "duplicate", duplicate_limit),
        ):
            ours, delivered, theirs = in_turn(
                bench.size(400),
                timed(partial(tiny.operate, alone, outcome)),
                timed(partial(tiny.operate_and_deliver, delivering, outcome)),
                timed(_call_workflow),
                warm_up=20,
            )
            expect(len(_steps_run), len(set(_steps_run)))
            yield Row(f"{work}, {database}", ours, "DBOS", theirs, limit)
            yield Row(f"{work}, {database}, with delivery", delivered, "DBOS", theirs, None)
    finally:
        DBOS.destroy()
