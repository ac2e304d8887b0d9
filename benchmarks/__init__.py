"""Measurements beside the peers. docs/performance.md gives the method."""
