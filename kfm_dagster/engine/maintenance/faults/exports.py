"""Whether the audit and replay records that a slot's journal gives fit their schemas."""

from collections.abc import Iterator

from kfm_dagster.engine.maintenance.faults import Fault
from kfm_dagster.engine.maintenance.faults.ledger import Reading
from kfm_dagster.provenance import json_schemas
from kfm_dagster.provenance.json_schemas import InvalidDocument
from kfm_dagster.provenance.records import audit_records, replay_records

_REPAIR = "The journal is sound, so use a release of kfm_dagster that is as new as the one that wrote it."


def invalid_records(reading: Reading) -> Iterator[Fault]:
    for schema, records in (("audit", audit_records), ("replay", replay_records)):
        for record in records(reading.entries):
            try:
                json_schemas.check(schema, record)
            except InvalidDocument as error:
                problem = f"The {schema} record of {record['timestamp']} is not valid: {error}."
                yield Fault("schema", reading.slot if reading.slot.dataset else None, problem, _REPAIR)
