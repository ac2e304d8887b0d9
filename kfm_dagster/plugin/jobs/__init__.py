"""`kfm.jobs`: an operator's views and decisions as Dagster jobs, each with a form in the UI."""

import inspect
import traceback
from collections.abc import Callable, Iterable
from typing import Any, get_type_hints

import dagster as dg

from kfm_dagster.model.errors import is_quotable
from kfm_dagster.plugin import hints
from kfm_dagster.plugin.jobs import approvals, branches, controls, erasure, held, outbox, versions, views
from kfm_dagster.plugin.jobs.call import Call, opened

_Action = Callable[[Call, Any], None]
_ACTIONS: tuple[_Action, ...] = (
    *(views.plan, views.history, views.verify),
    *(held.held, approvals.approve, approvals.reject, approvals.revoke),
    *(versions.rollback, versions.invalidate, versions.accept, versions.withdraw),
    *(erasure.takedown, erasure.purge, erasure.places),
    *(controls.freeze, controls.unfreeze, controls.override),
    *(outbox.outbox, outbox.skip),
    branches.stage,
)
# A run whose worker died may be retried. A refusal is an answer, and a retry could get past it unseen.
_TAGS = {"dagster/retry_on_asset_or_op_failure": "false"}


def jobs(
    *, io_manager_key: str = "io_manager", assets: Iterable[dg.AssetsDefinition] = ()
) -> list[dg.JobDefinition]:
    """Jobs to see what waits and to take every decision, such as kfm_held, kfm_approve and kfm_rollback.

    Args:
        io_manager_key: The key of the kfm.IdempotentIOManager. Any but the default ends the jobs' names.
        assets: Needed only for `execute_in_process`, where Dagster does not tell a job of the assets.
    """
    given = list(assets)
    return [_job(action, io_manager_key, given) for action in _ACTIONS]


def _job(action: _Action, key: str, assets: list[dg.AssetsDefinition]) -> dg.JobDefinition:
    name, kind = hints.job_name(action.__name__, key), get_type_hints(action)["form"]

    @dg.op(
        name=f"{name}_form",
        description=inspect.getdoc(action),
        config_schema=kind.to_fields_dict(),
        required_resource_keys={key},
        out=dg.Out(dg.Nothing),
    )
    def step(context: dg.OpExecutionContext) -> None:
        form = kind(**context.op_config)
        try:
            with opened(context, key, assets, form) as call:
                return action(call, form)
        except Exception as error:
            problem = _shown(error)
        # Out here, since Dagster would log the error that was being handled.
        raise dg.Failure(hints.with_jobs(problem, io_manager_key=key), allow_retries=False)

    @dg.job(name=name, description=inspect.getdoc(action), executor_def=dg.in_process_executor, tags=_TAGS)
    def job() -> None:
        step()

    return job


def _shown(error: Exception) -> str:
    if is_quotable(error):
        return str(error)
    *_, place = traceback.extract_tb(error.__traceback__)
    return (
        f"{type(error).__name__} was raised in {place.name}, at {place.filename}:{place.lineno}. Its message "
        "may quote protected data, so it is not logged. The same command in a terminal shows it."
    )
