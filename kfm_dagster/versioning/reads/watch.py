"""What one call of a function is seen to read and write. `hooks` reports to it."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import Enum, IntEnum
from itertools import islice
from types import FrameType, FunctionType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from kfm_dagster.model.reads import Kind, Place
from kfm_dagster.versioning.reads.files import DATABASES, Files, glance, is_file

# What these open or connect to is their own business, even when a body calls them.
_MACHINERY = (
    *("kfm_dagster.", "dagster._core.", "dagster._grpc.", "dagster_postgres.", "opentelemetry.", "coverage."),
    *(
        "importlib._bootstrap",
        "importlib.metadata.",
        "importlib_metadata.",
        "_frozen_importlib",
        "zipimport.",
    ),
    *(
        "logging.",
        "linecache.",
        "traceback.",
        "inspect.",
        "warnings.",
        "tempfile.",
        "mimetypes.",
        "platform.",
    ),
    *("zoneinfo.", "ctypes.util.", "sysconfig."),
)
_FOR_THE_BODY = "kfm_dagster.versioning.reads.deferred"
_NOT_MACHINERY = ("dagster._core.pipes.subprocess.", "dagster._core.definitions.utils.")


class Role(Enum):
    OWN = 1
    LIBRARY = 2
    MACHINERY = 3


class Sureness(IntEnum):
    """Whether a path was surely read, only looked at, or only named to something that we cannot see into."""

    LOOKED = 1
    NAMED = 2
    READ = 3


class First(NamedTuple):
    """A path as it was when the function came to it. It has a digest if the stamp proved nothing."""

    sureness: Sureness
    stamp: str
    digest: str | None


# The watch of each thread that runs a body, and for a thread that a body started, that body's thread.
active: dict[int, "Watch"] = {}
started_by: WeakKeyDictionary[threading.Thread, int] = WeakKeyDictionary()
# The watch that threads which Python did not start report to, while a lazy result is collected.
lent: list["Watch"] = []
# The threads that are doing the orchestrator's work for a body.
_paused: list[int] = []
# What each caching function has ever read in this process.
_cached: WeakKeyDictionary[FunctionType, dict[Place, Any]] = WeakKeyDictionary()


def current() -> "Watch | None":
    if not active or (_paused and threading.get_ident() in _paused):
        return None
    if watch := active.get(threading.get_ident()):
        return watch
    if isinstance(thread := threading.current_thread(), threading._DummyThread):
        return next(iter(lent), None)
    return active.get(started_by.get(thread, 0))


@contextmanager
def paused() -> Iterator[None]:
    """Nothing that this thread reads inside this is the body's read."""
    _paused.append(thread := threading.get_ident())
    try:
        yield
    finally:
        _paused.remove(thread)


def note(kind: Kind, name: str, value: Any = None) -> None:
    """Report a read that our own code makes for the body, if one is running."""
    if watch := current():
        watch.note(kind, name, value, sys._getframe())


def note_classes(values: Iterable[Any], depth: int = 2) -> None:
    """The methods of an input's class are code that the body may call, whoever loaded the value."""
    for value in islice(values, 100):
        if (kind := type(value)) in (dict, list, tuple):
            note_classes((value.values() if kind is dict else value) if depth else (), depth - 1)
        elif kind.__module__ != "builtins":
            note(Kind.IMPORTED, f"{kind.__module__}:{kind.__qualname__}")


