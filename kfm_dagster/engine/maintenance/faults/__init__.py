"""What `verify` checks, one part of the ledger or the store in each module."""
