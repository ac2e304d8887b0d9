"""Blobs as objects in a bucket. Errors from botocore pass through, for the caller's retry policy."""

import io
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, cast

from kfm_dagster.model.errors import TransientError
from kfm_dagster.store.blobs import Blob, Temporary, checked

PART_SIZE = 8 << 20
_MAX_PARTS = 10_000
_UPLOADERS = 3
_CONFLICT_WAITS = (0.05, 0.2, 0.5, 1.0)
_SEAL = "kfm-seal"


class S3Blobs:
    def __init__(self, bucket: str, prefix: str, client: Callable[[], Any]) -> None:
        self._bucket = bucket
        self._prefix = f"{prefix}/" if prefix else ""
        self._client = client

    def url(self, key: str) -> str:
        return f"s3://{self._bucket}/{self._prefix}{key and checked(key)}"

    def exists(self, key: str) -> bool:
        try:
            self._fetch("head_object", key)
        except FileNotFoundError:
            return False
        return True

    def read(self, key: str) -> bytes:
        with self.open(key) as body:
            return body.read()

    def open(self, key: str) -> BinaryIO:
        return cast(BinaryIO, _Body(self._fetch("get_object", key)["Body"]))

    def put(self, key: str, data: bytes | Path, *, overwrite: bool = False) -> bool:
        return self._put(key, data, overwrite, {})

    def put_sealed(self, key: str, data: bytes | Path, *, overwrite: bool) -> bool:
        return self._put(key, data, overwrite, {_SEAL: key})

    def delete(self, key: str) -> None:
        self._client().delete_object(**self._address(key))

    def list(self, prefix: str) -> Iterator[Blob]:
        paginator = self._client().get_paginator("list_objects_v2")
        for page in paginator.paginate(Bucket=self._bucket, Prefix=self._prefix + prefix):
            for each in page.get("Contents", ()):
                # Consoles make an empty object for each folder.
                if not each["Key"].endswith("/"):
                    yield Blob(each["Key"].removeprefix(self._prefix), each["Size"], each["LastModified"])

    def inspect(self, key: str) -> tuple[int, bool]:
        head = self._fetch("head_object", key)
        metadata = {name.lower(): value for name, value in head["Metadata"].items()}
        return head["ContentLength"], metadata.get(_SEAL) == key

    def reseal(self, key: str) -> None:
        """Metadata changes only with a new copy of the object, so an unsealed one stays so."""

    def temporaries(self) -> Iterator[Temporary]:
        # MinIO takes only a whole key as the prefix of this listing.
        for page in self._client().get_paginator("list_multipart_uploads").paginate(Bucket=self._bucket):
            for each in page.get("Uploads", ()):
                if each["Key"].startswith(self._prefix):
                    url = f"s3://{self._bucket}/{each['Key']}"
                    yield Temporary(url, 0, each["Initiated"], each["UploadId"])

    def discard(self, temporary: Temporary) -> None:
        client, address = self._client(), self._address(temporary.url.removeprefix(self.url("")))
        with suppress(client.exceptions.NoSuchUpload):
            client.abort_multipart_upload(**address, UploadId=temporary.upload)

    def _address(self, key: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._prefix + checked(key)}

    def _fetch(self, call: str, key: str) -> Any:
        client = self._client()
        try:
            return getattr(client, call)(**self._address(key))
        except client.exceptions.ClientError as error:
            if error.response["Error"]["Code"] in ("404", "NoSuchKey"):
                raise FileNotFoundError(self.url(key)) from None
            raise

    def _put(self, key: str, data: bytes | Path, overwrite: bool, metadata: dict[str, str]) -> bool:
        client, address = self._client(), self._address(key)
        condition = {} if overwrite else {"IfNoneMatch": "*"}
        size = len(data) if isinstance(data, bytes) else data.stat().st_size
        for wait in _CONFLICT_WAITS:
            try:
                if size > PART_SIZE:
                    self._put_parts(address, data, size, condition, metadata)
                else:
                    client.put_object(**address, **condition, Body=_part(data, 0, size), Metadata=metadata)
                return True
            except client.exceptions.ClientError as error:
                code = error.response["Error"]["Code"]
                if code == "PreconditionFailed":
                    return False
                if code != "ConditionalRequestConflict":
                    raise
            time.sleep(wait)
        raise TransientError(f"Other writers kept {self.url(key)} busy. Try again.")

    def _put_parts(
        self,
        address: dict[str, str],
        data: bytes | Path,
        size: int,
        condition: dict[str, str],
        metadata: dict[str, str],
    ) -> None:
        client = self._client()
        started = client.create_multipart_upload(**address, Metadata=metadata, ChecksumAlgorithm="CRC32")
        upload = {**address, "UploadId": started["UploadId"]}
        step = max(PART_SIZE, -(-size // _MAX_PARTS))

        def send(start: int) -> dict[str, Any]:
            number = {"PartNumber": start // step + 1}
            sent = client.upload_part(
                **upload, **number, Body=_part(data, start, step), ChecksumAlgorithm="CRC32"
            )
            return number | {name: sent[name] for name in ("ETag", "ChecksumCRC32") if name in sent}

        try:
            with ThreadPoolExecutor(_UPLOADERS) as pool:
                parts = [*pool.map(send, range(0, size, step))]
            client.complete_multipart_upload(**upload, **condition, MultipartUpload={"Parts": parts})
        except BaseException:
            # The first error is the one to report. `kfm gc` finds an upload that stays.
            with suppress(Exception):
                client.abort_multipart_upload(**upload)
            raise


class _Body(io.BufferedIOBase):
    """A response as a file. Used in `with` by itself, it would skip botocore's length check and errors."""

    def __init__(self, body: Any) -> None:
        self._body = body

    def readable(self) -> bool:
        return True

    def read(self, size: int | None = -1) -> bytes:
        return cast(bytes, self._body.read(None if size == -1 else size))

    def close(self) -> None:
        self._body.close()
        super().close()


def _part(data: bytes | Path, start: int, size: int) -> bytes:
    if isinstance(data, bytes):
        return data[start : start + size]
    with data.open("rb") as file:
        file.seek(start)
        return file.read(size)
