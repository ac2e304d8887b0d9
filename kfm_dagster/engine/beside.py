"""The other results that a gate may read beside the one that it judges."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.definition import Upstream
from kfm_dagster.engine.inputs import as_input
from kfm_dagster.engine.reads import head_name
from kfm_dagster.ledger import history, slots
from kfm_dagster.model.errors import NotPublished
from kfm_dagster.model.gate import Candidate
from kfm_dagster.model.journal import Waiting
from kfm_dagster.model.reads import Kind
from kfm_dagster.model.records import Operation, Slot
from kfm_dagster.model.state import OUTPUTS
from kfm_dagster.versioning.reads.watch import note


@dataclass(frozen=True)
class Others:
    """`staged` loads those outputs of the `operation`'s body that are not in the store yet."""

    engine: Engine
    operation: Operation
    staged: Mapping[Slot, Callable[..., Any]]

    def read(self, slot: Slot, annotation: Any) -> Any:
        """What the same body gave for the slot, or else its head, which becomes a read of the gate."""
        checksum = dict(self.operation.outputs).get(slot.dataset)
        if checksum is None or slot.partition != self.operation.recipe.slot.partition:
            return self._head(slot, annotation)
        if slot in self.staged:
            return self.staged[slot](annotation)
        with self.engine.session() as session:
            known = [each.artifact for each in history.of_slot(session, slot)]
        known += [waiting.operation.artifact] if (waiting := self._waiting(slot)) else []
        for artifact in reversed(known):
            if artifact and artifact.checksum == checksum:
                return self.engine.load(artifact, annotation)
        raise NotPublished(f"The result of {slot} that was made with it is not on record.")

    def _head(self, slot: Slot, annotation: Any) -> Any:
        with self.engine.session() as session:
            head = as_input(Upstream(argument="", slot=slot), history.latest(session, [slot]).get(slot))
        note(Kind.HEAD, head_name(slot), head)
        if head.artifact is None:
            raise NotPublished(f"{slot} has no published version.")
        return self.engine.load(head.artifact, annotation)

    def partitions(self, dataset: str) -> list[str]:
        """Those that have a head."""
        return [each.slot.partition for each in self.engine.heads(dataset)]

    def published(self, slot: Slot, annotation: Any) -> Any:
        """The head, without its becoming a read."""
        return self.engine.load(self.engine.artifact(slot, None, None), annotation)

    def waits_for(self, slot: Slot, gates: Collection[str]) -> bool:
        """Whether the slot has a result that only these gates refuse."""
        waiting = None if slot.dataset in dict(self.operation.outputs) else self._waiting(slot)
        failed = {
            each.gate
            for each in (waiting.checks if waiting else ())
            if each.fails("reject") or each.fails("hold")
        }
        return bool(failed) and failed <= {*gates, OUTPUTS} and failed != {OUTPUTS}

    def waiting(self, slot: Slot, annotation: Any) -> Any:
        if (waiting := self._waiting(slot)) is None:
            return self.read(slot, annotation)
        return self.engine.load(waiting.operation.artifact, annotation)

    def _waiting(self, slot: Slot) -> Waiting | None:
        with self.engine.session() as session:
            return slots.state(session, slot).undecided


@dataclass(frozen=True, kw_only=True)
class CandidateAmongOthers(Candidate):
    _others: Others
