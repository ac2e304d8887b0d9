"""Frozen records, keys and errors. Nothing here does I/O."""
