"""Whether `public/data/` holds exactly the copies that the ledger allows."""

from collections import defaultdict
from collections.abc import Iterator

from kfm_dagster.engine.maintenance import removals
from kfm_dagster.engine.maintenance.faults import REPAIR, Fault
from kfm_dagster.engine.maintenance.faults.ledger import Reading
from kfm_dagster.ledger import history, maintenance, slots
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.errors import ArtifactDamaged
from kfm_dagster.model.records import Artifact, Slot
from kfm_dagster.outbox.public import allowed, copies_locked, copies_of, is_copy, public_folder, reconcile
from kfm_dagster.outbox.receivers import PUBLIC_COPIES
from kfm_dagster.store.spool import chunks_of, verified
from kfm_dagster.store.store import Store


class Copies:
    def __init__(self, session: Session, store: Store, *, deep: bool) -> None:
        self._session, self._store, self._deep = session, store, deep
        self._folders: dict[str, dict[str, int]] = defaultdict(dict)
        for blob in store.public.list("data/"):
            self._folders["/".join(blob.key.split("/")[:3]) + "/"][blob.key] = blob.size

    def check(self, reading: Reading) -> list[Fault]:
        slot, wanted = reading.slot, copies_of(self._store, reading.state, reading.publications)
        if not self._problems(slot, self._folders[public_folder(slot)], wanted):
            return []
        with copies_locked(self._session, slot):
            problems = self._problems(slot, self._listed(slot))
            if any(each == slot for each, _ in maintenance.pending(self._session, PUBLIC_COPIES)):
                return []
        return [Fault("public", slot, problem, REPAIR) for problem in problems.values()]

    def repair(self, slot: Slot, *, add: bool = True, foreign: bool = False) -> None:
        """Only with `foreign` does it remove files that are no copies of ours."""
        if self._problems(slot, self._folders[public_folder(slot)]):
            with copies_locked(self._session, slot):
                for key in self._problems(slot, self._listed(slot)):
                    if foreign or is_copy(key):
                        self._store.public.delete(key)
            if add:
                reconcile(self._session, self._store, slot)

    def stray_faults(self) -> Iterator[Fault]:
        for key in self._strays():
            yield Fault("public", None, f"The public file {key} belongs to no slot in the ledger.", REPAIR)

    def remove_strays(self, *, foreign: bool = False) -> None:
        for key in (each for each in self._strays() if foreign or is_copy(each)):
            self._store.public.delete(key)

    def _strays(self) -> list[str]:
        # The files were listed first, and a slot is in the ledger before it has any.
        known = {public_folder(slot) for slot in maintenance.every_slot(self._session) if slot.dataset}
        return [key for folder, files in self._folders.items() if folder not in known for key in files]

    def _listed(self, slot: Slot) -> dict[str, int]:
        return {blob.key: blob.size for blob in self._store.public.list(public_folder(slot))}

    def _problems(
        self, slot: Slot, sizes: dict[str, int], wanted: dict[str, Artifact] | None = None
    ) -> dict[str, str]:
        """Without `wanted`, the ledger is asked now."""
        wanted = allowed(self._session, self._store, slot) if wanted is None else wanted
        found = {key: f"The file {key} may not be public." for key in sizes if key not in wanted}
        for key, artifact in wanted.items():
            if key not in sizes:
                if self._owed(slot, artifact):
                    found[key] = f"The public copy {key} is missing."
            elif sizes[key] != artifact.size or (self._deep and not self._matches(key, artifact)):
                found[key] = f"The public copy {key} does not match its checksum."
        return found

    def _owed(self, slot: Slot, artifact: Artifact) -> bool:
        """An old version that gc removed is owed no copy. Missing bytes are a fault of their own."""
        head = slots.state(self._session, slot).artifact
        retired = not artifact.same_content(head) and removals.was_removed(
            self._store, artifact.checksum, history.of_slot(self._session, slot)
        )
        return not retired and self._store.intact(artifact)

    def _matches(self, key: str, artifact: Artifact) -> bool:
        try:
            for _ in verified(chunks_of(self._store.public.open(key)), artifact):
                pass
        except (FileNotFoundError, ArtifactDamaged):
            return False
        return True
