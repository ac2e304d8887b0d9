"""Measuring a pipeline against its objectives. docs/reliability.md defines the events."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta

from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.deadlines import Planned, deadlines
from kfm_dagster.engine.definition import Definition
from kfm_dagster.ledger import statistics
from kfm_dagster.ledger.session import Session
from kfm_dagster.model import clock
from kfm_dagster.model.cadence import Cadence
from kfm_dagster.telemetry.budget import PERIODS, Band, Budget, Count, Standing
from kfm_dagster.telemetry.objectives import Objectives, by_pipeline

_FRESH = timedelta(seconds=10)


@dataclass(frozen=True, slots=True)
class _Measured:
    at: datetime
    last_id: int
    standing: Standing


_measured: dict[tuple[str, Objectives, tuple[str, ...]], _Measured] = {}


def objectives_of(engine: Engine, pipeline: str) -> Objectives:
    return by_pipeline(engine.objectives).get(pipeline) or Objectives(pipeline)


def recent_standing(
    engine: Engine, session: Session, objectives: Objectives, members: Mapping[str, Cadence] | None = None
) -> Standing:
    """Measured again after any failure, 1% more events or a few seconds: a backfill must stay linear."""
    known = _measured.get(asked := (engine.ledger, objectives, tuple(members or ())))
    if known and known.at <= clock.now() < known.at + _FRESH:
        good, bad = statistics.added_after(session, known.last_id)
        if not bad and good <= known.standing.budgets[0].events // 100:
            return known.standing
    known = _Measured(clock.now(), statistics.last_id(session), measure(session, objectives, members))
    _measured[asked] = known
    return known.standing


def window_of(objectives: Objectives) -> statistics.Window:
    now = clock.now()
    return statistics.Window(objectives.pipeline, (now - objectives.window).timestamp(), now.timestamp())


def measure(
    session: Session,
    objectives: Objectives,
    members: Mapping[str, Cadence] | None = None,
    planned: Planned | None = None,
) -> Standing:
    """Without `members`, the pipeline's datasets are those that it has tried."""
    window, period = window_of(objectives), objectives.window.total_seconds() / PERIODS
    good = statistics.successes(session, window, period, objectives.p95_seconds or math.inf)
    bad = statistics.failures(session, window)

    def age(at: float) -> int:
        return int((window.end - at) // period)

    def budget(name: str, target: float, counts: Iterable[tuple[int, ...]]) -> Budget:
        """Each count is an age, and then the fields of a `Count`."""
        rows: list[list[list[int]]] = [[] for _ in range(PERIODS)]
        for periods_ago, *count in counts:
            rows[min(periods_ago, PERIODS - 1)].append(count)
        periods = tuple(Count(*map(sum, zip(*each, strict=True))) for each in reversed(rows))
        return Budget(name, target, periods, objectives.enforce_after)

    done = [(each.age, each.count, 0) for each in good] + [(age(each.at), 1, 1) for each in bad]
    judged = [(each.age, each.validated, 0) for each in good]
    judged += [(age(each.at), 1, 1) for each in bad if each.rejected]
    budgets = [
        budget("success", objectives.success, done),
        budget("validation", objectives.validation, judged),
    ]
    due = []
    if objectives.schedule:
        due = list(deadlines(session, objectives, window, members or {}, planned or Planned()))
        met = ((age(d.at.timestamp()), 1, bool(d.late), bool(d.late) and not d.certain) for d in due)
        budgets.append(budget("on_time", objectives.on_time, met))
    p95 = None
    if objectives.p95_seconds:
        budgets.append(budget("latency", 0.95, ((each.age, each.timed, each.slow) for each in good)))
        p95 = statistics.p95(session, window, budgets[-1].events)
    return Standing(objectives, tuple(budgets), p95, due[-1] if due else None)


def binding_budget(engine: Engine, session: Session, definition: Definition) -> Budget | None:
    """The lowest budget that is enforced, if the dataset's pipeline has one."""
    if engine.objectives and (objectives := objectives_of(engine, definition.pipeline)).enforce_after:
        members = definition.members if objectives.schedule else None
        return recent_standing(engine, session, objectives, members).binding
    return None


def is_low(engine: Engine, session: Session, definition: Definition) -> bool:
    budget = binding_budget(engine, session, definition)
    return budget is not None and budget.band is not Band.GREEN
