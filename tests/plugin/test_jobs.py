import runpy
from pathlib import Path

import dagster as dg
import pytest
from dagster._core.definitions.reconstruct import ReconstructableRepository

import kfm_dagster as kfm
from tests.cli.shell import PIPELINE, define, deliver, run
from tests.lab import SILENT

ASKED = {"who": "steward", "reason": "a test"}


@pytest.fixture
def launch(lab):
    define(PIPELINE)
    deliver("1_1", 2)
    run("materialize")
    defs = runpy.run_path("definitions.py")["defs"]

    def launch(action, *, ok=True, **form):
        result = defs.resolve_job_def(f"kfm_{action}").execute_in_process(
            {**SILENT, "ops": {f"kfm_{action}_form": {"config": form}}},
            instance=lab.instance,
            raise_on_error=False,
        )
        error = "".join(str(each.step_failure_data.error) for each in result.get_step_failure_events())
        assert result.success is ok, error
        return error

    return launch


def test_an_approval_binds_the_checksum_and_records_who_asked(lab, launch):
    deliver("1_2", 500)
    run("materialize", code=1)
    held = {"dataset": "counts", "partition": "1", **ASKED}
    checksum = lab.state("counts", "1").waiting.operation.artifact.checksum
    assert "newer result" in launch("approve", ok=False, checksum="blake3:0", **held)
    launch("reject", checksum=checksum, **held)
    assert lab.state("counts", "1").waiting.outcome == "rejected"
    launch("approve", checksum=checksum, **held)
    [approval] = lab.state("counts", "1").decisions("approve", checksum)
    assert (approval.who, approval.reason) == ("steward", "a test")
    assert lab.instance.get_materialized_partitions(dg.AssetKey("counts")) == {"1"}


def test_rollback_and_verify_work_during_a_freeze(lab, launch):
    deliver("1_2", 5)
    run("materialize")
    launch("freeze", **ASKED)
    assert run("status --json")["freezes"][0]["who"] == "steward"
    launch("rollback", dataset="raw", partition="1", downstream=True, **ASKED)
    assert lab.io.load("total") == 3
    launch("verify", deep=True)
    launch("unfreeze", **ASKED)
    assert run("status --json")["freezes"] == []
    lab.engine.store.erase(lab.state("total").artifact.checksum)
    assert "Faults found" in launch("verify", ok=False)


def test_a_decision_needs_a_reason_a_name_and_a_real_slot(launch):
    with pytest.raises(dg.DagsterInvalidConfigError):
        launch("freeze", who="steward")
    assert "needs a reason" in launch("freeze", ok=False, who="steward", reason=" ")
    assert "who asks" in launch("freeze", ok=False, who="", reason="a test")
    assert "There is no dataset" in launch("freeze", ok=False, dataset="cuonts", **ASKED)
    assert "is partitioned" in launch("rollback", ok=False, dataset="raw", **ASKED)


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
