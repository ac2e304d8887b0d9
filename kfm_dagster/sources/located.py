"""What `Source` and `Files` share: a pattern, the place that it leads to, and their limits."""

import copy
import os
import re
from collections.abc import Collection, Iterable, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Self

from kfm_dagster.model.errors import NoSource, SourceError, UsageError
from kfm_dagster.model.records import Slot
from kfm_dagster.model.secrets import holds_a_secret
from kfm_dagster.model.text import is_unicode
from kfm_dagster.sources import quiet, web
from kfm_dagster.sources.base import S3Client
from kfm_dagster.sources.dimensions import Dimension
from kfm_dagster.sources.limits import DEFAULT, Limits
from kfm_dagster.sources.local import Disk
from kfm_dagster.sources.matching import Matcher, discover
from kfm_dagster.sources.pattern import PARTITION, REVISION, Field, Pattern, parse
from kfm_dagster.sources.places import Place, Seen
from kfm_dagster.sources.remote import Remote, through_fsspec, without_password
from kfm_dagster.sources.s3 import Buckets


class Located:
    # An instance's attributes count in the code version of a body that names it, so defaults stay out.
    _limits = DEFAULT
    _quiet: float | None = None
    _partitioned: Pattern | None = None
    _is_glob = False

    def __init__(self, pattern: str | os.PathLike[str], limits: Limits, quiet_seconds: float | None) -> None:
        if limits != DEFAULT:
            self._limits = limits
        if quiet_seconds is not None:
            self._quiet = quiet.checked(quiet_seconds)
        if not isinstance(pattern, str | os.PathLike):
            raise UsageError(f"A source's pattern is text or a path, not a {type(pattern).__name__}.")
        self._pattern = re.sub(r"(?i)\Afile://(localhost)?(?=/)", "", os.fspath(pattern))
        url = re.match(r"([A-Za-z][A-Za-z0-9+.-]*)://([^/?#]*)", self._pattern)
        self._scheme, host = (url[1].lower(), url[2]) if url else ("", "")
        self._pattern = self._scheme + self._pattern[len(self._scheme) :]
        self._http = self._scheme in ("http", "https")
        self._start = Path()
        pieces, remote = self._parsed.pieces, through_fsspec(self._pattern)
        self._refuse(
            {
                "is empty": not self._pattern.strip(),
                "holds a NUL character": "\0" in self._pattern,
                "is a file:// URL of another machine, or of no absolute path": self._scheme == "file",
                "has no host or bucket": url and not host and not remote,
                "has braces that are no placeholder, such as {partition}, {partition:%Y} or {revision}": any(
                    set("{}") & set(each) for each in pieces if isinstance(each, str)
                ),
                "has a format in {revision}": any(each.name == REVISION.name for each in self._parsed.fields),
                "has a placeholder or wildcard in its host or bucket": url
                and len(self._parsed.before()) < len(str(self._parsed))
                and self._parsed.before().count("/") < 3
                and not (self._http and re.search("[?#]", self._parsed.before())),
                "holds credentials, which belong in the AWS settings": self._scheme == "s3" and "@" in host,
                "holds credentials, which belong in fsspec's settings": remote
                and holds_a_secret(without_password(self._pattern)),
                "chains file systems with '::'. Name the archive, and unpack it in the body": remote
                and re.search(r"::[^\]]*\Z", self._pattern),
            }
        )

    def _refuse(self, problems: dict[str, object]) -> None:
        for problem, found in problems.items():
            if found:
                shown = web.shown(self._pattern)
                shown = shown.partition("?")[0] if holds_a_secret(shown) and not self._http else shown
                raise UsageError(f"The source pattern {shown!r} {problem}.")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.describe()!r})"

    def describe(self) -> str:
        if self._http:
            return web.shown(self._pattern)
        return without_password(self._pattern) if self._scheme else self._pattern

    @property
    def _parsed(self) -> Pattern:
        return self._partitioned or _pattern(self._pattern if self._http else self.describe(), self._is_glob)

    @property
    def quiet_seconds(self) -> float:
        return quiet.default() if self._quiet is None else self._quiet

    def within(self, folder: Path) -> Self:
        moved = copy.copy(self)
        moved._start = folder
        return moved

    def partitioned(self, dimensions: Sequence[Dimension]) -> Self:
        """The same source, for a dataset whose partitions have these dimensions."""
        bound = copy.copy(self)
        bound._partitioned = Pattern(self._parsed.pieces, dimensions)
        return bound

    @property
    def problem(self) -> str | None:
        """Why the dataset's partitions cannot fill the pattern."""
        return self._parsed.problem and f"The source pattern {self.describe()!r} {self._parsed.problem}."

    @property
    def is_shared(self) -> bool:
        """Whether all partitions read the same."""
        return not self._parsed.fields

    def place(self, s3_client: S3Client) -> Place:
        if self._scheme == "s3":
            return Buckets(s3_client)
        return Remote(self._pattern) if self._scheme else Disk(self._start)

    def _list(
        self, partitions: Collection[str] | None, known: Collection[str], place: Place
    ) -> list[tuple[str, str, str, Seen]]:
        """The partition, revision, URI and metadata of all that fits."""
        if self.problem:
            raise SourceError(self.problem)
        # One partition narrows the listing.
        narrow = self._parsed.fill(*partitions) if partitions and len(partitions) == 1 else self._parsed
        if narrow is None or (partitions is not None and not partitions):
            return []
        if partitions is None:
            seen = place.list(narrow, bool)
            files = [uri for uri, each in seen.items() if each.kind == "file"]
            match, asked = self._matcher(None, known, files).match, None
        else:
            match, asked = cache(self._matcher(partitions, known, ()).match), set(partitions)
            seen = place.list(narrow, match)
        return [
            (key, revision, uri, seen[uri])
            for uri in sorted(seen)
            for key, revision in match(uri)
            if asked is None or key in asked
        ]

    def _matcher(
        self, partitions: Collection[str] | None, known: Collection[str], names: Collection[str]
    ) -> Matcher:
        """With `partitions` None, the `names` may spell new keys."""
        if self.is_shared:
            return Matcher(self._parsed, [""] if partitions is None else partitions)
        keys: Iterable[str] = discover(self._parsed, names) if partitions is None else partitions
        others = known if isinstance(known, frozenset) else frozenset(known)
        # The slots of a range all ask about the same keys.
        return _matcher(self._parsed, others if others >= (more := set(keys)) else others | more)

    def _announced(self, uri: str, known: Collection[str] | None) -> list[tuple[str, str]]:
        """The partitions and revisions that a notification's URI stands for."""
        if self._http or self.problem or not uri.startswith(self._parsed.before()):
            return []
        return self._matcher(known, (), [uri]).match(uri)

    def _nothing_fits(self, slot: Slot, advice: str = "Deliver the file") -> NoSource:
        filled = self._parsed.fill(slot.partition)
        if filled is None:
            advice = (
                "Its partition key is not part of a file name, and may not lead to another folder."
                if slot.partition
                else f"The pattern has {PARTITION}, so give the asset a partitions_def."
            )
        else:
            relative = not self._scheme and not Path(self._pattern).is_absolute()
            start = f", which starts at {self._start.absolute()}" if relative else ""
            timed = not self._http and any(
                isinstance(each, Field) and each.form for each in self._parsed.pieces
            )
            advice = f"{f'That is {filled}. ' * timed}{advice}, or correct the pattern{start}."
        return NoSource(f"No file fits {self.describe()} for {slot}. {advice}")


def require_unicode(path: str) -> None:
    if not is_unicode(path):
        raise SourceError(f"The name of the file {os.fsencode(path)!r} is not UTF-8. Rename it.")


@lru_cache(maxsize=256)
def _pattern(text: str, is_glob: bool) -> Pattern:
    return Pattern(parse(text, glob=is_glob))


@lru_cache(maxsize=8)
def _matcher(pattern: Pattern, keys: frozenset[str]) -> Matcher:
    return Matcher(pattern, sorted(keys))
