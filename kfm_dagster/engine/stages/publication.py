"""Moving a slot's head: the publication, and the user's hook that goes with it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.work import Definition
from kfm_dagster.ledger.session import Session
from kfm_dagster.model import clock
from kfm_dagster.model.journal import Settled
from kfm_dagster.model.labels import Protection
from kfm_dagster.model.records import Operation, Outcome, Publication, Slot
from kfm_dagster.model.state import SlotState, withdraws_past


@dataclass(frozen=True, slots=True)
class Published:
    """What `on_publish` is shown. If a rollback left no head, `checksum` is None and so is `load()`."""

    dataset: str
    partition: str | None
    sequence: int
    checksum: str | None
    load: Callable[[], Any] = field(repr=False)


def publication_event(
    event: Settled,
    slot: Slot,
    state: SlotState,
    operation: Operation | None,
    protection: Protection,
    *,
    sha256: str | None = None,
    areas: str | None = None,
) -> Settled:
    """The event, making `operation` the slot's head. It is public if it is given the bytes' `sha256`."""
    old, artifact = state.latest, operation.artifact if operation else None
    moved = not artifact.same_content(state.artifact) if artifact else state.artifact is not None
    new = Publication(
        slot=slot,
        sequence=state.sequence + 1,
        at=clock.now(),
        outcome=event.outcome,
        key=operation.key if operation else None,
        artifact=artifact,
        previous=old.previous if old and not moved else state.artifact,
        protection=protection,
        public=sha256 is not None,
        mask=operation.recipe.mask if operation else None,
        areas=areas,
        sha256=sha256,
        run_id=event.run.id,
    )
    rolled_back = event.outcome is Outcome.ROLLED_BACK
    return replace(
        event,
        key=new.key,
        recipe=None if operation else event.recipe,
        protection=protection,
        operation=operation,
        publication=new,
        moved=moved,
        relabelled=old is not None and (old.protection, old.public) != (protection, new.public),
        withdraws=old is not None and old.public and (rolled_back or withdraws_past(old, new)),
    )


def run_hook(engine: Engine, session: Session, definition: Definition, event: Settled) -> None:
    """Call `on_publish`, inside the transaction that appended the event."""
    new = event.publication
    if not (definition.on_publish and new and event.moved):
        return
    artifact = new.artifact
    shown = Published(
        new.slot.dataset,
        new.slot.partition or None,
        new.sequence,
        artifact.checksum if artifact else None,
        lambda: engine.load(artifact) if artifact else None,
    )
    with session.lent() as connection:
        definition.on_publish(connection, shown)
