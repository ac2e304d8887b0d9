"""Dagster's real UI and daemon in a browser. It saves pictures in $PICTURES, if that is set."""

import os
import re
import signal
import subprocess
import sys
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import dagster as dg
import yaml
from playwright.sync_api import expect, sync_playwright

from tests import servers

PICTURES = os.environ.get("PICTURES")
PATIENCE = int(os.environ.get("PATIENCE", 300))
OFFLINE = [
    *("--disable-background-networking", "--disable-component-update", "--disable-quic"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
# Without a screen, an emulated GPU only costs time.
NO_GPU = ["--disable-gpu", "--disable-software-rasterizer"]
INSTANCE = "telemetry: {enabled: false}\nnux: {enabled: false}\nrun_queue: {dequeue_interval_seconds: 1}"
_EDITOR = "[...document.querySelectorAll('.CodeMirror')].pop().CodeMirror"


class Ui:
    def __init__(self, page, instance):
        self.page, self.instance, self.last_run = page, instance, None

    @contextmanager
    def answers(self):
        """All that the server says to the browser's queries meanwhile. A new page load loses them."""
        requests, found = [], []

        def note(request):
            if "/graphql" in request.url:
                requests.append(request)

        self.page.on("requestfinished", note)
        try:
            yield found
        finally:
            self.page.remove_listener("requestfinished", note)
        found += [each.response().text() for each in requests]

    def click(self, name):
        self.page.get_by_role("button", name=name).last.click()

    def finish(self, launch):
        """Press the button, and give the status of the run that it starts."""
        before = self.instance.get_runs_count()
        self.click(launch)

        def ended():
            self.page.wait_for_timeout(250)
            # The first new one, since a job may start runs of its own.
            [run] = self.instance.get_runs(ascending=True, limit=before + 1)[before:] or [None]
            return run and run.is_finished and run

        run = servers.wait_for(ended, "a run", PATIENCE)
        self.last_run = run.run_id
        return run.status.value

    def go(self, path):
        """As a link within the app does, which spares loading the app again."""
        if self.page.url.startswith("http"):
            event = "new PopStateEvent('popstate', {state: {}})"
            self.page.evaluate(f"to => {{ history.pushState(null, '', to); dispatchEvent({event}) }}", path)
        else:
            self.page.goto(path)

    def shows(self, text, picture=None, height=760):
        expect(self.page.get_by_text(text).first).to_be_visible(timeout=PATIENCE * 1000)
        if picture and PICTURES:
            self.page.wait_for_timeout(2000)
            area = {"x": 0, "y": 0, "width": 1600, "height": height}
            self.page.screenshot(path=Path(PICTURES, picture), clip=area)

    def see(self, path, text, picture=None, height=760):
        self.page.goto(path)
        self.shows(text, picture, height)

    def form(self, having):
        """The Launchpad's config, once it has this text."""
        self.page.wait_for_function(
            f"text => document.querySelector('.CodeMirror') && {_EDITOR}.getValue().includes(text)",
            arg=having,
        )
        return yaml.safe_load(self.page.evaluate(f"{_EDITOR}.getValue()"))

    def write(self, text):
        """Put it in the editor, and wait until the Launchpad has checked it."""

        def checks_it(response):
            query = response.request.post_data_json if "/graphql" in response.url else None
            sent = (query or {}).get("variables", {}).get("runConfigData")
            return (yaml.safe_load(sent) if isinstance(sent, str) else sent) == yaml.safe_load(text)

        with self.page.expect_response(checks_it):
            self.page.evaluate(f"text => {_EDITOR}.setValue(text)", text)

    def open_launchpad(self, job):
        self.go(f"/locations/definitions.py/jobs/{job}/playground")
        self.page.get_by_role("button", name="Launch Run").wait_for()
        self.page.get_by_text(f"{job}_form").first.wait_for()
        return self.form("config")

    def launch(self, job, **fields):
        """Fill in these fields of the job's own form, and leave the rest as it is."""
        form, op = self.open_launchpad(job), f"{job}_form"
        if "ops" not in form or fields.keys() - form["ops"][op]["config"].keys():
            self.click("Scaffold missing config")
            self.click("Confirm")
            form = self.form("who:")
        given = form["ops"][op]["config"]
        assert fields.keys() <= given.keys()
        if given | fields != given:
            given |= fields
            self.write(yaml.safe_dump(form))
        self.succeed("Launch Run")

    def paste(self, message):
        """Launch the job that a message names, with the message's own config."""
        job, config = re.search(r"launch the job (\w+) with (\{.*\})", message).groups()
        self.open_launchpad(job)
        self.write(config.replace('who: ""', "who: Steward").replace('reason: ""', "reason: Checked"))
        self.succeed("Launch Run")

    def succeed(self, button):
        status = self.finish(button)
        assert status == "SUCCESS", [each.message for each in self.instance.all_logs(self.last_run)]

    def logged(self, text, picture=None):
        """The last run's log message that has this text, as its page shows it."""
        self.go(f"/runs/{self.last_run}")
        self.page.get_by_placeholder("Filter…").fill(text)
        self.shows(text, picture)
        return self.page.get_by_text(text).last.inner_text()


@contextmanager
def dagster_dev(folder, *files):
    """One server and one browser, for the code locations in these files."""
    (home := folder / "dagster").mkdir()
    (home / "dagster.yaml").write_text(INSTANCE)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    address = f"http://127.0.0.1:{(port := servers.free_port())}"
    command = ["dagster", "dev", "-h", "127.0.0.1", "-p", str(port), *(f"-f{each}" for each in files)]
    with dg.DagsterInstance.from_config(str(home)) as instance:
        settings = {**os.environ, "DAGSTER_HOME": str(home), "PATH": path, "TESTS_FORK_RUNS": "1"}
        server = subprocess.Popen(command, cwd=folder, env=settings, start_new_session=True)
        try:
            servers.wait_for(lambda: urllib.request.urlopen(f"{address}/server_info"), "the UI", PATIENCE)
            with sync_playwright() as playwright:
                browser = playwright.chromium.launch(
                    executable_path=servers.program("chromium"), args=[*OFFLINE, *NO_GPU]
                )
                page = browser.new_page(
                    base_url=address, viewport={"width": 1600, "height": 900}, reduced_motion="reduce"
                )
                page.set_default_timeout(PATIENCE * 1000)
                yield Ui(page, instance)
        finally:
            os.killpg(server.pid, signal.SIGKILL)
            server.wait()
