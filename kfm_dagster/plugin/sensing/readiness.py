"""What a dataset's slots would read if they ran now, and whether that exists."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import dagster as dg

from kfm_dagster.engine.stages.inputs import read_inputs
from kfm_dagster.model.records import Input, Slot
from kfm_dagster.plugin.project import Project
from kfm_dagster.plugin.upstreams import Upstreams


class Readiness:
    def __init__(self, project: Project, instance: dg.DagsterInstance, dataset: str) -> None:
        graph, key = project.graph, project.keys[dataset]
        edges, ours = list(graph.edges(key)), set(project.keys.values())
        promised = {edge.argument: True for edge in edges if edge.argument and edge.key in ours}
        self._engine, self._dataset = project.engine, dataset
        self._upstreams = Upstreams(
            engine=project.engine, graph=graph, instance=instance, key=key, promised=promised
        )
        # What no asset here makes may well exist without a version.
        made = set(graph.materializable()) if edges else set()
        self._edges = [edge for edge in edges if edge.key in made]
        self._lenient = {""} | {
            each.name
            for each in graph.assets(key).node_def.input_defs
            if each.metadata.get("allow_missing_partitions")
        }

    def inputs(self, partitions: Sequence[str]) -> Iterator[tuple[Slot, list[Input]]]:
        upstreams = {key: self._upstreams.of(key) for key in partitions}
        distinct = list({each for found in upstreams.values() for each in found})
        with self._engine.session() as session:
            read = dict(zip(distinct, read_inputs(session, distinct), strict=True))
        for key, found in upstreams.items():
            yield Slot(self._dataset, key), [read[each] for each in found]

    def met(self, inputs: Sequence[Input], coming: set[Slot]) -> bool:
        present = defaultdict(list)
        for each in inputs:
            present[each.argument, each.slot.dataset].append(bool(each.version) or each.slot in coming)
        for edge in self._edges:
            found = present[edge.argument, edge.dataset]
            enough = any(found) if edge.argument in self._lenient else all(found)
            if not (enough if found else not edge.fans_in):
                return False
        return True
