"""Whether the store has the bytes that the ledger names, and none that were purged."""

from collections.abc import Iterator

from kfm_dagster.engine.maintenance import removals
from kfm_dagster.engine.maintenance.faults import REPAIR, Fault
from kfm_dagster.engine.maintenance.faults.ledger import Reading
from kfm_dagster.ledger import maintenance, slots
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.records import Artifact, Outcome
from kfm_dagster.model.snapshots import snapshots
from kfm_dagster.outbox.receivers import PUBLIC_COPIES
from kfm_dagster.store.store import Store


class Artifacts:
    def __init__(self, session: Session, store: Store, *, deep: bool) -> None:
        self._session, self._store, self._deep = session, store, deep
        self._intact: set[str] = set()

    def check(self, reading: Reading) -> Iterator[Fault]:
        slot = reading.slot
        for artifact, what, repair in self._named(reading):
            if artifact.checksum in self._intact or self._store.intact(artifact, deep=self._deep):
                self._intact.add(artifact.checksum)
            elif self._store.exists(artifact):
                if not self._store.intact(artifact, deep=True):
                    yield Fault("artifact", slot, f"{what}, {artifact.checksum}, is damaged.", repair)
            elif not self._excused(reading, artifact):
                yield Fault("artifact", slot, f"{what}, {artifact.checksum}, is missing.", repair)
        yield from self._purged_but_present(reading)

    def _named(self, reading: Reading) -> list[tuple[Artifact, str, str]]:
        """Each artifact once, with what it is to the slot and how to get it back."""
        slot, state = reading.slot, reading.state
        run_again = slot.command("materialize")
        found: dict[str, tuple[Artifact, str, str]] = {}

        def add(artifact: Artifact | None, what: str, repair: str = "") -> None:
            if artifact:
                repair = repair or (
                    f"Put {self._store.uri(artifact)} back from a backup, or give it up: "
                    f"{slot.command('purge')} --checksum {artifact.checksum} --only --no-source "
                    "--reason REASON"
                )
                found.setdefault(artifact.checksum, (artifact, what, repair))

        add(state.artifact, "The published version", run_again)
        if state.waiting and state.waiting.outcome is Outcome.HELD:
            add(state.waiting.operation.artifact, "The held result", run_again)
        for each in reversed(reading.publications if self._deep else reading.publications[-1:]):
            add(each.artifact, f"Version {each.sequence}")
            source = reading.operations[each.key].recipe.source if each.key else None
            for snapshot in snapshots(source):
                add(snapshot, f"The source snapshot of version {each.sequence}")
        return list(found.values())

    def _excused(self, reading: Reading, artifact: Artifact) -> bool:
        state = slots.state(self._session, reading.slot)
        if state.position != reading.state.position and not artifact.same_content(state.artifact):
            # The slot has moved on since it was read, and a purge or gc may have followed.
            return True
        if artifact.same_content(state.artifact):
            return self._store.exists(artifact)
        checksum = artifact.checksum
        return checksum in reading.purged or removals.was_removed(self._store, checksum, reading.publications)

    def _purged_but_present(self, reading: Reading) -> Iterator[Fault]:
        for decision in reading.state.standing:
            if decision.action == "purge" and decision.subject:
                # In this order, an erasure or a lifting that is under way raises no alarm.
                owed = any(
                    slot == reading.slot for slot, _ in maintenance.pending(self._session, PUBLIC_COPIES)
                )
                if (
                    not owed
                    and self._store.exists(Artifact(decision.subject, 0, ""))
                    and slots.state(self._session, reading.slot).decisions("purge", decision.subject)
                ):
                    problem = f"{decision.subject} was purged, but is in the store."
                    yield Fault("purge", reading.slot, problem, REPAIR)


def erase_purged(session: Session, store: Store) -> None:
    with session.transaction():
        for decision in slots.controls(session).standing:
            if decision.action == "purge" and decision.subject:
                store.erase(decision.subject)
