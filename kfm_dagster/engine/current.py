"""Record that slots were found current, where no step ran to record it."""

import uuid
from collections.abc import Sequence
from dataclasses import replace

from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.definition import Definition
from kfm_dagster.engine.outcome import duplicate
from kfm_dagster.engine.plan import Plan
from kfm_dagster.ledger import attempts
from kfm_dagster.model import clock
from kfm_dagster.model.attempt import Attempt
from kfm_dagster.model.labels import combined
from kfm_dagster.model.names import counted
from kfm_dagster.model.records import Outcome, Slot
from kfm_dagster.telemetry import tracing


def record_current(
    engine: Engine, definition: Definition, plans: Sequence[Plan], *, seconds: float, cpu_seconds: float
) -> None:
    """One attempt stands for the dataset, and counts toward its deadline.

    A slot whose last attempt failed, or had another recipe, gets its own, which shows that this is over.
    """
    with engine.session() as session:
        last = attempts.latest(session, definition.dataset)
        apart, rest = list[Plan](), list[Plan]()
        for each in plans:
            tried = last.get(each.slot)
            (apart if tried and not (tried.outcome.ok and tried.key == each.key) else rest).append(each)
        for some in filter(None, [*([each] for each in apart), rest]):
            share = len(some) / len(plans)
            attempt = replace(
                _attempt(definition, some), seconds=seconds * share, cpu_seconds=cpu_seconds * share
            )
            attempts.add(session, attempt)
            if not engine.branch:
                tracing.report(attempt)
    tracing.flush()


def _attempt(definition: Definition, plans: Sequence[Plan]) -> Attempt:
    attempt = Attempt(
        id=str(uuid.uuid4()),
        slot=Slot(definition.dataset),
        pipeline=definition.pipeline,
        at=clock.now(),
        outcome=Outcome.DUPLICATE,
        reason=f"{counted(len(plans), 'partition')} were current, so no body ran.",
        protection=combined(each.state.head.protection for each in plans if each.state.head),
        saved_seconds=sum(each.seconds or 0 for each in plans),
    )
    if len(plans) > 1 or (head := plans[0].head) is None:
        return attempt
    return replace(
        attempt,
        slot=plans[0].slot,
        reason=duplicate(plans[0]),
        key=head.key,
        recipe_key=plans[0].recipe_key,
        config=head.recipe.config,
        default_config=bool(plans[0].last and plans[0].last.default_config),
        event_key=head.event_key,
        checksum=head.artifact.checksum,
    )
