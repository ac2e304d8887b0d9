"""Which of a pipeline's deadlines were met."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime

from kfm_dagster.ledger import journal, statistics
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.journal import CONTROLS, Decided
from kfm_dagster.model.records import Outcome
from kfm_dagster.telemetry.objectives import Objectives


def met_deadlines(
    session: Session, objectives: Objectives, window: statistics.Window
) -> Iterator[tuple[float, bool]]:
    """Each deadline since the pipeline's first attempt, but for those missed through a hold or a freeze."""
    first = statistics.first_attempt(session, objectives.pipeline)
    if first is None:
        return
    allowance = objectives.allowance.total_seconds()
    first_tried: dict[str, float] = {}
    served: dict[str, list[float]] = defaultdict(list)
    refused: list[float] = []
    for dataset, outcome, at in statistics.arrivals(session, replace(window, start=window.start - allowance)):
        first_tried.setdefault(dataset, at)
        if outcome in (Outcome.HELD, Outcome.FROZEN):
            refused.append(at)
        elif outcome.ok and outcome is not Outcome.REPLAYED:
            served[dataset].append(at)
    freezes = list(_freezes(session, objectives.datasets or first_tried))
    start, end = (datetime.fromtimestamp(at, UTC) for at in (max(first, window.start), window.end))
    for deadline in (each.timestamp() for each in objectives.deadlines(start, end)):
        tick = deadline - allowance
        due = objectives.datasets or [name for name, at in first_tried.items() if at <= deadline]
        frozen = any(began <= deadline and tick <= ended for began, ended in freezes)
        if due and all(_any_between(served[name], tick, deadline) for name in due):
            yield deadline, True
        elif not frozen and not _any_between(refused, tick, deadline):
            yield deadline, False


def _any_between(times: Sequence[float], start: float, end: float) -> bool:
    index = bisect_left(times, start)
    return index < len(times) and times[index] <= end


def _freezes(session: Session, datasets: Collection[str]) -> Iterator[tuple[float, float]]:
    """From when to when each freeze of everything, or of one of the datasets, stood."""
    standing: dict[str | None, float] = {}
    for sealed in journal.entries(session, CONTROLS):
        event = sealed.entry.event
        if isinstance(event, Decided) and (event.subject is None or event.subject in datasets):
            if event.action == "freeze":
                standing.setdefault(event.subject, event.at.timestamp())
            elif event.action == "unfreeze" and event.subject in standing:
                yield standing.pop(event.subject), event.at.timestamp()
    yield from ((began, math.inf) for began in standing.values())
