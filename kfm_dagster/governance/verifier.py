"""The last look at locations before they become public. It shares no code with the mask."""

from dataclasses import dataclass
from typing import Any

from kfm_dagster.gates.area import outlines
from kfm_dagster.model.gate import Candidate
from kfm_dagster.model.keys import digest, mask_form
from kfm_dagster.model.records import MaskSettings, Verdict


def areas_digest(mask: MaskSettings | None, protected_areas: Any) -> str:
    """What a public version was checked against. Publications store it, so its form may never change."""
    areas = None if protected_areas is None else outlines(protected_areas)
    return digest(["locations", mask_form(mask) if mask else None, areas])


@dataclass(frozen=True)
class Locations:
    mask: MaskSettings | None
    protected_areas: Any
    name: str = "locations"

    def fingerprint(self) -> str:
        return areas_digest(self.mask, self.protected_areas)

    def check(self, candidate: Candidate) -> Verdict:
        if not candidate.public:
            return Verdict(True, "the data is not public")
        sovereign = bool(candidate.sovereignty)
        if not (self.mask or sovereign or self.protected_areas is not None):
            return Verdict(True, "no location is protected")
        from kfm_dagster.governance.exposure import exposure

        return exposure(candidate.value, self.mask, self.protected_areas, sovereign)
