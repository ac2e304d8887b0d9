"""A gate that requires an explanation for each of a model's predictions."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from decimal import Decimal
from numbers import Real
from typing import Any

from kfm_dagster.gates.base import GateError, absent, gate_name, table
from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.gate import Candidate
from kfm_dagster.model.keys import digest
from kfm_dagster.model.records import Verdict

# A difference below this share of the prediction comes from binary fractions, as in 0.1 + 0.2.
_ROUNDING = 1e-14


class Interpretability:
    """Rejects a table unless each row's `attributions` and `base` add up to its `prediction`.

    `attributions` names columns of numbers, or one column of mappings or lists. `base` is a column or a
    number. `tolerance` is in the prediction's own units.
    """

    def __init__(
        self,
        prediction: str,
        *,
        attributions: str | Sequence[str],
        base: str | float = 0.0,
        tolerance: float = 1e-4,
        name: str = "interpretability",
    ) -> None:
        given = [attributions] if isinstance(attributions, str) else attributions
        parts = list(given) if hasattr(given, "__iter__") and not isinstance(given, Mapping) else []
        if not parts or not all(isinstance(each, str) for each in (prediction, *parts)):
            raise UsageError("Interpretability takes the names of a prediction and of its attributions.")
        if not isinstance(base, str) and not math.isfinite(_number(base)):
            raise UsageError("Interpretability's base is the name of a column, or a finite number.")
        if not 0 <= _number(tolerance) < math.inf:
            raise UsageError("Interpretability's tolerance is a finite number, 0 or more.")
        self.name = gate_name(name)
        self._prediction, self._parts, self._tolerance = prediction, sorted(parts), float(tolerance)
        self._base = base if isinstance(base, str) else float(base)
        self._columns = [prediction, *parts, *([base] if isinstance(base, str) else [])]
        if len(set(self._columns)) < len(self._columns):
            raise UsageError("Interpretability names a column twice. Give each of them one part in the sum.")

    def fingerprint(self) -> str:
        return digest(["interpretability", self._prediction, self._parts, self._base, self._tolerance])

    def check(self, candidate: Candidate) -> Verdict:
        import numpy as np

        frame = table(candidate.value, self.name)
        if not len(frame):
            return Verdict(False, "the table has no rows to check")
        if lacking := absent(frame, *self._columns):
            return Verdict(False, lacking)
        if any(frame[name].ndim > 1 for name in self._columns):
            raise GateError(f"The gate {self.name} finds two columns under one name. Rename one.")
        predicted = _floats(frame[self._prediction], _number)
        base = _floats(frame[self._base], _number) if isinstance(self._base, str) else self._base
        with np.errstate(all="ignore"):
            explained, lost = _sum(_floats(frame[name], _total) for name in self._parts)
            close = abs(explained + base - predicted + lost) <= self._tolerance + _ROUNDING * abs(predicted)
        rule = f"add up to {self._prediction} within {self._tolerance:g}"
        faults = {
            f"have no finite number in {self._prediction}": ~np.isfinite(predicted),
            "have an explanation that is missing, empty or not all finite numbers": ~np.isfinite(explained),
            f"have no finite number in {self._base}": ~np.isfinite(base),
            f"have attributions that do not {rule}": ~close,
        }
        # A row counts under its first fault.
        failed, said = np.zeros(len(frame), bool), []
        for fault, rows in faults.items():
            if count := int((rows & ~failed).sum()):
                said.append(f"{count} of {len(frame)} rows {fault}")
            failed |= rows
        if said:
            return Verdict(False, "; ".join(said), failed_rows=int(failed.sum()))
        return Verdict(True, f"the attributions of {len(frame)} rows {rule}")


def _sum(columns: Iterable[Any]) -> tuple[Any, Any]:
    """Each row's sum, and what rounding left out of it, as when large parts cancel around a small one."""
    total = lost = 0.0
    for column in columns:
        before, total = total, total + column
        added = total - before
        lost = lost + (before - (total - added)) + (column - added)
    return total, lost


def _floats(column: Any, of_cell: Callable[[Any], float]) -> Any:
    """NaN stands for whatever is no number."""
    import numpy as np

    if column.dtype.kind in "iuf":
        return column.to_numpy(dtype=float, na_value=math.nan)
    return np.fromiter(map(of_cell, column.tolist()), float, len(column))


def _number(value: Any) -> float:
    try:
        return float(value) if isinstance(value, Real | Decimal) else math.nan
    except (OverflowError, ValueError):
        return math.nan


def _total(cell: Any) -> float:
    """The sum of one row's attributions in one column."""
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    try:
        match cell:
            case {} if cell:
                return math.fsum(cell.values())
            # Arrow and Polars each give a map as a list of its entries.
            case [tuple((str() | int(), _)), *_]:
                return math.fsum(value for _, value in cell)
            case [{"key": _, "value": _}, *_]:
                return math.fsum(each["value"] for each in cell)
            case [_, *_]:
                return math.fsum(cell)
    except (TypeError, ValueError, OverflowError, LookupError):
        return math.nan
    return _number(cell)
