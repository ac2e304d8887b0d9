"""What a step knows of a slot's source before it has the slot's lock."""

from collections.abc import Iterable

from kfm_dagster.model.records import Revision
from kfm_dagster.sources.quiet import Patience


class Listing(list[Revision]):
    """The files, each with its source's name. A glob is listed later, among the `known` partitions."""

    def __init__(self, found: Iterable[Revision], known: frozenset[str], patience: Patience) -> None:
        super().__init__(found)
        self.known, self.patience = known, patience
