import hashlib
import hmac
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta

import boto3
import dagster as dg
import pytest
from moto.server import ThreadedMotoServer

import kfm_dagster as kfm
from kfm_dagster.engine.core import Engine
from kfm_dagster.model import clock
from kfm_dagster.model.errors import Refused, UsageError
from kfm_dagster.model.text import to_text
from kfm_dagster.store.aws import region_of
from tests.outbox.sending import ENTRY, holding_back, numbered, publish, rows, serving


def ids_in(path):
    return [json.loads(line).get("outbox_id") for line in path.read_text().splitlines()]


def test_writers_that_share_a_file_keep_their_lines_whole(tmp_path):
    path = tmp_path / "new" / "events.jsonl"
    entries = [replace(each, payload={"long": "x" * 50_000}) for each in numbered(24)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda entry: kfm.JsonLinesSink(path).send(entry), entries))
    assert sorted(ids_in(path)) == sorted(each.outbox_id for each in entries)


@pytest.mark.parametrize("kept", [3, 40, 9000])
def test_a_line_torn_by_a_kill_is_removed(tmp_path, kept):
    path = tmp_path / "events.jsonl"
    path.write_text(to_text(ENTRY) + "\n" + to_text(replace(ENTRY, payload={"long": "x" * 10_000}))[:kept])
    kfm.JsonLinesSink(path).send(replace(ENTRY, outbox_id="next"))
    assert ids_in(path) == ["id-1", "next"]


def test_somebody_elses_last_line_is_kept(tmp_path):
    path = tmp_path / "events.jsonl"
    path.write_text('{"theirs": 1}')
    kfm.JsonLinesSink(path).send(ENTRY)
    assert ids_in(path) == [None, "id-1"]


def test_a_webhook_request_is_signed_and_can_be_verified(monkeypatch):
    seen = []

    def answer(request, body):
        seen.append((body, dict(request.headers)))
        return 204, {}, b""

    with serving(answer) as url:
        sink = kfm.WebhookSink(url, secret=dg.EnvVar("HOOK_SECRET"))
        with pytest.raises(UsageError, match="secret is not set"):
            sink.send(ENTRY)
        monkeypatch.setenv("HOOK_SECRET", "hush")
        sink.send(ENTRY)
    ((body, headers),) = seen
    parts = dict(each.split("=") for each in headers["KFM-Signature"].split(","))
    assert parts["v1"] == hmac.new(b"hush", f"{parts['t']}.".encode() + body, hashlib.sha256).hexdigest()
    assert headers["Idempotency-Key"] == "id-1"
    assert kfm.WebhookSink.verify(body, headers, secret="hush") == replace(
        ENTRY, attempt=1, status="dispatched"
    )
    for bad in [(body + b" ", headers, "hush"), (body, {}, "hush"), (body, headers, "other")]:
        with pytest.raises(Refused, match="missing or wrong"):
            kfm.WebhookSink.verify(*bad[:2], secret=bad[2])
    late = clock.now() + timedelta(minutes=6)
    monkeypatch.setattr(clock, "now", lambda: late)
    with pytest.raises(Refused, match="five minutes"):
        kfm.WebhookSink.verify(body, headers, secret="hush")


@pytest.mark.parametrize(
    ("status", "ends"), [(400, "failed"), (307, "failed"), (429, "pending"), (503, "pending")]
)
def test_a_webhooks_status_decides_and_is_all_that_is_recorded(tmp_path, status, ends):
    paths = []

    def answer(request, _):
        paths.append(request.path)
        return status, {"Location": "/elsewhere", "Retry-After": 120}, b"hush"

    with serving(answer) as url:
        sink = kfm.WebhookSink(f"{url}/hush", secret="hush")
        engine = Engine(home=tmp_path, sinks=[sink])
        publish(holding_back(engine), 1)
        engine.deliver(seconds=None)
    (row,) = rows(engine, "webhook")
    assert (paths, row.status, row.attempt) == (["/hush"], ends, 1)
    assert f"HTTP {status}" in row.last_error
    assert "hush" not in row.last_error + repr(sink)
    assert (row.not_before > clock.now().timestamp() + 60) == (ends == "pending")


def test_a_webhook_that_has_gone_spends_no_attempt(tmp_path):
    with serving(None) as url:
        engine = Engine(home=tmp_path, sinks=[kfm.WebhookSink(url, secret="hush")])
    publish(holding_back(engine), 1)
    engine.deliver(seconds=None)
    (row,) = rows(engine, "webhook")
    assert (row.status, row.attempt) == ("pending", 0)
    assert "cannot be reached" in row.last_error


