"""Objects in S3. A URI holds the key as it is, with no percent-encoding."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from kfm_dagster.model.errors import SourceError, SourceGone
from kfm_dagster.model.retries import Retry, retry_after
from kfm_dagster.sources.base import CHUNK, S3Client, SourceUnavailable, Stage, Staged
from kfm_dagster.sources.pattern import Pattern
from kfm_dagster.sources.places import Seen
from kfm_dagster.store.aws import Download, ask, pages


class Buckets:
    """The place of `s3://` URIs."""

    def __init__(self, client: S3Client) -> None:
        self._client = client

    def list(self, pattern: Pattern, wanted: Callable[[str], object]) -> dict[str, Seen]:
        prefix = pattern.before()
        bucket, _, start = prefix.removeprefix("s3://").partition("/")
        with _explained(prefix):
            return {
                uri: Seen(_stamp(entry), entry["Size"])
                for page in pages(self._client().list_objects_v2, Bucket=bucket, Prefix=start)
                for entry in page.get("Contents", ())
                if wanted(uri := f"s3://{bucket}/{entry['Key']}")
            }

    def probe(self, uri: str) -> str:
        return probe(uri, self._client())

    def read(self, uri: str, trusted: str | None, stage: Stage[Staged]) -> tuple[str | None, Staged | None]:
        return read(uri, trusted, stage, self._client())


def probe(uri: str, client: Any) -> str:
    with _explained(uri):
        return _stamp(ask(client.head_object, **_address(uri)))


def read(uri: str, trusted: str | None, stage: Stage[Staged], client: Any) -> tuple[str, Staged | None]:
    if trusted and probe(uri, client) == trusted:
        return trusted, None
    address = _address(uri)
    with _explained(uri):
        download = Download(client, address)

    def chunks() -> Iterator[bytes]:
        with _explained(uri):
            while chunk := download.read(CHUNK):
                yield chunk

    with download:
        return _stamp(download.response), stage(chunks(), address["Key"].rpartition("/")[2])


def _address(uri: str) -> dict[str, str]:
    location, _, version = uri.removeprefix("s3://").partition("?versionId=")
    bucket, _, key = location.partition("/")
    return {"Bucket": bucket, "Key": key} | ({"VersionId": version} if version else {})


def _stamp(entry: Mapping[str, Any]) -> str:
    return f"{entry.get('Size', entry.get('ContentLength'))}:{entry['ETag']}"


@contextmanager
def _explained(uri: str) -> Iterator[None]:
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        yield
    except (BotoCoreError, ClientError) as error:
        cause = error.response["Error"].get("Code") if isinstance(error, ClientError) else None
        if cause in ("404", "NoSuchKey", "NoSuchVersion"):
            raise SourceGone(
                f"The source {uri} does not exist. Put it back, or deliver a newer one."
            ) from None
        message = f"The source {uri} cannot be read: {cause or type(error).__name__}."
        if Retry().transient(error):
            raise SourceUnavailable(f"{message} Try again later.", retry_after=retry_after(error)) from error
        raise SourceError(f"{message} Check the bucket's name and the AWS settings.") from error
