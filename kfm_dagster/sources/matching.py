"""Which partitions a file belongs to, by its name."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from itertools import product

from kfm_dagster.sources.dimensions import BETWEEN
from kfm_dagster.sources.pattern import PARTITION, REVISION, VISIBLE, Field, Pattern, Wildcard, expression

Texts = tuple[str, ...]


class Matcher:
    """Where a name fits two keys and one is part of the other, the longer wins."""

    def __init__(self, pattern: Pattern, keys: Iterable[str]) -> None:
        self._pattern, self._keys = pattern, defaultdict[Texts, list[str]](list)
        for key in keys:
            if (texts := pattern.texts(key)) is not None:
                self._keys[texts].append(key)
        self._texts = [{texts[at] for texts in self._keys} for at in range(len(pattern.fields))]
        self._lengths = [set(map(len, each)) for each in self._texts]
        self._starts = [self._what_precedes(each) for each in pattern.fields]
        # A key's texts are put before the name, so that one expression serves for all keys.
        given = "".join(f"(?P<f{at}>[^\0]*)\0" for at in range(len(pattern.fields)))
        seen: set[Field] = set()

        def of_field(field: Field, starts: bool) -> str:
            if field != REVISION:
                return f"(?P=f{pattern.fields.index(field)})"
            repeated = field in seen
            seen.add(field)
            return "(?P=revision)" if repeated else VISIBLE * starts + "(?P<revision>[^/]+?)"

        self._expression = re.compile(given + expression(pattern.pieces, of_field))

    def match(self, name: str) -> list[tuple[str, str]]:
        """Each partition that the file belongs to, with the revision that it is there."""
        return [
            (key, revision) for texts, revision in self._fitting(name).items() for key in self._keys[texts]
        ]

    def _fitting(self, name: str) -> dict[Texts, str]:
        found = {
            texts: match.groupdict().get("revision", "")
            for texts in product(*(self._inside(name, at) for at in range(len(self._texts))))
            if texts in self._keys
            and (match := self._expression.fullmatch("\0".join((*texts, name))))
            and self._pattern.with_texts(texts)
        }
        return {
            texts: each for texts, each in found.items() if not any(self._beats(one, texts) for one in found)
        }

    def _beats(self, longer: Texts, shorter: Texts) -> bool:
        pairs = zip(self._pattern.fields, longer, shorter, strict=True)
        return longer != shorter and all(
            one == other if field.form else other in one for field, one, other in pairs
        )

    def _what_precedes(self, field: Field) -> re.Pattern[str]:
        earlier = self._pattern.pieces[: self._pattern.pieces.index(field)]
        if all(isinstance(each, str) for each in earlier):
            return re.compile(rf"\A{re.escape(''.join(map(str, earlier)))}")
        return re.compile(f"(?<={re.escape(earlier[-1])})" if isinstance(earlier[-1], str) else "")

    def _inside(self, name: str, at: int) -> set[str]:
        starts = (each.end() for each in self._starts[at].finditer(name))
        return {
            name[start : start + length] for start in starts for length in self._lengths[at]
        } & self._texts[at]


def discover(pattern: Pattern, names: Collection[str]) -> Iterator[str]:
    """The keys that these files may be for: each new value that they spell, with all the fixed ones."""
    whole = PARTITION in pattern.fields
    free = {at: each for at, each in enumerate(pattern.dimensions) if each.keys is None}
    spelled = [PARTITION] if whole else [Field(each.name) for each in free.values()]
    if not set(spelled) <= set(pattern.fields):
        return
    loose = _loose(pattern)
    groups = [f"f{pattern.fields.index(each)}" for each in spelled]
    found = {tuple(match[each] for each in groups) for match in map(loose.fullmatch, names) if match}
    if whole:
        yield from (key for (key,) in found)
        return
    fixed = {at: each.keys() for at, each in enumerate(pattern.dimensions) if each.keys}
    for values in found:
        choices = fixed | {at: [value] for at, value in zip(free, values, strict=True)}
        yield from map(BETWEEN.join, product(*(choices[at] for at in sorted(choices))))


def _loose(pattern: Pattern) -> re.Pattern[str]:
    """Beside a revision, a new key takes as much of a name as it can. Beside a wildcard, as little."""
    new = "[^/]+?" if any(isinstance(each, Wildcard) for each in pattern.pieces) else "[^/]+"
    groups: dict[Field, str] = {}

    def of_field(field: Field, starts: bool) -> str:
        if field in groups:
            return f"(?P={groups[field]})"
        groups[field] = "revision" if field == REVISION else f"f{pattern.fields.index(field)}"
        at = pattern.position(field)
        if field.form:
            words = re.sub("[A-Za-z]+", lambda _: r"[^\W\d_]+", re.escape(field.sample))
            shape = re.sub("[0-9]+", lambda digits: f"[0-9]{{1,{len(digits[0])}}}", words)
        elif at is not None and (keys := pattern.dimensions[at].keys):
            shape = "|".join(map(re.escape, sorted(keys(), key=len, reverse=True)))
        else:
            shape = VISIBLE * starts + ("[^/]+?" if field == REVISION else new)
        return f"(?P<{groups[field]}>{shape})"

    return re.compile(expression(pattern.pieces, of_field))
