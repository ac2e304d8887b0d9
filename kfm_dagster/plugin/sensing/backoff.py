"""Backoff for runs that a sensor asked for and that left work to do. Its cursor holds nothing else."""

import random
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from pydantic import TypeAdapter, ValidationError

from kfm_dagster.model import clock
from kfm_dagster.model.records import Attempt, Slot

FIRST_WAIT, LONGEST_WAIT = 30, 3600


class _Asked(NamedTuple):
    work: str
    wait: int
    not_before: int
    # The slot's last attempt at that time.
    after: str = ""


_CURSOR = TypeAdapter(dict[str, dict[str, _Asked]])


class Backoff:
    """`work` names what was asked for, so that a new change ends the wait."""

    def __init__(self, cursor: str | None) -> None:
        self._asked: dict[str, dict[str, _Asked]] = {}
        with suppress(ValidationError):
            self._asked = _CURSOR.validate_json(cursor or "{}")

    @property
    def cursor(self) -> str:
        return _CURSOR.dump_json({name: each for name, each in self._asked.items() if each}).decode()

    def partitions(self, dataset: str) -> Collection[str]:
        return self._asked.get(dataset, {}).keys()

    def allows(self, slot: Slot, work: str) -> bool:
        earlier = self._earlier(slot, work)
        # More than the whole wait is left only if the clock has jumped back.
        return earlier is None or not 0 < earlier.not_before - clock.now().timestamp() <= earlier.wait

    def is_answered(self, slot: Slot, work: str, last: Attempt | None) -> bool:
        """Whether this very work was asked for, and a step has ended well since."""
        earlier = self._earlier(slot, work)
        return earlier is not None and last is not None and last.outcome.ok and last.id != earlier.after

    def note(self, slot: Slot, work: str, last: Attempt | None) -> None:
        earlier = self._earlier(slot, work)
        wait = min(earlier.wait * 2, LONGEST_WAIT) if earlier else FIRST_WAIT
        not_before = int(clock.now().timestamp() + wait * random.uniform(0.8, 1))
        self._asked.setdefault(slot.dataset, {})[slot.partition] = _Asked(
            work, wait, not_before, last.id if last else ""
        )

    def keep_only(self, dataset: str, partitions: Collection[str]) -> None:
        asked = self._asked.get(dataset, {})
        self._asked[dataset] = {key: each for key, each in asked.items() if key in partitions}

    def _earlier(self, slot: Slot, work: str) -> _Asked | None:
        found = self._asked.get(slot.dataset, {}).get(slot.partition)
        return found if found and found.work == work else None
