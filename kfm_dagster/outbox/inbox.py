"""For a receiver: applying each announcement once, in its own database."""

from typing import TYPE_CHECKING

import sqlalchemy as sa

from kfm_dagster.model.errors import UsageError

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

_CREATE = sa.text(
    "CREATE TABLE IF NOT EXISTS kfm_inbox "
    "(consumer TEXT NOT NULL, outbox_id TEXT NOT NULL, PRIMARY KEY (consumer, outbox_id))"
)
# Postgres fails the second of two transactions that create one table, even with IF NOT EXISTS.
_ONE_CREATOR = sa.text("SELECT pg_advisory_xact_lock(hashtext('kfm_inbox'))")
_CLAIM = sa.text(
    "INSERT INTO kfm_inbox (consumer, outbox_id) VALUES (:consumer, :outbox_id) "
    "ON CONFLICT DO NOTHING RETURNING 1"
)


class Inbox:
    """Remembers ids in the table `kfm_inbox`, which it creates. Each `consumer` has a memory of its own."""

    def __init__(self, engine: sa.Engine, *, consumer: str = "default") -> None:
        if engine.dialect.name not in ("sqlite", "postgresql"):
            raise UsageError(f"An Inbox needs SQLite or Postgres, not {engine.dialect.name}.")
        self.consumer = consumer
        with engine.begin() as connection:
            if sa.inspect(connection).has_table("kfm_inbox"):
                return
            if engine.dialect.name == "postgresql":
                connection.execute(_ONE_CREATOR)
            connection.execute(_CREATE)

    def claim(self, connection: "sa.Connection | Session", outbox_id: str) -> bool:
        """Whether the id is new. Apply the change in this transaction: a rollback frees the id again."""
        if not isinstance(outbox_id, str) or not outbox_id:
            raise UsageError("claim needs the announcement's outbox_id, as text.")
        return bool(connection.execute(_CLAIM, {"consumer": self.consumer, "outbox_id": outbox_id}).all())
