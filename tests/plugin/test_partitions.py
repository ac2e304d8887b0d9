import dagster as dg
import pytest
import sqlalchemy as sa

import kfm_dagster as kfm

LETTERS = dg.StaticPartitionsDefinition(list("abc"))
DAYS = dg.DailyPartitionsDefinition("2024-01-01", end_date="2024-01-05")
EITHER = pytest.mark.parametrize("decorator", [kfm.asset, dg.asset])


def keyed(partitions, name="up", decorator=kfm.asset, **options):
    return decorator(name=name, partitions_def=partitions, **options)(
        lambda context: str(context.partition_key)
    )


@kfm.asset(
    source=kfm.Source("{partition}.txt"),
    partitions_def=LETTERS,
    backfill_policy=dg.BackfillPolicy.single_run(),
)
def letters(step: kfm.Step) -> int:
    return int(step.source.read_text())


@kfm.asset(partitions_def=LETTERS, gates=[lambda n: n < 100], backfill_policy=dg.BackfillPolicy.single_run())
def doubled(letters: int) -> int:
    return 2 * letters


def deliver(lab, **files):
    for name, content in files.items():
        lab.write(f"{name}.txt", str(content))


@EITHER
def test_a_fan_in_gets_a_dict_and_follows_each_partition(lab, decorator):
    @decorator
    def total(letters: dict[str, int]):
        return letters

    deliver(lab, a=1, b=2, c=3)
    lab.run(letters, span=("a", "c"))
    lab.run(letters, total, selection=[total])
    deliver(lab, b=5)
    lab.run(letters, partition="b")
    lab.run(letters, total, selection=[total])
    assert list(lab.io.load("total").items()) == [("a", 1), ("b", 5), ("c", 3)]


@EITHER
def test_a_missing_partition_fails_a_fan_in_unless_it_is_allowed(lab, decorator):
    def total(**metadata):
        return decorator(name="total", ins={"letters": dg.AssetIn(metadata=metadata)})(
            lambda letters: letters
        )

    deliver(lab, a=1)
    lab.run(letters, partition="a")
    assert (
        "letters[b] has no published version"
        in lab.run(letters, total(), selection=["total"], ok=False).error
    )
    lab.run(letters, total(allow_missing_partitions=True), selection=["total"])
    assert lab.io.load("total") == {"a": 1}


@EITHER
def test_a_fan_in_over_one_partition_is_still_a_dict(lab, decorator):
    @decorator
    def total(up: dict[str, str]):
        return up

    up = keyed(dg.StaticPartitionsDefinition(["only"]))
    lab.run(up, partition="only")
    lab.run(up, total, selection=[total])
    assert lab.io.load("total") == {"only": "only"}


def test_a_self_dependent_asset_walks_a_range_in_order(lab):
    yesterday = dg.AssetIn(
        "count", partition_mapping=dg.TimeWindowPartitionMapping(start_offset=-1, end_offset=-1)
    )

    @kfm.asset(partitions_def=DAYS, ins={"before": yesterday}, volatile=False)
    def count(context, before):
        return (before or 0) + context.partition_time_window.start.day

    lab.run(count, partition="2024-01-01")
    run = lab.run(count, span=("2024-01-01", "2024-01-04"))
    assert lab.io.load("count", "2024-01-04") == 10
    assert run.metadata("count")["kfm/outcomes"] == {"duplicate": 1, "published": 3}


def test_a_window_of_upstream_partitions(lab):
    window = dg.AssetIn(partition_mapping=dg.TimeWindowPartitionMapping(start_offset=-1))
    pair = kfm.asset(name="pair", partitions_def=DAYS, ins={"up": window})(lambda up: up)
    lab.run(keyed(DAYS), pair, span=("2024-01-01", "2024-01-03"))
    assert list(lab.io.load("pair", "2024-01-03")) == ["2024-01-02", "2024-01-03"]


@EITHER
def test_a_dynamic_key_never_becomes_a_path(lab, decorator):
    sites, key = dg.DynamicPartitionsDefinition(name="sites"), "../../a b"
    lab.instance.add_dynamic_partitions("sites", [key])
    governance = kfm.Governance(care_label="public", license="MIT", steward="Data office")
    down = kfm.asset(name="down", partitions_def=sites, governance=governance, description="Down.")(
        lambda up: up
    )
    lab.run(keyed(sites, decorator=decorator), down, partition=key)
    assert lab.io.load("down", key) == key
    assert [path.name for path in lab.folder.iterdir()] == ["home"]
    assert ".." not in lab.public()[0]


def test_multi_dimensional_partitions_map_to_one_dimension(lab):
    grid = dg.MultiPartitionsDefinition({"day": DAYS, "letter": LETTERS})

    @kfm.asset(partitions_def=grid)
    def cell(context, up):
        return [context.partition_key.keys_by_dimension["day"], up]

    lab.run(keyed(LETTERS), span=("a", "c"))
    key = dg.MultiPartitionKey({"day": "2024-01-02", "letter": "b"})
    lab.run(keyed(LETTERS), cell, selection=[cell], partition=key)
    assert lab.io.load("cell", key) == ["2024-01-02", "b"]
    run = lab.run(keyed(LETTERS), cell, selection=[cell], span=("2024-01-02|a", "2024-01-02|c"))
    assert run.metadata("cell")["kfm/outcomes"] == {"duplicate": 1, "published": 2}


