"""A change to the example's cleaning step, from a branch into production, on NOAA's real files."""

import hashlib
import os
import shutil
from pathlib import Path

import pytest
import sqlalchemy as sa

from kfm_dagster.example import storms
from kfm_dagster.ledger.schema import metadata
from tests.cli.shell import name, outcomes, run
from tests.lab import Lab

# STORM_YEARS=all takes every file.
YEARS = ("d",) if os.environ.get("STORM_YEARS") == "all" else ("d1950", "d1956", "d1965")
REVISIONS = {"1956": "d1956_c20170717", "1965": "d1965_c20190301"}
FOOTER = """
defs = dg.Definitions(
    assets(Path("in"), dg.DynamicPartitionsDefinition(name="years")),
    resources={{"io_manager": kfm.IdempotentIOManager(home="home", **{settings!r})}},
)
"""
UPPER_CASE_TYPES = ("EVENT_TYPE.str.title()", "EVENT_TYPE.str.upper().str.strip()")
NOT_1950 = (
    "begins_in_its_year,\n",
    "begins_in_its_year,\n            after_1950,\n",
    "def begins_in_its_year(",
    "def after_1950(events):\n    return bool((events.year > 1950).all())\n\n\ndef begins_in_its_year(",
)


class Storms(Lab):
    def __init__(self, folder, files, **settings):
        super().__init__(folder, **settings)
        self.files, self.settings = files, settings
        shutil.copy(Path(storms.__file__).with_name("kansas_clean.json"), folder)
        Path("in").mkdir()

    def deploy(self, *edits):
        code = Path(storms.__file__).read_text()
        for old, new in zip(edits[::2], edits[1::2], strict=True):
            assert code.count(old) == 1
            code = code.replace(old, new)
        self.write("definitions.py", code + FOOTER.format(settings=self.settings))

    def deliver(self, *parts, but=()):
        for path in self.files.iterdir():
            if any(f"_{each}" in path.name for each in parts) and not any(each in path.name for each in but):
                shutil.copyfile(path, Path("in", path.name))

    def everything(self):
        """Each row of the ledger, each object of the store, and a digest of an embedded ledger's files."""
        with self.engine.session(guarded=False) as session:
            rows = {
                each.name: sorted(map(repr, session.execute(sa.select(each))))
                for each in metadata.sorted_tables
            }
        halves = (self.engine.store.private, self.engine.store.public)
        blobs = {half.url(each.key): (each, half.read(each.key)) for half in halves for each in half.list("")}
        files = (each for each in self.engine.home.iterdir() if each.is_file() and "-shm" not in each.name)
        return rows, blobs, {each.name: hashlib.sha256(each.read_bytes()).digest() for each in files}


@pytest.fixture(params=["sqlite and a folder", "postgres and minio"])
def production(request, tmp_path, monkeypatch, shared):
    monkeypatch.chdir(tmp_path)
    settings = {}
    if request.param.startswith("postgres"):
        ledger, bucket = request.getfixturevalue("postgres").database(), request.getfixturevalue("bucket")
        settings = {"ledger_url": ledger, "store_url": f"s3://{bucket}/kfm"}
        branches = request.getfixturevalue("postgres").database()
        monkeypatch.setenv("KFM_BRANCH_LEDGER_URL", f"{branches}?options=-csearch_path%3D{{branch}}")
        monkeypatch.setenv("KFM_BRANCH_STORE_URL", f"s3://{bucket}/branches/{{branch}}")
    return Storms(tmp_path, shared / "data/storm_events", **settings)


def bodies(ended):
    return {name(each) for each in ended if each["body_ran"]}


def test_a_change_is_tried_staged_and_published_with_no_second_run(production):
    production.deploy()
    production.deliver(*YEARS, but=REVISIONS.values())
    first = run("materialize --json")
    years = [each.slot.partition for each in production.engine.heads("kansas_clean")]
    reached = {*(f"kansas_clean[{each}]" for each in years), "storm_summary"}
    before, sent = production.everything(), len(production.events(None))

    production.deploy(*UPPER_CASE_TYPES)
    assert bodies(run("--branch types materialize --json")) == reached
    clean, summary = run("--branch types diff --json")["datasets"]
    rows = sum(len(production.io.load("kansas_clean", each)) for each in years)
    assert (clean["partitions"]["changed"], summary["partitions"]["changed"]) == (len(years), 1)
    assert clean["rows"] == {"added": 0, "removed": 0, "changed": rows}
    assert {(*each["matched_by"], *each["changed_columns"]) for each in clean["details"]} == {
        ("event_id", "event_type")
    }
    assert production.everything() == before

    heads = production.engine.heads("kansas_clean")
    staged = run("branch stage types --reason merged --json")["results"]
    assert {name(each) for each in staged if each["staged"] and each["reuse"]} == reached
    assert (production.engine.heads("kansas_clean"), len(production.events(None))) == (heads, sent)
    run("branch delete types")
    assert {name(each) for each in run("plan --json")["slots"] if each["action"] == "reuse"} == reached
    ended = run("materialize --json")
    assert bodies(ended) == set()
    assert {name(each) for each in ended if each["outcome"] == "reused"} == reached
    told = [{"dataset": each["dataset_id"], **each} for each in production.events(None)[sent:]]
    assert sorted(map(name, told)) == sorted(reached)
    assert set(production.io.load("storm_summary").event_type) >= {"TORNADO", "HAIL"}
    run("verify --deep")
    assert outcomes("replay kansas_clean") | outcomes("replay storm_summary") == dict.fromkeys(
        reached, "replayed"
    )
    print(
        f"{len(first)} slots, {len(reached)} bodies on the branch, {rows} rows changed, {len(told)} announced"
    )

    # The next change meets a production that has moved on, and has a gate of its own.
    lower = ("EVENT_TYPE.str.title()", "EVENT_TYPE.str.lower()")
    production.deploy(*lower)
    run("--branch lower materialize")
    production.deliver(*REVISIONS.values())
    production.deploy(*lower, *NOT_1950)
    left = {
        name(each)
        for each in run("branch stage lower --reason merged --json")["results"]
        if not each["reuse"]
    }
    assert left == {"kansas_clean[1956]", "kansas_clean[1965]", "storm_summary"}
    stays = production.state("kansas_clean", "1950").artifact
    ended = run("materialize storms kansas kansas_clean --json", code=1)
    assert bodies(ended) == {
        *("storms[1956]", "kansas[1956]", "storms[1965]", "kansas[1965]", "kansas_clean[1965]")
    }
    assert {name(each): each["outcome"] for each in ended if each["dataset"] == "kansas_clean"} == {
        **{f"kansas_clean[{each}]": "reused" for each in years},
        **{"kansas_clean[1950]": "rejected", "kansas_clean[1965]": "published"},
    }
    assert production.state("kansas_clean", "1950").artifact == stays
    run("verify")
