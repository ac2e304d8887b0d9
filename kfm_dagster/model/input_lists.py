"""Long lists of inputs, stored once as trees of shared parts.

A record holds only the name of its list's top part. A part is named by the digest of its text, so the
journal's hashes cover the list too. Parts end at certain slots, wherever those stand in the list, so a list
that gains, loses or changes one input shares nearly all its parts with the list before.
"""

import json
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from typing import TypeVar

from kfm_dagster.model.keys import sha256
from kfm_dagster.model.records import Input
from kfm_dagster.model.text import from_text, to_stored

Record = TypeVar("Record")

LONGEST_INLINE = 16
# The mean number of items in a part.
_WIDTH = 8
_MOST_CACHED = 20_000
PREFIX = "inputs:"
# How the text of a part starts that holds other parts' names. Any other part holds inputs.
BRANCH = f'["{PREFIX}'
_NAME = re.compile(f'"({PREFIX}[0-9a-f]{{64}})"')


@dataclass(frozen=True, slots=True, eq=False)
class Part:
    """`inputs` are all those below it, in order."""

    name: str
    text: str
    inputs: tuple[Input, ...] = field(repr=False)
    children: tuple["Part", ...] = field(default=(), repr=False)


def names_in(text: str) -> list[str]:
    """The parts that a text names. A user's own text may add some that do not exist."""
    return _NAME.findall(text)


def missing(tops: Iterable[Part], present: Callable[[Collection[str]], Collection[str]]) -> list[Part]:
    """The parts that a place lacks, children first. A place that has a part has all below it."""
    found: list[Part] = []
    level = {each.name: each for each in tops}
    while level:
        known = present(level.keys())
        new = [each for name, each in level.items() if name not in known]
        found += new
        level = {child.name: child for each in new for child in each.children}
    return list({each.name: each for each in reversed(found)}.values())


def write(record: object) -> tuple[str, tuple[Part, ...]]:
    """The record's text, and the top parts of the lists that it names."""
    tops: list[Part] = []

    def name(inputs: tuple[Input, ...]) -> str | None:
        if len(inputs) <= LONGEST_INLINE:
            return None
        tops.append(_tree(inputs))
        return tops[-1].name

    return to_stored(record, name), tuple(tops)


# One publication writes its list three times, and the slots of a range often have the same.
_last: list[Part] = []


def _tree(inputs: tuple[Input, ...]) -> Part:
    for top in _last[:]:
        if top.inputs is inputs:
            return top
    ranks = [zlib.crc32(str(each.slot).encode(errors="replace")) for each in inputs]
    spans, ranks = _cut(ranks)
    parts = [_leaf(inputs[span]) for span in spans]
    while len(parts) > _WIDTH:
        spans, ranks = _cut(ranks)
        parts = [_branch(parts[span]) for span in spans]
    top = parts[0] if len(parts) == 1 else _branch(parts)
    _last[:] = [top := Part(top.name, top.text, inputs, top.children)]
    return top


def _cut(ranks: Sequence[int]) -> tuple[list[slice], list[int]]:
    """Where the parts lie, and each one's rank on the next level. A rank of 0 ends no part."""
    ends = [index for index, rank in enumerate(ranks[:-1], 1) if rank % _WIDTH == 1] + [len(ranks)]
    return list(map(slice, [0, *ends], ends)), [ranks[end - 1] // _WIDTH for end in ends]


def _leaf(inputs: tuple[Input, ...]) -> Part:
    text = f"[{','.join(map(to_stored, inputs))}]"
    return Part(_name(text), text, inputs)


def _branch(children: Sequence[Part], text: str = "") -> Part:
    text = text or json.dumps([each.name for each in children], separators=(",", ":"))
    inputs = tuple(chain.from_iterable(each.inputs for each in children))
    return Part(_name(text), text, inputs, tuple(children))


def _name(text: str) -> str:
    return PREFIX + sha256(text).partition(":")[2]


class Lists:
    """Reads records whose lists are in one place. `fetch` gives the texts of the parts that are there.

    Records that name the same list get the same tuple. A lost or damaged part makes them unreadable.
    """

    def __init__(self, fetch: Callable[[Collection[str]], Mapping[str, str]]) -> None:
        self._fetch = fetch
        self._parts: dict[str, Part] = {}

    def read(self, kind: type[Record], text: str) -> tuple[Record, tuple[Part, ...]]:
        """The record, and the top parts of the lists that it names."""
        tops: list[Part] = []

        def find(name: str) -> tuple[Input, ...]:
            self._load({name})
            if name not in self._parts:
                raise ValueError(f"The list {name} is missing or damaged. See: kfm verify")
            tops.append(self._parts[name])
            return tops[-1].inputs

        return from_text(kind, text, find), tuple(tops)

    def expect(self, texts: Iterable[str]) -> None:
        """Fetch together the lists of records that are about to be read."""
        self._load({name for text in texts for name in names_in(text)})

    def _load(self, names: set[str]) -> None:
        if len(self._parts) > _MOST_CACHED and not names <= self._parts.keys():
            self._parts.clear()
        self._add(names)

    def _add(self, names: set[str]) -> None:
        if not (wanted := {name for name in names if name not in self._parts}):
            return
        texts = {name: text for name, text in self._fetch(wanted).items() if _name(text) == name}
        below = {name: names_in(text) for name, text in texts.items() if text.startswith(BRANCH)}
        self._add(set(chain.from_iterable(below.values())))
        for name, text in texts.items():
            with suppress(KeyError):
                self._parts[name] = (
                    _branch([self._parts[each] for each in below[name]], text)
                    if name in below
                    else Part(name, text, from_text(tuple[Input, ...], text))
                )


# For a record that stands alone.
NOWHERE = Lists(lambda _: {})
