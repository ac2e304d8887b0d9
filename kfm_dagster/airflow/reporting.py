"""What a task writes in Airflow's log, and the error with which it fails."""

import re
from collections.abc import Callable
from typing import Any

from airflow.sdk.exceptions import AirflowException, AirflowFailException, AirflowSkipException

from kfm_dagster.engine import errors
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.definition import Definition
from kfm_dagster.engine.queries import pages
from kfm_dagster.engine.work import Result
from kfm_dagster.model.commands import as_called
from kfm_dagster.model.errors import KfmError, Outage, TransientError, is_quotable


class Log:
    """`worded` names Airflow's commands in a message."""

    def __init__(self, operator: Any, worded: Callable[[str], str] = str) -> None:
        self._log, self._file, self._worded = operator.log, operator.dag.fileloc, worded

    def info(self, message: str) -> None:
        self._log.info("%s", self._shown(message))

    def warn(self, message: str) -> None:
        self._log.warning("%s", self._shown(message))

    def _shown(self, message: str) -> str:
        verbs = set(re.findall(r"kfm (\w+)", message)) - {"command", "task"}
        return as_called(self._worded(message), ["-f", self._file], verbs)

    def success(self, engine: Engine, result: Result) -> None:
        attempt = result.attempt
        where = f" on the branch {engine.branch}" if engine.branch else ""
        self.info(f"{attempt.slot}: {attempt.outcome.value}{where}. {attempt.reason}")
        for check in (each for each in result.checks if not each.verdict.passed):
            self.warn(
                f"{attempt.slot}: the gate {check.gate} did not pass. See: {attempt.slot.command('why')}"
            )
        for why in pages.absent_copies(engine, [result.head] if result.head else []).values():
            self.warn(f"{attempt.slot}: published in the private store. {why}")

    def failure(self, definition: Definition, result: Result) -> Exception:
        """A body's own error is raised as it is, unless the data is protected."""
        attempt, error = result.attempt, result.error
        if attempt.no_result:
            return AirflowSkipException(f"{attempt.slot}: {attempt.reason}")
        if error and not is_quotable(error) and errors.are_private(definition, attempt.protection):
            kind = AirflowFailException if isinstance(error, AirflowFailException) else AirflowException
            return kind(self._shown(errors.withheld(attempt.slot, error)))
        if error and not isinstance(error, KfmError):
            return error
        reason = errors.reason(result)
        named = reason.startswith(f"{attempt.slot} ")
        return self.refusal(error, reason if named else f"{attempt.slot}: {attempt.outcome.value}. {reason}")

    def refusal(self, error: Exception | None, message: str = "") -> Exception:
        """Airflow tries again only what may pass by itself."""
        kind = AirflowException if isinstance(error, TransientError | Outage) else AirflowFailException
        return kind(self._shown(message or str(error)))
