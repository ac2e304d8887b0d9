"""What is public follows the ledger and today's declarations, along a chain of datasets."""

import json
import shutil
import sys
from pathlib import Path

import dagster as dg
import pytest
from dagster._core.code_pointer import load_python_file

from tests.cli.shell import outcomes, run
from tests.maintenance import Killed, at, kill
from tests.protection.chain import AREA, MASK, chain, deliver, public, write

A, B = 38.512345, 38.612345
BOTH = [[A], [A, B]]
FOREIGN = '@dg.asset(io_manager_key="other")'


def two_versions(**options):
    chain(**options)
    for revision, points in enumerate(BOTH, 1):
        deliver(revision, *points)
        run("materialize")


def events(name):
    sent = map(json.loads, Path("home/events.jsonl").read_text().splitlines())
    return [each["payload"] for each in sent if each["event_name"] == name]


def tick():
    sys.modules.pop("definitions", None)
    defs = load_python_file(str(Path("definitions.py").absolute()), None).defs
    with dg.DagsterInstance.ephemeral(settings={"telemetry": {"enabled": False}}) as instance:
        resources = {"io_manager": defs.resources["io_manager"]}
        context = dg.build_sensor_context(instance=instance, definitions=defs, resources=resources)
        with context:
            defs.resolve_sensor_def("kfm_sources").evaluate_tick(context)


@pytest.mark.parametrize("tidy", ["@kfm.asset", FOREIGN])
@pytest.mark.parametrize(
    "stricter", [MASK(5), f"protected_areas={AREA}", '"restricted"', 'sovereignty="A nation"']
)
def test_every_version_downstream_comes_down_in_the_same_commit(stricter, tidy):
    two_versions(tidy=tidy)
    assert public() == {"sites": BOTH, "layer": BOTH}
    chain(stricter, tidy=tidy)
    assert {each["slot"]["dataset"] for each in run("verify --json", code=1)["faults"]} == {"sites", "layer"}
    with at("tightened", kill):
        run("materialize sites", code=1)
    assert public()["layer"] == BOTH
    run("outbox drain")
    assert (public(), list(Path("home/store/public").rglob("*.json"))) == ({}, [])
    run("verify --deep")
    outcomes("materialize layer", code=1)
    assert public() == {}


def test_no_rollback_brings_exact_points_back_after_a_mask():
    two_versions()
    chain(MASK(5))
    assert set(outcomes("materialize").values()) == {"published"}
    masked = public()
    assert [len(each) for each in masked.values()] == [1, 1]
    assert A not in masked["layer"][0]
    for dataset in ("layer", "tidy"):
        run(f"rollback {dataset} --to 1 --reason test")
        assert outcomes("materialize layer", code=1) == {"layer": "held"}
        assert public() == {"sites": masked["sites"]}


def test_withdrawn_copies_that_come_back_from_a_backup_go_again():
    two_versions()
    shutil.copytree("home/store/public/data", "backup")
    run("takedown sites --earlier --reason test --yes")
    shutil.copytree("backup", "home/store/public/data", dirs_exist_ok=True)
    assert "may not be public" in run("verify", code=1)
    run("materialize")
    assert public() == {"sites": BOTH[1:], "layer": BOTH[1:]}


def test_a_copys_own_mask_or_approval_spares_it_until_the_label_is_stricter_still():
    two_versions(layer=MASK(5))
    masked = public()["layer"]
    chain('"sensitive"', MASK(5))
    run("materialize sites")
    assert public() == {"layer": masked}
    chain('"restricted"', MASK(5))
    run("materialize sites")
    assert public() == {}


def test_a_reader_that_runs_first_applies_what_its_inputs_declare():
    two_versions()
    chain(f"protected_areas={AREA}")
    assert outcomes("materialize layer", code=1) == {"layer": "rejected"}
    assert public() == {}


def test_a_head_that_a_new_gate_rejects_comes_down_and_its_readers_wait():
    two_versions()
    gate = "def few(table):\n    return len(table) < 2\n"
    for revision in (None, 3):
        chain(gate="few")
        Path("definitions.py").write_text(
            Path("definitions.py").read_text().replace("def governed", gate + "def governed")
        )
        if revision:
            deliver(revision, A, B, 38.7)
        assert outcomes("materialize sites", code=1) == {"sites": "rejected"}
        assert "sites" not in public()
        assert outcomes("materialize tidy --force", code=1) == {"tidy": "blocked"}
        assert run("plan tidy --json")["slots"][0]["blocked_by"] == "input"
        chain()
        assert outcomes("materialize")["sites"] == ("published" if revision else "relabelled")
        assert "sites" in public()


@pytest.mark.parametrize("apply", [tick, lambda: run("materialize")])
def test_a_renamed_asset_comes_down_and_returns_with_its_name(apply):
    two_versions()
    chain(name="renamed")
    run("materialize renamed")
    assert "layer is public, and these definitions do not declare it" in run("status")
    assert "no longer declares it" in run("verify", code=1)
    apply()
    assert set(public()) == {"sites", "renamed"}
    assert b"layer/" not in Path("home/store/public/stac/catalog.json").read_bytes()
    chain()
    apply()
    assert public() == {"sites": BOTH, "layer": BOTH}
    run("verify --deep")


def test_another_projects_datasets_are_left_alone_and_named():
    two_versions()
    write("@kfm.asset(volatile=False)\ndef mine():\n    return 1", file="second.py")
    run("-f second.py materialize")
    assert public() == {"sites": BOTH, "layer": BOTH}
    run("-f second.py report --output report.html")
    for text in (run("-f second.py status"), run("-f second.py doctor"), Path("report.html").read_text()):
        assert "layer is public, and these definitions do not declare it" in text


