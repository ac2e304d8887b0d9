"""A source that is found by its name."""

import copy
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

from kfm_dagster.model.errors import SourceError
from kfm_dagster.model.keys import event_key, normal_uri, revision_id
from kfm_dagster.model.records import Revision, Slot
from kfm_dagster.model.urls import Withheld, redacted
from kfm_dagster.outbox.sinks.secret import Secret
from kfm_dagster.sources import local, web
from kfm_dagster.sources.base import S3Client, Stage, Staged, trusted_stamp
from kfm_dagster.sources.headers import Headers
from kfm_dagster.sources.limits import WEB_SECONDS, Limits
from kfm_dagster.sources.located import Located, require_unicode
from kfm_dagster.sources.matching import Matcher
from kfm_dagster.sources.order import oddness, one_of_each_shape, shape
from kfm_dagster.sources.pattern import REVISION
from kfm_dagster.sources.quiet import Patience


class Source(Located):
    """One file for each slot: a path, an `s3://` or `http(s)://` URL, or one that fsspec reads.

    `{partition}`, a time format such as `{partition:%Y/%m}` or a dimension's name selects the file, and
    `{revision}` orders its revisions. All else is literal text. `headers` are sent to a web server.
    `max_bytes` limits the file's size, to 16 GiB by default over HTTP. `max_seconds` limits an HTTP download.
    A step waits until a local file has been unchanged for `quiet_seconds`: by default 2, or
    `KFM_QUIET_SECONDS`.
    """

    _headers: Headers | None = None
    _keyed_digest: Callable[[object], str] | None = None
    _patience: Patience | None = None

    def __init__(
        self,
        pattern: str | os.PathLike[str],
        *,
        max_bytes: float | None = None,
        max_seconds: float = WEB_SECONDS,
        headers: Mapping[str, Secret] | None = None,
        quiet_seconds: float | None = None,
    ) -> None:
        super().__init__(pattern, Limits(max_bytes, max_seconds), quiet_seconds)
        self._refuse(
            {
                "has {revision}, but HTTP cannot list files": self._http and REVISION in self._parsed.pieces,
                "takes no headers, since it is not an http:// or https:// URL": headers and not self._http,
            }
        )
        if headers:
            self._headers = Headers(headers)

    @property
    def has_headers(self) -> bool:
        return self._headers is not None

    def for_reading(self, keyed_digest: Callable[[object], str], patience: Patience | None) -> "Source":
        """The same source, with a way to tell headers apart that shows nothing of them. Only steps wait."""
        ready = copy.copy(self)
        ready._keyed_digest, ready._patience = keyed_digest, patience
        return ready

    def scan(
        self,
        dataset: str,
        partitions: Collection[str] | None,
        s3_client: S3Client,
        *,
        known: Collection[str] = (),
    ) -> list[Revision]:
        if self._http and not self.problem:
            keys = [""] * self.is_shared if partitions is None else sorted(set(partitions))
            return [each for key in keys for each in self._at_url(Slot(dataset, key))]
        # A directory that is asked for by name is kept, so that reading it says what is wrong.
        by_name = REVISION not in self._parsed.pieces and (partitions is not None or self.is_shared)
        found = []
        for key, revision, uri, seen in self._list(partitions, known, self.place(s3_client)):
            if seen.kind == "file" or (by_name and seen.kind == "other"):
                require_unicode(uri)
                found.append(Revision(slot=Slot(dataset, key), uri=uri, revision=revision, stamp=seen.stamp))
        return found

    def _at_url(self, slot: Slot) -> list[Revision]:
        """The slot's one revision on the web, or none if its key makes no URL."""
        if not (url := self._url(slot.partition)):
            return []
        whole = Revision(slot=slot, uri=normal_uri(url))
        if redacted(whole.uri) == whole.uri:
            return [whole]
        return [replace(whole, uri=redacted(whole.uri), withheld=Withheld(revision_id(whole)))]

    def keyed(self, revision: Revision, version: str) -> Revision:
        """The revision with the event key of its whole URL, which its redacted URL cannot give."""
        # One from an earlier recipe may have had another URL, and keeps the key that it has.
        if not revision.withheld or revision_id(revision) not in map(
            revision_id, self._at_url(revision.slot)
        ):
            return revision
        key = event_key(revision.slot.dataset, version, self._url(revision.slot.partition) or "")
        return replace(revision, withheld=replace(revision.withheld, version=version, event_key=key))

    def matches(self, dataset: str, uri: str, *, known: Collection[str] | None = None) -> list[Revision]:
        """The revisions that a notification's URI names. `known` is the dataset's partitions."""
        found = self._announced(uri, known)
        return [Revision(slot=Slot(dataset, key), uri=uri, revision=revision) for key, revision in found]

    def choose(self, slot: Slot, on_record: Sequence[Revision], listed: Collection[str]) -> Revision:
        found = [each for each in on_record if each.slot == slot and not each.envelope]
        if self._http:
            known = {revision_id(each): each for each in reversed(found)}
            fitting = [
                replace(known.get(revision_id(each), each), uri=each.uri, withheld=each.withheld)
                for each in self._at_url(slot)
            ]
        else:
            fitting = self._fitting(slot, found)
        present = [each for each in fitting if each.uri in listed]
        if fitting and not present and not self._scheme:
            local.require_folder(self._start / Path(self._parsed.before() + "_").parent, slot)
        if not fitting:
            raise self._nothing_fits(slot)
        chosen = _greatest(slot, fitting, present)
        return chosen if self._scheme else local.placed(chosen, self._start)

    def _fitting(self, slot: Slot, found: Sequence[Revision]) -> list[Revision]:
        """Those whose names the pattern gives for the slot, each with the revision that it spells there."""
        filled = self._parsed.fill(slot.partition)
        if filled and all(isinstance(each, str) for each in filled.pieces):
            name = "".join(map(str, filled.pieces))
            return [
                replace(each, revision="") if each.revision else each for each in found if each.uri == name
            ]
        match = Matcher(self._parsed, [slot.partition]).match
        return [replace(each, revision=revision) for each in found for _, revision in match(each.uri)]

    def probe(self, revision: Revision, s3_client: S3Client) -> str | None:
        if self._http:
            return web.probe(self._url(revision.slot.partition) or revision.uri, self._asking())
        return self.place(s3_client).probe(revision.uri)

    def read(
        self, revision: Revision, stage: Stage[Staged], s3_client: S3Client
    ) -> tuple[str | None, Staged | None]:
        trusted = trusted_stamp(revision)
        if self._http:
            url = self._url(revision.slot.partition) or revision.uri
            return web.read(url, trusted, stage, self._limits, self._asking())
        stage = self._limits.counting(stage, revision.uri)
        if self._scheme or not self._patience or not self.quiet_seconds:
            return self.place(s3_client).read(revision.uri, trusted, stage)
        path = str(self._start / revision.uri)
        settled = self._patience.wait(lambda: local.look(path), self.quiet_seconds, path)
        return local.read(path, trusted, stage, settled=settled)

    def _asking(self) -> web.Asking:
        if self._headers is None:
            return web.Asking()
        assert self._keyed_digest
        headers = self._headers.revealed(self.describe())
        return web.Asking(headers=headers, digest=self._keyed_digest(sorted(headers.items())))

    def _url(self, partition: str) -> str | None:
        """The URL to fetch, credentials and all. Some servers decode a slash before they resolve `..`."""
        if (texts := self._parsed.texts(partition)) is None:
            return None
        given, path = dict(zip(self._parsed.fields, texts, strict=True)), self._pattern.partition("?")[0]
        if any(".." in re.split(r"[/\\]", text) and str(field) in path for field, text in given.items()):
            return None
        quoted = [quote(text, safe="/:&=," if field.form else "") for field, text in given.items()]
        filled = self._parsed.with_texts(quoted)
        return str(filled) if filled else None


def _greatest(slot: Slot, on_record: Sequence[Revision], present: Sequence[Revision]) -> Revision:
    """A file that has gone still counts among those of its shape, but a stray one is forgotten with it."""
    if len(on_record) == 1:
        return on_record[0]
    read = [each for each in on_record if each.snapshot]
    first, *others = one_of_each_shape(present) or one_of_each_shape(read or on_record)[:1]
    problem = f"{slot} is blocked, since revisions of different shapes cannot be compared"
    if others:
        names = ", ".join(each.uri for each in (first, *others[:9]))
        raise SourceError(f"{problem}: {names}. Delete or rename the stray file.")
    usual = one_of_each_shape(read or [first])
    if oddness(usual[0].revision) < oddness(first.revision):
        raise SourceError(
            f"{problem}: {first.uri}, and {usual[0].uri}, which was read before. Delete or rename the stray "
            f"file, or if the naming has changed: kfm events withdraw {revision_id(usual[0])} --reason REASON"
        )
    return one_of_each_shape(each for each in on_record if shape(each.revision) == shape(first.revision))[0]
