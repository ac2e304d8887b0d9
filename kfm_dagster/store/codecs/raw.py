"""`bytes`, as they are."""

from kfm_dagster.store.codecs import Out


def write(value: bytes, out: Out) -> None:
    out.write(value)


def read(data: bytes) -> bytes:
    return data
