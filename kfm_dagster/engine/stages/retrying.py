"""How often a step tries."""

from dataclasses import replace

from kfm_dagster.engine.budgets import is_low
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.stages.turn import Turn
from kfm_dagster.engine.work import Work
from kfm_dagster.model.labels import Protection
from kfm_dagster.model.retries import Retry


def declared_policy(engine: Engine, work: Work, protection: Protection) -> Retry:
    explicit = work.definition.retry or engine.retry
    if work.retried_outside or (protection.guarded and not explicit):
        return Retry(1)
    return explicit or Retry()


def retry_policy(turn: Turn, work: Work) -> Retry:
    """The declared policy, with half its attempts while the error budget is low."""
    retry = declared_policy(turn.engine, work, turn.protection)
    low = retry.attempts > 1 and is_low(turn.engine, turn.session, turn.definition.pipeline)
    return replace(retry, attempts=(retry.attempts + 1) // 2) if low else retry
