"""Announcements as SQS messages and SNS notifications."""

import json
import re
from typing import Any

from kfm_dagster.model.delivery import OutboxEntry
from kfm_dagster.model.keys import sha256
from kfm_dagster.model.text import to_text
from kfm_dagster.outbox.sinks.secret import Secret, reveal
from kfm_dagster.store.aws import default_client, region_of

# What XML cannot hold, which both services refuse.
_REFUSED = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


class SqsSink:
    """Sends each announcement to a queue, standard or FIFO. `client` is boto3's, by default the usual one."""

    def __init__(self, queue_url: Secret, *, client: Any = None, name: str = "sqs") -> None:
        self._queue_url, self._client, self.name = queue_url, client, name

    def send(self, entry: OutboxEntry) -> None:
        queue = reveal(self._queue_url, "The queue's URL")
        self._client = self._client or default_client("sqs", region_of(queue))
        self._client.send_message(
            QueueUrl=queue, MessageBody=_escaped(to_text(entry)), **_message_settings(queue, entry)
        )


class SnsSink:
    """Sends each announcement to a topic, standard or FIFO. `client` is boto3's, by default the usual one."""

    def __init__(self, topic_arn: Secret, *, client: Any = None, name: str = "sns") -> None:
        self._topic_arn, self._client, self.name = topic_arn, client, name

    def send(self, entry: OutboxEntry) -> None:
        topic = reveal(self._topic_arn, "The topic's ARN")
        self._client = self._client or default_client("sns", region_of(topic))
        self._client.publish(
            TopicArn=topic, Message=_escaped(to_text(entry)), **_message_settings(topic, entry)
        )


def _escaped(text: str) -> str:
    """With JSON's own escapes, so that a message is read back the same."""
    return _REFUSED.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def _message_settings(target: str, entry: OutboxEntry) -> dict[str, Any]:
    """An attribute to filter on, and for a FIFO queue or topic, one group for each slot."""
    settings: dict[str, Any] = {
        "MessageAttributes": {"event_name": {"DataType": "String", "StringValue": _escaped(entry.event_name)}}
    }
    if target.endswith(".fifo"):
        # A slot's own name may be too long for a group, or have characters that AWS refuses.
        settings["MessageGroupId"] = sha256(json.dumps([entry.dataset_id, entry.partition]))
        settings["MessageDeduplicationId"] = entry.outbox_id
    return settings
