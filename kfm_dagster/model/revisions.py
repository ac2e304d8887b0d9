"""What makes two source revisions the same. The identifier is stored data."""

from kfm_dagster.model.keys import digest
from kfm_dagster.model.records import Envelope, Revision, Slot


def revision_id(revision: Revision) -> str:
    """Equal for two sightings of one file, and for two envelopes that ask for the same work."""
    parameters = revision.envelope.parameters if revision.envelope else None
    parts = [revision.slot.dataset, revision.slot.partition, revision.uri, revision.revision, parameters]
    return digest(parts).removeprefix("sha256:")[:24]


def of_envelope(slot: Slot, envelope: Envelope) -> Revision:
    return Revision(slot=slot, uri=envelope.source_uri, revision=envelope.version, envelope=envelope)
