"""The example in Dagster's real UI, with a real daemon. It saves pictures in $PICTURES, if that is set."""

import gzip
import os
import re
import shutil
import signal
import subprocess
import sys
import urllib.request
from pathlib import Path

import dagster as dg
import pytest
from playwright.sync_api import expect, sync_playwright

from tests import servers
from tests.conftest import needs
from tests.lab import kfm_command, write_definitions

DEFINITIONS = """
    import dagster as dg
    from kfm_dagster.example.definitions import build

    def without_sensors(example):
        return dg.Definitions(example.assets, resources=example.resources, executor=dg.in_process_executor)

    defs = without_sensors(build(home="home", source="incoming"))
"""
PICTURES = os.environ.get("PICTURES")
PATIENCE = 300
OFFLINE = [
    *("--disable-background-networking", "--disable-component-update", "--disable-quic"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


class Ui:
    def __init__(self, page, instance):
        self.page, self.instance = page, instance

    def click(self, name):
        self.page.get_by_role("button", name=name).last.click()

    def finish(self, launch):
        """Press the button, and give the status of the run that it starts."""
        before = self.instance.get_runs_count()
        self.click(launch)

        def ended():
            [run] = self.instance.get_runs(limit=1)
            return self.instance.get_runs_count() > before and run.is_finished and run.status.value

        return servers.wait_for(ended, "a run", PATIENCE)

    def see(self, path, text, picture=None, height=760):
        self.page.goto(path)
        expect(self.page.get_by_text(text).first).to_be_visible(timeout=PATIENCE * 1000)
        if picture and PICTURES:
            self.page.wait_for_timeout(2000)
            self.page.screenshot(
                path=Path(PICTURES, picture), clip={"x": 0, "y": 0, "width": 1600, "height": height}
            )


@pytest.fixture
def ui(lab, shared, monkeypatch):
    needs("chromium")
    shutil.copytree(shared / "data/storm_events", "incoming", copy_function=shutil.copyfile)
    Path("incoming").chmod(0o755)
    write_definitions(lab.folder, DEFINITIONS)
    home = lab.write("dagster/dagster.yaml", "telemetry: {enabled: false}\nnux: {enabled: false}").parent
    monkeypatch.setenv("DAGSTER_HOME", str(home))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    kfm_command(lab.folder, "materialize", "storms", "kansas", "kansas_clean", "storm_summary")
    address = f"http://127.0.0.1:{(port := servers.free_port())}"
    command = ["dagster", "dev", "-f", "definitions.py", "-h", "127.0.0.1", "-p", str(port)]
    server = subprocess.Popen(command, start_new_session=True)
    try:
        servers.wait_for(lambda: urllib.request.urlopen(f"{address}/server_info"), "the UI", PATIENCE)
        with sync_playwright() as playwright, dg.DagsterInstance.get() as instance:
            browser = playwright.chromium.launch(executable_path=servers.program("chromium"), args=OFFLINE)
            page = browser.new_page(base_url=address, viewport={"width": 1600, "height": 760})
            page.set_default_timeout(PATIENCE * 1000)
            yield Ui(page, instance)
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def test_materialize_twice_replay_a_backfill_and_see_a_failed_check(lab, ui):
    page = ui.page
    for reason in ("this result is the first", "so the body did not run"):
        page.goto("/assets/heritage_sites")
        assert ui.finish("Materialize") == "SUCCESS"
        ui.see("/assets/heritage_sites?view=events", reason, "duplicate.png", height=505)

    heads, sent = lab.engine.heads("kansas_clean"), lab.events(None)
    shutil.rmtree("incoming")
    page.goto("/locations/definitions.py/asset-groups/storms")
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
