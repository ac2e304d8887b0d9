"""Objects in S3. A URI holds the key as it is, with no percent-encoding."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from kfm_dagster.model.errors import SourceError, SourceGone
from kfm_dagster.model.retries import Retry, retry_after
from kfm_dagster.sources.base import CHUNK, SourceUnavailable, Stage, Staged
from kfm_dagster.store.aws import Download, ask, pages


def stamps(prefix: str, client: Any) -> dict[str, str]:
    """The URI and stamp of every object under a prefix."""
    bucket, _, start = prefix.removeprefix("s3://").partition("/")
    with _explained(prefix):
        return {
            f"s3://{bucket}/{entry['Key']}": _stamp(entry)
            for page in pages(client.list_objects_v2, Bucket=bucket, Prefix=start)
            for entry in page.get("Contents", ())
        }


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
