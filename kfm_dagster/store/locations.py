"""From the URLs in the settings to the private and public halves of a store."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from kfm_dagster.model.errors import UsageError
from kfm_dagster.store.blobs import Backend
from kfm_dagster.store.local import LocalBlobs
from kfm_dagster.store.s3 import S3Blobs


def halves(store_url: str, public_url: str | None, s3_client: Callable[[], Any]) -> tuple[Backend, Backend]:
    private = _backend("store_url", store_url, "private", s3_client)
    if not public_url:
        return private, _backend("store_url", store_url, "public", s3_client)
    public = _backend("public_url", public_url, "", s3_client)
    inner, outer = _place(private), _place(public)
    if inner.startswith(outer) or outer.startswith(inner):
        raise UsageError(
            f"public_url {public.url('')} overlaps the private part of the store, {private.url('')}, "
            "which would expose it. Choose a folder or bucket apart from it."
        )
    return private, public


def _backend(setting: str, url: str, part: str, s3_client: Callable[[], Any]) -> Backend:
    scheme, separator, rest = url.partition("://")
    host, _, path = rest.partition("/")
    if url and not separator:
        folder = url
    elif scheme.lower() == "file" and host in ("", "localhost") and path:
        folder = "/" + unquote(path)
    elif scheme.lower() == "s3" and host and not {"@", ":", "?"} & set(host) and "@" not in rest:
        return S3Blobs(host, "/".join(filter(None, [*path.split("/"), part])), s3_client, part or "public")
    else:
        # The URL is not quoted, since it may hold a credential.
        raise UsageError(
            f"{setting} must be a path, file:///absolute/path or s3://bucket/prefix, with no credentials."
        )
    root = Path(os.path.normpath(Path(folder).expanduser().absolute()))
    return LocalBlobs(root / part, private=part == "private")


def _place(blobs: Backend) -> str:
    url = blobs.root.resolve().as_uri() if isinstance(blobs, LocalBlobs) else blobs.url("")
    return url.removesuffix("/") + "/"


def place_at(url: str, s3_client: Callable[[], Any]) -> Backend:
    """A half that the settings no longer name."""
    return _backend("public_url", url, "", s3_client)
