import os
import random
import runpy
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import dagster as dg

from kfm_dagster.ledger import journal
from tests.lab import write_definitions
from tests.servers import wait_for

YEARS = ["1950", "1956", "1965"]
ORDERS = 3
# Each order of arrival has a folder and two assets of its own, and one daemon serves them all.
DEFINITIONS = f"""
    import dagster as dg, kfm_dagster as kfm

    yearly = dict(
        partitions_def=dg.StaticPartitionsDefinition({YEARS}), backfill_policy=dg.BackfillPolicy.single_run()
    )

    def pipeline(name):
        pattern = name + "/StormEvents_details-ftp_v1.0_d{{partition}}_c{{revision}}.csv.gz"

        @kfm.asset(key=[name, "storms"], source=kfm.Source(pattern), **yearly)
        def storms(step: kfm.Step):
            import pandas as pd

            return pd.read_csv(step.source)

        @kfm.asset(key=[name, "kansas"], ins=dict(storms=dg.AssetIn([name, "storms"])), **yearly)
        def kansas(storms):
            return storms[storms.STATE == "KANSAS"].reset_index(drop=True)

        return [storms, kansas]

    assets = [each for order in range({ORDERS}) for each in pipeline(f"order{{order}}")]
    defs = dg.Definitions(
        assets=assets,
        sensors=kfm.sensors(assets, minimum_interval_seconds=1),
        resources=dict(io_manager=kfm.IdempotentIOManager(home="home")),
        executor=dg.in_process_executor,
    )
"""


@contextmanager
def daemon(lab):
    home = lab.write("dagster/dagster.yaml", "telemetry: {enabled: false}").parent
    with dg.DagsterInstance.from_config(str(home)) as instance:
        process = subprocess.Popen(
            [
                sys.executable,
                "-c",
                "from dagster._daemon.cli import main; main()",
                "run",
                "-f",
                "definitions.py",
            ],
            env={**os.environ, "DAGSTER_HOME": str(home), "TESTS_FORK_RUNS": "1"},
            start_new_session=True,
        )
        try:
            yield instance
        finally:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def checksums(lab, name):
    return [
        [head.artifact.checksum for head in lab.engine.heads(f"{name}/{dataset}")]
        for dataset in ("storms", "kansas")
    ]


def test_under_a_real_daemon_any_order_of_drops_ends_as_one_clean_run_does(lab, shared):
    files = sorted(path for year in YEARS for path in (shared / "data/storm_events").glob(f"*_d{year}_*"))
    assert len(files) == 5

    def drop(name, path):
        (lab.folder / name).mkdir(exist_ok=True)
        shutil.copyfile(path, lab.folder / "partial").rename(lab.folder / name / path.name)

    write_definitions(lab.folder, DEFINITIONS)
    for path in files:
        drop("clean", path)
    lab.run(*runpy.run_path("definitions.py")["pipeline"]("clean"), span=(YEARS[0], YEARS[-1]))
    clean = checksums(lab, "clean")

    # With this seed one order starts with both old revisions, and another with both new ones.
    shuffler = random.Random(128)
    orders = {f"order{n}": shuffler.sample(files * 2, 10) for n in range(ORDERS)}
    with daemon(lab) as instance:

        def runs(*statuses):
            return instance.get_runs_count(dg.RunsFilter(statuses=statuses))

        def wave(start, stop):
            for name, order in orders.items():
                for path in order[start:stop]:
                    drop(name, path)

        # The second wave follows what the first has published. The third comes while a run is at work.
        wave(0, 3)
        ended = wait_for(lambda: runs(dg.DagsterRunStatus.SUCCESS), "a run's end", 300)
        wave(3, 6)
        wait_for(lambda: runs() > ended, "another run", 300)
        wave(6, 10)
        wait_for(lambda: all(checksums(lab, name) == clean for name in orders), "the heads", 300)
        assert runs(dg.DagsterRunStatus.FAILURE) == 0

    with lab.engine.session() as session:
        bodies = [each.entry.event.key for each in journal.entries(session, kind="began")]
    assert len(bodies) == len(set(bodies))
    # Some order must have published an old revision first, or this test would prove little.
    assert len(bodies) > (ORDERS + 1) * 2 * len(YEARS)
