"""The gate that generated data passes before it is public."""

from dataclasses import dataclass

from kfm_dagster.model.gate import Candidate, Gate
from kfm_dagster.model.keys import digest
from kfm_dagster.model.records import Verdict


@dataclass(frozen=True)
class Ethics:
    review: Gate | None
    model: str | None
    name: str = "ethics"

    def fingerprint(self) -> str:
        return digest(["ethics", self.model, self.review.fingerprint() if self.review else None])

    def check(self, candidate: Candidate) -> Verdict:
        if self.review:
            return self.review.check(candidate)
        if candidate.public:
            return Verdict(
                False, "AI-generated data needs an ethics gate or an approval to be public", "hold"
            )
        return Verdict(True, "the data is not public")
