"""The example on Celery workers, with overlapping backfills and a killed worker, beside a local run."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path

import boto3
import click
import dagster as dg
import yaml

from kfm_dagster.engine.core import Engine
from kfm_dagster.example import sample, storms
from kfm_dagster.model.records import Slot
from tests import servers

DEFINITIONS = Path(__file__).with_name("cluster_definitions.py")
DATASETS = ("storms", "kansas", "kansas_clean", "storm_summary")
FIRST, LAST = "dagster/asset_partition_range_start", "dagster/asset_partition_range_end"
PATIENCE = 900


class Cluster:
    """Everything that it starts is stopped when `stack` closes."""

    def __init__(self, stack, folder, source, years):
        self.stack, self.folder = stack, folder
        postgres = stack.enter_context(servers.Postgres())
        os.environ["AWS_ENDPOINT_URL"] = stack.enter_context(servers.minio())
        boto3.client("s3").create_bucket(Bucket="kfm")
        port = servers.free_port()
        redis = f"redis://127.0.0.1:{port}/0"
        os.environ["CLUSTER"] = json.dumps({"source": str(source), "years": years, "redis": redis})
        self.shared = {
            "KFM_LEDGER_URL": postgres.database(),
            "KFM_STORE_URL": "s3://kfm/store",
            "CLUSTER_EVENTS": str(folder / "events.jsonl"),
            "DAGSTER_HOME": str(folder),
        }
        self.start("redis", [servers.program("redis-server"), "--bind", "127.0.0.1", "--port", str(port)])
        servers.wait_for(lambda: socket.create_connection(("127.0.0.1", port)).close() is None, "Redis")
        (folder / "dagster_celery_config.py").write_text(f"broker_url = result_backend = {redis!r}\n")
        url = postgres.database().replace("postgresql:", "postgresql+psycopg2:")
        settings = {"storage": {"postgres": {"postgres_url": url}}, "telemetry": {"enabled": False}}
        (folder / "dagster.yaml").write_text(yaml.safe_dump(settings))
        self.instance = stack.enter_context(dg.DagsterInstance.from_config(str(folder)))

    def start(self, name, command, **settings):
        # A home for each process, as if each had a machine of its own.
        environment = {**os.environ, **self.shared, "KFM_HOME": str(self.folder / name), **settings}
        return self.stack.enter_context(running(command, self.folder / f"{name}.log", environment))

    def worker(self, name):
        command = [sys.executable, "-m", "celery", "-A", "dagster_celery.app", "worker", "-n", name]
        command += ["--pool=solo", "--prefetch-multiplier=1", "--without-mingle", "--without-gossip"]
        return self.start(
            name, command, PYTHONPATH=str(self.folder), CLUSTER_VICTIM=str(self.folder / "victim")
        )

    def launch(self, name, years=()):
        tags = {"name": name, **({FIRST: years[0], LAST: years[-1]} if years else {})}
        command = [sys.executable, "-m", "dagster", "job", "execute", "-f", DEFINITIONS]
        return self.start(name, [*command, "-j", "years" if years else "summary", "--tags", json.dumps(tags)])

    def finish(self, name, process):
        if process.wait(PATIENCE):
            raise click.ClickException(f"{name} failed:\n{(self.folder / f'{name}.log').read_text()[-3000:]}")

    def kfm(self, name, *arguments, **settings):
        command = [sys.executable, "-m", "kfm_dagster.cli", "-f", DEFINITIONS, *arguments]
        self.finish(name, self.start(name, command, **settings))


@contextmanager
def running(command, log, environment):
    with log.open("wb") as out:
        process = subprocess.Popen(command, env=environment, cwd=log.parent, stdout=out, stderr=out)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def backfill(cluster, years, count):
    workers = {each.pid: each for each in (cluster.worker(f"worker{number}") for number in range(count))}
    third = len(years) // 3
    ranges = {"early": years[: len(years) - third], "late": years[third:], "all": years}
    runs = {name: cluster.launch(name, span) for name, span in ranges.items()}
    spans = ", ".join(f"{span[0]}...{span[-1]}" for span in ranges.values())
    print(f"{count} workers take {len(runs)} backfills at once: {spans}", flush=True)

    victim = cluster.folder / "victim"
    servers.wait_for(
        lambda: victim.is_symlink() or all(each.poll() is not None for each in runs.values()),
        "a step",
        PATIENCE,
    )
    if not victim.is_symlink():
        cluster.finish("all", runs["all"])
    pid, run_id = str(victim.readlink()).split()
    workers[int(pid)].send_signal(signal.SIGKILL)
    run = cluster.instance.get_run_by_id(run_id)
    name = run.tags["name"]
    print(f"Killed a worker of the backfill '{name}' between storing a result and committing it.", flush=True)

    # Celery never reports a worker that vanished. This is what run monitoring and a run retry would do.
    runs.pop(name).kill()
    cluster.instance.report_run_failed(run)
    runs[f"{name}-again"] = cluster.launch(f"{name}-again", ranges[name])
    for name, process in runs.items():
        cluster.finish(name, process)
    cluster.finish("summary", cluster.launch("summary"))


def checksums(engine):
    return {head.slot: head.artifact.checksum for dataset in DATASETS for head in engine.heads(dataset)}


def compare(cluster, years):
    """Print the findings, and say whether all is well."""
    folder, shared = cluster.folder, cluster.shared
    alone = {**dict.fromkeys(shared, ""), "CLUSTER_EVENTS": str(folder / "local.jsonl")}
    cluster.kfm("local", "materialize", **alone)
    cluster.kfm("drain", "outbox", "drain")
    cluster.kfm("verify", "verify", "--deep")
    expected = checksums(Engine(home=folder / "local"))
    found = checksums(
        Engine(home=folder, ledger_url=shared["KFM_LEDGER_URL"], store_url=shared["KFM_STORE_URL"])
    )
    lines = [json.loads(line) for line in Path(shared["CLUSTER_EVENTS"]).read_text().splitlines()]
    told = Counter(
        (Slot(each["dataset_id"], each["partition"] or ""), each["payload"]["checksum"]) for each in lines
    )
    same = sum(found.get(slot) == checksum for slot, checksum in expected.items())
    once = sum(told[each] == 1 for each in expected.items())
    slots = 3 * len(years) + 1
    print(f"Checksums equal to a local run's: {same} of {slots}")
    print(f"Changes announced exactly once:   {once} of {slots}, in {len(lines)} announcements")
    print("kfm verify --deep:                no fault")
    return same == once == len(lines) == len(found) == slots


@click.command(help=__doc__)
@click.option(
    "--source",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    help="A folder of NOAA Storm Events files. Default: synthetic ones.",
)
@click.option("--workers", type=click.IntRange(2), default=3, show_default=True)
def main(source, workers):
    if missing := [name for name in ("initdb", "minio", "redis-server") if not servers.program(name)]:
        raise click.ClickException(f"This needs {', '.join(missing)} on the PATH.")
    for name in [name for name in os.environ if name.startswith(("KFM_", "AWS_", "OTEL_", "OPENLINEAGE"))]:
        del os.environ[name]
    os.environ.update(servers.QUIET)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    began = time.monotonic()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kfm-cluster-")))
        source = source or sample.storm_files(folder / "synthetic")
        files = source.glob(storms.FILES.format(partition="[0-9]" * 4, revision="*"))
        if not (years := sorted({re.search(r"_d(\d{4})_", each.name)[1] for each in files})):
            raise click.UsageError(f"No file in {source} is named like {storms.FILES}")
        cluster = Cluster(stack, folder, source, years)
        backfill(cluster, years, workers)
        fine = compare(cluster, years)
    print(f"Stopped everything after {time.monotonic() - began:.0f} s.")
    sys.exit(0 if fine else 1)


if __name__ == "__main__":
    main()
