"""The reads of one function, as they are now: record them while it runs, and check them later."""

import pkgutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from kfm_dagster.model.reads import (
    ABSENT,
    FOUND,
    OF_PATHS,
    OF_SETTINGS,
    UNKNOWN,
    UNWATCHED,
    Kind,
    Place,
    Read,
    is_ignored,
)
from kfm_dagster.model.secrets import without_secrets
from kfm_dagster.versioning.project import OwnCode
from kfm_dagster.versioning.reads import hooks, signs
from kfm_dagster.versioning.reads.files import Files
from kfm_dagster.versioning.reads.installed import library_version
from kfm_dagster.versioning.reads.reach import Reach, reach
from kfm_dagster.versioning.reads.recording import PathReads
from kfm_dagster.versioning.reads.watch import Sureness, Watch, environment_value


@dataclass(kw_only=True)
class Surroundings:
    """It remembers what it has looked up, so make one for each plan or attempt.

    `reaches` are the function's own, and then those of its resources. `keyed` digests a value that may be a
    secret. `head` gives the checksum of a slot in `ledger`. Without `tags`, those are not compared, nor
    are the orchestrator's settings without `look_up`.
    """

    reaches: Sequence[Reach]
    files: Files
    keyed: Callable[[object], str]
    ledger: str
    head: Callable[[str], str]
    # The digest of one of the user's codecs, by its name.
    codec: Callable[[str], str | None] = lambda _: None
    ignore: Sequence[str] = ()
    tags: Mapping[str, str] | None = None
    look_up: Callable[[str], object] | None = None
    _now: dict[Place, Read] = field(default_factory=dict)

    @property
    def _project(self) -> OwnCode:
        return self.reaches[0].project

    @cached_property
    def in_code(self) -> dict[Place, str]:
        """What the code itself shows: its libraries, its library objects, and what cannot be checked."""
        packages = {each for one in self.reaches for each in one.packages}
        versions = {(Kind.LIBRARY, each): library_version(each) for each in sorted(packages)}
        shown = {place: each for one in self.reaches for place, each in one.reads.items()}
        return {place: each for place, each in versions.items() if each} | shown

    def counts(self, place: Place) -> bool:
        return not (self.ignore and is_ignored(place, self.ignore))

    def now(self, read: Read) -> Read:
        """Look up a read of one of the kinds that are found by watching."""
        if read.place not in self._now:
            kind, name = read.place
            if kind in OF_PATHS or kind is Kind.PATH:
                self._now[read.place] = self.files.read(kind, self.files.path(name), read)
            elif kind in (Kind.ENV, Kind.SECRET):
                self._now |= {each.place: each for each in self._variable(name, environment_value(name))}
                self._now.setdefault(read.place, Read(kind, name, ABSENT))
            elif kind in OF_SETTINGS:
                if self.look_up is None:
                    return read
                self._now |= {each.place: each for each in self._setting(name, self.look_up(name))}
                self._now.setdefault(read.place, Read(kind, name, ABSENT))
            elif kind is Kind.TAG:
                self._now[read.place] = read if self.tags is None else self._tag(name)
            elif kind is Kind.CODEC:
                self._now[read.place] = Read(kind, name, self.codec(name) or ABSENT)
            elif kind is Kind.HEAD:
                self._now[read.place] = Read(kind, name, self.head(name))
            else:
                self._now[read.place] = next(iter(self._imported(name)), Read(kind, name, ABSENT))
        return self._now[read.place]

    def forget(self) -> None:
        self._now.clear()

    def moved(self, reads: Iterable[Read], slot: str = "") -> Iterator[tuple[Read, Read]]:
        """Each read that was found by watching and no longer holds, with what it is now."""
        for read in reads:
            if read.kind in FOUND and self.counts(read.place):
                now = self.now(read)
                taken_over = (
                    now != read
                    and read.kind is Kind.WRITTEN
                    and self.files.written_by_another(now.name, slot)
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
                watch.named_variables[name] = environment_value(name)
            else:
                watch.read(kind, name, Sureness.NAMED, None)
        return watch

    def recorded(self, watch: Watch, returned: object = None) -> tuple[list[Read], list[Read]]:
        """The reads of a call that has ended, and those of them that someone else changed meanwhile."""
        paths, own = PathReads(watch, returned, self.counts, self.reaches[0].outputs), self.reaches[0]
        reads, named = paths.reads, watch.named_variables
        if own.mentions & signs.ASKS_FOR_TIMES:
            opened = [
                each for each in reads if each.kind is Kind.FILE and each.digest not in (ABSENT, UNKNOWN)
            ]
            reads += [self.files.read(Kind.MODIFIED, self.files.path(each.name)) for each in opened]
        variables = {(Kind.ENV, name): named[name] for name in named.keys() - watch.variables_set}
        for (kind, name), first in {**variables, **watch.inherited(), **watch.seen}.items():
            reads += [] if kind in OF_PATHS else self._of_another_kind(kind, name, first)
        uses_a_database = any(
            kind is Kind.DATABASE for kind, _ in (*self.in_code, *(each.place for each in reads))
        )
        if watch.changed_databases() or (uses_a_database and own.may_write_sql):
            reads.append(Read(Kind.WRITES, ""))
        return reads, paths.moved

    def _of_another_kind(self, kind: Kind, name: str, first: Any) -> list[Read]:
        match kind:
            case Kind.ENV:
                return self._variable(name, first)
            case Kind.SETTING:
                return self._setting(name, first)
            case Kind.IMPORTED:
                return self._imported(name)
            case Kind.TAG:
                return [self._tag(name)]
            case Kind.CODEC:
                return [self.now(Read(kind, name))]
            case Kind.HEAD:
                return [Read(kind, name, first.version or ABSENT)]
        return [Read(kind, name)]

    def _variable(self, name: str, value: object) -> list[Read]:
        """A secret is a read of its own, so that an effect can leave it out."""
        if value is None:
            return [Read(Kind.ENV, name, ABSENT)]
        shown = without_secrets(name, value)
        secret = [Read(Kind.SECRET, name, self.keyed(value))] if shown != value else []
        return [Read(Kind.ENV, name, self.keyed(shown)), *secret]

    def _setting(self, name: str, value: object) -> list[Read]:
        kinds = {Kind.ENV: Kind.SETTING, Kind.SECRET: Kind.SECRET_SETTING}
        return [Read(kinds[each.kind], name, each.digest) for each in self._variable(name, value)]

    def _tag(self, name: str) -> Read:
        tags = self.tags or {}
        users = sorted(each for each in tags.items() if not each[0].startswith(("dagster/", "kfm/", ".")))
        value = users if name == "*" else tags.get(name)
        return Read(Kind.TAG, name, self.keyed(value) if value is not None else ABSENT)

    def _imported(self, name: str) -> list[Read]:
        """A module or a class that is found at run time, if it is own code, and what it leaves unwatched."""
        try:
            found = pkgutil.resolve_name(name)
        except Exception:
            return []
        if not self._project.defines(found):
            return []
        reached = reach(found, home=self._project.namespace)
        objects = sorted(each for (kind, _), each in reached.reads.items() if kind is Kind.OBJECT)
        unwatched = [Read(*place) for place in reached.reads if place[0] in UNWATCHED]
        return [Read(Kind.IMPORTED, name, " ".join([reached.digest, *objects])), *unwatched]
