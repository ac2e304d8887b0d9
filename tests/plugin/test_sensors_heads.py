import dagster as dg

import kfm_dagster as kfm
from kfm_dagster.engine.admin import approvals, decisions
from kfm_dagster.engine.admin.rollback import rollback
from kfm_dagster.engine.core import Engine
from kfm_dagster.model.records import Slot
from kfm_dagster.plugin.graph import Graph
from kfm_dagster.plugin.project import Project
from kfm_dagster.plugin.sensing.unreported import report_heads
from tests.plugin.test_sensors import ASKED, RANGES, drop, follower, reader
from tests.plugin.ticks import Watch


def project_of(watch):
    return Project(watch.lab.engine, Graph(watch.repository.asset_graph), "io_manager")


def roll_back(watch, slot):
    rollback(watch.lab.engine, project_of(watch).definition, ASKED, slot=slot)


def reported(watch):
    """What a tick reports, as (partition, data version), after which another reports nothing."""
    key, instance = dg.AssetKey("raw"), watch.lab.instance
    before = len(instance.fetch_materializations(key, 100).records)
    for _ in range(2):
        watch.tick("heads")
    assert report_heads(project_of(watch), instance) == []
    records = instance.fetch_materializations(key, 100, ascending=True).records[before:]
    return [(each.partition_key, each.asset_materialization.tags["dagster/data_version"]) for each in records]


def test_heads_of_a_range_run_are_known_until_the_database_is_wiped(lab):
    keys = dg.DynamicPartitionsDefinition(name="keys")
    watch = Watch(lab, [reader(**RANGES | {"partitions_def": keys})])
    drop(lab, "a_1", "b_1")
    assert watch.step() == ["raw[a..b]"]
    assert reported(watch) == []
    lab.instance = dg.DagsterInstance.ephemeral()
    assert reported(watch) == [(key, lab.state("raw", key).artifact.checksum) for key in "ab"]
    assert lab.instance.get_dynamic_partitions("keys") == ["a", "b"]


def test_a_rollback_is_reported_and_followed_downstream_but_not_undone(lab):
    watch = Watch(lab, [reader(**RANGES), follower(**RANGES)])
    for names in (("a_1", "b_1"), ("a_2", "b_2")):
        drop(lab, *names)
        watch.settle()
    roll_back(watch, Slot("raw", "a"))
    assert reported(watch) == [("a", lab.state("raw", "a").artifact.checksum)]
    assert (watch.settle(), lab.io.load("upper", "a")) == (["upper[a]"], "A_1")

    decisions.invalidate(lab.engine, [Slot("raw", "a")], ASKED)
    assert watch.settle() == ["raw+upper[a]"]
    watch.cursors.clear()
    assert (watch.settle(), lab.io.load("raw", "a"), reported(watch)) == ([], "a_1", [])


def test_a_head_that_was_taken_back_is_one_observation_and_starts_nothing(lab):
    watch = Watch(lab, [reader("in/a.txt"), follower()])
    drop(lab, "a")
    watch.settle()
    roll_back(watch, Slot("raw"))
    assert report_heads(project_of(watch), lab.instance, [Slot("raw")]) == [Slot("raw")]
    assert (reported(watch), watch.settle()) == ([], [])
    (record,) = lab.instance.fetch_observations(dg.AssetKey("raw"), 10).records
    assert record.asset_observation.metadata["kfm/outcome"].value == "rolled_back"


def test_a_held_result_waits_and_its_approval_is_reported_and_followed(lab):
    watch = Watch(
        lab, [reader("in/a.txt", gates=[lambda _: kfm.Verdict(False, "Look.", "hold")]), follower()]
    )
    drop(lab, "a")
    watch.settle()
    watch.cursors.clear()
    assert (watch.settle(), reported(watch)) == ([], [])
    approvals.approve(lab.engine, project_of(watch).definition("raw"), Slot("raw"), None, ASKED)
    assert reported(watch) == [(None, lab.state("raw").artifact.checksum)]
    assert watch.settle() == ["upper"]


def test_a_head_is_left_to_its_own_run_until_that_has_died(lab):
    watch = Watch(lab, [raw := reader("in/a.txt")])
    drop(lab, "a")
    run_id = lab.run(raw).result.run_id
    lab.instance = dg.DagsterInstance.ephemeral()
    run = lab.instance.add_run(
        dg.DagsterRun(job_name="any", run_id=run_id, status=dg.DagsterRunStatus.STARTED)
    )
    assert reported(watch) == []
    lab.instance.report_run_failed(run)
    assert len(reported(watch)) == 1


def test_the_outbox_sensor_delivers_what_a_step_left(lab, monkeypatch):
    watch = Watch(lab, [raw := reader("in/a.txt")])
    drop(lab, "a")
    with monkeypatch.context() as hurried:
        hurried.setattr(Engine, "deliver", lambda *_: None)
        lab.run(raw)
    assert lab.events() == []
    watch.tick("outbox")
    assert len(lab.events()) == 1