class Watch:
    """`seen` has each read as it was at first: a `First`, a variable's value or a loaded head."""

    def __init__(
        self,
        files: Files,
        owns: Callable[[Mapping[str, Any]], bool],
        caches: Sequence[FunctionType],
        ledger: str,
    ) -> None:
        self.files, self.owns, self.ledger = files, owns, ledger
        self.thread, self._started = threading.get_ident(), time.time_ns()
        self.seen: dict[Place, Any] = {}
        self.written: set[str] = set()
        self.appended: set[str] = set()
        self.temporary: tuple[str, ...] = ()
        # What was named to code that we cannot see into, which may as well have written it.
        self.named: set[str] = set()
        self.named_variables: dict[str, object] = {}
        self.variables_set: set[str] = set()
        # Each database file that was opened, with its stamp at that time.
        self.databases: dict[str, object] = {}
        # Each folder that a script was told of, with the stamps of its files at that time.
        self._handed: dict[str, dict[str, str]] = {}
        # What loading a slot gives instead of its head, by the name of that read.
        self.stand_ins: dict[str, Callable[[], Any]] = {}
        self._caches = caches
        self._caching = {id(each.__code__) for each in caches}
        self._roles: dict[object, Role] = {}
        self._base: FrameType | None = None

    @contextmanager
    def running(self, base: FrameType) -> Iterator[None]:
        """Frames from `base` upward are the caller's, and take no part."""
        outer, self._base, active[self.thread] = active.get(self.thread), base, self
        try:
            yield
        finally:
            self._base = None
            if outer:
                active[self.thread] = outer
            else:
                del active[self.thread]

    def inherited(self) -> dict[Place, Any]:
        """What filled the caches that the function reaches, where it has not read that itself."""
        found = {place: value for each in self._caches for place, value in _cached.get(each, {}).items()}
        return {place: value for place, value in found.items() if place not in self.seen}

    def role(self, frame: FrameType) -> Role:
        name = frame.f_globals.get("__name__")
        if (role := self._roles.get(name)) is None:
            dotted = f"{name}."
            if name == _FOR_THE_BODY or (name and self.owns(frame.f_globals)):
                role = Role.OWN
            elif dotted.startswith(_MACHINERY) and not dotted.startswith(_NOT_MACHINERY):
                role = Role.MACHINERY
            else:
                role = Role.LIBRARY
            self._roles[name] = role
        return role

    def callers(self, frame: FrameType | None) -> list[str] | None:
        """The library functions between the own code and an event, or None if the event is not the body's."""
        names = []
        while frame and frame is not self._base and (role := self.role(frame)) is not Role.OWN:
            if role is Role.MACHINERY:
                return None
            names.append(frame.f_code.co_name)
            frame = frame.f_back
        return names

    def note(self, kind: Kind, name: str, value: Any, frame: FrameType | None) -> None:
        value = self.seen.setdefault((kind, name), value)
        while frame and self._caching:
            if id(frame.f_code) in self._caching:
                for each in (each for each in self._caches if each.__code__ is frame.f_code):
                    _cached.setdefault(each, {})[kind, name] = value
            frame = frame.f_back

    def read(self, kind: Kind, path: str, sureness: Sureness, frame: FrameType | None) -> None:
        if path in self.written or not self.counts(path):
            return
        if path.endswith(DATABASES) and kind is Kind.FILE:
            if sureness is Sureness.READ:
                self.database(path, frame)
            return
        if sureness is Sureness.NAMED and frame:
            self.named.add(path)
        if (first := self.seen.get((kind, path))) is None:
            stamp, settled = self.files.stamp(kind, path)
            # A write within the clock's tick would leave the stamp as it is.
            first = First(sureness, stamp, None if settled else self.files.read(kind, path).digest)
        elif sureness > first.sureness:
            first = self.seen[kind, path] = first._replace(sureness=sureness)
        self.note(kind, path, first, frame)

    def write(self, path: str, *, appends: bool = False) -> None:
        if self.counts(path):
            (self.appended if appends else self.written).add(path)

    def hand_over(self, folder: str) -> None:
        """Note a folder or a glob that a subprocess may read or write."""
        if self.counts(folder) and folder not in self._handed:
            self._handed[folder] = self.files.stamps(folder)

    def take_back(self) -> None:
        """An unchanged folder counts whole. Any other is a place for output, which slots may share."""
        for folder, before in self._handed.items():
            if (after := self.files.stamps(folder)) == before:
                self.read(Kind.FILES, folder, Sureness.NAMED, None)
                continue
            for path, stamp in after.items():
                if stamp != before.get(path) and not path.removesuffix(".wal").endswith(DATABASES):
                    self.write(path)
                elif not self.files.written_by_another(self.files.name(path), None):
                    self.read(Kind.FILE, path, Sureness.NAMED, None)

    def database(self, path: str, frame: FrameType | None) -> None:
        if self.counts(path) and path not in self.written:
            self.databases.setdefault(path, _content_stamp(path))
            self.note(Kind.DATABASE, self.files.name(path), None, frame)

    def predates(self, path: str) -> bool:
        """Whether a file or folder was there, as it is, before the watch began."""
        touched = any(f"{each}/".startswith(f"{path}/") for each in self.written | self.named)
        return not touched and os.path.exists(path) and os.stat(path).st_ctime_ns < self._started

    def made(self, value: object) -> bool:
        """Whether the value is a temporary file or folder, whose name means nothing."""
        return isinstance(value, os.PathLike) and f"{absolute(value)}/" in self.temporary

    def changed_databases(self) -> bool:
        return any(_content_stamp(path) != before for path, before in self.databases.items())

    def counts(self, path: str) -> bool:
        return self.files.counts(path) and not (self.temporary and f"{path}/".startswith(self.temporary))


def absolute(path: Any) -> str | None:
    """None for a descriptor, a buffer or any other thing that is not a path."""
    if type(path) is not str:
        if not isinstance(path, str | bytes | os.PathLike):
            return None
        path = os.fsdecode(path)
    return os.path.normpath(path if path[:1] == "/" else f"{os.getcwd()}/{path}")


def environment_value(name: str) -> object:
    """A name that ends in `*` stands for all that begin so."""
    if name.endswith("*"):
        return {key: value for key, value in sorted(os.environ.items()) if key.startswith(name[:-1])} or None
    return os.environ.get(name)


def _content_stamp(path: str) -> object:
    """Merely opening a database makes empty files, and changes their status."""
    stamps = (glance(each)[0] for each in (path, f"{path}-wal", f"{path}.wal"))
    return [each.split(":")[:2] for each in stamps if is_file(each) and not each.startswith("0:")]
