"""What a body reads beyond its recipe. The kinds and their names are stored data."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from fnmatch import fnmatchcase


class Kind(StrEnum):
    # These are found while a body runs, and looked up again by name.
    FILE = "file"
    FILES = "files"
    FOLDER = "folder"
    MODIFIED = "modified"
    LINK = "link"
    WRITTEN = "written"
    ENV = "env"
    SECRET = "secret"
    TAG = "tag"
    HEAD = "head"
    IMPORTED = "imported"
    CODEC = "codec"
    SETTING = "setting"
    SECRET_SETTING = "secret setting"
    # These follow from the declaration.
    CODE = "code"
    OBJECT = "object"
    GLOBAL = "global"
    LIBRARY = "library"
    ZONE = "zone"
    RESOURCE = "resource"
    NAME = "name"
    ORDER = "order"
    WINDOW = "window"
    METADATA = "metadata"
    PATH = "path"
    PROBE = "probe"
    # These cannot be checked.
    DATABASE = "database"
    NETWORK = "network"
    SUBPROCESS = "subprocess"
    CLOCK = "clock"
    REWRITTEN = "rewritten"
    OPAQUE = "opaque"
    # These say how the body behaves: it writes to a database or a server, or loads its own head.
    WRITES = "writes"
    PREVIOUS = "previous"


Place = tuple[Kind, str]

OF_PATHS = {Kind.FILE, Kind.FILES, Kind.FOLDER, Kind.MODIFIED, Kind.LINK, Kind.WRITTEN}
OF_SETTINGS = {Kind.SETTING, Kind.SECRET_SETTING}
FOUND = {*OF_PATHS, *OF_SETTINGS, Kind.ENV, Kind.SECRET, Kind.TAG, Kind.HEAD, Kind.IMPORTED, Kind.CODEC}
OF_CODE = {Kind.CODE, Kind.OBJECT, Kind.GLOBAL, Kind.IMPORTED}
UNWATCHED = {Kind.DATABASE, Kind.NETWORK, Kind.SUBPROCESS, Kind.CLOCK, Kind.REWRITTEN, Kind.OPAQUE}

ABSENT = "absent"
# The digest of a read that was ignored, or whose value is lost. It never holds.
UNKNOWN = ""

_WORDS = {
    Kind.FILE: "the file {}",
    Kind.FILES: "what is in {}",
    Kind.FOLDER: "the folder {}",
    Kind.MODIFIED: "the time of {}",
    Kind.LINK: "the link {}",
    Kind.ZONE: "the {} time zone",
    Kind.WRITTEN: "the file {}, which the body writes,",
    Kind.ENV: "the environment variable {}",
    Kind.SECRET: "the environment variable {}",
    Kind.SETTING: "the {}",
    Kind.SECRET_SETTING: "the {}",
    Kind.TAG: "the run tag {}",
    Kind.HEAD: "the version of {} that the body loads",
    Kind.IMPORTED: "the code of {}",
    Kind.CODEC: "the codec {}",
    Kind.CODE: "the code of {}",
    Kind.OBJECT: "the code that makes {}",
    Kind.GLOBAL: "the global {}, which differs in every process",
    Kind.LIBRARY: "the library {}",
    Kind.RESOURCE: "the resource setting {}",
    Kind.NAME: "the file name of input {}",
    Kind.ORDER: "the order of config {}",
    Kind.WINDOW: "the order of the partitions of input {}",
    Kind.METADATA: "the asset's {}",
    Kind.PATH: "the path {}",
    Kind.PROBE: "the answer of the probe {}",
    Kind.DATABASE: "the database {}",
    Kind.NETWORK: "the network ({})",
    Kind.SUBPROCESS: "whatever the subprocess {} opens",
    Kind.CLOCK: "the clock ({})",
    Kind.REWRITTEN: "the file {}, which it also changes",
    Kind.OPAQUE: "{}, which cannot be seen into",
    Kind.WRITES: "a write to a database or a server",
    Kind.PREVIOUS: "its own published version",
}


@dataclass(frozen=True, slots=True, order=True)
class Read:
    """A path inside the project is named by its relative place. An equal `stamp` spares reading a file."""

    kind: Kind
    name: str
    digest: str = UNKNOWN
    stamp: str = field(default="", compare=False)

    @property
    def place(self) -> Place:
        return self.kind, self.name

    def __str__(self) -> str:
        name = "[".join(filter(None, json.loads(self.name))) if self.kind is Kind.HEAD else self.name
        return _WORDS[self.kind].format(name + "]" * (self.kind is Kind.HEAD and "[" in name))


def is_ignored(place: Place, patterns: Iterable[str]) -> bool:
    """Whether any of `ignore_reads` fits. A path is spelt as it is, and anything else as `kind:name`."""
    kind, name = place
    spellings = [f"{Kind.ENV if kind is Kind.SECRET else kind}:{name}"]
    if kind in OF_PATHS or kind in (Kind.DATABASE, Kind.REWRITTEN):
        spellings += [name, f"{name}/"]
    if kind in OF_SETTINGS:
        spellings.append(name.replace(" ", ":", 1))
    if kind in OF_CODE:
        spellings.append("code")
    return any(each == pattern or fnmatchcase(each, pattern) for pattern in patterns for each in spellings)
