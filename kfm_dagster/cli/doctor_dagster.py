"""The part of `kfm doctor` that looks at the Dagster instance."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import dagster as dg
import sqlalchemy as sa

from kfm_dagster.cli.workspace import Workspace
from kfm_dagster.engine import preflight
from kfm_dagster.engine.maintenance.doctor import Finding
from kfm_dagster.model.errors import UsageError
from kfm_dagster.plugin.internals import InstanceRef, instance_settings
from kfm_dagster.plugin.placement import remote_of, scattered_announcements

_START = "Start it with `dagster-daemon run`, or on your own machine with `dagster dev`."


def check_dagster(workspace: Workspace) -> Iterator[Finding]:
    sensors = {each.name for each in workspace.definitions.sensors or ()}
    prefixes = [name.removesuffix("outbox") for name in sensors if name.endswith("_outbox")]
    ours = {prefix + job for prefix in prefixes for job in ("sources", "outbox", "heads", "queue")} & sensors
    if not ours:
        problem = "There are no kfm sensors, so nothing watches the sources or retries a delivery."
        yield Finding("dagster", "note", problem, "Add sensors=kfm.sensors(assets) to the definitions.")
    home = os.environ.get("DAGSTER_HOME")
    if not home:
        problem = "DAGSTER_HOME is not set, so Dagster forgets its runs. The ledger does not."
        yield Finding("dagster", "note", problem, "Set it to a folder that holds your dagster.yaml.")
        yield from _placement(workspace, None)
        return
    folder = Path(home).expanduser()
    if not (folder.is_absolute() and folder.is_dir()):
        problem = f"DAGSTER_HOME is {home}, which is not the absolute path of a folder."
        yield Finding("dagster", "fault", problem, "Make the folder, and give its whole path.")
        return
    try:
        yield from _instance(workspace, folder, ours)
    # Dagster's own messages quote the settings, passwords included.
    except Exception as error:
        problem = f"The instance in {home} cannot be read: {type(error).__name__}."
        fix = "Check its dagster.yaml and its database. For the details, run: dagster instance info"
        yield Finding("dagster", "fault", problem, fix)


def _instance(workspace: Workspace, folder: Path, ours: set[str]) -> Iterator[Finding]:
    settings, _ = instance_settings(str(folder))
    postgres = settings.get("storage", {}).get("postgres")
    if postgres and _driver(postgres) != "psycopg2":
        problem = "The storage in dagster.yaml would get a driver that dagster-postgres cannot use."
        fix = "Put scheme: postgresql+psycopg2 under postgres_db, or start postgres_url with that."
        yield Finding("dagster", "fault", problem, fix)
        return
    # Opening an instance would make its tables.
    as_is = {"storage": {"postgres": {**postgres, "should_autocreate_tables": False}}} if postgres else {}
    reference = InstanceRef.from_dir(str(folder), overrides=as_is)
    yield from _placement(workspace, reference)
    beats: list[bool | None] = []
    stopped: list[str] = []
    if settings.keys() & {"storage", "run_storage"} or (folder / "history").exists():
        with dg.DagsterInstance.from_ref(reference) as instance, suppress(sa.exc.ProgrammingError):
            beats = [each.healthy for each in instance.get_daemon_statuses(["SENSOR"]).values()]
            states = instance.all_instigator_state()
            stopped = sorted(ours & {each.instigator_name for each in states if not each.is_running})
    for name in stopped:
        yield Finding("dagster", "fault", f"The sensor {name} is stopped.", "Turn it on under Automation.")
    if any(beats):
        yield Finding("dagster", "ok", f"The daemon of {folder} is running.")
    else:
        problem = f"The daemon of {folder} is not running, so no sensor ticks."
        yield Finding("dagster", "fault" if ours else "note", problem, _START)


def _driver(postgres: dict[str, Any]) -> str:
    given = postgres.get("postgres_url") or postgres["postgres_db"].get("scheme", "postgresql")
    text = os.environ[given["env"]] if isinstance(given, dict) else given
    return sa.make_url(text if "postgres_url" in postgres else f"{text}://").get_driver_name()


def _placement(workspace: Workspace, reference: InstanceRef | None) -> Iterator[Finding]:
    jobs = workspace.definitions.resolve_all_job_defs()
    # A ledger or store URL that is wrong has been reported already.
    with suppress(UsageError):
        for remote in sorted({remote_of(job, reference) or "" for job in jobs} - {""}):
            for judge in (preflight.not_shared, scattered_announcements):
                if problem := judge(workspace.engine, remote):
                    yield Finding("dagster", "fault", problem, "See docs/deployment.md.")
