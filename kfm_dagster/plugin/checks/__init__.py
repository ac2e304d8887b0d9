"""A project's own Dagster asset checks, asked as gates."""
