"""The keys of all that was published, kept where other systems look them up."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from kfm_dagster.ledger import outbox, slots
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.journal import Entry, Sealed, Settled
from kfm_dagster.model.labels import combined, strictest
from kfm_dagster.model.records import Publication
from kfm_dagster.model.state import SlotState
from kfm_dagster.outbox.sinks.key_tables import KeyTable
from kfm_dagster.outbox.sinks.secret import Secret, reveal
from kfm_dagster.provenance.records import Record, key_record
from kfm_dagster.store.store import Store

_KEY = re.compile(r"(?:sha256:)?([0-9a-f]{64})")
_PART = r"/(?!\.\.?(?:/|$))[^/@?#\s]+"
_URL = re.compile(
    r"dynamodb://[\w.-]{3,255}"
    # A collection may lie under a document, so its path has an odd number of parts.
    rf"|firestore://[\w.-]+{_PART}(?:{_PART}{_PART})*"
    rf"|s3://[\w.-]+(?:{_PART})*",
    re.ASCII,
)


class KeyRegistry:
    """Writes each published result's key record once, under its operation key and its event key.

    `url` is `dynamodb://TABLE`, `firestore://PROJECT/COLLECTION` or `s3://BUCKET/PREFIX`, and may be an
    EnvVar. `client` is boto3's or Google's, by default the usual one.
    """

    def __init__(self, url: Secret, *, client: Any = None, name: str = "key_registry") -> None:
        self._url, self._client, self.name = url, client, name
        if not hasattr(url, "get_value"):
            self.address()

    def seen(self, key: str) -> Record | None:
        """The key's record if it was once published, or else None. The version may be gone since."""
        found = _KEY.fullmatch(key.strip().lower())
        return self._table.get(f"sha256:{found[1]}") if found else None

    def address(self) -> str:
        url = reveal(self._url, "The key registry's URL").rstrip("/")
        if not _URL.fullmatch(url):
            # The URL is not quoted, since it may hold a credential.
            raise UsageError(
                f"The URL of the sink {self.name} must be dynamodb://TABLE, firestore://PROJECT/COLLECTION "
                "or s3://BUCKET/PREFIX, with no credentials."
            )
        return url

    def refuse_public_place(self, store: Store) -> None:
        if f"{self.address()}/".startswith(store.public.url("")):
            raise UsageError(
                f"The sink {self.name} lies inside the public place {store.public.url('')}, and key records "
                "name private data. Give it a bucket or prefix apart from that."
            )

    def wants(self, entry: Entry) -> bool:
        return _published(entry) is not None

    def follow(self, entries: Sequence[Sealed], session: Session, store: Store) -> None:
        self.refuse_public_place(store)
        # History may be queued after newer entries, and the first record under a key stays.
        ordered = sorted({(each.entry.slot, each.entry.position): each.entry for each in entries}.items())
        states, written = slots.states_of(session, (slot for (slot, _), _ in ordered)), set[str]()
        for (slot, _), entry in ordered:
            if (publication := _published(entry)) and (whole := key_record(entry, store.uri)):
                record = _as_shown(whole, publication, states[slot])
                # So whoever finds the event key's record finds that of its operation too.
                for key in (record["idempotency_key"], record["event_key"]):
                    if key not in written:
                        self._table.add(key, record)
                        written.add(key)
        outbox.note_delivered(session, self.name, [place for place, _ in ordered])

    @cached_property
    def _table(self) -> KeyTable:
        scheme, _, rest = self.address().partition("://")
        first, _, path = rest.partition("/")
        if scheme == "dynamodb":
            from kfm_dagster.outbox.sinks.key_tables.dynamodb import DynamoTable

            return DynamoTable(first, self._client)
        if scheme == "firestore":
            from kfm_dagster.outbox.sinks.key_tables.firestore import FirestoreTable

            return FirestoreTable(first, path, self._client)
        from kfm_dagster.outbox.sinks.key_tables.s3 import S3Table

        return S3Table(first, path, self._client)


def _published(entry: Entry) -> Publication | None:
    """A result that is only held, rejected or staged was never published."""
    event = entry.event
    return event.publication if isinstance(event, Settled) and event.operation else None


def _as_shown(record: Record, publication: Publication, state: SlotState) -> Record:
    """Of protected data it shows no more than an announcement, by the protection that stands today."""
    own = combined([publication.protection, state.marked(publication.sequence, publication.artifact)])
    latest = state.latest or publication
    now = combined([own, latest.protection])
    masked = publication.mask or latest.mask
    purged = state.decisions("purge", record["artifact_checksum"])
    withheld = now.guarded or now.areas or now.takedowns or masked or purged
    label = strictest(record["care_label"], own.label)
    return record | {
        "care_label": label and label.value,
        "source_uri": None if withheld else record["source_uri"],
    }
