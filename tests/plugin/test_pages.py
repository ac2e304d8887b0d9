"""What an asset's page shows: its checks, its versions, and whether it is in sync."""

import hashlib
import itertools
import os

import dagster as dg
import pytest

import kfm_dagster as kfm
from kfm_dagster.engine import lifecycle
from kfm_dagster.engine.admin import approvals
from kfm_dagster.engine.admin.decisions import Asked
from kfm_dagster.engine.admin.rollback import rollback
from kfm_dagster.model.records import Slot
from kfm_dagster.plugin.sensing.unreported import report_heads
from tests.plugin.pages import Pages

ASKED = Asked("an operator", "a test")
LETTERS = dg.StaticPartitionsDefinition(list("abc"))
RANGES = {"partitions_def": LETTERS, "backfill_policy": dg.BackfillPolicy.single_run()}
GREEN = {"sound": "SUCCEEDED", "usual": "SUCCEEDED"}


def sound(value):
    return kfm.Verdict("bad" not in value, "It is bad." if "bad" in value else "")


def usual(value):
    return kfm.Verdict("odd" not in value, "It is odd.", "hold")


def reader(**options):
    pattern = "in/{partition}.txt" if "partitions_def" in options else "in/all.txt"

    @kfm.asset(source=kfm.Source(pattern), gates=[sound, usual], **options)
    def raw(step: kfm.Step):
        return step.source.read_text()

    return raw


def follower(**options):
    @kfm.asset(**options)
    def upper(raw):
        return raw.upper()

    return upper


def drop(lab, **texts):
    for name, text in texts.items():
        os.utime(lab.write(f"in/{name}.txt", text), (then := next(_TIMES), then))


_TIMES = itertools.count(1_000_000_000)


@pytest.fixture(params=["a job or a command", "the sensor"])
def tell(request):
    if request.param == "the sensor":
        return lambda pages, _: pages.tick("heads")
    return lambda pages, slot: report_heads(pages.project, pages.lab.instance, [slot])


def count_of_events(lab):
    """Those that belong to no run."""
    return len(lab.instance.all_logs(""))


def test_checks_show_the_verdicts_of_the_head_after_an_approval_and_a_rollback(lab, tell):
    with Pages(lab, [raw := reader(), upper := follower()]) as pages:
        drop(lab, all="one")
        lab.run(raw, upper)
        drop(lab, all="odd")
        assert "launch the job kfm_approve" in lab.run(raw, ok=False).error
        pages.tick("heads")
        assert pages.checks("raw") == {"sound": "SUCCEEDED", "usual": "FAILED"}
        held = lab.state("raw").waiting.operation.artifact.checksum
        assert f'checksum: "{held}"' in pages.executions("raw")["usual"]["evaluation"]["description"]

        approvals.approve(lab.engine, pages.project.definition("raw"), Slot("raw"), None, ASKED)
        tell(pages, Slot("raw"))
        assert (pages.checks("raw"), pages.unsynced("upper")) == (GREEN, [""])
        assert "an operator approved it" in pages.executions("raw")["usual"]["evaluation"]["description"]

        rollback(lab.engine, pages.project.definition, ASKED, slot=Slot("raw"))
        tell(pages, Slot("raw"))
        assert (pages.checks("raw"), pages.unsynced("upper")) == (GREEN, [])
        assert "approved" not in pages.executions("raw")["usual"]["evaluation"]["description"]
        before = count_of_events(lab)
        tell(pages, Slot("raw"))
        assert count_of_events(lab) == before


def test_a_check_stays_red_while_any_partition_fails_it(each_lab):
    lab, red = each_lab, GREEN | {"sound": "FAILED"}
    with Pages(lab, [raw := reader(**RANGES)]) as pages:
        drop(lab, a="one", b="two", c="three")
        lab.run(raw, span="ac")
        assert pages.checks("raw") == GREEN
        drop(lab, a="bad", c="bad too")
        lab.run(raw, span="ac", ok=False)
        assert pages.checks("raw") == red
        assert lab.run(raw, partition="b").checks["sound"].passed
        assert pages.checks("raw") == red
        drop(lab, a="mended")
        lab.run(raw, partition="a")
        assert pages.checks("raw") == red
        assert pages.executions("raw")["sound"]["evaluation"]["description"].startswith("raw[c]: It is bad.")
        before = count_of_events(lab)
        pages.tick("heads")
        assert (count_of_events(lab), pages.failed_partitions("raw")) == (before, ["c"])
        drop(lab, c="three")
        lab.run(raw, partition="c")
        assert pages.checks("raw") == GREEN


