"""MinIO behind a proxy that throttles and cuts requests, and buckets that keep versions."""

import os
import uuid
from collections import Counter

import pytest

import kfm_dagster as kfm
from kfm_dagster.engine.admin.decisions import Asked
from kfm_dagster.engine.admin.purge import purge
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.maintenance.drain import drain, retry
from kfm_dagster.model import failpoints
from kfm_dagster.model.errors import KfmError, StoreOutage, TransientError
from kfm_dagster.model.records import Slot
from kfm_dagster.store.aws import default_client, pages
from kfm_dagster.store.s3 import PART_SIZE, S3Blobs
from tests.lab import Lab
from tests.outbox.sending import Recorder, publish, rows
from tests.proxies import DENIED, HALF_REPLY, KMS_THROTTLED, LOST_REPLY, SLOW_DOWN, S3Proxy

LARGE = os.urandom(PART_SIZE + 5)


@pytest.fixture
def proxy(s3, minio, monkeypatch, quick_retries):
    with S3Proxy(minio) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        yield proxy


@pytest.fixture
def blobs(proxy, bucket):
    client = default_client("s3")
    return S3Blobs(bucket, "", lambda: client, "private")


def test_every_request_of_a_sensitive_step_may_be_throttled_and_the_body_runs_once(
    proxy, s3, bucket, tmp_path
):
    tries = Counter()

    def every_other(request):
        tries[request.method, request.path] += 1
        if tries[request.method, request.path] % 2:
            # The reply to a HEAD has no body for a code, and needs no key.
            return KMS_THROTTLED if request.method == "PUT" else SLOW_DOWN

    @kfm.asset(
        source=kfm.Source(f"s3://{bucket}/in/v{{revision}}"),
        governance=kfm.Governance(care_label="sensitive", license="CC0-1.0", steward="Tests"),
    )
    def secret(step: kfm.Step):
        "Synthetic."
        return step.source.read_text()

    s3.put_object(Bucket=bucket, Key="in/v1", Body=b"one")
    proxy.fault, lab = every_other, Lab(tmp_path, store_url=f"s3://{bucket}/kfm")
    assert [lab.run(secret).outcomes["secret"] for _ in range(2)] == ["published", "duplicate"]
    assert lab.io.load("secret") == "one"
    assert [each.kind for each in lab.journal("secret")] == ["began", "settled"]
    assert rows(lab.engine, None, ["pending", "failed"]) == []
    assert {request.method for request, _ in proxy.injected} == {"GET", "HEAD", "PUT"}


def test_throttling_that_lasts_ends_in_its_own_error(proxy, blobs):
    proxy.fault = lambda _: SLOW_DOWN
    with pytest.raises(StoreOutage, match="SlowDown"):
        blobs.read("a")
    assert len(proxy.seen) == 5


@pytest.mark.parametrize("fault", [SLOW_DOWN, LOST_REPLY])
def test_only_the_part_that_failed_is_sent_again(proxy, blobs, fault):
    proxy.once(fault, lambda request: "partNumber=2" in request.path)
    assert blobs.put("a", LARGE)
    sent = Counter(each.path.partition("partNumber=")[2][:1] for each in proxy.seen if each.method == "PUT")
    assert sent == {"1": 1, "2": 2}
    assert blobs.read("a") == LARGE


@pytest.mark.parametrize("data", [b"small", LARGE], ids=["whole", "in parts"])
def test_a_write_whose_reply_is_lost_knows_whether_it_won(proxy, blobs, data):
    for wins in (True, False):
        proxy.once(LOST_REPLY, lambda request: "if-none-match" in request.headers)
        assert blobs.put("a", data) is wins
    assert len(proxy.injected) == 2


def test_a_download_goes_on_where_it_was_cut_but_never_in_another_object(proxy, blobs):
    blobs.put("a", data := LARGE[:100_000])
    proxy.once(HALF_REPLY)
    with blobs.open("a") as file:
        assert b"".join(iter(lambda: file.read(30_000), b"")) == data
    assert proxy.seen[-1].headers["range"] != "bytes=0-"

    proxy.once(HALF_REPLY)
    with blobs.open("a") as file:
        file.read(30_000)
        blobs.put("a", data[::-1], overwrite=True)
        with pytest.raises(TransientError, match="changed while it was read"):
            file.read()


def test_a_listing_asks_again_for_only_the_page_that_failed(proxy, blobs, bucket):
    for key in "abc":
        blobs.put(key, b"")
    proxy.once(SLOW_DOWN, lambda request: "continuation-token" in request.path)
    listed = pages(default_client("s3").list_objects_v2, Bucket=bucket, MaxKeys=1)
    assert [each["Key"] for page in listed for each in page.get("Contents", ())] == list("abc")
    asked = Counter(each.path for each in proxy.seen if each.method == "GET")
    assert list(asked.values())[:3] == [1, 2, 1]


