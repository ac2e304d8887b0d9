"""The heat map: a cell for each slot, or for several neighbours where there are many."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from kfm_dagster.engine.queries.conditions import Condition

_MOST_CELLS = 200
_LINE = 40

# Each condition has a sign of its own, for readers who see no colour.
LEGEND = {
    Condition.PUBLISHED: ("published", "✓"),
    Condition.MISSING: ("not published", ""),
    Condition.STALE: ("out of date", "↻"),
    Condition.RUNNING: ("running", "▸"),
    Condition.ROLLED_BACK: ("rolled back", "←"),
    Condition.FROZEN: ("frozen", "‖"),
    Condition.HELD: ("held for approval", "?"),
    Condition.REJECTED: ("rejected", "!"),
    Condition.BLOCKED: ("blocked", "⊘"),
    Condition.FAILED: ("failed", "✕"),
}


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
