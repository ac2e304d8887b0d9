"""`kfm accept`."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import click

from kfm_dagster.cli import options
from kfm_dagster.cli.output import print_json, say
from kfm_dagster.cli.runs import read_run_config
from kfm_dagster.cli.slot_runs import Launcher
from kfm_dagster.cli.workspace import Workspace
from kfm_dagster.engine.admin import acceptance
from kfm_dagster.engine.admin.decisions import Asked
from kfm_dagster.engine.planner import Planner
from kfm_dagster.model.errors import Refused, UsageError
from kfm_dagster.model.names import counted
from kfm_dagster.model.records import Outcome, Slot
from kfm_dagster.plugin import tags
from kfm_dagster.plugin.planning import ProjectGraph
from kfm_dagster.plugin.sensing.unreported import report_heads


@dataclass(frozen=True, slots=True)
class _Refusal:
    slot: Slot
    reason: str


@dataclass(frozen=True, slots=True)
class _Done:
    accepted: list[Slot] = field(default_factory=list)
    replayed: list[Slot] = field(default_factory=list)
    refused: list[_Refusal] = field(default_factory=list)


@click.command("accept")
@options.datasets
@options.partition
@click.option(
    "--verify",
    type=click.IntRange(0),
    default=3,
    metavar="N",
    help="How many slots of each dataset to replay first. Default: 3.",
)
@options.config
@options.reason
@options.as_json
@options.workspace
def accept_command(
    workspace: Workspace,
    datasets: Sequence[str],
    partition: str | None,
    verify: int,
    config: Path | None,
    reason: str,
    as_json: bool,
) -> None:
    """Record that today's code gives the published versions.

    After a refactoring or an upgrade, this spares the backfill. By default: every dataset.
    """
    project, asked, done = workspace.project, workspace.asked(reason), _Done()
    launcher = Launcher(workspace, {tags.REPLAY: "true"}, read_run_config(config))
    graph = ProjectGraph(project, workspace.instance, launcher.run_config)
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
        _accept(launcher, graph, dataset, partition, verify, asked, done)
    report_heads(project, workspace.instance, done.accepted)
    if as_json:
        print_json(done)
    else:
        for each in done.refused:
            say(f"Refused {each.slot}. {each.reason}")
        say(f"Accepted {counted(len(done.accepted), 'slot')}, after replaying {len(done.replayed)}.")
    if done.refused:
        raise SystemExit(1)


def _accept(
    launcher: Launcher,
    graph: ProjectGraph,
    dataset: str,
    partition: str | None,
    verify: int,
    asked: Asked,
    done: _Done,
) -> None:
    project = launcher.workspace.project
    engine, definition, candidates = project.engine, graph.definition(dataset), list[acceptance.Candidate]()
    planner = Planner(engine=engine, graph=graph, expects=lambda _: False)
    for plan in planner.plan(dataset, [partition] if partition else None):
        try:
            candidates += filter(None, [acceptance.candidate(engine, definition, plan)])
        except Refused as error:
            done.refused.append(_Refusal(plan.slot, str(error)))
    replayable = [each for each in candidates if each.replayable]
    samples = random.sample(replayable, min(verify, len(replayable)))
    try:
        for each in samples:
            (ending,) = launcher.launch(project.keys[dataset], [each.plan.slot.partition])
            done.replayed.append(ending.slot)
            if ending.outcome != Outcome.REPLAYED:
                raise Refused(ending.reason)
        found = acceptance.found_by_replay(engine, samples)
    except Refused as error:
        done.refused.append(_Refusal(Slot(dataset), str(error)))
        return
    for each in candidates:
        try:
            acceptance.accept(engine, definition, each, found, asked)
            done.accepted.append(each.plan.slot)
        except Refused as error:
            done.refused.append(_Refusal(each.plan.slot, str(error)))
