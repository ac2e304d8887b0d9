"""What a sensor remembers of slots that have work left: its backoff, and what it saw. That is its cursor."""

import random
from collections.abc import Collection
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

from pydantic import TypeAdapter, ValidationError

from kfm_dagster.model import clock
from kfm_dagster.model.attempt import Attempt
from kfm_dagster.model.records import Slot

FIRST_WAIT, LONGEST_WAIT = 30, 3600


class Covered(NamedTuple):
    """When a run was first known to cover a slot, and what the slot needed then apart from its inputs."""

    own: str
    at: float


class _Asked(NamedTuple):
    work: str = ""
    wait: int = 0
    not_before: int = 0
    # The slot's last attempt at that time.
    after: str = ""
    covered: Covered | None = None
    # The stamps of files that may still be arriving.
    arriving: str = ""


_CURSOR = TypeAdapter(dict[str, dict[str, _Asked]])


class Backoff:
    """`work` names what was asked for, so that a new change ends the wait."""

    def __init__(self, cursor: str | None) -> None:
        self._asked: dict[str, dict[str, _Asked]] = {}
        # Whether a slot would wait for ever if this cursor were not saved.
        self.must_be_saved = False
        with suppress(ValidationError):
            self._asked = _CURSOR.validate_json(cursor or "{}")

    @property
    def cursor(self) -> str:
        return _CURSOR.dump_json({name: each for name, each in self._asked.items() if each}).decode()

    def partitions(self, dataset: str) -> Collection[str]:
        return [key for key, each in self._asked.get(dataset, {}).items() if each.work]

    def allows(self, slot: Slot, work: str) -> bool:
        earlier = self._earlier(slot, work)
        # More than the whole wait is left only if the clock has jumped back.
        return earlier is None or not 0 < earlier.not_before - clock.now().timestamp() <= earlier.wait

    def ends(self, slot: Slot) -> datetime:
        return datetime.fromtimestamp(self._of(slot).not_before, UTC)

    def is_answered(self, slot: Slot, work: str, last: Attempt | None) -> bool:
        """Whether this very work was asked for, and a step has ended well since."""
        earlier = self._earlier(slot, work)
        return earlier is not None and last is not None and last.outcome.ok and last.id != earlier.after

    def note(self, slot: Slot, work: str, last: Attempt | None) -> None:
        earlier = self._earlier(slot, work)
        wait = min(earlier.wait * 2, LONGEST_WAIT) if earlier else FIRST_WAIT
        not_before = int(clock.now().timestamp() + wait * random.uniform(0.8, 1))
        after = last.id if last else ""
        self._set(slot, self._of(slot)._replace(work=work, wait=wait, not_before=not_before, after=after))

    def covered(self, slot: Slot) -> Covered | None:
        return self._of(slot).covered

    def cover(self, slot: Slot, own: str) -> None:
        self._set(slot, self._of(slot)._replace(covered=Covered(own, clock.now().timestamp())))

    def first_covered(self) -> float | None:
        found = (each.covered for asked in self._asked.values() for each in asked.values())
        return min((each.at for each in found if each), default=None)

    def has_rested(self, slot: Slot, stamps: str) -> bool:
        """Whether the last tick saw the slot's files with these stamps too."""
        if self._of(slot).arriving == stamps:
            return True
        self._set(slot, self._of(slot)._replace(arriving=stamps))
        self.must_be_saved = True
        return False

    def keep_only(self, dataset: str, partitions: Collection[str]) -> None:
        asked = self._asked.get(dataset, {})
        self._asked[dataset] = {key: each for key, each in asked.items() if key in partitions}

    def _of(self, slot: Slot) -> _Asked:
        return self._asked.get(slot.dataset, {}).get(slot.partition) or _Asked()

    def _set(self, slot: Slot, asked: _Asked) -> None:
        self._asked.setdefault(slot.dataset, {})[slot.partition] = asked

    def _earlier(self, slot: Slot, work: str) -> _Asked | None:
        return found if (found := self._of(slot)).work == work else None
