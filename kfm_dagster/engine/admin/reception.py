"""Finding the slots that an envelope or a notification is about."""

from functools import cache

from kfm_dagster.engine.admin import intake
from kfm_dagster.engine.project import Orchestrator
from kfm_dagster.model.errors import BadEnvelope
from kfm_dagster.model.records import Envelope, Revision, Slot
from kfm_dagster.sources.named import event_source, notified, patterns


class Reception:
    """Make one for each command or tick, since it remembers the partitions."""

    def __init__(self, orchestrator: Orchestrator) -> None:
        project = orchestrator.project
        self._definitions = {dataset: project.definition(dataset) for dataset in project.keys}
        self._project = project
        # None where new keys may come.
        self._partitions = cache(
            lambda dataset: None if project.is_dynamic(dataset) else {*orchestrator.partitions(dataset)}
        )

    def admit(self, envelope: Envelope) -> intake.Admitted:
        """Raises BadEnvelope with the field and the cause."""
        dataset, partition = envelope.dataset_id, envelope.partition
        if dataset not in self._definitions:
            takers = [name for name, each in self._definitions.items() if event_source(each.source)]
            raise BadEnvelope(
                f"dataset_id is refused: there is no dataset {dataset!r}. "
                f"These take envelopes: {', '.join(takers[:10]) or 'none'}."
            )
        admitted = intake.admit(self._definitions[dataset], envelope)
        if self._has(dataset, partition):
            return admitted
        if self._has(dataset, ""):
            raise BadEnvelope(f"partition is refused: {dataset} has no partitions. Leave it out.")
        problem = f"has no partition {partition!r}" if partition else "is partitioned, and none is named"
        known = self._partitions(dataset)
        example = f" One of its partitions is {max(known)!r}." if known else ""
        raise BadEnvelope(f"partition is refused: {dataset} {problem}.{example}")

    def revisions(self, uri: str) -> list[Revision]:
        """What a new object is to each dataset whose pattern it fits."""
        found = (
            revision
            for dataset, each in self._definitions.items()
            if patterns(each.source)
            for revision in notified(each.source, dataset, uri, self._partitions(dataset))
        )
        return [each for each in found if self._has(each.slot.dataset, each.slot.partition)]

    def _has(self, dataset: str, partition: str) -> bool:
        known = self._partitions(dataset)
        return self._project.can_add(Slot(dataset, partition)) if known is None else partition in known
