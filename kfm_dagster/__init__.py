"""Dagster assets that are safe to run twice."""
