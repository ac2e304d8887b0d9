import os

import dagster as dg
import pytest
import sqlalchemy as sa

import kfm_dagster as kfm
from kfm_dagster.engine import source_check
from kfm_dagster.engine.admin import decisions, purge
from kfm_dagster.engine.admin.decisions import Asked
from kfm_dagster.engine.admin.rollback import rollback
from kfm_dagster.ledger.database import open_database
from kfm_dagster.model import stamps
from kfm_dagster.model.records import Slot
from kfm_dagster.plugin.graph import Graph
from kfm_dagster.plugin.project import Project
from kfm_dagster.sources import local
from tests.plugin.ticks import Watch, named

LETTERS = dg.StaticPartitionsDefinition(list("abcde"))
RANGES = {"partitions_def": LETTERS, "backfill_policy": dg.BackfillPolicy.multi_run(3)}
ASKED = Asked("an operator", "a test")


@pytest.fixture(autouse=True)
def files_settle_at_once(monkeypatch):
    monkeypatch.setattr(stamps, "FINE_TICK", -stamps.SECOND)


def reader(pattern="in/{partition}_{revision}.txt", name="raw", **options):
    @kfm.asset(name=name, source=kfm.Source(pattern), **options)
    def raw(step: kfm.Step):
        if os.environ.get("BROKEN"):
            raise ValueError
        return step.source.read_text()

    return raw


def follower(**options):
    @kfm.asset(**options)
    def upper(raw):
        return raw.upper()

    return upper


def drop(lab, *names):
    for name in names:
        lab.write(f"in/{name}.txt", name)


def test_files_are_taken_in_ranges_and_all_that_is_downstream_follows(each_lab):
    @dg.asset(ins={"upper": dg.AssetIn(metadata={"allow_missing_partitions": True})})
    def some(upper: dict):
        return sorted(upper.values())

    @kfm.asset
    def every(upper: dict):
        return len(upper)

    watch = Watch(each_lab, [reader(**RANGES), follower(**RANGES), some, every])
    assert watch.settle() == []
    drop(each_lab, "a_1", "b_1", "c_1", "d_1", "unknown_1")
    assert watch.settle() == ["raw+upper[a..c]", "raw+upper[d]", "some"]
    drop(each_lab, "e_1", "b_10", "a_0")
    assert watch.settle() == ["raw+upper[b]", "raw+upper[e]", "every+some"]
    assert each_lab.io.load("some") == ["A_1", "B_10", "C_1", "D_1", "E_1"]


def test_a_lost_cursor_and_database_lose_and_double_nothing(lab):
    keys = dg.DynamicPartitionsDefinition(name="keys")
    watch = Watch(lab, [reader(partitions_def=keys)])
    drop(lab, "x_1")
    assert watch.settle() == ["raw[x]"]
    drop(lab, "y_1")
    assert len(watch.tick()) == 1
    lab.instance, watch.cursors = dg.DagsterInstance.ephemeral(), {"sources": "not JSON"}
    assert watch.settle() == ["raw[y]"]
    assert lab.instance.get_dynamic_partitions("keys") == ["x", "y"]

    with lab.engine.session() as session:
        session.execute(sa.text("DELETE FROM kfm_attempts"))
    assert watch.settle() == []
    assert len(lab.events()) == 2


def test_a_failed_run_is_asked_for_again_ever_more_slowly_and_a_new_file_at_once(lab, later, monkeypatch):
    watch = Watch(lab, [reader(partitions_def=LETTERS)])
    drop(lab, "a_1")
    monkeypatch.setenv("BROKEN", "1")
    assert watch.settle() == ["raw[a]"]
    later(seconds=31)
    assert watch.settle() == ["raw[a]"]
    later(seconds=31)
    assert watch.settle() == []
    drop(lab, "a_2")
    assert watch.settle() == ["raw[a]"]
    monkeypatch.delenv("BROKEN")
    later(hours=1)
    assert watch.settle() == ["raw[a]"]
    later(hours=2)
    assert (watch.settle(), lab.io.load("raw", "a"), watch.cursors["sources"]) == ([], "a_2", "{}")


