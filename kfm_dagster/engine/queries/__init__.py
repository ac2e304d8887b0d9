"""Read-only views of the ledger, for adapters, the command line and the report."""
