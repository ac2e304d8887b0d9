"""A gate for gaps and repeats in a series."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from kfm_dagster.gates.base import GateError, absent, gate_name, table
from kfm_dagster.model.errors import UsageError
from kfm_dagster.model.gate import Candidate
from kfm_dagster.model.keys import digest
from kfm_dagster.model.records import Verdict


class Continuity:
    """Checks that `column` advances by `every`, within each group of `by`. Row order does not matter.

    `every` is a pandas frequency such as "D" or "MS", a timedelta, or a whole number for a column of numbers.
    """

    def __init__(
        self,
        column: str,
        *,
        every: str | timedelta | int,
        by: str | Sequence[str] = (),
        name: str = "continuity",
    ) -> None:
        if not isinstance(every, str | timedelta | int) or not every:
            raise UsageError('Continuity\'s every is a frequency such as "D", a timedelta or a whole number.')
        self.name = gate_name(name)
        self._column = column
        self._every = every
        self._by = [by] if isinstance(by, str) else list(by or ())

    def fingerprint(self) -> str:
        return digest(["continuity", self._column, self._every, self._by])

    def check(self, candidate: Candidate) -> Verdict:
        frame = table(candidate.value, self.name)
        if lacking := absent(frame, self._column, *self._by):
            return Verdict(False, lacking)
        if frame.empty:
            return Verdict(False, "the table has no rows to check")
        frame = frame.reset_index(drop=True)
        times, step = self._series(frame[self._column])
        ordered = times.dropna().sort_values()
        groups = [frame[name] for name in self._by]
        before = ordered.groupby(groups, dropna=False, observed=True).shift() if groups else ordered.shift()
        before = before.dropna()
        now, due = ordered[before.index], before + step
        counts = {
            "follow a gap": (now > due).sum(),
            "are repeats": (now == before).sum(),
            "come too soon": ((now > before) & (now < due)).sum(),
            "are null or unreadable": times.isna().sum(),
        }
        rule = f"{self._column} every {self._every}"
        if failed := int(sum(counts.values())):
            detail = ", ".join(f"{count} {what}" for what, count in counts.items() if count)
            return Verdict(False, f"{failed} of {len(frame)} rows fail {rule}: {detail}", failed_rows=failed)
        return Verdict(True, f"{len(frame)} rows have {rule}")

    def _series(self, column: Any) -> tuple[Any, Any]:
        import pandas as pd

        if isinstance(self._every, int) != pd.api.types.is_numeric_dtype(column):
            raise GateError(
                f"every={self._every!r} does not suit {self._column}. "
                "Use a whole number for numbers, and a frequency or timedelta for times."
            )
        if isinstance(self._every, int):
            return column, self._every
        try:
            step = pd.tseries.frequencies.to_offset(self._every)
        except ValueError:
            raise GateError(f'{self._every!r} is not a pandas frequency. Try "h", "D" or "MS".') from None
        if not pd.api.types.is_datetime64_any_dtype(column):
            column = pd.to_datetime(column, format="ISO8601", errors="coerce", utc=True)
        return column, step
