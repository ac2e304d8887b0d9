"""What the ledger and the store say of a public head, for the catalogues."""

from contextlib import suppress

from kfm_dagster.ledger import history, slots
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.errors import ArtifactDamaged, LedgerError, MissingExtra
from kfm_dagster.model.records import About, Operation, Slot
from kfm_dagster.outbox.public import public_key, reconcile
from kfm_dagster.provenance.listing import Extent, Listing, union
from kfm_dagster.store.store import Store
from kfm_dagster.store.tables import as_pandas


def listing_of(session: Session, store: Store, slot: Slot, at: float, old: Listing | None) -> Listing | None:
    state = slots.state(session, slot)
    head, about = state.head, state.about or About()
    if not (head and head.artifact and head.sha256 and state.exposes(head)):
        return None
    artifact, key = head.artifact, public_key(slot, head.artifact, store)
    # This may be another run's publication, whose copy is still owed.
    if not store.public.exists(key):
        reconcile(session, store, slot, head.sequence - 1)
        if not store.public.exists(key):
            return None
    operation = operation_of(session, head.key)
    return Listing(
        slot=slot,
        changed_at=at,
        described_at=old.described_at if old and (old.sequence, old.about) == (head.sequence, about) else at,
        sequence=head.sequence,
        at=head.at,
        key=operation.key,
        checksum=artifact.checksum,
        sha256=head.sha256,
        size=artifact.size,
        media_type=store.media_type(artifact),
        public_key=key,
        about=about,
        sovereignty=head.protection.sovereignty,
        extent=old.extent if old and old.checksum == artifact.checksum else _extent(store, operation),
        inputs=tuple(
            {each.slot: each.version for each in operation.recipe.all_inputs if each.version}.items()
        ),
    )


def operation_of(session: Session, key: str | None) -> Operation:
    if operation := history.operation(session, key):
        return operation
    raise LedgerError(f"The ledger has lost operation {key}, which is a public head. See: kfm verify")


def _extent(store: Store, operation: Operation) -> Extent:
    # A table that cannot be read here must not hold up the catalogues, least of all a withdrawal.
    with suppress(ArtifactDamaged, MissingExtra):
        if operation.profile:
            from kfm_dagster.provenance.extent import extent_of

            pieces = map(as_pandas, store.pieces(operation.artifact))
            return union(extent_of(each, operation.recipe.mask) for each in pieces if each is not None)
    return Extent()
