"""What a tick says, when it fails, and what it leaves alone."""

import os

import dagster as dg
import pandas as pd
import pytest

import kfm_dagster as kfm
from kfm_dagster.engine.admin import decisions
from kfm_dagster.engine.maintenance.drain import retry
from kfm_dagster.model.errors import LedgerOutage, StoreOutage
from kfm_dagster.plugin.sensing import backoff
from tests import servers
from tests.cli.shell import define, outcomes, run
from tests.lab import Lab
from tests.plugin.test_sensors import (  # noqa: F401
    ASKED,
    LETTERS,
    RANGES,
    drop,
    files_settle_at_once,
    follower,
    reader,
    roll_back,
)
from tests.plugin.ticks import Watch

DAYS = dg.DailyPartitionsDefinition("2020-01-01", end_date="2020-01-13")


def test_a_tick_says_what_waits_under_a_freeze_and_who_froze_it(lab):
    watch = Watch(lab, [reader(partitions_def=LETTERS)])
    drop(lab, "a_1")
    watch.settle()
    decisions.freeze(lab.engine, None, ASKED)
    assert (watch.settle(), watch.said) == ([], "Nothing is due.")
    drop(lab, "a_2", "b_1")
    assert (watch.settle(), watch.failed) == ([], False)
    for part in ("raw[a] and 1 more wait.", "an operator froze it (a test)", "kfm unfreeze", "kfm_unfreeze"):
        assert part in watch.said


@pytest.mark.parametrize(("action", "said"), [("hold", "kfm approve raw"), ("reject", "rejected")])
def test_a_tick_says_what_a_gate_has_stopped(lab, action, said):
    watch = Watch(lab, [reader("in/a.txt", gates=[lambda _: kfm.Verdict(False, "odd", action)])])
    drop(lab, "a")
    assert (watch.settle(), watch.failed) == (["raw"], False)
    assert watch.said.startswith("raw waits.")
    assert said in watch.said


def test_a_tick_says_when_it_repeats_a_failed_run(lab, monkeypatch):
    monkeypatch.setenv("BROKEN", "1")
    drop(lab, "a")
    watch = Watch(lab, [reader("in/a.txt")])
    assert watch.settle() == ["raw"]
    assert "raw waits. Its last run left work to do, and is repeated after" in watch.said


def test_a_broken_source_fails_the_ticks_that_have_nothing_to_start_and_starves_no_other(lab, monkeypatch):
    drop(lab, "a_1", "a_stray", "b_1")
    watch = Watch(lab, [reader(partitions_def=LETTERS)])
    assert (watch.settle(), watch.failed) == (["raw[b]"], True)
    assert "in/a_stray.txt" in watch.said
    drop(lab, "b_2")
    monkeypatch.setenv("BROKEN", "1")
    assert (watch.settle(), watch.settle(), watch.failed) == (["raw[b]"], [], True)
    (lab.folder / "in/a_stray.txt").unlink()
    assert (watch.settle(), watch.failed) == (["raw[a]"], False)


def test_every_sensor_fails_while_postgres_is_stopped(lab, postgres):
    lab = Lab(lab.folder, ledger_url=postgres.database())
    watch = Watch(lab, [reader("in/a.txt")])
    drop(lab, "a")
    watch.settle()
    postgres.stop()
    try:
        for job in ("sources", "outbox", "heads"):
            with pytest.raises(LedgerOutage):
                watch.tick(job)
    finally:
        postgres.start()
    assert (watch.settle(), watch.said) == ([], "Nothing is due.")


def test_an_idle_tick_fails_while_minio_is_stopped(lab, minio, monkeypatch, quick_retries):
    import boto3

    with servers.minio() as endpoint:
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        boto3.client("s3").create_bucket(Bucket="stopped")
        lab = Lab(lab.folder, store_url="s3://stopped/kfm")
        watch = Watch(lab, [reader("in/a.txt")])
        drop(lab, "a")
        assert watch.settle() == ["raw"]
    with pytest.raises(StoreOutage):
        watch.tick()


