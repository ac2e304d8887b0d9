"""Our jobs and the example in Dagster's real UI, with one real daemon for all the tests."""

import gzip
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect

import kfm_dagster as kfm
from tests import servers
from tests.browser import PATIENCE, dagster_dev
from tests.cli.shell import HEADER, PIPELINE, deliver, outcomes, run
from tests.conftest import needs
from tests.lab import Lab, kfm_command
from tests.plugin.launching import ASKED

EXAMPLE = """
import dagster as dg
from kfm_dagster.example.definitions import build

def without_sensors(example):
    return dg.Definitions(example.assets, resources=example.resources, executor=dg.in_process_executor)

defs = without_sensors(build(home="home", source="incoming"))
"""
OPERATED = """
class Picky:
    name = "picky"
    def send(self, entry):
        if Path("refusing").exists():
            raise ValueError

manager = kfm.IdempotentIOManager(home="operated", ledger_url=LEDGER, sinks=[Picky()])
defs = dg.Definitions(
    [raw, counts, total], resources={"io_manager": manager}, jobs=kfm.jobs(), executor=dg.in_process_executor
)
"""
PASSWORD = "hunter2"
JOBS = {
    "looking": ("plan", "history", "verify", "places"),
    "holds": ("held", "reject", "approve", "revoke"),
    "versions": ("rollback", "withdraw", "invalidate", "accept", "stage"),
    "erasure": ("takedown", "purge"),
    "controls": ("freeze", "unfreeze", "override", "outbox", "skip"),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory, postgres):
    needs("chromium")
    folder = tmp_path_factory.mktemp("ui")
    ledger = postgres.database().replace("kfm@", f"kfm:{PASSWORD}@")
    (folder / "definitions.py").write_text(f"{HEADER}\nLEDGER = {ledger!r}\n{PIPELINE}{OPERATED}")
    (folder / "storms.py").write_text(EXAMPLE)
    with dagster_dev(folder, "definitions.py", "storms.py") as ui:
        yield folder, ui


@pytest.fixture
def ui(server, monkeypatch):
    folder, ui = server
    monkeypatch.chdir(folder)
    monkeypatch.setenv("DAGSTER_HOME", str(folder / "dagster"))
    return ui


def publish(name, n, *, code=0):
    deliver(name, n)
    run(f"materialize raw counts --partition {name.partition('_')[0]}", code=code)


def slot(dataset, partition):
    return {"dataset": dataset, "partition": partition, **ASKED}


def latest(ui, dataset, partition, picture=None, **shown):
    """The asset's page has these values of our metadata for the partition."""
    ui.page.goto(f"/assets/{dataset}?view=partitions&partition={partition}")
    for name, value in shown.items():
        row = ui.page.get_by_role("row").filter(has_text=f"kfm/{name}").first
        expect(row).to_contain_text(str(value), timeout=PATIENCE * 1000)
    ui.shows("kfm/outcome", picture, 900)


def checks(ui, picture=None, *, modest):
    ui.page.goto("/assets/counts?view=checks&checkDetail=modest")
    for name, status in {"modest": modest, "positive": "Succeeded"}.items():
        text = re.compile(rf"{name}\s*{status}")
        expect(ui.page.locator("body")).to_contain_text(text, timeout=PATIENCE * 1000)
    ui.shows("n must be under 100", picture, 900)


def launched(ui, group):
    names = {each.job_name for each in ui.instance.get_runs()}
    return {f"kfm_{each}" for each in JOBS[group]} <= names


def test_every_job_is_launched_here():
    assert {f"kfm_{each}" for group in JOBS.values() for each in group} == {job.name for job in kfm.jobs()}


def test_forms_run_as_they_are_and_the_ui_never_gets_the_password(ui):
    publish("looking_1", 2)
    with ui.answers() as answers:
        ui.see("/locations/definitions.py/resources/io_manager", "kfm:***@", "resource.png", 900)
        ui.launch("kfm_plan")
        ui.logged("total: run")
        ui.go("/assets/total")
        ui.page.get_by_role("button", name="Materialize").last.click(modifiers=["Shift"])
        assert "ledger_url" in ui.form("resources")["resources"]["io_manager"]["config"]
        ui.succeed("Materialize")
    assert any("kfm:***@" in each for each in answers)
    assert not any(PASSWORD in each for each in answers)
    ui.see("/assets/total?view=events", "kfm/outcome")
    for job in ("kfm_history", "kfm_verify", "kfm_places"):
        ui.launch(job)
    assert launched(ui, "looking")


def test_a_held_result_is_found_and_answered(ui):
    publish("holds_1", 2)
    publish("holds_2", 500, code=1)
    checks(ui, "held-check.png", modest="Failed")
    ui.shows("launch the job kfm_approve")
    ui.launch("kfm_held")
    *_, differences, approve, reject = ui.logged("To publish it", "held.png").splitlines()
    assert "Values differ in 1 of 2 rows" in differences
    ui.paste(reject)
    ui.paste(approve)
    latest(ui, "counts", "holds", sequence=2, care_label="public")
    checks(ui, "approved.png", modest="Succeeded")
    ui.launch("kfm_revoke", **slot("counts", "holds"))
    latest(ui, "counts", "holds", care_label="sensitive")
    run("rollback raw --partition holds --downstream --reason tidy")
    assert launched(ui, "holds")


