"""The arithmetic of error budgets. It is exact, so that a band's edge is where the manual says."""

import math
from dataclasses import dataclass, replace
from datetime import datetime
from enum import StrEnum
from fractions import Fraction
from itertools import accumulate

from kfm_dagster.model.records import Slot
from kfm_dagster.telemetry.objectives import Objectives

# A window is counted in this many equal periods: days, for the default one.
PERIODS = 30


class Band(StrEnum):
    GREEN = "green"
    YELLOW = "yellow"
    RED = "red"


@dataclass(frozen=True, slots=True)
class Count:
    """`uncertain` are those of the bad events that are reported, but stop nothing."""

    events: int = 0
    bad: int = 0
    uncertain: int = 0


@dataclass(frozen=True, slots=True)
class Deadline:
    """`late` are some of the slots that missed it. The miss is `certain` if the ledger proves it."""

    at: datetime
    late: tuple[Slot, ...]
    certain: bool


@dataclass(frozen=True, slots=True)
class Budget:
    """One objective over one window. `periods` runs from the oldest to the latest."""

    name: str
    target: float
    periods: tuple[Count, ...]
    enforce_after: int | None

    @property
    def events(self) -> int:
        return sum(each.events for each in self.periods)

    @property
    def bad(self) -> int:
        return sum(each.bad for each in self.periods)

    @property
    def ratio(self) -> float | None:
        return 1 - self.bad / self.events if self.events else None

    @property
    def remaining(self) -> float:
        """The share of the budget that is left. It is negative once the objective is missed."""
        return float(1 - self._spent(self.bad, self.events))

    @property
    def burn_rate(self) -> float:
        """In the latest period. At 1, a window spends exactly its budget."""
        return float(self._spent(self.periods[-1].bad, self.periods[-1].events))

    @property
    def burn_down(self) -> list[float]:
        """What was left of today's budget at the end of each period."""
        events = self.events
        return [float(1 - self._spent(bad, events)) for bad in accumulate(each.bad for each in self.periods)]

    @property
    def band(self) -> Band:
        left = 1 - self._spent(self.bad, self.events)
        return Band.GREEN if left >= Fraction(1, 2) else Band.YELLOW if left >= Fraction(1, 5) else Band.RED

    @property
    def enforced(self) -> bool:
        return self.enforce_after is not None and self.events >= self.enforce_after

    @property
    def certain(self) -> "Budget":
        """The budget that is enforced."""
        return replace(self, periods=tuple(Count(p.events, p.bad - p.uncertain) for p in self.periods))

    def _spent(self, bad: int, events: int) -> Fraction:
        return Fraction(bad, events) / (1 - Fraction(str(self.target))) if events else Fraction(0)


@dataclass(frozen=True, slots=True)
class Standing:
    """How a pipeline does against its objectives. `p95_seconds` is measured only if it has a threshold."""

    objectives: Objectives
    budgets: tuple[Budget, ...]
    p95_seconds: float | None
    last_deadline: Deadline | None = None

    @property
    def binding(self) -> Budget | None:
        """The enforced budget that has least left."""
        enforced = (each.certain for each in self.budgets if each.enforced)
        return min(enforced, key=lambda each: each.remaining, default=None)

    @property
    def band(self) -> Band:
        return self.binding.band if self.binding else Band.GREEN


def percent(share: float | None) -> str:
    """Rounding never makes a figure look better than it is."""
    return "-" if share is None else f"{math.floor(round(share * 100_000, 6)) / 1000:g}%"


def budget_left(budget: Budget) -> str:
    return f"{math.floor(round(max(budget.remaining, 0) * 100, 6))}%"
