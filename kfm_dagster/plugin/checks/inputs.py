"""The values that an asset check is handed, when it judges a result that is not published yet."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, get_origin

import dagster as dg

from kfm_dagster.engine.beside import CandidateAmongOthers, Others
from kfm_dagster.gates.base import GateError
from kfm_dagster.model.errors import KfmError, NotPublished
from kfm_dagster.model.records import Slot


@dataclass(frozen=True)
class CheckInputs:
    """The check knows the candidate as the asset `target`. `datasets` are its other inputs in this ledger.

    `names` are all the checks that its function makes. It is written for one partition, if `by_partition`.
    """

    candidate: CandidateAmongOthers
    target: dg.AssetKey
    datasets: Mapping[dg.AssetKey, str]
    names: Collection[str]
    by_partition: bool
    # What a check of all partitions at once is shown.
    with_candidate: bool = True
    with_published: bool = True
    # Whether another input is its result that waits for this same function, where it has one.
    with_waiting: bool = False
    # The slots that have been loaded besides the candidate's, and why one could not be.
    loaded: set[Slot] = field(default_factory=set)
    errors: list[KfmError] = field(default_factory=list)

    def judged_by(self, run: Callable[["CheckInputs"], dg.AssetCheckEvaluation]) -> dg.AssetCheckEvaluation:
        """A sound result must not stay refused for a fault that only publishing it would mend."""
        try:
            said = run(self)
        except GateError:
            if not self._others_wait():
                raise
            return run(replace(self, with_waiting=True, errors=[]))
        if said.passed:
            return said
        # Two assets that must agree can only change together.
        if self._others_wait() and (together := run(replace(self, with_waiting=True))).passed:
            return together
        # Two bad partitions can only be mended one at a time.
        beside_others = any(each.dataset == self.candidate.dataset for each in self.loaded)
        if beside_others and (alone := run(replace(self, with_published=False))).passed:
            return said if run(replace(self, with_candidate=False)).passed else alone
        return said

    def _others_wait(self) -> bool:
        others = (each for each in self.loaded if each.dataset != self.candidate.dataset)
        return any(self._beside.waits_for(each, self.names) for each in others)

    @property
    def _beside(self) -> Others:
        return self.candidate._others

    def partitions(self) -> list[str]:
        """Those of the candidate's dataset that are published."""
        return self._beside.partitions(self.candidate.dataset)

    def load(self, context: dg.InputContext) -> Any:
        """One partition's value, or a dict by partition, as our IO manager gives."""
        keys = [str(each) for each in context.asset_partition_keys] if context.has_asset_partitions else [""]
        annotation = context.dagster_type.typing_type
        wants_mapping = isinstance(kind := get_origin(annotation) or annotation, type) and issubclass(
            kind, Mapping
        )
        several = len(keys) > 1 or (keys != [""] and wants_mapping and not self.by_partition)
        try:
            if context.asset_key == self.target:
                whole = several and (wants_mapping or kind is Any)
                return self._own(keys, annotation) if whole else self.candidate._load(annotation)
            dataset = self.datasets[context.asset_key]
            values = {each: self._other(Slot(dataset, each), annotation) for each in keys}
        except KfmError as error:
            self.errors.append(error)
            raise
        return values if several else next(iter(values.values()), None)

    def _own(self, keys: list[str], annotation: Any) -> dict[str, Any]:
        candidate, values = self.candidate, dict[str, Any]()
        published = set(self.partitions()) if self.with_published else set()
        for each in keys:
            if each == candidate.partition:
                values |= {each: candidate._load(annotation)} if self.with_candidate else {}
            elif each in published:
                self.loaded.add(slot := Slot(candidate.dataset, each))
                values[each] = self._beside.published(slot, annotation)
        return values

    def _other(self, slot: Slot, annotation: Any) -> Any:
        self.loaded.add(slot)
        beside = self._beside
        if self.with_waiting and beside.waits_for(slot, self.names):
            return beside.waiting(slot, annotation)
        try:
            return beside.read(slot, annotation)
        except NotPublished:
            raise GateError(
                f"The check also reads {slot}, which has no published version. Materialize that, and then "
                f"{self.candidate.dataset} again."
            ) from None