def test_a_request_that_never_launched_is_repeated_and_never_more_than_an_hour_later(lab, later):
    watch = Watch(lab, [reader("in/a.txt")])
    drop(lab, "a")
    for _ in range(10):
        assert (len(watch.tick()), len(watch.tick())) == (1, 0)
        later(hours=1)


@pytest.mark.parametrize(("retry", "again"), [(None, []), (kfm.Retry(1), ["raw"])])
def test_sensitive_data_is_tried_again_only_under_a_policy(lab, later, monkeypatch, retry, again):
    governance = kfm.Governance(care_label="sensitive", license="CC0-1.0", steward="Office")
    watch = Watch(lab, [reader("in/a.txt", governance=governance, retry=retry, description="Text.")])
    drop(lab, "a")
    monkeypatch.setenv("BROKEN", "1")
    assert watch.settle() == ["raw"]
    later(hours=1)
    assert watch.settle() == again


def test_a_rejected_result_waits_for_another_file_or_gate(lab, later):
    drop(lab, "a")
    watch = Watch(lab, [reader("in/a.txt", gates=[lambda text: len(text) > 1]), follower()])
    assert watch.settle() == ["raw+upper"]
    later(days=1)
    watch.cursors.clear()
    assert watch.settle() == []
    watch = Watch(lab, [reader("in/a.txt", gates=[lambda text: len(text) > 0]), follower()])
    assert watch.settle() == ["raw+upper"]
    assert lab.io.load("upper") == "A"


def test_nothing_is_asked_for_while_its_run_or_an_upstream_one_is_active(lab, later):
    raw = reader(**RANGES)
    drop(lab, "a_1", "b_1", "d_1")
    lab.run(raw, partition="a")
    watch = Watch(lab, [raw, follower(partitions_def=LETTERS)])
    lab.instance.add_run(
        dg.DagsterRun(
            job_name="any",
            asset_selection=frozenset([raw.key]),
            tags={"dagster/asset_partition_range_start": "a", "dagster/asset_partition_range_end": "c"},
        )
    )
    assert watch.settle() == ["raw[d]", "upper[d]"]
    later(minutes=6)
    assert watch.settle() == ["raw[b]", "upper[a]", "upper[b]"]


def test_a_file_read_just_after_it_was_written_is_looked_at_again(lab, later, monkeypatch):
    watch = Watch(lab, [reader("in/a.txt")])
    drop(lab, "a")
    with monkeypatch.context() as coarse:
        coarse.setattr(stamps, "FINE_TICK", 3600 * stamps.SECOND)
        assert watch.settle() == ["raw"]
    later(minutes=5)
    assert watch.settle() == []
    with monkeypatch.context() as known:
        known.delattr(source_check, "blake3")
        assert (watch.settle(), watch.last.skip_message) == ([], "Nothing is due.")
    lab.write("in/a.txt", "b")
    assert (watch.settle(), lab.io.load("raw")) == (["raw"], "b")


def test_invalidation_and_damage_each_cause_one_run_and_a_vanished_file_none(lab, later):
    watch = Watch(lab, [reader("in/a.txt")])
    drop(lab, "a")
    watch.settle()
    stored = lab.state("raw").artifact.checksum.partition(":")[2]
    for change in (
        lambda: decisions.invalidate(lab.engine, [Slot("raw")], ASKED),
        lambda: next(lab.engine.home.rglob(f"*{stored[-20:]}*")).unlink(),
    ):
        change()
        assert watch.settle() == ["raw"]
        later(hours=2)
        assert (watch.settle(), lab.io.load("raw")) == ([], "a")
    (lab.folder / "in/a.txt").unlink()
    assert watch.settle() == []


@pytest.fixture
def revised(lab):
    watch = Watch(lab, [reader("in/{revision}.txt"), follower()])
    for name in ("v1", "v2"):
        drop(lab, name)
        watch.settle()
    return watch


