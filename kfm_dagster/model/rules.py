"""What the ledger keeps of a dataset's declaration: its rules, who declares it, and where its copies go."""

from dataclasses import dataclass
from typing import Literal

from kfm_dagster.model.labels import Label, Protection
from kfm_dagster.model.records import MaskSettings, Publication


@dataclass(frozen=True, slots=True, kw_only=True)
class Rules:
    """`areas` are digests of outlines. `approvals` of the `approvers`' SSH keys must sign an approval."""

    label: Label | None = None
    sovereignty: tuple[str, ...] = ()
    mask: MaskSettings | None = None
    areas: tuple[str, ...] = ()
    approvers: tuple[str, ...] = ()
    approvals: int = 0

    def protection(self, dataset: str) -> Protection:
        return Protection(self.label, self.sovereignty, self.areas, (dataset,) if self.approvers else ())


@dataclass(frozen=True, slots=True)
class Stood:
    """Rules that were loosened, and the partitions that stay under them until each has its own approval."""

    rules: Rules
    partitions: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Owner:
    """A project: the file with its definitions and our resource's key there, and Dagster's name for it."""

    entry: str
    location: str = ""


@dataclass(frozen=True, slots=True)
class Place:
    """Where copies are kept for the store with the URL `store`."""

    kind: Literal["public", "export"]
    url: str
    store: str


@dataclass(frozen=True, slots=True)
class Quorum:
    """The approvers of one dataset, as they were when an approval was given."""

    dataset: str
    keys: tuple[str, ...]
    needed: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Mark:
    """Protection that came to some of a slot's versions after they were published. None of them is public.

    `spans` are first and last sequence numbers. `checksums` stay under it whenever they are published.
    """

    protection: Protection
    spans: tuple[tuple[int, int], ...]
    checksums: tuple[str, ...] = ()

    def has(self, sequence: int) -> bool:
        return any(first <= sequence <= last for first, last in self.spans)


def versions_by_bytes(publications: list[Publication]) -> dict[str, Publication]:
    """The last publication of each checksum."""
    return {each.artifact.checksum: each for each in publications if each.artifact}
