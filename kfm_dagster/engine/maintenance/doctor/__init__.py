"""The checks behind `kfm doctor`. None creates a ledger or a store, or sends an announcement."""
