"""A source that is all the files which fit a glob."""

import os
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from kfm_dagster.model.errors import SourceError
from kfm_dagster.model.members import Member
from kfm_dagster.model.records import Revision, Slot
from kfm_dagster.model.text import is_unicode
from kfm_dagster.sources import local
from kfm_dagster.sources.base import S3Client, Stage, Staged
from kfm_dagster.sources.limits import Limits
from kfm_dagster.sources.located import Located, require_unicode
from kfm_dagster.sources.pattern import REVISION, Wildcard
from kfm_dagster.sources.places import Place, Seen
from kfm_dagster.sources.quiet import Patience

# Every version's record lists all its files.
MAX_FILES = 20_000
_LONGEST_NAME = 255


class Files(Located):
    """All the files that fit a glob: on a disk, in S3, or under a scheme that fsspec reads.

    The body gets a folder that has them under their names, from the first wildcard's level on.
    `max_bytes` limits their size together. A step waits until local ones have been unchanged for
    `quiet_seconds`: by default 2, or `KFM_QUIET_SECONDS`.
    """

    _is_glob = True

    def __init__(
        self,
        pattern: str | os.PathLike[str],
        *,
        max_bytes: float | None = None,
        quiet_seconds: float | None = None,
    ) -> None:
        super().__init__(pattern, Limits(max_bytes), quiet_seconds)
        below = str(self._parsed)[len(self._parsed.before(Wildcard)) :]
        self._refuse(
            {
                "is on the web, and HTTP cannot list files. Give each file a kfm.Source": self._http,
                "has {revision}, which picks one file. Use a wildcard, or kfm.Source": REVISION
                in self._parsed.pieces,
                "names a folder. For all the files in it, end with /**": self._pattern.endswith("/"),
                "has an empty name, '.' or '..' after a wildcard": below
                and {"", ".", ".."} & set(below.split("/")),
            }
        )

    def unread(self, slot: Slot) -> Revision:
        """The slot's glob, with no files yet."""
        if (filled := self._parsed.fill(slot.partition)) is None:
            raise SourceError(self.problem) if self.problem else self._nothing_fits(slot)
        above = filled.before(Wildcard)
        found = Revision(slot=slot, uri=str(filled), root=above[: above.rfind("/") + 1], files=())
        return found if self._scheme else local.placed(found, self._start)

    def scan(
        self,
        dataset: str,
        partitions: Collection[str] | None,
        s3_client: S3Client,
        *,
        known: Collection[str] = (),
    ) -> list[Revision]:
        """One revision for each partition that has files. Their stamps only show change."""
        found = self._seen(partitions, known, self.place(s3_client))
        return [self._revision(Slot(dataset, key), seen) for key, seen in found.items()]

    def matches(self, dataset: str, uri: str, *, known: Collection[str] | None = None) -> list[Revision]:
        """The globs that a notification's URI fits. `known` is the dataset's partitions."""
        return [self.unread(Slot(dataset, key)) for key, _ in self._announced(uri, known)]

    def _seen(
        self, partitions: Collection[str] | None, known: Collection[str], place: Place
    ) -> dict[str, dict[str, Seen]]:
        found: dict[str, dict[str, Seen]] = defaultdict(dict)
        for key, _, uri, seen in self._list(partitions, known, place):
            # In S3, a name that ends with a slash stands for a folder.
            if seen.kind != "other" and not uri.endswith("/"):
                if not is_unicode(key):
                    require_unicode(uri)
                found[key][uri] = seen
        return found

    def _revision(self, slot: Slot, seen: dict[str, Seen]) -> Revision:
        glob = self.unread(slot)
        files = (
            Member(uri.removeprefix(glob.root), each.size, stamp=each.stamp if each.kind == "file" else None)
            for uri, each in seen.items()
        )
        return replace(glob, files=tuple(files))

    def checked(self, slot: Slot, listed: Sequence[Revision]) -> Revision:
        """What a scan found for the slot, if a folder can be made of it. Raises NoSource if nothing."""
        if not listed or not listed[0].files:
            glob = self.unread(slot)
            is_folder = not self._scheme and os.path.isdir(self._start / glob.uri)  # noqa: PTH112
            raise self._nothing_fits(
                slot, "It is a folder: end it with /**" if is_folder else "Deliver the files"
            )
        found, files = listed[0], listed[0].files
        if len(files) > MAX_FILES:
            raise SourceError(
                f"{len(files):,} files fit {found.uri} for {slot}, and the most is {MAX_FILES:,}. "
                "Partition the asset, so that each partition has some of them."
            )
        self._limits.check(sum(each.size for each in files), f"{found.uri} of {slot}", web=False)
        names = {each.name for each in files}
        for each in files:
            require_unicode(uri := found.root + each.name)
            if each.stamp is None:
                raise SourceError(f"{slot} needs {uri}, which is a link to nothing. Mend or delete it.")
            if not _can_be_a_file(each.name, names):
                raise SourceError(
                    f"{slot} needs {uri!r}, whose name cannot be that of a file in a folder. "
                    "Rename it, or narrow the pattern."
                )
        return found

    def look(self, slot: Slot, known: Collection[str], place: Place) -> Revision:
        """The slot's files as they are now."""
        return self._revision(slot, self._seen([slot.partition], known, place)[slot.partition])

    def settled(
        self, earlier: Revision, known: Collection[str], place: Place, patience: Patience
    ) -> Revision:
        """The same, once local ones have stopped changing. `earlier` has the files that were last read."""
        slot = earlier.slot

        def look() -> tuple[Revision, float]:
            seen = self._seen([slot.partition], known, place)[slot.partition]
            changes = [each.changed for each in seen.values()]
            # Only its folder tells when a file was removed, as it is before another takes its place.
            gone = {earlier.root + each.name for each in earlier.files or ()} - seen.keys()
            for folder in {Path(each).parent for each in gone if not self._scheme}:
                with suppress(SourceError):
                    changes.append(local.look(str(self._start / folder))[1])
            return self._revision(slot, seen), max(changes, default=0.0)

        found = patience.wait(look, 0 if self._scheme else self.quiet_seconds, f"{earlier.uri} of {slot}")
        return self.checked(slot, [found])

    def read(
        self, glob: Revision, member: Member, stage: Stage[Staged], place: Place
    ) -> tuple[str | None, Staged]:
        """A stamp that may be trusted later, and the staged file."""
        uri = glob.root + member.name
        stamp, staged = place.read(uri, None, self._limits.counting(stage, uri))
        assert staged
        return stamp, staged


def _can_be_a_file(name: str, others: Collection[str]) -> bool:
    """S3 has keys such as `a//b` and `a/../b`, and may have both `a` and `a/b`."""
    levels = name.split("/")
    if "\0" in name or any(each in ("", ".", "..") or len(each.encode()) > _LONGEST_NAME for each in levels):
        return False
    return not any("/".join(levels[:count]) in others for count in range(1, len(levels)))
