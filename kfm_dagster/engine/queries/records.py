"""The records that operators and other tools read: audits, exports, revisions and the outbox."""

from collections.abc import Collection

from kfm_dagster.engine.core import Engine
from kfm_dagster.ledger import attempts, dead_letters, journal, outbox, revisions
from kfm_dagster.ledger.dead_letters import DeadLetter
from kfm_dagster.ledger.outbox import Queue as Queue
from kfm_dagster.ledger.outbox import Row as Row
from kfm_dagster.ledger.revisions import OnRecord as OnRecord
from kfm_dagster.provenance import records
from kfm_dagster.provenance.records import Record
from kfm_dagster.sources.order import natural
from kfm_dagster.telemetry.energy import Factors


def audit(engine: Engine, dataset: str | None) -> list[Record]:
    with engine.session() as session:
        return records.audit_records(journal.entries(session), dataset)


def exported(engine: Engine, what: str) -> Record | list[Record]:
    with engine.session() as session:
        match what:
            case "keys":
                return records.key_snapshot(journal.entries(session, kind="settled"), engine.store.uri)
            case "telemetry":
                return list(records.telemetry_records(attempts.since(session), Factors.from_environment()))
            case "audit":
                return records.audit_records(journal.entries(session))
            case _:
                return records.replay_records(journal.entries(session, kind="settled"))


def on_record(engine: Engine, dataset: str | None) -> tuple[list[OnRecord], list[DeadLetter]]:
    """The revisions in order, and without a dataset, the queue messages that could not be used."""
    with engine.session() as session:
        found, dead = (
            revisions.of_dataset(session, dataset),
            [] if dataset else dead_letters.messages(session),
        )
    return sorted(
        found, key=lambda each: (each.revision.slot, natural(each.revision.revision), each.id)
    ), dead


def outbox_queues(engine: Engine, sink: str | None = None) -> list[Queue]:
    """What is undelivered, by sink and slot."""
    with engine.session() as session:
        return [each for each in outbox.queues(session) if sink in (None, each.sink)]


def outbox_rows(engine: Engine, statuses: Collection[str], sink: str | None) -> list[Row]:
    with engine.session() as session:
        return list(outbox.rows(session, statuses, sink))
