"""Mishaps that users of data pipelines meet, each played through assets and the `kfm` command."""

import json
import signal
import subprocess
import sys
from collections import defaultdict

import dagster as dg
import pandas as pd
import pytest

import kfm_dagster as kfm
from tests.cli import shell

# A file, a public copy of its text, and a reader of that.
CHAIN = """
def ran(name):
    with open("bodies", "a") as file:
        print(name, file=file)

@kfm.asset(source=kfm.Source("in.txt"))
def raw(step: kfm.Step):
    ran("raw")
    return step.source.read_text()

@kfm.asset(governance=kfm.Governance(care_label="public", license="CC0-1.0", steward="Data office"))
def shown(raw):
    "The text."
    return {"text": raw}

@kfm.asset
def reader(shown):
    return shown["text"]
"""
KILLED = """
import os, signal, sys
from kfm_dagster.cli.main import main
from kfm_dagster.model import failpoints

failpoints.observers.append(lambda point: point == sys.argv[1] and os.kill(os.getpid(), signal.SIGKILL))
main(["materialize", "raw"])
"""
SUITE = {"expectations": [{"type": "expect_column_values_to_be_unique", "kwargs": {"column": "id"}}]}
YEARS = dg.StaticPartitionsDefinition(["1950", "1951", "1952"])


def publish(lab, *texts):
    """Run the chain on each text in turn. Gives the checksums of `shown`."""
    shell.define(CHAIN)
    checksums = []
    for text in texts:
        lab.write("in.txt", text)
        shell.run("materialize")
        checksums.append(lab.state("shown").artifact.checksum)
    return checksums


def kill_raw_at(point):
    done = subprocess.run([sys.executable, "-c", KILLED, point], capture_output=True, text=True)
    assert done.returncode == -signal.SIGKILL, done.stderr


def lineage(lab, job):
    lines = (lab.folder / "home/openlineage.jsonl").read_text().splitlines()
    return [event for event in map(json.loads, lines) if event["job"]["name"] == job]


def lineage_runs(lab, job):
    runs = defaultdict(list)
    for event in lineage(lab, job):
        runs[event["run"]["runId"]].append(event["eventType"])
    return list(runs.values())


def mentions(lab, checksum):
    """The files under public/ that name the checksum, in their path or in their text."""
    digest, top = checksum.partition(":")[2], lab.folder / "home/store/public"
    files = [path for path in top.rglob("*") if path.is_file()]
    return {str(path.relative_to(top)) for path in files if digest in f"{path} {path.read_text()}"}


def yearly(lab, bodies):
    """Two partitioned assets. The second fails for a year while a file of that name exists."""
    for year in YEARS.get_partition_keys():
        lab.write(f"{year}.txt", year)

    @kfm.asset(source=kfm.Source("{partition}.txt"), partitions_def=YEARS, code_version="1")
    def raw(step: kfm.Step):
        bodies.append(f"raw {step.partition}")
        return int(step.source.read_text())

    @kfm.asset(partitions_def=YEARS, code_version="1")
    def doubled(step: kfm.Step, raw):
        bodies.append(f"doubled {step.partition}")
        if (lab.folder / f"broken {step.partition}").exists():
            raise ValueError("broken")
        return 2 * raw

    return raw, doubled


def backfill(lab, assets, *, in_one_run, failing=None):
    if in_one_run:
        return [lab.run(*assets, span=("1950", "1952"), ok=not failing)]
    return [lab.run(*assets, partition=year, ok=year != failing) for year in YEARS.get_partition_keys()]


@pytest.mark.parametrize("in_one_run", [False, True])
def test_a_backfill_of_duplicates_materializes_every_partition_and_runs_no_body(lab, in_one_run):
    bodies = []
    assets = yearly(lab, bodies)
    backfill(lab, assets, in_one_run=True)
    bodies.clear()

    runs = backfill(lab, assets, in_one_run=in_one_run)

    events = [each.materialization for run in runs for each in run.result.get_asset_materialization_events()]
    assert sorted((each.asset_key.to_user_string(), each.partition) for each in events) == [
        (name, year) for name in ("doubled", "raw") for year in YEARS.get_partition_keys()
    ]
    assert {each.metadata["kfm/outcome"].value for each in events} == {"duplicate"}
    assert bodies == []


@pytest.mark.parametrize("in_one_run", [False, True])
def test_a_repeated_backfill_runs_only_the_work_that_failed(lab, in_one_run):
    bodies = []
    assets = yearly(lab, bodies)
    broken = lab.write("broken 1951", "")
    backfill(lab, assets, in_one_run=in_one_run, failing="1951")
    broken.unlink()
    bodies.clear()

    backfill(lab, assets, in_one_run=in_one_run)

    assert bodies == ["doubled 1951"]
    assert lab.io.load("doubled", "1951") == 3902


