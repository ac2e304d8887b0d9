"""The local files that count as reads: their names, their stamps and their digests."""

import glob
import os
import re
import stat
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from blake3 import blake3

from kfm_dagster.model.keys import sha256
from kfm_dagster.model.reads import ABSENT, UNKNOWN, Kind, Read
from kfm_dagster.model.stamps import is_settled, stamp_of

FOLDER, SPECIAL = "folder", "special"
DATABASES = (".db", ".sqlite", ".sqlite3", ".duckdb", ".ddb")

_CHUNK = 1 << 20
_PYTHON = {sys.prefix, sys.base_prefix}
_SYSTEM = (
    *("/proc/", "/sys/", "/run/secrets/", "/var/run/", "/lib/", "/bin/", "/sbin/"),
    *("/etc/ssl/", "/etc/pki/", "/etc/fonts/", "/etc/localtime", "/etc/hosts", "/etc/resolv.conf"),
    *(f"{each}/{part}/" for each in ("/usr", *_PYTHON) for part in ("bin", "lib", "lib64", "share", "ssl")),
)
_OF_THE_USER = (
    *(".aws/", ".azure/", ".ssh/", ".gnupg/", ".kube/", ".docker/", ".config/gcloud/", ".netrc", ".pgpass"),
    *(".cache/", ".config/matplotlib/", ".dagster/", ".duckdb/"),
)
_OF_THE_HOME = ("scratch/", "store/", "ledger.db", "events.jsonl", "openlineage.jsonl", "branches/")
# /dev/shm holds ordinary files, and the scratch folders of joblib, which scikit-learn uses.
_NEVER = re.compile(
    r"/(?:site-packages|dist-packages|__pycache__|\.kfm|\.git)/|^/dev/(?!shm/)|^/dev/shm/joblib_memmapping_"
)
# Taken before any spy is put on it.
_stat = os.stat

# Each file's last stamp, with the digest that it stands for.
_digests: dict[str, tuple[str, str]] = {}


def glance(path: str) -> tuple[str, bool]:
    """A file's stamp, or what else is there, and whether a later write must change it."""
    now = time.time_ns()
    try:
        status = _stat(path)
    except (OSError, ValueError):
        return ABSENT, True
    if stat.S_ISREG(status.st_mode):
        return stamp_of(status), is_settled(status, now)
    return FOLDER if stat.S_ISDIR(status.st_mode) else SPECIAL, True


def is_file(stamp: str) -> bool:
    return stamp not in (ABSENT, FOLDER, SPECIAL)


