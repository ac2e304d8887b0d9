"""What a Postgres user needs to work on the ledger."""

import sqlalchemy as sa

from kfm_dagster.ledger.schema import VERSION_TABLE, journal, operations, publications
from kfm_dagster.ledger.session import Session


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
            *([] if table in (journal, operations, publications) else ["UPDATE", "DELETE"]),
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
