"""A source whose files are named by event envelopes."""

import copy
import os
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote, urlsplit

from kfm_dagster.model.errors import BadEnvelope, NoSource, SourceError, UsageError
from kfm_dagster.model.keys import digest, event_key, of_envelope, revision_id
from kfm_dagster.model.labels import strictest
from kfm_dagster.model.records import Envelope, Revision, Slot
from kfm_dagster.model.urls import REDACTED, Withheld, is_credential, parameters, redacted, with_values
from kfm_dagster.sources import checksums, local, s3, web
from kfm_dagster.sources.base import S3Client, Stage, Staged, trusted_stamp
from kfm_dagster.sources.limits import DEFAULT, WEB_SECONDS, Limits
from kfm_dagster.sources.order import one_of_each_shape

_PORTS = {"http": 80, "https": 443, "s3": None}
_COMPARED = "compared "


class EventSource:
    """Envelopes name the file, and only under the folders or URL prefixes in `allow`.

    The query of a web prefix gives the credentials for the files under it. The limits are as for a Source.
    """

    # An instance's attributes count in the code version of a body that names it, so defaults stay out.
    _limits = DEFAULT

    def __init__(
        self,
        allow: Iterable[str | os.PathLike[str]],
        *,
        max_bytes: float | None = None,
        max_seconds: float = WEB_SECONDS,
    ) -> None:
        if (limits := Limits(max_bytes, max_seconds)) != DEFAULT:
            self._limits = limits
        self._allow = [] if isinstance(allow, str | os.PathLike) else [os.fspath(each) for each in allow]
        self._start = Path()
        if not self._allow:
            raise UsageError('EventSource needs a list of prefixes, such as allow=["s3://bucket/incoming/"].')
        for prefix in self._allow:
            try:
                _segments(prefix, self._start)
                names = parameters(prefix)
                if "://" in prefix and ("#" in prefix or ("?" in prefix and not names)):
                    raise ValueError("it has a query or a fragment")
                if not all(map(is_credential, names)):
                    raise ValueError("its query may hold only credentials, such as api_key")
            except ValueError as error:
                raise UsageError(f"EventSource cannot allow {web.shown(prefix)!r}: {error}.") from None

    def __repr__(self) -> str:
        return f"EventSource(allow={list(map(redacted, self._allow))!r})"

    def within(self, folder: Path) -> "EventSource":
        moved = copy.copy(self)
        moved._start = folder
        return moved

    def describe(self) -> str:
        return f"events under {self._prefixes}"

    @property
    def _prefixes(self) -> str:
        return ", ".join(map(redacted, self._allow))

    def admit(self, envelope: Envelope) -> Envelope:
        """The envelope as it may be stored. Raises BadEnvelope unless its file is under an allowed prefix."""
        uri = envelope.source_uri
        if problem := self._problem(uri) or self._lacking(uri):
            raise BadEnvelope(f"source_uri {web.shown(uri)!r} is refused: {problem}.")
        stored = self._bare(uri)
        if stored == uri:
            return envelope
        identifier = revision_id(of_envelope(Slot(envelope.dataset_id, envelope.partition), envelope))
        key = event_key(envelope.dataset_id, envelope.version, uri)
        return replace(envelope, source_uri=stored, withheld=Withheld(identifier, envelope.version, key))

    def _bare(self, uri: str) -> str:
        return with_values(uri, dict.fromkeys(self._credentials(uri), REDACTED))

    def _credentials(self, uri: str) -> dict[str, str]:
        """Those of the prefixes that hold the URI. The longest prefix has the last word."""
        found = _segments(uri, self._start)
        folders = sorted((_folder(each, self._start), each) for each in self._allow if parameters(each))
        holding = [prefix for folder, prefix in folders if found[: len(folder)] == folder]
        return {name: value for prefix in holding for name, value in parameters(prefix).items()}

    def _lacking(self, uri: str, *, stored: bool = False) -> str | None:
        """Why the file could not be fetched without storing a credential."""
        for name, value in parameters(uri).items():
            needed = value == REDACTED or (not stored and is_credential(name, certainly=True))
            if needed and name not in self._credentials(uri):
                return f"its {name} is not stored. Add ?{name}=... to the source's prefix in allow"
        return None

    def _url(self, uri: str) -> str:
        """The URL to fetch, credentials and all."""
        if problem := self._lacking(uri, stored=True):
            raise SourceError(f"The source {web.shown(uri)} cannot be read: {problem}.")
        given = self._credentials(uri)
        added = "&".join(f"{name}={value}" for name, value in given.items() if name not in parameters(uri))
        return with_values(uri, given) + (added and ("&" if "?" in uri else "?") + added)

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
                f"No envelope names a file for {slot} under {self._prefixes}. "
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
            same_file = self._bare(other.source_uri) == self._bare(first.source_uri)
            if not same_file or digest(other.parameters) != digest(first.parameters):
                differing = "parameters" if same_file else "source_uri"
                raise SourceError(
                    f"Two envelopes give version {version} of {slot} different {differing}: "
                    f"{_named(slot, first)} and {_named(slot, other)}. Send a greater version, "
                    "or take one back with: kfm events withdraw ID --reason REASON"
                )
        # A repeat may carry a stricter label, which must not be lost to the order of arrival.
        label = strictest(*(envelope.care_label for envelope, _ in rivals))
        chosen = replace(chosen, envelope=replace(first, care_label=label))
        return chosen if "://" in chosen.uri else local.placed(chosen, self._start)

    def probe(self, revision: Revision, s3_client: S3Client) -> str | None:
        self._guard(revision.uri)
        if path := _path(revision.uri):
            return local.probe(str(self._start / path))
        if revision.uri.startswith("s3:"):
            return s3.probe(revision.uri, s3_client())
        return web.probe(self._url(revision.uri), web.Asking(guard=self._guard_redirect))

    def read(
        self, revision: Revision, stage: Stage[Staged], s3_client: S3Client
    ) -> tuple[str | None, Staged | None]:
        self._guard(revision.uri)
        trusted = trusted_stamp(revision)
        if not checksums.given(revision):
            return self._read(revision, trusted, stage, s3_client)
        # A snapshot whose stamp lacks the mark was never compared.
        trusted = trusted.removeprefix(_COMPARED) if trusted and trusted.startswith(_COMPARED) else None
        stamp, staged = self._read(revision, trusted, checksums.comparing(stage, revision), s3_client)
        return stamp and _COMPARED + stamp, staged

    def _read(
        self, revision: Revision, trusted: str | None, stage: Stage[Staged], s3_client: S3Client
    ) -> tuple[str | None, Staged | None]:
        if path := _path(revision.uri):
            stage = self._limits.counting(stage, path)
            return local.read(str(self._start / path), trusted, stage, self._guard)
        if revision.uri.startswith("s3:"):
            return s3.read(revision.uri, trusted, self._limits.counting(stage, revision.uri), s3_client())
        asking = web.Asking(guard=self._guard_redirect)
        return web.read(self._url(revision.uri), trusted, stage, self._limits, asking)

    def _guard(self, uri: str) -> None:
        if problem := self._problem(uri):
            raise BadEnvelope(f"The source {web.shown(uri)!r} is refused: {problem}.")

    def _guard_redirect(self, url: str) -> None:
        if problem := self._problem(url):
            raise BadEnvelope(f"A redirect to {web.shown(url)!r} is refused: {problem}.")

    def _problem(self, uri: str) -> str | None:
        try:
            found = _segments(uri, self._start)
        except ValueError as error:
            return str(error)
        return None if self._allowed(found) else f"it lies outside {self._prefixes}"

    def _allowed(self, segments: tuple[str, ...]) -> tuple[str, ...]:
        """The allowed folder that holds these segments, or nothing."""
        folders = (_folder(each, self._start) for each in self._allow)
        return next((each for each in folders if segments[: len(each)] == each), ())


def _named(slot: Slot, envelope: Envelope) -> str:
    identifier = revision_id(of_envelope(slot, envelope))
    return f"{envelope.event_id or 'one with no event_id'} ({redacted(envelope.source_uri)}, id {identifier})"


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
