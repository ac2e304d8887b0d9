"""Whether what is public is what today's declarations allow, and whether approvals are signed as they say."""

import json
from collections.abc import Iterable, Iterator
from functools import cache

from kfm_dagster.engine.admin.signing import lacking, signers
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.declare import dropped, spread_of
from kfm_dagster.engine.definition import Definition
from kfm_dagster.engine.maintenance.faults import REBUILD, Fault
from kfm_dagster.engine.maintenance.faults.ledger import Reading
from kfm_dagster.engine.terms import Terms
from kfm_dagster.ledger import journal, slots
from kfm_dagster.ledger.session import Session
from kfm_dagster.model.journal import Decided, Declared, declarations
from kfm_dagster.model.names import listed
from kfm_dagster.model.records import Slot
from kfm_dagster.model.rules import Owner, Quorum

_APPLY = "kfm materialize"


def exposed(engine: Engine, session: Session, definitions: Iterable[Definition]) -> Iterator[Fault]:
    """The public versions that a declaration forbids, of its own dataset or of one that is built from it."""
    for definition in definitions:
        found: dict[Slot, list[int]] = {}
        for version in spread_of(Terms.read(engine, session, definition)).exposed():
            found.setdefault(version.slot, []).append(version.sequence)
        for slot, numbers in found.items():
            problem = (
                f"The rules or gates of {definition.dataset} forbid its public version {listed(numbers)}."
            )
            yield Fault("public", slot, problem, _APPLY)


def undeclared(session: Session, declared: Iterable[Definition], owner: Owner) -> Iterator[Fault]:
    for dataset in dropped(session, {each.dataset for each in declared}, owner):
        if any(each.head and each.exposes(each.head) for each in slots.states(session, dataset).values()):
            yield Fault(
                "public", Slot(dataset), "It is public, and this project no longer declares it.", _APPLY
            )


class Signatures:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._quorums = cache(self._read_quorums)

    def check(self, reading: Reading) -> Iterator[Fault]:
        for sealed in reading.entries:
            event = sealed.entry.event
            if isinstance(event, Decided) and event.quorums and not self._is_signed(reading.slot, event):
                problem = (
                    f"The decision in journal entry {sealed.entry.position} is not signed by its approvers."
                )
                yield Fault("approval", reading.slot if reading.slot.dataset else None, problem, REBUILD)

    def _is_signed(self, slot: Slot, event: Decided) -> bool:
        said, slot = json.loads(event.statement or "{}"), event.target or slot
        wanted: dict[str, object] = {
            "action": event.action,
            "dataset": slot.dataset,
            "partition": slot.partition or None,
        }
        if event.action == "approve":
            wanted |= {"checksum": event.subject, "care_label": event.label, "grounds": list(event.grounds)}
        elif event.subject not in (each["id"] for each in said.get("takedowns", ())):
            return False
        return (
            all(said.get(name) == value for name, value in wanted.items())
            and all(each in self._quorums(each.dataset) for each in event.quorums)
            and not lacking(event.quorums, signers(event.statement or "", event.signatures, event.quorums))
        )

    def _read_quorums(self, dataset: str) -> set[Quorum]:
        events = (each.entry.event for each in journal.entries(self._session, declarations(dataset)))
        rules = (each.rules for each in events if isinstance(each, Declared))
        return {Quorum(dataset, each.approvers, each.approvals) for each in rules}
