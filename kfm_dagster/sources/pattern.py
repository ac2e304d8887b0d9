"""File names with placeholders and wildcards in them: parsing, filling in, and finding the levels to list."""

import fnmatch
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property

from kfm_dagster.sources.dimensions import BETWEEN, Dimension

# Copying tools and office programs keep their work files under names that start so.
VISIBLE = r"(?!\.|~\$)"
_PLACEHOLDER = r"\{(?P<name>[^{}:/,|\[\]]+)(?::(?P<form>[^{}]*%[^{}]+))?\}"
_WILDCARD = r"(?P<deep>(?<![^/])\*\*/)|\*+|\?|\[!?+\]?+[^\]/]*\]|\{(?P<choices>[^{}/*?\[]*,[^{}/*?\[]*)\}"
_SOME_TIME = datetime(2001, 11, 22, 13, 44, 55, tzinfo=UTC)


@dataclass(frozen=True, slots=True)
class Field:
    """A placeholder. `form` is its time format."""

    name: str
    form: str = ""

    def __str__(self) -> str:
        return f"{{{self.name}:{self.form}}}" if self.form else f"{{{self.name}}}"

    @property
    def sample(self) -> str:
        return _SOME_TIME.strftime(self.form)


@dataclass(frozen=True, slots=True)
class Wildcard:
    text: str
    expression: str
    # At the start of a name, it passes over hidden files.
    open_ended: bool = True

    def __str__(self) -> str:
        return self.text


PARTITION, REVISION = Field("partition"), Field("revision")
ANY_FOLDERS = Wildcard("**/", f"(?:{VISIBLE}[^/]+/)*")
Piece = str | Field | Wildcard
# A name as it stands, an expression for the names that may fit, or None for any number of folders.
Level = str | re.Pattern[str] | None


def parse(text: str, *, glob: bool) -> tuple[Piece, ...]:
    text = re.sub(r"(?<![^/])\*\*\Z", "**/*", text) if glob else text
    pieces: list[Piece] = []
    end = 0
    for match in re.finditer(f"{_PLACEHOLDER}|{_WILDCARD}" if glob else _PLACEHOLDER, text):
        piece = Field(match["name"], match["form"] or "") if match["name"] else _wildcard(match)
        pieces += [text[end : match.start()], piece]
        end = match.end()
    return tuple(each for each in (*pieces, text[end:]) if each)


def _wildcard(match: re.Match[str]) -> Wildcard:
    if match["deep"]:
        return ANY_FOLDERS
    if match["choices"]:
        choices = "|".join(map(re.escape, match["choices"].split(",")))
        return Wildcard(match[0], f"(?:{choices})", open_ended=False)
    one = "(?!/)" + re.sub(r"\\[Zz]\Z", "", fnmatch.translate(match[0]))
    return Wildcard(match[0], "[^/]*" if match[0][0] == "*" else one)


def expression(pieces: Sequence[Piece], of_field: Callable[[Field, bool], str]) -> str:
    """A regular expression. `of_field` is told whether the placeholder starts a name."""
    found, starts = "", True
    for piece in pieces:
        if isinstance(piece, Field):
            found += of_field(piece, starts)
        elif isinstance(piece, Wildcard):
            found += VISIBLE * (starts and piece.open_ended) + piece.expression
        else:
            found += re.escape(piece)
        starts = str(piece).endswith("/")
    return found


