"""Which journal entries rewrite lineage, by changing what an earlier publication stands for."""

from dataclasses import dataclass
from typing import Literal

from kfm_dagster.model.journal import CONTROLS, Decided, Entry, Settled
from kfm_dagster.model.records import Outcome, Slot

Kind = Literal["rollback", "relabel", "takedown", "purge"]
KINDS: tuple[Kind, ...] = ("rollback", "relabel", "takedown", "purge")


@dataclass(frozen=True, slots=True)
class Rewrite:
    kind: Kind
    dataset: str


def rewrites_in(entry: Entry) -> list[Rewrite]:
    """One or none. The heads that a takedown or a purge moves are not counted a second time."""
    match entry.event:
        case Settled(outcome=Outcome.RELABELLED, publication=new) if new and not new.protection.takedowns:
            return [Rewrite("relabel", entry.slot.dataset)]
        case Decided(action="rollback"):
            return [Rewrite("rollback", entry.slot.dataset)]
        case Decided(action="takedown" | "purge" as kind, target=Slot() as target) if entry.slot == CONTROLS:
            return [Rewrite(kind, target.dataset)]
    return []
