"""A sensor's tick that finds nothing due, where each partition of an asset reads all of another's."""

from collections.abc import Callable, Iterator
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import dagster as dg

from benchmarks import settled
from benchmarks.growth import size_of
from benchmarks.measure import Bench, Row, expect, in_turn, timed
from benchmarks.runs import instance_in
from kfm_dagster.engine.core import Engine


def rows(bench: Bench) -> Iterator[Row]:
    sizes = (bench.size(500), bench.size(50))
    with instance_in(bench.folder / "dagster") as instance:
        folders = [settled.make(bench.folder / str(size), size, assets=2) for size in sizes]
        kept = [[size_of(_engine(each))] for each in folders]
        large, small = in_turn(7, *(timed(_tick(each, instance)) for each in folders))
    work = f"An idle tick, where {sizes[0]:,} partitions each depend on {sizes[0]:,}"
    yield Row(work, large, f"{sizes[1]} on {sizes[1]}", small, 10)
    yield Row(
        "Their home, once they are all published",
        kept[0],
        f"{sizes[1]} on {sizes[1]}",
        kept[1],
        11,
        in_bytes=True,
    )


def _engine(folder: Path) -> Engine:
    with settled.opened(folder) as workspace:
        return replace(workspace.engine, home=workspace.engine.home.absolute())


def _tick(folder: Path, instance: dg.DagsterInstance) -> Callable[[int], None]:
    with settled.opened(folder) as workspace:
        definitions = workspace.definitions
    repository = definitions.get_repository_def()

    def tick(_: int) -> None:
        with (
            chdir(folder),
            dg.build_sensor_context(
                instance=instance, repository_def=repository, resources=definitions.resources
            ) as context,
        ):
            found = repository.get_sensor_def("kfm_sources").evaluate_tick(context)
        expect((found.run_requests, found.skip_message), ([], "Nothing is due."))

    return tick
