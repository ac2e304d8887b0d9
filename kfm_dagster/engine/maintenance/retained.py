"""Which stored bytes must stay. It can be asked again cheaply, about only what has changed."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from datetime import datetime
from itertools import pairwise

from kfm_dagster.engine import op_outputs
from kfm_dagster.engine.admin import rollback_plan
from kfm_dagster.engine.previous import is_used_by
from kfm_dagster.ledger import journal, maintenance, slots
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.errors import NotPublished, Refused
from kfm_dagster.model.journal import Settled, Staged
from kfm_dagster.model.records import Artifact, Operation, Outcome, Publication, Recipe, Revision, Slot
from kfm_dagster.model.snapshots import snapshots
from kfm_dagster.model.state import SlotState
from kfm_dagster.model.text import from_text
from kfm_dagster.store.blobs import Blob
from kfm_dagster.store.store import Store


class Retained:
    """With `keep_versions` None, every version is needed. Whatever was in use since `since` is, too."""

    def __init__(self, session: Session, store: Store, since: datetime, keep_versions: int | None) -> None:
        self._session, self._store, self._since, self._keep = session, store, since, keep_versions
        self._tips: dict[Slot, int] = {}
        self._revisions: set[str] = set()
        self._outputs: set[Blob] = set()
        self.needed: set[str] = set()
        self.purged: set[str | None] = set()
        # What the ledger knows, needed or not: versions with their snapshots, rejected and staged results.
        self.versions: dict[str, set[Slot]] = defaultdict(set)
        self.rejected: set[str] = set()
        self.staged: set[str] = set()
        # Each slot's versions, the operations of each dataset's heads, and the incremental datasets.
        self._published: dict[Slot, list[Publication]] = {}
        self._heads: dict[str, dict[Slot, Operation]] = defaultdict(dict)
        self._incremental: set[str] = set()

    def update(self, expired_outputs: Collection[str] = ()) -> None:
        """Add what has come to be needed. Nothing is taken off, so a stale answer only keeps more."""
        tips = maintenance.tips(self._session)
        moved = [slot for slot, position in tips.items() if slot.dataset and self._tips.get(slot) != position]
        for slot in moved:
            self._tips[slot] = tips[slot]
            self._add_slot(slot)
        if moved:
            self.needed.update(each.artifact.checksum for each in self._backlog() if each.artifact)
        # Any revision on record is chosen once the greater ones are withdrawn.
        for text in set(maintenance.revisions_in_force(self._session)) - self._revisions:
            self._revisions.add(text)
            self.needed.update(each.checksum for each in snapshots(from_text(Revision, text)))
        for blob in self._store.private.list(op_outputs.PREFIX):
            if blob.key not in expired_outputs and (
                blob not in self._outputs or blob.modified >= self._since
            ):
                self._outputs.add(blob)
                with suppress(FileNotFoundError):
                    self.needed.add(from_text(Artifact, self._store.private.read(blob.key)).checksum)
        standing = slots.controls(self._session).standing
        self.purged = {each.subject for each in standing if each.action == "purge"}

    def _add_slot(self, slot: Slot) -> None:
        state, publications = SlotState(), []
        operations: dict[str | None, Operation] = {}
        for sealed in journal.entries(self._session, slot):
            state, event = state.after(sealed), sealed.entry.event
            if isinstance(event, Staged) and event.offered:
                self.staged.add(event.operation.artifact.checksum)
                if sealed.entry.at >= self._since:
                    self.needed.add(event.operation.artifact.checksum)
            if isinstance(event, Settled):
                if event.operation:
                    operations.setdefault(event.operation.key, event.operation)
                if event.publication:
                    publications.append(event.publication)
                if event.waiting:
                    self.rejected.add(event.waiting.operation.artifact.checksum)
                    if sealed.entry.at >= self._since:
                        self.needed.update(_made_from(event.waiting.operation))
        for operation in operations.values():
            for checksum in _made_from(operation):
                self.versions[checksum].add(slot)
        kept = operations if self._keep is None else self._kept(slot, publications, self._keep)
        for key in {*kept, state.running.key if state.running else None} & operations.keys():
            self.needed.update(_made_from(operations[key]))
        if self._keep is not None:
            self._published[slot] = publications
            if state.head:
                self._heads[slot.dataset][slot] = head = operations[state.head.key]
                if is_used_by(head):
                    self._incremental.add(slot.dataset)
        if state.running:
            self.needed.update(_read_by(state.running.recipe))
        if state.waiting and state.waiting.outcome is Outcome.HELD:
            self.needed.update(_made_from(state.waiting.operation))

    def _backlog(self) -> Iterator[Publication]:
        """The versions that an incremental dataset, or one on the way to it, has yet to be given."""
        takers, waiting = set(self._incremental), list(self._incremental)
        while waiting:
            heads = self._heads[waiting.pop()].values()
            had: dict[Slot, int] = {}
            for read in (each for head in heads for each in head.recipe.inputs if each.argument):
                had[read.slot] = min(read.sequence, had.get(read.slot, read.sequence))
            upstream = {each.dataset for each in had}
            began = min((each.at for each in heads), default=None)
            for slot, publications in self._published.items():
                if slot in had:
                    yield from publications[had[slot] :]
                elif began and slot.dataset in upstream:
                    # A partition that has come since, and that no head has read.
                    yield from (each for each in publications if each.at >= began)
            waiting += upstream - takers
            takers |= upstream

    def _kept(self, slot: Slot, publications: list[Publication], count: int) -> set[str | None]:
        newest: dict[str, str | None] = {}
        for each in reversed(publications):
            if each.artifact and len(newest) < count:
                newest.setdefault(each.artifact.checksum, each.key)
        recent = (old.key for old, new in pairwise(publications) if new.at >= self._since)
        kept = {*newest.values(), *recent}
        with suppress(NotPublished, Refused):
            target = rollback_plan.of_slot(self._session, slot, None).moves[slot].target
            kept.add(target.key if target else None)
        return kept


def _made_from(operation: Operation) -> Iterator[str]:
    yield operation.artifact.checksum
    yield from _read_by(operation.recipe)


def _read_by(recipe: Recipe) -> Iterator[str]:
    yield from (each.checksum for each in snapshots(recipe.source))
    yield from (each.artifact.checksum for each in recipe.all_inputs if each.artifact)
