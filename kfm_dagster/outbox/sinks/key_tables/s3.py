"""Key records as JSON objects in a bucket, each named by its key's digits."""

import json
from typing import Any

from kfm_dagster.provenance.records import Record
from kfm_dagster.store.aws import default_client
from kfm_dagster.store.s3 import S3Blobs


class S3Table:
    def __init__(self, bucket: str, prefix: str, client: Any) -> None:
        client = client or default_client("s3")
        self._blobs = S3Blobs(bucket, prefix, lambda: client, "key")

    def add(self, key: str, record: Record) -> None:
        self._blobs.put(_name(key), json.dumps(record).encode() + b"\n")

    def get(self, key: str) -> Record | None:
        try:
            record: Record = json.loads(self._blobs.read(_name(key)))
        except FileNotFoundError:
            return None
        return record


def _name(key: str) -> str:
    return f"{key.partition(':')[2]}.json"
