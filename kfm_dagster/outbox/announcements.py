"""What a journal entry tells the world."""

import uuid

from kfm_dagster.model.delivery import OutboxEntry
from kfm_dagster.model.journal import Sealed, Settled
from kfm_dagster.outbox.public import published_uri
from kfm_dagster.store.store import Store

OUR_EVENTS = ("artifact_published", "artifact_withdrawn", "artifact_relabelled")


def announcements(sealed: Sealed, store: Store) -> list[OutboxEntry]:
    entry, event = sealed.entry, sealed.entry.event
    if not isinstance(event, Settled) or not event.publication or not (event.moved or event.relabelled):
        return []
    new, operation = event.publication, event.operation
    payload = {
        "dataset_id": entry.slot.dataset,
        "partition": entry.slot.partition or None,
        "sequence": new.sequence,
        "version": operation.recipe.version if operation else None,
        "artifact_uri": published_uri(new, store),
        "checksum": new.artifact.checksum if new.artifact else None,
        "outcome": new.outcome.value,
        "care_label": new.protection.label,
        "sovereignty": list(new.protection.sovereignty),
    }
    published, withdrawn, relabelled = OUR_EVENTS
    messages = [(relabelled if not event.moved else published if new.artifact else withdrawn, payload)]
    if event.moved and operation:
        messages += [(each.name, dict(each.payload)) for each in operation.emitted]
    return [
        OutboxEntry(
            outbox_id=str(uuid.uuid5(uuid.NAMESPACE_OID, f"{sealed.hash}/{number}")),
            event_name=name,
            pipeline_id=entry.pipeline,
            dataset_id=entry.slot.dataset,
            partition=entry.slot.partition or None,
            idempotency_key=new.key,
            event_key=operation.event_key if operation else None,
            payload=content,
            timestamp=entry.at,
        )
        for number, (name, content) in enumerate(messages)
    ]
