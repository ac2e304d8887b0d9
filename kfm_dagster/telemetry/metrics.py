"""The instruments. Their labels are few and bounded: never a key, a partition or a run."""

from typing import Any

from kfm_dagster.model.attempt import Attempt
from kfm_dagster.model.errors import LockBusy, LockLost
from kfm_dagster.model.records import Outcome
from kfm_dagster.telemetry.budget import Standing
from kfm_dagster.telemetry.energy import Factors
from kfm_dagster.telemetry.rewrites import KINDS, Rewrite

# In milliseconds: OpenTelemetry's own, which end at 10 s, and then on to a day.
_BUCKETS = (
    *(0, 5, 10, 25, 50, 75, 100, 250, 500, 750, 1000, 2500, 5000, 7500, 10_000, 20_000, 30_000),
    *(60_000 * minutes for minutes in (1, 2, 5, 10, 20, 30, 60, 120, 240, 480, 1440)),
)
# By the last word of an instrument's name.
_UNITS = {"ms": "ms", "wh": "W.h", "g": "g"}


class Metrics:
    def __init__(self, meter: Any) -> None:
        self._meter = meter
        self._made: dict[str, Any] = {}

    def attempt(self, attempt: Attempt, error: BaseException | None) -> None:
        """Zeroes are added too, so that an alert can tell a healthy series from a missing one."""
        outcome, labels = attempt.outcome, {"pipeline": attempt.pipeline, "dataset": attempt.slot.dataset}
        hit = outcome.ok and not attempt.body_ran
        counts = {
            "kfm.retry_events": attempt.retries,
            "kfm.lock_failures": isinstance(error, LockBusy | LockLost),
            "kfm.idem_replays": outcome is Outcome.DUPLICATE,
            "kfm.validation_failures": outcome is Outcome.REJECTED,
            "kfm.rows_processed": (attempt.rows or 0) if attempt.body_ran else 0,
            "kfm.idempotency.hits": hit,
            "kfm.idempotency.misses": attempt.body_ran and outcome is not Outcome.REPLAYED,
            "kfm.idempotency.replays": outcome is Outcome.REPLAYED,
            "kfm.idempotency.divergences": outcome is Outcome.DIVERGED,
            "kfm.idempotency.saved_ms": attempt.saved_seconds * 1000,
            "kfm.lock.timeouts": isinstance(error, LockBusy),
            "kfm.lock.lost": isinstance(error, LockLost),
        }
        for name, count in counts.items():
            self._instrument("counter", name).add(round(count), labels)
        for kind in KINDS:
            self.rewrite(Rewrite(kind, attempt.slot.dataset), 0)
        latency = self._instrument("histogram", "kfm.latency_ms")
        latency.record(attempt.seconds * 1000, labels | {"outcome": outcome.value})

    def energy(self, attempt: Attempt, factors: Factors) -> None:
        labels = {"pipeline": attempt.pipeline, "dataset": attempt.slot.dataset}
        self._instrument("counter", "kfm.energy_wh").add(factors.energy_wh(attempt.cpu_seconds), labels)
        self._instrument("counter", "kfm.co2_g").add(factors.co2_g(attempt.cpu_seconds), labels)

    def rewrite(self, rewrite: Rewrite, count: int) -> None:
        labels = {"dataset": rewrite.dataset, "kind": rewrite.kind}
        self._instrument("counter", "kfm.lineage_rewrites").add(count, labels)

    def lock_wait(self, seconds: float) -> None:
        self._instrument("histogram", "kfm.lock.wait_ms").record(seconds * 1000)

    def standing(self, standing: Standing) -> None:
        pipeline = {"pipeline": standing.objectives.pipeline}
        for budget in standing.budgets:
            values = {
                "kfm.slo.target": budget.target,
                "kfm.slo.ratio": budget.ratio,
                "kfm.slo.events": budget.events,
                "kfm.slo.budget_remaining": budget.remaining,
                "kfm.slo.burn_rate": budget.burn_rate,
            }
            for name, value in values.items():
                if value is not None:
                    self._instrument("gauge", name).set(value, pipeline | {"objective": budget.name})
        if standing.p95_seconds is not None:
            self._instrument("gauge", "kfm.slo.p95_ms").set(standing.p95_seconds * 1000, pipeline)

    def _instrument(self, kind: str, name: str) -> Any:
        if name not in self._made:
            create = getattr(self._meter, f"create_{kind}")
            advice = {"explicit_bucket_boundaries_advisory": _BUCKETS} if kind == "histogram" else {}
            self._made[name] = create(name, unit=_UNITS.get(name.rpartition("_")[2], ""), **advice)
        return self._made[name]
