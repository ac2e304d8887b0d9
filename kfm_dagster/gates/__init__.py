"""Checks that a result must pass before it is published."""
