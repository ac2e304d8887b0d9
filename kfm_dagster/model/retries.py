"""Which errors are transient, and how long to wait. Libraries are recognised without importing them."""

import errno
import logging
import math
import os
import random
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeVar

from kfm_dagster.model.errors import KfmError, Outage, TransientError, UsageError

T = TypeVar("T")

MAX_RETRY_AFTER = 300.0

_STATUSES = {408, 429, 500, 502, 503, 504}
# Besides these, every code that speaks of throttling, which each service and its use of KMS spell anew.
_AWS_CODES = {
    *("SlowDown", "RequestLimitExceeded", "TooManyRequestsException", "RequestTimeout", "OperationAborted"),
    *("ProvisionedThroughputExceededException", "ConditionalRequestConflict", "PriorRequestNotComplete"),
    *("KMS.KMSInternalException", "KMS.DependencyTimeoutException", "KMS.KeyUnavailableException"),
}
_MACHINE_FAULTS = {
    *(errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO, errno.ESTALE),
    *(errno.EMFILE, errno.ENFILE, errno.ENOMEM),
}
# Serialisation failure, deadlock, lock not available, too many connections, and a server going down or up.
_SQL_STATES = {"40001", "40P01", "55P03", "53300", "57P01", "57P02", "57P03", "08000", "08003", "08006"}
# The drivers give no code for these.
_SQL_UNREACHABLE = ("connection refused", "could not translate host name", "timeout expired")
_SQL_TRANSIENT = (
    *("database is locked", "database table is locked", "server closed the connection", "too many clients"),
    *("connection already closed", "the connection is closed", "the connection is lost", "ssl syscall error"),
    *("connection has been closed unexpectedly", "the database system is", "connection timed out"),
)
_UNREACHABLE = {
    *("builtins.ConnectionRefusedError", "requests.ConnectTimeout", "urllib3.ConnectTimeoutError"),
    *("httpx.ConnectError", "httpx.ConnectTimeout", "aiohttp.ClientConnectorError"),
    *("aiohttp.ConnectionTimeoutError", "botocore.EndpointConnectionError", "botocore.ConnectTimeoutError"),
}
_TRANSIENT = {
    *("builtins.ConnectionError", "builtins.TimeoutError", "http.IncompleteRead", "ssl.SSLEOFError"),
    *("requests.ConnectionError", "requests.Timeout", "requests.ChunkedEncodingError"),
    *("urllib3.TimeoutError", "urllib3.ProtocolError", "urllib.ContentTooShortError"),
    *("httpx.TimeoutException", "httpx.NetworkError", "httpx.RemoteProtocolError"),
    *("aiohttp.ClientConnectionError", "aiohttp.ClientPayloadError", "google.TransportError"),
    *("botocore.ConnectionError", "botocore.ConnectionClosedError", "botocore.ReadTimeoutError"),
    *("botocore.IncompleteReadError", "botocore.ResponseStreamingError", "sqlalchemy.TimeoutError"),
    *("neo4j.TransientError", "neo4j.ServiceUnavailable", "neo4j.SessionExpired"),
}
_HTTP_LIBRARIES = {"requests", "urllib3", "urllib", "httpx", "httpcore", "aiohttp", "botocore"}

# Bodies seed the shared generator, which would give every worker the same jitter.
_jitter = random.SystemRandom()
_log = logging.getLogger("kfm_dagster")


@dataclass(frozen=True)
class Retry:
    """How often to try, counting the first time, and how many seconds to wait in between.

    `classify` is asked first. It answers True to retry, False to fail, a number of seconds to retry after
    that long, or None to leave the error to the built-in rules.
    """

    attempts: int = 3
    _: KW_ONLY
    initial: float = 0.5
    maximum: float = 30.0
    classify: Callable[[BaseException], bool | float | None] | None = None

    def __post_init__(self) -> None:
        if type(self.attempts) is not int or self.attempts < 1:
            raise UsageError(f"Retry attempts must be a whole number from 1 up, not {self.attempts!r}.")
        for name, seconds in (("initial", self.initial), ("maximum", self.maximum)):
            if not isinstance(seconds, int | float) or not 0 <= seconds < math.inf:
                raise UsageError(f"Retry {name} must be a finite number of seconds, not {seconds!r}.")

    def transient(self, error: BaseException) -> bool:
        return self._asked_wait(error) is not None

    def delay(self, attempt: int, error: BaseException) -> float:
        """Seconds to wait after try number `attempt`, counted from 1, has failed with `error`."""
        ceiling = min(self.maximum, self.initial * 2.0 ** min(attempt - 1, 64))
        asked = min(self._asked_wait(error) or 0.0, max(self.maximum, MAX_RETRY_AFTER))
        return max(asked, _jitter.uniform(ceiling / 2, ceiling))

    def call(self, function: Callable[[], T], on_retry: Callable[[BaseException], None] | None = None) -> T:
        """Call `function` until it returns. The error that ends the tries is raised as it is."""
        for attempt in range(1, self.attempts):
            try:
                return function()
            except Exception as error:
                if not self.transient(error):
                    raise
                if on_retry:
                    on_retry(error)
                wait = self.delay(attempt, error)
                # Its text may hold data or credentials.
                _log.warning("Trying again in %.1f s after %s.", wait, type(error).__name__)
            time.sleep(wait)
        return function()

    def _asked_wait(self, error: BaseException) -> float | None:
        """The least wait that the error asks for, or None if it should not be retried."""
        for each in _chain(error):
            ours = isinstance(each, KfmError) and not isinstance(each, Outage)
            if not isinstance(each, Exception) or (ours and not isinstance(each, TransientError)):
                return None
            answer = self.classify(each) if self.classify else None
            if answer is None:
                answer = _is_transient(each)
            if answer is not None:
                return None if answer is False else retry_after(each) if answer is True else float(answer)
        return None


