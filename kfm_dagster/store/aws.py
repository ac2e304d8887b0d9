"""Clients from the usual AWS settings."""

from typing import Any


def default_client(service: str) -> Any:
    """A client that tries once and never waits for ever. The caller's policy decides what to retry."""
    import boto3
    from botocore.config import Config

    config = Config(retries={"total_max_attempts": 1}, connect_timeout=10, read_timeout=60)
    return boto3.Session().client(service, config=config)
