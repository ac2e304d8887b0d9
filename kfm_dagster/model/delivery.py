"""What the outbox delivers."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

# Only a promotion is ever `waiting`, so no announcement has that status.
Status = Literal["pending", "dispatched", "failed", "waiting"]


@dataclass(frozen=True, slots=True, kw_only=True)
class OutboxEntry:
    """An announcement. It may arrive more than once, always with the same `outbox_id`."""

    outbox_id: str
    event_name: str
    pipeline_id: str
    dataset_id: str = ""
    partition: str | None = None
    idempotency_key: str | None
    event_key: str | None
    payload: Mapping[str, Any]
    attempt: int = 0
    status: Status = "pending"
    last_error: str | None = None
    timestamp: datetime


@dataclass(frozen=True, slots=True)
class Delivery:
    """What one journal entry owes one receiver: an announcement, or with none, the entry itself."""

    sink: str
    message: OutboxEntry | None = None
