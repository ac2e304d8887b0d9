"""A branch's store. It writes to its own place, reads through to production's, and has no public half."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

from kfm_dagster.model.codec import Codec
from kfm_dagster.model.records import Artifact
from kfm_dagster.store.blobs import Backend, Blob, Blobs, Temporary
from kfm_dagster.store.store import Store


class Nowhere:
    """It holds nothing, and drops what it is given."""

    def url(self, key: str) -> str:
        return f"nowhere:/{key}"

    def exists(self, key: str) -> bool:
        return False

    def read(self, key: str) -> bytes:
        raise FileNotFoundError(key)

    def open(self, key: str) -> BinaryIO:
        raise FileNotFoundError(key)

    def inspect(self, key: str) -> tuple[int, bool]:
        raise FileNotFoundError(key)

    def list(self, prefix: str) -> Iterator[Blob]:
        return iter(())

    def temporaries(self) -> Iterator[Temporary]:
        return iter(())

    def _drop(self, *_: Any, **__: Any) -> Any:
        return False

    put = put_sealed = note = delete = reseal = discard = _drop


class ReadOnly(Nowhere):
    """It drops the seals and warnings that reading an artifact would leave, and refuses an artifact."""

    def __init__(self, blobs: Backend) -> None:
        for name in ("url", "exists", "read", "open", "inspect", "list"):
            setattr(self, name, getattr(blobs, name))

    def put_sealed(self, *_: Any, **__: Any) -> NoReturn:
        raise PermissionError(f"A branch only reads {self.url('')}")


class BranchStore(Store):
    def __init__(
        self,
        store_url: str,
        production_url: str,
        *,
        scratch: Path,
        s3_client: Callable[[], Any],
        allow_pickle: bool,
        codecs: Sequence[Codec],
    ) -> None:
        super().__init__(
            store_url, None, scratch=scratch, s3_client=s3_client, allow_pickle=allow_pickle, codecs=codecs
        )
        self.public = Nowhere()
        self.production = Store(production_url, None, scratch=scratch, s3_client=s3_client)
        self.production.private, self.production.public = ReadOnly(self.production.private), Nowhere()

    def read(self, key: str) -> bytes:
        # Production comes first, so that both make digests with the same key.
        with suppress(FileNotFoundError):
            return self.production.read(key)
        return super().read(key)

    def is_own(self, artifact: Artifact) -> bool:
        return super().exists(artifact)

    def exists(self, artifact: Artifact) -> bool:
        return self.is_own(artifact) or self.production.exists(artifact)

    def has_size(self, artifact: Artifact) -> bool:
        return super().has_size(artifact) or self.production.has_size(artifact)

    def intact(self, artifact: Artifact, *, deep: bool = False) -> bool:
        if self.is_own(artifact):
            return super().intact(artifact, deep=deep)
        return self.production.intact(artifact, deep=deep)

    def uri(self, artifact: Artifact) -> str:
        return super().uri(artifact) if self.is_own(artifact) else self.production.uri(artifact)

    def was_removed(self, checksum: str) -> bool:
        return self.production.was_removed(checksum)

    def copy_to(self, artifact: Artifact, blobs: Blobs, key: str, *, overwrite: bool = False) -> bool:
        return blobs is not self.public and super().copy_to(artifact, blobs, key, overwrite=overwrite)

    def chunks(self, artifact: Artifact, *, whole: bool = False) -> Iterator[bytes]:
        if self.is_own(artifact):
            return super().chunks(artifact, whole=whole)
        return self.production.chunks(artifact, whole=whole)
