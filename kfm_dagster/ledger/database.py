"""Opening a ledger: its dialect, its format, and one pool of connections for each process."""

import os
import sqlite3
import threading
from contextlib import AbstractContextManager
from pathlib import Path

import sqlalchemy as sa

from kfm_dagster.ledger import rights
from kfm_dagster.ledger.schema import REVISION, VERSION_TABLE
from kfm_dagster.ledger.session import Dialect, Session, connect
from kfm_dagster.model.errors import LedgerError, UsageError

_MOST_OPEN = 4
_open: dict[tuple[int, str], "Database"] = {}
_opening = threading.Lock()


class Database:
    def __init__(self, url: str, *, upgrade: bool = True) -> None:
        self._name = safe_url(url)
        try:
            self.dialect = _dialect(_parse(url))
        except (sqlite3.DatabaseError, OSError) as error:
            raise LedgerError(
                f"The ledger at {self._name} cannot be opened: {getattr(error, 'strerror', None) or error}. "
                "Check KFM_HOME and KFM_LEDGER_URL, and that this user may write there."
            ) from error
        # The stores whose history this ledger is known to hold.
        self.matched_stores: set[str] = set()
        with self.session() as session, session.explained():
            # In this order, a ledger that another process makes meanwhile is located too.
            outdated = upgrade and _revision(session) != REVISION
            self.dialect.locate(session.connection)
            if outdated:
                # Until a ledger is located, this lock is the same in every schema.
                with session.locked(["migrations"], wait=600), session.transaction():
                    self.dialect.locate(session.connection)
                    self._upgrade(session)
                self.dialect.locate(session.connection)

    def session(self) -> AbstractContextManager[Session]:
        return connect(self.dialect, self._name)

    def revision(self) -> str | None:
        """The ledger's format, or None if it has no tables yet."""
        with self.session() as session, session.explained():
            return _revision(session)

    def _upgrade(self, session: Session) -> None:
        from alembic import command
        from alembic.config import Config

        found = _revision(session)
        if found is not None and found > REVISION:
            raise LedgerError(
                f"The ledger at {self._name} has format {found}, from a newer release of kfm_dagster; "
                f"this one knows formats up to {REVISION}. Upgrade kfm_dagster. Nothing was changed."
            )
        config = Config(attributes={"connection": session.connection})
        config.set_main_option("script_location", "kfm_dagster.ledger:migrations")
        rights.make_tables_beside_ours(session)
        with rights.passed_on(session):
            command.upgrade(config, "head")


def open_database(url: str) -> Database:
    """The ledger at `url`, created or upgraded if need be."""
    # Connections must not cross a fork.
    key = (os.getpid(), url)
    with _opening:
        database = _open.pop(key, None)
        if database and database.dialect.replaced():
            database.dialect.engine.dispose()
            database = None
        _open[key] = database = database or Database(url)
        for old in [each for each in _open if each[0] == key[0]][:-_MOST_OPEN]:
            _open.pop(old).dialect.engine.dispose()
        return database


def database_exists(url: str) -> bool:
    """Whether there is a ledger at `url`. Asking makes none."""
    if is_embedded(url):
        return Path(_parse(url).database or "").exists()
    if (os.getpid(), url) in _open:
        return True
    database = Database(url, upgrade=False)
    try:
        return database.revision() is not None
    finally:
        database.dialect.engine.dispose()


def safe_url(url: str) -> str:
    """The URL without a password, which may stand in its query too."""
    parsed = _parse(url)
    return f"sqlite:///{parsed.database}" if is_embedded(url) else parsed.set(query={}).render_as_string()


def is_embedded(url: str) -> bool:
    return _parse(url).get_backend_name() == "sqlite"


def _parse(url: str) -> sa.URL:
    # A path is taken as it is: URL parsing would read `?` and `%` in a folder's name.
    if url.startswith("sqlite:///") and url != "sqlite:///:memory:":
        return sa.URL.create("sqlite", database=url.removeprefix("sqlite:///"))
    try:
        parsed = sa.make_url(url)
    except (sa.exc.ArgumentError, ValueError):
        parsed = None
    if parsed is None or parsed.get_backend_name() not in ("postgresql", "postgres"):
        raise UsageError("The ledger URL must be sqlite:///PATH or postgresql://USER@HOST/DATABASE.")
    if "@" in (parsed.host or ""):
        raise UsageError("The ledger URL's password holds an @. Write it as %40.")
    return parsed


def _dialect(url: sa.URL) -> Dialect:
    if url.get_backend_name() == "sqlite":
        from kfm_dagster.ledger.sqlite import SQLite

        return SQLite(Path(url.database or "").absolute())
    from kfm_dagster.ledger.postgres import Postgres

    return Postgres(url)


def _revision(session: Session) -> str | None:
    if not sa.inspect(session.connection).has_table(VERSION_TABLE):
        return None
    found: str | None = session.execute(sa.text(f"SELECT version_num FROM {VERSION_TABLE}")).scalar()
    return found
