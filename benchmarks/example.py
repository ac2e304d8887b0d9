"""The example on ten times as many synthetic years, beside its normal size."""

from collections.abc import Iterator
from functools import partial
from unittest.mock import patch

from benchmarks.measure import Bench, Row, expect, in_turn, timed
from benchmarks.runs import instance_in, materialize, shown
from kfm_dagster.example import definitions, sample


def rows(bench: Bench) -> Iterator[Row]:
    normal = len(sample.YEARS)
    # This pays for the imports.
    _run(bench, 2, "published", 0)
    for title, outcome in (("The example", "published"), ("The example again", "duplicate")):
        sides = (partial(_run, bench, years, outcome) for years in (10 * normal, normal))
        large, small = in_turn(1, *sides, warm_up=0)
        yield Row(f"{title}, {10 * normal} years", large, f"{normal} years", small, 10)


def _run(bench: Bench, count: int, outcome: str, number: int) -> float:
    folder = bench.folder / f"{count}-{number}"
    years = [str(1950 + index) for index in range(count)]
    with patch.object(sample, "YEARS", years):
        built = definitions.build(home=folder / "home")

    with instance_in(folder / "dagster") as instance:

        def run(_: int) -> None:
            result = materialize(built.assets, instance, built.resources["io_manager"], years)
            expect(set(shown(result, "kfm/outcome")), {outcome})

        return timed(run)(number)
