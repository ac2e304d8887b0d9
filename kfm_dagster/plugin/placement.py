"""Refusing steps that may run on other machines while the ledger or the store is on this one."""

import os
from logging import Logger

import dagster as dg

from kfm_dagster.engine import preflight
from kfm_dagster.engine.core import Engine
from kfm_dagster.plugin.internals import InstanceRef

# An executor that is configured may take any name, but it keeps its function.
_LOCAL_EXECUTORS = {
    each.executor_creation_fn
    for each in (dg.in_process_executor, dg.multiprocess_executor, dg.multi_or_in_process_executor)
}
_LOCAL_LAUNCHERS = {"DefaultRunLauncher", "SyncInMemoryRunLauncher"}


def refuse_if_misplaced(
    engine: Engine, job: dg.JobDefinition, instance: dg.DagsterInstance, log: Logger | None = None
) -> None:
    remote = remote_of(job, instance.get_ref() if instance.is_persistent else None)
    if problem := (remote and preflight.not_shared(engine, remote)) or next(
        preflight.unsafe_folders(engine), None
    ):
        raise dg.Failure(problem, allow_retries=False)
    if log and remote and (warning := scattered_announcements(engine, remote)):
        log.warning(warning)


def scattered_announcements(engine: Engine, remote: str) -> str | None:
    if engine.sinks is not None or engine.workers_share == "host":
        return None
    return (
        f"{remote} may run steps on other machines, but announcements go to a file in each one's home. "
        "Give the IO manager sinks=."
    )


def remote_of(job: dg.JobDefinition, instance: InstanceRef | None) -> str | None:
    """What may send the job's steps to other machines, if anything does."""
    executor = job.executor_def
    if (
        executor.executor_creation_fn not in _LOCAL_EXECUTORS
        and executor.name != "execute_in_process_executor"
    ):
        return f"The executor {executor.name}"
    # Its instance names the default launcher, and uses another.
    kind = instance.custom_instance_class_data if instance else None
    if os.environ.get("DAGSTER_CLOUD_DEPLOYMENT_NAME") or (
        kind and kind.module_name.startswith("dagster_cloud")
    ):
        return "Dagster+"
    # The launcher is only named: making it would import its library and call its cluster.
    launcher = instance.run_launcher_data if instance else None
    if launcher and launcher.class_name not in _LOCAL_LAUNCHERS:
        return f"The run launcher {launcher.class_name}"
    return None