def unreachable(error: BaseException) -> bool:
    """Whether no connection was made at all: refused, no such host, no route, or no answer in time."""
    return not _untrusted(error) and any(
        _kinds(each) & _UNREACHABLE
        or isinstance(each, socket.gaierror)
        or (isinstance(each, OSError) and each.errno in (errno.EHOSTUNREACH, errno.ENETUNREACH))
        # urllib wraps only the time-outs that come before the request is sent.
        or ("urllib.URLError" in _kinds(each) and isinstance(getattr(each, "reason", None), TimeoutError))
        or _database_says(each, _SQL_UNREACHABLE)
        for each in _chain(error)
    )


def machine_fault(error: BaseException) -> str | None:
    """What has run out or broken on the machine that takes a write, if that is the error's cause."""
    for each in _chain(error):
        if isinstance(each, OSError) and each.errno in _MACHINE_FAULTS:
            return os.strerror(each.errno)
        if (
            http_status(each) == 507
            or getattr(each, "sqlite_errorname", None) == "SQLITE_FULL"
            or (getattr(each, "pgcode", None) or getattr(each, "sqlstate", None)) == "53100"
        ):
            return os.strerror(errno.ENOSPC)
    return None


def retry_after(error: BaseException) -> float:
    """The seconds that the error or its Retry-After header asks us to wait, or 0."""
    import urllib3

    response = getattr(error, "response", error)
    headers = getattr(response, "headers", None) or _aws(error, "ResponseMetadata").get("HTTPHeaders") or {}
    try:
        if (asked := getattr(error, "retry_after", None)) is not None:
            return max(0.0, float(asked))
        return urllib3.Retry().parse_retry_after(
            headers.get("Retry-After") or headers.get("retry-after") or "0"
        )
    except (TypeError, ValueError, urllib3.exceptions.InvalidHeader):
        return 0.0


def _is_transient(error: BaseException) -> bool | None:
    """None if this link of the chain says nothing either way."""
    code = aws_code(error)
    if isinstance(error, TransientError) or code in _AWS_CODES or "throttl" in code.lower():
        return True
    if status := http_status(error):
        return status in _STATUSES
    if _untrusted(error):
        return False
    transient = (
        _kinds(error) & _TRANSIENT
        or unreachable(error)
        or getattr(error, "connection_invalidated", False)
        or (getattr(error, "pgcode", None) or getattr(error, "sqlstate", None)) in _SQL_STATES
        or _database_says(error, _SQL_TRANSIENT)
    )
    return True if transient else None


def http_status(error: BaseException) -> int | None:
    response = getattr(error, "response", None)
    found = [
        getattr(response, "status_code", None),
        _aws(error, "ResponseMetadata").get("HTTPStatusCode"),
        *(getattr(error, name, None) for name in ("status_code", "status")),
        getattr(error, "code", None) if "google.GoogleAPICallError" in _kinds(error) else None,
    ]
    return next((status for status in found if isinstance(status, int) and 400 <= status < 600), None)


def aws_code(error: BaseException) -> str:
    return str(_aws(error, "Error").get("Code") or "")


def _aws(error: BaseException, part: str) -> Mapping[str, Any]:
    response = getattr(error, "response", None)
    found = response.get(part) if isinstance(response, dict) else None
    return found if isinstance(found, dict) else {}


def _untrusted(error: BaseException) -> bool:
    """Libraries report a bad certificate as a connection error, but waiting does not mend it."""
    return any("ssl.SSLCertVerificationError" in _kinds(each) for each in _chain(error))


def _database_says(error: BaseException, phrases: tuple[str, ...]) -> bool:
    drivers = ("sqlite3", "psycopg", "psycopg2")
    kinds = {f"{driver}.{kind}" for driver in drivers for kind in ("OperationalError", "InterfaceError")}
    return bool(_kinds(error) & kinds) and any(phrase in str(error).lower() for phrase in phrases)


def _kinds(error: BaseException) -> set[str]:
    return {f"{kind.__module__.partition('.')[0]}.{kind.__name__}" for kind in type(error).__mro__}


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """The error and its causes. HTTP libraries often wrap one without saying `from`."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        links = [error.original if isinstance(error, Outage) else error.__cause__]
        if type(error).__module__.partition(".")[0] in _HTTP_LIBRARIES:
            links += [getattr(error, "reason", None), *error.args, error.__context__]
        error = next((link for link in links if isinstance(link, BaseException)), None)
