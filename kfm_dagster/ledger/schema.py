"""The ledger's tables. Records are JSON text, since a JSON column would rewrite what was hashed.

Every name starts with `kfm_`, so the ledger can share a database with Dagster and with the user's tables.
"""

from typing import Any

import sqlalchemy as sa

REVISION = "0002"
VERSION_TABLE = "kfm_version"

metadata = sa.MetaData()

# SQLite numbers rows by itself only in a column that is spelt INTEGER.
_ROW_ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def _slot(*, primary_key: bool = False) -> list[sa.Column[Any]]:
    return [
        sa.Column(name, sa.Text, nullable=False, primary_key=primary_key) for name in ("dataset", "partition")
    ]


def _record() -> sa.Column[str]:
    return sa.Column("record", sa.Text, nullable=False)


# The record is the SlotState that the journal adds up to. The other columns repeat parts of it, for queries.
slots = sa.Table(
    "kfm_slots",
    metadata,
    *_slot(primary_key=True),
    sa.Column("fence", sa.BigInteger, nullable=False),
    sa.Column("sequence", sa.Integer, nullable=False),
    sa.Column("running", sa.Integer, nullable=False),
    sa.Column("public", sa.Integer, nullable=False),
    sa.Column("changed_at", sa.Double, nullable=False),
    _record(),
    sa.Index("kfm_slots_running", "running"),
    sa.Index("kfm_slots_public", "dataset", "public"),
)

journal = sa.Table(
    "kfm_journal",
    metadata,
    *_slot(primary_key=True),
    sa.Column("position", sa.Integer, primary_key=True),
    sa.Column("kind", sa.Text, nullable=False),
    sa.Column("at", sa.Double, nullable=False),
    sa.Column("hash", sa.Text, nullable=False),
    _record(),
    sa.Index("kfm_journal_kind", "kind", "at"),
)

operations = sa.Table(
    "kfm_operations",
    metadata,
    sa.Column("key", sa.Text, primary_key=True),
    *_slot(),
    sa.Column("checksum", sa.Text, nullable=False),
    _record(),
)

publications = sa.Table(
    "kfm_publications",
    metadata,
    *_slot(primary_key=True),
    sa.Column("sequence", sa.Integer, primary_key=True),
    sa.Column("key", sa.Text, sa.ForeignKey("kfm_operations.key")),
    sa.Column("run_id", sa.Text),
    sa.Column("at", sa.Double, nullable=False),
    _record(),
    sa.Index("kfm_publications_run", "run_id"),
)

# The parts of long lists of inputs. The slot that brought a part is in the key, so that no commit waits for
# another that brings the same one.
input_lists = sa.Table(
    "kfm_input_lists",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    *_slot(primary_key=True),
    _record(),
)

revisions = sa.Table(
    "kfm_revisions",
    metadata,
    *_slot(primary_key=True),
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("withdrawn", sa.Integer, nullable=False),
    sa.Column("duplicates", sa.Integer, nullable=False),
    _record(),
)

# One row for each receiver of each journal entry. Without a message, the receiver follows the journal itself.
outbox = sa.Table(
    "kfm_outbox",
    metadata,
    sa.Column("id", _ROW_ID, primary_key=True),
    sa.Column("sink", sa.Text, nullable=False),
    *_slot(),
    sa.Column("position", sa.Integer, nullable=False),
    sa.Column("message", sa.Text),
    sa.Column("status", sa.Text, nullable=False),
    sa.Column("attempt", sa.Integer, nullable=False),
    sa.Column("not_before", sa.Double, nullable=False),
    sa.Column("last_error", sa.Text),
    sa.Index("kfm_outbox_status", "status", "sink", "dataset", "partition", "id"),
)

# A sink's circuit breaker.
breakers = sa.Table(
    "kfm_breakers",
    metadata,
    sa.Column("sink", sa.Text, primary_key=True),
    sa.Column("failures", sa.Integer, nullable=False),
    sa.Column("open_until", sa.Double, nullable=False),
    sa.Column("last_error", sa.Text),
)

# Queue messages that could not be understood.
dead_letters = sa.Table(
    "kfm_set_aside",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("at", sa.Double, nullable=False),
    sa.Column("reason", sa.Text, nullable=False),
    sa.Column("body", sa.Text, nullable=False),
)

attempts = sa.Table(
    "kfm_attempts",
    metadata,
    sa.Column("id", _ROW_ID, primary_key=True),
    *_slot(),
    sa.Column("pipeline", sa.Text, nullable=False),
    sa.Column("outcome", sa.Text, nullable=False),
    sa.Column("run_id", sa.Text),
    sa.Column("at", sa.Double, nullable=False),
    sa.Column("backfill", sa.Text),
    sa.Column("key", sa.Text),
    sa.Column("validated", sa.Integer),
    # Null unless the body ran.
    sa.Column("seconds", sa.Double),
    sa.Column("saved", sa.Double),
    _record(),
    # Null while the record is whole. After that, the number of attempts that the row stands for.
    sa.Column("folded", sa.Integer),
    sa.Index("kfm_attempts_backfill", "backfill", "dataset", "outcome"),
    sa.Index("kfm_attempts_slot", "dataset", "partition", "id"),
    sa.Index("kfm_attempts_pipeline", "pipeline", "at"),
    sa.Index("kfm_attempts_run", "run_id"),
)


def at_slot(table: sa.Table) -> sa.ColumnElement[bool]:
    """Rows of the slot that is given as the parameters `d` and `p`."""
    return sa.and_(table.c.dataset == sa.bindparam("d"), table.c.partition == sa.bindparam("p"))
