"""Files served over HTTP."""

from collections.abc import Callable, Iterator
from contextlib import closing
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import unquote, urljoin, urlsplit

from kfm_dagster.model.errors import SourceError, SourceGone
from kfm_dagster.model.keys import normal_uri, sha256
from kfm_dagster.model.retries import Retry, retry_after
from kfm_dagster.sources.base import CHUNK, SourceUnavailable, Stage, Staged

if TYPE_CHECKING:
    from requests import Response

T = TypeVar("T")
Guard = Callable[[str], None] | None

# Seconds to connect, and seconds of silence while reading.
TIMEOUT = (10.0, 60.0)


def probe(url: str, guard: Guard = None) -> str | None:
    response = _request("HEAD", url, {}, guard)
    # Some servers know no HEAD, and a signature is for one method only.
    if response.status_code in (403, 405, 501):
        response = _request("GET", url, {}, guard)
    with closing(response):
        _explained(url, response.raise_for_status)
        token = response.headers.get("ETag") or response.headers.get("Last-Modified")
        return f"{_place(response)} {response.headers.get('Content-Length')} {token}" if token else None


def read(
    url: str, trusted: str | None, stage: Stage[Staged], guard: Guard = None
) -> tuple[str | None, Staged | None]:
    place, _, etag = (trusted or "").partition(" ")
    with closing(_request("GET", url, {"If-None-Match": etag} if etag else {}, guard)) as response:
        if etag and response.status_code == 304:
            # An ETag speaks for one URL, and a redirect may now lead to another.
            return (trusted, None) if place == _place(response) else read(url, None, stage, guard)
        _explained(url, response.raise_for_status)
        if response.status_code != 200:
            raise SourceError(
                f"The source {normal_uri(url)} answered HTTP {response.status_code}, not a whole file. "
                "Check the URL."
            )
        body = response.iter_content(CHUNK)
        chunks: Iterator[bytes] = iter(lambda: _explained(url, lambda: next(body, b"")), b"")
        etag = response.headers.get("ETag", "")
        name = unquote(urlsplit(url).path).replace("\0", "").rpartition("/")[2]
        staged = stage(chunks, name if name.strip(".") else "download")
        return f"{_place(response)} {etag}" if etag.startswith('"') else None, staged


def _place(response: "Response") -> str:
    return sha256(normal_uri(response.url))[-16:]


def _request(method: str, url: str, headers: dict[str, str], guard: Guard) -> "Response":
    import requests

    def before_redirect(response: "Response", **_: Any) -> None:
        if guard and response.is_redirect:
            response.close()
            guard(urljoin(response.url, response.headers["Location"]))

    return _explained(
        url,
        lambda: requests.request(
            method,
            url,
            headers={"Accept-Encoding": "identity", **headers},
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
    except (OSError, ValueError, HTTPError) as error:
        status = getattr(getattr(error, "response", None), "status_code", 0)
        cause = f"HTTP {status}" if status >= 400 else type(error).__name__
        transient, wait = Retry().transient(error), retry_after(error)
    source = f"The source {normal_uri(url)}"
    if status in (404, 410):
        raise SourceGone(f"{source} does not exist ({cause}). Check the URL.")
    if transient:
        raise SourceUnavailable(f"{source} cannot be read: {cause}. Try again later.", retry_after=wait)
    raise SourceError(f"{source} cannot be read: {cause}. Check the URL and its credentials.")
