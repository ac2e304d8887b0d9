"""The reads of one function, as they are now: record them while it runs, and check them later."""

import os
import pkgutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from kfm_dagster.model.reads import ABSENT, FOUND, OF_PATHS, UNKNOWN, UNWATCHED, Kind, Place, Read, is_ignored
from kfm_dagster.model.secrets import without_secrets
from kfm_dagster.versioning.project import OwnCode
from kfm_dagster.versioning.reads import hooks, signs
from kfm_dagster.versioning.reads.files import FOLDER, SPECIAL, Files, glance, hash_file, is_file
from kfm_dagster.versioning.reads.reach import Reach, reach
from kfm_dagster.versioning.reads.watch import Sureness, Watch

# The versions of libraries that are loaded, which can no longer change in this process.
_versions: dict[tuple[str, int], str] = {}


@dataclass(kw_only=True)
class Surroundings:
    """It remembers what it has looked up, so make one for each plan or attempt.

    `reaches` are the function's own, and then those of its resources. `keyed` digests a value that may be a
    secret. `head` gives the checksum of a slot in `ledger`. Without `tags`, those are not compared.
    """

    reaches: Sequence[Reach]
    files: Files
    keyed: Callable[[object], str]
    ledger: str
    head: Callable[[str], str]
    ignore: Sequence[str] = ()
    tags: Mapping[str, str] | None = None
    _now: dict[Place, Read] = field(default_factory=dict)

    @property
    def _project(self) -> OwnCode:
        return self.reaches[0].project

    @cached_property
    def in_code(self) -> dict[Place, str]:
        """What the code itself shows: its libraries, its library objects, and what cannot be checked."""
        packages = {each for one in self.reaches for each in one.packages}
        found = {(Kind.LIBRARY, each): self._version(each) for each in sorted(filter(_is_library, packages))}
        found |= {place: each for one in self.reaches for place, each in one.reads.items()}
        return {place: each for place, each in found.items() if each or place[0] is not Kind.LIBRARY}

    def counts(self, place: Place) -> bool:
        return not (self.ignore and is_ignored(place, self.ignore))

    def now(self, read: Read) -> Read:
        """Look up a read of one of the kinds that are found by watching."""
        if read.place not in self._now:
            kind, name = read.place
            if kind in OF_PATHS or kind is Kind.PATH:
                self._now[read.place] = self.files.read(kind, self.files.path(name), read)
            elif kind in (Kind.ENV, Kind.SECRET):
                self._now |= {each.place: each for each in self._variable(name, _environment(name))}
                self._now.setdefault(read.place, Read(kind, name, ABSENT))
            elif kind is Kind.TAG:
                self._now[read.place] = read if self.tags is None else self._tag(name)
            elif kind is Kind.HEAD:
                self._now[read.place] = Read(kind, name, self.head(name))
            else:
                self._now[read.place] = self._imported(name) or Read(kind, name, ABSENT)
        return self._now[read.place]

    def forget(self) -> None:
        self._now.clear()

    def moved(self, reads: Iterable[Read], slot: str = "") -> Iterator[tuple[Read, Read]]:
        """Each read that was found by watching and no longer holds, with what it is now."""
        for read in reads:
            if read.kind in FOUND and self.counts(read.place):
                now = self.now(read)
                taken_over = (
                    now != read and read.kind is Kind.WRITTEN and self.files.written_by_another(now, slot)
                )
                if (now != read and not taken_over) or read.digest == UNKNOWN:
                    yield read, now

    @property
    def _of_the_code(self) -> list[Read]:
        own = self.reaches[0]
        hidden = [Read(Kind.CODE, "the function", own.digest)] if own.hidden or own.follows_objects else []
        return [*hidden, *(Read(*place, digest) for place, digest in self.in_code.items())]

    def all_reads(self, watch: Watch) -> tuple[Read, ...]:
        """The reads of a function that declares nothing, such as a gate. What it writes is its own affair."""
        seen = (each for each in self.recorded(watch)[0] if each.kind is not Kind.WRITTEN)
        return tuple(sorted({*self._of_the_code, *seen}))

    def hold(self, reads: Sequence[Read] | None) -> bool:
        """Whether what `all_reads` gave is still so."""
        coded = (
            each for each in self._of_the_code if self.counts(each.place) and each.kind is not Kind.GLOBAL
        )
        return reads is not None and set(coded) <= set(reads) and not any(self.moved(reads))

    def has_unwatched(self, reads: Sequence[Read]) -> bool:
        return any(each.kind in UNWATCHED and self.counts(each.place) for each in reads)

    def watch(self) -> Watch:
        """A watch that has already noted what the code names."""
        from kfm_dagster.versioning.reads import native

        hooks.install()
        native.install()
        watch = Watch(
            self.files, self._project.owns, [each for one in self.reaches for each in one.caches], self.ledger
        )
        for kind, name in sorted(each for one in self.reaches for each in one.named):
            if kind is Kind.ENV:
                watch.named_variables[name] = _environment(name)
            else:
                watch.read(kind, name, Sureness.NAMED, None)
        return watch

    def recorded(self, watch: Watch, returned: object = None) -> tuple[list[Read], list[Read]]:
        """The reads of a call that has ended, and those of them that someone else changed meanwhile."""
        result = os.path.abspath(returned) if isinstance(returned, Path) else None
        if result and watch.predates(result):
            watch.read(Kind.FILES if os.path.isdir(result) else Kind.FILE, result, Sureness.LOOKED, None)
        inherited, reads, moved = watch.inherited(), list[Read](), list[Read]()
        variables = {
            name: each for name, each in watch.named_variables.items() if name not in watch.variables_set
        }
        for (kind, name), first in {**inherited, **watch.seen}.items():
            if kind is Kind.ENV:
                variables[name] = first
            elif kind not in OF_PATHS:
                reads += self._other(kind, name, first)
            elif (kind, name) in inherited:
                now = self._read(kind, name, first)
                reads += [now or Read(kind, self.files.name(name))] if first[0] is Sureness.READ else []
            elif read := self._read(kind, name, first) if _untouched(watch, kind, name) else None:
                reads += self._unless_idle(read, first[0])
            elif read := self._changed(watch, kind, name, first):
                reads.append(read)
                moved += [read] if read.kind is kind and not read.digest and first[0] is Sureness.READ else []
        reads += [each for name, value in variables.items() for each in self._variable(name, value)]
        rewritten = {self.files.path(each.name) for each in reads if each.kind is Kind.REWRITTEN}
        for path in watch.written - rewritten - watch.databases.keys():
            if not f"{path}/".startswith(f"{result}/") and glance(path)[0] not in (ABSENT, SPECIAL):
                reads += filter(None, [self._read(Kind.WRITTEN, path, None)])
        uses_a_database = any(each.kind is Kind.DATABASE for each in reads) or any(
            kind is Kind.DATABASE for kind, _ in self.in_code
        )
        if watch.changed_databases() or (uses_a_database and self.reaches[0].may_write_sql):
            reads.append(Read(Kind.WRITES, ""))
        return reads, [each for each in moved if self.counts(each.place)]

    def _read(self, kind: Kind, path: str, first: tuple[Sureness, str, str | None] | None) -> Read | None:
        """None if the path is no longer as it was at first."""
        if not self.counts((kind, name := self.files.name(path))):
            return Read(kind, name)
        read = self.files.read(kind, path)
        if first and (read.stamp or self.files.stamp(kind, path)[0]) != first[1]:
            return None
        return None if first and first[2] not in (None, read.digest) else read

    def _unless_idle(self, read: Read, sureness: Sureness) -> Iterator[Read]:
        """A word that names no file is no read, and neither is a folder that was only passed through."""
        if read.kind is Kind.FILE and (
            read.digest in (FOLDER, SPECIAL) or (read.digest == ABSENT and sureness is Sureness.NAMED)
        ):
            return
        yield read
        if (
            read.kind is Kind.FILE
            and read.digest != ABSENT
            and self.reaches[0].mentions & signs.ASKS_FOR_TIMES
        ):
            yield self.files.read(Kind.MODIFIED, self.files.path(read.name))

    def _changed(
        self, watch: Watch, kind: Kind, path: str, first: tuple[Sureness, str, str | None]
    ) -> Read | None:
        """What counts of a path that was written to while the function ran, by it or by someone else."""
        sureness, before, _ = first
        name, ours = self.files.name(path), watch.written | watch.appended if kind is not Kind.FILE else ()
        if kind is not Kind.FILE:
            folder = path.partition("*")[0].rpartition("/")[0] if "*" in path else path
            by_itself = any(f"{each}/".startswith(f"{folder}/") for each in (*ours, *watch.temporary))
            unseen = sureness is not Sureness.READ or any(each is Kind.SUBPROCESS for each, _ in watch.seen)
            return self._read(kind, path, None) if by_itself or unseen else Read(kind, name)
        unseen = sureness is Sureness.NAMED or path in watch.named or path in watch.databases
        by_itself = unseen or path in watch.written or path in watch.appended
        if sureness is Sureness.READ and by_itself and (is_file(before) or path in watch.appended):
            return Read(Kind.REWRITTEN, name)
        if by_itself and path not in watch.appended:
            watch.written.add(path)
        return None if by_itself or glance(path)[0] == FOLDER else Read(kind, name)

    def _other(self, kind: Kind, name: str, first: Any) -> Iterable[Read]:
        if kind is Kind.IMPORTED:
            return filter(None, [self._imported(name)])
        if kind is Kind.TAG:
            return [self._tag(name)]
        return [Read(kind, name, first.version or ABSENT) if kind is Kind.HEAD else Read(kind, name)]

    def _variable(self, name: str, value: object) -> list[Read]:
        """A secret is a read of its own, so that an effect can leave it out."""
        if value is None:
            return [Read(Kind.ENV, name, ABSENT)]
        shown = without_secrets(name, value)
        secret = [Read(Kind.SECRET, name, self.keyed(value))] if shown != value else []
        return [Read(Kind.ENV, name, self.keyed(shown)), *secret]

    def _tag(self, name: str) -> Read:
        tags = self.tags or {}
        users = sorted(each for each in tags.items() if not each[0].startswith(("dagster/", "kfm/", ".")))
        value = users if name == "*" else tags.get(name)
        return Read(Kind.TAG, name, self.keyed(value) if value is not None else ABSENT)

    def _imported(self, name: str) -> Read | None:
        """A module or a class that is found at run time. None unless it is own code."""
        try:
            found = pkgutil.resolve_name(name)
        except Exception:
            return None
        if self._project.defines(found):
            reached = reach(found, home=self._project.namespace)
            stable = {place: each for place, each in reached.reads.items() if place[0] is Kind.OBJECT}
            return Read(Kind.IMPORTED, name, " ".join([reached.digest, *sorted(stable.values())]))
        return None

    def _version(self, package: str) -> str:
        """Empty for a package that is not installed."""
        module = sys.modules.get(package)
        if (key := (package, id(module))) not in _versions or module is None:
            _versions[key] = _installed_version(package)
        return _versions[key]


def _untouched(watch: Watch, kind: Kind, path: str) -> bool:
    return kind is not Kind.FILE or not (
        path in watch.written or path in watch.appended or path in watch.databases
    )


def _environment(name: str) -> object:
    if name.endswith("*"):
        return {key: value for key, value in sorted(os.environ.items()) if key.startswith(name[:-1])} or None
    return os.environ.get(name)


def _is_library(package: str) -> bool:
    ours = package.startswith(("dagster", "kfm_dagster", "_", "pydantic_core"))
    return not ours and package not in sys.stdlib_module_names and package != "None"


def _installed_version(package: str) -> str:
    try:
        return metadata.version(package)
    except (metadata.PackageNotFoundError, ValueError):
        pass
    try:
        spec = find_spec(package)
    except (ImportError, ValueError):
        return ""
    if spec is None:
        return ""
    if names := _distributions().get(package):
        return " ".join(sorted({metadata.version(each) for each in names}))
    # It was copied into place, so only its own text can tell.
    return f"with checksum {hash_file(spec.origin)[:8]}" if spec.origin else ""


_distributions = cache(metadata.packages_distributions)
