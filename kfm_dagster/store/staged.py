"""A result that is encoded and hashed, but not yet in the store."""

import hashlib
import weakref
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, Self

from kfm_dagster.model.records import Artifact, Profile
from kfm_dagster.store.codecs import PathCodec, codec_named
from kfm_dagster.store.copies import make_copy
from kfm_dagster.store.spool import chunks_of, verified


class Staged:
    def __init__(
        self, artifact: Artifact, profile: Profile | None, data: bytes | Path, scratch: Path
    ) -> None:
        self.artifact = artifact
        self.profile = profile
        self.data = data
        self.kept = False
        self._scratch = scratch
        self._remove = weakref.finalize(self, data.unlink, True) if isinstance(data, Path) else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._remove:
            self._remove()

    def load(self) -> Any:
        """A fresh copy of the value, as a reader would get it."""
        return decode(self.artifact, self.chunks(), self._scratch)

    def sha256(self) -> str:
        return sha256_of(self.chunks())

    def chunks(self) -> Iterator[bytes]:
        if isinstance(self.data, bytes):
            return iter([self.data])
        return verified(chunks_of(self.data.open("rb")), self.artifact)


def decode(artifact: Artifact, chunks: Iterable[bytes], scratch: Path) -> Any:
    codec = codec_named(artifact.codec)
    if isinstance(codec, PathCodec):
        return make_copy(scratch, artifact, partial(codec.unpack, chunks))
    return codec.read(b"".join(chunks))


def sha256_of(chunks: Iterable[bytes]) -> str:
    hasher = hashlib.sha256()
    for chunk in chunks:
        hasher.update(chunk)
    return hasher.hexdigest()
