"""The run tags that steer a step."""

import dagster as dg

from kfm_dagster.model import flags
from kfm_dagster.model.journal import Run

REPLAY, FORCE = flags.REPLAY, flags.FORCE


def is_set(run: dg.DagsterRun, tag: str) -> bool:
    return flags.is_set(run.tags, tag)


def is_replay(run: dg.DagsterRun) -> bool:
    """For a run that has ended, whatever its tag says."""
    return run.tags.get(REPLAY, "").strip().lower() in flags.TRUE


def forced_by(run: dg.DagsterRun) -> str | None:
    """A name that a forced run shares with all its retries."""
    if not flags.is_forced(run.tags):
        return None
    tags = run.tags
    return (
        tags.get("dagster/root_backfill_id") or tags.get("dagster/backfill") or run.root_run_id or run.run_id
    )


def run_of(run: dg.DagsterRun) -> Run:
    return Run(run.run_id, run.job_name, run.tags.get("dagster/backfill"))


def location_of(run: dg.DagsterRun) -> str | None:
    """The name of the code location that launched the run, if one did."""
    return run.remote_job_origin.location_name if run.remote_job_origin else None
