"""Finding faults, restoring, and removing what nothing needs."""
