"""A gate that holds a table which differs too much from the one it would replace."""

from collections.abc import Iterator, Sequence
from typing import Any

from kfm_dagster.gates.base import GateError, absent, gate_name, table
from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.gate import Candidate
from kfm_dagster.model.keys import digest
from kfm_dagster.model.records import Verdict

# A shift in a distribution counts only if chance would give it less often than this.
SIGNIFICANCE = 0.01
# Text with more distinct values than this is names or identifiers, which have no distribution to keep.
MAX_CATEGORIES = 50


class Drift:
    """Holds a result for approval if its columns, types, size, nulls or distributions moved too far.

    `rows` limits the relative change in row count, `nulls` the change in a column's share of nulls, and
    `distribution` the distance between old and new values, from 0 to 1. `columns` narrows the last two.
    """

    def __init__(
        self,
        *,
        rows: float = 0.25,
        nulls: float = 0.1,
        distribution: float = 0.25,
        columns: Sequence[str] | None = None,
        name: str = "drift",
    ) -> None:
        if not (rows >= 0 and 0 <= nulls <= 1 and 0 <= distribution <= 1):
            raise UsageError("Drift's limits are shares: rows from 0 up, nulls and distribution from 0 to 1.")
        self.name = gate_name(name)
        self._rows, self._nulls, self._distribution = rows, nulls, distribution
        self._columns = [columns] if isinstance(columns, str) else columns

    def fingerprint(self) -> str:
        return digest(["drift", self._rows, self._nulls, self._distribution, self._columns])

    def check(self, candidate: Candidate) -> Verdict:
        from kfm_dagster.store.codecs import table_library
        from kfm_dagster.store.tables import as_pandas, collected

        value, baseline = collected(candidate.value), collected(candidate.baseline)
        new = table(value, self.name)
        if baseline is None:
            return Verdict(True, "there is no earlier version to compare with")
        if not table_library(baseline) and as_pandas(baseline) is None:
            return Verdict(False, "the published version is not a table", "hold")
        old = table(baseline, self.name)
        if (lacking := absent(new, *self._columns or ())) and absent(old, *self._columns or ()):
            raise GateError(f"The gate {self.name} cannot compare: {lacking}. Check its columns.")
        if table_library(value) in ("polars", "pyarrow"):
            old, new = _alike(old, new), _alike(new, old)
        if changes := list(self._changes(old, new)):
            return Verdict(False, "; ".join(changes), "hold")
        return Verdict(True, f"{len(new)} rows are close to the {len(old)} published")

    def _changes(self, old: Any, new: Any) -> Iterator[str]:
        yield from (f"the column {name} is gone" for name in old.columns if name not in new.columns)
        yield from (f"the column {name} is new" for name in new.columns if name not in old.columns)
        if abs(len(new) - len(old)) > self._rows * len(old):
            yield f"the row count went from {len(old)} to {len(new)}"
        for name in new.columns.intersection(old.columns):
            before, after = old[name], new[name]
            if str(before.dtype) != str(after.dtype):
                yield f"the type of {name} went from {before.dtype} to {after.dtype}"
            elif len(old) and len(new) and (self._columns is None or name in self._columns):
                shares = before.isna().mean(), after.isna().mean()
                if abs(shares[0] - shares[1]) > self._nulls:
                    yield f"the share of nulls in {name} went from {shares[0]:.0%} to {shares[1]:.0%}"
                distance, chance = _distance(before.dropna(), after.dropna())
                if distance > self._distribution and chance < SIGNIFICANCE:
                    yield f"the distribution of {name} moved by {distance:.2f} (limit {self._distribution})"


def _alike(frame: Any, other: Any) -> Any:
    """In Polars and Arrow, a column of whole numbers keeps its type when it gains or loses its nulls."""
    wanted = {
        name: kind
        for name, kind in other.dtypes.items()
        if name in frame and kind.kind in "iu" and getattr(kind, "numpy_dtype", "") == frame[name].dtype.name
    }
    return frame.astype(wanted)


def _distance(before: Any, after: Any) -> tuple[float, float]:
    """How far apart two samples lie, and how likely that is by chance."""
    import pandas as pd
    from scipy import stats

    if before.empty or after.empty:
        return 0.0, 1.0
    both = pd.concat([before, after], ignore_index=True)
    kind = pd.api.types.infer_dtype(both)
    if both.dtype.kind in "iufmM" or kind in ("date", "decimal"):
        ranks = both.rank().to_numpy(dtype=float)
        result = stats.ks_2samp(ranks[: len(before)], ranks[len(before) :], method="asymp")
        return result.statistic, result.pvalue
    if kind not in ("string", "boolean", "categorical") or before.nunique() > MAX_CATEGORIES:
        return 0.0, 1.0
    counts = pd.crosstab(both.astype(str), both.index < len(before))
    return (counts / counts.sum()).diff(axis=1).abs().sum().sum() / 2, stats.chi2_contingency(counts).pvalue
