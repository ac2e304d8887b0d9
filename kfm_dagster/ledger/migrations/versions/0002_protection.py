"""The second format: shared lists of inputs, and folded attempts.

The first release must not open it, since it knows no takedown either.
"""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

_LISTS = "kfm_input_lists"
_KEY = ("name", "dataset", "partition")


def upgrade() -> None:
    op.add_column("kfm_attempts", sa.Column("folded", sa.Integer))
    key = (sa.Column(name, sa.Text, nullable=False, primary_key=True) for name in _KEY)
    op.create_table(_LISTS, *key, sa.Column("record", sa.Text, nullable=False))
    if op.get_bind().dialect.name == "sqlite":
        refuse = f"BEGIN SELECT RAISE(ABORT, '{_LISTS} is append-only'); END"
        for verb in ("update", "delete"):
            op.execute(f"CREATE TRIGGER {_LISTS}_no_{verb} BEFORE {verb} ON {_LISTS} {refuse}")
        same_key = " AND ".join(f'"{name}" = NEW."{name}"' for name in _KEY)
        op.execute(
            f"CREATE TRIGGER {_LISTS}_no_replace BEFORE INSERT ON {_LISTS} "
            f"WHEN EXISTS (SELECT 1 FROM {_LISTS} WHERE {same_key}) {refuse}"
        )
    else:
        op.execute(
            f"CREATE TRIGGER {_LISTS}_append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON {_LISTS} "
            "FOR EACH STATEMENT EXECUTE FUNCTION kfm_append_only()"
        )