def test_the_outboxs_tick_fails_while_entries_do(lab):
    class Picky:
        name = "picky"

        def send(self, entry):
            if not (lab.folder / "mended").exists():
                raise ValueError

    lab = Lab(lab.folder, sinks=[Picky()])
    watch = Watch(lab, [reader("in/a.txt")])
    drop(lab, "a")
    watch.settle()
    watch.tick("outbox")
    assert watch.failed
    assert "picky: 0 pending, 1 failed. ValueError was raised." in watch.said
    lab.write("mended", "")
    retry(lab.engine, None, heads=False)
    watch.tick("outbox")
    assert (watch.failed, watch.said) == (False, "Delivered: 1.")


def terminate_queued(watch, request):
    run = watch.lab.instance.add_run(
        dg.DagsterRun(job_name="any", asset_selection=frozenset(request.asset_selection), tags=request.tags)
    )
    watch.lab.instance.report_run_canceled(run)
    return run


def terminable(name, instance, **options):
    """An asset that is terminated in its body, as Dagster does it, while STOP names it."""

    def stop(context):
        if os.environ.get("STOP") == name:
            instance.report_run_canceling(context.run)
            raise dg.DagsterExecutionInterruptedError

    def raw(context: dg.AssetExecutionContext, step: kfm.Step):
        stop(context)
        return step.source.read_text()

    def upper(context: dg.AssetExecutionContext, raw):
        stop(context)
        return raw.upper()

    body = {"raw": raw, "upper": upper}[name]
    return kfm.asset(code_version="1", ignore_reads=["env:STOP", "code"], volatile=False, **options)(body)


@pytest.mark.parametrize("stopped", ["raw", "upper"])
def test_a_run_that_was_terminated_in_a_body_is_asked_for_again_only_after_a_change(
    lab, monkeypatch, stopped
):
    monkeypatch.setattr(backoff, "FIRST_WAIT", 0)
    source = kfm.Source("in/{partition}_{revision}.txt")
    assets = [
        terminable("raw", lab.instance, source=source, **RANGES),
        terminable("upper", lab.instance, **RANGES),
    ]
    watch = Watch(lab, assets)
    drop(lab, "a_1", "b_1")
    monkeypatch.setenv("STOP", stopped)
    assert watch.step() == ["raw+upper[a..b]"]
    [terminated] = lab.instance.get_runs(dg.RunsFilter(statuses=[dg.DagsterRunStatus.CANCELED]))
    monkeypatch.delenv("STOP")
    assert watch.settle() == []
    assert f"{stopped}[a] and 1 more wait. Its run {terminated.run_id[:8]} was terminated." in watch.said
    drop(lab, "b_2")
    watch.settle()
    assert (lab.io.load("upper", "b"), lab.state("upper", "a").head) == ("B_2", None)


def test_a_persons_own_terminated_run_is_not_taken_up_though_no_tick_saw_it(lab, monkeypatch):
    raw = terminable("raw", lab.instance, source=kfm.Source("in/{revision}.txt"))
    drop(lab, "1")
    monkeypatch.setenv("STOP", "raw")
    lab.run(raw, ok=False)
    monkeypatch.delenv("STOP")
    watch = Watch(lab, [raw])
    assert watch.settle() == []
    drop(lab, "2")
    assert watch.settle() == ["raw"]


def test_a_change_that_came_before_the_termination_is_not_lost(lab):
    watch = Watch(lab, [reader("in/{revision}.txt")])
    drop(lab, "1")
    [request] = watch.tick()
    drop(lab, "2")
    terminate_queued(watch, request)
    assert (watch.settle(), lab.io.load("raw")) == (["raw"], "2")


def test_a_run_that_was_terminated_in_the_queue_waits_for_an_input_to_move(lab, monkeypatch):
    monkeypatch.setattr(backoff, "FIRST_WAIT", 0)
    watch = Watch(lab, [raw := reader("in/{revision}.txt"), follower()])
    drop(lab, "1")
    lab.run(raw)
    terminate_queued(watch, *watch.tick())
    assert watch.settle() == []
    drop(lab, "2")
    lab.run(raw)
    assert (watch.settle(), lab.io.load("upper")) == (["upper"], "2")


