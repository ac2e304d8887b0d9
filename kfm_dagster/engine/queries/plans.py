"""Plans as people and programs read them."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from kfm_dagster.engine.plan import Action, Block, Plan
from kfm_dagster.model.names import counted, duration

NEEDS_WORK = (Action.RUN, Action.REUSE, Action.CHECK)
_MOST_SHOWN = 5


@dataclass(frozen=True, slots=True)
class PlannedSlot:
    """A slot in `kfm plan --json`."""

    dataset: str
    partition: str | None
    action: Action
    blocked_by: Block | None
    reasons: list[str]
    seconds: float | None

    @classmethod
    def of(cls, plan: Plan) -> "PlannedSlot":
        slot = plan.slot
        step = (
            [f"Next: {slot.command('materialize')}"]
            if plan.action in NEEDS_WORK and not plan.blocked_by
            else []
        )
        return cls(
            slot.dataset,
            slot.partition or None,
            plan.action,
            plan.blocked_by,
            [*_why(plan), *step],
            plan.seconds,
        )


HEADERS = ("Dataset", "Partitions", "Action", "Blocked by", "Time", "Why")


def rows(plans: Sequence[Plan]) -> Iterator[tuple[str, ...]]:
    """One row for the slots of a dataset that need the same."""
    for dataset, own in groupby(plans, key=lambda each: each.slot.dataset):
        groups: dict[tuple[Action, Block | None], list[Plan]] = defaultdict(list)
        spans = defaultdict(list)
        for need, neighbours in groupby(own, key=lambda each: (each.action, each.blocked_by)):
            groups[need] += (some := list(neighbours))
            first, last = some[0].slot.partition, some[-1].slot.partition
            spans[need].append(
                f"{first}...{last}" if len(some) > 2 else ", ".join(each.slot.partition for each in some)
            )
        for (action, block), some in groups.items():
            named = ", ".join(spans[action, block][:_MOST_SHOWN]) + ", ..." * (
                len(spans[action, block]) > _MOST_SHOWN
            )
            count = f" ({len(some):,})" if len(some) > 2 else ""
            seconds = sum(each.seconds or 0 for each in some if each.runs_body or action is Action.MAYBE)
            time = f"{'up to ' * (action is Action.MAYBE)}{duration(seconds)}" if seconds else ""
            yield dataset, named + count, action, block or "", time, _reasons(some)


def summary(plans: Sequence[Plan]) -> str:
    counts = Counter(each.action for each in plans)
    said = [", ".join(f"{counts[each]:,} {each}" for each in Action if counts[each]) + "."]
    if blocked := sum(each.blocked_by is not None for each in plans):
        said.append(f"{blocked:,} blocked.")
    free = [each for each in plans if not each.blocked_by]
    sure, maybe = (
        [each for each in free if each.runs_body],
        [each for each in free if each.action is Action.MAYBE],
    )
    if any(each.seconds is not None for each in (*sure, *maybe)):
        more = f", and up to {duration(sum(each.seconds or 0 for each in maybe))} more" if maybe else ""
        said.append(f"Expected time in bodies: {duration(sum(each.seconds or 0 for each in sure))}{more}.")
    if new := sum(each.seconds is None for each in sure):
        said.append(f"No time is known for {counted(new, 'new slot')}.")
    if any(each.action in NEEDS_WORK for each in free):
        said.append("Next: kfm materialize")
    return " ".join(said)


def _why(plan: Plan) -> list[str]:
    return [*plan.reasons, *([plan.warning] if plan.warning else [])]


def _reasons(plans: Sequence[Plan]) -> str:
    """Each reason once, with its partition where they differ. A current slot needs none."""
    found: dict[str, str] = {}
    for each in plans:
        found.setdefault(
            (each.warning or "") if each.action is Action.CURRENT else " ".join(_why(each)),
            each.slot.partition,
        )
    lines = [f"{key}: {text}" if len(found) > 1 else text for text, key in found.items() if text]
    more = [f"And {len(lines) - _MOST_SHOWN:,} more, which --json lists."] if len(lines) > _MOST_SHOWN else []
    return "\n".join(lines[:_MOST_SHOWN] + more)
