"""The resource, the sensors and the jobs, from a few lines of YAML."""

from typing import Annotated, Any

import dagster as dg
from pydantic import Field

from kfm_dagster.plugin.io_manager import IdempotentIOManager
from kfm_dagster.plugin.jobs import jobs
from kfm_dagster.plugin.sensing.sensors import sensors_of_all

# YAML has only text for these, so they come from template variables.
_Object = Annotated[Any, dg.Resolver.default(model_field_type=str | None)]


class KfmComponent(dg.Component, dg.Model, dg.Resolvable):
    """Makes kfm_dagster the project's IO manager, with its sensors and its jobs for operators.

    Every attribute is optional. Those of the IO manager mean what they mean on `kfm.IdempotentIOManager`.
    """

    home: str | None = Field(
        None, description="The folder for all that is local. Default: KFM_HOME, or .kfm in the project"
    )
    ledger_url: str | None = Field(None, description="Default: KFM_LEDGER_URL, or SQLite.", repr=False)
    store_url: str | None = Field(None, description="Default: KFM_STORE_URL, or <home>/store")
    public_url: str | None = Field(None, description="A place of its own for public/.")
    allow_pickle: bool = Field(False, description="Store as a pickle what no other codec takes.")
    lock_timeout: float | None = Field(None, description="How many seconds a step waits for its locks.")
    branch: str | None = Field(None, description="Work on this branch, and only read production.")
    workers_share: str | None = Field(None, description='"host" or "disk", if remote steps share one.')
    ignore_reads: list[str] | None = Field(None, description="Reads that do not count, for every asset.")
    preview: bool = Field(False, description="Show values of public data in Dagster's log.")
    project_id: str | None = Field(None, description="What tells this project from others in the ledger.")
    publisher: str | None = Field(None, description="Who publishes the catalogues.")
    contact: str | None = Field(None, description="The catalogues' email address.")
    s3: _Object = Field(None, description="A template variable that gives an S3Resource.")
    codecs: _Object = Field(None, description="A template variable that gives a list of kfm.Codec.")
    sinks: _Object = Field(None, description="A template variable that gives a list of sinks.")
    retry: _Object = Field(None, description="A template variable that gives a kfm.Retry.")
    objectives: _Object = Field(None, description="A template variable that gives a list of kfm.Objectives.")
    fallback: _Object = Field(None, description="A template variable that gives the IO manager used before.")

    io_manager_key: str = Field("io_manager", description="The resource's key.")
    sensors: bool = Field(True, description="Add the sensors. They ask for runs of @kfm.asset only.")
    queue_url: str | None = Field(None, description="An SQS queue of envelopes, which gets a sensor too.")
    jobs: bool = Field(True, description="Add the jobs, with which an operator works from the UI.")

    def build_defs(self, context: dg.ComponentLoadContext) -> dg.Definitions:
        key = self.io_manager_key
        settings = {k: v for k, v in self if k in IdempotentIOManager.model_fields and v is not None}
        return dg.Definitions(
            resources={key: IdempotentIOManager(project=context.project_root, **settings)},
            sensors=sensors_of_all(key, self.queue_url) if self.sensors else None,
            jobs=jobs(io_manager_key=key) if self.jobs else None,
        )
