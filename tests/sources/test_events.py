import json

import pytest

from kfm_dagster.model.errors import BadEnvelope, SourceError
from kfm_dagster.model.labels import Label
from kfm_dagster.model.records import Envelope, Revision, Slot
from kfm_dagster.sources.events import EventSource
from kfm_dagster.sources.notifications import ObjectCreated, parse_message

SLOT = Slot("d")


def named(uri, version="v1", **fields):
    envelope = Envelope(dataset_id="d", version=version, source_uri=str(uri), **fields)
    return Revision(slot=SLOT, uri=str(uri), revision=version, envelope=envelope)


@pytest.mark.parametrize(
    "uri",
    [
        *("in/../x", "in-old/x", "s3://b/in-old/x", "s3://b2/in/x", "s3://b/in/../x", "ftp://h/in/x"),
        *("http://h/in/%2e%2e/x", "http://h/in/..%252fx", "http://h/in/..\\x", "http://h/in/..;/x"),
        *("http://h.test/in/x", "http://h@other/in/x", "http://h:81/in/x", "http://h/in/.\t./x"),
    ],
)
def test_no_uri_escapes_its_prefix(uri):
    source = EventSource(["in", "s3://b/in", "http://h/in/"])
    for good in ("in/x", "s3://b/in/x", "http://h:80/in/a%20b?year=1"):
        source.admit(named(good).envelope)
    with pytest.raises(BadEnvelope, match="source_uri"):
        source.admit(named(uri).envelope)


def test_a_link_made_after_admission_is_refused(tmp_path, stage):
    (file := tmp_path / "in/a b").parent.mkdir()
    file.write_bytes(b"data")
    (tmp_path / "private").write_bytes(b"private")
    source, revision = EventSource([file.parent]), named(file.as_uri())
    assert source.read(revision, stage, None)[1].data == b"data"
    file.unlink()
    file.symlink_to(tmp_path / "private")
    with pytest.raises(BadEnvelope, match="outside"):
        source.read(revision, stage, None)


def test_each_redirect_is_checked_before_it_is_followed(site, stage):
    for path, target in (("/in/a", "b"), ("/in/b", "/out"), ("/in/c", "d")):
        site.pages[path] = 302, {"Location": target}, b""
    site.pages["/in/d"] = 200, {}, b"data"
    source = EventSource([f"{site.url}/in/"])
    assert source.read(named(f"{site.url}/in/c"), stage, None)[1].data == b"data"
    with pytest.raises(BadEnvelope, match="redirect"):
        source.read(named(f"{site.url}/in/a"), stage, None)
    assert "/out" not in site.asked


def test_envelopes_conflict_until_one_is_outranked():
    source = EventSource(["in"])
    record = [named("in/a", "v9", event_id="one"), named("in/b", "v9", event_id="two"), named("out", "v11")]
    with pytest.raises(SourceError, match=r"one .* two .*kfm events withdraw"):
        source.choose(SLOT, record, ())
    repeats = [named("in/c", "v10"), named("in/c", "v10", care_label=Label.RESTRICTED)]
    assert source.choose(SLOT, record + repeats, ()) == repeats[1]


def test_published_notifications_are_understood(shared):
    def parsed(name):
        return parse_message(next((shared / "specs/events").glob(f"*/{name}.json")).read_text())

    for name in ("s3_sqs_payload", "s3Event", "s3SqsEvent", "s3EventBridge*ObjectCreatedEvent"):
        assert [type(each) for each in parsed(name)] == [ObjectCreated]
    for name in ("s3EventDeleteObject", "*ObjectDeletedEvent", "*ObjectExpiredEvent"):
        assert parsed(name) == []


def test_keys_are_decoded_once_and_envelopes_unwrapped():
    detail = {"bucket": {"name": "b"}, "object": {"key": "a+b%2B%2520"}}
    records = {"Records": [{"eventName": "ObjectCreated:Put", "s3": detail}]}
    assert parse_message(json.dumps(records)) == [ObjectCreated("s3://b/a b+%20")]
    envelope = json.dumps({"dataset_id": "d", "version": "v1", "source_uri": "a"})
    assert parse_message(json.dumps({"Type": "Notification", "Message": envelope})) == [named("a").envelope]
    assert parse_message('{"Event": "s3:TestEvent"}') == []


@pytest.mark.parametrize("body", ["", "junk", "1", "{}", "[]", '{"eventName": "ObjectCreated", "s3": 1}'])
def test_junk_is_refused(body):
    with pytest.raises(BadEnvelope):
        parse_message(body)
