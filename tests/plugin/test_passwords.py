"""What Dagster sends to its UI about our resource, and runs that are launched with the prefilled form."""

import dagster as dg
import pytest
import yaml
from dagster._core.remote_representation.external_data import RepositorySnap
from dagster._core.snap.snap_to_yaml import default_values_yaml_from_type_snap

import kfm_dagster as kfm
from kfm_dagster.plugin.io_manager import engine_of
from tests.lab import SILENT

Manager = kfm.IdempotentIOManager


def definitions(manager):
    @dg.op(required_resource_keys={"io_manager"}, out=dg.Out(dg.Nothing))
    def look(context):
        context.add_output_metadata({"ledger": engine_of(context.resources.io_manager).ledger})

    @dg.job
    def job():
        look()

    return dg.Definitions(jobs=[job], resources={"io_manager": manager})


def prefilled(job):
    snapshot = job.get_job_snapshot()
    schema, root = snapshot.config_schema_snapshot, snapshot.mode_def_snaps[0].root_config_key
    return yaml.safe_load(default_values_yaml_from_type_snap(schema, schema.get_config_snap(root)))


def ledger_of(job, form):
    events = job.execute_in_process({**form, **SILENT}).all_events
    [output] = [each.step_output_data for each in events if each.is_successful_output]
    return output.metadata["ledger"].value


@pytest.mark.parametrize("make", [Manager, Manager.configure_at_launch])
@pytest.mark.parametrize(
    "url",
    [
        "postgresql://kfm:hunter2@127.0.0.1:9/kfm",
        "postgresql://kfm@example:a@hunter2/b?c@127.0.0.1:9/kfm",
        "postgresql://kfm@127.0.0.1:9/kfm?sslmode=require&password=a@hunter2&sslpassword=hunter2",
    ],
)
def test_a_password_is_not_sent_to_the_ui_and_the_prefilled_form_still_has_the_ledger(lab, make, url):
    defs = definitions(make(home="home", ledger_url=url))
    assert "hunter2" not in dg.serialize_value(
        RepositorySnap.from_def(defs.get_repository_def(), defer_snapshots=False)
    )
    job = defs.resolve_job_def("job")
    form = prefilled(job)
    assert ledger_of(job, form) == ledger_of(job, {}) == url
    form["resources"]["io_manager"]["config"]["ledger_url"] = "sqlite:///other.db"
    assert ledger_of(job, form) == "sqlite:///other.db"
    manager = Manager(ledger_url=url)
    assert manager.ledger_url == url
    assert "hunter2" not in repr(manager)


@pytest.mark.parametrize("settings", [{}, {"ledger_url": dg.EnvVar("KFM_LEDGER_URL")}])
def test_the_prefilled_form_leaves_the_ledger_to_the_environment(lab, monkeypatch, settings):
    monkeypatch.setenv("KFM_LEDGER_URL", url := "postgresql://kfm:hunter2@127.0.0.1:9/kfm")
    job = definitions(Manager(**settings)).resolve_job_def("job")
    assert "hunter2" not in str(form := prefilled(job))
    assert ledger_of(job, form) == url
