"""The engine alone, beside a DBOS workflow with one step."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from statistics import median

from dbos import DBOS, SetWorkflowID

from benchmarks import tiny
from benchmarks.measure import Bench, Row, expect, in_turn, timed
from kfm_dagster.engine import lifecycle
from kfm_dagster.engine.core import Engine
from tests.servers import Postgres

_SAMPLE = 200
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
    files = [f"sqlite:///{bench.folder / name}.db" for name in ("dbos", "ours")]
    yield from _compare(bench, "SQLite", *files, first=1, duplicate=0.8)
    with Postgres() as server:
        yield from _compare(bench, "Postgres", server.database(), server.database(), first=1.5, duplicate=0.6)


def _compare(
    bench: Bench, database: str, their_url: str, our_url: str, *, first: float, duplicate: float
) -> Iterator[Row]:
    engine = Engine(home=bench.folder / database, ledger_url=our_url)
    DBOS(
        config={"name": "bench", "system_database_url": their_url, "enable_otlp": False, "log_level": "ERROR"}
    )
    DBOS.launch()
    _steps_run.clear()
    try:
        for work, outcome, limit in (
            ("First operation", "published", first),
            ("Duplicate", "duplicate", duplicate),
        ):
            ours, theirs = in_turn(
                bench.size(200),
                timed(partial(tiny.operate_and_deliver, engine, outcome)),
                timed(_call_workflow),
                warm_up=10,
            )
            yield Row(f"{work} with delivery, {database}", ours, "DBOS", theirs, limit)
        size = bench.size(1000)
        ours, theirs = in_turn(1, partial(_each_slot, engine, size), _each_workflow, warm_up=0)
        yield Row(f"Each slot of a range of {size:,}, with delivery, {database}", ours, "DBOS", theirs, 0.5)
        expect(len(_steps_run), len(set(_steps_run)))
    finally:
        DBOS.destroy()


def _each_slot(engine: Engine, size: int, number: int) -> float:
    """Each round has a dataset of its own, and bytes that the store does not have."""
    dataset, start = f"range_{number}", (number + 1) * 10_000
    definition = tiny.work(0, dataset).definition
    works = [replace(tiny.work(start + each, dataset), definition=definition) for each in range(size)]

    def run(_: int) -> None:
        expect([each.attempt.outcome for each in lifecycle.run(engine, works)], ["published"] * size)

    return timed(run)(number) / size


def _each_workflow(number: int) -> float:
    return median(timed(_call_workflow)((number + 1) * 10_000 + each) for each in range(_SAMPLE))
