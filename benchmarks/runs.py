"""Dagster runs on an instance on disk. Nothing here imports kfm_dagster, so the stock side pays nothing."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import dagster as dg

_SILENT = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}


def instance_in(folder: Path) -> dg.DagsterInstance:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "dagster.yaml").write_text("telemetry: {enabled: false}\n")
    return dg.DagsterInstance.from_config(str(folder))


def materialize(
    assets: Sequence[Any], instance: dg.DagsterInstance, manager: Any = None, keys: Sequence[str] = ()
) -> dg.ExecuteInProcessResult:
    """One run, for one partition or a range of them. Without a manager, Dagster's default one is used."""
    tags = {}
    if len(keys) > 1:
        tags = {"dagster/asset_partition_range_start": keys[0], "dagster/asset_partition_range_end": keys[-1]}
    return dg.materialize(
        assets,
        instance=instance,
        resources={"io_manager": manager} if manager else {},
        run_config=_SILENT,
        partition_key=keys[0] if len(keys) == 1 else None,
        tags=tags,
    )


def shown(result: dg.ExecuteInProcessResult, name: str) -> list[Any]:
    """One entry of each materialization's metadata."""
    events = result.get_asset_materialization_events()
    return [event.materialization.metadata[name].value for event in events]
