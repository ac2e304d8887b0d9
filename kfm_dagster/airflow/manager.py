"""Where tasks keep their results, and how other code reads them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.home import calling_project
from kfm_dagster.engine.settings import FROM_VARIABLES, engine_from
from kfm_dagster.engine.watched import load_as_read
from kfm_dagster.model.codec import Codec
from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.records import Slot
from kfm_dagster.model.retries import Retry
from kfm_dagster.outbox.receivers import Follower, Sink
from kfm_dagster.telemetry.objectives import Objectives

_Place = str | os.PathLike[str] | None


def _project() -> Path:
    """Airflow opens every file under its folder of DAGs, so the home lies beside that."""
    found = calling_project()
    return found.parent if found.name == "dags" else found


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Manager:
    """The ledger, store and sinks of some tasks. Its settings are those of `kfm.IdempotentIOManager`."""

    __kfm_opaque__ = True

    home: _Place = None
    ledger_url: str | None = None
    store_url: _Place = None
    public_url: _Place = None
    workers_share: str | None = None
    branch: str | None = None
    allow_pickle: bool = False
    lock_timeout: float = 3600.0
    ignore_reads: Sequence[str] = ()
    publisher: str | None = None
    contact: str | None = None
    codecs: Sequence[Codec] = ()
    sinks: Sequence[Sink | Follower] | None = None
    retry: Retry | None = None
    objectives: Sequence[Objectives] = ()
    project: str | os.PathLike[str] = field(default_factory=_project)
    # What tells this Airflow from another that has the same ledger and the same DAG ids.
    project_id: str = "airflow"

    @cached_property
    def engine(self) -> Engine:
        return engine_from(
            Path(self.project).absolute(),
            {name: os.fspath(getattr(self, name) or "") for name in FROM_VARIABLES},
            os.environ,
            allow_pickle=self.allow_pickle,
            codecs=self.codecs,
            sinks=self.sinks,
            retry=self.retry,
            objectives=self.objectives,
            lock_timeout=self.lock_timeout,
            ignore_reads=self.ignore_reads,
            project_id=self.project_id,
            publisher=self.publisher,
            contact=self.contact,
        )

    def __kfm_engine__(self) -> Engine:
        return self.engine

    def load(
        self,
        dataset: str,
        partition: str | None = None,
        *,
        sequence: int | None = None,
        as_of: datetime | None = None,
    ) -> Any:
        """The published value, or an earlier one by sequence number or by time. It works outside a run."""
        return load_as_read(self.engine, Slot(dataset, str(partition or "")), sequence, as_of)


def checked(manager: object) -> Any:
    """What `manager=` was given, or the default."""
    if manager is not None and not hasattr(manager, "__kfm_engine__"):
        raise UsageError(
            f"manager= takes a kfm_dagster.airflow.Manager(...), not a {type(manager).__name__}."
        )
    return Manager() if manager is None else manager
