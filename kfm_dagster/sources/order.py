"""The order of revisions."""

import re
from collections.abc import Iterable

from kfm_dagster.model.records import Revision

_PART = re.compile(r"([0-9]+)|[^0-9]+")
# A bare `a` or `b` is left out, because publishers use `2024a` for what follows `2024`.
_PRERELEASE = re.compile(r"(?<=[0-9])[-_.]?(dev|alpha|beta|preview|pre|rc)(?![a-z])[-_.]?")
_STAGES = {"dev": 0, "alpha": 1, "beta": 2, "preview": 3, "pre": 3, "rc": 4}
_END, _NUMBER, _TEXT = 5, 6, 7


def natural(revision: str) -> tuple[list[tuple[int, int, str]], str]:
    """A sort key: v9 < v10, 1.9 < 1.10 and 1.0-rc1 < 1.0 < 1.0.1. The text itself breaks ties."""
    parts = []
    for index, piece in enumerate(_PRERELEASE.split(re.sub(r"^v(?=[0-9])", "", revision.casefold()))):
        if index % 2:
            parts.append((_STAGES[piece], 0, ""))
            continue
        for part in _PART.finditer(piece):
            digits = part[0].lstrip("0")
            parts.append((_NUMBER, len(digits), digits) if part[1] else (_TEXT, 0, part[0]))
    return [*parts, (_END, 0, "")], revision


def shape(revision: str) -> str:
    """What is left without the numbers. Only revisions of one shape can be compared."""
    text = re.sub(_PRERELEASE.pattern + "[0-9]*", "", re.sub(r"^v(?=[0-9])", "", revision.casefold()))
    # A date would outrank every counter beside it.
    text = re.sub(r"^(19|20)[0-9]{2}(0[1-9]|1[0-2])[0-3][0-9](?![0-9])", "0:0", text)
    text = re.sub(r"[0-9]+(\.[0-9]+)*([a-z]$)?", "0", text)
    return "a" if re.fullmatch("[a-z]", text) else text


def oddness(revision: str) -> tuple[bool, int]:
    """Least for the shape that is most like a plain number. Stray copies add words to a name."""
    return "0" not in shape(revision), len(shape(revision))


def one_of_each_shape(revisions: Iterable[Revision]) -> list[Revision]:
    """The greatest of each shape, the plainest shape first."""
    ordered = sorted(revisions, key=lambda each: natural(each.revision))
    greatest = {shape(each.revision): each for each in ordered}
    return sorted(greatest.values(), key=lambda each: (oddness(each.revision), each.revision))
