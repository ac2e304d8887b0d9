"""Measuring a pipeline against its objectives. docs/reliability.md defines the events."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta

from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.deadlines import met_deadlines
from kfm_dagster.ledger import statistics
from kfm_dagster.ledger.session import Session
from kfm_dagster.model import clock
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