def test_a_run_is_rolled_back_once_and_the_next_version_is_decided(ui):
    for n in (1, 2, 3):
        publish(f"versions_{n}", n)
    made = run("history raw --partition versions --json")
    ui.launch("kfm_rollback", downstream=True, **slot("raw", "versions"))
    ui.go(f"/runs/{ui.last_run}")
    ui.succeed("Re-execute all")
    ui.logged("has done this already", "repeated.png")
    latest(ui, "raw", "versions", "rolled-back.png", outcome="rolled_back", checksum=made[1]["checksum"])
    checks(ui, modest="Succeeded")

    *_, bad = run("events list raw --partition versions --json")["revisions"]
    ui.launch("kfm_withdraw", id=bad["id"], **ASKED)
    ui.launch("kfm_invalidate", **slot("raw", "versions"))
    assert outcomes("materialize raw --partition versions") == {"raw[versions]": "unchanged"}

    file = Path("definitions.py")
    file.write_text(file.read_text().replace("return raw\n", "return raw.copy()\n"))
    ui.launch("kfm_accept", **slot("counts", "versions"))
    assert outcomes("materialize counts --partition versions") == {"counts[versions]": "duplicate"}

    file.write_text(file.read_text().replace("return raw.copy()\n", "return raw[::-1]\n"))
    run("--branch reversed materialize counts --partition versions")
    ui.launch("kfm_stage", branch="reversed", **ASKED)
    assert outcomes("materialize counts --partition versions") == {"counts[versions]": "reused"}
    assert launched(ui, "versions")


def test_a_takedown_and_a_purge_show_on_the_assets_page(ui):
    publish("erasure_1", 77)
    ui.launch("kfm_takedown", **slot("raw", "erasure"))
    latest(ui, "counts", "erasure", uri="/private/")
    [made] = run("history raw --partition erasure --json")[-1:]
    ui.launch("kfm_purge", checksum=made["checksum"], downstream=True, **slot("raw", "erasure"))
    ui.see("/assets/raw?view=events", "There is no published version now", "purged.png")
    assert launched(ui, "erasure")


def test_freezes_overrides_and_the_outbox(ui):
    Path("refusing").touch()
    publish("controls_1", 1)
    publish("controls_2", 2)
    ui.launch("kfm_skip", sink="picky", **slot("raw", "controls"))
    Path("refusing").unlink()
    ui.launch("kfm_outbox", retry=True)
    assert run("outbox list --json") == []
    ui.launch("kfm_override", pipeline="default", hours=1, **ASKED)
    ui.launch("kfm_freeze", dataset="raw", **ASKED)
    advice = ui.logged("Froze raw")
    publish("controls_3", 3, code=1)
    ui.paste(advice)
    publish("controls_3", 3)
    latest(ui, "raw", "controls", sequence=3)
    assert launched(ui, "controls")


def test_materialize_twice_replay_a_backfill_and_see_a_failed_check(ui, shared):
    lab = Lab(Path.cwd())
    shutil.copytree(shared / "data/storm_events", "incoming", copy_function=shutil.copyfile)
    Path("incoming").chmod(0o755)
    kfm_command(
        lab.folder, "-f", "storms.py", "materialize", "storms", "kansas", "kansas_clean", "storm_summary"
    )
    page = ui.page
    for reason in ("this result is the first", "so the body did not run"):
        page.goto("/assets/heritage_sites")
        assert ui.finish("Materialize") == "SUCCESS"
        ui.see("/assets/heritage_sites?view=events", reason, "duplicate.png", height=505)

    heads, sent = lab.engine.heads("kansas_clean"), lab.events(None)
    shutil.rmtree("incoming")
    page.goto("/locations/storms.py/asset-groups/storms")
    ui.click("Materialize all")
    dialog = page.get_by_role("dialog")
    dialog.get_by_role("button", name="All", exact=True).click()
    dialog.get_by_text("Tags", exact=True).click()
    ui.click("Add tags")
    page.get_by_placeholder("Tag Key").fill("kfm/replay")
    page.get_by_placeholder("Tag Value").fill("true")
    ui.click("Apply")
    ui.click("Launch backfill")

    def backfill_ended():
        statuses = [each.status.value for each in ui.instance.get_backfills()]
        return statuses not in ([], ["REQUESTED"]) and statuses

    assert servers.wait_for(backfill_ended, "the backfill", PATIENCE) == ["COMPLETED_SUCCESS"]
    replays = [
        each.replay for head in heads for each in lab.journal("kansas_clean", head.slot.partition)[-1:]
    ]
    assert len(replays) == 20
    assert all(each.replay_checksum == each.original_checksum for each in replays)
    assert (lab.engine.heads("kansas_clean"), lab.events(None)) == (heads, sent)
    ui.see("/assets/kansas_clean?view=events", "the body ran for 20: 20 replayed", "replay.png")

    lab.write(
        "incoming/StormEvents_details-ftp_v1.0_d1950_c20260101.csv.gz", gzip.compress(b"STATE\nKANSAS\n")
    )
    page.goto("/assets/storms?view=partitions&partition=1950&default_range=1950")
    ui.click("Materialize")
    assert ui.finish(re.compile("Launch")) == "FAILURE"
    ui.see("/assets/storms?view=checks", "candidate that was not published", "check.png")
    assert len(lab.io.load("storms", "1950")) > 100
