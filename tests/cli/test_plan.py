"""`kfm plan`, and what `kfm materialize` makes of it."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import dagster as dg
import pytest
import sqlalchemy as sa

from kfm_dagster.ledger import attempts
from tests.cli.shell import PIPELINE, define, deliver, name, outcomes, run
from tests.servers import wait_for

pytestmark = pytest.mark.usefixtures("lab")


def plan(arguments="", code=0):
    return {name(each): each for each in run(f"plan {arguments} --json", code=code)["slots"]}


def needs(arguments=""):
    """What is not current, as in {"raw[1]": "run freeze"}."""
    found = {
        slot: f"{each['action']} {each['blocked_by'] or ''}".strip() for slot, each in plan(arguments).items()
    }
    return {slot: need for slot, need in found.items() if need != "current"}


def said(slot, arguments=""):
    return " ".join(plan(arguments)[slot]["reasons"])


@pytest.fixture
def built():
    define(PIPELINE)
    deliver("1_1", 2)
    deliver("2_1", 3)
    run("materialize")


@pytest.fixture
def dagster_home(lab, monkeypatch):
    monkeypatch.setenv("DAGSTER_HOME", str(lab.write("d/dagster.yaml", "telemetry: {enabled: false}").parent))
    with dg.DagsterInstance.get() as instance:
        yield instance


def test_a_first_plan_makes_no_ledger_and_adds_no_partition(dagster_home):
    define(PIPELINE)
    assert needs() == {"total": "absent"}
    deliver("1_1", 2)
    assert needs() == {"raw[1]": "run", "counts[1]": "run", "total": "run"}
    assert plan()["raw[1]"]["seconds"] is None
    assert (Path("home").exists(), dagster_home.get_dynamic_partitions("years")) == (False, [])


def test_a_revision_is_named_and_what_it_reaches_may_run(built):
    run("plan --check")
    deliver("2_2", 4)
    assert needs() == {"raw[2]": "run", "counts[2]": "maybe", "total": "maybe"}
    assert plan(code=1, arguments="--check")["raw[2]"] | {"seconds": 0} == {
        "dataset": "raw",
        "partition": "2",
        "action": "run",
        "blocked_by": None,
        "reasons": ["The source is now in/2_2.csv.", "Next: kfm materialize raw --partition 2"],
        "seconds": 0,
    }
    assert list(plan("counts --partition 2")) == ["counts[2]"]
    assert "1 run, 2 maybe. Expected time in bodies:" in run("plan")
    assert "has the partition '7'" in run("plan --partition 7", code=2)
    assert "no dataset 'rwa'" in run("plan rwa", code=2)


def test_readers_of_a_stored_result_are_planned_on_its_bytes(built):
    deliver("1_1", 9)
    run("materialize")
    deliver("1_1", 2)
    assert needs() == dict.fromkeys(["raw[1]", "counts[1]", "total"], "reuse")
    assert "3 reused" in run("materialize")


def test_each_obstacle_has_its_code(built, lab):
    deliver("1_2", 500)
    deliver("2_2", -1)
    run("materialize", code=1)
    assert needs() == {"counts[1]": "reuse hold", "counts[2]": "run rejection", "total": "maybe input"}
    assert "kfm approve counts --partition 1" in said("counts[1]")
    run("rollback raw --partition 1 --reason bad")
    deliver("2_3", 5)
    run("freeze raw --reason audit")
    assert needs("raw") == {"raw[1]": "reuse rollback", "raw[2]": "run freeze"}
    run("purge total --reason asked --yes")
    run("unfreeze raw --reason done")
    deliver("2_3", 3)
    run("materialize raw counts")
    assert needs("total") == {"total": "run purge"}


def test_gates_labels_lost_bytes_and_orphans(built, lab):
    define(PIPELINE.replace("< 100", "< 50"))
    assert needs() == {"counts[1]": "check", "counts[2]": "check"}
    assert "checked again by: modest." in said("counts[1]")
    define(PIPELINE.replace('"public"', '"sensitive"'))
    assert needs() == {"counts[1]": "check", "counts[2]": "check", "total": "check"}
    assert len(lab.public()) == 2
    define(PIPELINE.partition("@kfm.asset(ins=")[0])
    assert needs() == needs("total") == {"total": "orphan"}
    define(PIPELINE)
    lab.engine.store.erase(lab.state("total").artifact.checksum)
    assert (needs(), outcomes("materialize total")) == ({"total": "run"}, {"total": "rebuilt"})


def test_config_volatile_and_plain_assets(lab):
    define("""
        class Scale(dg.Config):
            factor: int

        @kfm.asset(volatile=False)
        def scaled(config: Scale):
            return config.factor

        @dg.asset
        def plain():
            return 1

        @dg.asset(io_manager_key="other")
        def elsewhere():
            return 1

        @kfm.asset
        def after(plain, elsewhere):
            return plain + elsewhere
    """)
    for factor in (2, 3):
        lab.write(f"{factor}.yaml", f"ops: {{scaled: {{config: {{factor: {factor}}}}}}}")
    assert needs("scaled") == {"scaled": "run declaration"}
    run("materialize --config 2.yaml")
    assert needs("--config 2.yaml") == {"plain": "always", "after": "always"}
    assert "Config factor changed." in said("scaled", "--config 3.yaml")
    assert needs("scaled") == {}
    assert run("status scaled --json")["slots"][0]["action"] == "current"
    assert run("materialize scaled --config 2.yaml --json")[0]["run_id"] is None


CODE = """
    LIMIT, OTHER = 1, 2

    class Tool:
        def first(self):
            return 10

        def second(self):
            return 20

    def helper():
        return LIMIT + Tool().first()

    double = lambda n: n * 2

    @kfm.asset(volatile=False)
    def value():
        return double(helper()) + 100
