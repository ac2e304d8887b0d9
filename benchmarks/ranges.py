"""A backfill of many partitions in one run, and the same again when few of them have changed."""

from collections.abc import Iterator
from statistics import mean

import dagster as dg

import kfm_dagster as kfm
from benchmarks.measure import Bench, Row, expect, in_turn, timed
from benchmarks.runs import instance_in, materialize, shown

# The stock side runs this many partitions in each round, and its time is scaled up to them all.
_SAMPLE = 15


def rows(bench: Bench) -> Iterator[Row]:
    keys = [f"{number:04}" for number in range(bench.size(400))]
    partitions = dg.StaticPartitionsDefinition(keys)
    as_range = {"partitions_def": partitions, "backfill_policy": dg.BackfillPolicy.single_run()}
    sources = bench.folder / "sources"
    sources.mkdir()
    for key in keys:
        (sources / f"{key}.txt").write_text(f"synthetic {key}")

    @kfm.asset(source=kfm.Source(sources / "{partition}.txt"), **as_range)
    def ranged(step: kfm.Step):
        return step.source.read_text()

    @dg.asset(partitions_def=partitions)
    def one_each(context: dg.AssetExecutionContext):
        return (sources / f"{context.partition_key}.txt").read_text()

    @dg.asset(**as_range)
    def empty() -> None:
        pass

    # Both sides share one instance, so that their event logs are equally long.
    with instance_in(bench.folder / "dagster") as instance:

        def backfill(home: int, outcomes: dict[str, int]) -> None:
            manager = kfm.IdempotentIOManager(home=bench.folder / f"home-{home}")
            expect(shown(materialize([ranged], instance, manager, keys), "kfm/outcomes")[0], outcomes)

        def run_each(number: int) -> float:
            run = timed(lambda index: materialize([one_each], instance, keys=[keys[index]]))
            return mean(run(number * _SAMPLE + index) for index in range(_SAMPLE)) * len(keys)

        def again(number: int) -> float:
            changed = keys[number::100]
            for key in changed:
                (sources / f"{key}.txt").write_text(f"synthetic {key}, revised")
            outcomes = {"published": len(changed), "duplicate": len(keys) - len(changed)}
            return timed(lambda _: backfill(0, outcomes))(number)

        first = timed(lambda number: backfill(number, {"published": len(keys)}))
        ours, each = in_turn(1, first, run_each, warm_up=0)
        yield Row(
            f"Backfill of {len(keys):,} partitions, Dagster on SQLite",
            ours,
            "stock, one run each",
            each,
            None,
        )
        nothing = timed(lambda _: materialize([empty], instance, keys=keys))
        ours, theirs = in_turn(1, again, nothing, warm_up=0)
        yield Row("The same range, 1% changed", ours, "an empty single-run backfill", theirs, 1.25)
        yield Row("That empty backfill: Dagster's own share", theirs, "stock, one run each", each, None)
