import runpy
import subprocess
from pathlib import Path

import dagster as dg
import pytest
from dagster._core.definitions.reconstruct import ReconstructableRepository

import kfm_dagster as kfm
from kfm_dagster.engine.admin import rollback
from kfm_dagster.engine.queries import records
from tests.cli.shell import PIPELINE, define, deliver, outcomes, run
from tests.conftest import needs
from tests.lab import SILENT
from tests.outputs.test_multi_asset import SPLIT
from tests.plugin.launching import ASKED, Launchpad, forms_in

RAW = {"dataset": "raw", "partition": "1", **ASKED}
COUNTS = {"dataset": "counts", "partition": "1", **ASKED}


@pytest.fixture
def launch(lab):
    define(PIPELINE)
    deliver("1_1", 2)
    run("materialize")
    return Launchpad(lab.instance)


def publish(*values):
    for each in values:
        deliver(f"1_{each}", each)
        run("materialize raw")


def raw(lab):
    return lab.io.load("raw", "1").n.iloc[1]


def twice(lab, launch, action, **form):
    """The first run, after which neither the same form nor a re-execution has decided anything."""
    first = launch(action, **form)
    decided = records.audit(lab.engine, None)
    assert any(each.get("reason") == form["reason"] for each in decided)
    launch(action, **form)
    launch.again(first)
    assert records.audit(lab.engine, None) == decided
    return first


def overtaken(lab, launch, first):
    decided = records.audit(lab.engine, None)
    assert "things have changed since" in launch.again(first, ok=False).text
    assert records.audit(lab.engine, None) == decided


def test_a_rollback_goes_back_once_however_often_it_runs(lab, launch):
    publish(3, 4, 5)
    first = twice(lab, launch, "rollback", **RAW)
    assert raw(lab) == 4
    assert "for this reason already" in launch("rollback", ok=False, downstream=True, **RAW).text
    publish(6)
    overtaken(lab, launch, first)
    assert raw(lab) == 6
    launch("rollback", **RAW)
    assert raw(lab) == 4
    twice(lab, launch, "rollback", **{**RAW, "reason": "that one is bad too"})
    assert raw(lab) == 3


def test_a_retry_after_a_death_past_the_commit_only_tells_dagster(lab, launch, monkeypatch):
    publish(3, 4)

    def die(point):
        if point == "rollback.committed":
            raise RuntimeError("Wichita")

    with monkeypatch.context() as patch:
        patch.setattr(rollback.failpoints, "reached", die)
        first = launch("rollback", ok=False, **RAW)
    assert "RuntimeError was raised" in first.text
    assert "Wichita" not in first.text.replace('RuntimeError("Wichita")', "")
    launch.again(first)
    assert raw(lab) == 3
    shown = lab.instance.get_latest_materialization_event(dg.AssetKey("raw")).asset_materialization
    assert shown.metadata["kfm/checksum"].value == lab.state("raw", "1").artifact.checksum


def test_a_launch_waits_for_another_of_the_same_form(lab, launch, monkeypatch):
    publish(3, 4, 5)
    file, plan = Path("definitions.py"), rollback.rollback_plan.of_slot
    file.write_text(file.read_text().replace('home="home"', 'home="home", lock_timeout=0.01'))

    def beside_another(*arguments):
        monkeypatch.setattr(rollback.rollback_plan, "of_slot", plan)
        assert "lock on the form" in Launchpad(lab.instance)("rollback", ok=False, **RAW).text
        return plan(*arguments)

    monkeypatch.setattr(rollback.rollback_plan, "of_slot", beside_another)
    launch("rollback", **RAW)
    assert raw(lab) == 4


