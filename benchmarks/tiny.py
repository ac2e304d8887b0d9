"""An operation with a tiny result, on the engine alone."""

from benchmarks.measure import expect
from kfm_dagster.engine import lifecycle
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.definition import Definition
from kfm_dagster.engine.work import Produced, Work


def work(number: int, dataset: str = "tiny") -> Work:
    """Each number is a slot of its own, with bytes of its own."""
    return Work(
        definition=Definition(dataset=dataset, volatile=False),
        partition=str(number),
        body=lambda *_: Produced(value={"number": number}),
    )


def operate(engine: Engine, outcome: str, number: int) -> None:
    """From taking the lock to releasing it. What the commit owes stays in the outbox."""
    expect(lifecycle.run_slot(engine, work(number)).attempt.outcome, outcome)


def operate_and_deliver(engine: Engine, outcome: str, number: int) -> None:
    expect(lifecycle.run(engine, [work(number)])[0].attempt.outcome, outcome)
