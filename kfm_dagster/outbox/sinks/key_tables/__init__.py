"""The services that can hold a key registry, one a file."""

from typing import Protocol

from kfm_dagster.provenance.records import Record


class KeyTable(Protocol):
    def add(self, key: str, record: Record) -> None:
        """Write the record in one conditional request, unless the key has one."""

    def get(self, key: str) -> Record | None:
        """A consistent read: it sees every write that has ended."""
