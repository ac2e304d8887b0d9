"""Taking many assets through Dagster, upstream first, in as few runs as will do."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby

import click
import dagster as dg

from kfm_dagster.cli import collector
from kfm_dagster.cli.on_branch import not_launched
from kfm_dagster.cli.options import Span, between
from kfm_dagster.cli.output import printable, progress
from kfm_dagster.cli.slot_runs import SKIPPED, Ending, Launcher, current, failed
from kfm_dagster.engine.current import record_current
from kfm_dagster.engine.delivery import deliver
from kfm_dagster.engine.plan import Action, Plan
from kfm_dagster.engine.planner import Planner
from kfm_dagster.engine.queries import pages
from kfm_dagster.engine.source_check import remember
from kfm_dagster.model.errors import NotPublished, UsageError
from kfm_dagster.model.names import listed
from kfm_dagster.model.records import Outcome, Slot
from kfm_dagster.plugin import tags
from kfm_dagster.plugin.carrying import Given
from kfm_dagster.plugin.checks.ordering import in_order, read_by_checks
from kfm_dagster.plugin.graph import Edge
from kfm_dagster.plugin.planning import ProjectGraph
from kfm_dagster.plugin.sensing.unreported import report_heads
from kfm_dagster.sources.named import event_source, patterns

# A longer range would leave the progress bar standing still.
_MOST_IN_A_RUN = 100
# Each run of a running total plans all its earlier partitions, so a long one takes longer ranges.
_MOST_RUNS_OF_A_CHAIN = 10


class Backfill:
    def __init__(self, launcher: Launcher) -> None:
        self.launcher, self._workspace = launcher, launcher.workspace
        self._project, self._instance = self._workspace.dagster.project, self._workspace.instance
        self._graph = ProjectGraph(self._project, self._instance, launcher.run_config)
        self._endings: dict[Slot, Ending] = {}
        # Slots whose `copy_to` resource still has data that was erased or rolled back.
        self._taken_back: set[Slot] = set()

    def materialize(self, names: Sequence[str] = (), span: Span | None = None) -> list[Ending]:
        """With no names, every asset. With no span, every partition that has something to build from."""
        with self.launcher.interrupts.watched():
            self._materialize({self._project.keys[self._project.dataset(name)] for name in names}, span)
        return list(self._endings.values())

    def replay(self, name: str, span: Span | None = None) -> list[Ending]:
        dataset = self._project.dataset(name)
        key, heads = (
            self._project.keys[dataset],
            {each.slot.partition for each in self._project.engine.heads(dataset)},
        )
        self._graph.assume_partitions(dataset, heads)
        self._graph.add_assumed_partitions()
        asked = self._within(key, span, required=True) if span else self._partitions(key)
        if not (chosen := [each for each in asked if each in heads]):
            raise NotPublished(f"{dataset} has no published version there to replay. Materialize it first.")
        with self.launcher.interrupts.watched():
            self._run(key, chosen)
        return list(self._endings.values())

    def _materialize(self, named: set[dg.AssetKey], span: Span | None) -> None:
        project, graph = self._project, self._project.graph
        project.engine.require_pair()
        keys = [key for key in in_order(graph, graph.materializable()) if key in named or not named]
        ours = [dataset for dataset, key in project.keys.items() if key in keys]
        Planner(engine=project.engine, graph=self._graph, quick=True).check_sources(
            list(filter(self._graph.is_dynamic, ours))
        )
        self._graph.add_assumed_partitions()
        asked = {key: self._within(key, span, required=key in named) for key in keys} if span else {}
        if span and not any(asked.values()):
            raise UsageError(f"No dataset has the partition {'...'.join(dict.fromkeys(span))}.")
        # What they are built from may declare more than it did, and is not run.
        project.apply_to(project.ancestors(ours) - set(ours))
        done: set[dg.AssetKey] = set()
        for key in keys:
            if key not in done:
                done.update(graph.inseparable(key))
                for each in [key, *self._refused_without(key)]:
                    partitions = asked[each] if span and graph.spec(each).partitions_def else None
                    self._update(self._leading(each), partitions, named=each in named)
        # Current slots get no step, and neither do partitions and datasets that are no longer defined.
        changed = project.apply() if not named else project.apply_to(ours)
        if not self._instance.is_ephemeral:
            report_heads(project, self._instance, [each for each in changed if each.dataset in project.keys])

    def _leading(self, key: dg.AssetKey) -> dg.AssetKey:
        """The op's output whose earlier partitions it reads, if any. Its plans follow the chain."""
        graph = self._project.graph
        return next((each.key for each in graph.edges(key) if each.key in graph.inseparable(key)), key)

    def _refused_without(self, key: dg.AssetKey) -> list[dg.AssetKey]:
        """The assets that were rejected before this one's turn, and whose checks read it too."""
        project, together = self._project, set(self._project.graph.inseparable(key))
        rejected = {each.dataset for each in self._endings.values() if each.outcome == Outcome.REJECTED}
        keys = (project.keys[each] for each in sorted(rejected))
        return [each for each in keys if together & read_by_checks(project.graph, each)]

    def _update(self, key: dg.AssetKey, asked: Sequence[str] | None, *, named: bool) -> None:
        """Plan one asset, now that those before it have run, and run what it needs."""
        engine, dataset = self._project.engine, self._project.graph.dataset(key)
        started = time.perf_counter(), time.process_time()
        # Those before it may have added partitions.
        self._graph = ProjectGraph(self._project, self._instance, self.launcher.run_config)
        # Like a step, this checks the bytes of what it passes over.
        planner = Planner(engine=engine, graph=self._graph, stored=lambda _, each: engine.store.intact(each))
        with collector.seldom():
            if asked is None:
                planner.check_sources([dataset])
                self._graph.add_assumed_partitions()
            plans = planner.plan(dataset, self._partitions(key) if asked is None else asked)
        if source := planner.sources.get(dataset):
            remember(engine, source)
            if source.error:
                self._endings[Slot(dataset)] = failed(Slot(dataset), str(source.error))
        self._taken_back.update(each.slot for each in plans if each.copies and each.state.is_taken_back)
        edges = self._edges_to_failures(key)
        if asked is None:
            plans = [
                each
                for each in plans
                if each.action is not Action.ABSENT
                or (named and not each.slot.partition)
                or self._failed_input(key, each.slot.partition, edges)
            ]
            if not plans:
                self._nothing_to_build(key, named=named)
        if engine.branch:
            self._endings |= (blocked := not_launched(self._project, key, plans, named=named))
            plans = [each for each in plans if each.slot not in blocked]
        # Only a step looks at the partitions before those that were asked for.
        forced = self.launcher.tags or (asked is not None and self._project.is_chain(key))
        with collector.seldom():
            idle = {} if forced else self._idle(planner, key, plans)
        seconds, cpu_seconds = time.perf_counter() - started[0], time.process_time() - started[1]
        self._run(key, [each.slot.partition for each in plans], idle)
        passed = [each for each in idle.values() if self._endings[each[0].slot].ok]
        for of_output in zip(*passed, strict=True):
            definition, outputs = self._graph.definition(of_output[0].slot.dataset), len(passed[0])
            with collector.seldom():
                record_current(
                    engine,
                    definition,
                    of_output,
                    seconds=seconds / outputs,
                    cpu_seconds=cpu_seconds / outputs,
                )
            self._pass_over(of_output)

    def _idle(self, planner: Planner, key: dg.AssetKey, plans: Sequence[Plan]) -> dict[str, list[Plan]]:
        """The partitions that need no step, with a plan for each of the op's outputs."""
        project, graph = self._project, self._project.graph
        outputs = {graph.dataset(each): each for each in graph.inseparable(key)}
        if any(
            project.keys.get(name) != each or graph.has_checks_or_hooks(each)
            for name, each in outputs.items()
        ):
            return {}
        found = {each.slot.partition: [each] for each in plans if _is_idle(each)}
        if len(outputs) == 1 or not found:
            return found
        for dataset in (name for name, each in outputs.items() if each != key):
            for plan in planner.plan(dataset, list(found)):
                found[plan.slot.partition].append(plan)
            if source := planner.sources.get(dataset):
                remember(project.engine, source)
        return {name: each for name, each in found.items() if all(map(_is_idle, each)) and _of_one_body(each)}

    def _run(
        self, key: dg.AssetKey, partitions: Sequence[str], idle: Mapping[str, Sequence[Plan]] | None = None
    ) -> None:
        """`idle` are the plans of those partitions that need no run."""
        graph, idle = self._project.graph, idle or {}
        edges, dataset = self._edges_to_failures(key), graph.dataset(key)
        ranges = self._ranges(key, [each for each in partitions if each not in idle])
        place = {each: at for at, each in enumerate(partitions)}
        batches = sorted([*ranges, *([each] for each in idle)], key=lambda batch: place[batch[0]])
        for batch in progress(batches, dataset):
            ready = [each for each in batch if not self._blocked(key, each, edges)]
            if batch[0] in idle:
                self._endings |= {plan.slot: current(plan) for each in ready for plan in idle[each]}
                continue
            for consecutive in [batch] if ready == batch else self._ranges(key, ready):
                self._endings |= {each.slot: each for each in self._launch(key, consecutive)}

    def _launch(self, key: dg.AssetKey, partitions: Sequence[str]) -> list[Ending]:
        if isinstance(given := self._carried(key, partitions[0]), str):
            return [failed(Slot(self._project.graph.dataset(key), each), given) for each in partitions]
        return self.launcher.launch(key, partitions, given)

    def _carried(self, key: dg.AssetKey, partition: str) -> Given | str:
        """The config that the slot's run carries on, or why it cannot. A replay has the recorded one."""
        slot = Slot(self._project.graph.dataset(key), partition)
        try:
            return {} if tags.REPLAY in self.launcher.tags else self._graph.carried(slot)
        except UsageError as error:
            return str(error)

    def _pass_over(self, plans: Sequence[Plan]) -> None:
        """Do for current slots what their steps would have done."""
        project, slots = self._project, [each.slot for each in plans]
        deliver(project.engine, map(project.declared_or_bare, {each.dataset for each in slots}), slots)
        # A temporary instance is read only by assets that are stored elsewhere.
        if not self._instance.is_ephemeral or len(self._graph.keys) > len(project.keys):
            report_heads(project, self._instance, slots)
        for each in (each for each in plans if each.warning):
            click.echo(f"Warning: {printable(each.warning or '')}", err=True)
        absent = pages.absent_copies(project.engine, [each.state.head for each in plans if each.state.head])
        for why in dict.fromkeys(absent.values()):
            names = listed([str(slot) for slot in absent if absent[slot] == why])
            click.echo(f"Warning: {printable(f'{names}: published in the private store. {why}')}", err=True)

    def _partitions(self, key: dg.AssetKey) -> list[str]:
        return self._project.graph.partition_keys(key, self._instance)

    def _within(self, key: dg.AssetKey, span: Span, *, required: bool) -> list[str]:
        dataset, known = self._project.graph.dataset(key), self._partitions(key)
        if not required and not all(end and end in known for end in span):
            return []
        return between(dataset, known, span)

    def _nothing_to_build(self, key: dg.AssetKey, *, named: bool) -> None:
        project = self._project
        slot = Slot(project.graph.dataset(key))
        source = project.definition(slot.dataset).source if slot.dataset in project.keys else None
        parents = ", ".join(sorted(project.graph.dataset(each) for each in project.graph.parents(key)))
        if parents:
            reason = f"It has nothing to build from. Materialize {parents} first."
        else:
            reason = "No envelope has named a file for it yet." if source else "It has no partitions yet."
        ending = replace(failed(slot, reason, SKIPPED), ok=not named)
        if source and patterns(source) and not event_source(source) and not parents:
            ending = failed(slot, f"No file fits {source.describe()}. Deliver one, or correct the pattern.")
        self._endings.setdefault(slot, ending)

    def _edges_to_failures(self, key: dg.AssetKey) -> list[Edge]:
        """Those to a dataset in which a slot has failed, or may yet fail in the asset's own runs."""
        graph = self._project.graph
        failing = {slot.dataset for slot, each in self._endings.items() if not each.ok}
        own = graph.inseparable(key)
        return [each for each in graph.edges(key) if each.dataset in failing or each.key in own]

    def _failed_input(self, key: dg.AssetKey, partition: str, edges: Sequence[Edge]) -> Slot | None:
        graph = self._project.graph
        reads = (
            Slot(edge.dataset, each)
            for edge in edges
            for each in graph.upstream_partitions(key, partition, edge, self._graph.store)
        )
        return next((each for each in reads if each in self._endings and not self._endings[each].ok), None)

    def _blocked(self, key: dg.AssetKey, partition: str, edges: Sequence[Edge]) -> bool:
        if (cause := self._failed_input(key, partition, edges)) is None:
            return False
        graph = self._project.graph
        slots = [Slot(graph.dataset(each), partition) for each in graph.inseparable(key)]
        if self._taken_back.intersection(slots):
            return False
        for slot in slots:
            self._endings[slot] = failed(slot, f"It depends on {cause}, which did not succeed.", SKIPPED)
        return True

    def _ranges(self, key: dg.AssetKey, partitions: Sequence[str]) -> Iterator[list[str]]:
        chosen = {each: self._carried(key, each) for each in partitions}
        longer = len(partitions) // _MOST_RUNS_OF_A_CHAIN + 1 if self._project.is_chain(key) else 0
        most = max(_MOST_IN_A_RUN, longer) if self._project.walks_ranges(key) else 1
        for given, group in groupby(self._partitions(key), key=chosen.get):
            keys = [] if given is None else list(group)
            yield from (keys[start : start + most] for start in range(0, len(keys), most))


def _is_idle(plan: Plan) -> bool:
    return plan.action is Action.CURRENT and not plan.after


def _of_one_body(plans: Sequence[Plan]) -> bool:
    """Whether one run of the body gave all these heads. If not, a step runs it again."""
    heads = [each.head for each in plans if each.head]
    made = tuple(sorted((each.recipe.slot.dataset, each.artifact.checksum) for each in heads))
    return all(each.outputs == made for each in heads)
