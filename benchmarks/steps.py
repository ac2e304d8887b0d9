"""What a step costs inside Dagster, beside stock assets with the stock IO manager."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any

import dagster as dg

import kfm_dagster as kfm
from benchmarks.measure import Bench, Row, expect, in_turn, timed
from benchmarks.runs import instance_in, materialize, shown
from tests.servers import ROOT


def rows(bench: Bench) -> Iterator[Row]:
    yield _many_assets(bench)
    yield _new_process(bench)


def _assets(decorator: Callable[..., Any], round_number: int) -> list[dg.AssetsDefinition]:
    """Each round has results of its own, so that every one is stored and published."""

    def one(name: str) -> dg.AssetsDefinition:
        return decorator(name=name)(lambda: f"{name} in round {round_number}")

    return [one(f"asset_{index}") for index in range(20)]


def _many_assets(bench: Bench) -> Row:
    with instance_in(bench.folder / "many-ours") as own, instance_in(bench.folder / "many-stock") as stock:

        def publish(number: int) -> None:
            manager = kfm.IdempotentIOManager(home=bench.folder / "many-home")
            result = materialize(_assets(kfm.asset, number), own, manager)
            expect(shown(result, "kfm/outcome"), ["published"] * 20)

        ours, theirs = in_turn(
            bench.size(7), timed(publish), timed(lambda number: materialize(_assets(dg.asset, number), stock))
        )
    return Row("20 trivial assets in one run", ours, "stock assets", theirs, 1.25)


def _new_process(bench: Bench) -> Row:
    (bench.folder / "source.txt").write_text("synthetic")

    def step(side: str) -> str:
        command = [sys.executable, "-m", "benchmarks.one_step", side, bench.folder]
        return subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()

    expect(step("ours"), "published")
    ours, theirs = in_turn(
        bench.size(5), timed(lambda _: expect(step("ours"), "duplicate")), timed(lambda _: step("stock"))
    )
    return Row("Duplicate step in a new process", ours, "a trivial stock step", theirs, 1.15)