def test_a_rejection_by_an_operator_and_a_deleted_partition_end_the_red(lab):
    with Pages(lab, [raw := reader(partitions_def=dg.DynamicPartitionsDefinition(name="keys"))]) as pages:
        lab.instance.add_dynamic_partitions("keys", list("abc"))
        drop(lab, a="bad", b="odd", c="one")
        for key in "abc":
            lab.run(raw, partition=key, ok=key == "c")
        assert pages.checks("raw") == {"sound": "FAILED", "usual": "FAILED"}
        approvals.reject(lab.engine, pages.project.definition("raw"), Slot("raw", "b"), None, ASKED)
        lab.instance.delete_dynamic_partition("keys", "a")
        pages.tick("heads")
        assert pages.checks("raw") == GREEN


def test_a_blocking_check_that_another_partition_fails_does_not_fail_this_step(lab):
    @kfm.asset(partitions_def=LETTERS, check_specs=[dg.AssetCheckSpec("own", asset="raw", blocking=True)])
    def raw(context):
        passed = context.partition_key != "a"
        return dg.MaterializeResult(value=1, check_results=[dg.AssetCheckResult(passed=passed)])

    with Pages(lab, [raw]) as pages:
        lab.run(raw, partition="a", ok=False)
        lab.run(raw, partition="b")
        assert pages.checks("raw") == {"own": "FAILED"}


def test_a_blocking_check_of_a_plain_asset_shows_the_head_after_a_rollback(lab):
    @dg.asset
    def raw():
        return (lab.folder / "in/all.txt").read_text()

    @dg.asset_check(asset=raw, blocking=True)
    def sound(raw):
        return dg.AssetCheckResult(passed="bad" not in raw)

    with Pages(lab, [raw, sound]) as pages:
        for text in ("one", "two"):
            drop(lab, all=text)
            lab.run(raw, sound)
        rollback(lab.engine, pages.project.definition, ASKED, slot=Slot("raw"))
        pages.tick("heads")
        assert pages.checks("raw") == {"sound": "SUCCEEDED"}
        drop(lab, all="bad")
        lab.run(raw, sound, ok=False)
        pages.tick("heads")
        assert pages.checks("raw") == {"sound": "FAILED"}


def meanwhile(monkeypatch, action):
    """Do something after the next step has started, and before it has its lock."""
    run = lifecycle.run

    def late(*arguments, **options):
        monkeypatch.setattr(lifecycle, "run", run)
        action()
        return run(*arguments, **options)

    monkeypatch.setattr(lifecycle, "run", late)


@pytest.mark.parametrize("text", ["bad", "one"])
def test_the_run_that_began_first_and_ends_last_still_shows(lab, monkeypatch, text):
    with Pages(lab, [raw := reader(partitions_def=LETTERS)]) as pages:
        drop(lab, a=text, b="two")
        meanwhile(monkeypatch, lambda: lab.run(raw, partition="b"))
        lab.run(raw, partition="a", ok=text == "one")
        assert pages.checks("raw")["sound"] == ("FAILED" if text == "bad" else "SUCCEEDED")


def test_each_partition_of_a_range_has_its_own_version_and_nothing_is_unsynced(lab):
    with Pages(lab, [raw := reader(**RANGES), upper := follower(**RANGES)]) as pages:
        drop(lab, a="one", b="two")
        for key in "ab":
            lab.run(raw, upper, partition=key)
        single = {key: pages.events("upper", key)[0].tags for key in "ab"}
        assert set(lab.run(raw, span="ab").outcomes.values()) == {"duplicate"}
        for key in "ab":
            head, shown = lab.state("raw", key).head, pages.shown("raw", key)
            version = pages.ask("raw", f'dataVersion(partition: "{key}")')["dataVersion"]
            assert version == shown["kfm/checksum"] == head.artifact.checksum
            assert (shown["kfm/uri"], shown["kfm/sequence"]) == (lab.engine.store.uri(head.artifact), 1)
        assert pages.unsynced("upper", "ab") == []

        lab.run(raw, upper, span="ab")
        for name in ("dagster/data_version", "dagster/input_data_version/raw"):
            assert [pages.events("upper", key)[0].tags[name] for key in "ab"] == [
                single[k][name] for k in "ab"
            ]
        assert (len(pages.events("upper")), pages.unsynced("upper", "ab")) == (4, [])
        drop(lab, b="new")
        lab.run(raw, span="ab")
        assert pages.unsynced("upper", "ab") == ["b"]


