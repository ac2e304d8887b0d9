"""What a journal entry tells the world."""

import uuid
from typing import Any

from kfm_dagster.model.delivery import OutboxEntry
from kfm_dagster.model.journal import Decided, Declared, Entry, Protected, Sealed, Settled
from kfm_dagster.model.records import Slot
from kfm_dagster.model.rules import Rules
from kfm_dagster.model.text import to_data
from kfm_dagster.outbox.public import published_uri
from kfm_dagster.store.store import Store

OUR_EVENTS = ("artifact_published", "artifact_withdrawn", "artifact_relabelled", "governance_changed")


def announcements(sealed: Sealed, store: Store) -> list[OutboxEntry]:
    entry, event = sealed.entry, sealed.entry.event
    if change := governance_change(entry):
        dataset, partition = change["dataset_id"], change["partition"]
        message = OutboxEntry(
            outbox_id=_id(sealed, 0),
            event_name=OUR_EVENTS[-1],
            pipeline_id=entry.pipeline,
            dataset_id=dataset,
            partition=partition,
            idempotency_key=None,
            event_key=None,
            payload=change,
            timestamp=entry.at,
        )
        return [message]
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
    published, withdrawn, relabelled, _ = OUR_EVENTS
    messages = [(relabelled if not event.moved else published if new.artifact else withdrawn, payload)]
    if event.moved and operation:
        messages += [(each.name, dict(each.payload)) for each in operation.emitted]
    return [
        OutboxEntry(
            outbox_id=_id(sealed, number),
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


def governance_change(entry: Entry) -> dict[str, Any] | None:
    """The payload for a change of rules, or of what may be public, that no publication tells of."""
    slot, more = entry.slot, dict[str, Any]()
    match entry.event:
        case Declared(before=Rules() as before, rules=after):
            slot, change = Slot(slot.partition), "rules"
            more = {"before": to_data(before), "after": to_data(after)}
        case Decided(action="takedown" | "lift" as change, target=Slot() as slot):
            pass
        case Decided(action="retire" | "reinstate" | "revoke" as change):
            pass
        case Protected(mark=mark) if mark.spans:
            change, more = "protected", {"sequences": [list(each) for each in mark.spans]}
        case _:
            return None
    return {"dataset_id": slot.dataset, "partition": slot.partition or None, "change": change, **more}


def _id(sealed: Sealed, number: int) -> str:
    return str(uuid.uuid5(uuid.NAMESPACE_OID, f"{sealed.hash}/{number}"))
