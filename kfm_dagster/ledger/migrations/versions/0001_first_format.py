"""The first format."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

_TYPES: dict[str, Any] = {
    "text": sa.Text,
    "int": sa.Integer,
    "big": sa.BigInteger,
    "time": sa.Double,
    "row": sa.BigInteger().with_variant(sa.Integer(), "sqlite"),
}
_SLOT = "dataset:text partition:text"

# Each table's primary key and its other columns. A `?` marks a column that may be null.
_TABLES = {
    "kfm_slots": (_SLOT, "fence:big sequence:int running:int public:int changed_at:time record:text"),
    "kfm_journal": (f"{_SLOT} position:int", "kind:text at:time hash:text record:text"),
    "kfm_operations": ("key:text", f"{_SLOT} checksum:text record:text"),
    "kfm_publications": (f"{_SLOT} sequence:int", "key:text? run_id:text? at:time record:text"),
    "kfm_revisions": (f"{_SLOT} id:text", "withdrawn:int duplicates:int record:text"),
    "kfm_outbox": (
        "id:row",
        f"sink:text {_SLOT} position:int message:text? "
        "status:text attempt:int not_before:time last_error:text?",
    ),
    "kfm_breakers": ("sink:text", "failures:int open_until:time last_error:text?"),
    "kfm_set_aside": ("id:text", "at:time reason:text body:text"),
    "kfm_attempts": (
        "id:row",
        f"{_SLOT} pipeline:text outcome:text run_id:text? at:time "
        "backfill:text? key:text? validated:int? seconds:time? saved:time? record:text",
    ),
}
_INDEXES = {
    "kfm_slots_running": "running",
    "kfm_slots_public": "dataset public",
    "kfm_journal_kind": "kind at",
    "kfm_publications_run": "run_id",
    "kfm_outbox_status": "status sink dataset partition id",
    "kfm_attempts_slot": "dataset partition id",
    "kfm_attempts_pipeline": "pipeline at",
    "kfm_attempts_backfill": "backfill dataset outcome",
    "kfm_attempts_run": "run_id",
}
_APPEND_ONLY = ("kfm_journal", "kfm_operations", "kfm_publications")


def upgrade() -> None:
    for table, (key, others) in _TABLES.items():
        columns = [*_columns(key, primary_key=True), *_columns(others, primary_key=False)]
        links = (
            [sa.ForeignKeyConstraint(["key"], ["kfm_operations.key"])] if table == "kfm_publications" else []
        )
        op.create_table(table, *columns, *links)
    for index, names in _INDEXES.items():
        op.create_index(index, index.rpartition("_")[0], names.split())
    if op.get_bind().dialect.name == "sqlite":
        _guard_sqlite()
    else:
        _guard_postgres()


def _columns(spelt: str, *, primary_key: bool) -> list[sa.Column[Any]]:
    return [
        sa.Column(name, _TYPES[kind.rstrip("?")], nullable=kind.endswith("?"), primary_key=primary_key)
        for name, kind in (column.split(":") for column in spelt.split())
    ]


def _guard_sqlite() -> None:
    for table in _APPEND_ONLY:
        refuse = f"BEGIN SELECT RAISE(ABORT, '{table} is append-only'); END"
        for verb in ("update", "delete"):
            op.execute(f"CREATE TRIGGER {table}_no_{verb} BEFORE {verb} ON {table} {refuse}")
        # INSERT OR REPLACE fires no delete trigger on a connection that lacks recursive_triggers.
        names = [column.partition(":")[0] for column in _TABLES[table][0].split()]
        same_key = " AND ".join(f'"{name}" = NEW."{name}"' for name in names)
        op.execute(
            f"CREATE TRIGGER {table}_no_replace BEFORE INSERT ON {table} "
            f"WHEN EXISTS (SELECT 1 FROM {table} WHERE {same_key}) {refuse}"
        )


def _guard_postgres() -> None:
    op.execute(
        "CREATE OR REPLACE FUNCTION kfm_append_only() RETURNS trigger LANGUAGE plpgsql AS "
        "$$ BEGIN RAISE EXCEPTION USING MESSAGE = TG_TABLE_NAME || ' is append-only'; END $$"
    )
    for table in _APPEND_ONLY:
        op.execute(
            f"CREATE TRIGGER {table}_append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON {table} "
            "FOR EACH STATEMENT EXECUTE FUNCTION kfm_append_only()"
        )