def test_a_range_of_a_plain_asset_names_each_checksum(lab):
    @dg.asset(**RANGES)
    def raw(context):
        return {key: key for key in context.partition_keys}

    with Pages(lab, [raw, upper := follower(**RANGES)]) as pages:
        lab.run(raw, upper, span="ab")
        for key in "ab":
            assert pages.shown("raw", key)["kfm/checksum"] == lab.state("raw", key).artifact.checksum
        assert (pages.unsynced("upper", "ab"), report_heads(pages.project, lab.instance)) == ([], [])


def test_a_running_total_and_a_fan_in_are_in_sync_after_a_range(lab, monkeypatch):
    monkeypatch.setenv("DAGSTER_EVENT_BATCH_SIZE", "250")
    days = dg.DailyPartitionsDefinition("2024-01-01", end_date="2024-01-04")
    before = dg.AssetIn(partition_mapping=dg.TimeWindowPartitionMapping(start_offset=-1, end_offset=-1))
    ranges = {"partitions_def": days, "backfill_policy": dg.BackfillPolicy.single_run()}

    @kfm.asset(ins={"total": before}, **ranges)
    def total(total):
        return (total or 0) + 1

    @kfm.asset(**ranges)
    def double(total):
        return 2 * total

    @kfm.asset
    def whole(double):
        return sum(double.values())

    with Pages(lab, [total, double, whole]) as pages:
        keys = days.get_partition_keys()
        lab.run(total, double, span=(keys[0], keys[-1]))
        lab.run(double, whole, total, selection=[whole])
        assert [len(pages.events(each)) for each in ("total", "double", "whole")] == [3, 3, 1]
        assert pages.unsynced("total", keys) + pages.unsynced("double", keys) + pages.unsynced("whole") == []


@pytest.mark.parametrize("partition", ["", "a"])
@pytest.mark.parametrize("heard", [True, False], ids=["reported at once", "reported after the reader"])
def test_the_recorded_input_is_the_one_that_was_read(lab, monkeypatch, partition, heard):
    options, file = ({"partitions_def": LETTERS} if partition else {}), partition or "all"
    with Pages(lab, [raw := reader(**options), upper := follower(**options)]) as pages:
        drop(lab, **{file: "old"})
        lab.run(raw, partition=partition or None)

        def publish():
            drop(lab, **{file: "new"})
            with monkeypatch.context() as unseen:
                unseen.setattr(lab, "instance", lab.instance if heard else dg.DagsterInstance.ephemeral())
                lab.run(raw, partition=partition or None)

        meanwhile(monkeypatch, publish)
        lab.run(raw, upper, selection=[upper], partition=partition or None)
        lab.run(raw, partition=partition or None)
        read = lab.state("raw", partition).artifact.checksum
        recorded = pages.events("upper")[0].tags["dagster/input_data_version/raw"]
        assert recorded == (hashlib.sha256(read.encode()).hexdigest() if partition else read)
        assert (lab.io.load("upper", partition), pages.unsynced("upper", [partition])) == ("NEW", [])


@pytest.mark.parametrize("partition", ["", "a"])
def test_an_input_that_moves_after_it_was_read_leaves_the_reader_unsynced(lab, monkeypatch, partition):
    options, file = ({"partitions_def": LETTERS} if partition else {}), partition or "all"
    with Pages(lab, [raw := reader(**options), upper := follower(**options)]) as pages:
        drop(lab, **{file: "old"})
        lab.run(raw, partition=partition or None)
        run = lifecycle.run

        def then_publish(*arguments, **options):
            monkeypatch.setattr(lifecycle, "run", run)
            results = run(*arguments, **options)
            drop(lab, **{file: "new"})
            lab.run(raw, partition=partition or None)
            return results

        monkeypatch.setattr(lifecycle, "run", then_publish)
        lab.run(raw, upper, selection=[upper], partition=partition or None)
        assert (lab.io.load("upper", partition), pages.unsynced("upper", [partition])) == ("OLD", [partition])