@pytest.mark.parametrize("setting", ["when_supported", "when_required"])
def test_checksums_are_sent_as_the_aws_setting_says(proxy, bucket, monkeypatch, setting):
    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", setting)
    client = default_client("s3")
    blobs = S3Blobs(bucket, "", lambda: client, "private")
    assert blobs.put("small", b"1")
    assert blobs.put("large.csv", LARGE)
    names = {name for each in proxy.seen for name in each.headers}
    assert any("checksum" in name for name in names) == (setting == "when_supported")
    assert ("content-md5" in names) == (setting == "when_required")
    assert client.head_object(Bucket=bucket, Key="large.csv")["ContentType"] == "text/csv"


def test_public_files_have_their_media_types(s3, bucket, tmp_path):
    import pandas as pd

    engine = Engine(home=tmp_path, store_url=f"s3://{bucket}")
    (tmp_path / "a.csv.gz").write_bytes(b"packed")
    for value in (pd.DataFrame({"n": [1]}), tmp_path / "a.csv.gz"):
        publish(engine, value, label="public")
    heads = {
        each.key: s3.head_object(Bucket=bucket, Key=f"public/{each.key}")
        for each in engine.store.public.list("")
    }
    assert {key.rpartition(".")[2]: head["ContentType"] for key, head in heads.items()} == {
        "parquet": "application/vnd.apache.parquet",
        "gz": "application/gzip",
        "json": "application/json",
        "ttl": "text/turtle",
    }


@pytest.fixture
def versioned(s3):
    """A bucket with Object Lock, which always keeps versions."""
    name = f"bucket-{uuid.uuid4().hex}"
    s3.create_bucket(Bucket=name, ObjectLockEnabledForBucket=True)
    return name


def versions(s3, bucket, holding):
    found = s3.list_object_versions(Bucket=bucket).get("Versions", ())
    return [{"Key": each["Key"], "VersionId": each["VersionId"]} for each in found if holding in each["Key"]]


def published(tmp_path, bucket):
    """An engine with a public head, and the digits of its checksum."""
    engine = Engine(home=tmp_path, store_url=f"s3://{bucket}", sinks=[Recorder()])
    return engine, publish(engine, {"site": 1}, label="public").artifact.checksum.partition(":")[2]


def erase(engine, digits):
    purge(engine, Slot("storms"), [f"blake3:{digits}"], {}, Asked("tests", "Consent was withdrawn."))


def test_a_purge_erases_every_version_of_the_bytes_and_of_no_others(s3, versioned, tmp_path):
    engine, digits = published(tmp_path, versioned)
    other = publish(engine, {"site": 2}, dataset="other").artifact.checksum.partition(":")[2]
    engine.store.erase(f"blake3:{other}")
    assert len(versions(s3, versioned, digits)) == 2
    erase(engine, digits)
    assert versions(s3, versioned, digits) == versions(s3, versioned, "public/") == []
    assert len(versions(s3, versioned, other)) == 1


def test_a_stricter_label_leaves_no_version_in_public_even_if_the_catalogue_is_late(
    proxy, s3, versioned, tmp_path
):
    engine, digits = published(tmp_path, versioned)
    proxy.fault = lambda request: DENIED if request.method == "DELETE" and "stac/" in request.path else None
    publish(engine, {"site": 1}, label="restricted")
    proxy.fault = lambda _: None
    retry(engine, None, heads=False)
    assert drain(engine).pending == 0
    assert versions(s3, versioned, "public/") == []
    assert len(versions(s3, versioned, digits)) == 1


def test_the_outbox_erases_the_versions_that_a_killed_purge_left(s3, versioned, tmp_path, monkeypatch):
    def die(point):
        if point == "purge.committed":
            raise KeyboardInterrupt

    engine, digits = published(tmp_path, versioned)
    monkeypatch.setattr(failpoints, "observers", [die])
    with pytest.raises(KeyboardInterrupt):
        erase(engine, digits)
    assert drain(engine).pending == 0
    assert versions(s3, versioned, digits) == []


def test_a_legal_hold_fails_the_purge_by_name_and_holds_up_no_withdrawal(s3, versioned, tmp_path):
    engine, digits = published(tmp_path, versioned)
    [held] = versions(s3, versioned, f"artifacts/{digits[:2]}/{digits}")
    s3.put_object_legal_hold(Bucket=versioned, **held, LegalHold={"Status": "ON"})
    with pytest.raises(KfmError, match=r"on record, but old versions may remain.*legal hold"):
        erase(engine, digits)
    assert versions(s3, versioned, digits) == [held]
    assert engine.sinks[0].taken == [(None, 1), (None, 2)]
    assert {row.sink for row in rows(engine, None, ["pending", "failed"])} == {"old_versions"}

    s3.put_object_legal_hold(Bucket=versioned, **held, LegalHold={"Status": "OFF"})
    retry(engine, None, heads=False)
    assert (drain(engine).pending, versions(s3, versioned, digits)) == (0, [])


def test_only_a_versioned_bucket_needs_the_right_to_list_versions(proxy, bucket, versioned, tmp_path):
    proxy.fault = lambda request: DENIED if "?versions" in request.path else None
    engine, digits = published(tmp_path / "plain", bucket)
    erase(engine, digits)
    assert drain(engine).pending == 0
    with pytest.raises(KfmError, match="s3:ListBucketVersions"):
        erase(*published(tmp_path / "versioned", versioned))
