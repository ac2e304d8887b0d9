"""Announcements as SNS notifications."""

from typing import Any

from kfm_dagster.model.delivery import OutboxEntry
from kfm_dagster.model.text import to_text
from kfm_dagster.outbox.sinks.fifo import message_settings
from kfm_dagster.outbox.sinks.secret import Secret, reveal
from kfm_dagster.store.aws import default_client


class SnsSink:
    """Sends each announcement to a topic, standard or FIFO. `client` is boto3's, by default the usual one."""

    def __init__(self, topic_arn: Secret, *, client: Any = None, name: str = "sns") -> None:
        self._topic_arn, self._client, self.name = topic_arn, client, name

    def send(self, entry: OutboxEntry) -> None:
        topic = reveal(self._topic_arn, "The topic's ARN")
        self._client = self._client or default_client("sns")
        self._client.publish(TopicArn=topic, Message=to_text(entry), **message_settings(topic, entry))
