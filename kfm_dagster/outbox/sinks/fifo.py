"""What SQS and SNS take alike."""

import json
from typing import Any

from kfm_dagster.model.delivery import OutboxEntry
from kfm_dagster.model.keys import sha256


def message_settings(target: str, entry: OutboxEntry) -> dict[str, Any]:
    """An attribute to filter on, and for a FIFO queue or topic, one group for each slot."""
    settings: dict[str, Any] = {
        "MessageAttributes": {"event_name": {"DataType": "String", "StringValue": entry.event_name}}
    }
    if target.endswith(".fifo"):
        # A slot's own name may be too long for a group, or have characters that AWS refuses.
        settings["MessageGroupId"] = sha256(json.dumps([entry.dataset_id, entry.partition]))
        settings["MessageDeduplicationId"] = entry.outbox_id
    return settings
