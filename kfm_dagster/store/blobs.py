"""What the store needs from a disk or a bucket."""

import mimetypes
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from pathlib import Path, PurePosixPath
from typing import BinaryIO, Protocol

from kfm_dagster.model.errors import UsageError


@dataclass(frozen=True, slots=True)
class Blob:
    """`modified` is when it was last written."""

    key: str
    size: int
    modified: datetime


@dataclass(frozen=True, slots=True)
class Temporary:
    """What an unfinished write left: a file, or a multipart upload with its id."""

    url: str
    size: int
    modified: datetime
    upload: str = ""


class Blobs(Protocol):
    """Bytes under relative keys such as `a/b.json`. Reading an absent key raises FileNotFoundError."""

    def url(self, key: str) -> str: ...

    def exists(self, key: str) -> bool: ...

    def read(self, key: str) -> bytes: ...

    def open(self, key: str) -> BinaryIO: ...

    def put(self, key: str, data: bytes | Path, *, overwrite: bool = False) -> bool:
        """Write atomically and durably. False if the key was taken and `overwrite` is off."""

    def delete(self, key: str) -> None:
        """Remove the key if it is there."""

    def list(self, prefix: str) -> Iterator[Blob]:
        """Every blob whose key starts with `prefix`, in the order of the keys."""


class Backend(Blobs, Protocol):
    """What artifacts need besides. A seal is a mark that any later write to the blob destroys."""

    def put_sealed(self, key: str, data: bytes | Path, *, overwrite: bool) -> bool:
        """Like `put`. A file may be linked instead of copied, so nobody may write to it again."""

    def note(self, key: str, data: bytes) -> None:
        """Overwrite atomically, without waiting for the disk. A power cut may leave it old or empty."""

    def inspect(self, key: str) -> tuple[int, bool]:
        """The blob's size, and whether its seal holds."""

    def reseal(self, key: str) -> None:
        """Seal a blob that was just verified, where that is cheap."""

    def temporaries(self) -> Iterator[Temporary]: ...

    def discard(self, temporary: Temporary) -> None: ...


def checked(key: str) -> str:
    if "\0" in key or {"", ".", ".."} & set(key.split("/")):
        raise UsageError(f"{key!r} is not a key in the store. Use a relative path without '.' or '..'.")
    return key


def media_type(name: str) -> str:
    """By the last suffix, so a compressed file is served as that and no client unpacks it."""
    return _media_types().get(PurePosixPath(name).suffix.lower(), "application/octet-stream")


@cache
def _media_types() -> dict[str, str]:
    # A new table, because the module's own also reads the machine's settings.
    return mimetypes.MimeTypes().types_map[True] | {
        ".parquet": "application/vnd.apache.parquet",
        ".geojson": "application/geo+json",
        ".jsonld": "application/ld+json",
        ".ttl": "text/turtle",
        ".gpkg": "application/geopackage+sqlite3",
        ".nc": "application/netcdf",
        ".gz": "application/gzip",
        ".zip": "application/zip",
    }
