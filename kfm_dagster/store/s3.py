"""Blobs as objects in a bucket. Each request is retried by itself. Then it fails as a StoreOutage."""

import base64
import hashlib
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, cast

from kfm_dagster.model.errors import Refused, TransientError
from kfm_dagster.model.retries import Retry, aws_code
from kfm_dagster.store.aws import CONFLICT, Download, as_outage, ask, pages, repeated
from kfm_dagster.store.blobs import Blob, Temporary, checked, media_type

PART_SIZE = 8 << 20
_MAX_PARTS = 10_000
_UPLOADERS = 3
_CONFLICT_WAITS = (0.05, 0.2, 0.5, 1.0)
_SEAL = "kfm-seal"
# A random mark, by which a write whose reply was lost knows its own object.
_WRITE = "kfm-write"
_THEN = "Then run kfm outbox retry, and kfm outbox drain."


class S3Blobs:
    def __init__(self, bucket: str, prefix: str, client: Callable[[], Any], half: str) -> None:
        self._half = half
        self._bucket = bucket
        self._prefix = f"{prefix}/" if prefix else ""
        self._client = client

    def url(self, key: str) -> str:
        return f"s3://{self._bucket}/{self._prefix}{key and checked(key)}"

    def exists(self, key: str) -> bool:
        try:
            self.inspect(key)
        except FileNotFoundError:
            return False
        return True

    def read(self, key: str) -> bytes:
        with self.open(key) as body:
            return body.read()

    def open(self, key: str) -> BinaryIO:
        with self._explained(), self._found(key):
            return cast(BinaryIO, Download(self._client(), self._address(key), self._explained))

    def put(self, key: str, data: bytes | Path, *, overwrite: bool = False) -> bool:
        with self._explained():
            return self._put(key, data, overwrite, {})

    def note(self, key: str, data: bytes) -> None:
        self.put(key, data, overwrite=True)

    def put_sealed(self, key: str, data: bytes | Path, *, overwrite: bool) -> bool:
        with self._explained():
            return self._put(key, data, overwrite, {_SEAL: key})

    def delete(self, key: str) -> None:
        with self._explained():
            ask(self._client().delete_object, **self._address(key))

    def erase_old_versions(self, prefix: str) -> None:
        """Erase what a versioned bucket keeps of deleted and replaced objects. Present ones stay."""
        with self._explained():
            client, refusals = self._client(), []
            for version in self._old_versions(prefix):
                try:
                    ask(client.delete_object, Bucket=self._bucket, **version)
                except client.exceptions.ClientError as error:
                    if Retry().transient(error):
                        raise
                    refusals.append(aws_code(error))
        if refusals:
            raise Refused(
                f"The bucket keeps old versions of s3://{self._bucket}/{self._prefix}{prefix}, and refuses "
                f"to erase them ({refusals[0]}). Grant s3:DeleteObjectVersion, and lift any Object Lock "
                f"retention, legal hold or MFA delete. {_THEN}"
            )

    def _old_versions(self, prefix: str) -> Sequence[dict[str, str]]:
        client = self._client()
        try:
            return [
                {"Key": each["Key"], "VersionId": each["VersionId"]}
                for page in pages(
                    client.list_object_versions, Bucket=self._bucket, Prefix=self._prefix + prefix
                )
                for each in page.get("Versions", ())
                if not each["IsLatest"]
            ]
        except client.exceptions.ClientError as error:
            if aws_code(error) not in ("AccessDenied", "NotImplemented"):
                raise
        # A bucket without versions needs no right to list them. Only one with them marks a deletion.
        probe = self._address(".kfm-versions")
        ask(client.put_object, **probe, Body=b"")
        if ask(client.delete_object, **probe).get("DeleteMarker"):
            raise Refused(
                f"The bucket {self._bucket} keeps old versions, and refuses to list them. Grant "
                f"s3:ListBucketVersions and s3:DeleteObjectVersion. {_THEN}"
            )
        return []

    def list(self, prefix: str) -> Iterator[Blob]:
        for page in self._pages("list_objects_v2", Prefix=self._prefix + prefix):
            for each in page.get("Contents", ()):
                # Consoles make an empty object for each folder.
                if not each["Key"].endswith("/"):
                    yield Blob(each["Key"].removeprefix(self._prefix), each["Size"], each["LastModified"])

    def inspect(self, key: str) -> tuple[int, bool]:
        with self._explained():
            size, metadata = self._head(key)
        return size, metadata.get(_SEAL) == key

    def reseal(self, key: str) -> None:
        """Metadata changes only with a new copy of the object, so an unsealed one stays so."""

    def temporaries(self) -> Iterator[Temporary]:
        # MinIO takes only a whole key as the prefix of this listing.
        for page in self._pages("list_multipart_uploads"):
            for each in page.get("Uploads", ()):
                if each["Key"].startswith(self._prefix):
                    url = f"s3://{self._bucket}/{each['Key']}"
                    yield Temporary(url, 0, each["Initiated"], each["UploadId"])

    def discard(self, temporary: Temporary) -> None:
        client, address = self._client(), self._address(temporary.url.removeprefix(self.url("")))
        with self._explained(), suppress(client.exceptions.NoSuchUpload):
            ask(client.abort_multipart_upload, **address, UploadId=temporary.upload)

    def _explained(self) -> AbstractContextManager[None]:
        return as_outage(f"The {self._half} store at {self.url('')}")

    def _pages(self, listing: str, **arguments: str) -> Iterator[Any]:
        with self._explained():
            yield from pages(getattr(self._client(), listing), Bucket=self._bucket, **arguments)

    def _address(self, key: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._prefix + checked(key)}

    def _head(self, key: str) -> tuple[int, dict[str, str]]:
        with self._found(key):
            head = ask(self._client().head_object, **self._address(key))
        return head["ContentLength"], {name.lower(): value for name, value in head["Metadata"].items()}

    @contextmanager
    def _found(self, key: str) -> Iterator[None]:
        client = self._client()
        try:
            yield
        except client.exceptions.ClientError as error:
            if aws_code(error) in ("404", "NoSuchKey"):
                raise FileNotFoundError(self.url(key)) from None
            raise

    def _put(self, key: str, data: bytes | Path, overwrite: bool, metadata: dict[str, str]) -> bool:
        client, mark = self._client(), uuid.uuid4().hex
        condition = {} if overwrite else {"IfNoneMatch": "*"}
        about = {"Metadata": {**metadata, _WRITE: mark}, "ContentType": media_type(key)}
        size = len(data) if isinstance(data, bytes) else data.stat().st_size
        for wait in _CONFLICT_WAITS:
            try:
                if size > PART_SIZE:
                    with self._parts(key, data, size, about) as upload:
                        self._finish(
                            key, mark, partial(client.complete_multipart_upload, **upload, **condition)
                        )
                else:
                    whole = {**self._address(key), **about, "Body": _part(data, 0, size)}
                    self._finish(key, mark, partial(client.put_object, **whole, **condition))
                return True
            except client.exceptions.ClientError as error:
                if aws_code(error) == "PreconditionFailed":
                    return False
                if aws_code(error) != CONFLICT:
                    raise
            time.sleep(wait)
        raise TransientError(f"Other writers kept {self.url(key)} busy. Try again.")

    def _finish(self, key: str, mark: str, request: Callable[[], Any]) -> None:
        """Send the request that makes the object. If a repeat is refused, an earlier try may have made it."""
        tries = 0

        def counted() -> None:
            nonlocal tries
            tries += 1
            request()

        try:
            repeated(counted)
        except self._client().exceptions.ClientError as error:
            if tries > 1 and aws_code(error) in ("PreconditionFailed", "NoSuchUpload"):
                with suppress(FileNotFoundError):
                    if self._head(key)[1].get(_WRITE) == mark:
                        return
            raise

    @contextmanager
    def _parts(
        self, key: str, data: bytes | Path, size: int, about: dict[str, Any]
    ) -> Iterator[dict[str, Any]]:
        """Send the parts, and yield the arguments that complete the upload."""
        client, address = self._client(), self._address(key)
        # Many services other than AWS know only the older MD5 header.
        older = client.meta.config.request_checksum_calculation == "when_required"
        algorithm = {} if older else {"ChecksumAlgorithm": "CRC32"}
        started = ask(client.create_multipart_upload, **address, **about, **algorithm)
        upload = {**address, "UploadId": started["UploadId"]}
        step = max(PART_SIZE, -(-size // _MAX_PARTS))

        def send(start: int) -> dict[str, Any]:
            number, body = {"PartNumber": start // step + 1}, _part(data, start, step)
            sent = ask(client.upload_part, **upload, **number, Body=body, **(algorithm or _md5(body)))
            names = ("ETag",) if older else ("ETag", "ChecksumCRC32")
            return number | {name: sent[name] for name in names if name in sent}

        try:
            with ThreadPoolExecutor(_UPLOADERS) as pool:
                parts = [*pool.map(send, range(0, size, step))]
            yield {**upload, "MultipartUpload": {"Parts": parts}}
        except BaseException:
            # The first error is the one to report. `kfm gc` finds an upload that stays.
            with suppress(Exception):
                client.abort_multipart_upload(**upload)
            raise


def _md5(body: bytes) -> dict[str, str]:
    return {"ContentMD5": base64.b64encode(hashlib.md5(body, usedforsecurity=False).digest()).decode()}


def _part(data: bytes | Path, start: int, size: int) -> bytes:
    if isinstance(data, bytes):
        return data[start : start + size]
    with data.open("rb") as file:
        file.seek(start)
        return file.read(size)
