"""A result that is encoded and hashed, but not yet in the store."""

import hashlib
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Self

from kfm_dagster.model.records import Artifact, Profile
from kfm_dagster.store.decoding import Decoder
from kfm_dagster.store.spool import chunks_of, verified


class Staged:
    def __init__(
        self, artifact: Artifact, profile: Profile | None, data: bytes | Path, decoder: Decoder
    ) -> None:
        self.artifact = artifact
        self.profile = profile
        self.data = data
        self.kept = False
        self._decoder = decoder
        self._remove = weakref.finalize(self, data.unlink, True) if isinstance(data, Path) else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._remove:
            self._remove()

    def load(self, annotation: Any = Any) -> Any:
        """A fresh copy of the value, as a reader would get it."""
        return self._decoder.decode(self.artifact, lambda **_: self.chunks(), annotation)

    def sha256(self) -> str:
        return sha256_of(self.chunks())

    def chunks(self) -> Iterator[bytes]:
        if isinstance(self.data, bytes):
            return iter([self.data])
        return verified(chunks_of(self.data.open("rb")), self.artifact)


def sha256_of(chunks: Iterable[bytes]) -> str:
    hasher = hashlib.sha256()
    for chunk in chunks:
        hasher.update(chunk)
    return hasher.hexdigest()
