"""What an erasure reaches: who has some bytes, and what was built from them. Nothing here writes."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cache

from blake3 import blake3

from kfm_dagster.engine.derivations import Derivations, Flows
from kfm_dagster.ledger import journal, maintenance, revisions, slots
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.journal import Began
from kfm_dagster.model.labels import Protection
from kfm_dagster.model.records import Operation, Recipe, Slot
from kfm_dagster.model.rules import versions_by_bytes
from kfm_dagster.model.snapshots import snapshots

# Checksums, by the slot that has them.
Bytes = Mapping[Slot, set[str]]
# For more checksums than this, reading every slot once is cheaper than a search for each.
_SOUGHT_APART = 8
_NO_BYTES = f"blake3:{blake3().hexdigest()}"


@dataclass(frozen=True, slots=True, kw_only=True)
class Erasure:
    """`holders` have the bytes as a result or a snapshot, `heads` publish them, `derived` came from them."""

    checksum: str
    holders: list[Slot]
    heads: list[Slot]
    derived: list[Slot]


class Holdings:
    """The bytes that slots have, or have had."""

    def __init__(self, session: Session, derivations: Derivations) -> None:
        self._session, self.derivations = session, derivations
        self._snapshots: dict[Slot, tuple[set[str], set[str]]] = {}

    def results(self, slot: Slot) -> set[str]:
        return {each.artifact.checksum for each in self.derivations.past(slot).results}

    def _sources(self, slot: Slot) -> tuple[set[str], set[str]]:
        """All its snapshots, and those that it only read beside others."""
        if slot not in self._snapshots:
            events = (each.entry.event for each in journal.entries(self._session, slot, kind="began"))
            made = (*self.derivations.past(slot).results, *events)
            read = [each.recipe.source for each in made if isinstance(each, Operation | Began)]
            on_record = [each.revision for each in revisions.of_slot(self._session, slot)]
            found = {each.checksum for one in (*read, *on_record) for each in snapshots(one)}
            several = (one for one in (*read, *on_record) if len(snapshots(one)) > 1)
            alone = {only[0].checksum for only in map(snapshots, read) if len(only) == 1}
            self._snapshots[slot] = (
                found,
                {each.checksum for one in several for each in snapshots(one)} - alone,
            )
        return self._snapshots[slot]

    def snapshots(self, slot: Slot) -> set[str]:
        return self._sources(slot)[0]

    def among_several(self, slot: Slot) -> set[str]:
        """Snapshots that it only read beside others. Unrelated data may share a lookup table or a .prj."""
        return self._sources(slot)[1] - self.results(slot)

    def behind(self, slot: Slot, checksum: str) -> set[str]:
        """The snapshots that a result was made from."""
        made = (each for each in self.derivations.past(slot).results if each.artifact.checksum == checksum)
        return set[str]().union(*(snapshot_of(each.recipe) for each in made))

    def all(self, slot: Slot) -> set[str]:
        return self.results(slot) | self.snapshots(slot)

    def empty(self, slot: Slot) -> set[str]:
        """Its results and files that hold nothing."""
        made = self.derivations.past(slot).results
        nothing = (
            each for each in made if each.artifact.is_effect or (each.profile and not each.profile.rows)
        )
        return {each.artifact.checksum for each in nothing} | (self.snapshots(slot) & {_NO_BYTES})

    def current(self, slot: Slot) -> set[str]:
        """The head, and a result that waits to replace it, with their snapshots."""
        head = slots.state(self._session, slot).head
        made = self.derivations.past(slot).operations[head.key] if head else None
        return self._since_head(slot) | (
            {made.artifact.checksum, *snapshot_of(made.recipe)} if made else set()
        )

    def _since_head(self, slot: Slot) -> set[str]:
        waiting = slots.state(self._session, slot).undecided
        if waiting is None or waiting.operation.artifact.checksum in versions_by_bytes(
            self.derivations.past(slot).publications
        ):
            return set()
        return {waiting.operation.artifact.checksum, *snapshot_of(waiting.operation.recipe)}

    def holders(self, checksums: Collection[str]) -> dict[str, list[Slot]]:
        if len(checksums) > _SOUGHT_APART:
            possible = maintenance.every_slot(self._session)
        else:
            possible = {slot for each in checksums for slot in maintenance.mentioning(self._session, each)}
        found: dict[str, list[Slot]] = {each: [] for each in checksums}
        for slot in sorted(each for each in possible if each.dataset):
            for checksum in self.all(slot) & found.keys():
                found[checksum].append(slot)
        return found

    def derived(self, roots: Bytes) -> dict[Slot, set[str]]:
        """All that was built from these results and snapshots, at any remove."""
        flows, found = Flows(), dict[Slot, set[str]]()
        for slot, checksums in roots.items():
            for checksum in checksums:
                flows.add(slot, checksum, Protection())
        waiting = {*roots, *self.derivations.readers(roots)}
        while waiting:
            fresh = set()
            for slot in waiting:
                for operation in self._deciding(slot):
                    checksum, own = operation.artifact.checksum, roots.get(slot, set())
                    from_snapshot = checksum not in own and snapshot_of(operation.recipe) & own
                    if from_snapshot or flows.into(self.derivations.sources(operation)):
                        found.setdefault(slot, set()).add(checksum)
                        fresh |= {slot} if flows.add(slot, checksum, Protection()) else set()
            waiting = set(self.derivations.readers(fresh))
        return found

    def _deciding(self, slot: Slot) -> Iterator[Operation]:
        """Bytes that were published again from other inputs count as built from those."""
        past = self.derivations.past(slot)
        published = versions_by_bytes(past.publications)
        yield from (past.operations[each.key] for each in published.values())
        yield from (each for each in past.results if each.artifact.checksum not in published)

    def erasures(self, checksums: Collection[str], derived: Bytes) -> list[Erasure]:
        """What was `derived` is told with the first."""
        holders = self.holders(checksums)
        states = slots.states_of(self._session, (slot for each in holders.values() for slot in each))
        heads = {slot: state.artifact.checksum for slot, state in states.items() if state.artifact}
        return [
            Erasure(
                checksum=checksum,
                holders=found,
                heads=[each for each in found if heads.get(each) == checksum],
                derived=[] if at else sorted(derived),
            )
            for at, (checksum, found) in enumerate(holders.items())
        ]

    def shared(self, reached: Bytes, among: Collection[str]) -> dict[str, list[Slot]]:
        """Those of the checksums that slots have for reasons of their own, with these slots.

        All else that is `reached` is taken to be erased.
        """
        purged = {each.subject for each in slots.controls(self._session).standing if each.action == "purge"}
        erased = set(checksums_in(reached)).difference(among) | purged
        spent = cache(lambda slot: self._only_behind(slot, erased))
        others = {
            checksum: [
                each
                for each in found
                if checksum not in reached.get(each, ()) and checksum not in spent(each)
            ]
            for checksum, found in self.holders(among).items()
        }
        return {checksum: found for checksum, found in others.items() if found}

    def _only_behind(self, slot: Slot, results: Collection[str | None]) -> set[str]:
        """The slot's snapshots from which it has made nothing but these."""
        behind: dict[bool, set[str]] = {True: set(), False: set()}
        for each in self.derivations.past(slot).results:
            behind[each.artifact.checksum in results] |= snapshot_of(each.recipe)
        return behind[True] - behind[False] - self.results(slot)


def snapshot_of(recipe: Recipe) -> set[str]:
    return {each.checksum for each in snapshots(recipe.source)}


def merged(*some: Bytes) -> dict[Slot, set[str]]:
    return {slot: set[str]().union(*(each.get(slot, ()) for each in some)) for one in some for slot in one}


def checksums_in(found: Bytes) -> list[str]:
    return sorted({each for some in found.values() for each in some})
