"""The one resource."""

import os
from datetime import datetime
from functools import cache, partial
from pathlib import Path
from typing import Any, ClassVar

import dagster as dg
from pydantic import Field, PrivateAttr

from kfm_dagster.engine import op_outputs
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.home import calling_entry, calling_project
from kfm_dagster.engine.settings import FROM_VARIABLES, engine_from
from kfm_dagster.engine.watched import load_as_read
from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.records import Input, Slot
from kfm_dagster.plugin import internals, on_branch, passwords
from kfm_dagster.plugin.declaration import LAZY
from kfm_dagster.plugin.graph import Graph
from kfm_dagster.plugin.placement import refuse_if_misplaced
from kfm_dagster.plugin.steps import plain
from kfm_dagster.plugin.steps.loading import PromisedInput, annotation_of
from kfm_dagster.store.aws import default_client

# Any object at all, which Dagster passes on without showing it as config.
_Object: Any = dg.ResourceDependency[Any]


class IdempotentIOManager(dg.ConfigurableIOManager):
    """Stores assets by content, publishes them atomically and keeps a ledger of every version."""

    __kfm_opaque__ = True
    # Whether it ignores the environment's settings, as a test's does.
    isolated: ClassVar[bool] = False

    home: str | None = Field(
        None, description="The folder for all that is local. Default: KFM_HOME, or .kfm in the project"
    )
    ledger_url: str | None = Field(
        None,
        description="sqlite:///PATH or postgresql://... Default: KFM_LEDGER_URL, or SQLite in the home.",
        repr=False,
    )
    store_url: str | None = Field(
        None, description="A folder or s3://... Default: KFM_STORE_URL, or <home>/store"
    )
    public_url: str | None = Field(
        None, description="A place of its own for public/. Default: KFM_PUBLIC_URL"
    )
    branch: str | None = Field(
        None, description="Work on this branch, and only read production. Default: KFM_BRANCH"
    )
    allow_pickle: bool = Field(False, description="Store as a pickle what no other codec takes, and load it.")
    lock_timeout: float = Field(3600.0, description="How many seconds a step waits for its locks.")
    workers_share: str | None = Field(
        None, description='"host" or "disk", if remote steps share one. Default: KFM_WORKERS_SHARE'
    )
    ignore_reads: list[str] = Field([], description="Reads that do not count, for every asset.")
    preview: bool = Field(False, description="Show values of public data in Dagster's log, which keeps them.")
    publisher: str | None = Field(
        None, description="Who publishes the catalogues, if a dataset does not say."
    )
    contact: str | None = Field(None, description="The catalogues' email address, if a dataset gives none.")
    # dagster-aws's S3Resource. Without it, the usual AWS settings apply.
    s3: _Object = None
    # A list of kfm.Codec. They are asked in order, before ours.
    codecs: _Object = None
    # A list of sinks. Without it, announcements go to <home>/events.jsonl.
    sinks: _Object = None
    # A kfm.Retry, for assets that state none.
    retry: _Object = None
    # A list of kfm.Objectives, one for each pipeline that should not have the default ones.
    objectives: _Object = None
    # The IO manager that this one replaces. It is asked for assets that have not been published here yet.
    fallback: _Object = None
    # The folder of the default home. Without it, that is found from the file which makes this object.
    project: _Object = None
    # What tells this project from others in the ledger. Without it, the path of its definitions.
    project_id: _Object = None
    # Filled in for you: the URLs whose passwords are masked in the config.
    whole_urls: _Object = Field(None, repr=False)

    _engine: Engine | None = PrivateAttr(None)
    _reads: dict[tuple[str, str], dict[str, dict[Slot, Input]]] = PrivateAttr(default_factory=dict)

    def __init__(self, **settings: Any) -> None:
        settings["project"] = Path(settings.get("project") or calling_project()).absolute()
        settings["project_id"] = str(settings.get("project_id") or calling_entry() or settings["project"])
        if isinstance(settings.get("fallback"), IdempotentIOManager):
            raise UsageError(
                "fallback= is for the IO manager that ours replaces, and would lose the labels of one of "
                "ours. To try a change on production's data, give this manager production's settings and"
                'branch="NAME", or set KFM_BRANCH. See docs/branches.md.'
            )
        shown = passwords.masked(
            {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in settings.items()}
        )
        super().__init__(**shown)
        # Dagster has made the config by now.
        self.__dict__.update(passwords.unmasked(shown))

    @classmethod
    def configure_at_launch(cls, **settings: Any) -> Any:
        return super().configure_at_launch(**passwords.masked(settings))

    def load(
        self,
        dataset: str,
        partition: str | None = None,
        *,
        sequence: int | None = None,
        as_of: datetime | None = None,
    ) -> Any:
        """The published value, or an earlier one by sequence number or by time. It works outside a run."""
        engine = engine_of(self)
        return load_as_read(engine, Slot(dataset, str(partition or "")), sequence, as_of)

    def __kfm_engine__(self) -> Engine:
        """An Airflow task takes this object as its `manager=` too."""
        return engine_of(self)

    def setup_for_execution(self, context: dg.InitResourceContext) -> None:
        if context.run and (_setting(self.branch) or os.environ.get("KFM_BRANCH")):
            on_branch.refuse_run(engine_of(self), IdempotentIOManager)

    def handle_output(self, context: dg.OutputContext, obj: Any) -> None:
        if isinstance(obj, plain.AlreadyPublished):
            if obj.reported:
                internals.without_materialization(context)
            return
        if context.has_asset_key:
            plain.publish(engine_of(self), context, obj, self._reads.get(_step_of(context), {}))
        else:
            op_outputs.save(engine_of(self), context.get_identifier(), obj)

    def load_input(self, context: dg.InputContext) -> Any:
        engine = engine_of(self)
        if not context.has_asset_key:
            return op_outputs.load(engine, context.get_identifier(), annotation_of(context))
        promised = PromisedInput(engine, context, self.fallback)
        if (context.definition_metadata or {}).get(LAZY):
            return promised
        if running := internals.step_of(context):
            on_branch.refuse_reader(engine, running)
            refuse_if_misplaced(engine, running.job, running.instance)
        heads = promised.heads()
        if (step := _step_of(context)) == ("", ""):
            return promised.load(heads, fans_in=False)
        self._reads.setdefault(step, {})[context.name] = {each.slot: each for each in heads}
        return promised.load(heads, fans_in=Graph.fans_in(context))


