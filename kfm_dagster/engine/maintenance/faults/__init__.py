"""What `verify` checks, one part of the ledger or the store in each module."""

from dataclasses import dataclass
from typing import Literal

from kfm_dagster.model.records import Slot

Kind = Literal[
    "pair",
    "chain",
    "state",
    "key",
    "lineage",
    "artifact",
    "mirror",
    "public",
    "purge",
    "approval",
    "schema",
    "catalogue",
]

REPAIR = "kfm verify --deep --repair"
REBUILD = "Move the ledger aside, or point KFM_LEDGER_URL at an empty one, and run: kfm restore"


@dataclass(frozen=True, slots=True)
class Fault:
    """`slot` is None for a fault that is no one dataset's."""

    kind: Kind
    slot: Slot | None
    problem: str
    repair: str
