"""What a Postgres user needs to work on the ledger."""

from collections.abc import Iterator
from contextlib import contextmanager

import sqlalchemy as sa

from kfm_dagster.ledger.schema import VERSION_TABLE, input_lists, journal, operations, outbox, publications
from kfm_dagster.ledger.session import Session

# Our tables and sequences. The append-only ones are those with a trigger. Postgres quotes the names.
_RELATIONS = sa.text(
    "SELECT oid::regclass::text, relkind, "
    "EXISTS (SELECT FROM pg_trigger WHERE tgrelid = pg_class.oid AND NOT tgisinternal) FROM pg_class "
    "WHERE starts_with(relname, 'kfm_') AND relkind IN ('r', 'S') AND pg_table_is_visible(oid)"
)
_GRANTS = sa.text(
    "SELECT relname, privilege_type, CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END "
    "FROM pg_class, aclexplode(relacl) WHERE starts_with(relname, 'kfm_') AND pg_table_is_visible(oid)"
)
_OWN_SCHEMA = sa.text(
    "SELECT set_config('search_path', relnamespace::regnamespace::text, true) FROM pg_class "
    f"WHERE oid = to_regclass('{VERSION_TABLE}')"
)
_OTHERS = sa.text(
    f"SELECT relnamespace::regnamespace::text FROM pg_class WHERE relname = '{VERSION_TABLE}' "
    "AND NOT pg_table_is_visible(oid) ORDER BY 1"
)


def other_ledgers(session: Session) -> list[str]:
    """The schemas of this database that have a ledger which is not this user's."""
    if session.connection.dialect.name != "postgresql":
        return []
    return list(session.execute(_OTHERS).scalars())


def make_tables_beside_ours(session: Session) -> None:
    """Until the transaction ends, new tables go to the ledger's schema and not to the role's default one."""
    if session.connection.dialect.name == "postgresql":
        session.execute(_OWN_SCHEMA)


def lacking(session: Session) -> list[str]:
    """The rights that this user is short of, spelt as in a GRANT."""
    if session.connection.dialect.name != "postgresql":
        return []
    present = set(sa.inspect(session.connection).get_table_names())
    if VERSION_TABLE not in present:
        creates = sa.select(sa.func.has_schema_privilege(sa.func.current_schema(), "CREATE"))
        return [] if session.execute(creates).scalar() else ["CREATE on its schema"]
    needed = {VERSION_TABLE: ["SELECT"]} | {
        name: [
            "SELECT",
            "INSERT",
            *([] if table in (journal, operations, publications, input_lists) else ["UPDATE", "DELETE"]),
        ]
        for name, table in journal.metadata.tables.items()
        if name in present
    }
    return [
        f"{right} on {name}"
        for name, wanted in needed.items()
        for right in wanted
        if not session.execute(sa.select(sa.func.has_table_privilege(name, right))).scalar()
    ]


@contextmanager
def passed_on(session: Session) -> Iterator[None]:
    """Give the tables that are made inside this the grants that the ledger's other tables have."""
    if session.connection.dialect.name != "postgresql":
        yield
        return
    before = set(session.execute(_RELATIONS).scalars())
    yield
    grants = session.execute(_GRANTS).all()
    for name, kind, append_only in session.execute(_RELATIONS).all():
        like = journal.name if append_only else outbox.name
        for table, right, role in grants if name not in before else ():
            if table == like and (kind == "r" or right == "INSERT"):
                what = f"{right} ON TABLE" if kind == "r" else "USAGE ON SEQUENCE"
                session.connection.exec_driver_sql(f"GRANT {what} {name} TO {role}".replace("%", "%%"))