def roll_back(watch, *, to=None, downstream=False):
    engine = watch.lab.engine
    project = Project(engine, Graph(watch.repository.asset_graph), "io_manager")
    rollback(engine, project.definition, ASKED, slot=Slot("raw"), to=to, downstream=downstream)


def test_what_went_back_with_its_input_returns_when_that_rollback_is_undone(lab, revised, later):
    roll_back(revised, downstream=True)
    roll_back(revised, to=2)
    later(hours=2)
    assert (revised.settle(), lab.io.load("upper")) == (["upper"], "V2")
    later(hours=2)
    assert revised.settle() == []


def test_a_lifted_purge_is_built_again_though_an_earlier_version_stands_in(lab, revised, later):
    purge.purge(lab.engine, Slot("raw"), [lab.state("raw").artifact.checksum], {}, ASKED, downstream=False)
    roll_back(revised, to=1)
    assert revised.settle() == ["upper"]
    purge.lift(lab.engine, Slot("raw"), None, ASKED)
    later(hours=2)
    assert (revised.settle(), lab.io.load("upper")) == (["raw+upper"], "V2")


def test_a_frozen_dataset_waits_but_its_label_is_tightened(lab):
    def labelled(label):
        governance = kfm.Governance(care_label=label, license="CC0-1.0", steward="Office")
        return Watch(lab, [reader("in/a.txt", governance=governance, description="Text.")])

    drop(lab, "a")
    labelled("public").settle()
    decisions.freeze(lab.engine, None, ASKED)
    lab.write("in/a.txt", "new")
    assert (labelled("public").settle(), len(lab.public())) == ([], 1)
    watch = labelled("restricted")
    assert (watch.settle(), lab.public(), lab.io.load("raw")) == ([], [], "a")
    assert watch.settle() == []
    decisions.unfreeze(lab.engine, None, ASKED)
    assert (watch.settle(), lab.io.load("raw")) == (["raw"], "new")


def test_volatile_assets_run_once_and_partitions_that_read_nothing_are_left_alone(lab, later):
    @dg.asset
    def raw():
        return os.urandom(4).hex()

    @kfm.asset(partitions_def=LETTERS)
    def scheduled():
        return 1

    watch = Watch(lab, [raw, follower(volatile=True), scheduled])
    assert watch.settle() == ["raw", "upper"]
    later(days=1)
    assert watch.settle() == []


def test_an_asset_that_reads_its_previous_partition_catches_up_in_order(lab):
    days = dg.DailyPartitionsDefinition("2020-01-01", end_date="2020-01-04")
    before = dg.AssetIn(
        "total", partition_mapping=dg.TimeWindowPartitionMapping(start_offset=-1, end_offset=-1)
    )

    @kfm.asset(source=kfm.Source("in/{partition}.txt"), partitions_def=days, ins={"before": before})
    def total(step: kfm.Step, before):
        return (before or 0) + 1

    drop(lab, "2020-01-03", "2020-01-02", "2020-01-01")
    assert Watch(lab, [total]).settle() == ["total[2020-01-01..2020-01-03]"]
    assert lab.io.load("total", "2020-01-03") == 3


def test_an_asset_that_lacks_its_config_is_named_and_stops_no_other(lab):
    class Suffix(dg.Config):
        text: str

    @kfm.asset
    def longer(raw, config: Suffix):
        return raw + config.text

    drop(lab, "a", "b")
    assets = [reader("in/a.txt"), longer]
    watch = Watch(lab, assets)
    assert watch.settle() == ["raw"]
    assert "longer: Its run config is missing" in watch.said
    config = dg.RunConfig(ops={"longer": Suffix(text="!")})
    assert Watch(lab, assets, run_config=config).settle() == ["longer"]
    assert lab.io.load("longer") == "a!"
    assert Watch(lab, [*assets, reader("in/b.txt", name="other")], run_config=config).settle() == ["other"]
    assert lab.io.load("other") == "b"