def test_a_range_keys_each_slot_by_its_own_input(each_lab):
    deliver(each_lab, a=1, b=2, c=3)
    each_lab.run(letters, doubled, span=("a", "c"))
    deliver(each_lab, b=5)
    run = each_lab.run(letters, doubled, span=("a", "c"))
    assert [str(each.slot) for each in run.attempts if each.body_ran] == ["letters[b]", "doubled[b]"]
    assert len(run.result.get_asset_materialization_events()) == 6
    assert set(
        each_lab.run(letters, doubled, span=("a", "c"), tags={"kfm/replay": "true"}).outcomes.values()
    ) == {"replayed"}


@pytest.mark.parametrize(("bad", "failing"), [("x", "letters"), (99, "doubled")])
def test_a_failure_in_a_range_loses_no_other_slot(lab, bad, failing):
    deliver(lab, a=1, b=bad, c=3)
    run = lab.run(letters, doubled, span=("a", "c"), ok=False)
    assert lab.instance.get_materialized_partitions(dg.AssetKey(failing)) == {"a", "c"}
    deliver(lab, b=2)
    run = lab.run(letters, doubled, span=("a", "c"))
    assert [
        each.slot.partition for each in run.attempts if each.body_ran and each.slot.dataset == failing
    ] == ["b"]


def test_a_plain_asset_gives_a_range_as_a_mapping(lab):
    @dg.asset(partitions_def=LETTERS, backfill_policy=dg.BackfillPolicy.single_run())
    def up(context):
        return {key: key.upper() for key in context.partition_keys}

    lab.run(up, span=("a", "b"))
    lab.run(up, partition="c")
    assert [lab.io.load("up", key) for key in "abc"] == list("ABC")
    whole = dg.asset(name="up", partitions_def=LETTERS)(lambda: 1)
    assert "one value for each partition key" in lab.run(whole, span=("a", "b"), ok=False).error


def test_a_range_takes_its_inputs_from_another_io_manager(lab):
    other = {"other": dg.FilesystemIOManager(base_dir=str(lab.folder / "other"))}
    up = keyed(LETTERS, decorator=dg.asset, io_manager_key="other")
    down = kfm.asset(name="down", partitions_def=LETTERS)(lambda up: up * 2)
    for key in "ab":
        lab.run(up, partition=key, resources=other)
    lab.run(up, down, selection=[down], span=("a", "b"), resources=other)
    assert [lab.io.load("down", key) for key in "ab"] == ["aa", "bb"]


def test_every_way_of_asking_gives_one_partition_in_a_range(lab):
    @kfm.asset(partitions_def=DAYS)
    def seen(context, up):
        op = context.op_execution_context
        return [
            *(each.partition_key for each in (context, op, dg.AssetExecutionContext.get())),
            *context.asset_partition_keys_for_input("up"),
            context.run.tags["dagster/partition"],
            f"{op.asset_partitions_time_window_for_output().start:%F}",
        ]

    lab.run(keyed(DAYS), seen, span=("2024-01-01", "2024-01-03"))
    assert lab.io.load("seen", "2024-01-02") == ["2024-01-02"] * 6


def test_another_time_zone_is_other_work(lab):
    for zone in ("UTC", "America/Chicago"):
        days = dg.DailyPartitionsDefinition("2024-01-01", timezone=zone)
        start = kfm.asset(name="start", partitions_def=days, volatile=False)
        lab.run(
            start(lambda context: context.partition_time_window.start.isoformat()), partition="2024-01-02"
        )
    assert lab.io.load("start", "2024-01-02").endswith("-06:00")


def test_a_range_looks_its_duplicates_up_at_once(each_lab):
    deliver(each_lab, a=1, b=2, c=3)
    each_lab.run(letters, span=("a", "c"))
    statements = []

    def note(connection, cursor, statement, *_):
        statements.append(statement)

    sa.event.listen(sa.Engine, "before_cursor_execute", note)
    try:
        outcomes = each_lab.run(letters, span=("a", "c")).outcomes
    finally:
        sa.event.remove(sa.Engine, "before_cursor_execute", note)
    assert list(outcomes.values()) == ["duplicate"] * 3
    assert sum("kfm_operations" in each for each in statements) == 1


def test_a_range_follows_each_partition_of_another_io_manager(lab):
    other = {"other": dg.FilesystemIOManager(base_dir=str(lab.folder / "other"))}
    up = keyed(LETTERS, decorator=dg.asset, io_manager_key="other")
    down = kfm.asset(name="down", partitions_def=LETTERS)(lambda up: up * 2)
    for key in "ab":
        lab.run(up, partition=key, resources=other)
        lab.run(up, down, selection=[down], partition=key, resources=other)
    lab.run(up, partition="b", resources=other)
    outcomes = lab.run(up, down, selection=[down], span=("a", "b"), resources=other).outcomes
    assert outcomes == {"down[a]": "duplicate", "down[b]": "unchanged"}


@pytest.mark.parametrize("had_one", [True, False], ids=["b has a version", "b has none"])
def test_a_slot_that_yields_nothing_stops_no_other_slots_readers(lab, had_one):
    ranged = {"partitions_def": LETTERS, "backfill_policy": dg.BackfillPolicy.single_run()}

    @kfm.asset(source=kfm.Source("{partition}.txt"), output_required=False, **ranged)
    def up(step: kfm.Step):
        if text := step.source.read_text():
            yield dg.Output(text)

    down = kfm.asset(name="down", **ranged)(lambda up: up * 2)
    last = kfm.asset(name="last", **ranged)(lambda down: down + "!")
    deliver(lab, a=1, b=2 if had_one else "", c=3)
    lab.run(up, down, last, span=("a", "c"))
    deliver(lab, a=5, b="")
    lab.run(up, down, last, span=("a", "c"))
    assert lab.io.load("last", "a") == "55!"
    for each in (up, down, last):
        assert lab.instance.get_materialized_partitions(each.key) == set("abc" if had_one else "ac")
