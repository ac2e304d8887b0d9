"""How far labels, withdrawals, rollbacks and missing results reach along a chain."""

import json
from pathlib import Path

from tests.cli.shell import define, outcomes, run

CHAIN = """
PUBLIC = kfm.Governance(care_label="public", license="MIT", steward="Data office")

def even(text):
    return kfm.Verdict(text != "odd", "it is odd", "hold")

@kfm.asset(source=kfm.EventSource(allow=[str(Path.cwd())]), governance=PUBLIC, description="In.")
def first(step: kfm.Step):
    return step.source.read_text()

@kfm.asset(gates=[even], governance=PUBLIC, description="Out.")
def second(first):
    return first.strip()
"""


def submit(version, text, **more):
    Path(version).write_text(text)
    envelope = {
        "dataset_id": "first",
        "version": version,
        "source_uri": str(Path(version).absolute()),
        "event_id": version,
    }
    Path("envelope.json").write_text(json.dumps({**envelope, **more}))
    run("events submit envelope.json")


def test_a_stricter_label_on_a_repeated_envelope_applies_before_any_reader_runs(lab):
    define(CHAIN)
    submit("v1", "secret")
    run("materialize first")
    submit("v1", "secret", care_label="restricted")
    assert outcomes("materialize second", code=1) == {"second": "held"}
    assert not lab.public()


def test_a_result_from_a_withdrawn_revision_cannot_be_approved(lab):
    define(CHAIN)
    submit("v1", "even")
    run("materialize")
    submit("v2", "odd")
    run("materialize", code=1)
    run("events withdraw v2 --reason wrong")
    run("materialize first")
    assert "has been withdrawn" in run("approve second --reason fine --yes", code=1)


def test_a_rollback_names_what_lies_behind_another_io_manager(lab):
    define("""
    @kfm.asset(volatile=False)
    def first():
        return 1

    @dg.asset(io_manager_key="other")
    def elsewhere(first):
        return first

    @kfm.asset
    def last(elsewhere):
        return elsewhere
    """)
    run("materialize")
    assert run("rollback first --downstream --reason bad --json")["out_of_reach"] == ["elsewhere", "last"]


def test_the_reader_of_a_body_that_gives_nothing_is_absent(lab):
    define("""
    @kfm.asset(volatile=False, output_required=False)
    def first():
        yield from ()

    @kfm.asset
    def second(first):
        return first
    """)
    run("materialize")
    assert [each["action"] for each in run("plan --check --json")["slots"]] == ["always", "absent"]


def test_a_dated_copy_beside_numbered_revisions_blocks_the_slot(lab):
    define("""
    @kfm.asset(source=kfm.Source("rain_{revision}.txt"))
    def rain(step: kfm.Step):
        return step.source.name
    """)
    for name in ("v1", "20240101"):
        Path(f"rain_{name}.txt").write_text(name)
    [slot] = run("plan --json")["slots"]
    assert (slot["blocked_by"], "rain_20240101.txt" in slot["reasons"][0]) == ("source", True)