def test_a_run_is_named_by_the_start_of_its_id(lab, launch):
    publish(3, 4)
    made = [each["run_id"] for each in run("history raw --json")]
    assert "There is no run 'zzzzzzzz'" in launch("rollback", ok=False, run="zzzzzzzz", **ASKED).text
    assert "There is no run '____'" in run("rollback --run ____ --reason bad", code=2)
    assert "at least 4" in run(f"rollback --run {made[2][0]} --reason bad", code=2)
    idle = launch("verify").run_id[:8]
    assert "published nothing new" in launch("rollback", ok=False, run=idle, **ASKED).text
    lab.instance.add_run(dg.DagsterRun(job_name="other", run_id=f"{made[2][:7]}-another"))
    assert "several runs" in launch("rollback", ok=False, run=made[2][:7], **ASKED).text
    twice(lab, launch, "rollback", run=made[2][:8], **ASKED)
    assert raw(lab) == 3
    publish(5)
    run(f"rollback --run {run('history raw --json')[-1]['run_id'][:8].upper()} --reason bad")
    assert raw(lab) == 3


def test_a_held_result_is_found_compared_and_answered_with_the_forms_that_are_shown(lab, launch):
    assert "0 results held" in launch("held").text
    deliver("1_2", 500)
    run("materialize", code=1)
    found = launch("held")
    [row] = found.rows("results")
    assert (row["Slot"], row["Status"], row["Why"]) == ("counts[1]", "held", "modest: n must be under 100")
    assert "Values differ in 1 of 2 rows: n" in row["Differences"]
    assert "Wichita" not in f"{found.text} {row}"
    forms = dict(forms_in(found.text))
    assert "who asks" in launch("approve", ok=False, **forms["approve"]).text
    assert "newer result" in launch("approve", ok=False, checksum="blake3:0", **COUNTS).text
    assert forms_in(launch("approve", ok=False, **COUNTS).text) == [
        ("held", {"dataset": "counts", "partition": "1"})
    ]
    twice(lab, launch, "reject", **forms["reject"] | ASKED)
    assert launch("held", dataset="counts").rows("results")[0]["Status"] == "turned down"
    approved = twice(lab, launch, "approve", **forms["approve"] | ASKED)
    [approval] = lab.state("counts", "1").decisions("approve", lab.state("counts", "1").artifact.checksum)
    assert (approval.who, approval.reason) == ("steward", "a test")
    assert lab.instance.get_materialized_partitions(dg.AssetKey("counts")) == {"1"}
    revoked = twice(lab, launch, "revoke", dataset="counts", **ASKED)
    run("materialize counts", code=1)
    overtaken(lab, launch, approved)
    launch("approve", checksum=row["Checksum"][:8], **COUNTS)
    overtaken(lab, launch, revoked)


def test_one_form_answers_many_partitions_and_only_the_results_that_were_shown(lab, launch):
    for name in ("1_2", "2_1", "3_1"):
        deliver(name, 500)
    deliver("4_1", -1)
    run("materialize", code=1)
    found = launch("held")
    assert [each["Status"] for each in found.rows("results")] == ["held", "held", "held", "rejected"]
    deliver("3_2", 600)
    run("materialize", code=1)
    first = launch("approve", ok=False, **forms_in(found.text)[-1][1] | ASKED)
    assert "A newer result of counts[3]" in first.text
    assert "has this answer already" in launch.again(first, ok=False).text
    assert [each["Slot"] for each in launch("held").rows("results")] == ["counts[3]", "counts[4]"]


def test_protected_data_shows_only_counts_and_takes_signatures(lab):
    needs("ssh-keygen")
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", "elder"], check=True)
    define("""
        keys = [Path("elder.pub").read_text()]
        rules = kfm.Governance(care_label="sensitive", license="CC0-1.0", steward="Office", approvers=keys)

        def reviewed(table):
            return kfm.Verdict(False, "each version is reviewed", "hold")

        @kfm.asset(source=kfm.Source("sites.csv"), governance=rules, gates=[reviewed])
        def sites(step: kfm.Step):
            "Synthetic sites."
            return pd.read_csv(step.source)
    """)
    launch = Launchpad(lab.instance)

    def signed(shown):
        Path("request.json").write_text(shown.text[shown.text.index("{\n") : shown.text.index("\n}") + 3])
        Path("request.json.sig").unlink(missing_ok=True)
        subprocess.run(
            ["ssh-keygen", "-q", "-Y", "sign", "-n", "kfm-approval", "-f", "elder", "request.json"]
        )
        return {"signatures": [Path("request.json.sig").read_text().strip()], **ASKED}

    for table in ("a\n1\n", "a,Medicine Rock\n1,2\n3,4\n"):
        lab.write("sites.csv", table)
        run("materialize", code=1)
        found = launch("held")
        form = dict(forms_in(found.text))["approve"]
        assert "needs 1 more signature" in launch("approve", ok=False, **form | ASKED).text
        launch("approve", **form | signed(found))
    assert "2 rows and 2 columns, and the published version 1 row and 1 column" in found.text
    assert "Medicine" not in f"{found.text} {found.rows('results')}"
    launch("takedown", dataset="sites", **ASKED)
    asked = launch("takedown", dataset="sites", lift=True, dry_run=True, **ASKED)
    twice(lab, launch, "takedown", dataset="sites", lift=True, **signed(asked))


