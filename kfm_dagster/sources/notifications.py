"""The bodies of queue messages. They are only parsed: no URL in them is requested."""

from dataclasses import dataclass
from itertools import islice
from typing import Any
from urllib.parse import unquote_plus

from kfm_dagster.model.envelopes import json_documents, parse_envelope
from kfm_dagster.model.errors import BadEnvelope
from kfm_dagster.model.records import Envelope

# What SQS itself allows.
MAX_MESSAGE = 1 << 20
MAX_WRAPPERS = 6


@dataclass(frozen=True, slots=True)
class ObjectCreated:
    """S3 says that it has written the object at `uri`."""

    uri: str


def parse_message(body: str) -> list[Envelope | ObjectCreated]:
    """What a message announces. Test events and deletions announce nothing."""
    if len(body) > MAX_MESSAGE:
        raise BadEnvelope(f"The message is larger than {MAX_MESSAGE >> 20} MiB.")
    return _unwrapped(_parsed(body), 0)


def _parsed(text: str) -> Any:
    documents = [document for _, document in islice(json_documents(text.removeprefix("\ufeff")), 2)]
    if len(documents) != 1:
        raise BadEnvelope("A message must be one JSON value.")
    return documents[0]


def _unwrapped(message: Any, depth: int) -> list[Envelope | ObjectCreated]:
    if depth > MAX_WRAPPERS:
        raise BadEnvelope(f"The message is wrapped more than {MAX_WRAPPERS} times.")
    match message:
        case {"dataset_id": _} | {"source_uri": _}:
            return [parse_envelope(message)]
        case {"Records": [*items]} | [*items] if items:
            return [found for item in items for found in _unwrapped(item, depth + 1)]
        case (
            {"Type": "Notification", "Message": str(inner)}
            | {"Sns": {"Message": str(inner)}}
            | {"eventSource": "aws:sqs", "body": str(inner)}
        ):
            return _unwrapped(_parsed(inner), depth + 1)
        case {"Type": "SubscriptionConfirmation"}:
            raise BadEnvelope("The message asks to confirm an SNS subscription. Confirm it in AWS.")
        case {"Event": "s3:TestEvent"}:
            return []
        case {"eventName": str(name), "s3": detail}:
            return [_created(detail)] if name.removeprefix("s3:").startswith("ObjectCreated") else []
        case {"source": "aws.s3", "detail-type": name, "detail": detail}:
            return [_created(detail)] if name == "Object Created" else []
        case {"detail-type": _, "detail": detail}:
            return [parse_envelope(detail)]
    raise BadEnvelope("The message is neither an S3 notification nor an envelope with a dataset_id.")


def _created(detail: Any) -> ObjectCreated:
    match detail:
        case {"bucket": {"name": str(bucket)}, "object": {"key": str(key)}} if bucket and key:
            uri = f"s3://{bucket}/{unquote_plus(key, errors='surrogateescape')}"
            if "/" not in bucket and not any(each == "\0" or "\ud800" <= each <= "\udfff" for each in uri):
                return ObjectCreated(uri)
    raise BadEnvelope("The S3 notification has no usable bucket.name and object.key.")