"""


@pytest.mark.parametrize(
    ("edits", "names"),
    [
        ({"= 1, 2": "= 5, 2"}, "LIMIT"),
        ({"return 10": "return 11"}, "Tool.first"),
        ({"LIMIT + Tool": "LIMIT + OTHER + Tool"}, "helper"),
        ({"n * 2": "n * 3"}, "double"),
        ({"+ 100": "+ 101", "return 20": "return 21"}, "Tool.second, value"),
    ],
)
def test_a_change_of_code_names_what_differs_and_only_that(edits, names, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    define(code := CODE)
    run("materialize")
    for old, new in edits.items():
        code = code.replace(old, new)
    define(code)
    assert plan()["value"]["reasons"][0] == f"The code changed ({names})."


def test_the_number_of_queries_does_not_grow_with_the_partitions(lab, ledger_url, monkeypatch):
    monkeypatch.setenv("KFM_LEDGER_URL", ledger_url)
    monkeypatch.setattr("kfm_dagster.ledger.slots._MOST_NAMED", 4)
    define(PIPELINE + "\n@kfm.asset(partitions_def=years)\ndef effect(raw):\n    pass\n")
    define(
        Path("definitions.py").read_text().partition("\nassets =")[0]
        + "\n@kfm.asset(deps=[effect])\ndef last():\n    return 1\n"
    )
    counts = []
    for size in (3, 9):
        for n in (2, 3):
            for year in range(size):
                deliver(f"{year}_1", n)
            run("materialize")
        for year in range(size):
            deliver(f"{year}_1", 2)
        statements = []

        def note(connection, cursor, statement, *_, statements=statements):
            statements.append(statement)

        sa.event.listen(sa.Engine, "before_cursor_execute", note)
        try:
            assert [needs()[each] for each in ("counts[0]", "total", "effect[0]", "last")] == [
                "reuse",
                "reuse",
                "run",
                "maybe",
            ]
        finally:
            sa.event.remove(sa.Engine, "before_cursor_execute", note)
        ours = [each for each in statements if "kfm_" in each]
        assert {each.split()[0] for each in ours} == {"SELECT"}
        counts.append(len(ours))
    assert counts[0] == counts[1]


def test_current_slots_get_no_run_but_are_delivered_reported_and_recorded_once(lab, monkeypatch, request):
    define(PIPELINE)
    deliver("1_1", 2)
    deliver("2_1", 3)
    (blocked := lab.engine.home / "events.jsonl").mkdir(parents=True)
    run("materialize")
    blocked.rmdir()
    run("outbox retry")
    instance = request.getfixturevalue("dagster_home")
    assert set(outcomes("materialize").values()) == {"duplicate"}
    assert (instance.get_runs(), len(lab.events())) == ([], 5)
    assert instance.get_materialized_partitions(dg.AssetKey("counts")) == {"1", "2"}
    with lab.engine.session() as session:
        checks = [str(each.slot) for each in attempts.since(session) if each.outcome == "duplicate"]
    assert checks == ["raw", "counts", "total"]


def test_an_asset_with_a_check_or_a_hook_of_its_own_still_gets_its_run():
    define("""
        @dg.success_hook
        def tell(context):
            pass

        hooked = kfm.asset(name="hooked", volatile=False, hooks={tell})(lambda: 1)
        checked = kfm.asset(name="checked", volatile=False)(lambda: 1)
        gated = kfm.asset(name="gated", volatile=False, gates=[lambda _: True])(lambda: 1)

        @dg.asset_check(asset=checked)
        def fine():
            return dg.AssetCheckResult(passed=True)
    """)
    run("materialize")
    assert {each["dataset"] for each in run("materialize --json") if each["run_id"]} == {"hooked", "checked"}


def test_a_current_slot_ends_its_failure_and_damage_is_still_repaired(built, lab):
    lab.write("in/1_1.csv", "")
    run("materialize", code=1)
    deliver("1_1", 2)
    assert set(outcomes("materialize").values()) == {"duplicate"}
    assert run("report --json")["attention"] == []
    stored = Path(lab.engine.store.uri(lab.state("total").artifact).removeprefix("file://"))
    stored.write_text("8")
    assert (needs(), outcomes("materialize")["total"]) == ({}, "rebuilt")


def test_a_fan_in_sees_the_partitions_that_an_earlier_asset_has_just_added(lab):
    define("""
        parts = dg.DynamicPartitionsDefinition(name="parts")

        @dg.asset
        def listing(context):
            context.instance.add_dynamic_partitions("parts", Path("keys").read_text().split())
            return 1

        @kfm.asset(partitions_def=parts)
        def each(step: kfm.Step, listing):
            return step.partition

        @kfm.asset
        def every(each: dict):
            return sorted(each)
    """)
    for keys in ("a", "a b"):
        lab.write("keys", keys)
        run("materialize")
    assert lab.io.load("every") == ["a", "b"]


RAIN = """
    @kfm.asset(source=kfm.Source("in/rain_{revision}.csv"))
    def rain(step: kfm.Step):
        return step.source.read_text()
