"""A gate for a difference between groups in a model's outputs."""

from kfm_dagster.gates.base import GateError, absent, gate_name, muted, quotable, table
from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.extras import require
from kfm_dagster.model.gate import Candidate
from kfm_dagster.model.keys import digest
from kfm_dagster.model.records import Verdict


class Bias:
    """Rejects a table whose `prediction` differs between the groups in `by` by more than `max_difference`.

    It compares the groups' mean predictions or, given `truth`, their true and false positive rates.
    """

    def __init__(
        self,
        prediction: str,
        *,
        by: str,
        truth: str | None = None,
        max_difference: float = 0.1,
        name: str = "bias",
    ) -> None:
        if not max_difference >= 0:
            raise UsageError("Bias's max_difference is 0 or more.")
        self.name = gate_name(name)
        self._prediction, self._by, self._truth, self._limit = prediction, by, truth, max_difference

    def fingerprint(self) -> str:
        return digest(["bias", self._prediction, self._by, self._truth, self._limit])

    def check(self, candidate: Candidate) -> Verdict:
        metrics = require("fairlearn.metrics", "bias")
        frame = table(candidate.value, self.name)
        columns = [self._prediction, self._truth or self._prediction]
        if lacking := absent(frame, *columns, self._by):
            return Verdict(False, lacking)
        if blank := int(frame[[*columns, self._by]].isna().any(axis=1).sum()):
            message = f"{blank} of {len(frame)} rows lack a group, prediction or truth"
            return Verdict(False, message, failed_rows=blank)
        groups = frame[self._by].astype(str).to_numpy()
        if len(set(groups)) < 2:
            return Verdict(False, f"{self._by} has fewer than two groups to compare")
        if any(frame[name].dtype.kind not in "biuf" for name in columns):
            raise GateError(f"The gate {self.name} compares numbers or booleans. Convert the predictions.")
        predicted, truth = (frame[name].to_numpy(dtype=float) for name in columns)
        measures = {"mean": metrics.mean_prediction}
        if self._truth:
            if not {*predicted, *truth} <= {0, 1}:
                raise GateError(f"With truth, the gate {self.name} needs columns of 0 and 1, or booleans.")
            measures = {
                "true positive rate": lambda real, said: said[real == 1].mean(),
                "false positive rate": lambda real, said: said[real == 0].mean(),
            }
        with muted("fairlearn"):
            found = metrics.MetricFrame(
                metrics=measures, y_true=truth, y_pred=predicted, sensitive_features=groups
            )
        differences = found.difference()
        worst = differences.idxmax()
        rule = f"the {worst} of {self._prediction} between the groups of {self._by} in {len(frame)} rows"
        if round(differences[worst], 12) <= self._limit:
            return Verdict(True, f"{rule} differs by no more than {self._limit}")
        message = f"{rule} differs by more than {self._limit}"
        if quotable(candidate):
            rates = found.by_group[worst]
            message += f": by {differences[worst]:.3g}, from {rates.idxmin()} to {rates.idxmax()}"
        return Verdict(False, message)