@pytest.fixture(scope="module")
def moto():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.mark.parametrize("fifo", [False, True])
@pytest.mark.parametrize("service", ["sqs", "sns"])
def test_queues_and_topics_get_each_slot_as_a_group(moto, monkeypatch, service, fifo):
    monkeypatch.setenv("AWS_ENDPOINT_URL", moto)
    sqs, name = boto3.client("sqs"), service + ".fifo" * fifo
    queue = sqs.create_queue(QueueName=name, Attributes={"FifoQueue": "true"} if fifo else {})["QueueUrl"]
    sink = kfm.SqsSink(queue)
    if service == "sns":
        sns = boto3.client("sns")
        topic = sns.create_topic(Name=name, Attributes={"FifoTopic": "true"} if fifo else {})["TopicArn"]
        arn = sqs.get_queue_attributes(QueueUrl=queue, AttributeNames=["QueueArn"])["Attributes"]["QueueArn"]
        sns.subscribe(TopicArn=topic, Protocol="sqs", Endpoint=arn, Attributes={"RawMessageDelivery": "true"})
        sink = kfm.SnsSink(topic)
    first, second, third = numbered(3)
    for entry in (first, first, second, replace(third, partition="é " * 100)):
        sink.send(entry)

    got = sqs.receive_message(QueueUrl=queue, MaxNumberOfMessages=10, AttributeNames=["All"])["Messages"]
    ids = [json.loads(each["Body"])["outbox_id"] for each in got]
    assert ids == ["id-0"] * (not fifo) + ["id-0", "id-1", "id-2"]
    if fifo:
        one, same, other = (each["Attributes"]["MessageGroupId"] for each in got)
        assert one == same != other
        assert len(other) <= 128


@pytest.mark.parametrize("service", ["sqs", "sns"])
def test_a_queue_or_topic_is_found_in_its_own_region_and_gets_only_characters_that_it_takes(
    moto, monkeypatch, service
):
    monkeypatch.setenv("AWS_ENDPOINT_URL", moto)
    sqs, sns = (boto3.client(name, region_name="eu-west-1") for name in ("sqs", "sns"))
    queue = sqs.create_queue(QueueName=service)["QueueUrl"]
    # Requests go to the endpoint, which is moto's. The URL only names the queue.
    sink = kfm.SqsSink("https://sqs.eu-west-1.amazonaws.com/123456789012/sqs")
    if service == "sns":
        topic, arn = sns.create_topic(Name="far")["TopicArn"], "arn:aws:sqs:eu-west-1:123456789012:sns"
        sns.subscribe(TopicArn=topic, Protocol="sqs", Endpoint=arn, Attributes={"RawMessageDelivery": "true"})
        sink = kfm.SnsSink(topic)
    payload = {"odd": "\uffff\ufffe\x01\\\uffff é \U0001f32a"}
    sink.send(replace(ENTRY, event_name="odd\uffff", payload=payload))

    [message] = sqs.receive_message(QueueUrl=queue, MessageAttributeNames=["All"])["Messages"]
    assert json.loads(message["Body"])["payload"] == payload
    sent = message["Body"] + message["MessageAttributes"]["event_name"]["StringValue"]
    assert not set(sent) & {"\uffff", "\ufffe", "\x01"}


@pytest.mark.parametrize(
    ("target", "region"),
    [
        ("https://sqs.cn-north-1.amazonaws.com.cn/1/q", "cn-north-1"),
        ("https://sqs-fips.us-gov-west-1.amazonaws.com/1/q", "us-gov-west-1"),
        ("https://vpce-0a-b1.sqs.ap-southeast-2.vpce.amazonaws.com/1/q", "ap-southeast-2"),
        ("https://eu-west-2.queue.amazonaws.com/1/q", "eu-west-2"),
        ("https://queue.amazonaws.com/1/q", "us-east-1"),
        ("arn:aws-us-gov:sns:us-gov-east-1:1:topic", "us-gov-east-1"),
        ("http://127.0.0.1:9324/1/sqs.eu-west-1.fifo", None),
    ],
)
def test_the_region_is_read_from_every_form_of_address(target, region):
    assert region_of(target) == region


@pytest.mark.parametrize("code", ["KMS.ThrottlingException", "KmsThrottled", "KMSThrottling"])
def test_kms_throttling_leaves_an_entry_pending(tmp_path, monkeypatch, code):
    with serving(lambda *_: (400, {}, json.dumps({"__type": code}).encode())) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        engine = Engine(home=tmp_path, sinks=[kfm.SqsSink(f"{url}/1/q")])
        publish(holding_back(engine), 1)
        engine.deliver(seconds=None)
    (row,) = rows(engine, "sqs")
    assert (row.status, row.last_error) == ("pending", f"The sink answered HTTP 400 ({code}).")


def test_a_webhooks_retry_has_the_body_of_the_first_try(tmp_path, monkeypatch):
    seen = []

    def answer(request, body):
        seen.append((request.headers["Idempotency-Key"], body, request.headers["KFM-Attempt"]))
        return 503 if len(seen) == 1 else 204 if seen[0][:2] == seen[-1][:2] else 422, {}, b""

    with serving(answer) as url:
        engine = Engine(home=tmp_path, sinks=[kfm.WebhookSink(url, secret="hush")])
        publish(holding_back(engine), 1)
        engine.deliver(seconds=None)
        later = clock.now() + timedelta(minutes=1)
        monkeypatch.setattr(clock, "now", lambda: later)
        engine.deliver(seconds=None)
    assert [row.status for row in rows(engine, "webhook")] == ["dispatched"]
    assert [attempt for _, _, attempt in seen] == ["1", "2"]