"""


@pytest.mark.parametrize("stray", ["old", "v1 (copy)", "v1.bak", "2024-01-05"])
@pytest.mark.parametrize("cleared", [False, True], ids=["beside the real file", "after it was cleared away"])
def test_a_stray_file_blocks_its_slot_until_it_is_deleted(lab, stray, cleared):
    define(RAIN)
    first = lab.write("in/rain_v1.csv", "one")
    run("materialize")
    if cleared:
        first.unlink()
    path = lab.write(f"in/rain_{stray}.csv", "stray")
    assert needs() == {"rain": "run source"}
    for text in (said("rain"), run("materialize", code=1)):
        assert f"in/rain_{stray}.csv" in text
        assert "in/rain_v1.csv" in text
    assert run("report --json")["attention"] == ["rain failed"]
    path.unlink()
    lab.write("in/rain_v2.csv", "two")
    assert (outcomes("materialize"), lab.io.load("rain")) == ({"rain": "published"}, "two")


def test_a_stray_file_that_was_published_is_forgotten_with_its_deletion(lab):
    define(RAIN)
    stray = lab.write("in/rain_old.csv", "stray")
    run("materialize")
    stray.unlink()
    lab.write("in/rain_v1.csv", "one")
    run("materialize")
    assert lab.io.load("rain") == "one"


def test_a_late_older_revision_loses_to_a_file_that_has_gone_and_a_gone_folder_blocks(lab):
    define(RAIN)
    newer = lab.write("in/rain_v2.csv", "two")
    run("materialize")
    newer.unlink()
    lab.write("in/rain_v1.csv", "one")
    [ending] = run("materialize --json")
    assert (needs(), ending["outcome"]) == ({}, "duplicate")
    assert all("in/rain_v1.csv is an older revision" in each for each in (said("rain"), ending["reason"]))
    shutil.rmtree("in")
    assert needs() == {"rain": "run source"}
    assert run("report --json")["attention"] == ["rain is blocked"]


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("policy", [None, "dg.RetryPolicy(max_retries=3)"])
def test_after_a_signal_materialize_starts_nothing_more(lab, stop, policy):
    define(f"""
        import time

        def body(context):
            with open("started", "a") as log:
                log.write(context.asset_key.to_user_string())
            time.sleep(60)

        a, b = (kfm.asset(name=each, retry_policy={policy})(body) for each in "ab")
    """)
    with subprocess.Popen(
        [sys.executable, "-m", "kfm_dagster.cli", "materialize"], stderr=subprocess.PIPE
    ) as process:
        wait_for(lambda: Path("started").exists() and Path("started").read_text(), "the first body")
        os.kill(process.pid, stop)
        said = process.communicate(timeout=50)[1].decode()
    assert (process.returncode, Path("started").read_text()) == (128 + stop, "a")
    assert f"Stopped by {stop.name}" in said
