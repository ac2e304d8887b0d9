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
    """What flows from data to all that is built from it.

    `areas` are digests of protected areas, `approvers` the datasets whose approvers must sign an approval,
    and `takedowns` the ids of takedowns. The last two count only while they are in force.
    """

    label: Label | None = None
    sovereignty: tuple[str, ...] = ()
    areas: tuple[str, ...] = ()
    approvers: tuple[str, ...] = ()
    takedowns: tuple[str, ...] = ()

    @property
    def guarded(self) -> bool:
        return self.label in (Label.SENSITIVE, Label.RESTRICTED) or bool(self.sovereignty)

    @property
    def told(self) -> "Protection":
        """The part that announcements and approvers are told."""
        return Protection(self.label, self.sovereignty)

    def covers(self, other: "Protection") -> bool:
        return combined([self, other]) == self


UNPROTECTED = Protection()


def combined(protections: Iterable[Protection]) -> Protection:
    found = set(protections)
    if len(found) == 1:
        return found.pop()
    if not found:
        return UNPROTECTED
    return Protection(
        strictest(*(each.label for each in found)),
        union(each.sovereignty for each in found),
        union(each.areas for each in found),
        union(each.approvers for each in found),
        union(each.takedowns for each in found),
    )


def union(groups: Iterable[Iterable[str]]) -> tuple[str, ...]:
    return tuple(sorted({each for group in groups for each in group}))
