"""Clients from the usual AWS settings, and S3 requests that are sent again after a transient error."""

import io
import re
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, TypeVar

from kfm_dagster.model.errors import StoreOutage, TransientError, raise_alone
from kfm_dagster.model.retries import Retry, aws_code, http_status, machine_fault, unreachable
from kfm_dagster.telemetry import tracing

T = TypeVar("T")

# Sending a request again runs none of the user's code, so no label or policy changes this.
REQUESTS = Retry(5, initial=0.2, maximum=2)
# No try begins after this many seconds, so a server that never answers costs two time-outs.
_LAST_TRY = 90.0
CONFLICT = "ConditionalRequestConflict"
_REGION = re.compile(
    r"(?:arn:[^:]+:[^:]+:|https?://(?:[^/]+\.)?sqs(?:-fips)?\.|https?://(?=[^./]+\.queue\.))"
    r"([a-z]{2,}(?:-[a-z]+)+-\d+)[.:]"
)


def default_client(service: str, region: str | None = None) -> Any:
    """A client that tries once and never waits for ever. The caller decides what to retry."""
    import boto3
    from botocore.config import Config

    config = Config(retries={"total_max_attempts": 1}, connect_timeout=10, read_timeout=60)
    return boto3.Session().client(service, region_name=region, config=config)


def region_of(target: str) -> str | None:
    """The region in an ARN or a queue's URL. None if it names none, as an emulator's URL may not."""
    if found := _REGION.match(target):
        return found[1]
    return "us-east-1" if re.match(r"https?://queue\.amazonaws\.com/", target) else None


def repeated(request: Callable[[], T]) -> T:
    """The request's answer. The error that ends the tries is raised as it is."""
    deadline = time.monotonic() + _LAST_TRY

    def classify(error: BaseException) -> bool | None:
        # After a conflict, a write in parts must start again from its first part.
        return False if aws_code(error) == CONFLICT or time.monotonic() > deadline else None

    return tracing.retrying(replace(REQUESTS, classify=classify), request)


def ask(call: Callable[..., Any], **arguments: Any) -> Any:
    return repeated(lambda: call(**arguments))


@contextmanager
def as_outage(service: str) -> Iterator[None]:
    """Turn botocore's errors into one that names the service. Their own text can quote a credential."""
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        yield
    except (BotoCoreError, ClientError) as error:
        cause, down = aws_code(error) or type(error).__name__, True
        if unreachable(error):
            problem, repair = "cannot be reached", "Start it, or correct the AWS settings"
        elif cause == "NoSuchBucket":
            problem, repair = "has no bucket", "Create the bucket, or correct its URL"
        elif machine_fault(error):
            problem, repair = "is full", "Make room"
        elif REQUESTS.transient(error):
            problem, repair, down = "keeps failing", "Wait until it is well", http_status(error) is None
        else:
            problem, repair, down = "refused a request", "Correct the credentials or their rights", False
        raise_alone(
            StoreOutage(
                f"{service} {problem} ({cause}).",
                f"{repair}, and run again. Check with: kfm doctor",
                original=error,
                down=down,
            )
        )


def pages(call: Callable[..., Any], **arguments: Any) -> Iterator[Any]:
    """A listing. Unlike boto3's paginator, it asks again for only the page that failed."""
    position: dict[str, str] = {}
    while True:
        page = ask(call, **arguments, **position)
        yield page
        position = {name[4:]: value for name, value in page.items() if name.startswith("Next") and value}
        if not (page.get("IsTruncated") and position):
            return


class Download(io.BufferedIOBase):
    """An object as a file. After a broken connection it goes on where it was, in the same version."""

    def __init__(
        self,
        client: Any,
        address: dict[str, str],
        explained: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self._explained = explained
        self._client, self._address, self._offset = client, address, 0
        self._body: Any = None
        self.response = ask(client.get_object, **address)
        self._body = self.response["Body"]

    def readable(self) -> bool:
        return True

    def read(self, size: int | None = -1) -> bytes:
        with self._explained():
            try:
                data = repeated(lambda: self._read(None if size == -1 else size))
            except self._client.exceptions.ClientError as error:
                if aws_code(error) in ("PreconditionFailed", "NoSuchKey"):
                    raise_alone(TransientError("An object in S3 changed while it was read. Try again."))
                raise
        self._offset += len(data)
        return data

    def _read(self, size: int | None) -> bytes:
        if self._body is None:
            if self._offset == self.response["ContentLength"]:
                return b""
            rest = {"Range": f"bytes={self._offset}-", "IfMatch": self.response["ETag"]}
            self._body = self._client.get_object(**self._address, **rest)["Body"]
        try:
            data: bytes = self._body.read(size)
        except Exception:
            self._body.close()
            self._body = None
            raise
        return data

    def close(self) -> None:
        if self._body is not None:
            self._body.close()
        super().close()
