"""Whether what was due was up to date at a pipeline's deadlines. docs/reliability.md has the rules."""

import math
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import chain, islice, pairwise

from kfm_dagster.ledger import journal, statistics
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.cadence import Cadence
from kfm_dagster.model.journal import CONTROLS, Decided
from kfm_dagster.model.records import Outcome, Slot
from kfm_dagster.telemetry.budget import Deadline
from kfm_dagster.telemetry.objectives import Objectives

_MOST_NAMED = 9


@dataclass(frozen=True, slots=True)
class Planned:
    """What only the planner sees.

    `current` has the slots that need nothing, each with the time of its last attempt. `waiting` has the
    time since which a slot's new file has been there, and `failed` that of a failure outside the ledger.
    """

    current: Mapping[Slot, float] = field(default_factory=dict)
    waiting: Mapping[Slot, float] = field(default_factory=dict)
    failed: Mapping[Slot, float] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class _Debt:
    """Why a slot is behind: how its last attempt ended or, with no `outcome`, that it has new data."""

    since: float
    outcome: Outcome | None = None
    # It had something to build from, so it stays behind until it is run.
    lasts: bool = True


class _Progress:
    """Follows a pipeline's attempts in order, and knows which slots are behind."""

    def __init__(self, members: Mapping[str, Cadence], planned: Planned) -> None:
        # Each dataset's, oldest first.
        self.debts: dict[str, dict[str, _Debt]] = defaultdict(dict)
        # When each dataset last had an attempt that ended well, and when each slot first had one.
        self.served: dict[str, float] = {}
        self.built: dict[str, dict[str, float]] = defaultdict(dict)
        self.refused = -math.inf
        # The partitions whose new file is unread to this day, each with the time that it came, oldest first.
        self.unread: dict[str, dict[str, float]] = defaultdict(dict)
        for slot in sorted(planned.waiting, key=planned.waiting.__getitem__):
            self.unread[slot.dataset][slot.partition] = planned.waiting[slot]
        self.current = planned.current
        self._readers = defaultdict(list)
        for name, cadence in members.items():
            for parent in (*cadence.follows, *cadence.gathers):
                self._readers[parent].append((name, parent in cadence.follows))

    def add(self, tried: statistics.Tried) -> None:
        dataset, partition, outcome, at, has_key = tried
        debts = self.debts[dataset]
        debts.pop(partition, None)
        if not outcome.ok:
            debts[partition] = _Debt(at, outcome, has_key)
            self.refused = at if outcome in (Outcome.HELD, Outcome.FROZEN) else self.refused
        else:
            self.served[dataset] = at
            self.built[dataset].setdefault(partition, at)
            if not partition:
                # One attempt stands for all the partitions that were found current.
                self.debts[dataset] = {key: each for key, each in debts.items() if each.outcome}
            for reader, follows in self._readers[dataset] if outcome in statistics.MOVING else ():
                self.debts[reader].setdefault(partition if follows else "", _Debt(at))


def deadlines(
    session: Session,
    objectives: Objectives,
    window: statistics.Window,
    members: Mapping[str, Cadence],
    planned: Planned,
) -> Iterator[Deadline]:
    """Each deadline since the pipeline's first attempt, but for those missed through a hold or a freeze."""
    firsts = statistics.first_attempts(session, objectives.pipeline)
    allowance = objectives.allowance.total_seconds()
    if not firsts:
        yield from _never_ran(session, objectives, window, objectives.datasets or members)
        return
    start = max(min(firsts.values()), window.start)
    times = [each.timestamp() for each in objectives.deadlines(_moment(start), _moment(window.end))]
    if not times:
        return
    gap = objectives.next_deadline(_moment(times[0])).timestamp() - times[0]
    times.insert(0, times[0] - gap)
    tried = statistics.tried(session, objectives.pipeline, times[0] - allowance)
    due = objectives.datasets or list(members) or sorted({each.dataset for each in tried})
    ahead, progress = deque(sorted(tried, key=lambda each: each.at)), _Progress(members, planned)
    for name in (each for each in due if each in members and members[each].due):
        progress.built[name] = statistics.first_published(session, name)
    freezes = list(_freezes(session, due))

    for last, deadline in pairwise(times):
        while ahead and ahead[0].at <= deadline:
            progress.add(ahead.popleft())
        late: dict[Slot, bool | None] = {}
        for name in due:
            if objectives.datasets or firsts.get(name, math.inf) <= deadline:
                cadence = members.get(name, Cadence())
                late |= _late(name, cadence, progress, last, deadline, allowance)
            elif name not in firsts:
                late[Slot(name)] = False
        for slot, at in planned.failed.items():
            counts = not objectives.datasets or slot.dataset in objectives.datasets
            if counts and at <= deadline and (at > last or not slot.partition):
                late.setdefault(slot, False)
        tick, missed = deadline - allowance, [slot for slot, sure in late.items() if sure is not None]
        excused = progress.refused >= tick or any(on <= deadline and tick <= off for on, off in freezes)
        if not late or (missed and not excused):
            yield Deadline(_moment(deadline), tuple(missed[:_MOST_NAMED]), any(late.values()))


def _late(
    name: str, cadence: Cadence, progress: _Progress, last: float, deadline: float, allowance: float
) -> dict[Slot, bool | None]:
    """Some of the dataset's late slots, each with whether that is certain, or None if it is only held."""
    tick, debts, unread = deadline - allowance, progress.debts[name], progress.unread[name]
    due = cadence.due(_moment(last - allowance), _moment(tick)) if cadence.due else None
    if due and not due.partitions:
        return {}
    late: dict[Slot, bool | None] = {}
    for partition in due.partitions if due else chain(reversed(debts), islice(unread, _MOST_NAMED)):
        slot, debt = Slot(name, partition), debts.get(partition)
        failed = debt is not None and debt.outcome is not None and debt.since > last
        if debt and debt.outcome is Outcome.HELD:
            late[slot] = None
        elif failed or (due and progress.built[name].get(partition, math.inf) > deadline):
            late[slot] = True
        elif unread.get(partition, math.inf) <= deadline or (
            # Its cause may have gone away with no run to record that, which only the planner can tell.
            debt and debt.lasts and debt.since < progress.current.get(slot, math.inf)
        ):
            late[slot] = False
            if not due and len(late) >= _MOST_NAMED and not (debt and debt.since > last):
                break
    if not (any(late.values()) or (due and due.new)) and progress.served.get(name, -math.inf) < tick:
        late[Slot(name)] = True
    return late


def _never_ran(
    session: Session, objectives: Objectives, window: statistics.Window, datasets: Collection[str]
) -> Iterator[Deadline]:
    """Nothing tells since when it should have run, so it has missed one deadline: the latest."""
    # A restore brings publications back, and no attempts.
    if any(statistics.first_published(session, each) for each in datasets):
        return
    span = min(objectives.allowance, objectives.window)
    while not (found := list(objectives.deadlines(_moment(window.end) - span, _moment(window.end)))):
        if span == objectives.window:
            return
        span = min(span * 4, objectives.window)
    if late := tuple(map(Slot, datasets))[:_MOST_NAMED]:
        yield Deadline(found[-1], late, certain=False)


def _moment(at: float) -> datetime:
    return datetime.fromtimestamp(at, UTC)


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
