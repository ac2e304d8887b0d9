"""Moving an SQS queue's messages into the ledger."""

import time
from collections import Counter
from collections.abc import Sequence

from kfm_dagster.engine.admin import intake
from kfm_dagster.engine.admin.reception import Reception
from kfm_dagster.engine.core import Engine
from kfm_dagster.model.errors import BadEnvelope
from kfm_dagster.model.records import Revision
from kfm_dagster.model.text import to_text
from kfm_dagster.outbox.sinks.secret import Secret, reveal
from kfm_dagster.sources.notifications import ObjectCreated, parse_message
from kfm_dagster.store.aws import default_client, region_of


def consume(engine: Engine, reception: Reception, queue: Secret, seconds: float) -> Counter[str]:
    """Until the queue is empty or the time is up. Gives a count of what became of the messages."""
    url = reveal(queue, "The sensors' queue_url")
    client = default_client("sqs", region_of(url))
    deadline, counts = time.monotonic() + seconds, Counter[str]()
    while time.monotonic() < deadline:
        # Without a wait, SQS asks only some of its servers.
        messages = client.receive_message(QueueUrl=url, MaxNumberOfMessages=10, WaitTimeSeconds=1).get(
            "Messages"
        )
        if not messages:
            break
        counts += _record(engine, reception, [each["Body"] for each in messages])
        entries = [
            {"Id": str(at), "ReceiptHandle": each["ReceiptHandle"]} for at, each in enumerate(messages)
        ]
        # One that is not deleted comes again, as a duplicate.
        failed = client.delete_message_batch(QueueUrl=url, Entries=entries).get("Failed", ())
        counts += Counter({"not deleted": len(failed)})
    return counts


def _record(engine: Engine, reception: Reception, bodies: Sequence[str]) -> Counter[str]:
    admitted: list[intake.Admitted] = []
    seen: list[Revision] = []
    refused: list[tuple[str, str]] = []
    for body in bodies:
        try:
            announced = parse_message(body)
        except BadEnvelope as error:
            refused.append((body, str(error)))
            continue
        for each in announced:
            if isinstance(each, ObjectCreated):
                seen += reception.revisions(each.uri)
                continue
            try:
                admitted.append(reception.admit(each))
            except BadEnvelope as error:
                # Unwrapped, so that `kfm events submit` takes it once the cause is mended.
                refused.append((to_text(each), str(error)))
    receipts = intake.receive(engine, admitted, seen, refused)
    statuses = Counter[str](each.status for each in receipts)
    return statuses + Counter({"objects seen": len(seen), "set aside": len(refused)})
