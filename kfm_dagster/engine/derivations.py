"""What was built from what, in any version, as the journal has it."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from kfm_dagster.ledger import journal, maintenance
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.journal import Settled, Staged
from kfm_dagster.model.labels import Protection, combined
from kfm_dagster.model.records import Operation, Publication, Slot

# Some bytes, as one slot's.
Version = tuple[Slot, str]
# For more slots of a dataset than this, one search for all its readers is cheaper.
_SOUGHT_APART = 4


@dataclass(slots=True)
class Past:
    """All that a slot has made. `operations` include those that were held or rejected, the latest last.

    `results` include the staged ones too.
    """

    publications: list[Publication] = field(default_factory=list)
    operations: dict[str | None, Operation] = field(default_factory=dict)
    results: list[Operation] = field(default_factory=list)
    runs: set[str] = field(default_factory=set)

    def add(self, event: Settled | Staged) -> Operation | None:
        """Gives the event's result, if it has one."""
        if isinstance(event, Staged):
            self.results.append(event.operation)
            return event.operation
        self.publications += [event.publication] if event.publication else []
        self.runs |= {event.run.id} if event.run.id else set()
        if operation := event.waiting.operation if event.waiting else event.operation:
            self.results.append(operation)
            if event.operation or operation.key not in self.operations:
                self.operations[operation.key] = operation
        return operation


class Derivations:
    """`beyond` gives, for a dataset, those that assets on other IO managers build from it today."""

    def __init__(self, session: Session, beyond: Mapping[str, Collection[str]]) -> None:
        self._session, self._beyond = session, beyond
        self._pasts: dict[Slot, Past] = {}
        self._readers: dict[Slot, set[Slot]] = defaultdict(set)
        self._sought: dict[str, set[Slot]] = defaultdict(set)
        self._whole: set[str] = set()

    def past(self, slot: Slot) -> Past:
        self.expect([slot])
        return self._pasts[slot]

    def expect(self, wanted: Iterable[Slot]) -> None:
        """Read the pasts of these slots together."""
        new = {slot: Past() for slot in wanted if slot not in self._pasts}
        for slot, event in journal.results_of(self._session, new):
            if operation := new[slot].add(event):
                for read in operation.recipe.all_inputs:
                    for each in (read.slot, *read.behind):
                        self._readers[each].add(slot)
        self._pasts |= new

    def readers(self, read: Collection[Slot]) -> list[Slot]:
        """The slots with any result that may have been built from one of these."""
        for slot in read:
            self._seek(slot)
        found = {each for slot in read for name in (slot, Slot(slot.dataset)) for each in self._readers[name]}
        return sorted(found)

    def _seek(self, slot: Slot) -> None:
        sought = self._sought[slot.dataset]
        if slot.dataset in self._whole or slot in sought:
            return
        for dataset in () if sought else self._beyond.get(slot.dataset, ()):
            named = maintenance.reading(self._session, Slot(dataset), whole_dataset=True)
            self._readers[Slot(slot.dataset)] |= {each for each in named if each.dataset == dataset}
        sought.add(slot)
        if whole := len(sought) > _SOUGHT_APART:
            self._whole.add(slot.dataset)
        self.expect(maintenance.reading(self._session, slot, whole_dataset=whole))

    def sources(self, operation: Operation) -> Iterator[Version | str]:
        """What a result was built from: versions, and datasets of which any version may have been read."""
        for read in operation.recipe.all_inputs:
            if read.artifact:
                yield read.slot, read.artifact.checksum
            yield from (each.dataset for each in read.behind)
        if any(not read.artifact and not read.behind for read in operation.recipe.all_inputs):
            dataset = operation.recipe.slot.dataset
            yield from (name for name, reached in self._beyond.items() if dataset in reached)


class Flows:
    """The protection that versions pass on to what was built from them."""

    def __init__(self) -> None:
        self._of: dict[Version | str, Protection] = {}

    def add(self, slot: Slot, checksum: str, protection: Protection) -> bool:
        """Whether that is news."""
        known = self._of.get((slot, checksum))
        for name in ((slot, checksum), slot.dataset):
            self._of[name] = combined([self._of.get(name, protection), protection])
        return known != self._of[slot, checksum]

    def into(self, sources: Iterator[Version | str]) -> Protection | None:
        found = [self._of[each] for each in sources if each in self._of]
        return combined(found) if found else None
