"""The storm pipeline as `benchmarks.cluster` runs it. The environment says where everything is."""

import json
import os
import signal
from contextlib import suppress
from pathlib import Path

import dagster as dg
from dagster_celery import celery_executor

import kfm_dagster as kfm
from kfm_dagster.example import storms
from kfm_dagster.model import failpoints

setting = json.loads(os.environ["CLUSTER"])
assets = storms.assets(Path(setting["source"]), dg.StaticPartitionsDefinition(setting["years"]))
celery = celery_executor.configured({"broker": setting["redis"], "backend": setting["redis"]}, name="celery")

defs = dg.Definitions(
    assets=assets,
    jobs=[
        dg.define_asset_job("years", assets[:-1], executor_def=celery),
        dg.define_asset_job("summary", assets[-1:], executor_def=celery),
    ],
    resources={
        "io_manager": kfm.IdempotentIOManager(sinks=[kfm.JsonLinesSink(os.environ["CLUSTER_EVENTS"])])
    },
)


def wait_to_be_killed(point):
    """The first worker to store a `kansas` result stands still before its commit, holding the lock."""
    if point == "artifact_stored" and (context := dg.AssetExecutionContext.get()).op_def.name == "kansas":
        with suppress(FileExistsError):
            Path(os.environ["CLUSTER_VICTIM"]).symlink_to(f"{os.getpid()} {context.run.run_id}")
            signal.pause()


if "CLUSTER_VICTIM" in os.environ:
    failpoints.observers[:] = [wait_to_be_killed]
