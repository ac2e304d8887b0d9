"""Delivery of what the ledger has recorded."""
