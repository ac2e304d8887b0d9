"""A source whose files are named by event envelopes."""

import copy
import os
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote, urlsplit

from kfm_dagster.model.errors import BadEnvelope, NoSource, SourceError, UsageError
from kfm_dagster.model.keys import digest, normal_uri, of_envelope, revision_id
from kfm_dagster.model.labels import strictest
from kfm_dagster.model.records import Envelope, Revision, Slot
from kfm_dagster.sources import local, s3, web
from kfm_dagster.sources.base import S3Client, Stage, Staged, trusted_stamp
from kfm_dagster.sources.order import one_of_each_shape

_PORTS = {"http": 80, "https": 443, "s3": None}


class EventSource:
    """Envelopes name the file, and only under the folders or URL prefixes in `allow`."""

    def __init__(self, allow: Iterable[str | os.PathLike[str]]) -> None:
        self._allow = [] if isinstance(allow, str | os.PathLike) else [os.fspath(each) for each in allow]
        self._start = Path()
        if not self._allow:
            raise UsageError('EventSource needs a list of prefixes, such as allow=["s3://bucket/incoming/"].')
        for prefix in self._allow:
            try:
                _segments(prefix, self._start)
                if "://" in prefix and set("?#") & set(prefix):
                    raise ValueError("it has a query or a fragment")
            except ValueError as error:
                raise UsageError(f"EventSource cannot allow {normal_uri(prefix)!r}: {error}.") from None

    def __repr__(self) -> str:
        return f"EventSource(allow={self._allow!r})"

    def within(self, folder: Path) -> "EventSource":
        moved = copy.copy(self)
        moved._start = folder
        return moved

    def describe(self) -> str:
        return f"events under {', '.join(self._allow)}"

    def admit(self, envelope: Envelope) -> None:
        """Raise BadEnvelope unless the envelope's file lies under an allowed prefix."""
        if problem := self._problem(envelope.source_uri):
            raise BadEnvelope(f"source_uri {normal_uri(envelope.source_uri)!r} is refused: {problem}.")

    def scan(
        self,
        dataset: str,
        partitions: Collection[str] | None,
        s3_client: S3Client,
        *,
        known: Collection[str] = (),
    ) -> list[Revision]:
        return []

    def choose(self, slot: Slot, on_record: Sequence[Revision], listed: Collection[str]) -> Revision:
        named = [(each.envelope, each) for each in on_record if each.envelope and each.slot == slot]
        fitting = [(envelope, each) for envelope, each in named if not self._problem(each.uri)]
        if not fitting:
            raise NoSource(
                f"No envelope names a file for {slot} under {', '.join(self._allow)}. "
                "Send one with: kfm events submit FILE"
            )
        greatest, *others = one_of_each_shape(each for _, each in fitting)
        if others:
            names = ", ".join(f"{each.revision} (id {revision_id(each)})" for each in (greatest, *others[:9]))
            raise SourceError(
                f"{slot} is blocked, since versions of different shapes cannot be compared: {names}. "
                "Take the stray one back with: kfm events withdraw ID --reason REASON"
            )
        version = greatest.revision
        if _path(greatest.uri) and greatest.snapshot:
            local.require_folder(Path(*self._allowed(_segments(greatest.uri, self._start))[1:]), slot)
        rivals = sorted(
            (pair for pair in fitting if pair[0].version == version), key=lambda pair: pair[0].event_id or ""
        )
        first, chosen = rivals[0]
        for other, _ in rivals[1:]:
            if other.source_uri != first.source_uri or digest(other.parameters) != digest(first.parameters):
                differing = "parameters" if other.source_uri == first.source_uri else "source_uri"
                raise SourceError(
                    f"Two envelopes give version {version} of {slot} different {differing}: "
                    f"{_named(slot, first)} and {_named(slot, other)}. Send a greater version, "
                    "or take one back with: kfm events withdraw ID --reason REASON"
                )
        # A repeat may carry a stricter label, which must not be lost to the order of arrival.
        label = strictest(*(envelope.care_label for envelope, _ in rivals))
        return replace(chosen, envelope=replace(first, care_label=label))

    def probe(self, revision: Revision, s3_client: S3Client) -> str | None:
        self._guard(revision.uri)
        if path := _path(revision.uri):
            return local.probe(str(self._start / path))
        if revision.uri.startswith("s3:"):
            return s3.probe(revision.uri, s3_client())
        return web.probe(revision.uri, self._guard_redirect)

    def read(
        self, revision: Revision, stage: Stage[Staged], s3_client: S3Client
    ) -> tuple[str | None, Staged | None]:
        self._guard(revision.uri)
        trusted = trusted_stamp(revision)
        if path := _path(revision.uri):
            return local.read(str(self._start / path), trusted, stage, self._guard)
        if revision.uri.startswith("s3:"):
            return s3.read(revision.uri, trusted, stage, s3_client())
        return web.read(revision.uri, trusted, stage, self._guard_redirect)

    def _guard(self, uri: str) -> None:
        if problem := self._problem(uri):
            raise BadEnvelope(f"The source {normal_uri(uri)!r} is refused: {problem}.")

    def _guard_redirect(self, url: str) -> None:
        if problem := self._problem(url):
            raise BadEnvelope(f"A redirect to {normal_uri(url)!r} is refused: {problem}.")

    def _problem(self, uri: str) -> str | None:
        try:
            found = _segments(uri, self._start)
        except ValueError as error:
            return str(error)
        return None if self._allowed(found) else f"it lies outside {', '.join(self._allow)}"

    def _allowed(self, segments: tuple[str, ...]) -> tuple[str, ...]:
        """The allowed folder that holds these segments, or nothing."""
        folders = (_folder(each, self._start) for each in self._allow)
        return next((each for each in folders if segments[: len(each)] == each), ())


