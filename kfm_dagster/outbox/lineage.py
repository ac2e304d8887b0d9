"""Delivering the journal as OpenLineage events: to the configured transport, or else to a file."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kfm_dagster.ledger import history
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.journal import Began, Entry, Sealed, Settled
from kfm_dagster.outbox import receipts
from kfm_dagster.outbox.sinks.json_lines import append_lines
from kfm_dagster.provenance.openlineage import Json, head_key, run_events
from kfm_dagster.store.store import Store

# Events that a killed process wrote, but did not mark as sent, are looked for in this much of the file.
_RECENT_BYTES = 1 << 18


@dataclass(frozen=True)
class Lineage:
    home: Path
    isolated: bool = False
    name = "openlineage"

    @property
    def _local(self) -> bool:
        """Whether none of the client's settings is there. Asking the client would mean importing it."""
        named = any(name.startswith("OPENLINEAGE__") for name in os.environ)
        files = ("openlineage.yml", os.path.expanduser("~/.openlineage/openlineage.yml"))  # noqa: PTH111
        given = os.environ.get("OPENLINEAGE_URL") or os.environ.get("OPENLINEAGE_CONFIG")
        return self.isolated or not (named or given or any(map(os.path.isfile, files)))

    def wants(self, entry: Entry) -> bool:
        disabled = os.environ.get("OPENLINEAGE_DISABLED", "").strip().lower() == "true"
        return isinstance(entry.event, Began | Settled) and (self.isolated or not disabled)

    def follow(self, entries: Sequence[Sealed], session: Session, store: Store) -> None:
        events = [
            event for each in entries if self.wants(each.entry) for event in _events(each.entry, session)
        ]
        if events and self._local:
            _append(self.home / "openlineage.jsonl", events)
        elif events:
            from kfm_dagster.outbox.lineage_client import send

            send(events)
            for slot, last in {each.entry.slot: each.hash for each in entries}.items():
                receipts.keep(store, self.name, slot, last)


def _events(entry: Entry, session: Session) -> list[Json]:
    event, head = entry.event, None
    if isinstance(event, Settled) and (key := head_key(event)):
        head = event.operation or history.operation(session, key)
    return run_events(entry, head, os.environ.get("OPENLINEAGE_NAMESPACE") or "kfm")


def _append(path: Path, events: Sequence[Json]) -> None:
    lines = [json.dumps(each).encode() + b"\n" for each in events]
    recent = b""
    with suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - sum(map(len, lines)) - _RECENT_BYTES))
        recent = file.read()
    append_lines(path, b"".join(line for line in lines if line not in recent), b'{"eventType":')