@pytest.mark.parametrize(
    "options", [{"auto": False}, {"automation_condition": dg.AutomationCondition.on_cron("0 0 1 1 *")}]
)
def test_what_the_user_starts_is_left_alone_and_its_readers_follow_it(lab, options):
    keys = dg.DynamicPartitionsDefinition(name="keys")
    raw = reader(partitions_def=keys, **options)
    watch = Watch(lab, [raw, follower(partitions_def=keys)])
    drop(lab, "x_1")
    assert (watch.settle(), lab.instance.get_dynamic_partitions("keys")) == ([], ["x"])
    assert "Left to a schedule, an automation condition or a person: raw." in watch.said
    lab.run(raw, partition="x")
    drop(lab, "x_2")
    assert (watch.settle(), lab.io.load("upper", "x")) == (["upper[x]"], "X_1")


def test_a_plain_asset_with_a_condition_is_left_alone_too(lab):
    @dg.asset(automation_condition=dg.AutomationCondition.on_cron("0 0 1 1 *"))
    def upper(raw):
        return raw.upper()

    drop(lab, "a")
    assert Watch(lab, [reader("in/a.txt"), upper]).settle() == ["raw"]


def running_total(**options):
    before = dg.AssetIn(
        "total", partition_mapping=dg.TimeWindowPartitionMapping(start_offset=-1, end_offset=-1)
    )

    @kfm.asset(partitions_def=DAYS, ins={"before": before}, **options)
    def total(raw, before):
        return (before or 0) + int(raw)

    return total


@pytest.mark.parametrize(
    ("policy", "spans"),
    [
        (None, [(2, 12)]),
        (dg.BackfillPolicy.single_run(), [(2, 12)]),
        (dg.BackfillPolicy.multi_run(6), [(2, 7), (8, 12)]),
    ],
)
def test_a_revised_day_of_a_running_total_is_one_range(lab, policy, spans):
    raw = reader(partitions_def=DAYS, backfill_policy=dg.BackfillPolicy.single_run())
    watch = Watch(lab, [raw, running_total(backfill_policy=policy)])
    for day in DAYS.get_partition_keys():
        lab.write(f"in/{day}_1.txt", "1")
    watch.settle()
    lab.write("in/2020-01-02_2.txt", "100")
    ranges = [f"total[2020-01-{first:02}..2020-01-{last:02}]" for first, last in spans]
    assert watch.settle() == ["raw[2020-01-02]", *ranges]
    assert [lab.io.load("total", day) for day in DAYS.get_partition_keys()] == [1, *range(101, 112)]


def test_materialize_takes_a_running_total_in_one_range_too(lab):
    define("""
        days = dg.DailyPartitionsDefinition("2020-01-01", end_date="2020-01-13")
        yesterday = dg.TimeWindowPartitionMapping(start_offset=-1, end_offset=-1)
        before = dg.AssetIn("total", partition_mapping=yesterday)

        @kfm.asset(source=kfm.Source("in/{partition}.txt"), partitions_def=days, ins={"before": before})
        def total(step: kfm.Step, before):
            return (before or 0) + int(step.source.read_text())
    """)
    for day in DAYS.get_partition_keys():
        lab.write(f"in/{day}.txt", "1")
    run("materialize")
    lab.write("in/2020-01-02.txt", "100")
    [planned] = run("plan --partition 2020-01-05 --json")["slots"]
    assert planned["blocked_by"] == "earlier"
    assert outcomes("materialize --partition 2020-01-05", code=1) == {"total[2020-01-05]": "blocked"}
    first, *rest = [each["run_id"] for each in run("materialize --json")]
    assert (first, len(rest), len(set(rest)), lab.io.load("total", "2020-01-12")) == (None, 11, 1, 111)


def test_a_file_adds_its_key_to_a_dynamic_dimension(lab):
    sites = dg.DynamicPartitionsDefinition(name="sites")
    both = dg.MultiPartitionsDefinition({"site": sites, "letter": LETTERS})
    watch = Watch(lab, [reader(partitions_def=both), follower(partitions_def=both)])
    drop(lab, "a|hays_1", "unknown|colby_1", "plain_1")
    assert watch.settle() == ["raw+upper[a|hays]"]
    drop(lab, "b|salina_1")
    assert watch.settle() == ["raw+upper[b|salina]"]
    assert lab.instance.get_dynamic_partitions("sites") == ["hays", "salina"]


def test_a_key_that_one_datasets_file_adds_starts_no_other_that_has_no_file_for_it(lab):
    keys = dg.DynamicPartitionsDefinition(name="keys")
    other = reader("other/{partition}.txt", name="other", partitions_def=keys)
    drop(lab, "x_1")
    assert Watch(lab, [reader(partitions_def=keys), other]).settle() == ["raw[x]"]


