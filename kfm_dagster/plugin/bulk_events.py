"""Writing Dagster's events to Postgres in bulk. By itself, it connects anew for each one of them."""

import os
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from typing import Any

import dagster as dg
import sqlalchemy as sa

from kfm_dagster.plugin import internals

_BATCH_SIZE = 250
_pools: weakref.WeakSet[sa.Engine] = weakref.WeakSet()


@contextmanager
def batched(instance: dg.DagsterInstance) -> Iterator[None]:
    """Events that are marked as a batch are written as one, unless the user has set a size."""
    before = internals.set_event_batch_size(instance, _size(instance))
    try:
        yield
    finally:
        internals.set_event_batch_size(instance, before)


def tuned(instance: dg.DagsterInstance) -> dg.DagsterInstance:
    """For an instance that a command has opened for itself: keep its connections, and batch its events."""
    if _on_postgres(instance):
        log: Any = instance.event_log_storage
        internals.set_event_batch_size(instance, _size(instance))
        internals.replace_engines(instance, _pooled)
        log.store_event_batch = partial(_store, log, log.store_event_batch)
    return instance


def _on_postgres(instance: dg.DagsterInstance) -> bool:
    module = sys.modules.get("dagster_postgres.event_log")
    return module is not None and type(instance.event_log_storage) is module.PostgresEventLogStorage


def _size(instance: dg.DagsterInstance) -> int | None:
    return _BATCH_SIZE if _on_postgres(instance) and "DAGSTER_EVENT_BATCH_SIZE" not in os.environ else None


def _store(log: Any, stock: Callable[[list[Any]], None], events: Sequence[dg.EventLogEntry]) -> None:
    """Dagster writes a range's planned events one by one, though only the last counts for the asset's row."""
    for (kind, _), group in groupby(events, _kind_and_asset):
        *earlier, last = group
        if earlier and kind is dg.DagsterEventType.ASSET_MATERIALIZATION_PLANNED:
            with log.index_connection() as connection:
                connection.execute(log.prepare_insert_event_batch(earlier))
        elif earlier and kind is dg.DagsterEventType.ASSET_MATERIALIZATION:
            stock([*earlier, last])
            continue
        else:
            for event in earlier:
                log.store_event(event)
        log.store_event(last)


def _kind_and_asset(entry: dg.EventLogEntry) -> tuple[dg.DagsterEventType, dg.AssetKey | None]:
    event = entry.get_dagster_event()
    return event.event_type, event.asset_key


def _pooled(stock: sa.Engine) -> sa.Engine:
    """Dagster's engine still makes the connections, since it may sign in with a token."""

    def connect() -> Any:
        (made := stock.raw_connection()).detach()
        return made.dbapi_connection

    pooled = sa.create_engine(
        stock.url,
        creator=connect,
        isolation_level="AUTOCOMMIT",
        pool_size=1,
        max_overflow=-1,
        pool_pre_ping=True,
    )
    _pools.add(pooled)
    return pooled


def _leave_to_parent() -> None:
    """A body's forked worker may log, and must do that on a connection of its own."""
    for each in list(_pools):
        each.dispose(close=False)


os.register_at_fork(after_in_child=_leave_to_parent)
