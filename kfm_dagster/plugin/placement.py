"""Noticing that steps may run on other machines while the ledger or the store is on this one."""

from logging import Logger

import dagster as dg

from kfm_dagster.engine.core import Engine
from kfm_dagster.plugin.internals import InstanceRef
from kfm_dagster.store.local import LocalBlobs

_LOCAL_EXECUTORS = {
    "in_process",
    "multiprocess",
    "multi_or_in_process_executor",
    "execute_in_process_executor",
}
_LOCAL_LAUNCHERS = {"DefaultRunLauncher", "SyncInMemoryRunLauncher"}


def warn_if_misplaced(
    engine: Engine, job: dg.JobDefinition, instance: dg.DagsterInstance, log: Logger
) -> None:
    if problem := misplaced(engine, job, instance.get_ref() if instance.is_persistent else None):
        log.warning(problem)


def misplaced(engine: Engine, job: dg.JobDefinition, instance: InstanceRef | None) -> str | None:
    """A warning, if something that all steps must share would be each machine's own."""
    if (remote := _remote(job, instance)) is None:
        return None
    folders = [half for half in (engine.store.private, engine.store.public) if isinstance(half, LocalBlobs)]
    local = {
        "the ledger is SQLite (set KFM_LEDGER_URL to postgresql://...)": engine.embedded,
        "the store is a folder (set KFM_STORE_URL, and any KFM_PUBLIC_URL, to s3://...)": bool(folders),
        "announcements go to a file in the home (give the IO manager sinks=)": engine.sinks is None,
    }
    if not (causes := [cause for cause, found in local.items() if found]):
        return None
    return (
        f"{remote} may run steps on other machines, but {' and '.join(causes)}. "
        "Each machine would keep its own, and miss what the others publish."
    )


def _remote(job: dg.JobDefinition, instance: InstanceRef | None) -> str | None:
    if job.executor_def.name not in _LOCAL_EXECUTORS:
        return f"The executor {job.executor_def.name}"
    # The launcher is only named: making it would import its library and call its cluster.
    launcher = instance.run_launcher_data if instance else None
    if launcher and launcher.class_name not in _LOCAL_LAUNCHERS:
        return f"The run launcher {launcher.class_name}"
    return None
