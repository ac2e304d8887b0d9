"""Files served over HTTP."""

import re
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import unquote, urljoin, urlsplit

from kfm_dagster.model.errors import SourceError, SourceGone
from kfm_dagster.model.keys import normal_uri, sha256
from kfm_dagster.model.retries import Retry, retry_after
from kfm_dagster.model.urls import redacted
from kfm_dagster.sources import encodings
from kfm_dagster.sources.base import CHUNK, SourceUnavailable, Stage, Staged
from kfm_dagster.sources.limits import Limits

if TYPE_CHECKING:
    from requests import PreparedRequest, Response

T = TypeVar("T")

# Seconds to connect, and seconds of silence while reading.
TIMEOUT = (10.0, 60.0)


@dataclass(frozen=True, slots=True, kw_only=True)
class Asking:
    """`guard` sees each redirect first. `digest` stands for the `headers`, which may select the file."""

    guard: Callable[[str], None] | None = None
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    digest: str = ""


def shown(url: str) -> str:
    return redacted(normal_uri(url))


def probe(url: str, asking: Asking) -> str | None:
    """Where the URL leads, and what the server says of the file there."""
    response = _request("HEAD", url, {}, asking)
    # Servers that know no HEAD refuse it with any status, and a signature is for one method only.
    if response.status_code >= 400 and response.status_code != 429:
        response.close()
        response = _request("GET", url, {}, asking)
    with closing(response):
        _explained(url, response.raise_for_status)
        token = response.headers.get("ETag") or response.headers.get("Last-Modified")
        return (
            f"{_place(response, asking)} {response.headers.get('Content-Length')} {token}" if token else None
        )


def without_place(probed: str | None) -> str | None:
    """What a probe says of the file itself. A redirect may lead to a new address every time."""
    return probed and re.sub("^[0-9a-f]{16} ", "", probed)


def read(
    url: str, trusted: str | None, stage: Stage[Staged], limits: Limits, asking: Asking
) -> tuple[str | None, Staged | None]:
    place, _, etag = (trusted or "").partition(" ")
    deadline = time.monotonic() + limits.max_seconds
    with closing(_request("GET", url, {"If-None-Match": etag} if etag else {}, asking)) as response:
        if etag and response.status_code == 304:
            # An ETag speaks for one URL, and a redirect may now lead to another.
            return (
                (trusted, None)
                if place == _place(response, asking)
                else read(url, None, stage, limits, asking)
            )
        _explained(url, response.raise_for_status)
        if response.status_code != 200:
            raise SourceError(
                f"The source {shown(url)} answered HTTP {response.status_code}, not a whole file. "
                "Check the URL."
            )
        limits.check(response.raw.length_remaining or 0, shown(url), web=True)
        body = _file(url, response, limits, deadline)
        chunks: Iterator[bytes] = iter(lambda: _explained(url, lambda: next(body, b"")), b"")
        etag = response.headers.get("ETag", "")
        staged = limits.counting(stage, shown(url), web=True)(chunks, _name(url))
        return f"{_place(response, asking)} {etag}" if etag.startswith('"') else None, staged


def _file(url: str, response: "Response", limits: Limits, deadline: float) -> Iterator[bytes]:
    """The bytes of the file that the URL names, in chunks that are never empty."""

    def arriving(*, decode: bool) -> Iterator[bytes]:
        # `read` would wait for a whole chunk, which a server that drips can put off for ever.
        while chunk := response.raw.read1(CHUNK, decode_content=decode):
            if time.monotonic() > deadline:
                raise SourceError(
                    f"The source {shown(url)} did not arrive within {limits.max_seconds:g} seconds. "
                    "If it needs longer, raise its max_seconds."
                )
            yield chunk

    encoding = response.headers.get("Content-Encoding", "").strip().lower().removeprefix("x-")
    own = encodings.is_named_for(encoding, _name(url))
    if encoding == "gzip":
        return filter(None, (encodings.gzip_file if own else encodings.gunzip)(arriving(decode=False)))
    if not own and encoding in encodings.COMPRESSIONS and encoding not in response.raw.CONTENT_DECODERS:
        raise SourceError(
            f"The source {shown(url)} came with Content-Encoding: {encoding}, which was not asked for and "
            "cannot be decoded here. Correct the server, or install urllib3's extra for that encoding."
        )
    return arriving(decode=not own)


def _name(url: str) -> str:
    name = unquote(urlsplit(url).path).replace("\0", "").rpartition("/")[2]
    return name if name.strip(".") else "download"


def _place(response: "Response", asking: Asking) -> str:
    # An ETag also speaks for one encoding only.
    encoding = str(response.request.headers["Accept-Encoding"]).removeprefix("identity")
    return sha256(normal_uri(response.url) + encoding + asking.digest)[-16:]


def _request(method: str, url: str, headers: dict[str, str], asking: Asking) -> "Response":
    import requests

    def before_redirect(response: "Response", **_: Any) -> None:
        if response.is_redirect:
            # Otherwise its body would be read, with no limit.
            response.close()
            if asking.guard:
                asking.guard(urljoin(response.url, response.headers["Location"]))

    class Session(requests.Session):
        def rebuild_auth(self, prepared_request: "PreparedRequest", response: "Response") -> None:
            """The user's headers go no further than the library lets `Authorization` go."""
            if self.should_strip_auth(response.url, prepared_request.url or ""):
                for name in asking.headers:
                    prepared_request.headers.pop(name, None)
            super().rebuild_auth(prepared_request, response)

    # Some servers unpack a gzip file for a client that does not accept gzip.
    encoding = "gzip" if encodings.is_named_for("gzip", _explained(url, lambda: _name(url))) else "identity"
    with Session() as session:
        return _explained(
            url,
            lambda: session.request(
                method,
                url,
                headers={"Accept-Encoding": encoding, **asking.headers, **headers},
                hooks={"response": before_redirect},
                stream=True,
                timeout=TIMEOUT,
            ),
        )


def _explained(url: str, action: Callable[[], T]) -> T:
    """The library's errors quote the signed URL, so ours is raised where it has no link to them."""
    from urllib3.exceptions import HTTPError

    try:
        return action()
    except EOFError:
        status, cause, transient, wait = 0, "its gzip stream was cut short", True, 0.0
    except zlib.error:
        status, cause, transient, wait = 0, "it is not the gzip that its header says", False, 0.0
    except (OSError, ValueError, HTTPError) as error:
        status = getattr(getattr(error, "response", None), "status_code", 0)
        cause = f"HTTP {status}" if status >= 400 else type(error).__name__
        transient, wait = Retry().transient(error), retry_after(error)
    source = f"The source {shown(url)}"
    if status in (404, 410):
        raise SourceGone(f"{source} does not exist ({cause}). Check the URL.")
    if transient:
        raise SourceUnavailable(f"{source} cannot be read: {cause}. Try again later.", retry_after=wait)
    raise SourceError(f"{source} cannot be read: {cause}. Check the URL and its credentials.")
