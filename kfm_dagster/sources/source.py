"""A source that is found by its name."""

import copy
import os
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

from kfm_dagster.model.errors import NoSource, SourceError, SourceGone, UsageError
from kfm_dagster.model.keys import event_key, normal_uri, revision_id
from kfm_dagster.model.records import Revision, Slot
from kfm_dagster.model.text import is_unicode
from kfm_dagster.model.urls import Withheld, redacted
from kfm_dagster.sources import local, s3, web
from kfm_dagster.sources.base import S3Client, Stage, Staged, trusted_stamp
from kfm_dagster.sources.limits import DEFAULT, WEB_SECONDS, Limits
from kfm_dagster.sources.order import oddness, one_of_each_shape, shape
from kfm_dagster.sources.pattern import PARTITION, PLACEHOLDER, REVISION, fill, splitter


class Source:
    """One file for each slot: a path, or an `s3://` or `http(s)://` URL.

    `{partition}` selects the file, and `{revision}` orders its revisions. All else is literal text.
    `max_bytes` limits the file's size, to 16 GiB by default over HTTP. `max_seconds` limits an HTTP download.
    """

    # An instance's attributes count in the code version of a body that names it, so defaults stay out.
    _limits = DEFAULT

    def __init__(
        self,
        pattern: str | os.PathLike[str],
        *,
        max_bytes: float | None = None,
        max_seconds: float = WEB_SECONDS,
    ) -> None:
        if (limits := Limits(max_bytes, max_seconds)) != DEFAULT:
            self._limits = limits
        self._pattern = os.fspath(pattern)
        url = re.match(r"([A-Za-z][A-Za-z0-9+.-]*)://([^/?#]*)", self._pattern)
        self._scheme, host = (url[1].lower(), url[2]) if url else ("", "")
        self._pattern = self._scheme + self._pattern[len(self._scheme) :]
        self._http = self._scheme in ("http", "https")
        self._start = Path()
        problems = {
            "is empty": not self._pattern.strip(),
            "holds a NUL character": "\0" in self._pattern,
            "is not a plain path, or an s3://, http:// or https:// URL": url
            and not (host and (self._http or self._scheme == "s3")),
            "has braces other than {partition} and {revision}": set("{}")
            & set(PLACEHOLDER.sub("", self._pattern)),
            "has a placeholder in its host or bucket": PLACEHOLDER.search(host),
            "has {revision}, but HTTP cannot list files": self._http and REVISION in self._pattern,
            "holds credentials, which belong in the AWS settings": self._scheme == "s3" and "@" in host,
        }
        for problem, found in problems.items():
            if found:
                raise UsageError(f"The source pattern {web.shown(self._pattern)!r} {problem}.")

    def __repr__(self) -> str:
        return f"Source({self.describe()!r})"

    def within(self, folder: Path) -> "Source":
        moved = copy.copy(self)
        moved._start = folder
        return moved

    def _path(self, uri: str) -> str:
        return str(self._start / uri)

    def describe(self) -> str:
        return web.shown(self._pattern) if self._http else self._pattern

    def scan(
        self,
        dataset: str,
        partitions: Collection[str] | None,
        s3_client: S3Client,
        *,
        known: Collection[str] = (),
    ) -> list[Revision]:
        if partitions is not None and not partitions:
            return []
        asked = None if partitions is None else set(partitions)
        # A file whose name has no partition in it serves them all.
        shared = None if PARTITION in self._pattern else sorted(asked or [""])
        if self._http:
            return [
                each for key in shared or sorted(asked or ()) for each in self._at_url(Slot(dataset, key))
            ]
        split = splitter(self._pattern, None if asked is None else {*asked, *known})

        def wanted(uri: str) -> list[Revision]:
            found = split(uri)
            keys = [key for key in shared or [found[0]] if asked is None or key in asked] if found else []
            return [Revision(slot=Slot(dataset, key), uri=uri, revision=found[1]) for key in keys if found]

        return self._list(asked, wanted, s3_client)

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

    def _list(
        self, asked: set[str] | None, wanted: Callable[[str], list[Revision]], s3_client: S3Client
    ) -> list[Revision]:
        # One partition narrows the listing, unless its key could be taken for a placeholder.
        only = next(iter(asked)) if asked and len(asked) == 1 else "{"
        pattern = self._pattern if set("{}") & set(only) else fill(self._pattern, only)
        if pattern is None:
            return []
        if self._scheme == "s3":
            stamps = s3.stamps(PLACEHOLDER.split(pattern)[0], s3_client())
            return [replace(each, stamp=stamp) for uri, stamp in stamps.items() for each in wanted(uri)]
        # A directory that is asked for by name is kept, so that reading it says what is wrong.
        by_name = REVISION not in pattern and (asked is not None or PARTITION not in pattern)
        found = []
        for path in sorted(local.names(pattern, self._start)):
            if (revisions := wanted(path)) and (by_name or (self._start / path).is_file()):
                if not is_unicode(path):
                    raise SourceError(f"The name of the file {os.fsencode(path)!r} is not UTF-8. Rename it.")
                with suppress(SourceGone):
                    found += [replace(each, stamp=local.probe(self._path(path))) for each in revisions]
        return found

    def match(self, dataset: str, uri: str, *, known: Collection[str] | None = None) -> Revision | None:
        """The revision that a notification's URI names, if it fits. `known` is the dataset's partitions."""
        found = None if self._http else splitter(self._pattern, known)(uri)
        return Revision(slot=Slot(dataset, found[0]), uri=uri, revision=found[1]) if found else None

    def choose(self, slot: Slot, on_record: Sequence[Revision], listed: Collection[str]) -> Revision:
        found = [each for each in on_record if each.slot == slot and not each.envelope]
        if self._http:
            known = {revision_id(each): each for each in reversed(found)}
            fitting = [
                replace(known.get(revision_id(each), each), uri=each.uri, withheld=each.withheld)
                for each in self._at_url(slot)
            ]
        else:
            split = splitter(self._pattern, [slot.partition])
            fitting = [replace(each, revision=parts[1]) for each in found if (parts := split(each.uri))]
        present = [each for each in fitting if each.uri in listed]
        if fitting and not present and not self._scheme:
            local.require_folder(self._start / Path(PLACEHOLDER.split(self._pattern)[0] + "_").parent, slot)
        if fitting:
            chosen = _greatest(slot, fitting, present)
            return chosen if self._scheme else local.placed(chosen, self._start)
        if fill(self._pattern, slot.partition) is None:
            advice = (
                "Its partition key is not part of a file name, and may not lead to another folder."
                if slot.partition
                else "The pattern has {partition}, so give the asset a partitions_def."
            )
        else:
            relative = not self._scheme and not Path(self._pattern).is_absolute()
            start = f", which starts at {self._start.absolute()}" if relative else ""
            advice = f"Deliver the file, or correct the pattern{start}."
        raise NoSource(f"No file fits {self.describe()} for {slot}. {advice}")

    def probe(self, revision: Revision, s3_client: S3Client) -> str | None:
        if self._http:
            return web.probe(self._url(revision.slot.partition) or revision.uri)
        return s3.probe(revision.uri, s3_client()) if self._scheme else local.probe(self._path(revision.uri))

    def read(
        self, revision: Revision, stage: Stage[Staged], s3_client: S3Client
    ) -> tuple[str | None, Staged | None]:
        trusted = trusted_stamp(revision)
        if self._http:
            return web.read(self._url(revision.slot.partition) or revision.uri, trusted, stage, self._limits)
        stage = self._limits.counting(stage, revision.uri)
        if self._scheme:
            return s3.read(revision.uri, trusted, stage, s3_client())
        return local.read(self._path(revision.uri), trusted, stage)

    def _url(self, partition: str) -> str | None:
        """The URL to fetch, credentials and all. Some servers decode a slash before they resolve `..`."""
        if ".." in re.split(r"[/\\]", partition) and PARTITION in self._pattern.partition("?")[0]:
            return None
        return fill(self._pattern, quote(partition, safe=""))


def _greatest(slot: Slot, on_record: Sequence[Revision], present: Sequence[Revision]) -> Revision:
    """A file that has gone still counts among those of its shape, but a stray one is forgotten with it."""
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
