"""Branches: try a change on production's data, which is only read."""
