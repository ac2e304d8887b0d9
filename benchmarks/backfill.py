"""`kfm materialize` over many partitions, as a whole process, with Dagster and the ledger on Postgres."""

import json
import os
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from statistics import mean

import dagster as dg

from benchmarks.measure import Bench, Row, expect, in_turn, timed
from benchmarks.runs import materialize
from tests.servers import Postgres

# The stock side runs this many partitions, and its time is scaled up to them all.
_SAMPLE = 16
_REPEATS = 2
_DEFINITIONS = """
import dagster as dg
import kfm_dagster as kfm

keys = dg.StaticPartitionsDefinition([f"{{number:04}}" for number in range({size})])

@kfm.asset(
    source=kfm.Source("../sources/{{partition}}.txt"),
    partitions_def=keys,
    backfill_policy=dg.BackfillPolicy.single_run(),
)
def ranged(step: kfm.Step):
    return step.source.read_text()

defs = dg.Definitions([ranged], resources={{"io_manager": kfm.IdempotentIOManager()}})
"""


def rows(bench: Bench) -> Iterator[Row]:
    keys = [f"{number:04}" for number in range(bench.size(1000))]
    sources, home = bench.folder / "sources", bench.folder / "dagster"
    for folder in (sources, home):
        folder.mkdir()
    for key in keys:
        (sources / f"{key}.txt").write_text(f"synthetic {key}")

    @dg.asset(partitions_def=dg.StaticPartitionsDefinition(keys))
    def one_each(context: dg.AssetExecutionContext):
        return (sources / f"{context.partition_key}.txt").read_text()

    with Postgres() as server:
        # Both sides share one instance, so that their event logs are equally long.
        storage = {"postgres": {"postgres_url": server.database().replace("://", "+psycopg2://")}}
        (home / "dagster.yaml").write_text(json.dumps({"storage": storage, "telemetry": {"enabled": False}}))
        ledger, project = server.database(), bench.folder / "project"
        project.mkdir()
        (project / "definitions.py").write_text(_DEFINITIONS.format(size=len(keys)))

        def backfill(outcomes: dict[str, int]) -> None:
            ended = subprocess.run(
                [sys.executable, "-m", "kfm_dagster.cli", "-f", "definitions.py", "materialize", "--json"],
                cwd=project,
                env={**os.environ, "DAGSTER_HOME": str(home), "KFM_LEDGER_URL": ledger},
                check=True,
                stdout=subprocess.PIPE,
            )
            expect(Counter(each["outcome"] for each in json.loads(ended.stdout)), outcomes)

        def again(number: int) -> float:
            changed = keys[number::100]
            for key in changed:
                (sources / f"{key}.txt").write_text(f"synthetic {key}, revised")
            outcomes = {"published": len(changed), "duplicate": len(keys) - len(changed)}
            return timed(lambda _: backfill(outcomes))(number)

        with dg.DagsterInstance.from_config(str(home)) as instance:

            def run_each(_: int) -> float:
                run = timed(lambda index: materialize([one_each], instance, keys=[keys[index]]))
                return mean(run(index) for index in range(_SAMPLE)) * len(keys)

            materialize([one_each], instance, keys=keys[-1:])
            first = timed(lambda _: backfill({"published": len(keys)}))
            ours, each = in_turn(1, first, run_each, warm_up=0)
            work = f"Backfill of {len(keys):,} partitions by `kfm materialize`, Dagster on Postgres"
            yield Row(work, ours, "stock, one run each", each, 0.067)
            yield Row(
                "The same, 1% changed", [*map(again, range(_REPEATS))], "stock, one run each", each, 0.02
            )
