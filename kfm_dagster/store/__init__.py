"""Immutable artifacts, named by their checksums, on a local disk or in S3."""
