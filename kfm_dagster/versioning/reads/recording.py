"""Turn what a watch saw of paths into reads, once the function has ended."""

import os
from collections.abc import Callable, Collection
from pathlib import Path

from kfm_dagster.model.reads import ABSENT, OF_PATHS, Kind, Place, Read
from kfm_dagster.versioning.reads.files import FOLDER, SPECIAL, glance, is_file
from kfm_dagster.versioning.reads.watch import First, Sureness, Watch


class PathReads:
    """`moved` are those of the `reads` that someone else changed under the function.

    `targets` are the names of files that its code writes to.
    """

    def __init__(
        self, watch: Watch, returned: object, counts: Callable[[Place], bool], targets: Collection[str]
    ) -> None:
        watch.take_back()
        self._targets = targets
        self._watch, self._files, self._counts = watch, watch.files, counts
        self.reads: list[Read] = []
        self.moved: list[Read] = []
        self._outputs = watch.written - watch.databases.keys()
        result = os.path.abspath(returned) if isinstance(returned, Path) else None
        if result and watch.predates(result):
            watch.read(Kind.FILES if os.path.isdir(result) else Kind.FILE, result, Sureness.LOOKED, None)
        for (kind, path), first in watch.inherited().items():
            if kind in OF_PATHS and (first.sureness is Sureness.READ or first.stamp == ABSENT):
                self._keep(self._as_at_first(kind, path, first) or self._lost(kind, path), first)
        for (kind, path), first in watch.seen.items():
            if kind in OF_PATHS:
                self._seen(kind, path, first)
        for path in self._outputs:
            is_result = result and f"{path}/".startswith(f"{result}/")
            if not is_result and glance(path)[0] not in (ABSENT, SPECIAL):
                self.reads.append(self._now(Kind.WRITTEN, path))

    def _seen(self, kind: Kind, path: str, first: First) -> None:
        watch = self._watch
        if path in watch.databases:
            return
        if kind is Kind.FILE and (path in watch.written or path in watch.appended):
            self._changed_by_itself(path, first)
        elif read := self._as_at_first(kind, path, first):
            self._keep(read, first)
        elif kind is not Kind.FILE and (first.sureness is not Sureness.READ or self._wrote_within(path)):
            self.reads.append(self._now(kind, path))
        elif kind is Kind.FILE and (
            first.sureness is Sureness.NAMED or path in watch.named or os.path.basename(path) in self._targets
        ):
            # Code that we cannot see into was given this path, and has written it.
            self._outputs.add(path)
            watch.write(path)
            self._changed_by_itself(path, first)
        elif kind is not Kind.FILE or glance(path)[0] != FOLDER:
            self.reads.append(lost := self._lost(kind, path))
            self.moved += [lost] if first.sureness is Sureness.READ else []

    def _changed_by_itself(self, path: str, first: First) -> None:
        if first.sureness is Sureness.READ and (is_file(first.stamp) or path in self._watch.appended):
            self._outputs.discard(path)
            self.reads.append(self._lost(Kind.REWRITTEN, path))

    def _wrote_within(self, pattern: str) -> bool:
        watch = self._watch
        folder = pattern.partition("*")[0].rpartition("/")[0] if "*" in pattern else pattern
        ours = (*watch.written, *watch.appended, *watch.temporary, *watch.databases)
        unseen = any(kind is Kind.SUBPROCESS for kind, _ in watch.seen)
        return unseen or any(each.startswith(f"{folder}/") for each in ours)

    def _keep(self, read: Read, first: First) -> None:
        """A word that names no file is no read, and neither is a folder that was only passed through."""
        idle = read.digest in (FOLDER, SPECIAL) or (
            read.digest == ABSENT and first.sureness is Sureness.NAMED
        )
        if not (idle and read.kind is Kind.FILE):
            self.reads.append(read)

    def _as_at_first(self, kind: Kind, path: str, first: First) -> Read | None:
        """None if the path has changed since it was first seen."""
        read = self._now(kind, path)
        if not self._counts(read.place):
            return read
        same = (read.stamp or self._files.stamp(kind, path)[0]) == first.stamp
        return read if same and first.digest in (None, read.digest) else None

    def _now(self, kind: Kind, path: str) -> Read:
        counted = self._counts((kind, self._files.name(path)))
        return self._files.read(kind, path) if counted else self._lost(kind, path)

    def _lost(self, kind: Kind, path: str) -> Read:
        return Read(kind, self._files.name(path))
