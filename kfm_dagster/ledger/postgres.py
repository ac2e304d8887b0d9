"""The shared ledger: Postgres, with session advisory locks."""

import hashlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import sqlalchemy as sa

from kfm_dagster.ledger.session import Release
from kfm_dagster.model.errors import LedgerError

# A vanished host's locks are freed within about a minute, rather than the system's two hours.
_SESSION = (
    "SET synchronous_commit = off; SET lock_timeout = '60s'; "
    "SET tcp_keepalives_idle = 30; SET tcp_keepalives_interval = 10; SET tcp_keepalives_count = 3"
)
_BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL synchronous_commit TO DEFAULT"


class Postgres:
    def __init__(self, url: sa.URL) -> None:
        defaults = {"connect_timeout": "10", "application_name": "kfm_dagster"}
        self.engine = sa.create_engine(
            # SQLAlchemy's default driver is one that dagster-postgres does not install.
            url.set(drivername="postgresql+psycopg2", query={**defaults, **url.query}),
            pool_size=2,
            max_overflow=-1,
            pool_pre_ping=True,
            isolation_level="AUTOCOMMIT",
            hide_parameters=True,
            use_native_hstore=False,
        )
        sa.event.listen(self.engine, "connect", self._prepare)

    def _prepare(self, driver: Any, _: object) -> None:
        driver.autocommit = True
        if _backend(driver) != driver.get_backend_pid():
            self._refuse_transaction_pooling(driver)
        with driver.cursor() as cursor:
            cursor.execute(_SESSION)

    def _refuse_transaction_pooling(self, driver: Any) -> None:
        """Behind a proxy, make sure that two clients each keep a server process of their own."""
        arguments, settings = self.engine.dialect.create_connect_args(self.engine.url)
        with closing(self.engine.dialect.connect(*arguments, **settings)) as other:
            other.autocommit = True
            ours, theirs = map(
                set, zip(*((_backend(driver), _backend(other)) for _ in range(5)), strict=True)
            )
        if len(ours) > 1 or len(theirs) > 1 or ours == theirs:
            raise LedgerError(
                "The ledger URL leads to a pooler, such as PgBouncer, in transaction mode, where two clients "
                "can hold one lock. Connect to Postgres directly, or set pool_mode = session."
            )

    @contextmanager
    def transaction(self, connection: sa.Connection, exclusive: bool) -> Iterator[None]:
        # Advisory locks are granted in order. On a row, new readers would overtake a waiting writer for ever.
        lock = (
            f"pg_advisory_xact_lock{'' if exclusive else '_shared'}({_number('the order of transactions')})"
        )
        try:
            connection.exec_driver_sql(f"{_BEGIN}; SELECT {lock}")
        except BaseException:
            if not connection.invalidated:
                connection.exec_driver_sql("ROLLBACK")
            raise
        yield

    def try_lock(self, connection: sa.Connection, name: str) -> Release | None:
        number = _number(name)
        if not connection.exec_driver_sql(f"SELECT pg_try_advisory_lock({number})").scalar():
            return None

        def release() -> None:
            if connection.invalidated:
                return
            try:
                connection.exec_driver_sql(f"SELECT pg_advisory_unlock({number})")
            except sa.exc.DBAPIError:
                # The lock would stay with the pooled connection, and its next borrower would have it too.
                connection.invalidate()

        return release

    def replaced(self) -> bool:
        return False


def _number(name: str) -> int:
    return int.from_bytes(hashlib.sha256(f"kfm:{name}".encode()).digest()[:8], signed=True)


def _backend(driver: Any) -> int:
    with driver.cursor() as cursor:
        cursor.execute("SELECT pg_backend_pid()")
        return int(cursor.fetchone()[0])
