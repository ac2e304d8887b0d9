"""Dagster's temporary instances, with less work for each. Their tables and queries stay Dagster's own."""

import sqlite3
from functools import cache

import sqlalchemy as sa

_COMPILED = sa.util.LRUCache(2000)


def quicken(patch):
    for storage in ("event_log", "runs"):
        module = f"dagster._core.storage.{storage}.in_memory"
        # This reads all the migrations, to note a version that nothing ever asks for.
        patch.setattr(f"{module}.stamp_alembic_rev", lambda *_: None)
        patch.setattr(f"{module}.create_engine", _engine)


@cache
def _dialect():
    with sa.create_engine("sqlite://").connect() as connection:
        return connection.dialect


def _engine(url, **_):
    """Dagster's engine connects anew for each query, and compiles each query anew for each instance."""
    url = sa.make_url(url)
    name = f"{url.database}?mode=memory&cache=shared"
    pool = sa.QueuePool(
        lambda: sqlite3.connect(name, uri=True, check_same_thread=False), max_overflow=-1, dialect=_dialect()
    )
    return sa.Engine(pool, _dialect(), url, execution_options={"compiled_cache": _COMPILED})