def test_rollback_and_verify_work_during_a_freeze(lab, launch):
    deliver("1_2", 5)
    run("materialize")
    frozen = twice(lab, launch, "freeze", **ASKED)
    assert run("status --json")["freezes"][0]["who"] == "steward"
    launch("rollback", downstream=True, **RAW)
    assert lab.io.load("total") == 3
    launch("verify", deep=True)
    [(action, form)] = forms_in(frozen.text)
    lifted = twice(lab, launch, action, **form | ASKED)
    assert run("status --json")["freezes"] == []
    overtaken(lab, launch, frozen)
    launch("freeze", **ASKED)
    overtaken(lab, launch, lifted)
    lab.engine.store.public.delete(lab.public()[0])
    assert ("verify", {"deep": True, "repair": True}) in forms_in(launch("verify", ok=False).text)
    launch("verify", deep=True, repair=True)


def test_invalidate_override_and_withdraw(lab, launch):
    first = twice(lab, launch, "invalidate", dataset="raw", **ASKED)
    assert outcomes("materialize raw") == {"raw[1]": "unchanged"}
    overtaken(lab, launch, first)
    assert (
        "may publish with a red budget"
        in twice(lab, launch, "override", pipeline="default", hours=4, **ASKED).text
    )
    assert "no pipeline" in launch("override", ok=False, pipeline="other", hours=4, **ASKED).text
    publish(3)
    shown = launch("history", dataset="raw")
    assert shown.rows("versions")[0]["Version"] == str(lab.state("raw", "1").sequence)
    twice(lab, launch, "withdraw", id=shown.rows("source revisions")[-1]["Id"], **ASKED)
    run("materialize raw")
    assert raw(lab) == 2


def test_accept_replays_first_and_is_not_repeated_for_later_code(lab, launch):
    def refactor(body):
        define(PIPELINE.replace("return raw\n", f"return {body}\n"))
        launch.reload()

    refactor("raw.head(1)")
    assert "Refused counts" in launch("accept", ok=False, dataset="counts", **ASKED).text
    refactor("raw.copy()")
    first = twice(lab, launch, "accept", **ASKED)
    assert "Accepted 1 slot, after replaying 1" in first.text
    run("plan --check")
    refactor("raw.copy().copy()")
    overtaken(lab, launch, first)


def test_a_takedown_erases_only_when_confirmed_and_is_not_repeated_on_later_versions(lab, launch):
    down = twice(lab, launch, "takedown", dataset="raw", **ASKED)
    assert lab.public() == []
    lifted = twice(lab, launch, "takedown", dataset="raw", lift=True, **ASKED)
    overtaken(lab, launch, down)
    old = lab.state("raw", "1").artifact
    publish(3)
    erase = {"dataset": "raw", "earlier": True, "erase": True, **ASKED}
    assert "cannot be undone" in launch("takedown", ok=False, **erase).text
    assert lab.engine.store.intact(old)
    first = twice(lab, launch, "takedown", confirm="raw", **erase)
    assert not lab.engine.store.intact(old)
    publish(4)
    overtaken(lab, launch, first)
    launch("takedown", dataset="raw", **ASKED)
    overtaken(lab, launch, lifted)


