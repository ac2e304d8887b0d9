"""Projects in which everything has been published. The engine fills them, since Dagster's events are slow."""

from collections.abc import Iterator
from contextlib import chdir, contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

import click

from benchmarks.measure import expect
from kfm_dagster.cli.main import main
from kfm_dagster.cli.workspace import Workspace
from kfm_dagster.engine import lifecycle
from kfm_dagster.engine.work import Produced, Work
from kfm_dagster.plugin.planning import ProjectGraph

_DEFINITIONS = """
import dagster as dg
import kfm_dagster as kfm

keys = dg.StaticPartitionsDefinition([f"{{number:05}}" for number in range({size})])

@kfm.asset(source=kfm.Source("sources/{{partition}}.txt"), partitions_def=keys)
def upper(step: kfm.Step):
    return step.source.read_text().upper()

@kfm.asset(partitions_def=keys, ins={{"upper": dg.AssetIn(partition_mapping=dg.AllPartitionMapping())}})
def counted(upper):
    return len(upper)

@kfm.asset(partitions_def=keys, ins={{"upper": dg.AssetIn(partition_mapping=dg.AllPartitionMapping())}})
def compared(counted, upper):
    return len(upper) + 1

assets = [upper, counted, compared][:{count}]
resources = {{"io_manager": kfm.IdempotentIOManager()}}
defs = dg.Definitions(assets, sensors=kfm.sensors(assets), resources=resources)
"""
_BODIES = {
    "upper": lambda step, *_: Produced(value=step.source.read_text().upper()),
    "counted": lambda _, inputs, __: Produced(value=len(inputs)),
    "compared": lambda _, inputs, __: Produced(value=len(inputs)),
}


def make(folder: Path, size: int, assets: int = 1) -> Path:
    """Each partition of the first asset has a file, and each of the second reads all of the first.

    Each partition of the third reads those too, and its own of the second.
    """
    (folder / "sources").mkdir(parents=True)
    for number in range(size):
        (folder / f"sources/{number:05}.txt").write_text(f"synthetic {number}")
    (folder / "definitions.py").write_text(_DEFINITIONS.format(size=size, count=assets))
    # Filling is not timed, so it need not wait for each file to reach the disk.
    with opened(folder) as workspace, patch("os.fsync", lambda _: None):
        project = workspace.dagster.project
        graph = ProjectGraph(project, workspace.instance)
        for dataset in project.keys:
            work = partial(Work, definition=graph.definition(dataset), body=_BODIES[dataset])
            works = [
                work(partition=key, upstreams=partial(tuple, each.upstreams))
                for key, each in graph.dependencies(dataset, graph.partitions(dataset)).items()
            ]
            expect({each.attempt.outcome for each in lifecycle.run(project.engine, works)}, {"published"})
        project.engine.deliver(seconds=None)
    return folder


@contextmanager
def opened(folder: Path) -> Iterator[Workspace]:
    with chdir(folder), click.Context(main) as context:
        yield Workspace(None, context)