class Pattern:
    def __init__(self, pieces: Sequence[Piece], dimensions: Sequence[Dimension] = ()) -> None:
        self.pieces, self.dimensions = tuple(pieces), tuple(dimensions)
        # Those that a partition's key fills.
        self.fields = tuple(
            dict.fromkeys(each for each in pieces if isinstance(each, Field) and each != REVISION)
        )
        self._times: dict[tuple[Field, str], str] = {}

    def __str__(self) -> str:
        return "".join(map(str, self.pieces))

    def before(self, kind: type | tuple[type, ...] = (Field, Wildcard)) -> str:
        """The text up to the first piece of this kind."""
        first = next((at for at, each in enumerate(self.pieces) if isinstance(each, kind)), None)
        return "".join(map(str, self.pieces[:first]))

    @cached_property
    def problem(self) -> str | None:
        """Why these partitions cannot fill it."""
        names = [each.name for each in self.dimensions] if len(self.dimensions) > 1 else []
        for field in (each for each in self.fields if each != PARTITION):
            if field.name not in (PARTITION.name, *names):
                known = ", ".join(f"{{{each}}}" for each in (PARTITION.name, *names))
                return f"has {field}, which is no dimension of the asset's partitions. It may have {known}"
            if field.form and self.position(field) is None:
                return f"has a time format in {field}, which needs time partitions"
        return None

    def position(self, field: Field) -> int | None:
        """Which dimension fills the placeholder. None for the whole key."""
        fitting = (
            at
            for at, each in enumerate(self.dimensions)
            if field.name in (each.name, PARTITION.name) and (each.start or not field.form)
        )
        return None if field == PARTITION else next(fitting, None)

    @cached_property
    def _positions(self) -> list[int | None]:
        return [self.position(each) for each in self.fields]

    def texts(self, key: str) -> tuple[str, ...] | None:
        """What the key puts in each of `fields`, or None if it is not one of these partitions' keys."""
        values = key.split(BETWEEN) if len(self.dimensions) > 1 else [key]
        texts = []
        for field, at in zip(self.fields, self._positions, strict=True):
            if at is None:
                texts.append(key if field == PARTITION else "")
            elif len(values) == len(self.dimensions):
                texts.append(self._time(field, self.dimensions[at], values[at]) if field.form else values[at])
        return tuple(texts) if len(texts) == len(self.fields) and all(texts) else None

    def _time(self, field: Field, dimension: Dimension, value: str) -> str:
        assert dimension.start
        if (field, value) not in self._times:
            try:
                self._times[field, value] = dimension.start(value).strftime(field.form)
            except ValueError:
                return ""
        return self._times[field, value]

    def fill(self, key: str) -> "Pattern | None":
        """The pattern for one partition, or None if its key would lead to another folder."""
        texts = self.texts(key)
        return None if texts is None else self.with_texts(texts)

    def with_texts(self, texts: Sequence[str]) -> "Pattern | None":
        given: Mapping[Piece, str] = dict(zip(self.fields, texts, strict=True))
        plain = (text for field, text in zip(self.fields, texts, strict=True) if not field.form)
        if any("/" in text or "\0" in text for text in plain):
            return None
        marked = "".join(f"\0{given[each]}" if each in given else str(each) for each in self.pieces)
        if any("\0" in each and each.replace("\0", "") in (".", "..") for each in marked.split("/")):
            return None
        return Pattern([given.get(each, each) for each in self.pieces])

    def names(self, entries: Callable[[str], Mapping[str, bool]]) -> list[str]:
        """Paths that may fit. `entries` lists a folder, and says which names are folders themselves."""
        found = [""]
        *above, last = self._levels()
        for level in above:
            if level is None:
                found = list(dict.fromkeys(below for folder in found for below in _tree(folder, entries)))
            else:
                found = [f"{folder}{name}/" for folder in found for name in _fitting(level, folder, entries)]
        assert last is not None
        return [folder + name for folder in found for name in _fitting(last, folder, entries)]

    def _levels(self) -> Iterator[Level]:
        level: list[Piece] = []
        for piece in self.pieces:
            if piece is ANY_FOLDERS:
                yield None
                continue
            spread: list[Piece] = [piece]
            if isinstance(piece, str):
                spread = list(piece.split("/"))
            elif isinstance(piece, Field):
                spread *= piece.sample.count("/") + 1
            for at, each in enumerate(spread):
                if at:
                    yield _level(level)
                    level = []
                level += [each] if each else []
        yield _level(level)


def _level(pieces: Sequence[Piece]) -> Level:
    if all(isinstance(each, str) for each in pieces):
        return "".join(map(str, pieces))
    return re.compile(expression(pieces, lambda *_: "[^/]*"))


def _fitting(
    level: str | re.Pattern[str], folder: str, entries: Callable[[str], Mapping[str, bool]]
) -> Sequence[str]:
    return [level] if isinstance(level, str) else list(filter(level.fullmatch, entries(folder)))


def _tree(top: str, entries: Callable[[str], Mapping[str, bool]]) -> list[str]:
    found = [top]
    for folder in found:
        inside = entries(folder).items()
        found += [f"{folder}{name}/" for name, is_folder in inside if is_folder and re.match(VISIBLE, name)]
    return found
