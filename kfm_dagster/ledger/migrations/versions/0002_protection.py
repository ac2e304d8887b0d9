"""The second format has the same tables. The first release must not open it, since it knows no takedown."""

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    """Alembic sets the format's number."""