def places(name):
    return f'public_url="{name}/www", sinks=[kfm.ExportSink("{name}/export")]'


def test_a_place_that_is_left_is_cleared_and_the_new_one_filled():
    two_versions(settings=places("old"))
    theirs = [Path("old/www/data/layer/_/notes.txt"), Path("old/export/layer/_/style.qml")]
    for each in theirs:
        each.write_text("theirs")
    chain(settings=places("new"))
    run("materialize sites")
    assert sorted(each for each in Path("old").rglob("*") if each.is_file()) == sorted(theirs)
    assert public("new/www") == {"sites": BOTH, "layer": BOTH}
    assert public("new/export") == {"sites": BOTH[1:], "layer": BOTH[1:]}
    assert Path("new/www/stac/layer/collection.json").exists()
    run("verify --deep")


def test_a_place_that_cannot_be_reached_is_named_until_someone_answers_for_it():
    two_versions(settings='public_url="old"')
    Path("old").rename("unmounted")
    chain('"restricted"', settings='public_url="new"')
    run("materialize", code=1)
    for text in (run("status"), run("doctor", code=1), run("verify", code=1), run("places")):
        assert "could not be cleared, and may have copies of layer" in text
    run("places --forget old --reason wiped")
    run("verify")
    assert "forget" in {each["action"] for each in run("audit layer --json")}


def test_a_copy_of_a_home_does_not_clear_the_originals_places(tmp_path, monkeypatch):
    Path("one").mkdir()
    monkeypatch.chdir("one")
    two_versions(settings='public_url="www"')
    shutil.copytree(tmp_path / "one", tmp_path / "two")
    monkeypatch.chdir(tmp_path / "two")
    run("materialize")
    assert public(tmp_path / "one/www") == public("www") == {"sites": BOTH, "layer": BOTH}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (MASK(5), ""),
        (MASK(5), MASK(9)),
        (MASK(5), None),
        (f'{MASK(5)}, sovereignty="A nation"', ""),
        (f'{MASK(5)}, sovereignty="A nation"', MASK(5)),
        ('"restricted", sovereignty="A nation"', '"sensitive", sovereignty="A nation"'),
        (f"protected_areas={str(AREA).replace('38]', '38.9]')}", ""),
        (
            f"protected_areas={str(AREA).replace('38]', '38.9]')}",
            f"protected_areas={str(AREA).replace('38]', '38.95]')}",
        ),
    ],
)
def test_a_loosening_is_held_under_the_rules_that_stood(before, after):
    deliver(1, A)
    chain(before)
    if "sovereignty" in before and "mask" in before:
        run("materialize sites", code=1)
        run("approve sites --reason test --yes")
    run("materialize sites")
    shown = public()
    chain(after)
    assert outcomes("materialize sites", code=1) == {"sites": "held"}
    assert run("plan sites --json")["slots"][0]["blocked_by"] == "hold"
    assert public() == ({} if after is None or "areas" in after else shown)
    assert "it changes the" in run("approve sites --reason test --yes")
    assert outcomes("materialize sites")["sites"] in ("duplicate", "relabelled")
    *_, change = [each for each in run("audit sites --json") if each["action"] == "rules"]
    *_, sent = [each for each in events("governance_changed") if each["change"] == "rules"]
    assert change["before"] == sent["before"] != change["after"] == sent["after"]


def test_each_step_from_a_mask_to_none_is_in_the_audit_log():
    deliver(1, A)
    chain(MASK(5))
    run("materialize sites")
    for looser in (MASK(9), "", MASK(5), ""):
        chain(looser)
        if looser != MASK(5):
            run("materialize sites", code=1)
            run("approve sites --reason test --yes")
        run("materialize sites")
    said = [each["reason"] for each in run("audit --json") if each["action"] == "rules"]
    steps = [
        "resolution 5 to resolution 9",
        "resolution 9 to none",
        "none to resolution 5",
        "resolution 5 to none",
    ]
    assert said == [f"It changed the mask from {each}." for each in steps]


ENVELOPES = """
PUBLIC = kfm.Governance(care_label="public", license="MIT", steward="Office")

@kfm.asset(source=kfm.EventSource(allow=["in/"]), governance=PUBLIC)
def sites(step: kfm.Step):
    "Sites."
    return pd.read_csv(step.source)

@kfm.asset(governance=PUBLIC)
def layer(sites):
    "A layer."
    return sites.assign(drawn="yes")
"""


def submit(version, code=0, **more):
    envelope = {
        "dataset_id": "sites",
        "version": f"v{version}",
        "source_uri": f"in/sites_{version}.csv",
        **more,
    }
    Path("envelope.json").write_text(json.dumps(envelope))
    return run("events submit envelope.json", code=code)


def test_an_envelopes_label_reaches_earlier_versions_and_survives_a_kill_and_a_restore():
    write(ENVELOPES)
    for version, points in enumerate(BOTH, 1):
        deliver(version, *points)
        submit(version)
        run("materialize")
    submit(1, careLabel="sensitive")
    assert public() == {"sites": BOTH[1:], "layer": BOTH[1:]}
    with pytest.raises(Killed), at("public.before_copy", kill):
        submit(2, care_label="restricted")
    for each in Path("home").glob("ledger.db*"):
        each.unlink() if each.is_file() else None
    run("restore")
    assert (public(), run("status sites --json")["slots"][0]["label"]) == ({}, "restricted")


@pytest.mark.parametrize(
    "field",
    [{"care_lable": "restricted"}, {"label": "restricted"}, {"provenance": {"careLabel": "sensitive"}}],
)
def test_a_field_that_looks_like_a_label_is_refused_by_name(field):
    write(ENVELOPES)
    assert next(iter(field)) in submit(1, code=1, **field)
