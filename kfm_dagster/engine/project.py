"""A project's datasets and its orchestrator, as seen from outside a step."""

import difflib
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.declare import declare_project
from kfm_dagster.engine.definition import Definition
from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.records import Slot
from kfm_dagster.model.rules import Owner

if TYPE_CHECKING:
    from kfm_dagster.engine.maintenance.faults import Fault
    from kfm_dagster.engine.project_plans import WholeGraph
    from kfm_dagster.engine.queries.conditions import FailedRun


@dataclass(frozen=True)
class BaseProject(ABC):
    """What a project declares. An adapter gives the abstract members, and the rest follows from them."""

    engine: Engine

    @property
    @abstractmethod
    def keys(self) -> Mapping[str, Any]:
        """What the orchestrator has for each dataset, upstream ones first."""

    @abstractmethod
    def definition(self, dataset: str) -> Definition: ...

    @abstractmethod
    def owners(self, location: str | None = None) -> Mapping[Owner, Collection[str]]:
        """Who declares which datasets. One that its owner no longer declares comes down."""

    @abstractmethod
    def is_partitioned(self, dataset: str) -> bool: ...

    @abstractmethod
    def is_dynamic(self, dataset: str) -> bool:
        """Whether its partitions can be added to."""

    @abstractmethod
    def can_add(self, slot: Slot) -> bool:
        """Whether the slot's key can become a partition of its dynamic dataset."""

    @abstractmethod
    def beyond(self, datasets: Collection[str]) -> list[str]:
        """What is stored elsewhere and reads these datasets, and all that is built from that."""

    def names(self) -> dict[str, str]:
        """The dataset behind each name that a user may give."""
        return {each: each for each in self.keys}

    def chains(self) -> Collection[str]:
        """The datasets that read their own earlier partitions."""
        return ()

    def members(self, pipeline: str) -> set[str]:
        return {name for name, each in self.definitions().items() if each.pipeline == pipeline}

    def dataset(self, name: str) -> str:
        """The dataset that a user means."""
        if name not in (names := self.names()):
            close = difflib.get_close_matches(name, names) or list(self.keys)[:10]
            raise UsageError(f"There is no dataset {name!r}. There is: {', '.join(close) or 'none at all'}.")
        return names[name]

    def declared_or_bare(self, dataset: str) -> Definition:
        """A dataset that has left the definitions has no gate, and is not public."""
        return self.definition(dataset) if dataset in self.keys else Definition(dataset=dataset)

    def definitions(self) -> dict[str, Definition]:
        return {name: self.definition(name) for name in self.keys}

    def apply(self, location: str | None = None) -> list[Slot]:
        """Bring all that is public in line with the definitions. Gives the slots that this changed."""
        return [
            slot
            for owner, own in self.owners(location).items()
            for slot in declare_project(self.engine, self._in_order(own), owner)
        ]

    def apply_to(self, datasets: Collection[str]) -> list[Slot]:
        """The same for some datasets, and those that they are built from."""
        named = {*datasets, *self.ancestors(datasets)}
        return [
            slot
            for owner, own in self.owners().items()
            if (definitions := self._in_order(named.intersection(own)))
            for slot in declare_project(self.engine, definitions, owner, whole=False)
        ]

    def _in_order(self, datasets: Collection[str]) -> list[Definition]:
        return [self.definition(each) for each in self.keys if each in datasets]

    def ancestors(self, datasets: Collection[str]) -> set[str]:
        """The governed datasets that these are built from."""
        return {each.dataset for name in datasets for each in self.definition(name).find_ancestors()}

    def verify(self, dataset: str | None, *, deep: bool) -> list["Fault"]:
        from kfm_dagster.engine.maintenance.verify import verify

        definitions = list(self.definitions().values())
        owners = self.owners() if self.keys else ()
        return verify(self.engine, dataset=dataset, deep=deep, definitions=definitions, owners=owners)

    def with_outputs(self, slots: Collection[Slot]) -> set[Slot]:
        """The slots, and those that their bodies make with them."""
        declared = {each.dataset for each in slots} & self.keys.keys()
        made = {name: self.definition(name).find_outputs() for name in declared}
        return {
            *slots,
            *(Slot(it.dataset, each.partition) for each in slots for it in made.get(each.dataset, ())),
        }

    def stored_elsewhere(self, datasets: Collection[str]) -> list[str]:
        """What is built from these datasets, and is not in our store."""
        return [each for each in self.beyond(datasets) if each not in self.keys]


class Orchestrator(Protocol):
    """All that a command needs of Dagster or of Airflow."""

    @property
    def project(self) -> BaseProject: ...

    def graph(self, engine: Engine, run_config: Mapping[str, Any]) -> "WholeGraph":
        """The project as the planner sees it, if it were run on `engine` with that config."""

    def partitions(self, dataset: str) -> Sequence[str]:
        """In order, or `[""]` if it has none."""

    def failed_runs(self, only: str | None) -> Mapping[Slot, "FailedRun"]:
        """The slots, of one dataset or of all, whose latest run failed."""

    def unseen(self, only: str | None) -> Sequence[str]:
        """The datasets whose bodies can fail with no trace in the ledger or in `failed_runs`."""

    def run_ids(self) -> Collection[str]: ...

    def active_runs(self) -> Collection[str]:
        """The runs whose op outputs may still be loaded."""

    def report(self, slots: Collection[Slot]) -> str | None:
        """Pass on that a decision has moved these heads. Gives what is left for the user to do."""
