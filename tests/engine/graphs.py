"""The planner on unpartitioned datasets, with no orchestrator."""

from dataclasses import dataclass, field

from kfm_dagster.engine.expected_inputs import Dependencies, Requirement
from kfm_dagster.engine.planner import Planner


@dataclass
class Graph:
    definitions: dict
    upstreams: dict = field(default_factory=dict)
    configs: dict = field(default_factory=dict)

    def definition(self, dataset):
        return self.definitions[dataset]

    def parents(self, dataset):
        return [each.slot.dataset for each in self.upstreams.get(dataset, ())]

    def partitions(self, dataset):
        return [""]

    def is_dynamic(self, dataset):
        return False

    def dependencies(self, dataset, partitions):
        reads = self.upstreams.get(dataset, ())
        return {"": Dependencies(reads, [Requirement([each.slot], True, False) for each in reads])}

    def config(self, dataset, partition):
        return self.configs.get(dataset, {})

    def plan(self, engine):
        names = list(self.definitions)
        return [each for each, *_ in Planner(engine=engine, graph=self).plan_all(names, names).values()]


def planned(engine, definition):
    return Graph({definition.dataset: definition}).plan(engine)[0]
