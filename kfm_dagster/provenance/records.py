"""The records that KFM's other tools read, as JSON data. Each has a schema in `kfm_dagster/schemas`."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from typing import Any
from urllib.parse import quote

from kfm_dagster.governance.rules import differences
from kfm_dagster.model.attempt import Attempt
from kfm_dagster.model.journal import Decided, Declared, Entry, Sealed, Settled, Staged
from kfm_dagster.model.records import Artifact, Outcome, Slot
from kfm_dagster.model.rules import Rules
from kfm_dagster.model.text import to_data
from kfm_dagster.telemetry.energy import Factors

Record = dict[str, Any]

STORE_VERSION = "1"
_REFUSALS = {Outcome.HELD: "held", Outcome.REJECTED: "rejected"}


def governance_ref(dataset: str | None) -> str:
    """Names a dataset's governance events, so that any record can be joined to them."""
    return f"urn:kfm:audit:{quote(dataset, safe='') if dataset else '*'}"


def key_record(entry: Entry, uri: Callable[[Artifact], str]) -> Record | None:
    """What is known of an operation when the entry accepts it."""
    event = entry.event
    if not isinstance(event, Settled) or event.operation is None:
        return None
    operation, recipe = event.operation, event.operation.recipe
    return {
        "pipeline_id": entry.pipeline,
        "idempotency_key": operation.key,
        "event_key": operation.event_key,
        "dataset_id": entry.slot.dataset,
        "partition": entry.slot.partition or None,
        "version": recipe.version,
        "source_uri": recipe.source_uri or None,
        "artifact_checksum": operation.artifact.checksum,
        "artifact_uri": uri(operation.artifact),
        "care_label": event.protection.label,
        "replay_safe": operation.is_repeatable,
        "replayed": False,
        "timestamp": operation.at.isoformat(),
        "governance_ref": governance_ref(entry.slot.dataset),
    }


def key_snapshot(journal: Iterable[Sealed], uri: Callable[[Artifact], str]) -> Record:
    """Every key, with its latest label and what its latest replay showed."""
    keys: dict[str | None, Record] = {}
    for sealed in journal:
        event = sealed.entry.event
        if record := key_record(sealed.entry, uri):
            known = keys.setdefault(record["idempotency_key"], record)
            known["care_label"] = record["care_label"]
        if isinstance(event, Settled) and event.replay and event.key in keys:
            keys[event.key] |= {"replayed": True, "replay_safe": not event.replay.divergences}
    return {"idempotency_store_version": STORE_VERSION, "keys": list(keys.values())}


def telemetry_records(attempts: Iterable[Attempt], factors: Factors) -> Iterator[Record]:
    """One for each attempt, which must come in the order in which they ended."""
    hits: Counter[str | None] = Counter()
    for attempt in attempts:
        duplicate = attempt.outcome is Outcome.DUPLICATE
        hits[attempt.key] += attempt.outcome.ok and not attempt.body_ran
        yield {
            "pipeline_id": attempt.pipeline,
            "event_id": attempt.event_id,
            "idempotency_key": attempt.key,
            "event_key": attempt.event_key,
            "dataset_id": attempt.slot.dataset,
            "partition": attempt.slot.partition or None,
            "attempt_id": attempt.id,
            "run_id": attempt.run_id,
            "idempotency_hits": hits[attempt.key],
            "duplicate_detected": duplicate,
            "action": "noop" if duplicate else attempt.outcome.value,
            "replay_triggered": attempt.replay,
            "replay_source": "ledger" if attempt.replay else None,
            "output_checksum": attempt.checksum,
            "care_label": attempt.protection.label,
            "seconds": attempt.seconds,
            "cpu_seconds": attempt.cpu_seconds,
            "energy_wh": factors.energy_wh(attempt.cpu_seconds),
            "co2_g": factors.co2_g(attempt.cpu_seconds),
            "estimate": {"cpu_watts": factors.cpu_watts, "co2_g_per_kwh": factors.co2_g_per_kwh},
            "timestamp": attempt.at.isoformat(),
            "governance_ref": governance_ref(attempt.slot.dataset),
        }


def replay_records(journal: Iterable[Sealed]) -> list[Record]:
    """Every replay that came to a comparison, oldest first."""
    return _by_time(filter(None, map(_replay_record, journal)))


def _by_time(records: Iterable[Record]) -> list[Record]:
    return sorted(records, key=lambda record: datetime.fromisoformat(record["timestamp"]))


def _replay_record(sealed: Sealed) -> Record | None:
    entry, event = sealed.entry, sealed.entry.event
    if not isinstance(event, Settled) or event.replay is None:
        return None
    replay = event.replay
    return {
        "replay_id": event.attempt,
        "dataset_id": entry.slot.dataset,
        "partition": entry.slot.partition or None,
        "original_idempotency_key": event.key,
        "reason": replay.reason,
        "original_checksum": replay.original_checksum,
        "replay_checksum": replay.replay_checksum,
        "checksum_match": replay.original_checksum == replay.replay_checksum,
        "divergences": list(replay.divergences),
        "notes": list(replay.notes),
        "care_label_changed": replay.care_label_changed,
        "timestamp": entry.at.isoformat(),
    }


def audit_records(journal: Iterable[Sealed], dataset: str | None = None) -> list[Record]:
    """The governance events, oldest first. A dataset's include those that concern all datasets."""
    found = filter(None, map(_audit_record, journal))
    return _by_time(each for each in found if dataset is None or each["dataset_id"] in (None, dataset))


def _audit_record(sealed: Sealed) -> Record | None:
    entry, event = sealed.entry, sealed.entry.event
    slot, more = entry.slot if entry.slot.dataset else Slot(entry.slot.partition), dict[str, Any]()
    dataset: str | None = slot.dataset
    match event:
        # A purge is listed from each slot that had the bytes, rather than once more from the controls.
        case Decided(action="purge" | "unpurge") if not dataset:
            return None
        case Decided():
            slot = event.target or slot if event.action in ("takedown", "lift", "sign") else slot
            dataset = event.subject if event.action in ("freeze", "unfreeze") else slot.dataset or None
            reason = event.reason
            action: str = event.action
            who, subject, label, until = event.who, event.subject, event.label, event.until
        case Declared(before=Rules() as before):
            action, who, subject, label, until = "rules", event.run.actor, None, event.rules.label, None
            reason = f"It changed {' and '.join(differences(before, event.rules))}."
            more = {"before": to_data(before), "after": to_data(event.rules)}
        case Staged(offered=True, operation=made):
            action, who, reason, subject, label, until = (
                "stage",
                event.who,
                event.reason,
                made.branch,
                None,
                None,
            )
            more = {"idempotency_key": made.key, "artifact_checksum": made.artifact.checksum}
        case Settled() if event.relabelled or event.outcome in _REFUSALS:
            result = event.waiting.operation if event.waiting else event.operation
            action = _REFUSALS.get(event.outcome, "relabelled")
            who, reason = event.run.actor, event.reason
            subject, label, until = result.artifact.checksum if result else None, event.protection.label, None
            # A head that is taken away stops being public, which its own decision has said already.
            if event.publication and not event.publication.artifact:
                return None
        case _:
            return None
    return {
        "audit_id": sealed.hash,
        "action": action,
        "pipeline_id": entry.pipeline if entry.slot.dataset else None,
        "dataset_id": dataset,
        "partition": slot.partition or None,
        "who": who,
        "reason": reason,
        "subject": subject,
        "care_label": label,
        "until": until.isoformat() if until else None,
        "timestamp": entry.at.isoformat(),
        "governance_ref": governance_ref(dataset),
        **more,
    }