def test_a_purge_is_bound_to_a_checksum(lab, launch):
    head = lab.state("total").artifact
    [(_, form)] = forms_in(launch("purge", ok=False, dataset="total", **ASKED).text)
    assert lab.engine.store.intact(head)
    first = twice(lab, launch, "purge", **form)
    assert not lab.engine.store.intact(head)
    twice(lab, launch, "purge", dataset="total", lift=True, **ASKED)
    assert outcomes("materialize total")["total"] != "failed"
    overtaken(lab, launch, first)
    assert lab.io.load("total") == 3


def test_one_form_skips_one_entry_and_the_outbox_is_red_until_all_is_delivered(lab):
    define(PIPELINE)
    sink = """
class Picky:
    name = "picky"
    def send(self, entry):
        if not Path("mended").exists():
            raise ValueError
"""
    text = Path("definitions.py").read_text().replace('home="home"', 'home="home", sinks=[Picky()]')
    Path("definitions.py").write_text(text.replace("\nyears =", f"{sink}\nyears ="))
    publish(1, 2, 3)
    launch = Launchpad(lab.instance)
    owed = len(launch("outbox", sink="picky").rows("entries"))
    twice(lab, launch, "skip", sink="picky", **RAW)
    assert len(launch("outbox", sink="picky").rows("entries")) == owed - 1
    assert "Not all was delivered" in launch("outbox", ok=False, retry=True).text
    Path("mended").touch()
    assert launch("outbox", retry=True).rows("entries") == []


def test_a_decision_needs_a_reason_a_name_and_a_real_slot(launch):
    with pytest.raises(dg.DagsterInvalidConfigError):
        launch("freeze", who="steward")
    assert "needs a reason" in launch("freeze", ok=False, who="steward", reason=" ").text
    assert "who asks" in launch("freeze", ok=False, who="", reason="a test").text
    assert "There is no dataset" in launch("freeze", ok=False, dataset="cuonts", **ASKED).text
    assert "There is no dataset" in launch("takedown", ok=False, dataset="", **ASKED).text
    assert "is partitioned" in launch("rollback", ok=False, dataset="raw", **ASKED).text
    assert "no partition '9'" in launch("invalidate", ok=False, **RAW | {"partition": "9"}).text
    assert "No former place" in launch("places", ok=False, forget="/nowhere", **ASKED).text


def test_a_launched_job_finds_the_assets_in_its_code_location(lab, launch):
    file = Path("definitions.py").absolute()
    file.write_text(file.read_text().replace("kfm.jobs(assets=assets)", "kfm.jobs()"))
    job = ReconstructableRepository.for_file(str(file), "defs").get_reconstructable_job("kfm_rollback")
    config = {**SILENT, "ops": {"kfm_rollback_form": {"config": {"dataset": "total", **ASKED}}}}
    with dg.instance_for_test() as instance, dg.execute_job(job, instance, run_config=config) as result:
        assert result.success
    with pytest.raises(kfm.KfmError, match="no published version"):
        lab.io.load("total")


def test_the_plan_job_shows_the_table(lab, launch):
    deliver("1_2", 5)
    job = runpy.run_path("definitions.py")["defs"].resolve_job_def("kfm_plan")
    result = job.execute_in_process(SILENT, instance=lab.instance)
    [output] = [each.step_output_data for each in result.all_events if each.is_successful_output]
    rows = [each.data for each in output.metadata["plan"].records]
    assert [(each["Dataset"], each["Action"]) for each in rows] == [
        ("raw", "run"),
        ("counts", "maybe"),
        ("total", "maybe"),
    ]
    assert "in/1_2.csv" in rows[0]["Why"]


def test_a_form_names_the_bytes_of_all_the_outputs_that_it_publishes(lab):
    def held(text):
        lab.write("in.txt", text)
        run("materialize", code=1)
        return dict(forms_in(launch("held", dataset="right").text))["approve"] | ASKED

    define(SPLIT)
    launch = Launchpad(lab.instance)
    earlier, form = held("200 3"), held("900 3")
    assert "newer result" in launch("approve", ok=False, **earlier).text
    alone = {"checksum": lab.state("right").waiting.operation.artifact.checksum}
    assert "held with other outputs" in launch("approve", ok=False, **form | alone).text
    launch("approve", **form)
    assert "this answer already" in launch("approve", **form).text
    assert lab.io.load("left") == 900
