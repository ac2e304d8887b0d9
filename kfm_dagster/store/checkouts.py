"""A folder of heads under readable names, and the list of the files in it that are ours."""

import hashlib
import json
import os
import re
import shutil
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import lock_descriptor

from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.records import Artifact, Slot
from kfm_dagster.model.text import from_text, to_text
from kfm_dagster.store.blobs import checked
from kfm_dagster.store.local import READ, make_folder, sync, temporary_in

LIST = ".kfm-checkout.json"
_LONGEST = 200
# DuckDB and Hive take these for no value.
_NO_VALUE = ("null", "__hive_default_partition__")


@dataclass(frozen=True, slots=True)
class Entry:
    """A file or directory at `path` within the folder. Without a `stamp`, it may be missing or older."""

    slot: Slot
    path: str
    artifact: Artifact
    public: bool = False
    stamp: str = ""


@dataclass(frozen=True, slots=True)
class _List:
    entries: tuple[Entry, ...] = ()


def folder_names(dataset: str, partitions: Collection[str]) -> dict[str, str]:
    """`<dataset>/partition=<key>` for each key, escaped as Hive does. Dots join an asset key's parts."""
    # Some file systems ignore case, so keys that differ in nothing else have their capitals escaped.
    alike = Counter(key.lower() for key in partitions)
    top = _fitted(".".join(_escaped(part, r"\w-") or "%" for part in dataset.split("/")))

    def name(key: str) -> str:
        plain = alike[key.lower()] == 1
        safe = "" if key.lower() in _NO_VALUE else "A-Za-z0-9_.-" if plain else "a-z0-9_.-"
        return _fitted("partition=" + re.sub(r"\.\Z", "%2E", _escaped(key, safe)))

    return {key: f"{top}/{name(key)}" if key else top for key in partitions}


def _escaped(text: str, safe: str) -> str:
    unsafe = f"[^{safe}]" if safe else "."
    return re.sub(unsafe, lambda found: "".join(f"%{each:02X}" for each in found[0].encode()), text)


def _fitted(name: str) -> str:
    if len(name.encode()) <= _LONGEST:
        return name
    start = re.sub(r"%.?\Z|(%[89A-F].)+(%.?)?\Z", "", name.encode()[: _LONGEST - 17].decode(errors="ignore"))
    return f"{start}~{hashlib.sha256(name.encode()).hexdigest()[:16]}"


@dataclass(frozen=True, slots=True)
class Folder:
    root: Path

    @contextmanager
    def locked(self) -> Iterator[None]:
        if self.root.exists() and not self.root.is_dir():
            raise UsageError(f"{self.root} is a file. Name a folder with --output.")
        make_folder(self.root)
        descriptor = os.open(self.root, os.O_RDONLY)
        try:
            lock_descriptor(descriptor, blocking=True)
            yield
        finally:
            os.close(descriptor)

    def entries(self) -> dict[str, Entry]:
        try:
            found = from_text(_List, (self.root / LIST).read_bytes()).entries
        except FileNotFoundError:
            return {}
        except ValueError:
            raise UsageError(f"{self.root / LIST} is damaged. Check out into a new folder.") from None
        return {checked(each.path): each for each in found}

    def note(self, entries: Collection[Entry]) -> None:
        """The list names private partitions, so it is private too."""
        text = to_text(_List(tuple(sorted(entries, key=lambda each: each.path))))
        with suppress(FileNotFoundError):
            if (self.root / LIST).read_text(encoding="utf-8") == text:
                return
        temporary = temporary_in(self.root)
        temporary.touch(0o600)
        temporary.write_text(text, encoding="utf-8")
        sync(temporary)
        temporary.replace(self.root / LIST)

    def place(self, path: str) -> Path:
        found = self.root / path
        if link := next((each for each in Path(path).parents[:-1] if (self.root / each).is_symlink()), None):
            raise UsageError(f"{self.root / link} is a link, which a checkout does not follow. Remove it.")
        return found

    def stamp(self, path: str) -> str:
        """Changes when anyone writes there. Empty if nothing is there."""
        top = self.place(path)
        if top.is_symlink() or not top.exists():
            return ""
        found = [(str(each.relative_to(top)), each.lstat()) for each in (top, *sorted(top.rglob("*")))]
        marks = [(name, each.st_ino, each.st_size, each.st_mtime_ns) for name, each in found]
        return hashlib.sha256(json.dumps(marks).encode()).hexdigest()[:32]

    def remove(self, path: str) -> None:
        """With the folders that this leaves empty."""
        _delete(top := self.place(path))
        self.sweep(path)
        with suppress(OSError):
            for folder in top.parents[: path.count("/")]:
                folder.rmdir()

    def sweep(self, path: str) -> None:
        """Remove what a killed checkout has left beside a file."""
        for each in self.place(path).parent.glob(".kfm-*.tmp"):
            _delete(each)

    def protect(self, entries: Collection[Entry]) -> None:
        """Only the owner may see private data, or the names of its partitions."""
        closed = {folder for each in entries if not each.public for folder in Path(each.path).parents[:-1]}
        for entry in entries:
            top = self.place(entry.path)
            for each in (top, *top.rglob("*")):
                _set_mode(each, opened=entry.public)
            for folder in Path(entry.path).parents[:-1]:
                _set_mode(self.root / folder, opened=folder not in closed)


def _set_mode(path: Path, *, opened: bool) -> None:
    with suppress(FileNotFoundError):
        if not path.is_symlink():
            mode = path.stat().st_mode & 0o7777
            wanted = mode | (READ if path.is_dir() else 0o444) if opened else mode & 0o700
            if wanted != mode:
                path.chmod(wanted)


def _delete(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