def test_new_files_wait_one_tick_together_even_in_a_chain_and_beside_a_broken_source(lab):
    yesterday = dg.TimeWindowPartitionMapping(start_offset=-1, end_offset=-1)

    @kfm.asset(
        source=kfm.Source("days/{partition}.txt", quiet_seconds=0.01),
        partitions_def=DAYS,
        ins={"before": dg.AssetIn("total", partition_mapping=yesterday)},
    )
    def total(before):
        return (before or 0) + 1

    drop(lab, "1", "stray")
    for day in (1, 2, 3):
        lab.write(f"days/2020-01-0{day}.txt", "")
    watch = Watch(lab, [total, reader("in/{revision}.txt")])
    assert watch.step() == []
    assert "total[2020-01-01] waits. Its files may still be arriving." in watch.said
    assert (watch.settle(), watch.failed) == (["total[2020-01-01..2020-01-03]"], True)


def test_the_outputs_of_one_running_total_share_their_range_and_their_config(lab):
    yesterday = dg.TimeWindowPartitionMapping(start_offset=-1, end_offset=-1)

    class Rate(dg.Config):
        rate: int = 1

    @kfm.multi_asset(
        source=kfm.Source("in/{partition}.txt"),
        partitions_def=DAYS,
        outs={"change": dg.AssetOut(), "total": dg.AssetOut()},
        ins={"before": dg.AssetIn("total", partition_mapping=yesterday)},
        internal_asset_deps={"change": set(), "total": {dg.AssetKey("total")}},
    )
    def both(step: kfm.Step, config: Rate, before):
        change = int(step.source.read_text()) * config.rate
        return change, (before or 0) + change

    for day in (1, 2, 3, 4):
        lab.write(f"in/2020-01-0{day}.txt", "1")
    lab.run(both, span=("2020-01-01", "2020-01-04"), config={"both": {"rate": 2}})
    lab.write("in/2020-01-02.txt", "100")
    assert Watch(lab, [both]).settle() == ["change+total[2020-01-02..2020-01-04]"]
    assert lab.io.load("total", "2020-01-04") == 206


def test_a_copy_is_caught_up_after_each_rollback_before_its_reader_runs(lab):
    warehouse = dg.FilesystemIOManager(base_dir=str(lab.folder / "warehouse"))

    @kfm.asset(source=kfm.Source("in/{revision}.txt"), copy_to="warehouse")
    def raw(step: kfm.Step):
        return pd.DataFrame({"text": [step.source.read_text()]})

    @kfm.asset(deps=[raw], ignore_reads=["warehouse/*"])
    def shown():
        return pd.read_pickle("warehouse/raw").text[0]

    watch = Watch(lab, [raw, shown], resources={"warehouse": warehouse})
    for name in ("v1", "v2"):
        drop(lab, name)
        watch.settle()
    for version in (1, 2):
        roll_back(watch, to=version)
        assert watch.settle()
        assert [pd.read_pickle("warehouse/raw").text[0], lab.io.load("shown")] == [f"v{version}"] * 2


def test_a_fetch_is_asked_for_once_and_then_left_to_a_schedule(lab, monkeypatch):
    monkeypatch.setattr(backoff, "FIRST_WAIT", 0)

    @kfm.asset(source=kfm.Fetch(lambda step: os.urandom(4).hex().encode()))
    def raw(step: kfm.Step):
        return (step.previous or "") + step.source.read_text()

    watch = Watch(lab, [raw, follower()])
    assert (watch.settle(), watch.said) == (["raw+upper"], "Nothing is due.")
    lab.run(raw)
    assert (watch.settle(), len(lab.io.load("upper"))) == (["upper"], 16)


def test_a_fetch_that_has_nothing_yet_is_not_asked_for_in_a_loop(lab, monkeypatch):
    monkeypatch.setattr(backoff, "FIRST_WAIT", 0)

    @kfm.asset(source=kfm.Fetch(lambda step: None))
    def raw(step: kfm.Step):
        return step.source.read_text()

    watch = Watch(lab, [raw])
    assert (watch.step(), watch.step()) == (["raw"], [])
