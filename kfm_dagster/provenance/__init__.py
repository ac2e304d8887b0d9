"""Pure functions from ledger records to lineage and catalogue documents."""
