"""A deadline is met only if what was due is up to date."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from kfm_dagster.model import clock
from tests.cli.shell import HEADER, run

DAYS = 'dg.DailyPartitionsDefinition("2024-03-01")'
PROJECT = """
def valid(text):
    return text != "bad"

@kfm.asset(source=kfm.Source("in/{{partition}}.txt"), partitions_def={partitions}, gates=[valid])
def data(step: kfm.Step):
    return step.source.read_text()
{more}
assets = [each for each in list(globals().values()) if isinstance(each, dg.AssetsDefinition)]
objectives = kfm.Objectives(schedule="0 6 * * *", validation=0.1, success=0.1, enforce_after={enforce})
io_manager = kfm.IdempotentIOManager(home="home", objectives=[objectives])
defs = dg.Definitions(assets=assets, resources={{"io_manager": io_manager}})
"""
READER = """
@kfm.asset(partitions_def=data.partitions_def)
def reader(data):
    return data
"""


class Days:
    """It is 06:10, between a tick and its deadline."""

    def __init__(self, lab, monkeypatch):
        self.lab, self.now = lab, datetime(2024, 3, 8, 6, 10, tzinfo=UTC)
        monkeypatch.setattr(clock, "now", lambda: self.now)
        monkeypatch.setattr("sys.dont_write_bytecode", True)

    def define(self, partitions=DAYS, more="", enforce=None):
        Path("definitions.py").write_text(
            HEADER + PROJECT.format(partitions=partitions, more=more, enforce=enforce)
        )

    def build(self, partition, text=None, datasets="data", code=0):
        if text:
            self.lab.write(f"in/{partition}.txt", text)
        return run(f"materialize {datasets} --partition {partition}", code=code)

    def end(self):
        """Goes on to the next day. Gives the deadlines, the misses, and what was late at the last."""
        self.now += timedelta(days=1)
        [found] = run("slo --json")
        on_time, late = found["objectives"][2], found["last_deadline"]["late"]
        return on_time["events"], on_time["bad"], [each["partition"] or each["dataset"] for each in late]


@pytest.fixture
def days(lab, monkeypatch):
    return Days(lab, monkeypatch)


def test_a_duplicate_of_an_old_day_does_not_stand_for_the_day_that_is_due(days):
    days.define()
    days.build("2024-03-07", "fine")
    assert days.end() == (1, 0, [])
    days.build("2024-03-07")
    assert days.end() == (2, 1, ["2024-03-08"])
    assert run("report --json")["attention"] == [
        "Pipeline default missed its last deadline",
        "Pipeline default has spent its on-time budget",
    ]
    days.build("2024-03-09", "bad", code=1)
    days.build("2024-03-07")
    assert days.end() == (3, 2, ["2024-03-09"])
    # A sensor may build the day before the tick. Catching up changes no past deadline.
    days.now -= timedelta(hours=3)
    days.build("2024-03-10", "fine")
    days.build("2024-03-08", "fine")
    days.now += timedelta(hours=3)
    assert days.end() == (4, 2, [])


def test_steps_enforce_the_deadlines_that_slo_shows(days):
    days.define(enforce=2)
    days.build("2024-03-07", "fine")
    days.end()
    days.build("2024-03-07")
    days.end()
    assert "the on_time budget of pipeline default is red" in days.build("2024-03-09", "fine", code=1)


def test_each_hour_since_the_last_tick_and_each_of_its_regions_is_due(days):
    hours = 'dg.TimeWindowPartitionsDefinition("2024-03-07_00", "%Y-%m-%d_%H", cron_schedule="0 */12 * * *")'
    regions = 'dg.StaticPartitionsDefinition(["n", "s"])'
    days.define(f'dg.MultiPartitionsDefinition({{"at": {hours}, "region": {regions}}})')
    for key in ("2024-03-07_00|n", "2024-03-07_12|n", "2024-03-07_12|s"):
        days.build(key, "fine")
    assert days.end() == (1, 1, ["2024-03-07_00|s"])


def test_a_failed_partition_a_stale_reader_and_a_waiting_file_are_late(days, lab):
    days.now = datetime.now(UTC).replace(hour=6, minute=10) + timedelta(days=1)
    days.define('dg.StaticPartitionsDefinition(["a", "b", "c"])', READER)
    days.build("a", "fine", "data reader")
    days.build("b", "bad", code=1)
    assert days.end() == (1, 1, ["b"])
    days.build("a", None, "data reader")
    assert days.end() == (2, 2, ["b"])
    days.build("b", "mended", "data reader")
    assert days.end() == (3, 2, [])
    days.build("b", "revised")
    days.build("a", None, "reader")
    assert days.end() == (4, 3, ["b"])
    days.build("b", None, "data reader")
    assert days.end() == (5, 3, [])
    lab.write("in/c.txt", "never run")
    days.build("a", None, "data reader")
    assert days.end()[2] == ["c"]


def test_what_never_ran_is_late_and_is_not_stopped_from_starting(days):
    days.define(more=READER, enforce=2)
    assert days.end() == (1, 1, ["data", "reader"])
    days.build("2024-03-08", "fine")
    assert days.end() == (1, 1, ["reader"])
    days.build("2024-03-09", "fine")
    assert days.end() == (2, 2, ["reader"])
    assert run("slo --json")[0]["enforced_band"] == "green"
    days.build("2024-03-10", "fine", "data reader")
    assert days.end()[2] == []


def test_a_failure_that_only_dagster_heard_of_misses_the_deadline(days, lab, monkeypatch):
    lab.write("dagster/dagster.yaml", "telemetry: {enabled: false}")
    monkeypatch.setenv("DAGSTER_HOME", str(lab.folder / "dagster"))
    failing = '@dg.asset(io_manager_key="other")\ndef export():\n    raise ValueError'
    days.define(partitions='dg.StaticPartitionsDefinition(["a"])', more=failing)
    path = Path("definitions.py")
    path.write_text(path.read_text().replace("io_manager})", 'io_manager, "other": dg.InMemoryIOManager()})'))
    # Dagster's own clock dates the failure, so the deadline comes after that.
    days.now = (datetime.now(UTC) + timedelta(days=1)).replace(hour=6, minute=10)
    days.build("a", "fine", "", code=1)
    assert days.end() == (1, 1, ["export"])
