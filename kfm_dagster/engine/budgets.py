"""Measuring a pipeline against its objectives. docs/reliability.md defines the events."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

from kfm_dagster.engine.core import Engine
from kfm_dagster.ledger import journal, statistics
from kfm_dagster.ledger.session import Session
from kfm_dagster.model import clock
from kfm_dagster.model.journal import CONTROLS, Decided
from kfm_dagster.model.records import Outcome
from kfm_dagster.telemetry.budget import PERIODS, Band, Budget, Count, Standing
from kfm_dagster.telemetry.objectives import Objectives, by_pipeline

_FRESH = timedelta(seconds=10)


@dataclass(frozen=True, slots=True)
class _Measured:
    at: datetime
    last_id: int
    standing: Standing


_measured: dict[tuple[str, Objectives], _Measured] = {}


def objectives_of(engine: Engine, pipeline: str) -> Objectives:
    return by_pipeline(engine.objectives).get(pipeline) or Objectives(pipeline)


def recent_standing(engine: Engine, session: Session, objectives: Objectives) -> Standing:
    """Measured again after any failure, 1% more events or a few seconds: a backfill must stay linear."""
    known = _measured.get((engine.ledger, objectives))
    if known and known.at <= clock.now() < known.at + _FRESH:
        good, bad = statistics.added_after(session, known.last_id)
        if not bad and good <= known.standing.budgets[0].events // 100:
            return known.standing
    known = _Measured(clock.now(), statistics.last_id(session), measure(session, objectives))
    _measured[engine.ledger, objectives] = known
    return known.standing


def window_of(objectives: Objectives) -> statistics.Window:
    now = clock.now()
    return statistics.Window(objectives.pipeline, (now - objectives.window).timestamp(), now.timestamp())


def measure(session: Session, objectives: Objectives) -> Standing:
    window, period = window_of(objectives), objectives.window.total_seconds() / PERIODS
    good = statistics.successes(session, window, period, objectives.p95_seconds or math.inf)
    bad = statistics.failures(session, window)

    def age(at: float) -> int:
        return int((window.end - at) // period)

    def budget(name: str, target: float, counts: Iterable[tuple[int, int, int]]) -> Budget:
        events, spent = Counter[int](), Counter[int]()
        for periods_ago, count, bad_count in counts:
            events[min(periods_ago, PERIODS - 1)] += count
            spent[min(periods_ago, PERIODS - 1)] += bad_count
        periods = tuple(Count(events[each], spent[each]) for each in reversed(range(PERIODS)))
        return Budget(name, target, periods, objectives.enforce_after)

    done = [(each.age, each.count, 0) for each in good] + [(age(each.at), 1, 1) for each in bad]
    judged = [(each.age, each.validated, 0) for each in good]
    judged += [(age(each.at), 1, 1) for each in bad if each.rejected]
    budgets = [
        budget("success", objectives.success, done),
        budget("validation", objectives.validation, judged),
    ]
    if objectives.schedule:
        due = met_deadlines(session, objectives, window)
        budgets.append(budget("on_time", objectives.on_time, ((age(at), 1, not met) for at, met in due)))
    p95 = None
    if objectives.p95_seconds:
        budgets.append(budget("latency", 0.95, ((each.age, each.timed, each.slow) for each in good)))
        p95 = statistics.p95(session, window, budgets[-1].events)
    return Standing(objectives, tuple(budgets), p95)


def binding_budget(engine: Engine, session: Session, pipeline: str) -> Budget | None:
    """The lowest budget that is enforced, if the pipeline has one."""
    if engine.objectives and (objectives := objectives_of(engine, pipeline)).enforce_after:
        return recent_standing(engine, session, objectives).binding
    return None


def is_low(engine: Engine, session: Session, pipeline: str) -> bool:
    budget = binding_budget(engine, session, pipeline)
    return budget is not None and budget.band is not Band.GREEN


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