def test_an_eager_asset_runs_its_body_only_when_the_upstream_bytes_change(lab):
    bodies, cursor = [], None

    @kfm.asset(source=kfm.Source("in.txt"))
    def raw(step: kfm.Step):
        return step.source.read_text().strip()

    @kfm.asset(automation_condition=dg.AutomationCondition.eager(), code_version="1")
    def loud(raw):
        bodies.append(raw)
        return raw.upper()

    defs = dg.Definitions(assets=[raw, loud], resources={"io_manager": lab.io})

    def tick():
        nonlocal cursor
        evaluated = dg.evaluate_automation_conditions(defs, lab.instance, cursor=cursor)
        cursor = evaluated.cursor
        if evaluated.total_requested:
            lab.run(raw, loud, selection=[loud])
            # Dagster misses an upstream update that it first sees together with the asset's own.
            tick()

    tick()
    for text, outcome in [("a", "published"), ("a", "duplicate"), ("a\n", "unchanged"), ("b", "published")]:
        lab.write("in.txt", text)
        assert lab.run(raw).outcomes == {"raw": outcome}
        tick()

    assert bodies == ["a", "b"]
    assert lab.io.load("loud") == "B"


def test_the_retry_of_a_run_killed_after_its_commit_is_a_duplicate_and_is_announced_once(lab):
    shell.define(CHAIN)
    lab.write("in.txt", "one")
    kill_raw_at("committed")
    assert lab.events() == []

    assert shell.outcomes("materialize raw") == {"raw": "duplicate"}

    assert (lab.folder / "bodies").read_text() == "raw\n"
    assert [each["payload"]["sequence"] for each in lab.events()] == [1]
    assert lineage_runs(lab, "raw") == [["START", "COMPLETE"]]


def test_a_killed_run_gets_one_terminal_lineage_event(lab):
    shell.define(CHAIN)
    lab.write("in.txt", "one")
    kill_raw_at("body_ran")

    assert shell.outcomes("materialize raw") == {"raw": "published"}
    shell.run("outbox drain")

    assert lineage_runs(lab, "raw") == [["START", "FAIL"], ["START", "COMPLETE"]]


def test_lineage_after_a_rollback_names_the_version_that_was_read(lab):
    good, _ = publish(lab, "good", "bad")
    shell.run("rollback shown --reason wrong")

    assert shell.outcomes("materialize reader")["reader"] == "reused"

    assert lab.io.load("reader") == "good"
    last = lineage(lab, "reader")[-1]
    assert last["eventType"] == "COMPLETE"
    assert [(each["name"], each["facets"]["version"]["datasetVersion"]) for each in last["inputs"]] == [
        ("shown", good)
    ]


def test_a_rollback_is_announced_and_the_catalogues_follow_it(lab):
    good, bad = publish(lab, "good", "bad")
    naming_the_head = {name for name in mentions(lab, bad) if not name.startswith("data/")}
    assert "dcat.ttl" in naming_the_head
    assert any(name.startswith("stac/") for name in naming_the_head)

    shell.run("rollback shown --reason wrong")

    assert mentions(lab, bad) == set()
    assert {name for name in naming_the_head if name.startswith(("stac/", "dcat"))} <= mentions(lab, good)
    announced = [each["payload"]["checksum"] for each in lab.events() if each["dataset_id"] == "shown"]
    assert announced == [good, bad, good]


def test_a_purged_head_leaves_the_catalogues(lab):
    [checksum] = publish(lab, "private after all")
    assert "dcat.ttl" in mentions(lab, checksum)

    shell.run("purge shown --downstream --reason asked --yes")

    assert mentions(lab, checksum) == set()


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ({"YEAR": [1950], "year": [2050]}, "1 of 1 rows fail year"),
        ({"year": pd.Series([], dtype="int64")}, "no rows"),
        ({"year": [float("nan")]}, "rows of year are null"),
    ],
    ids=["a twin column in capitals", "no rows", "only nulls"],
)
def test_a_table_that_could_slip_past_its_gate_is_rejected_and_the_last_good_one_stays(lab, table, cause):
    import great_expectations.expectations as gxe

    gate = kfm.Expectations(
        [gxe.ExpectColumnValuesToBeBetween(column="year", min_value=1950, max_value=2000)]
    )

    def giving(columns):
        return kfm.asset(name="years", gates=[gate])(lambda: pd.DataFrame(columns))

    good = {"YEAR": [2050], "year": [1950]}
    passed = lab.run(giving(good))
    assert (
        passed.checks["expectations"].metadata["kfm/checksum"].value
        == (passed.metadata("years")["kfm/checksum"])
    )

    ran = lab.run(giving(table), ok=False)

    assert ran.outcomes == {"years": "rejected"}
    assert cause in ran.checks["expectations"].description
    assert lab.io.load("years").to_dict("list") == good


def test_a_duplicate_in_a_new_process_reports_its_saved_suite_without_importing_great_expectations(lab):
    lab.write("suite.json", json.dumps(SUITE))
    lab.write("in.csv", "id\n1\n2\n")
    shell.define("""
        @kfm.asset(source=kfm.Source("in.csv"), gates=[kfm.Expectations("suite.json")])
        def table(step: kfm.Step):
            return pd.read_csv(step.source)
    """)
    assert shell.outcomes("materialize") == {"table": "published"}
    script = """
import json, sys, dagster as dg, definitions
ran = dg.materialize(definitions.assets, resources=definitions.resources)
outcome = ran.asset_materializations_for_node("table")[0].metadata["kfm/outcome"].value
passes = [each.passed for each in ran.get_asset_check_evaluations()]
print(json.dumps([outcome, passes, "great_expectations" in sys.modules]))
"""

    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == ["duplicate", [True], False]
