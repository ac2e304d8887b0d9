"""Dynamic partitions for the keys that files, envelopes and the ledger name."""

from collections.abc import Iterable

import dagster as dg

from kfm_dagster.plugin.project import Project
from kfm_dagster.sources.order import natural


def dynamic_name(project: Project, dataset: str) -> str | None:
    partitions = project.graph.spec(project.keys[dataset]).partitions_def
    return partitions.name if isinstance(partitions, dg.DynamicPartitionsDefinition) else None


def add_partitions(project: Project, instance: dg.DagsterInstance, dataset: str, keys: Iterable[str]) -> None:
    name = dynamic_name(project, dataset)
    if name and (new := set(keys) - {"", *instance.get_dynamic_partitions(name)}):
        instance.add_dynamic_partitions(name, sorted(new, key=natural))
