"""Handing rows to one receiver, and what its failures cost."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import cast

from kfm_dagster.ledger import outbox
from kfm_dagster.ledger.outbox import LONGEST_WAIT, Breaker, Row
from kfm_dagster.ledger.session import Session
from kfm_dagster.model import clock, failpoints
from kfm_dagster.model.delivery import OutboxEntry
from kfm_dagster.model.errors import Outage, SinkNotReady, describe
from kfm_dagster.model.journal import Sealed
from kfm_dagster.model.records import Slot
from kfm_dagster.model.retries import Retry, aws_code, http_status, machine_fault, unreachable
from kfm_dagster.outbox import receipts
from kfm_dagster.outbox.mirror import MIRROR
from kfm_dagster.outbox.old_versions import OLD_VERSIONS
from kfm_dagster.outbox.receivers import PUBLIC_COPIES, Follower, Sink, Waits
from kfm_dagster.outbox.sinks.json_lines import JsonLinesSink
from kfm_dagster.store.store import Store

CATALOGUES = "catalogues"
IN_THE_STORE = (PUBLIC_COPIES, MIRROR, CATALOGUES, OLD_VERSIONS)
NEVER_GIVEN_UP = (*IN_THE_STORE, "openlineage")

BACKOFF = Retry(5, initial=0.5, maximum=LONGEST_WAIT)
# A breaker opens when this many different entries in a row have met a transient error.
TRIPS_AT = 5
_PAUSE = Retry(initial=10, maximum=LONGEST_WAIT)
# A transient error that took this many seconds to show is a sink that hangs.
_HANGS = 5.0


@dataclass(kw_only=True)
class Sender:
    """One receiver's share of one dispatch. `due` loses each slot that can go no further for now."""

    receiver: Sink | Follower
    store: Store
    retry: Retry
    breaker: Breaker
    due: set[Slot]
    deadline: float
    delivered: int = 0
    # When the call that is under way began.
    since: float | None = None
    abandoned: bool = False

    @property
    def active(self) -> bool:
        return bool(self.due) and not self.abandoned and time.monotonic() < self.deadline

    def send(self, session: Session, rows: Sequence[Row]) -> None:
        together = self._send_together(session, rows)
        taken = {row.slot: row for row in together}
        for row in () if together else rows:
            if row.status == "failed" or row.not_before > clock.now().timestamp():
                self.due.discard(row.slot)
            if self.active and row.slot in self.due and self._send(session, row):
                outbox.mark(session, [row], "dispatched", row.attempt + 1)
                self._succeeded(session, 1)
                taken[row.slot] = row
        for slot, row in taken.items():
            receipts.keep(self.store, self.receiver.name, slot, row.announcement().outbox_id)

    def _send_together(self, session: Session, rows: Sequence[Row]) -> Sequence[Row]:
        """Our own file takes new rows with one wait for the disk. After a failure each is sent alone."""
        rows, sink = [row for row in rows if row.slot in self.due], self.receiver
        fresh = all((row.status, row.attempt, row.not_before) == ("pending", 0, 0) for row in rows)
        if type(sink) is not JsonLinesSink or len(rows) < 2 or not (fresh and self.active):
            return []
        if self._try(lambda: sink._send_all([_as_sent(row) for row in rows]))[0]:
            return []
        outbox.mark(session, rows, "dispatched", 1)
        self._succeeded(session, len(rows))
        return rows

    def _send(self, session: Session, row: Row) -> bool:
        sink = cast(Sink, self.receiver)
        error, seconds = self._try(lambda: sink.send(_as_sent(row)))
        if error:
            self._failed(session, [row], error, seconds)
        return error is None

    def show(self, session: Session, rows: Sequence[Row], parse: Callable[[str], Sealed]) -> list[Row]:
        """Give the follower a batch, or if that fails each slot's part alone. Gives the rows it took."""
        rows = [row for row in rows if row.slot in self.due]
        if not rows or not self.active:
            return []
        follower = cast(Follower, self.receiver)
        error, seconds = self._try(
            lambda: follower.follow([parse(row.text) for row in rows], session, self.store)
        )
        if error is None:
            self._succeeded(session, len(rows))
            return rows
        parts = [list(part) for _, part in groupby(rows, lambda row: row.slot)]
        if len(parts) > 1:
            return [row for part in parts for row in self.show(session, part, parse)]
        if isinstance(error, Waits):
            # Such a follower's rows only name the slot, so the last stands for all.
            outbox.mark(session, rows[-1:], "waiting", 0, str(error))
            self._succeeded(session, 0)
            return rows[:-1]
        self._failed(session, rows, error, seconds)
        return []

    def abandon(self, session: Session) -> None:
        """Stop waiting. The call that is under way keeps its slot's lock, and records its own end."""
        self.abandoned = True
        if self.since is not None:
            self._trip(session, TimeoutError(), "The sink did not answer in time.")

    def _try(self, call: Callable[[], None]) -> tuple[BaseException | None, float]:
        failpoints.reached("outbox.before_send")
        self.since = began = time.monotonic()
        try:
            call()
        except (Exception, SystemExit) as error:
            return error, time.monotonic() - began
        finally:
            self.since = None
        failpoints.reached("outbox.after_send")
        return None, time.monotonic() - began

    def _succeeded(self, session: Session, count: int) -> None:
        self.delivered += count
        if self.breaker.failures and not self.abandoned:
            self._set(session, Breaker(self.receiver.name))

    def _failed(self, session: Session, rows: Sequence[Row], error: BaseException, seconds: float) -> None:
        self.due.discard(rows[0].slot)
        spent, cause, transient = rows[0].attempt, _cause(error), self._transient(error)
        # Such a fault says nothing of the entry, and lasts until someone mends it.
        machine = machine_fault(error) is not None or isinstance(error, SinkNotReady)
        if transient or machine:
            failures = self.breaker.failures + (spent == 0)
            if failures >= TRIPS_AT or seconds >= _HANGS or machine or unreachable(error):
                outbox.mark(session, rows, "pending", spent, cause)
                self._trip(session, error, cause)
                return
            self._set(session, Breaker(self.receiver.name, failures, 0.0, cause))
        if self.receiver.name in NEVER_GIVEN_UP or (transient and spent + 1 < self.retry.attempts):
            delay = (self.retry if transient else BACKOFF).delay(spent + 1, error)
            outbox.mark(session, rows, "pending", spent + 1, cause, clock.now().timestamp() + delay)
        else:
            outbox.mark(session, rows, "failed", spent + 1, cause)

    def _transient(self, error: BaseException) -> bool:
        try:
            return self.retry.transient(error)
        except Exception:
            # A user's classifier was written for their bodies' errors, and must not fail a run here.
            self.retry = BACKOFF
            return BACKOFF.transient(error)

    def _trip(self, session: Session, error: BaseException, cause: str) -> None:
        self.due.clear()
        failures = max(self.breaker.failures + 1, TRIPS_AT)
        until = clock.now().timestamp() + _PAUSE.delay(failures - TRIPS_AT + 1, error)
        self._set(session, Breaker(self.receiver.name, failures, until, cause))

    def _set(self, session: Session, breaker: Breaker) -> None:
        self.breaker = breaker
        outbox.set_breaker(session, breaker)


def _as_sent(row: Row) -> OutboxEntry:
    return replace(row.announcement(), attempt=row.attempt + 1, status="dispatched")


def _cause(error: BaseException) -> str:
    if isinstance(error, Outage):
        return error.problem
    if fault := machine_fault(error):
        return f"The sink cannot write: {fault}."
    if status := http_status(error):
        code = aws_code(error)
        return f"The sink answered HTTP {status}{f' ({code})' if code and not code.isdigit() else ''}."
    if unreachable(error):
        return f"The sink cannot be reached: {describe(error)}"
    if type(error).__module__ == "builtins" and isinstance(error, OSError) and isinstance(error.errno, int):
        # The system's own words, since the error's text may quote a path or more.
        return f"{type(error).__name__} was raised: {os.strerror(error.errno)}."
    return describe(error)
