"""The last look at locations before they become public. It shares no code with the mask."""

from dataclasses import asdict, dataclass
from typing import Any

from kfm_dagster.gates.area import outlines
from kfm_dagster.model.gate import Candidate
from kfm_dagster.model.keys import digest
from kfm_dagster.model.records import MaskSettings, Verdict


@dataclass(frozen=True)
class Locations:
    mask: MaskSettings | None
    protected_areas: Any
    name: str = "locations"

    def fingerprint(self) -> str:
        areas = None if self.protected_areas is None else outlines(self.protected_areas)
        return digest(["locations", asdict(self.mask) if self.mask else None, areas])

    def check(self, candidate: Candidate) -> Verdict:
        if not candidate.public:
            return Verdict(True, "the data is not public")
        sovereign = bool(candidate.sovereignty)
        if not (self.mask or sovereign or self.protected_areas is not None):
            return Verdict(True, "no location is protected")
        from kfm_dagster.governance.exposure import exposure

        return exposure(candidate.value, self.mask, self.protected_areas, sovereign)
