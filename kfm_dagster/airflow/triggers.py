"""The Airflow commands that run some partitions of a DAG.

A template cannot be read backwards. So a date or a parameter is guessed from the partition, and counts only
if the template gives that partition back.
"""

import json
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from types import SimpleNamespace
from typing import Any

import pendulum
from airflow.sdk import DAG
from airflow.sdk.execution_time import macros

from kfm_dagster.model import clock
from kfm_dagster.model.commands import verbatim
from kfm_dagster.model.names import listed

_MOST_RUNS = 3
_DATE = re.compile(r"(\d{4})(?:\D?(\d\d)(?:\D?(\d\d)(?:\D?(\d\d))?)?)?")
_UNITS = ("years", "months", "days", "hours")


@dataclass(frozen=True, slots=True)
class Trigger:
    """How a DAG is asked for runs. `template` is the partition of its tasks, if that differs between runs."""

    dag: DAG
    template: str | None = None
    branch: str = ""

    def command(self, partitions: Sequence[str], conf: Mapping[str, Any]) -> str:
        """Where no command is known, it is a phrase that reads well after "run"."""
        if self.template is None:
            return self._trigger(conf, None)
        periods = [self._period(each) for each in partitions]
        known = [each for each in periods if each]
        # A backfill would leave its conf on the runs that are there, for whoever clears them later.
        plain = not (conf or self.branch)
        if plain and known and known == periods and all(map(self._is_scheduled, {min(known), max(known)})):
            first, last = min(known)[0].isoformat(), max(known)[1].isoformat()
            span = ["--from-date", first, "--to-date", last, "--reprocess-behavior", "completed"]
            return verbatim(shlex.join(["airflow", "backfill", "create", "--dag-id", self.dag.dag_id, *span]))
        commands = [self._one_run(each, conf) for each in partitions[:_MOST_RUNS]]
        if not commands or not all(commands):
            which = f" for {verbatim(listed(partitions))}" if partitions else ""
            how = f"with the conf {json.dumps(conf)}" if conf else "or clear its tasks there"
            if self.branch:
                return f"KFM_BRANCH={shlex.quote(self.branch)} airflow dags test {self.dag.dag_id}{which}"
            return f"the DAG {self.dag.dag_id} in Airflow{which}, {how}"
        rest = partitions[_MOST_RUNS:]
        return " && ".join(commands) + (f", and the same for {verbatim(listed(rest))}" if rest else "")

    @property
    def _timetable(self) -> Any:
        # Every task imports this module, and seldom needs the scheduler's.
        from airflow.serialization.encoders import coerce_to_core_timetable

        return coerce_to_core_timetable(self.dag.timetable)

    def _is_scheduled(self, period: tuple[datetime, datetime]) -> bool:
        """Whether the DAG's schedule has a run in the period, for a backfill to make."""
        from airflow.timetables.base import TimeRestriction

        timetable = self._timetable
        within = TimeRestriction(pendulum.instance(period[0]), pendulum.instance(period[1]), catchup=True)
        return timetable.periodic and bool(
            timetable.next_dagrun_info(last_automated_data_interval=None, restriction=within)
        )

    def _one_run(self, partition: str, conf: Mapping[str, Any]) -> str:
        for name, value in self._parameters(partition):
            if self._gives(partition, clock.now(), {name: value}):
                return self._trigger({name: value, **conf}, None)
        if period := self._period(partition):
            # A DAG has one run for each logical date, so a new run needs a moment of its own.
            moment = period[0] + timedelta(seconds=int(clock.now().timestamp()) % 3599 + 1)
            if self._gives(partition, moment, {}):
                return self._trigger(conf, moment)
        return ""

    def _trigger(self, conf: Mapping[str, Any], moment: datetime | None) -> str:
        """The tasks of a DAG with a schedule may count on a logical date, and a new run has none unasked."""
        if moment is None and self._timetable.periodic:
            moment = clock.now().replace(microsecond=0)
        when, given = [moment.isoformat()] if moment else [], ["--conf", json.dumps(conf)] if conf else []
        if self.branch:
            # The scheduler's workers are in production. Only a run in this shell is on the branch.
            run = shlex.join(["airflow", "dags", "test", self.dag.dag_id, *when, *given])
            return verbatim(f"KFM_BRANCH={shlex.quote(self.branch)} {run}")
        dated = ["--logical-date", *when] if when else []
        return verbatim(shlex.join(["airflow", "dags", "trigger", self.dag.dag_id, *dated, *given]))

    def _parameters(self, partition: str) -> Iterator[tuple[str, object]]:
        """Those that the template names. A number goes in as one, if the default is one."""
        defaults = self.dag.params.dump()
        for match in re.finditer(r"""(?:params|conf)(?:\.get\(|\.|\[)['"]?(\w+)""", self.template or ""):
            number = isinstance(defaults.get(match[1]), int) and partition.isdecimal()
            yield match[1], int(partition) if number else partition

    def _period(self, partition: str) -> tuple[datetime, datetime] | None:
        """The first and last logical date that give the partition. A run may work on the period before it."""
        if any(self._parameters(partition)) or not (match := _DATE.search(partition)):
            return None
        parts = [int(each) for each in match.groups() if each]
        unit, (year, month, day, hour) = _UNITS[len(parts) - 1], [*parts, *(1, 1, 0)[len(parts) - 1 :]]
        with suppress(ValueError, OverflowError):
            start = pendulum.datetime(year, month, day, hour)
            for later in (0, 1):
                first, last = start.add(**{unit: later}), start.add(**{unit: later + 1}).subtract(seconds=1)
                if self._gives(partition, first, {}):
                    return first, last if self._gives(partition, last, {}) else first
        return None

    def _gives(self, partition: str, moment: datetime, conf: Mapping[str, Any]) -> bool:
        date = pendulum.instance(moment)
        context = {
            "logical_date": date,
            "data_interval_start": date,
            "ds": date.strftime("%Y-%m-%d"),
            "ds_nodash": date.strftime("%Y%m%d"),
            "ts": date.isoformat(),
            "ts_nodash": date.strftime("%Y%m%dT%H%M%S"),
            "macros": macros,
            "params": {**self.dag.params.dump(), **conf},
            "dag_run": SimpleNamespace(conf=conf, logical_date=date),
        }
        # A template may name anything that a run has, and fail in any way without it.
        with suppress(Exception):
            return (
                str(self.dag.get_template_env().from_string(self.template or "").render(context)) == partition
            )
        return False
