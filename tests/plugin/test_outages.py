"""Postgres and MinIO go away, and a lock is taken: what steps, commands and pages say."""

import errno
import os
import socket
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from urllib.parse import urlsplit

import dagster as dg
import pandas as pd
import pytest

import kfm_dagster as kfm
from kfm_dagster.engine import lifecycle
from kfm_dagster.engine.maintenance.drain import drain
from kfm_dagster.ledger import session
from kfm_dagster.model import failpoints
from kfm_dagster.model.errors import Outage, StoreOutage
from kfm_dagster.plugin import internals
from tests import servers
from tests.cli import shell
from tests.lab import SILENT, Lab
from tests.plugin.pages import Pages
from tests.plugin.test_pages import GREEN, RANGES, drop, follower, reader
from tests.proxies import DENIED, HOST, S3Proxy, TcpProxy

PUBLIC = kfm.Governance(care_label="public", license="CC0-1.0", steward="Tests")
RAW = ("botocore.", "urllib3.", "psycopg2.", "sqlalchemy.", "a-password")


class Line(TcpProxy):
    """A server's port, which refuses connections while it is down."""

    def take_down(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()

    def bring_up(self):
        self._listener = socket.create_server((HOST, self.port))
        self.__enter__()

    @contextmanager
    def down(self):
        self.take_down()
        yield
        self.bring_up()


@pytest.fixture(autouse=True)
def no_waits(quick_retries, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(lifecycle, "_STARTS", replace(lifecycle._STARTS, initial=0))


@pytest.fixture
def store(minio, bucket, monkeypatch):
    with Line(urlsplit(minio).port) as line:
        monkeypatch.setenv("AWS_ENDPOINT_URL", line.url(minio))
        monkeypatch.setenv("KFM_STORE_URL", f"s3://{bucket}/kfm")
        yield line


@pytest.fixture
def ledger(postgres, monkeypatch):
    with Line(postgres.port) as line:
        monkeypatch.setenv("KFM_LEDGER_URL", line.url(postgres.database()).replace("kfm@", "kfm:a-password@"))
        yield line


def run(lab, *assets, span=None, target=None, **options):
    """A run that asks the ledger nothing afterwards. Gives its id, its failure and its whole log."""
    result = dg.materialize(
        assets,
        instance=lab.instance,
        resources={"io_manager": lab.io, "target": target},
        run_config=SILENT,
        raise_on_error=False,
        tags=span and dict(zip((internals.RANGE_START, internals.RANGE_END), span, strict=True)),
        **options,
    )
    log = dg.serialize_value(lab.instance.all_logs(result.run_id))
    assert [each for each in RAW if each in log] == []
    return "".join(each.step_failure_data.error.to_string() for each in result.get_step_failure_events())


@pytest.mark.parametrize(
    ("service", "named"), [("store", "private store at s3:"), ("ledger", "ledger at postgresql:")]
)
def test_an_outage_is_named_and_leaves_no_partition_failed_for_good(request, tmp_path, service, named):
    line, lab = request.getfixturevalue(service), Lab(tmp_path)
    with Pages(
        lab, [raw := reader(**RANGES), upper := follower(**RANGES), whole := unpartitioned()]
    ) as pages:
        drop(lab, a="one", b="two", c="three")
        lab.run(raw, upper, span="ac")
        lab.run(whole)
        pages.tick("heads")
        drop(lab, c="new")
        with line.down():
            error = run(lab, raw, upper, span="ac")
            assert f"The {named}" in error
            assert "Nothing was published for raw[a]. Start it" in error
            assert "Further partitions not tried: 2." in error
            assert "Nothing was published for whole." in run(lab, whole)
            with pytest.raises(Outage, match=named):
                pages.tick("heads")
        assert pages.failed_partitions("raw") == pages.failed_partitions("upper") == list("abc")
        for _ in range(2):
            pages.tick("heads")
        assert pages.failed_partitions("raw") == pages.failed_partitions("upper") == ["c"]
        assert (pages.checks("raw"), pages.unsynced("upper", "ab")) == (GREEN, [])
        assert [len(pages.events("raw", "a")), len(pages.events("whole"))] == [2, 2]
        assert "is up to date" in pages.shown("whole")["kfm/reason"]
        pages.settle()
        assert (
            pages.failed_partitions("raw"),
            pages.failed_partitions("upper"),
            lab.io.load("upper", "c"),
        ) == ([], [], "NEW")


def unpartitioned():
    return kfm.asset(name="whole", volatile=False)(lambda: 1)


def test_a_failed_replay_of_a_partition_that_is_up_to_date_stays_failed(lab):
    @kfm.asset(volatile=False, **RANGES)
    def raw():
        return uuid.uuid4().hex

    with Pages(lab, [raw]) as pages:
        lab.run(raw, partition="a")
        lab.run(raw, partition="a", tags={"kfm/replay": "true"}, ok=False)
        pages.tick("heads")
        assert pages.failed_partitions("raw") == ["a"]


def at(monkeypatch, *points, do):
    """Do something once, when the failpoints have been reached in this order."""
    left = list(points)

    def observe(reached):
        if left[:1] == [reached] and left.pop(0) and not left:
            do()

    monkeypatch.setattr(failpoints, "observers", [observe])


def test_a_store_that_fails_after_the_body_is_in_the_attempts_reason(store, tmp_path, monkeypatch):
    lab = Lab(tmp_path, retry=kfm.Retry(initial=0))
    at(monkeypatch, "body_ran", do=store.take_down)
    assert "Nothing was published for whole." in run(lab, unpartitioned())
    store.bring_up()
    reason = lab.journal("whole")[-1].reason
    assert reason.startswith("The private store at s3://")
    assert reason.endswith("Check with: kfm doctor")
    assert lab.run(unpartitioned()).outcomes == {"whole": "published"}


def test_a_gate_that_cannot_load_the_value_rejects_nothing(minio, bucket, tmp_path, monkeypatch):
    with S3Proxy(minio) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        lab = Lab(tmp_path, store_url=f"s3://{bucket}/kfm")
        lab.run(kfm.asset(name="whole", code_version="1")(lambda: 1))

        class Cut(kfm.Gate):
            name = "cut"

            def fingerprint(self):
                return ""

            def check(self, candidate):
                proxy.fault = lambda request: DENIED if "artifacts" in request.path else None
                return kfm.Verdict(candidate.value == 1)

        ran = lab.run(kfm.asset(name="whole", code_version="1", gates=[Cut()])(lambda: 1), ok=False)
        assert (ran.outcomes, lab.state("whole").waiting) == ({"whole": "failed"}, None)
        assert "refused a request" in ran.error


def test_a_commit_that_is_cut_off_says_that_it_may_have_published(ledger, tmp_path, monkeypatch):
    lab, raw = Lab(tmp_path), reader(**RANGES)
    drop(lab, a="one", b="two", c="three")
    at(monkeypatch, "committed", "before_commit", do=ledger.take_down)
    error = run(lab, raw, span="ac")
    assert "A commit of raw[b] got no answer, so it may have been published." in error
    assert lab.instance.get_materialized_partitions(dg.AssetKey("raw")) == {"a"}
    ledger.bring_up()
    assert list(lab.run(raw, span="ac").outcomes.values()) == ["duplicate", "published", "published"]


@pytest.mark.parametrize("service", ["store", "ledger"])
def test_a_plain_asset_names_the_service_too(request, tmp_path, service):
    line, lab = request.getfixturevalue(service), Lab(tmp_path, retry=kfm.Retry(1))
    raw = dg.asset(name="raw")(lambda: "one")
    upper = dg.asset(name="upper")(lambda raw: raw.upper())
    lab.run(raw)
    with line.down():
        assert f"{service} at " in run(lab, raw)
        assert f"{service} at " in run(lab, raw, upper, selection=[upper])


@pytest.mark.parametrize("service", ["store", "ledger"])
def test_commands_name_the_service(request, service):
    line = request.getfixturevalue(service)
    shell.define(shell.PIPELINE)
    shell.deliver("1950_1", 1)
    shell.run("materialize")
    with line.down():
        for command in ("materialize", "verify", "get total --output out", "doctor"):
            said = shell.run(command, code=1)
            assert f"{service} at " in said
            assert [
                each for each in RAW if f"{each}." in said or (each == "a-password" and each in said)
            ] == []


def test_without_the_public_bucket_the_page_shows_the_private_copy_until_that_is_made(s3, bucket, tmp_path):
    public = f"public-{uuid.uuid4().hex}"
    s3.create_bucket(Bucket=public)
    lab = Lab(tmp_path, store_url=f"s3://{bucket}/kfm", public_url=f"s3://{public}")

    def size(uri):
        return s3.head_object(Bucket=urlsplit(uri).netloc, Key=urlsplit(uri).path[1:])["ContentLength"]

    with Pages(lab, [raw := reader(governance=PUBLIC, description="Synthetic.", **RANGES)]) as pages:
        drop(lab, a="one", b="two")
        lab.run(raw, partition="a")
        for each in s3.list_objects_v2(Bucket=public)["Contents"]:
            s3.delete_object(Bucket=public, Key=each["Key"])
        s3.delete_bucket(Bucket=public)
        assert run(lab, raw, span="ab") == ""
        pages.tick("heads")
        for key, said in (
            ("a", "is missing"),
            ("b", f"is pending. The public store at s3://{public}/ has no bucket"),
        ):
            shown = pages.shown("raw", key)
            assert size(shown["kfm/uri"]) == shown["kfm/bytes"]
            assert said in shown["kfm/public_copy"]
        s3.create_bucket(Bucket=public)
        drain(lab.engine)
        for _ in range(2):
            pages.tick("heads")
        shown = pages.shown("raw", "b")
        assert (urlsplit(shown["kfm/uri"]).netloc, size(shown["kfm/uri"])) == (public, shown["kfm/bytes"])
        assert ("kfm/public_copy" in shown, len(pages.events("raw", "b"))) == (False, 2)


def test_a_source_in_the_store_that_is_down_leaves_no_trace_of_botocore(store, bucket, tmp_path):
    lab = Lab(tmp_path, store_url=str(tmp_path / "store"), retry=kfm.Retry(1))

    @kfm.asset(source=kfm.Source(f"s3://{bucket}/in.txt"))
    def raw(step: kfm.Step):
        return step.source.read_text()

    with store.down():
        assert f"The source s3://{bucket}/in.txt cannot be read" in run(lab, raw)


def test_a_full_disk_is_an_outage_of_the_store_on_it(lab, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "a path")

    at(monkeypatch, "body_ran", do=lambda: monkeypatch.setattr(os, "fsync", full))
    [attempt] = lab.run(unpartitioned(), ok=False).attempts
    assert attempt.reason.startswith(
        f"The private store at {lab.engine.store.private.root} cannot be written"
    )


def test_an_outage_after_the_commit_says_that_the_version_is_published(ledger, tmp_path, monkeypatch):
    lab, target = Lab(tmp_path), dg.FilesystemIOManager(base_dir=str(tmp_path / "target"))
    at(monkeypatch, "copy.began", do=ledger.take_down)
    whole = kfm.asset(name="whole", copy_to="target")(lambda: pd.DataFrame({"a": [1]}))
    assert "whole is published, but its copy_to target may be behind." in run(lab, whole, target=target)


def test_a_download_that_keeps_breaking_is_an_outage_too(store, tmp_path):
    blobs = Lab(tmp_path).engine.store.private
    blobs.put("large", bytes(30 << 20))
    with blobs.open("large") as file, store.down(), pytest.raises(StoreOutage) as caught:
        file.read()
    assert (caught.value.__cause__, caught.value.__context__) == (None, None)
    assert kfm.Retry().transient(caught.value)


def test_a_step_that_waits_says_whose_run_holds_the_lock(each_lab, monkeypatch):
    lab, held, go = each_lab, [], threading.Event()
    monkeypatch.setattr(session, "_QUIET_SECONDS", 0.01)
    other = Lab(lab.folder, ledger_url=lab.engine.ledger)
    one, two = (kfm.asset(name=name, locks=["the table"])(lambda: 1) for name in ("one", "two"))
    at(monkeypatch, "locked", do=lambda: (held.append(True), go.wait(60)))

    def waiting():
        logs = (each for run in other.instance.get_runs() for each in other.instance.all_logs(run.run_id))
        return [each.user_message for each in logs if each.user_message.startswith("Waiting")]

    with ThreadPoolExecutor(2) as pool:
        try:
            first = pool.submit(lab.run, one)
            servers.wait_for(lambda: held, "the first lock")
            late = Lab(lab.folder, ledger_url=lab.engine.ledger, lock_timeout=0).run(two, ok=False)
            second = pool.submit(other.run, two)
            servers.wait_for(waiting, "a word of the wait")
        finally:
            go.set()
    holder = f"the lock on locks=the table, which run {first.result().result.run_id} holds."
    assert (waiting(), second.result().outcomes) == (
        [f"Waiting up to 3600 s for {holder}"],
        {"two": "published"},
    )
    assert holder in late.error
