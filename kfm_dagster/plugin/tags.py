"""The run tags that steer a step."""

import dagster as dg

from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.journal import Run

REPLAY = "kfm/replay"
FORCE = "kfm/force"
_TRUE = ("true", "1", "yes")


def is_set(run: dg.DagsterRun, tag: str) -> bool:
    value = run.tags.get(tag, "false").strip().lower()
    if value not in ("true", "false", "1", "0", "yes", "no"):
        raise UsageError(f"The run tag {tag} must be true or false, not {run.tags[tag]!r}.")
    return value in _TRUE


def is_replay(run: dg.DagsterRun) -> bool:
    """For a run that has ended, whatever its tag says."""
    return run.tags.get(REPLAY, "").strip().lower() in _TRUE


def forced_by(run: dg.DagsterRun) -> str | None:
    """A name that a forced run shares with all its retries."""
    if not is_set(run, FORCE):
        return None
    if is_set(run, REPLAY):
        raise UsageError(f"A run cannot be tagged both {FORCE} and {REPLAY}, since a replay changes nothing.")
    tags = run.tags
    return (
        tags.get("dagster/root_backfill_id") or tags.get("dagster/backfill") or run.root_run_id or run.run_id
    )


def run_of(run: dg.DagsterRun) -> Run:
    return Run(run.run_id, run.job_name, run.tags.get("dagster/backfill"))


def location_of(run: dg.DagsterRun) -> str | None:
    """The name of the code location that launched the run, if one did."""
    return run.remote_job_origin.location_name if run.remote_job_origin else None
