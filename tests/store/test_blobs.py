import os
import stat
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from botocore.exceptions import ClientError, EndpointConnectionError

from kfm_dagster.model.errors import StoreOutage, TransientError, UsageError
from kfm_dagster.store import s3 as s3_module
from kfm_dagster.store.aws import default_client
from kfm_dagster.store.local import LocalBlobs
from kfm_dagster.store.s3 import PART_SIZE, S3Blobs
from kfm_dagster.store.store import Store

SOON = datetime.now(UTC) + timedelta(days=1)


def test_a_key_is_written_once_unless_overwritten(store):
    blobs = store.public
    assert blobs.put("a/b", b"one")
    assert not blobs.put("a/b", b"two")
    assert blobs.read("a/b") == b"one"
    assert blobs.put("a/b", b"three", overwrite=True)
    with blobs.open("a/b") as file:
        assert (file.read(2), file.read()) == (b"th", b"ree")
    assert blobs.url("a/b").endswith("/public/a/b")
    assert not blobs.exists("a")


def test_an_absent_key_cannot_be_read_but_can_be_deleted(store):
    store.private.put("a/b", b"")
    for _ in range(2):
        store.private.delete("a/b")
    assert not store.private.exists("a/b")
    for read in (store.private.read, store.private.open):
        with pytest.raises(FileNotFoundError):
            read("a/b")


def test_a_listing_is_by_prefix_and_in_key_order(store):
    keys = ["a.x", "a/b/c", "a/d", "ab", "b"]
    for key in reversed(keys):
        store.public.put(key, key.encode())
    for prefix in ("", "a", "a/", "a/b", "none/"):
        found = [(blob.key, blob.size) for blob in store.public.list(prefix)]
        assert found == [(key, len(key)) for key in keys if key.startswith(prefix)]
    assert abs(next(store.public.list("b")).modified - datetime.now(UTC)) < timedelta(minutes=5)


def test_one_of_many_racing_writers_wins(store):
    store.private.exists("warm")
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda n: store.private.put("k/k", bytes([n])), range(8)))
    assert won.count(True) == 1
    assert store.private.read("k/k") == bytes([won.index(True)])


def test_a_large_file_is_written_once_and_leaves_nothing_behind(store, tmp_path):
    data = os.urandom(PART_SIZE + 5)
    (tmp_path / "large").write_bytes(data)
    assert store.public.put("large", tmp_path / "large")
    (tmp_path / "large").write_bytes(data[::-1])
    assert not store.public.put("large", tmp_path / "large")
    assert store.public.read("large") == data
    assert not list(store.temporaries(SOON))


@pytest.mark.parametrize("key", ["../x", "/x", "a//b", "a/./b", ""])
def test_a_key_cannot_leave_the_store(store, key):
    with pytest.raises(UsageError):
        store.public.put(key, b"")


def test_pruning_folders_never_fails_a_writer(tmp_path):
    blobs = LocalBlobs(tmp_path)

    def churn(name):
        for _ in range(60):
            assert blobs.put(f"a/b/c/{name}", b"")
            blobs.delete(f"a/b/c/{name}")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(churn, "wxyz"))
    assert not list(tmp_path.iterdir())


def test_strangers_have_no_right_to_private_files(tmp_path):
    store = Store(tmp_path.as_uri(), None, scratch=tmp_path / "scratch", s3_client=None)
    assert not list(tmp_path.iterdir())
    store.private.put("a", b"")
    assert not any((tmp_path / name).stat().st_mode & stat.S_IRWXO for name in ("private", "private/a"))


def test_a_left_over_file_is_unlisted_and_can_be_discarded(local):
    left = local.public.temporary()
    left.write_bytes(b"half")
    assert not list(local.public.list(""))
    assert not list(local.temporaries(datetime.now(UTC) - timedelta(hours=1)))
    (found,) = local.temporaries(SOON)
    local.discard(found)
    assert not left.exists()


def test_an_unfinished_upload_can_be_discarded(s3, bucket, tmp_path):
    store = Store(f"s3://{bucket}/kfm", None, scratch=tmp_path, s3_client=lambda: s3)
    for key in ("kfm/private/artifacts/half", "not-ours"):
        s3.create_multipart_upload(Bucket=bucket, Key=key)
    (found,) = store.temporaries(SOON)
    store.discard(found)
    assert [each["Key"] for each in s3.list_multipart_uploads(Bucket=bucket)["Uploads"]] == ["not-ours"]


def test_a_conflict_between_conditional_writes_is_tried_again_and_a_refusal_is_not(s3, bucket, monkeypatch):
    monkeypatch.setattr(s3_module, "_CONFLICT_WAITS", (0, 0))
    blobs, codes = S3Blobs(bucket, "", lambda: s3, "private"), []

    def interfere(**_):
        if codes:
            raise ClientError({"Error": {"Code": codes.pop()}}, "PutObject")

    s3.meta.events.register("before-call.s3.PutObject", interfere)
    codes += ["ConditionalRequestConflict"]
    assert blobs.put("a", b"")
    codes += ["ConditionalRequestConflict"] * 2
    with pytest.raises(TransientError):
        blobs.put("b", b"")
    codes += ["AccessDenied"]
    with pytest.raises(StoreOutage, match="AccessDenied"):
        blobs.put("b", b"")


def test_the_default_client_adds_no_tries_to_ours(s3, bucket, quick_retries):
    client, tries = default_client("s3"), []

    def fail(**_):
        tries.append(1)
        raise EndpointConnectionError(endpoint_url="loopback")

    client.meta.events.register("before-send", fail)
    with pytest.raises(StoreOutage, match="cannot be reached"):
        S3Blobs(bucket, "", lambda: client, "private").exists("a")
    assert len(tries) == 5


@pytest.mark.parametrize(
    ("store_url", "public_url"),
    [
        ("s", "s"),
        ("s", "s/private/x"),
        ("s", "other/../s/private"),
        ("s3://b/p", "s3://b"),
        ("s3://b/p/", "s3://b/p/private/x"),
        ("gs://b", None),
        ("s3://user:secret@b/p", None),
    ],
)
def test_an_unsafe_or_unknown_location_is_refused(store_url, public_url, tmp_path):
    with pytest.raises(UsageError) as refusal:
        Store(store_url, public_url, scratch=tmp_path, s3_client=None)
    assert "secret" not in str(refusal.value)


def test_the_public_half_can_live_elsewhere(tmp_path):
    store = Store("s3://b/p", "s3://b/p/private-not", scratch=tmp_path, s3_client=None)
    assert (store.private.url("k"), store.public.url("k")) == ("s3://b/p/private/k", "s3://b/p/private-not/k")
