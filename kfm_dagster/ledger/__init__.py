"""The database of record: slots, operations, publications, the journal and the outbox."""
