"""Whether new work may be done, and how often it is tried."""

import os

from kfm_dagster.engine.turn import Turn
from kfm_dagster.model.errors import Frozen, Refused
from kfm_dagster.model.records import Slot
from kfm_dagster.model.retries import Retry
from kfm_dagster.model.state import SlotState

KILL_SWITCH = "KFM_KILL_SWITCH_ETL"


def freeze(controls: SlotState, dataset: str) -> str | None:
    """Why the dataset is frozen and how to lift that, or None."""
    # An unknown value stops work: whoever set it meant something by it.
    if os.environ.get(KILL_SWITCH, "").strip().lower() not in ("", "0", "false", "no", "off"):
        return f"{KILL_SWITCH} is set. Unset it to go on"
    for decision in controls.decisions("freeze", None, dataset):
        command = Slot(dataset).command("unfreeze") if decision.subject else "kfm unfreeze"
        return f"{decision.who} froze it ({decision.reason}). To go on: {command} --reason REASON"
    return None


def admit(turn: Turn, controls: SlotState) -> None:
    """Asked before the body, and again inside the commit."""
    if cause := freeze(controls, turn.slot.dataset):
        raise Frozen(f"{turn.slot} is frozen, and its published version is untouched: {cause}")


def refuse_purged(slot: Slot, controls: SlotState, checksum: str) -> None:
    for decision in controls.decisions("purge", checksum):
        raise Refused(
            f"{slot} would bring back {checksum}, which {decision.who} purged ({decision.reason}). "
            "Change the source or the code, or allow these bytes again: "
            f"{slot.command('purge')} --checksum {checksum} --lift --reason REASON"
        )


def retry_policy(turn: Turn, *, retried_outside: bool) -> Retry:
    explicit = turn.definition.retry or turn.engine.retry
    if retried_outside or (turn.protection.guarded and not explicit):
        return Retry(1)
    return explicit or Retry()
