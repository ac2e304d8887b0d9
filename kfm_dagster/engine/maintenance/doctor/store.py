"""The store, tried with one small object that is removed again."""

import glob
import stat
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.maintenance.doctor import Finding, nearest
from kfm_dagster.model.errors import KfmError, StoreOutage
from kfm_dagster.store.blobs import Blobs
from kfm_dagster.store.local import LocalBlobs

_CONTENT = b"Written by kfm doctor. It is safe to delete.\n"


def check_store(engine: Engine) -> Iterator[Finding]:
    try:
        store = engine.store
    except KfmError as error:
        yield Finding("store", "fault", str(error), "Correct KFM_STORE_URL or KFM_PUBLIC_URL.")
        return
    yield _half(engine, store.private, private=True)
    yield _half(engine, store.public, private=False)


def _half(engine: Engine, blobs: Blobs, *, private: bool) -> Finding:
    from botocore.exceptions import BotoCoreError, ClientError

    name = blobs.url("")
    try:
        if isinstance(blobs, LocalBlobs):
            with TemporaryDirectory(prefix=".kfm-", dir=nearest(blobs.root)) as folder:
                fault = _probe(engine, LocalBlobs(Path(folder)), name, secret=False)
            if private and blobs.root.exists() and blobs.root.stat().st_mode & 0o007:
                fix = f"Run chmod o-rwx on {blobs.root}"
                return Finding("store", "fault", f"{name} is open to every user of this machine.", fix)
            if not private and (closed_path := _closed_to_others(blobs)):
                fix = f"Run chmod -R o+rX on {blobs.root}"
                return Finding("store", "fault", f"A web server cannot read {closed_path}.", fix)
        else:
            fault = _probe(engine, blobs, name, secret=private)
    except StoreOutage as error:
        fix = "Start it, or correct its URL and the credentials, and grant the rights in docs/deployment.md."
        return Finding("store", "fault", error.problem, fix)
    except (OSError, BotoCoreError, ClientError) as error:
        code = error.response["Error"]["Code"] if isinstance(error, ClientError) else None
        cause = code or getattr(error, "strerror", None) or type(error).__name__
        fix = "Correct its URL and the credentials, and grant the rights in docs/deployment.md."
        return Finding("store", "fault", f"{name} cannot be used: {cause}.", fix)
    closed = ", and is closed to strangers" if private else ""
    return fault or Finding("store", "ok", f"{name} takes conditional writes{closed}.")


def _closed_to_others(blobs: LocalBlobs) -> Path | None:
    # A step may withdraw a copy meanwhile, on which Path.rglob fails.
    for name in ("", *glob.glob("**", root_dir=blobs.root, recursive=True)):  # noqa: PTH207
        with suppress(FileNotFoundError):
            mode = (blobs.root / name).stat().st_mode
            if not mode & (0o001 if stat.S_ISDIR(mode) else 0o004):
                return blobs.root / name
    return None


def _probe(engine: Engine, blobs: Blobs, name: str, *, secret: bool) -> Finding | None:
    key = f".kfm-doctor-{uuid.uuid4().hex}"
    blobs.put(key, _CONTENT)
    try:
        if blobs.put(key, b"") or blobs.read(key) != _CONTENT or not any(blobs.list(key)):
            fix = "Use a service that honours If-None-Match, such as S3 or MinIO."
            return Finding("store", "fault", f"{name} lets a second write replace the first.", fix)
        if secret and _anyone_reads(engine, blobs.url(key)):
            fix = "Limit the bucket's policy to public/, or move that to its own bucket with KFM_PUBLIC_URL."
            return Finding("store", "fault", f"Anyone can read {name} without credentials.", fix)
        return None
    finally:
        blobs.delete(key)


def _anyone_reads(engine: Engine, url: str) -> bool:
    import requests

    bucket, _, key = url.removeprefix("s3://").partition("/")
    signed = engine.s3_client().generate_presigned_url("get_object", {"Bucket": bucket, "Key": key})
    return requests.get(signed.partition("?")[0], timeout=10, allow_redirects=False).content == _CONTENT
