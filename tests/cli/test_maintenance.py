import json
import shutil
from importlib.resources import files

import pytest
from click.testing import CliRunner
from jsonschema import Draft202012Validator

from kfm_dagster.cli.main import main
from kfm_dagster.model.envelopes import parse_envelope
from kfm_dagster.model.errors import BadEnvelope
from tests.lab import write_definitions

DEFINITIONS = """
    import os
    from pathlib import Path

    import dagster as dg
    import kfm_dagster as kfm

    def short(value):
        return len(value) < 20

    @kfm.asset(
        source=kfm.Source("in.txt"),
        gates=[short],
        description="Words.",
        governance=kfm.Governance(
            care_label=os.environ.get("LABEL", "public"), license="CC0-1.0", steward="Records office"
        ),
    )
    def words(step: kfm.Step):
        with open("bodies", "a") as log:
            log.write("x")
        return step.source.read_bytes().upper() + Path("drift").read_bytes()

    defs = dg.Definitions(assets=[words], resources={"io_manager": kfm.IdempotentIOManager(home="home")})
"""


@pytest.fixture
def kfm(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KFM_ACTOR", "steward")
    write_definitions(tmp_path, DEFINITIONS)
    (tmp_path / "in.txt").write_text("one")
    (tmp_path / "drift").write_text("")

    def invoke(*arguments, code=0, stdin=None):
        result = CliRunner().invoke(main, arguments, input=stdin, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return json.loads(result.stdout) if "--json" in arguments and result.stdout else result.output

    invoke("materialize", "words")
    return invoke


def validator(name):
    schema = json.loads((files("kfm_dagster") / "schemas" / f"{name}.json").read_text())
    Draft202012Validator.check_schema(schema)
    return Draft202012Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER)


def valid(name, records):
    assert records
    for record in records:
        optional = {"before", "after"} if name == "audit" and record["action"] != "rules" else set()
        optional |= {"idempotency_key", "artifact_checksum"} if name == "audit" else set()
        validator(name).validate(record)
        assert set(record) | optional == set(validator(name).schema["properties"])
    return records


def test_exports_fit_their_schemas_and_replay_safe_follows_the_latest_replay(kfm, tmp_path, monkeypatch):
    (mirrored,) = tmp_path.glob("home/store/private/keys/*.json")
    first = mirrored.read_text()

    def replay_flags():
        (snapshot,) = valid("key-snapshot", [kfm("export", "keys", "--json")])
        (key,) = valid("key-record", snapshot["keys"])
        return key["replayed"], key["replay_safe"]

    assert kfm("export", "keys", "--json")["keys"] == [json.loads(first)]
    assert replay_flags() == (False, True)
    kfm("materialize", "words")
    for drift, code in (("!", 1), ("", 0)):
        (tmp_path / "drift").write_text(drift)
        kfm("replay", "words", code=code)
        assert replay_flags() == (True, not drift)
    assert mirrored.read_text() == first
    replays = valid("replay", kfm("export", "replays", "--json"))
    assert [(each["checksum_match"], bool(each["divergences"])) for each in replays] == [
        (False, True),
        (True, False),
    ]
    valid(
        "outbox-entry",
        [json.loads(line) for line in (tmp_path / "home/events.jsonl").read_text().splitlines()],
    )

    monkeypatch.setenv("KFM_CPU_WATTS", "36")
    monkeypatch.setenv("KFM_CO2_G_PER_KWH", "500")
    kfm("export", "telemetry", "--output", "out/telemetry.json")
    telemetry = valid("telemetry", json.loads((tmp_path / "out/telemetry.json").read_text()))
    assert [(each["action"], each["idempotency_hits"], each["replay_triggered"]) for each in telemetry] == [
        ("published", 0, False),
        ("noop", 1, False),
        ("diverged", 1, True),
        ("replayed", 1, True),
    ]
    for each in telemetry:
        assert each["cpu_seconds"] > 0
        assert [each["energy_wh"], each["co2_g"]] == pytest.approx(
            [each["cpu_seconds"] / n for n in (100, 200)]
        )
    monkeypatch.setenv("KFM_CPU_WATTS", "nan")
    assert "KFM_CPU_WATTS is 'nan'" in kfm("export", "telemetry", code=2)


def test_purge_asks_first_and_audit_lists_every_governance_event(kfm, tmp_path, monkeypatch):
    assert "no governance event" in kfm("audit")
    monkeypatch.setenv("LABEL", "restricted")
    (tmp_path / "in.txt").write_text("far too long to be published")
    kfm("materialize", "words", code=1)
    assert "Left with no published version: words" in kfm(
        "purge", "words", "--reason", "x", stdin="n", code=1
    )
    kfm("purge", "words", "--reason", "x", "--json", code=2)
    (purged,) = kfm("purge", "words", "--no-source", "--reason", "the [b]council asked", "--yes", "--json")[
        "purged"
    ]
    assert kfm("purge", "words", "--lift", "--reason", "in error", "--json") == {
        "lifted": [purged["checksum"]]
    }
    events = valid("audit", kfm("audit", "words", "--json"))
    assert [each["action"] for each in events] == ["rules", "relabelled", "rejected", "purge", "unpurge"]
    assert (events[3]["who"], events[3]["subject"]) == ("steward", purged["checksum"])
    assert kfm("export", "audit", "--json") == events
    assert "the [b]council asked" in kfm("audit")


def test_with_the_ledger_deleted_restore_gives_the_same_answers(kfm, tmp_path):
    for text in ("two", "three", "four"):
        (tmp_path / "in.txt").write_text(text)
        kfm("materialize", "words")
    before = [kfm("status", "--json"), kfm("history", "words", "--json")]
    for path in tmp_path.glob("home/ledger.db*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert "kfm restore" in kfm("verify", code=1)
    assert "Restored 9 journal entries" in kfm("restore")
    assert [kfm("status", "--json"), kfm("history", "words", "--json")] == before
    verified = kfm("verify", "--deep", "--json")
    of_words, of_all = verified.pop("notes")
    assert ("No publisher is declared for words" in of_words, "as a whole" in of_all) == (True, True)
    assert verified == {"ok": True, "deep": True, "faults": []}
    kfm("materialize", "words")
    assert (tmp_path / "bodies").read_text() == "xxxx"

    assert "nothing to remove" in kfm("gc")
    retention = ("gc", "--older-than", "0", "--keep-versions", "1")
    assert "Add --yes" in kfm(*retention)
    assert len(kfm(*retention, "--yes", "--json")["garbage"]) == 6
    next(tmp_path.glob("home/store/public/data/words/_/*")).unlink()
    assert "Repair: kfm verify --deep --repair" in kfm("verify", code=1)
    assert "No fault" in kfm("verify", "--deep", "--repair")


@pytest.mark.parametrize(
    ("change", "accepted"),
    [
        ({}, True),
        (
            {"care_label": "sensitive", "parameters": {"a": 1}, "provenance": {"tools": ["x"]}, "more": 1},
            True,
        ),
        ({"version": None}, False),
        ({"version": "1|2"}, False),
        ({"source_uri": " "}, False),
        ({"care_label": "secret"}, False),
        ({"parameters": []}, False),
    ],
)
def test_the_envelope_schema_agrees_with_the_parser(change, accepted):
    envelope = {"dataset_id": "storms", "version": "1", "source_uri": "s3://in/a.csv", **change}
    assert validator("envelope").is_valid(envelope) is accepted
    if accepted:
        assert parse_envelope(envelope).dataset_id == "storms"
    else:
        with pytest.raises(BadEnvelope):
            parse_envelope(envelope)
