"""Accepting today's code for a project's datasets, after replaying a sample of each."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kfm_dagster.engine.admin import acceptance
from kfm_dagster.engine.admin.decisions import Asked
from kfm_dagster.engine.planner import Graph, Planner
from kfm_dagster.engine.project import Orchestrator
from kfm_dagster.model.errors import Refused, UsageError
from kfm_dagster.model.records import Slot


@dataclass(frozen=True, slots=True)
class Refusal:
    slot: Slot
    reason: str


@dataclass(frozen=True, slots=True)
class Done:
    accepted: list[Slot] = field(default_factory=list)
    replayed: list[Slot] = field(default_factory=list)
    refused: list[Refusal] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Acceptance:
    """`replay` gives the reason if a slot's replay differs. `admit` may refuse a slot before that."""

    orchestrator: Orchestrator
    run_config: Mapping[str, Any]
    asked: Asked
    verify: int
    replay: Callable[[Slot], str | None]
    admit: Callable[[Slot], None] = lambda _: None

    def carry_out(self, datasets: Sequence[str], partition: str | None) -> Done:
        project, done = self.orchestrator.project, Done()
        graph = self.orchestrator.graph(project.engine, self.run_config)
        named = {project.dataset(each) for each in datasets} or set(project.keys)
        # A replay would apply the declarations, and so change the slots after they were planned.
        project.apply_to(named)
        chosen = [
            each
            for each in project.keys
            if each in named and (not partition or partition in graph.partitions(each))
        ]
        if not chosen and partition:
            raise UsageError(f"No dataset{' of those' if datasets else ''} has the partition {partition!r}.")
        graph.add_assumed_partitions()
        for dataset in chosen:
            self._accept(graph, dataset, partition, done)
        self.orchestrator.report(done.accepted)
        return done

    def _accept(self, graph: Graph, dataset: str, partition: str | None, done: Done) -> None:
        engine, definition = self.orchestrator.project.engine, graph.definition(dataset)
        planner, candidates = Planner(engine=engine, graph=graph, expects=lambda _: False), []
        for plan in planner.plan(dataset, [partition] if partition else None):
            try:
                if candidate := acceptance.candidate(engine, definition, plan):
                    self.admit(plan.slot)
                    candidates.append(candidate)
            except Refused as error:
                done.refused.append(Refusal(plan.slot, str(error)))
        replayable = [each for each in candidates if each.replayable]
        samples = random.sample(replayable, min(self.verify, len(replayable)))
        try:
            for each in samples:
                done.replayed.append(each.plan.slot)
                if (reason := self.replay(each.plan.slot)) is not None:
                    raise Refused(reason)
            found = acceptance.found_by_replay(engine, samples)
        except Refused as error:
            done.refused.append(Refusal(Slot(dataset), str(error)))
            return
        for each in candidates:
            try:
                acceptance.accept(engine, definition, each, found, self.asked)
                done.accepted.append(each.plan.slot)
            except Refused as error:
                done.refused.append(Refusal(each.plan.slot, str(error)))