def test_a_rollback_shows_which_readers_went_with_it(lab):
    with Pages(lab, [raw := reader(**RANGES), upper := follower(**RANGES)]) as pages:
        for text in ("one", "two"):
            drop(lab, a=text, b=text * 2, c=text * 3)
            lab.run(raw, upper, span="ac")
        definition = pages.project.definition
        rollback(lab.engine, definition, ASKED, slot=Slot("raw", "a"), downstream=True)
        rollback(lab.engine, definition, ASKED, slot=Slot("raw", "b"))
        rollback(lab.engine, definition, ASKED, slot=Slot("upper", "c"))
        pages.tick("heads")
        assert pages.unsynced("upper", "abc") == ["b", "c"]


def test_inputs_that_are_stored_elsewhere_or_are_effects_keep_a_range_in_sync(lab):
    @dg.asset(io_manager_key="other")
    def foreign():
        return 1

    @kfm.asset
    def effect() -> None:
        pass

    outside, unseen = dg.AssetSpec("outside"), dg.AssetSpec("unseen")

    @kfm.asset(deps=[effect, outside, unseen], **RANGES)
    def built(foreign):
        return foreign

    other = {"other": dg.FilesystemIOManager(base_dir=str(lab.folder / "other"))}
    foreign = foreign.with_resources({"other": other["other"].get_resource_definition()})
    with Pages(lab, [foreign, effect, built]) as pages:
        lab.instance.report_runless_asset_event(dg.AssetMaterialization("outside"))
        lab.run(foreign, effect)
        lab.run(foreign, effect, built, selection=[built], span="ab")
        assert pages.unsynced("built", "ab") == []
        lab.run(foreign)
        assert pages.unsynced("built", "ab") == ["a", "b"]


def test_each_output_of_a_multi_asset_has_its_own_page(lab):
    @kfm.multi_asset(
        outs={"raw": dg.AssetOut(), "size": dg.AssetOut()},
        internal_asset_deps={"raw": set(), "size": {dg.AssetKey("raw")}},
        source=kfm.Source("in/{partition}.txt"),
        gates={"raw": [sound, usual]},
        **RANGES,
    )
    def both(step: kfm.Step):
        return (text := step.source.read_text()), len(text)

    with Pages(lab, [both]) as pages:
        drop(lab, a="one", b="three")
        lab.run(both, span="ab")
        drop(lab, a="odd one")
        lab.run(both, span="ab", ok=False)
        assert pages.checks("raw") == GREEN | {"usual": "FAILED"}
        approvals.approve(lab.engine, pages.project.definition("raw"), Slot("raw", "a"), None, ASKED)
        assert report_heads(pages.project, lab.instance, [Slot("raw", "a")]) == [
            Slot("raw", "a"),
            Slot("size", "a"),
        ]
        assert (pages.checks("raw"), pages.unsynced("size", "ab")) == (GREEN, [])
        for key in "ab":
            assert pages.shown("size", key)["kfm/checksum"] == lab.state("size", key).artifact.checksum


@pytest.mark.parametrize(
    "partitions",
    [
        dg.DailyPartitionsDefinition("2024-01-01", end_date="2024-01-03"),
        dg.MultiPartitionsDefinition({"letter": LETTERS, "side": dg.StaticPartitionsDefinition(["left"])}),
    ],
    ids=["days", "two dimensions"],
)
def test_keys_of_an_earlier_partitioning_neither_fail_a_check_nor_stop_the_sensor(lab, partitions):
    drop(lab, a="one", b="bad")
    lab.run(reader(**RANGES), span="ab", ok=False)
    keys = [str(each) for each in partitions.get_partition_keys()[:2]]
    drop(lab, **dict.fromkeys(keys, "one"))
    with Pages(lab, [raw := reader(**RANGES | {"partitions_def": partitions})]) as pages:
        lab.run(raw, span=keys)
        pages.tick("heads")
        assert (pages.failed, pages.checks("raw"), pages.unsynced("raw", keys)) == (False, GREEN, [])
        if isinstance(partitions, dg.MultiPartitionsDefinition):
            assert pages.events("raw", keys[0])[0].tags["dagster/partition/side"] == "left"
