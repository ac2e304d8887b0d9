"""Plan whole datasets: what does each slot need, and why?

It writes nothing and takes no lock, and it sees the orchestrator only through `Graph`.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Protocol

from kfm_dagster.engine import care
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.dataset_plan import DatasetPlan
from kfm_dagster.engine.definition import Definition
from kfm_dagster.engine.expected_inputs import Dependencies
from kfm_dagster.engine.plan import Action, Plan
from kfm_dagster.engine.source_check import SourceCheck, SourceFile, check_source
from kfm_dagster.ledger import slots
from kfm_dagster.model.errors import NoSource, SourceError, describe
from kfm_dagster.model.records import Artifact, Slot
from kfm_dagster.model.state import SlotState
from kfm_dagster.store.local import LocalBlobs

# Dagster gives up on a sensor's tick after a minute.
SOURCE_SECONDS = 25.0
_MOST_ASKED = 500


class Graph(Protocol):
    """What the planner needs to know of a project."""

    def definition(self, dataset: str) -> Definition: ...

    def parents(self, dataset: str) -> Collection[str]:
        """The datasets that it reads, of those that the project builds."""

    def partitions(self, dataset: str) -> Sequence[str]:
        """In order, or `[""]` if it has none."""

    def is_dynamic(self, dataset: str) -> bool:
        """Whether a file for a new key adds a partition."""

    def assume_partitions(self, dataset: str, partitions: Collection[str]) -> None:
        """Count these among its partitions from now on, without telling the orchestrator."""

    def dependencies(self, dataset: str, partitions: Sequence[str]) -> Mapping[str, Dependencies]: ...

    def config(self, dataset: str, partition: str | None) -> Mapping[str, Any]:
        """The config that a step would get. Raises UsageError if there is no valid one.

        With a partition, that includes what was given for its head.
        """


def has_work(plan: Plan) -> bool:
    return plan.action not in (Action.CURRENT, Action.ABSENT) and not plan.stands_in


@dataclass(kw_only=True)
class Planner:
    """Make one for each question, since it remembers its answers.

    A `quick` planner downloads nothing, limits its time on sources, and lets a slot keep the config that its
    last run gave it. Readers are planned as if each slot that the caller `expects` had been run.
    """

    engine: Engine
    graph: Graph
    quick: bool = False
    expects: Callable[[Plan], bool] = has_work
    # Whether an artifact is in the store. By default: at its size.
    stored: Callable[[Slot, Artifact], bool] | None = None
    sources: dict[str, SourceCheck] = field(default_factory=dict)
    _expected: dict[Slot, Plan] = field(default_factory=dict)
    _asked: int = 0
    _store_down: bool = False

    def plan_all(self, datasets: Sequence[str], wanted: Collection[str]) -> dict[str, list[Plan]]:
        """Plan the wanted datasets, after all that they are built from. `datasets` come upstream first."""
        needed = set(wanted)
        for dataset in reversed(datasets):
            needed.update(self.graph.parents(dataset) if dataset in needed else ())
        # A file of any dataset may add a partition that others share.
        self.check_sources([each for each in datasets if each in needed or self.graph.is_dynamic(each)])
        planned = {each: self.plan(each) for each in datasets if each in needed}
        return {each: plans for each, plans in planned.items() if each in wanted}

    def check_sources(self, datasets: Sequence[str]) -> None:
        """Look at the datasets' sources, and assume the dynamic partitions that their files name."""
        checks = {each: check for each in datasets if (check := self._source_check(each, None))}
        if not self.quick:
            self.sources |= {dataset: check() for dataset, check in checks.items()}
        elif checks:
            # Each source has a thread, so that one which hangs holds up no other.
            pool = ThreadPoolExecutor(len(checks))
            started = {dataset: pool.submit(check) for dataset, check in checks.items()}
            wait(started.values(), SOURCE_SECONDS)
            pool.shutdown(wait=False)
            for dataset, each in started.items():
                late = f"Its source did not answer within {SOURCE_SECONDS:g} s."
                error = (
                    late if not each.done() else describe(raised) if (raised := each.exception()) else None
                )
                self.sources[dataset] = SourceCheck(error=SourceError(error)) if error else each.result()
        for dataset in filter(self.graph.is_dynamic, checks):
            files = self.sources[dataset].files.items()
            self.graph.assume_partitions(
                dataset, [key for key, each in files if not isinstance(each.error, NoSource)]
            )

    def plan(self, dataset: str, partitions: Sequence[str] | None = None) -> list[Plan]:
        """By default: all its partitions in order, and then its orphans."""
        if dataset not in self.sources and (check := self._source_check(dataset, partitions)):
            self.sources[dataset] = check()
        asked = self.graph.partitions(dataset) if partitions is None else partitions
        dependencies, plans = self.graph.dependencies(dataset, asked), []
        with self.engine.session() as session, ExitStack() as resources:
            known = DatasetPlan(
                self.engine,
                session,
                self.graph.definition(dataset),
                dependencies=dependencies,
                source=self._source_of(dataset, asked),
                config=lambda partition: self.graph.config(dataset, None if self.quick else partition),
                keep_config=self.quick,
                resources=resources,
                stored=self.stored or self._has_size,
            )
            for partition in asked:
                plans.append(plan := known.plan(Slot(dataset, partition), self._expected))
                if self.expects(plan):
                    self._expected[plan.slot] = plan
        left = known.states.keys() - {each.slot for each in plans} if partitions is None else ()
        return [*plans, *_orphans({slot: known.states[slot] for slot in sorted(left)})]

    def _source_of(self, dataset: str, partitions: Sequence[str]) -> SourceCheck:
        """A partition that another file has added since the check had no file then."""
        check = self.sources.get(dataset)
        if check is None or check.error:
            return check or SourceCheck()
        none = SourceFile(error=NoSource("No file has arrived for it yet."))
        return replace(check, files={**dict.fromkeys(partitions, none), **check.files})

    def forget(self, dataset: str) -> None:
        """The dataset will not be run after all, so its readers are planned on its present heads."""
        self._expected = {slot: each for slot, each in self._expected.items() if slot.dataset != dataset}

    def orphans(self, declared: Collection[str], among: Collection[str] = ()) -> dict[str, list[Plan]]:
        """The datasets that only the ledger has, `among` some or all."""
        with self.engine.session() as session:
            left = [each for each in among or slots.datasets(session) if each not in declared]
            found = {each: slots.states(session, each) for each in left}
        return {each: list(_orphans(states)) for each, states in found.items() if states}

    def _has_size(self, _: Slot, artifact: Artifact) -> bool:
        """After many questions to a server, one listing of the store is cheaper than more of them."""
        self._asked += not isinstance(self.engine.store.private, LocalBlobs)
        try:
            listed = self._asked > _MOST_ASKED and self._sizes.get(artifact.checksum) == artifact.size
            return listed or self._store_down or self.engine.store.has_size(artifact)
        except Exception:
            # Operators need their views most while the store is down.
            if not self.quick:
                raise
            self._store_down, self._sizes = True, {}
            return True

    @cached_property
    def _sizes(self) -> dict[str, int]:
        return {checksum: blob.size for checksum, blob in self.engine.store.artifacts()}

    def _source_check(
        self, dataset: str, partitions: Sequence[str] | None
    ) -> Callable[[], SourceCheck] | None:
        definition = self.graph.definition(dataset)
        if (source := definition.source) is None:
            return None
        defined, discover = (
            self.graph.partitions(dataset),
            partitions is None and self.graph.is_dynamic(dataset),
        )
        asked = defined if partitions is None else partitions
        return partial(
            check_source,
            self.engine,
            dataset,
            source,
            asked,
            others=defined,
            discover=discover,
            quick=self.quick,
            names_only=care.fault_of(definition) is not None,
        )


def _orphans(states: Mapping[Slot, SlotState]) -> Iterator[Plan]:
    for slot, state in states.items():
        if state.position and not state.only_staged:
            copies = (
                "It is still public." if state.head and state.exposes(state.head) else "It is not public."
            )
            reason = f"The ledger has it, and the definitions do not. Its versions stay. {copies}"
            yield Plan(slot=slot, action=Action.ORPHAN, reasons=(reason,), state=state)
