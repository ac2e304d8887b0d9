"""Reading the past of some slots of one dataset, in a number of queries that does not grow with them."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache, cached_property, partial
from itertools import chain

import sqlalchemy as sa

from kfm_dagster.ledger import history, stored
from kfm_dagster.ledger.schema import at_slot, journal, operations, publications, revisions
from kfm_dagster.ledger.session import Session
from kfm_dagster.ledger.slots import named, rows_of, states, states_of
from kfm_dagster.model.journal import Began, Entry, Settled, Staged
from kfm_dagster.model.records import Operation, Publication, Revision, Slot
from kfm_dagster.model.state import Offer, SlotState, result_of
from kfm_dagster.model.text import from_text

_KEYS = sa.select(operations.c.key)
_RECORDS = {table: sa.select(table.c.record) for table in (journal, operations, publications, revisions)}
_STAGED = _RECORDS[journal].where(journal.c.kind == "staged")
_MENTIONING = (
    _RECORDS[journal]
    .where(at_slot(journal), journal.c.kind == "settled", journal.c.record.like(sa.bindparam("mark")))
    .order_by(journal.c.position.desc())
)
_LATEST = (
    sa.select(publications.c.key, publications.c.sequence)
    .where(at_slot(publications))
    .order_by(publications.c.sequence.desc())
    .limit(256)
    .subquery()
)
_RECENT = (
    _RECORDS[operations]
    .join(_LATEST, _LATEST.c.key == operations.c.key)
    .where(operations.c.record.like(sa.bindparam("mark")))
    .order_by(_LATEST.c.sequence.desc())
)


class Reader:
    """For several slots, each table is read once, at the first need. For one, every answer is fresh."""

    def __init__(self, session: Session, wanted: Collection[Slot]) -> None:
        self._session, self._wanted, self._one = session, wanted, len(wanted) == 1
        self._tables: dict[sa.Table, dict[Slot, list[str]]] = {}
        self._staged: dict[Slot, list[str]] | None = None

    def operation(self, key: str | None) -> Operation | None:
        if self._one:
            return history.operation(self._session, key)
        slot = self._slots.get(key)
        return next(each for each in self.operations(slot) if each.key == key) if slot else None

    def operations(self, slot: Slot) -> list[Operation]:
        return [stored.read(self._session, Operation, text) for text in self._texts(operations, slot)]

    def results_of(self, slot: Slot, recipe_key: str) -> Iterator[Operation]:
        """The operations of a recipe. For one slot, only its own key and the latest versions are searched."""
        if self._one:
            yield from filter(None, [self.operation(recipe_key)])
            found = [
                text for (text,) in self._session.rows(_RECENT, {**named(slot), "mark": f"%{recipe_key}%"})
            ]
        else:
            found = [text for text in self._texts(operations, slot) if recipe_key in text]
        parsed = (stored.read(self._session, Operation, text) for text in dict.fromkeys(found))
        yield from (each for each in parsed if recipe_key in (each.key, each.recipe_key))

    def unpublished_results_of(self, slot: Slot, recipe_key: str) -> Iterator[Operation]:
        """Those that `results_of` passes over for one slot, since they never were its head."""
        rows = (
            self._session.rows(_MENTIONING, {**named(slot), "mark": f"%{recipe_key}%"}) if self._one else []
        )
        for event in (stored.read(self._session, Entry, text).event for (text,) in rows):
            made = event.operation if isinstance(event, Settled) and not event.publication else None
            if made and recipe_key in (made.key, made.recipe_key):
                yield self.operation(made.key) or made

    def offered(self, slot: Slot, offers: Collection[Offer]) -> list[Operation]:
        """The staged results as their branches recorded them, the latest first."""
        if not offers:
            return []
        if self._one or self._staged is None:
            self._staged = defaultdict(list)
            for each, text in rows_of(self._session, _STAGED, journal, self._wanted):
                self._staged[each].append(text)
        texts = [text for text in self._staged[slot] if any(each.key in text for each in offers)]
        events = {each.position: each.event for each in stored.read_all(self._session, Entry, texts)}
        found = (events.get(each.position) for each in sorted(offers, key=lambda each: -each.position))
        return [each.operation for each in found if isinstance(each, Staged)]

    def last_result(self, slot: Slot) -> str:
        """What `SlotState.ran` would say, for a journal in format 1."""
        entries = sorted(
            stored.read_all(self._session, Entry, self._texts(journal, slot)), key=lambda each: each.position
        )
        for event in (each.event for each in reversed(entries)):
            if isinstance(event, Began) or (isinstance(event, Settled) and event.began):
                return result_of(event) if isinstance(event, Settled) else ""
        return ""

    def publications(self, slot: Slot) -> list[Publication]:
        """Oldest first."""
        found = (from_text(Publication, text) for text in self._texts(publications, slot))
        return sorted(found, key=lambda each: each.sequence)

    def revisions(self, slot: Slot) -> list[Revision]:
        return [from_text(Revision, text) for text in self._texts(revisions, slot)]

    def latest(self, inputs: Iterable[Slot]) -> dict[Slot, Publication]:
        """The latest publications of other datasets' slots."""
        if self._one:
            return history.latest(self._session, inputs)
        return {slot: found for slot in inputs if (found := self._latest(slot.dataset).get(slot))}

    def states(self, inputs: Iterable[Slot]) -> dict[Slot, SlotState]:
        """The states of other datasets' slots."""
        if self._one:
            return states_of(self._session, inputs)
        return {slot: found for slot in inputs if (found := self._states(slot.dataset).get(slot))}

    @cached_property
    def _states(self) -> Callable[[str], dict[Slot, SlotState]]:
        return cache(partial(states, self._session))

    @cached_property
    def _latest(self) -> Callable[[str], dict[Slot, Publication]]:
        return cache(partial(history.latest_of_dataset, self._session))

    @cached_property
    def _slots(self) -> dict[str | None, Slot]:
        # An operation that is added between the two readings must not be named and then missed.
        self._tables.pop(operations, None)
        return {key: slot for slot, key in rows_of(self._session, _KEYS, operations, self._wanted)}

    def _texts(self, table: sa.Table, slot: Slot) -> list[str]:
        if self._one or table not in self._tables:
            self._tables[table] = defaultdict(list)
            for each, text in rows_of(self._session, _RECORDS[table], table, self._wanted):
                self._tables[table][each].append(text)
            if table is operations and not self._one:
                stored.lists(self._session).expect(chain.from_iterable(self._tables[table].values()))
        return self._tables[table][slot]
