"""Config of which a plan can know only a part, since a run gives the rest."""

from collections.abc import Collection, Mapping
from typing import Any

from kfm_dagster.model.keys import config_digests


class PartialConfig(dict[str, Any]):
    """It holds the known fields. `unknown` names the others, or is None if they may have any name."""

    def __init__(self, known: Mapping[str, Any], unknown: Collection[str] | None) -> None:
        super().__init__(known)
        self.unknown = unknown

    def digests(self, last: Mapping[str, str]) -> dict[str, str]:
        """The others are taken to be as in the `last` run."""
        kept = {name: each for name, each in last.items() if self.unknown is None or name in self.unknown}
        return kept | config_digests(self)