class Files:
    """`package` is the folder of the own code, if that is installed. Only one that `writes` keeps notes."""

    def __init__(
        self, root: str, package: str | None, home: Path, *, writes: bool, outer_home: Path | None = None
    ) -> None:
        # A branch's home lies inside production's, whose files are no reads either.
        self._outer_home = (outer_home or home).absolute()
        self._root, self._package, self._home, self._writes = root, package, home.absolute(), writes

    @cached_property
    def _left_out(self) -> tuple[str, ...]:
        user = os.path.expanduser("~")
        others = [*_SYSTEM, *(f"{user}/{each}" for each in _OF_THE_USER)]
        ours = [f"{self._outer_home}/{each}" for each in _OF_THE_HOME]
        return (*ours, *(each for each in others if not f"{self._root}/".startswith(each)))

    def counts(self, path: str) -> bool:
        path += "/"
        if self._package and path.startswith(f"{self._package}/"):
            return "/__pycache__/" not in path
        return not path.startswith(self._left_out) and not _NEVER.search(path)

    def name(self, path: str) -> str:
        """Names are stored as JSON. One that is not UTF-8 is not found again, so its body always runs."""
        name = "." if path == self._root else path.removeprefix(f"{self._root}/")
        return name if name.isascii() else name.encode(errors="surrogateescape").decode(errors="replace")

    def path(self, name: str) -> str:
        return os.path.normpath(os.path.join(self._root, name))

    def read(self, kind: Kind, path: str, earlier: Read | None = None) -> Read:
        """What is there now. No byte is read if the earlier stamp stands."""
        stamp, settled = self.stamp(kind, path)
        if earlier and earlier.stamp == stamp:
            return earlier
        if kind in (Kind.FILES, Kind.PATH):
            names = self._matches(path)
            digest = sha256(repr([(self.name(each), self.digest(each, *glance(each))) for each in names]))
        elif kind in (Kind.FOLDER, Kind.MODIFIED, Kind.LINK):
            digest, settled = stamp, False
        else:
            digest = self.digest(path, stamp, settled)
        # A file that the body has just written is not settled, and nobody else is expected to write it.
        return Read(kind, self.name(path), digest, stamp if settled or kind is Kind.WRITTEN else "")

    def stamp(self, kind: Kind, path: str) -> tuple[str, bool]:
        if kind in (Kind.FILES, Kind.PATH):
            found = [(each, *glance(each)) for each in self._matches(path)]
            return sha256(repr([each[:2] for each in found])), all(each[2] for each in found)
        if kind is Kind.FOLDER:
            with suppress(OSError):
                names = (each for each in os.listdir(path) if self.counts(f"{path}/{each}"))
                return sha256(repr(sorted(names))), True
            return ABSENT, True
        if kind is Kind.MODIFIED:
            with suppress(OSError):
                return str(os.stat(path).st_mtime_ns), True
        if kind is Kind.LINK:
            with suppress(OSError):
                return sha256(self.name(os.readlink(path))), True
        return glance(path)

    def stamps(self, pattern: str) -> dict[str, str]:
        return {each: glance(each)[0] for each in self._matches(pattern)}

    def _matches(self, pattern: str) -> list[str]:
        def beneath(path: str) -> Iterator[str]:
            yield path
            for folder, folders, names in os.walk(path, followlinks=True):
                folders[:] = [each for each in folders if self.counts(f"{folder}/{each}")]
                yield from (f"{folder}/{each}" for each in names)

        # The project's own path may have a bracket in it.
        relative = pattern.removeprefix(f"{self._root}/")
        found = (
            [pattern] if os.path.exists(pattern) else glob.glob(relative, root_dir=self._root, recursive=True)
        )
        paths = {each for match in found for each in beneath(self.path(match))}
        return sorted(each for each in paths if self.counts(each) and not os.path.isdir(each))

    def digest(self, path: str, stamp: str, settled: bool) -> str:
        if not is_file(stamp):
            return stamp
        if path.endswith(DATABASES):
            # Closing a second handle on a database would drop this process's lock on it.
            return f"{stamp} {glance(f'{path}-wal')[0]} {glance(f'{path}.wal')[0]}"
        known, digest = _digests.get(path, ("", ""))
        if known != stamp:
            large = int(stamp.partition(":")[0]) > _CHUNK
            digest = self._remembered(path, stamp) if large and settled else hash_file(path)
            if glance(path)[0] != stamp:
                return UNKNOWN
            if settled:
                _digests[path] = stamp, digest
        return digest

    def _remembered(self, path: str, stamp: str) -> str:
        """Other processes on this machine need not hash a large file again."""
        known, _, digest = self._note("digests", path).partition(" ")
        if known != stamp or not digest.endswith("."):
            digest = f"{hash_file(path)}."
            self._leave("digests", path, f"{stamp} {digest}")
        return digest[:-1]

    def wrote(self, written: Iterable[str], appended: Iterable[str], slot: str) -> None:
        """Note which slot left each file as it is. A log that no slot has made gets no note."""
        for path in {*written, *(each for each in appended if self._note("written", each))}:
            if is_file(stamp := glance(path)[0]):
                self._leave("written", path, f"{stamp} {slot}")

    def written_by_another(self, name: str, slot: str | None) -> bool:
        stamp, _, writer = self._note("written", self.path(name)).partition(" ")
        return stamp == glance(self.path(name))[0] and writer != slot

    def _note(self, shelf: str, path: str) -> str:
        with suppress(OSError):
            return self._place(shelf, path).read_text(errors="replace")
        return ""

    def _leave(self, shelf: str, path: str, text: str) -> None:
        if self._writes:
            place = self._place(shelf, path)
            place.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            place.write_text(text, errors="replace")

    def _place(self, shelf: str, path: str) -> Path:
        return self._home / "scratch" / shelf / sha256(path)[-32:]


def hash_file(path: str) -> str:
    hasher = blake3()
    try:
        with open(path, "rb", buffering=0) as file:
            while chunk := file.read(_CHUNK >> 4):
                hasher.update(chunk)
    except OSError as error:
        return f"unreadable:{error.errno}"
    return hasher.hexdigest(16)