def _step_of(context: dg.InputContext | dg.OutputContext) -> tuple[str, str]:
    """Empty outside a run."""
    step = internals.step_of(context)
    return (step.run.run_id, step.key) if step else ("", "")


def engine_in(resources: object, key: str, user: str) -> Engine:
    """The engine behind a context's resource. `user` says who needs it."""
    manager = getattr(resources, key, None)
    if (
        isinstance(manager, dg.IOManager)
        and key != "io_manager"
        and not isinstance(manager, IdempotentIOManager)
    ):
        raise UsageError(
            f"{user} has the io_manager_key {key}, which is not our IO manager. To gate and version it, and "
            f'fill {key} too, write copy_to="{key}" in its place.'
        )
    if not isinstance(manager, IdempotentIOManager):
        raise UsageError(
            f'{user} needs our IO manager. Add resources={{"{key}": kfm.IdempotentIOManager()}}.'
        )
    return engine_of(manager)


def engine_of(manager: IdempotentIOManager) -> Engine:
    if manager._engine is None:
        manager._engine = engine_from(
            Path(manager.project),
            {name: _setting(getattr(manager, name)) for name in FROM_VARIABLES},
            {} if manager.isolated else os.environ,
            s3_client=cache(partial(_s3_client, manager.s3)),
            allow_pickle=manager.allow_pickle,
            codecs=() if manager.codecs is None else manager.codecs,
            sinks=manager.sinks,
            retry=manager.retry,
            objectives=manager.objectives or (),
            lock_timeout=manager.lock_timeout,
            ignore_reads=manager.ignore_reads,
            preview=manager.preview,
            project_id=manager.project_id,
            isolated=manager.isolated,
            publisher=_setting(manager.publisher) or None,
            contact=_setting(manager.contact) or None,
        )
    return manager._engine


def _setting(value: str | None) -> str:
    # Dagster resolves an EnvVar only inside a run.
    if isinstance(value, dg.EnvVar):
        if (found := value.get_value()) is None:
            raise UsageError(f"The IO manager needs the environment variable {value.env_var_name}. Set it.")
        return found
    return value or ""


def _s3_client(resource: Any) -> Any:
    if resource is None:
        return default_client("s3")
    # boto3 counts retries here, and its own would multiply with ours.
    return resource.process_config_and_initialize().model_copy(update={"max_attempts": 0}).get_client()
