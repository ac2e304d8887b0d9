"""What counts as a change of a dbt model. Dagster runs the models, and we only read what that leaves."""