def test_only_the_given_assets_are_watched_even_under_a_later_prefix(lab):
    raw, other = reader("in/a.txt"), reader("in/a.txt", name="other")
    moved = raw.with_attributes(asset_key_replacements={raw.key: raw.key.with_prefix("land")})
    drop(lab, "a")
    assert Watch(lab, [moved, other], watched=[raw]).settle() == ["land/raw"]


def test_two_calls_share_a_code_location_and_find_their_own_resource(lab):
    one, two = reader("in/a.txt"), reader("in/a.txt", name="other", io_manager_key="archive")
    sensors = [*kfm.sensors([one]), *kfm.sensors([two], name="archive")]
    resources = {"io_manager": lab.io, "archive": kfm.IdempotentIOManager(home="elsewhere")}
    defs = dg.Definitions(assets=[one, two], sensors=sensors, resources=resources)
    drop(lab, "a")
    with dg.build_sensor_context(instance=lab.instance, definitions=defs, resources=resources) as context:
        ticked = defs.resolve_sensor_def("archive_sources").evaluate_tick(context)
    assert [named(each) for each in ticked.run_requests] == ["other"]
    assert {each.default_status for each in sensors} == {dg.DefaultSensorStatus.RUNNING}
    with pytest.raises(kfm.KfmError, match="once for each"):
        kfm.sensors([one, two])


def test_an_idle_tick_reads_no_file_writes_nothing_and_asks_as_much_for_many_slots_as_for_few(
    lab, monkeypatch
):
    options = {
        "partitions_def": dg.DynamicPartitionsDefinition(name="keys"),
        "backfill_policy": dg.BackfillPolicy.single_run(),
    }
    watch = Watch(lab, [reader(**options), follower(**options)])
    statements, counts = [], []
    with open_database(lab.engine.ledger).session() as session:
        sa.event.listen(
            session.connection.engine, "before_cursor_execute", lambda *e: statements.append(e[2])
        )
    for size in (2, 20):
        drop(lab, *(f"{number}_1" for number in range(size)))
        assert len(watch.settle()) == 1
        with monkeypatch.context() as idle:
            idle.delattr(local, "read")
            statements.clear()
            assert (watch.tick(), watch.last.skip_message) == ([], "Nothing is due.")
        assert {each.split()[0] for each in statements} == {"SELECT"}
        counts.append(len(statements))
    assert counts[0] == counts[1]


def test_a_stricter_label_reaches_a_partition_that_is_no_longer_defined(lab):
    def labelled(label, keys):
        governance = kfm.Governance(care_label=label, license="MIT", steward="Data office")
        return reader(
            partitions_def=dg.StaticPartitionsDefinition(keys), governance=governance, description="Raw."
        )

    drop(lab, "a_1")
    Watch(lab, [labelled("public", ["a"])]).settle()
    assert lab.public()
    assert (Watch(lab, [labelled("restricted", ["b"])]).settle(), lab.public()) == ([], [])


def test_config_that_a_run_was_given_is_no_change_to_the_sensor(lab, later):
    class Trees(dg.Config):
        trees: int = 10

    @kfm.asset
    def model(raw, config: Trees):
        return config.trees

    drop(lab, "a")
    lab.run(*(assets := [reader("in/a.txt"), model]), config={"model": {"trees": 500}})
    assert (Watch(lab, assets).settle(), lab.io.load("model")) == ([], 500)


def test_a_body_that_gave_no_result_is_not_asked_for_again_until_something_changes(lab, later):
    @kfm.asset(source=kfm.Source("in/a.txt"), output_required=False)
    def nothing():
        yield from ()

    drop(lab, "a")
    watch = Watch(lab, [nothing])
    assert watch.settle() == ["nothing"]
    later(hours=2)
    assert watch.settle() == []
    lab.write("in/a.txt", "new")
    assert watch.settle() == ["nothing"]
