"""What watching costs a body. The other side is a process in which nothing has ever been watched."""

import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.measure import Bench, Row, expect, in_turn
from kfm_dagster.engine.core import Engine
from kfm_dagster.versioning.reads import files
from kfm_dagster.versioning.reads.reach import reach

_LIMIT_PER_FILE = 30e-6


def _compute(_: Path) -> None:
    table = pd.DataFrame(np.random.default_rng(0).integers(0, 1000, (300_000, 4)), columns=list("abcd"))
    table.groupby("a").agg(["mean", "max"])
    table.merge(table.groupby("b").sum(), on="b").sort_values("a_x")
    sorted({f"{row.a}-{row.b}": row.c for row in table.head(100_000).itertuples()}.items())


def _open_all(folder: Path) -> None:
    for path in sorted(folder.iterdir()):
        path.read_bytes()


def _seconds(body: Callable[[Path], None], folder: Path, watched: bool) -> tuple[float, float, int]:
    """The body alone; the body with the recording of its reads; and how many were recorded."""
    if not watched:
        started = time.perf_counter()
        body(folder)
        return time.perf_counter() - started, 0.0, 0
    surroundings = Engine(home=folder.parent / "home").surroundings([reach(body)], (), writes=True)
    files._digests.clear()
    watch, started = surroundings.watch(), time.perf_counter()
    with watch.running(sys._getframe()):
        body(folder)
    ran = time.perf_counter()
    reads = surroundings.recorded(watch)[0]
    return ran - started, time.perf_counter() - started, len(reads)


def rows(bench: Bench) -> Iterator[Row]:
    count, folder = bench.size(2000), bench.folder / "files"
    folder.mkdir()
    for number in range(count):
        (folder / f"{number}.txt").write_text("x" * 1000)
    with (
        ProcessPoolExecutor(1, get_context("spawn")) as ours,
        ProcessPoolExecutor(1, get_context("spawn")) as bare,
    ):

        def side(body: Callable[[Path], None], which: int | None, reads: int = 0) -> Callable[[int], float]:
            def measure(_: int) -> float:
                found = (
                    (bare if which is None else ours)
                    .submit(_seconds, body, folder, which is not None)
                    .result()
                )
                expect(found[2], reads)
                return found[which or 0]

            return measure

        watched, plain = in_turn(bench.size(30), side(_compute, 1), side(_compute, None), warm_up=3)
        yield Row("A body that computes, watched", watched, "unwatched", plain, 1.05)
        sides = side(_open_all, 0, count + 1), side(_open_all, 1, count + 1), side(_open_all, None)
        opening, hashing, plain = in_turn(bench.size(20), *sides, warm_up=2)
    for work, times, limit in (("Watching", opening, 1), ("Watching and hashing", hashing, None)):
        added = [(each - without) / count for each, without in zip(times, plain, strict=True)]
        yield Row(f"{work}, added to each file of 1 KB", added, "the limit", [_LIMIT_PER_FILE], limit)
