"""CARE labels, and how they combine."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum


class Label(StrEnum):
    PUBLIC = "public"
    SENSITIVE = "sensitive"
    RESTRICTED = "restricted"


_ORDER = (None, Label.PUBLIC, Label.SENSITIVE, Label.RESTRICTED)


def strictest(*labels: Label | None) -> Label | None:
    """The strictest of the labels. None means unlabelled, which constrains nothing."""
    return max(labels, key=_ORDER.index, default=None)


@dataclass(frozen=True, slots=True)
class Protection:
    """What flows from data to all that is built from it."""

    label: Label | None = None
    sovereignty: tuple[str, ...] = ()

    @property
    def guarded(self) -> bool:
        return self.label in (Label.SENSITIVE, Label.RESTRICTED) or bool(self.sovereignty)


def combined(protections: Iterable[Protection]) -> Protection:
    found = set(protections)
    return Protection(
        strictest(*(each.label for each in found)),
        tuple(sorted({authority for each in found for authority in each.sovereignty})),
    )
