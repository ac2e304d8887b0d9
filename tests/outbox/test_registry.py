import json
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta
from importlib.resources import files
from pathlib import Path

import boto3
import dagster as dg
import grpc
import jsonschema
import pytest
from moto.server import ThreadedMotoServer

import kfm_dagster as kfm
from kfm_dagster.engine.admin.skipping import skip
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.maintenance.doctor.sinks import check_sinks
from kfm_dagster.engine.maintenance.drain import drain, forget, retry
from kfm_dagster.engine.maintenance.gc import collect
from kfm_dagster.engine.maintenance.restore import restore
from kfm_dagster.engine.queries import records
from kfm_dagster.model.errors import Refused, UsageError
from kfm_dagster.model.keys import sha256
from kfm_dagster.model.records import Slot
from kfm_dagster.outbox.mirror import key_file
from kfm_dagster.plugin.io_manager import engine_of
from tests.cli import shell
from tests.maintenance import ASKED, pipeline
from tests.outbox.sending import holding_back, publish, roll_back, rows

SCHEMA = json.loads((files("kfm_dagster") / "schemas/key-record.json").read_text())


@pytest.fixture(scope="module")
def moto():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture
def dynamodb(moto, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", moto)
    return new_table()


def new_table(key="key", name=None):
    boto3.client("dynamodb").create_table(
        TableName=(name := name or uuid.uuid4().hex),
        KeySchema=[{"AttributeName": key, "KeyType": "HASH"}],
        AttributeDefinitions=[{"AttributeName": key, "AttributeType": "S"}],
        BillingMode="PAY_PER_REQUEST",
    )
    return f"dynamodb://{name}"


@pytest.fixture
def stand_in(monkeypatch):
    from tests.outbox import firestore_stand_in

    def no_search(*_, **__):
        pytest.fail("Google's client looked for credentials.")

    monkeypatch.setattr("google.auth.default", no_search)
    with firestore_stand_in.firestore() as server:
        monkeypatch.setenv("FIRESTORE_EMULATOR_HOST", server.address)
        yield server


@pytest.fixture
def firestore(stand_in):
    return "firestore://atlas/pipelines/storms/keys"


@pytest.fixture
def in_s3(bucket):
    return f"s3://{bucket}/shared/keys/"


@pytest.fixture(params=["dynamodb", "firestore", "in_s3"])
def url(request):
    return request.getfixturevalue(request.param)


def on_record(engine):
    return records.exported(engine, "keys")["keys"]


def unseen(registry, engine):
    return [each for each in on_record(engine) if not registry.seen(each["idempotency_key"])]


def test_each_record_is_written_once_under_both_keys_and_outlasts_its_version(url, tmp_path):
    engine, registry = Engine(home=tmp_path, sinks=[kfm.KeyRegistry(url)]), kfm.KeyRegistry(url)
    heads = [publish(holding_back(engine), {"n": n}, label="public") for n in (1, 2)]
    assert registry.seen(heads[0].key) is None
    drain(engine)
    first, second = (json.loads(engine.store.private.read(key_file(each.key))) for each in heads)
    assert [registry.seen(each.key) for each in heads] == [first, second]
    jsonschema.validate(registry.seen(heads[0].key), SCHEMA)
    assert registry.seen(kfm.event_key("storms", first["version"], "")) == first
    assert registry.seen(heads[1].key.removeprefix("sha256:").upper()) == second
    assert [registry.seen(each) for each in (sha256("other"), "", "../x")] == [None] * 3

    roll_back(engine)
    publish(engine, {"n": 1}, label="restricted")
    assert retry(engine, None, heads=True) > 3
    assert drain(engine).pending == 0
    assert [registry.seen(each.key) for each in heads] == [first, second]
    assert rows(engine, "key_registry", ["pending", "failed"]) == []
    assert [each.status for each in check_sinks(engine)] == ["ok"]


def test_of_writers_that_race_for_a_key_one_wins_for_good(url):
    key, tables = sha256("raced"), [kfm.KeyRegistry(url)._table for _ in range(4)]

    def write(number):
        tables[number].add(key, {"writer": str(number)})
        return tables[number].get(key)

    # moto's condition and write are not one step, so it gets the first writer ahead of the others.
    early = [write(0)] if url.startswith("dynamodb") else []
    with ThreadPoolExecutor(4) as pool:
        found = [*early, *pool.map(write, range(4))]
    assert found == [found[0]] * len(found)


def test_a_registry_catches_up_when_it_is_new_moved_put_back_or_restored(dynamodb, tmp_path, ledger_url):
    lab, registry = pipeline(tmp_path, ledger_url=ledger_url), kfm.KeyRegistry(dynamodb)
    bare = lab.engine
    lab.run("one")
    lab.run("three", 2)
    lab.engine = engine = replace(bare, sinks=[registry])
    assert lab.run() == ["duplicate"] * 2
    assert (len(on_record(engine)), unseen(registry, engine)) == (4, [])
    totals = [each for each in on_record(engine) if each["dataset_id"] == "total"]
    assert registry.seen(totals[1]["event_key"]) == totals[0]
    assert drain(engine).delivered == 0

    lab.engine = bare
    lab.run("seven!!", 3)
    assert (drain(engine).delivered, unseen(registry, engine)) == (2, [])
    collect(engine, older_than=timedelta(0), keep_versions=None, active_runs=(), remove=True)
    assert rows(engine, "key_registry") == []

    moved = kfm.KeyRegistry(new_table())
    assert (drain(replace(bare, sinks=[moved])).delivered, unseen(moved, engine)) == (6, [])
    forget(bare, "key_registry")
    assert drain(replace(bare, sinks=[moved])).delivered == 6

    lost = publish(holding_back(replace(bare, sinks=[moved])), {"n": 1})
    bare.deliver(seconds=None)
    restored = replace(bare, sinks=[moved], ledger_url=f"sqlite:///{tmp_path}/new.db")
    assert moved.seen(lost.key) is None
    restore(restored)
    drain(restored)
    assert (moved.seen(lost.key)["dataset_id"], unseen(moved, restored)) == ("storms", [])


def test_a_record_shows_no_source_of_protected_data_and_none_is_written_of_a_refused_result(
    dynamodb, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KEYS", dynamodb)
    shell.define(shell.PIPELINE)
    for name, n in (("1950_v1", 5), ("1951_v1", 6), ("1952_v1", -1), ("1953_v1", 500)):
        shell.deliver(name, n)
    shell.run("materialize raw counts", code=1)
    shell.run("takedown raw --partition 1951 --reason Consent --yes")
    file, registry = Path("definitions.py"), kfm.KeyRegistry(dynamodb)
    file.write_text(
        file.read_text().replace('"home")', '"home", sinks=[kfm.KeyRegistry(dg.EnvVar("KEYS"))])')
    )
    shell.run("outbox drain")

    def items():
        found = boto3.client("dynamodb").scan(TableName=dynamodb.partition("//")[2])["Items"]
        return {shell.name({"dataset": each["dataset_id"], **each}): each for each in map(lookup, found)}

    def lookup(item):
        return registry.seen(item["key"]["S"])

    before = items()
    assert set(before) == {"counts[1950]", "counts[1951]", *(f"raw[{year}]" for year in range(1950, 1954))}
    assert before["raw[1950]"]["source_uri"].endswith("1950_v1.csv")
    assert before["raw[1951]"]["source_uri"] is None
    said = shell.run("takedown raw --partition 1950 --reason Consent --erase --yes")
    assert "the key records in key_registry" in " ".join(said.split())
    assert items()["raw[1950]"] == before["raw[1950]"]

    guarded = (
        'governance=kfm.Governance(care_label="restricted", license="CC0-1.0", steward="A council"), source='
    )
    file.write_text(file.read_text().replace("source=", guarded))
    file.write_text(file.read_text().replace("    return pd.read", '    "Sites."\n    return pd.read'))
    shell.deliver("1954_v1", 7)
    shell.run("materialize raw --partition 1954")
    shell.run("outbox drain")
    assert (items()["raw[1954]"]["care_label"], items()["raw[1954]"]["source_uri"]) == ("restricted", None)


def test_a_table_that_is_missing_or_wrong_is_named_and_loses_nothing(dynamodb, tmp_path):
    def doctor(url, **settings):
        (finding,) = check_sinks(Engine(home=tmp_path, sinks=[kfm.KeyRegistry(url)], **settings))
        return finding.message if finding.status == "fault" else None

    assert "ValidationException" in doctor(new_table(key="id"))
    assert "ResourceNotFoundException" in doctor("dynamodb://later")
    assert "needs the variable UNSET" in doctor(dg.EnvVar("UNSET"))
    assert "inside the public place" in doctor("s3://site/keys", public_url="s3://site")
    engine = Engine(home=tmp_path, sinks=[registry := kfm.KeyRegistry("dynamodb://later")])
    head = publish(holding_back(engine), {"n": 1})
    assert drain(engine).failed
    with pytest.raises(Refused, match="none of its entries is skipped"):
        skip(engine, "key_registry", Slot("storms"), ASKED)
    new_table(name="later")
    retry(engine, None, heads=False)
    assert (drain(engine).failed, registry.seen(head.key)["artifact_checksum"]) == (0, head.artifact.checksum)


def test_firestore_being_down_or_contended_spends_no_entry(stand_in, firestore, tmp_path):
    engine = Engine(home=tmp_path, sinks=[registry := kfm.KeyRegistry(firestore)])
    stand_in.refusals = [grpc.StatusCode.UNAVAILABLE]
    head = publish(holding_back(engine), {"n": 1})
    engine.deliver(seconds=None)
    assert {(row.status, row.attempt) for row in rows(engine, "key_registry")} == {("pending", 0)}
    assert drain(engine, end_pauses=True).pending == 0
    stand_in.refusals = [grpc.StatusCode.ABORTED]
    later = publish(holding_back(engine), {"n": 2})
    assert (drain(engine).failed, stand_in.refusals) == (0, [])
    assert registry.seen(later.key)["idempotency_key"] == later.key
    assert (
        f"projects/atlas/databases/(default)/documents/pipelines/storms/keys/{head.key}" in stand_in.documents
    )


@pytest.mark.parametrize(
    "wrong",
    ["keys", "dynamodb://a/b", "firestore://atlas", "firestore://a/b/c", "s3://id:hunter2@b", "s3://b/.."],
)
def test_a_wrong_url_is_refused_and_not_quoted(wrong):
    with pytest.raises(UsageError, match="dynamodb://TABLE") as raised:
        kfm.KeyRegistry(wrong)
    assert "hunter2" not in str(raised.value)


def test_the_component_takes_a_registry_as_a_template_variable(dynamodb, tmp_path):
    from dagster.components.testing import create_defs_folder_sandbox

    with create_defs_folder_sandbox() as sandbox:
        attributes = {"home": str(tmp_path), "sinks": "{{ sinks }}", "sensors": False, "jobs": False}
        folder = sandbox.scaffold_component(
            kfm.KfmComponent,
            defs_yaml_contents={
                "type": "kfm_dagster.KfmComponent",
                "template_vars_module": ".objects",
                "attributes": attributes,
            },
        )
        (folder / "objects.py").write_text(
            "import dagster as dg, kfm_dagster as kfm\n"
            f"@dg.template_var\ndef sinks():\n    return [kfm.KeyRegistry({dynamodb!r})]\n"
        )
        with sandbox.load_component_and_build_defs(folder) as (_, defs):
            engine = engine_of(defs.resources["io_manager"])
    head = publish(engine, {"n": 1})
    drain(engine)
    assert kfm.KeyRegistry(dynamodb).seen(head.key)["artifact_checksum"] == head.artifact.checksum


def test_a_registry_that_comes_with_a_stricter_label_is_filled_under_that_label(
    dynamodb, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    shell.define(shell.PIPELINE)
    shell.deliver("1950_v1", 5)
    shell.run("materialize raw")
    file = Path("definitions.py")
    guarded = (
        'governance=kfm.Governance(care_label="restricted", license="MIT", steward="A council"), source='
    )
    text = file.read_text().replace('"home")', f'"home", sinks=[kfm.KeyRegistry("{dynamodb}")])')
    file.write_text(
        text.replace("source=", guarded).replace("    return pd.r", '    "Sites."\n    return pd.r')
    )
    shell.run("verify --repair")
    shell.run("outbox drain")
    found = boto3.client("dynamodb").scan(TableName=dynamodb.partition("//")[2])["Items"]
    shown = [(each["care_label"], each["source_uri"]) for each in found]
    assert shown == [({"S": "restricted"}, {"NULL": True})] * 2
