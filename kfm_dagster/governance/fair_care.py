"""The gate that asks whether a dataset says enough about itself."""

from dataclasses import asdict, dataclass

from kfm_dagster.model.gate import Candidate
from kfm_dagster.model.keys import digest
from kfm_dagster.model.records import About, Verdict


@dataclass(frozen=True, kw_only=True)
class FairCare:
    dataset: str
    about: About
    label: str | None
    lacks_authority: bool
    ai_generated: bool
    name: str = "fair_care"

    def fingerprint(self) -> str:
        return digest(asdict(self))

    def check(self, candidate: Candidate) -> Verdict:
        return self.verdict()

    def verdict(self) -> Verdict:
        """It needs no data, so a step asks for it before it reads any."""
        about = self.about
        needs = {
            "an identifier (dataset_id)": _given(self.dataset),
            "a description (the asset's docstring)": _given(about.description),
            "a valid SPDX licence (license, such as CC-BY-4.0)": _is_spdx(about.license),
            "a steward": _given(about.steward),
            "a label (care_label)": _given(self.label),
            "the authority for sovereign data (sovereignty)": not self.lacks_authority,
            "the name of the model (ai_model)": not self.ai_generated or _given(about.ai_model),
        }
        if missing := [need for need, met in needs.items() if not met]:
            return Verdict(False, f"FAIR+CARE needs {'; '.join(missing)}")
        return Verdict(True, "the FAIR+CARE declaration is complete")


def _given(text: str | None) -> bool:
    return bool(text and text.strip())


def _is_spdx(expression: str | None) -> bool:
    from packaging.licenses import InvalidLicenseExpression, canonicalize_license_expression

    try:
        canonicalize_license_expression(expression or "")
    except InvalidLicenseExpression:
        return False
    return True
