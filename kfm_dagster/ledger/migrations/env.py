"""Run by Alembic, on the connection that `upgrade` hands it, inside that connection's transaction."""

from alembic import context

from kfm_dagster.ledger.schema import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
