"""What an orchestrator's page of a dataset shows: the gates' verdicts, and where the bytes are."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from kfm_dagster.engine.core import Engine
from kfm_dagster.ledger import attempts, history, outbox, verdicts
from kfm_dagster.model.attempt import Attempt
from kfm_dagster.model.errors import Outage
from kfm_dagster.model.records import Check, Operation, Publication, Slot
from kfm_dagster.outbox.public import public_key
from kfm_dagster.outbox.receivers import PUBLIC_COPIES


@dataclass(frozen=True, slots=True)
class Judged:
    """A gate's word on a slot. `head` is the checksum of the slot's head, which may be other bytes."""

    slot: Slot
    head: str | None
    check: Check


def judged(engine: Engine, dataset: str) -> list[Judged]:
    """Every failure that stands, and the latest passes. A result that waits speaks for its slot."""
    with engine.session() as session:
        states = verdicts.deciding(session, dataset)
    return [
        Judged(slot, state.artifact.checksum if state.artifact else None, check)
        for slot, state in states.items()
        for check in (state.undecided.checks if state.undecided else state.checks if state.head else ())
    ]


def head_operations(engine: Engine, slots: Iterable[Slot]) -> dict[Slot, Operation]:
    with engine.session() as session:
        return history.head_operations(session, slots)


def last_attempts(engine: Engine, dataset: str) -> dict[Slot, Attempt]:
    """Replays count too."""
    with engine.session() as session:
        return attempts.latest(session, dataset)


def absent_copies(engine: Engine, heads: Sequence[Publication]) -> dict[Slot, str]:
    """For each public head whose public copy cannot be found, a sentence that says why."""
    absent, cause, store = [], "", engine.store
    for head in heads:
        if head.public and head.artifact and not engine.branch:
            try:
                if cause or not store.public.exists(public_key(head.slot, head.artifact, store)):
                    absent.append(head.slot)
            except Outage as error:
                # Each further question would wait as long.
                cause = error.problem
                absent.append(head.slot)
            except OSError:
                absent.append(head.slot)
    owed = _owed(engine, absent) if absent else {}
    return {slot: _why_absent(owed.get(slot), cause) for slot in absent}


def _owed(engine: Engine, slots: Collection[Slot]) -> dict[Slot, str]:
    """The slots whose copies wait in the outbox, each with its last error if it has had one."""
    with suppress(Outage), engine.session() as session:
        pages = outbox.undelivered(session, [PUBLIC_COPIES], slots)
        return {row.slot: row.last_error or "" for row in reversed([row for page in pages for row in page])}
    return dict.fromkeys(slots, "")


def _why_absent(last_error: str | None, cause: str) -> str:
    if last_error is not None:
        parts = ["The public copy is pending.", last_error or cause, "See: kfm outbox list"]
    elif cause:
        parts = ["The public copy cannot be confirmed.", cause, "Check with: kfm doctor"]
    else:
        parts = ["The public copy is missing. Make it again with: kfm verify --repair"]
    return " ".join(filter(None, parts))
