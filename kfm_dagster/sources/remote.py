"""Files under any other scheme, such as `gs://`, through fsspec."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import cache
from typing import Any

from kfm_dagster.model.errors import KfmError, SourceError, SourceGone
from kfm_dagster.model.retries import Retry
from kfm_dagster.sources.base import CHUNK, SourceChanged, SourceUnavailable, Stage, Staged
from kfm_dagster.sources.pattern import Pattern
from kfm_dagster.sources.places import Seen

_PASSWORD = re.compile(r"(?<=://)[^/:]*:[^/]*@")
# What file systems call the facts that change with every write, and the times, which may not.
_PROOFS = ("etag", "generation", "sha")
_TIMES = ("mtime", "modify", "updated", "last_modified", "lastmodified", "modificationtime", "created")


def without_password(url: str) -> str:
    return _PASSWORD.sub("", url, count=1)


def through_fsspec(uri: str) -> bool:
    return bool(re.match(r"(?!(https?|s3|file):)[a-z][a-z0-9+.-]*://", uri, re.IGNORECASE))


class Remote:
    """It takes a user and password from `url`, since the URIs that it is asked for have none."""

    def __init__(self, url: str) -> None:
        found = _PASSWORD.search(url)
        self._login, self._system = found[0] if found else "", None

    def _open(self, uri: str) -> tuple[Any, str]:
        from fsspec.core import strip_protocol, url_to_fs
        from fsspec.registry import get_filesystem_class

        url, scheme = uri.replace("://", f"://{self._login}", 1), uri.partition(":")[0]
        if self._system is None:
            try:
                get_filesystem_class(scheme)
            except (ValueError, ImportError) as error:
                raise SourceError(
                    f"The source {uri} cannot be read: fsspec has no file system for {scheme}:// here "
                    f"({error}). Correct the scheme, or install its package."
                ) from None
            # A shared instance would remember listings, and hold connections that have long been closed.
            self._system = url_to_fs(url, skip_instance_cache=True)[0]
        return self._system, strip_protocol(url)

    def list(self, pattern: Pattern, wanted: Callable[[str], object]) -> dict[str, Seen]:
        @cache
        def listing(folder: str) -> dict[str, Mapping[str, Any]]:
            with suppress(SourceGone), _explained(folder):
                system, path = self._open(folder)
                system.invalidate_cache()
                named = {each["name"].strip("/"): each for each in system.ls(path, detail=True)}
                return {
                    name.rpartition("/")[2]: each for name, each in named.items() if name != path.strip("/")
                }
            return {}

        def entries(folder: str) -> dict[str, bool]:
            return {name: each["type"] == "directory" for name, each in listing(folder).items()}

        found = {}
        for uri in filter(wanted, pattern.names(entries)):
            folder, _, name = uri.rpartition("/")
            if facts := listing(f"{folder}/").get(name):
                kind = facts["type"] == "directory"
                found[uri] = Seen(_stamp(facts), facts.get("size") or 0, kind="other" if kind else "file")
        return found

    def _facts(self, uri: str) -> Mapping[str, Any]:
        with _explained(uri):
            system, path = self._open(uri)
            system.invalidate_cache()
            facts: Mapping[str, Any] = system.info(path)
        return facts

    def probe(self, uri: str) -> str:
        return _stamp(self._facts(uri))

    def read(self, uri: str, trusted: str | None, stage: Stage[Staged]) -> tuple[str | None, Staged | None]:
        facts = self._facts(uri)
        if facts["type"] == "directory":
            raise SourceError(f"The source {uri} is a directory. For the files in it, use kfm.Files.")
        if (stamp := _stamp(facts)) == trusted:
            return trusted, None

        def chunks() -> Iterator[bytes]:
            system, path = self._open(uri)
            size = 0
            with _explained(uri), system.open(path, "rb") as file:
                while chunk := file.read(CHUNK):
                    size += len(chunk)
                    yield chunk
            if self.probe(uri) != stamp or (facts["type"] == "file" and size < (facts.get("size") or 0)):
                raise SourceChanged(
                    f"The source {uri} changed or was cut short while it was being read. Run again."
                )

        return stamp if _among(facts, _PROOFS) else None, stage(chunks(), uri.rpartition("/")[2])


def _among(facts: Mapping[str, Any], names: tuple[str, ...]) -> list[object]:
    found = {name.lower(): value for name, value in facts.items() if value}
    values = (found[name] for name in names if name in found)
    return [each.timestamp() if isinstance(each, datetime) else each for each in values]


def _stamp(facts: Mapping[str, Any]) -> str:
    return ":".join(map(str, [facts.get("size"), *(_among(facts, _PROOFS) or _among(facts, _TIMES))]))


@contextmanager
def _explained(uri: str) -> Iterator[None]:
    """Each file system has errors of its own, whose text may quote a password."""
    try:
        yield
    except KfmError:
        raise
    except (FileNotFoundError, NotADirectoryError):
        raise SourceGone(f"The source {uri} does not exist. Put it back, or deliver a newer one.") from None
    except Exception as error:
        message = f"The source {uri} cannot be read: {type(error).__name__}."
        if Retry().transient(error):
            raise SourceUnavailable(f"{message} Try again later.") from None
        raise SourceError(f"{message} Check the address, and fsspec's settings for it.") from None
