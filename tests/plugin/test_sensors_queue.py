import json
import random
import uuid
from collections import Counter
from types import SimpleNamespace

import boto3
import dagster as dg
import pytest
from moto.server import ThreadedMotoServer

import kfm_dagster as kfm
from kfm_dagster.ledger import dead_letters, revisions
from kfm_dagster.model.errors import LedgerError, UsageError
from kfm_dagster.store.aws import default_client
from tests.plugin.ticks import Watch

KEYED = {
    "partitions_def": dg.DynamicPartitionsDefinition(name="keys"),
    "backfill_policy": dg.BackfillPolicy.single_run(),
}
WRAPPERS = (
    lambda message: message,
    lambda message: {"Type": "Notification", "Message": json.dumps(message)},
    lambda message: {"detail-type": "KFM", "detail": message},
)


@pytest.fixture(scope="module")
def moto():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield "http://{}:{}".format(*server.get_host_and_port())
    server.stop()


@pytest.fixture
def queue(moto, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", moto)
    return boto3.resource("sqs").create_queue(
        QueueName=uuid.uuid4().hex, Attributes={"VisibilityTimeout": "0"}
    )


def send(queue, messages):
    bodies = [each if isinstance(each, str) else json.dumps(each) for each in messages]
    for start in range(0, len(bodies), 10):
        batch = bodies[start : start + 10]
        queue.send_messages(Entries=[{"Id": str(at), "MessageBody": body} for at, body in enumerate(batch)])


def left_in(queue):
    queue.reload()
    return sum(int(queue.attributes[f"ApproximateNumberOfMessages{state}"]) for state in ("", "NotVisible"))


def envelope(key, version):
    return {
        "dataset_id": "raw",
        "partition": key,
        "version": f"v{version}",
        "source_uri": f"in/{key}{version}",
    }


def listener(lab, queue, source=None):
    @kfm.asset(source=source or kfm.EventSource(["in"]), **KEYED)
    def raw(step: kfm.Step):
        return step.source.read_text()

    return Watch(lab, [raw], queue_url=queue.url)


def on_record(lab):
    with lab.engine.session() as session:
        return revisions.of_dataset(session, None), dead_letters.messages(session)


def test_a_thousand_shuffled_messages_end_in_the_right_heads_and_no_key_runs_twice(lab, queue, monkeypatch):
    # Each tick would wait a second on the empty queue, and moto has no other server to ask.
    client = default_client("sqs")
    client.meta.events.register(
        "provide-client-params.sqs.ReceiveMessage", lambda params, **_: params.update(WaitTimeSeconds=0)
    )
    monkeypatch.setattr("kfm_dagster.plugin.sensing.queue.default_client", lambda *_: client)
    shuffler, keys, versions = random.Random(4), "abcdefghij", range(1, 13)
    distinct = [envelope(key, version) for key in keys for version in versions]
    for each in distinct:
        lab.write(each["source_uri"], each["source_uri"])
    good = [shuffler.choice(WRAPPERS)(each) for each in distinct + shuffler.choices(distinct, k=780)]
    junk = [
        each
        for n in range(25)
        for each in (f"junk {n}", {"n": n}, envelope("a", 99 + n) | {"source_uri": "out"}, envelope("", n))
    ]
    messages = shuffler.sample(good + junk, 1000)

    watch = listener(lab, queue)
    for start in range(0, 1000, 50):
        send(queue, messages[start : start + 50])
        while left_in(queue):
            watch.tick("queue")
        watch.step()

    assert watch.settle() == []
    assert [lab.io.load("raw", key) for key in keys] == [f"in/{key}12" for key in keys]
    bodies = Counter(each.key for key in keys for each in lab.journal("raw", key) if each.kind == "began")
    assert len(bodies) > len(keys)
    assert set(bodies.values()) == {1}
    received, aside = on_record(lab)
    assert (len(received), sum(each.duplicates for each in received), len(aside)) == (120, 780, 100)


def test_a_message_stays_in_the_queue_until_the_ledger_has_it(lab, queue, monkeypatch):
    def full_disk(*_):
        raise LedgerError("The disk is full.")

    watch = listener(lab, queue)
    send(queue, [envelope("a", 1), "junk"])
    with monkeypatch.context() as broken:
        broken.setattr(dead_letters, "add", full_disk)
        with pytest.raises(LedgerError):
            watch.tick("queue")
    assert (left_in(queue), on_record(lab)) == (2, ([], []))
    watch.tick("queue")
    assert (left_in(queue), watch.last.skip_message) == (0, "1 received, 1 set aside")


def test_a_message_whose_deletion_fails_comes_back_as_a_duplicate(lab, queue, monkeypatch):
    client, spoiled = default_client("sqs"), []

    def spoil_one(params, **_):
        if not spoiled:
            spoiled.append(True)
            params["Entries"][0]["ReceiptHandle"] = "expired"

    client.meta.events.register("provide-client-params.sqs.DeleteMessageBatch", spoil_one)
    monkeypatch.setattr("kfm_dagster.plugin.sensing.queue.default_client", lambda *_: client)
    watch = listener(lab, queue)
    send(queue, [envelope("a", 1), envelope("b", 1)])
    watch.tick("queue")
    assert (left_in(queue), watch.last.skip_message) == (0, "2 received, 1 not deleted, 1 duplicate")


def test_a_refused_envelope_is_kept_fit_to_submit_and_its_neighbour_is_taken(lab, queue):
    stray = envelope("a", 1) | {"dataset_id": "later"}
    send(queue, [[stray, envelope("b", 1)]])
    listener(lab, queue).tick("queue")
    received, (aside,) = on_record(lab)
    assert [each.revision.uri for each in received] == ["in/b1"]
    assert json.loads(aside.body).items() >= stray.items()
    assert "there is no dataset 'later'" in aside.reason


def test_s3_notifications_of_each_kind_put_the_objects_that_fit_on_record(lab, queue):
    def detail(key):
        return {"bucket": {"name": "drop"}, "object": {"key": key}}

    def raw(key):
        return {"Records": [{"eventName": "ObjectCreated:Put", "s3": detail(key)}]}

    bridged = {"source": "aws.s3", "detail-type": "Object Created", "detail": detail("c_3.csv")}
    send(
        queue,
        [raw("a+b_1.csv"), WRAPPERS[1](raw("b_2.csv")), bridged, raw("x.txt"), {"Event": "s3:TestEvent"}],
    )
    listener(lab, queue, kfm.Source("s3://drop/{partition}_{revision}.csv")).tick("queue")
    seen, aside = on_record(lab)
    found = sorted((each.revision.slot.partition, each.revision.revision) for each in seen)
    assert (found, aside, left_in(queue)) == ([("a b", "1"), ("b", "2"), ("c", "3")], [], 0)


def test_a_queue_url_may_be_a_variable_and_name_another_region(lab, queue, monkeypatch):
    far = boto3.resource("sqs", region_name="eu-west-1").create_queue(QueueName="far")
    send(far, [envelope("a", 1)])
    watch = listener(lab, SimpleNamespace(url=dg.EnvVar("QUEUE")))
    with pytest.raises(UsageError, match="queue_url is not set"):
        watch.tick("queue")
    # Requests go to the endpoint, which is moto's. The URL only names the queue.
    monkeypatch.setenv("QUEUE", "https://sqs.eu-west-1.amazonaws.com/123456789012/far")
    watch.tick("queue")
    assert (left_in(far), watch.last.skip_message) == (0, "1 received")


def test_an_envelope_with_too_long_a_partition_is_set_aside(each_lab, queue):
    send(queue, [envelope("a", 1) | {"partition": "k" * 3000}, envelope("a", 1)])
    watch = listener(each_lab, queue)
    watch.tick("queue")
    assert (left_in(queue), watch.last.skip_message) == (0, "1 received, 1 set aside")
