"""Taking many assets through Dagster, upstream first, in as few runs as will do."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

import dagster as dg

from kfm_dagster.cli.output import progress
from kfm_dagster.cli.slot_runs import SKIPPED, Ending, Launcher, failed
from kfm_dagster.cli.workspace import Workspace
from kfm_dagster.ledger import revisions
from kfm_dagster.model.errors import KfmError, NotPublished, UsageError
from kfm_dagster.model.records import Slot
from kfm_dagster.plugin.dynamic import add_partitions, dynamic_name
from kfm_dagster.plugin.graph import Edge
from kfm_dagster.sources.source import Source

# A longer range would leave the progress bar standing still.
_MOST_IN_A_RUN = 100

# The first and last partition that were asked for.
Span = tuple[str, str]


@dataclass
class Backfill:
    launcher: Launcher
    _endings: dict[Slot, Ending] = field(default_factory=dict)
    _heads: dict[str, set[str]] = field(default_factory=dict)

    @property
    def _workspace(self) -> Workspace:
        return self.launcher.workspace

    def materialize(self, names: Sequence[str] = (), span: Span | None = None) -> list[Ending]:
        """With no names, every asset. With no span, every partition that has something to build from."""
        project = self._workspace.project
        named = {project.keys[project.dataset(name)] for name in names}
        keys = [key for key in project.graph.materializable() if key in named or not names]
        self._recall_partitions()
        sources = {key: self._sourced(key) for key in keys}
        asked = {key: self._within(key, span, required=key in named) for key in keys} if span else {}
        if span and not any(asked.values()):
            raise UsageError(f"No dataset has the partition {'...'.join(dict.fromkeys(span))}.")
        done: set[dg.AssetKey] = set()
        for key in keys:
            if key in done:
                continue
            done.update(self._workspace.project.graph.inseparable(key))
            if span and project.graph.spec(key).partitions_def:
                self._run(key, asked[key])
            elif buildable := self._buildable(key, sources[key], named=key in named):
                self._run(key, buildable)
            else:
                self._nothing_to_build(key, named=key in named)
        # Partitions that are no longer defined get no run.
        for dataset in (name for name, key in project.keys.items() if key in keys):
            project.tighten(dataset)
        return list(self._endings.values())

    def replay(self, name: str, span: Span | None = None) -> list[Ending]:
        project = self._workspace.project
        dataset = project.dataset(name)
        key, heads = project.keys[dataset], self._published(dataset)
        self._recall_partitions(always=dataset)
        asked = self._within(key, span, required=True) if span else self._partitions(key)
        if not (chosen := [each for each in asked if each in heads]):
            raise NotPublished(f"{dataset} has no published version there to replay. Materialize it first.")
        self._run(key, chosen)
        return list(self._endings.values())

    def _partitions(self, key: dg.AssetKey) -> list[str]:
        return self._workspace.project.graph.partition_keys(key, self._workspace.instance)

    def _published(self, dataset: str) -> set[str]:
        if dataset not in self._heads:
            self._heads[dataset] = {each.slot.partition for each in self._workspace.engine.heads(dataset)}
        return self._heads[dataset]

    def _recall_partitions(self, always: str | None = None) -> None:
        """A temporary instance knows no dynamic partition, but the ledger does."""
        project, instance = self._workspace.project, self._workspace.instance
        for dataset in project.keys:
            if dynamic_name(project, dataset) and (instance.is_ephemeral or dataset == always):
                add_partitions(project, instance, dataset, self._published(dataset))

    def _sourced(self, key: dg.AssetKey) -> set[str] | None:
        """The partitions that have a file or an envelope, or None if the asset has no source."""
        project = self._workspace.project
        dataset = project.graph.dataset(key)
        source = project.definition(dataset).source if dataset in project.keys else None
        if source is None:
            return None
        with project.engine.session() as session:
            on_record = revisions.of_dataset(session, dataset)
        seen = [each.revision for each in on_record if each.revision.envelope and not each.withdrawn]
        try:
            if dynamic_name(project, dataset):
                seen += source.scan(dataset, None, project.engine.s3_client)
                add_partitions(project, self._workspace.instance, dataset, (r.slot.partition for r in seen))
            seen += source.scan(dataset, self._partitions(key), project.engine.s3_client)
        except KfmError as error:
            self._endings[Slot(dataset)] = failed(Slot(dataset), str(error))
        return {each.slot.partition for each in seen}

    def _within(self, key: dg.AssetKey, span: Span, *, required: bool) -> list[str]:
        dataset, known = self._workspace.project.graph.dataset(key), self._partitions(key)
        if missing := [end for end in span if not end or end not in known]:
            if not required:
                return []
            has = f"Its partitions run from {known[0]} to {known[-1]}." if any(known) else "It has none."
            raise UsageError(f"{dataset} has no partition {missing[0]!r}. {has}")
        if not (found := known[known.index(span[0]) : known.index(span[1]) + 1]):
            raise UsageError(f"In {dataset}, {span[0]} comes after {span[1]}. Name the earlier one first.")
        return found

    def _buildable(self, key: dg.AssetKey, sourced: set[str] | None, *, named: bool) -> list[str]:
        project = self._workspace.project
        dataset, partitions = project.graph.dataset(key), self._partitions(key)
        # A plain asset that is only in `deps` may do its work elsewhere, and never publish a value.
        edges = [
            edge
            for edge in project.graph.edges(key)
            if edge.dataset in project.keys
            and edge.key != key
            and (edge.argument or project.graph.is_decorated(edge.key))
        ]

        def fed(partition: str, edge: Edge) -> bool:
            reads = self._reads(key, partition, edge)
            published = self._published(edge.dataset)
            there = any(each.partition in published or self._has_failed(each) for each in reads)
            return there or bool(partition and not reads)

        # A head is always visited, since its label may have been tightened.
        return [
            each
            for each in partitions
            if (named and not each)
            or each in self._published(dataset)
            or ((sourced is None or each in sourced) and all(fed(each, edge) for edge in edges))
        ]

    def _nothing_to_build(self, key: dg.AssetKey, *, named: bool) -> None:
        project = self._workspace.project
        slot = Slot(project.graph.dataset(key))
        source = project.definition(slot.dataset).source if slot.dataset in project.keys else None
        parents = ", ".join(sorted(project.graph.dataset(each) for each in project.graph.parents(key)))
        if parents:
            reason = f"It has nothing to build from. Materialize {parents} first."
        else:
            reason = "No envelope has named a file for it yet." if source else "It has no partitions yet."
        ending = replace(failed(slot, reason, SKIPPED), ok=not named)
        if isinstance(source, Source) and not parents:
            ending = failed(slot, f"No file fits {source.describe()}. Deliver one, or correct the pattern.")
        self._endings.setdefault(slot, ending)

    def _reads(self, key: dg.AssetKey, partition: str, edge: Edge) -> list[Slot]:
        graph, instance = self._workspace.project.graph, self._workspace.instance
        return [
            Slot(edge.dataset, each) for each in graph.upstream_partitions(key, partition, edge, instance)
        ]

    def _has_failed(self, slot: Slot) -> bool:
        return slot in self._endings and not self._endings[slot].ok

    def _run(self, key: dg.AssetKey, partitions: Sequence[str]) -> None:
        graph = self._workspace.project.graph
        edges = list(graph.edges(key))
        for batch in progress(list(self._ranges(key, partitions)), graph.dataset(key)):
            ready = [each for each in batch if not self._blocked(key, each, edges)]
            for consecutive in [batch] if ready == batch else self._ranges(key, ready):
                self._endings |= {each.slot: each for each in self.launcher.launch(key, consecutive)}
        self._heads.clear()

    def _blocked(self, key: dg.AssetKey, partition: str, edges: Sequence[Edge]) -> bool:
        reads = (slot for edge in edges for slot in self._reads(key, partition, edge))
        if (cause := next(filter(self._has_failed, reads), None)) is None:
            return False
        for each in self._workspace.project.graph.inseparable(key):
            slot = Slot(self._workspace.project.graph.dataset(each), partition)
            self._endings[slot] = failed(slot, f"It depends on {cause}, which did not succeed.", SKIPPED)
        return True

    def _ranges(self, key: dg.AssetKey, partitions: Sequence[str]) -> Iterator[list[str]]:
        project, chosen = self._workspace.project, set(partitions)
        # Other bodies and other IO managers may not expect a range, and one in two dimensions is a rectangle.
        ranged = (
            project.graph.is_decorated(key)
            and not isinstance(project.graph.spec(key).partitions_def, dg.MultiPartitionsDefinition)
            and all(edge.dataset in project.keys and edge.key != key for edge in project.graph.edges(key))
        )
        most = _MOST_IN_A_RUN if ranged else 1
        for wanted, group in groupby(self._partitions(key), key=chosen.__contains__):
            keys = list(group) if wanted else []
            yield from (keys[start : start + most] for start in range(0, len(keys), most))
