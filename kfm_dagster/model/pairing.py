"""What ties a ledger to its store. Both keep the same `Pair`."""

from dataclasses import dataclass
from datetime import datetime

from kfm_dagster.model.records import Slot


@dataclass(frozen=True, slots=True)
class Gap:
    """The WAL lacks the slot's entry at `position`, so the `left_out` entries after it were not restored."""

    slot: Slot
    position: int
    left_out: int


@dataclass(frozen=True, slots=True)
class Restore:
    """Its `id` names the one ledger that may write from then on."""

    id: str
    at: datetime
    gaps: tuple[Gap, ...] = ()


@dataclass(frozen=True, slots=True)
class Pair:
    store: str
    restores: tuple[Restore, ...] = ()

    @property
    def ledger(self) -> str:
        return self.restores[-1].id if self.restores else ""


@dataclass(frozen=True, slots=True)
class Tip:
    """A journal entry that the store has heard of. A ledger that lacks it is behind."""

    ledger: str
    slot: Slot
    position: int
    hash: str
    at: datetime


@dataclass(frozen=True, slots=True)
class Mirrored:
    """The WAL file with the latest decision. A store that lacks it is behind."""

    key: str = ""
