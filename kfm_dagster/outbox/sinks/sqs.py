"""Announcements as SQS messages."""

from typing import Any

from kfm_dagster.model.delivery import OutboxEntry
from kfm_dagster.model.text import to_text
from kfm_dagster.outbox.sinks.fifo import message_settings
from kfm_dagster.outbox.sinks.secret import Secret, reveal
from kfm_dagster.store.aws import default_client


class SqsSink:
    """Sends each announcement to a queue, standard or FIFO. `client` is boto3's, by default the usual one."""

    def __init__(self, queue_url: Secret, *, client: Any = None, name: str = "sqs") -> None:
        self._queue_url, self._client, self.name = queue_url, client, name

    def send(self, entry: OutboxEntry) -> None:
        queue = reveal(self._queue_url, "The queue's URL")
        self._client = self._client or default_client("sqs")
        self._client.send_message(
            QueueUrl=queue, MessageBody=to_text(entry), **message_settings(queue, entry)
        )