def _named(slot: Slot, envelope: Envelope) -> str:
    identifier = revision_id(of_envelope(slot, envelope))
    return f"{envelope.event_id or 'one with no event_id'} ({envelope.source_uri}, id {identifier})"


def _path(uri: str) -> str | None:
    """The path that a URI names, or None if it is not on this machine."""
    if match := re.fullmatch(r"file://(?:localhost)?(/.*)", uri):
        return unquote(match[1])
    return None if re.match(r"[A-Za-z][A-Za-z0-9+.-]*://", uri) else uri


def _folder(prefix: str, start: Path) -> tuple[str, ...]:
    segments = _segments(prefix, start)
    return segments if segments[-1] else segments[:-1]


def _segments(uri: str, start: Path) -> tuple[str, ...]:
    """Where a URI really leads, in whole segments, so that `incoming-old` is not under `incoming`."""
    path = _path(uri)
    if not uri.strip() or re.search(r"[\x00-\x1f\x7f]", path or uri):
        raise ValueError("it is empty or holds a control character")
    if path:
        return ("file", *Path(os.path.realpath(start / path)).parts)
    try:
        url = urlsplit(uri)
        port = url.port or _PORTS.get(url.scheme)
    except ValueError:
        raise ValueError("its host or port is malformed") from None
    if url.scheme not in _PORTS or not url.hostname:
        raise ValueError("it is not a path, or a file://, s3://, http:// or https:// URL")
    if "@" in url.netloc or "\\" in url.netloc:
        raise ValueError("it holds user information")
    # An S3 key runs on past a question mark. Servers may decode twice, or read `\` and `..;` as we do not.
    route = uri.partition(url.netloc)[2] if url.scheme == "s3" else url.path
    if ".." in re.split(r"[/\\;\x00]", unquote(unquote(unquote(route)))):
        raise ValueError("it holds '..'")
    segments = url.path.split("/")[1:]
    return (
        url.scheme,
        f"{url.hostname}:{port}",
        *(segments if url.scheme == "s3" else map(unquote, segments)),
    )
