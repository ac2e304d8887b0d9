"""The shared ledger: Postgres, with session advisory locks."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any
from urllib.parse import quote

import sqlalchemy as sa
from psycopg2.extensions import encodings

from kfm_dagster.ledger.connection import CONNECT_SECONDS, Connection
from kfm_dagster.ledger.driver import run
from kfm_dagster.ledger.schema import VERSION_TABLE
from kfm_dagster.ledger.session import Release
from kfm_dagster.model.errors import LedgerError

# Each side notices a vanished host within about a minute, rather than the system's two hours.
_CLIENT = {
    "application_name": "kfm_dagster",
    "connect_timeout": str(CONNECT_SECONDS),
    "keepalives_idle": "30",
    "keepalives_interval": "10",
    "keepalives_count": "3",
}
_SESSION = (
    "SET synchronous_commit = off; SET lock_timeout = '60s'; "
    "SET tcp_keepalives_idle = 30; SET tcp_keepalives_interval = 10; SET tcp_keepalives_count = 3; "
    # A lock's holder is idle while its body runs, and a commit waits for the store, a hook or a decision.
    # Older servers lack some of these settings.
    "SELECT set_config(name, '0', false) FROM unnest(ARRAY['idle_session_timeout', 'statement_timeout', "
    "'idle_in_transaction_session_timeout', 'transaction_timeout']) AS name "
    "WHERE current_setting(name, true) IS NOT NULL"
)
# Each schema that has a ledger, and whether it is the one that this connection finds.
_LEDGERS = (
    "SELECT nspname, pg_table_is_visible(pg_class.oid) FROM pg_class "
    f"JOIN pg_namespace ON pg_namespace.oid = relnamespace WHERE relname = '{VERSION_TABLE}' ORDER BY nspname"
)
# Whether the connection itself names a schema that it may use, rather than taking the role's default.
_CHOSEN = (
    "SELECT source IN ('client', 'session') AND current_schema() IS NOT NULL "
    "FROM pg_settings WHERE name = 'search_path'"
)
# A lock's holder adds its own name to its connection's, which every role can see.
_HELD_BY = " for "
_TRY = "SELECT pg_try_advisory_lock(%s), set_config('application_name', %s, false)"
_HOLDER = (
    "SELECT application_name FROM pg_locks JOIN pg_stat_activity USING (pid) "
    "WHERE locktype = 'advisory' AND granted AND objsubid = 1 AND datname = current_database() "
    "AND (classid::bigint << 32) | objid::bigint = %s"
)
_BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL synchronous_commit TO DEFAULT"


class Postgres:
    def __init__(self, url: sa.URL) -> None:
        # Advisory locks belong to the whole database, so their names start with the ledger's schema.
        self._schema = "public"
        self.engine = sa.create_engine(
            # SQLAlchemy's default driver is one that dagster-postgres does not install.
            url.set(drivername="postgresql+psycopg2", query={**_CLIENT, **url.query}),
            connect_args={"connection_factory": Connection},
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
        driver.backend = _backend(driver)
        if driver.backend != driver.get_backend_pid():
            self._refuse_transaction_pooling(driver)
        with driver.cursor() as cursor:
            cursor.execute(_SESSION)

    def _refuse_transaction_pooling(self, driver: Any) -> None:
        """Behind a proxy, make sure that two clients each keep a server process of their own."""
        arguments, settings = self.engine.dialect.create_connect_args(self.engine.url)
        with closing(
            self.engine.dialect.connect(*arguments, **settings, connection_factory=Connection)
        ) as other:
            other.autocommit = True
            ours, theirs = map(
                set, zip(*((_backend(driver), _backend(other)) for _ in range(5)), strict=True)
            )
        if len(ours) > 1 or len(theirs) > 1 or ours == theirs:
            raise LedgerError(
                "The ledger URL leads to a pooler, such as PgBouncer, in transaction mode, where two clients "
                "can hold one lock. Connect to Postgres directly, or set pool_mode = session."
            )

    def locate(self, connection: sa.Connection) -> None:
        ledgers: dict[str, bool] = {row[0]: row[1] for row in connection.exec_driver_sql(_LEDGERS)}
        if found := [name for name, ours in ledgers.items() if ours]:
            [self._schema] = found
        elif ledgers and not connection.exec_driver_sql(_CHOSEN).scalar():
            first = self.engine.dialect.identifier_preparer.quote(next(iter(ledgers))).replace("%%", "%")
            option = quote(first.replace("\\", "\\\\").replace(" ", "\\ "))
            raise LedgerError(
                f"The database has a ledger in the schema {' and in '.join(ledgers)}, which this role does "
                "not find, so it would make a second one. To share it, give the role USAGE on the schema "
                f"and its rights on the tables, and end KFM_LEDGER_URL with ?options=-csearch_path%3D{option}"
                " (for a separate ledger, name another schema in that way)."
            )

    @contextmanager
    def transaction(self, connection: sa.Connection, exclusive: bool) -> Iterator[str]:
        # Advisory locks are granted in order. On a row, new readers would overtake a waiting writer for ever.
        number = self._number("the order of transactions")
        lock = f"pg_advisory_xact_lock{'' if exclusive else '_shared'}({number})"
        yield f"{_BEGIN}; SELECT {lock}"

    def spelt_out(self, connection: sa.Connection, text: str, parameters: Any) -> str:
        driver: Any = connection.connection.dbapi_connection
        return str(driver.cursor().mogrify(text, parameters).decode(encodings[driver.encoding]))

    def try_locks(self, connection: sa.Connection, names: Sequence[str]) -> tuple[list[bool], Release]:
        numbers = [self._number(name) for name in names]
        [taken] = run(connection, f"SELECT {', '.join(f'pg_try_advisory_lock({each})' for each in numbers)}")
        held = [number for number, ours in zip(numbers, taken, strict=True) if ours]
        return list(taken), partial(_release, connection, held)

    def try_lock(self, connection: sa.Connection, name: str, holder: str = "") -> Release | None:
        number, application = self._number(name), str(self.engine.url.query["application_name"])
        called = f"{application}{_HELD_BY}{holder}" if holder else application
        [(taken, _)] = run(connection, _TRY, (number, called))
        return partial(_release, connection, [number]) if taken else None

    def holder(self, connection: sa.Connection, name: str) -> str:
        called: str = connection.exec_driver_sql(_HOLDER, (self._number(name),)).scalar() or ""
        return called.rpartition(_HELD_BY)[2] if _HELD_BY in called else ""

    def replaced(self) -> bool:
        return False

    def _number(self, name: str) -> int:
        # In `public`, workers of every release must agree on the numbers.
        scope = "" if self._schema == "public" else f"{self._schema}\0"
        return int.from_bytes(hashlib.sha256(f"{scope}kfm:{name}".encode()).digest()[:8], signed=True)


def _release(connection: sa.Connection, numbers: Sequence[int]) -> None:
    if connection.invalidated or not numbers:
        return
    try:
        run(connection, f"SELECT {', '.join(f'pg_advisory_unlock({each})' for each in numbers)}")
    except sa.exc.DBAPIError:
        # The lock would stay with the pooled connection, and its next borrower would have it too.
        connection.invalidate()


def _backend(driver: Any) -> int:
    with driver.cursor() as cursor:
        cursor.execute("SELECT pg_backend_pid()")
        return int(cursor.fetchone()[0])
