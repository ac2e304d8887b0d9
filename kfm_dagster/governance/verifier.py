"""The last look at locations before they become public. It shares no code with the mask."""

from dataclasses import dataclass, replace
from typing import Any

from kfm_dagster.gates.area_digests import Area
from kfm_dagster.model.gate import Candidate
from kfm_dagster.model.keys import digest, mask_form
from kfm_dagster.model.records import MaskSettings, Verdict
from kfm_dagster.store.tables import collected

# Raise this when the gate learns to find more, so that heads are judged again.
_EDITION = 3


def areas_digest(mask: MaskSettings | None, protected_areas: Any) -> str:
    """What a public version was checked against. Publications store it, so its form may never change."""
    before = ["locations", mask_form(replace(mask, distinct=False)) if mask else None]
    if protected_areas is None:
        return digest([*before, None])
    return (protected_areas if isinstance(protected_areas, Area) else Area(protected_areas)).digest(before)


@dataclass(frozen=True)
class Locations:
    mask: MaskSettings | None
    protected_areas: Any
    name: str = "locations"

    def fingerprint(self) -> str:
        return digest([_EDITION, areas_digest(self.mask, self.protected_areas)])

    def check(self, candidate: Candidate) -> Verdict:
        if not candidate.public:
            if self.protected_areas is None:
                return Verdict(True, "the data is not public")
            from kfm_dagster.governance.exposure import placement

            return placement(collected(candidate.value), self.protected_areas)
        sovereign, inherited = bool(candidate.sovereignty), candidate._load_areas()
        if not (self.mask or sovereign or inherited or self.protected_areas is not None):
            return Verdict(True, "no location is protected")
        from kfm_dagster.governance.exposure import exposure

        return exposure(collected(candidate.value), self.mask, self.protected_areas, inherited, sovereign)
