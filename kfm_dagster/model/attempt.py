"""The record of one try at a slot. It is stored as JSON, so a field may be added but never renamed."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime

from kfm_dagster.model.labels import Protection
from kfm_dagster.model.reads import Read
from kfm_dagster.model.records import Outcome, Slot


@dataclass(frozen=True, slots=True, kw_only=True)
class Attempt:
    """One try at a slot, whatever came of it. Telemetry, objectives and the planner read these.

    `recipe_key` is the key before reads and result entered it, and `config` is as in a recipe. `validated`
    is None unless a gate really ran.
    `saved_seconds` is how long the body took that did not have to run.
    """

    id: str
    slot: Slot
    pipeline: str
    at: datetime
    outcome: Outcome
    reason: str
    run_id: str | None = None
    backfill: str | None = None
    key: str | None = None
    event_key: str | None = None
    event_id: str | None = None
    recipe_key: str | None = None
    config: Mapping[str, str] | None = None
    default_config: bool = False
    checksum: str | None = None
    protection: Protection = field(default_factory=Protection)
    changes: tuple[str, ...] = ()
    body_ran: bool = False
    validated: bool | None = None
    retries: int = 0
    rows: int | None = None
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    saved_seconds: float = 0.0
    # The body ended well, and gave nothing to publish.
    no_result: bool = False
    # It failed with an error whose text is not on record, since that may quote data.
    error_withheld: bool = False
    replay: bool = False
    # It failed only because its run was told to stop.
    terminated: bool = False
    # What a body read that gave no result.
    reads: tuple[Read, ...] = ()
