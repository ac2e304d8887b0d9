"""The heat map: the condition of each slot, and cells that sum up neighbours where there are many."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum

from kfm_dagster.engine.plan import Block, Plan
from kfm_dagster.model.records import Attempt, Outcome

_MOST_CELLS = 200
_LINE = 40


class Condition(Enum):
    """The worst comes first. Each has a sign of its own, for readers who see no colour."""

    FAILED = ("failed", "✕")
    BLOCKED = ("blocked", "⊘")
    REJECTED = ("rejected", "!")
    HELD = ("held for approval", "?")
    FROZEN = ("frozen", "‖")
    ROLLED_BACK = ("rolled back", "←")
    RUNNING = ("running", "▸")
    STALE = ("out of date", "↻")
    MISSING = ("not published", "")
    PUBLISHED = ("published", "✓")

    def __init__(self, words: str, sign: str) -> None:
        self.words, self.sign = words, sign


@dataclass(frozen=True, slots=True)
class Cell:
    first: str
    last: str
    counts: list[tuple[Condition, int]]

    @property
    def worst(self) -> Condition:
        return self.counts[0][0]


@dataclass(frozen=True, slots=True)
class Strip:
    """One dataset. `whole` counts all its partitions, and each of the other cells `per_cell` of them."""

    dataset: str
    label: str | None
    frozen: bool
    per_cell: int
    whole: Cell
    lines: list[list[Cell]]


def condition(plan: Plan, trouble: Attempt | None) -> Condition:
    """`trouble` is the slot's latest attempt, if that failed its step."""
    state, waiting = plan.state, plan.state.undecided
    if state.running:
        return Condition.RUNNING
    if trouble and trouble.outcome in (Outcome.FAILED, Outcome.DIVERGED):
        return Condition.FAILED
    if plan.blocked_by in (Block.SOURCE, Block.DECLARATION, Block.PURGE, Block.DOUBT):
        return Condition.BLOCKED
    if waiting:
        return Condition.HELD if waiting.outcome is Outcome.HELD else Condition.REJECTED
    if any(check.fails("reject") for check in state.checks):
        return Condition.REJECTED
    if trouble and trouble.outcome is Outcome.FROZEN:
        return Condition.FROZEN
    if state.latest and state.latest.outcome is Outcome.ROLLED_BACK:
        return Condition.ROLLED_BACK
    if not state.head:
        return Condition.MISSING
    return Condition.STALE if plan.due or plan.blocked_by else Condition.PUBLISHED


def strip(dataset: str, label: str | None, conditions: Mapping[str, Condition], *, frozen: bool) -> Strip:
    keys = list(conditions)

    def cell(some: list[str]) -> Cell:
        counts = Counter(conditions[key] for key in some)
        first, last = (some[0], some[-1]) if some else ("", "")
        return Cell(first, last, [(each, counts[each]) for each in Condition if counts[each]])

    size = max(math.ceil(len(keys) / _MOST_CELLS), 1)
    cells = [cell(keys[start : start + size]) for start in range(0, len(keys), size)]
    lines = [cells[start : start + _LINE] for start in range(0, len(cells), _LINE)]
    return Strip(dataset, label, frozen, size, cell(keys), lines)
