"""What a dataset declares about itself, and the gates that follow from it."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kfm_dagster.gates.function import as_gate
from kfm_dagster.governance.ethics import Ethics
from kfm_dagster.governance.fair_care import FairCare
from kfm_dagster.governance.mask import H3Mask
from kfm_dagster.governance.signatures import public_key
from kfm_dagster.governance.verifier import Locations
from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.gate import Gate
from kfm_dagster.model.labels import Label, Protection
from kfm_dagster.model.records import About

# Data that is declared sovereign is guarded as such even while its authority is missing.
UNNAMED_AUTHORITY = "an unnamed authority"


@dataclass(frozen=True, kw_only=True)
class Governance:
    """A dataset's label, licence and steward, and what protects the places in it."""

    care_label: str | None = None
    license: str | None = None
    steward: str | None = None
    sovereignty: str | bool | None = None
    mask: H3Mask | None = None
    protected_areas: str | os.PathLike[str] | Mapping[str, Any] | None = None
    publisher: str | None = None
    contact: str | None = None
    keywords: Sequence[str] = ()
    ai_generated: bool = False
    ai_model: str | None = None
    ethics: Gate | Callable[[Any], Any] | None = None
    approvers: Sequence[str] = ()
    approvals: int = 1

    def __post_init__(self) -> None:
        if self.care_label is not None and self.care_label not in list(Label):
            raise UsageError(f"care_label {self.care_label!r} is unknown. Use one of: {', '.join(Label)}.")
        for field in ("license", "steward", "publisher", "contact", "ai_model"):
            if not isinstance(getattr(self, field), str | None):
                raise UsageError(f"Governance's {field} must be text.")
        if not isinstance(self.sovereignty, str | bool | None):
            raise UsageError("Governance's sovereignty must be text: the name of the authority.")
        if not isinstance(self.mask, H3Mask | None):
            raise UsageError("Governance's mask must be a kfm.H3Mask(...).")
        if not self.ai_generated and (self.ethics is not None or self.ai_model):
            raise UsageError("ethics and ai_model describe generated data. Add ai_generated=True.")
        keywords = (self.keywords,) if isinstance(self.keywords, str) else tuple(self.keywords)
        object.__setattr__(self, "keywords", keywords)
        given = self.approvers if isinstance(self.approvers, list | tuple | set) else [self.approvers]
        object.__setattr__(self, "approvers", tuple(sorted(set(map(public_key, given)))))
        if type(self.approvals) is not int or not 1 <= self.approvals <= max(len(self.approvers), 1):
            raise UsageError(
                "Governance's approvals is a whole number from 1 to the number of different approvers, "
                f"which is {len(self.approvers)}."
            )

    @property
    def protection(self) -> Protection:
        label = Label(self.care_label) if self.care_label else None
        if self.sovereignty is None or self.sovereignty is False:
            return Protection(label)
        authority = "" if self.sovereignty is True else self.sovereignty.strip()
        return Protection(label, (authority or UNNAMED_AUTHORITY,))

    def about(self, description: str | None) -> About:
        return About(
            description=(description or "").strip(),
            license=self.license,
            steward=self.steward,
            publisher=self.publisher,
            contact=self.contact,
            keywords=tuple(self.keywords),
            ai_model=self.ai_model,
        )

    def gates(self, dataset: str, description: str | None) -> tuple[Gate, ...]:
        """The gates that this declaration adds. Their names depend on nothing else."""
        gates: tuple[Gate, ...] = (
            FairCare(
                dataset=dataset,
                about=self.about(description),
                label=self.care_label,
                lacks_authority=UNNAMED_AUTHORITY in self.protection.sovereignty,
                ai_generated=self.ai_generated,
            ),
            Locations(self.mask.settings if self.mask else None, self.protected_areas),
        )
        if self.ai_generated:
            gates += (Ethics(None if self.ethics is None else as_gate(self.ethics), self.ai_model),)
        return gates
