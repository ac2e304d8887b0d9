"""Windows, fan-ins and running totals."""

from datetime import UTC, datetime, timedelta

import dagster as dg
import pytest

import kfm_dagster as kfm
from kfm_dagster.plugin import windows
from tests.cli.shell import define, name, run

DAYS = dg.DailyPartitionsDefinition(start_date="2024-01-01", end_date="2024-01-06")
TOTALS = """
days = dg.DailyPartitionsDefinition(start_date="2024-01-01", end_date="2024-01-06")
before = dg.AssetIn(partition_mapping=dg.TimeWindowPartitionMapping(start_offset=-1, end_offset=-1))

@kfm.asset(source=kfm.Source("in/{partition}.txt"), partitions_def=days)
def daily(step: kfm.Step):
    return int(step.source.read_text())

@kfm.asset(partitions_def=days, ins={"total": before}, gates=[lambda value: value < 1000])
def total(daily, total):
    return daily + (total or 0)
"""


def day(number):
    return f"2024-01-0{number}"


def keys_of(partitions, name="up"):
    return kfm.asset(name=name, partitions_def=partitions, volatile=False)(
        lambda context: context.partition_key
    )


@pytest.fixture
def totals(lab):
    define(TOTALS)
    for number in range(1, 6):
        lab.write(f"in/{day(number)}.txt", "1")
    run("materialize")
    return lambda: [lab.io.load("total", day(each)) for each in range(1, 6)]


def assets():
    found = {}
    exec(f"import dagster as dg\nimport kfm_dagster as kfm\n{TOTALS}", found)
    return found["daily"], found["total"]


def test_a_total_is_blocked_while_an_earlier_day_is_stale(lab):
    daily, total = assets()
    for number in range(1, 6):
        lab.write(f"in/{day(number)}.txt", "1")
    lab.run(daily, total, span=(day(1), day(4)))
    lab.write(f"in/{day(2)}.txt", "100")
    lab.run(daily, total, partition=day(2))
    ran = lab.run(daily, total, partition=day(5), ok=False)
    assert ran.outcomes[f"total[{day(5)}]"] == "blocked"
    assert f"kfm materialize total --partition-range {day(3)}...{day(5)}" in ran.error
    lab.run(daily, total, span=(day(3), day(5)))
    assert [lab.io.load("total", day(each)) for each in range(1, 6)] == [1, 101, 102, 103, 104]


def test_a_day_that_fails_in_a_range_blocks_the_days_after_it(lab):
    daily, total = assets()
    for number in range(1, 5):
        lab.write(f"in/{day(number)}.txt", "1")
    lab.run(daily, total, span=(day(1), day(3)))
    lab.write(f"in/{day(2)}.txt", "5000")
    ended = lab.run(daily, total, span=(day(1), day(4)), ok=False).outcomes
    assert [ended[f"total[{day(each)}]"] for each in range(1, 5)] == [
        "duplicate",
        "rejected",
        "blocked",
        "blocked",
    ]


def test_a_rollback_lists_the_later_totals_that_lose_a_revision(lab, totals):
    for number, value in ((2, 100), (4, 10)):
        lab.write(f"in/{day(number)}.txt", str(value))
        run("materialize")
    said = run(f"rollback daily --partition {day(2)} --downstream --reason bad")
    assert f"left stale: total[{day(4)}], total[{day(5)}]." in said
    run("materialize")
    assert totals() == [1, 2, 3, 13, 14]


def test_the_slots_of_a_range_do_not_share_an_input_from_another_io_manager(lab):
    @dg.asset(io_manager_key="other")
    def queue():
        return [1, 2, 3]

    @kfm.asset(partitions_def=DAYS)
    def rest(queue):
        queue.pop()
        return queue

    lab.run(queue, rest, span=(day(1), day(3)), resources={"other": dg.FilesystemIOManager(base_dir="other")})
    assert [lab.io.load("rest", day(each)) for each in (1, 2, 3)] == [[1, 2]] * 3


@pytest.mark.parametrize("decorator", [kfm.asset, dg.asset])
def test_a_window_is_a_dict_on_its_first_day_too(lab, decorator):
    up, window = keys_of(DAYS), dg.TimeWindowPartitionMapping(start_offset=-2)
    read = decorator(name="read", partitions_def=DAYS, ins={"up": dg.AssetIn(partition_mapping=window)})(
        lambda up: up
    )
    lab.run(up, read, partition=day(1))
    assert lab.io.load("read", day(1)) == {day(1): day(1)}


@pytest.mark.parametrize("decorator", [kfm.asset, dg.asset])
@pytest.mark.parametrize("keys", [["9"], ["9", "10", "11"]])
def test_a_fan_in_is_a_dict_in_the_partitions_own_order(lab, decorator, keys):
    up = keys_of(dg.StaticPartitionsDefinition(keys))
    lab.run(up, span=(keys[0], keys[-1]))
    read = decorator(name="read")(lambda up: list(up.values()))
    lab.run(up, read, selection=[read])
    assert lab.io.load("read") == keys


def test_another_order_of_the_partitions_is_a_change(lab):
    for keys in (["a", "b"], ["b", "a"], ["a", "b"]):
        up, read = keys_of(dg.StaticPartitionsDefinition(keys)), kfm.asset(name="read")(lambda up: list(up))
        lab.run(up, span=keys)
        lab.run(up, read, selection=[read])
        assert lab.io.load("read") == keys


@pytest.mark.parametrize("decorator", [kfm.asset, dg.asset])
def test_a_fan_in_over_two_dimensions_has_dagsters_keys(lab, decorator):
    sizes, places = dg.StaticPartitionsDefinition(["9", "10"]), dg.StaticPartitionsDefinition(["x"])
    up = kfm.asset(name="up", partitions_def=dg.MultiPartitionsDefinition({"size": sizes, "place": places}))(
        lambda: 1
    )
    for size in ("9", "10"):
        lab.run(up, partition=f"x|{size}")
    read = decorator(name="read")(lambda up: [each.keys_by_dimension["size"] for each in up])
    lab.run(up, read, selection=[read])
    assert lab.io.load("read") == ["9", "10"]


def test_a_day_waits_for_all_its_hours(lab):
    define("""
    hours = dg.HourlyPartitionsDefinition(start_date="2024-01-01-00:00", end_date="2024-01-02-00:00")

    days = dg.DailyPartitionsDefinition(start_date="2024-01-01", end_date="2024-01-02")

    @kfm.asset(partitions_def=hours, source=kfm.Source("in/{partition}.txt"))
    def hourly():
        return 1

    @kfm.asset(partitions_def=days, deps=[hourly])
    def daily():
        return 1
    """)
    for hour in range(22):
        lab.write(f"in/2024-01-01-{hour:02}:00.txt", "1")
    assert [each["blocked_by"] for each in run("plan daily --json")["slots"]] == ["input"]
    assert "waits for the rest of its window" in run("materialize", code=1)
    assert lab.state("daily", day(1)).head is None
    for hour in (22, 23):
        lab.write(f"in/2024-01-01-{hour:02}:00.txt", "1")
    run("materialize")
    assert {name(each): each["action"] for each in run("plan daily --json")["slots"]} == {
        f"daily[{day(1)}]": "current"
    }


@pytest.mark.parametrize("as_argument", [True, False])
def test_a_window_that_looks_ahead_waits_for_the_days_to_come(lab, as_argument):
    first, last = ((datetime.now(UTC) - timedelta(days=each)).strftime("%Y-%m-%d") for each in (2, 1))
    days, ahead = dg.DailyPartitionsDefinition(start_date=first), dg.TimeWindowPartitionMapping(end_offset=1)
    up = keys_of(days)
    if as_argument:
        read = kfm.asset(name="read", partitions_def=days, ins={"up": dg.AssetIn(partition_mapping=ahead)})(
            lambda up: 1
        )
    else:
        read = kfm.asset(name="read", partitions_def=days, deps=[dg.AssetDep(up, partition_mapping=ahead)])(
            lambda: 1
        )
    ended = lab.run(up, read, span=(first, last), ok=False).outcomes
    assert (ended[f"read[{first}]"], ended[f"read[{last}]"]) == ("published", "blocked")


def test_a_window_that_looks_past_the_end_of_the_partitions_does_not_wait(lab):
    up, ahead = keys_of(DAYS), dg.AssetIn(partition_mapping=dg.TimeWindowPartitionMapping(end_offset=1))
    lab.run(
        up,
        kfm.asset(name="read", partitions_def=DAYS, ins={"up": ahead})(lambda up: list(up)),
        partition=day(5),
    )
    assert lab.io.load("read", day(5)) == [day(5)]


@pytest.mark.parametrize(
    ("own", "upstream", "several"),
    [
        ("0 0 * * *", "0 * * * *", True),
        ("0 * * * *", "0 0 * * *", False),
        ("0 0 * * 0", "0 0 1 * *", True),
        ("0 0 * * *", "0 0 1 * *", False),
    ],
)
def test_windows_of_other_lengths_give_several_only_if_one_can_span_two(own, upstream, several):
    ours, theirs = (
        dg.TimeWindowPartitionsDefinition(start="2024-01-01", fmt="%Y-%m-%d", cron_schedule=each)
        for each in (own, upstream)
    )
    assert windows.gives_several(dg.TimeWindowPartitionMapping(), ours, theirs) is several


def test_a_total_with_a_second_output_is_built_to_its_end(lab):
    define(
        TOTALS[: TOTALS.index("@kfm.asset(partitions_def=days, ins")]
        + """
@kfm.multi_asset(
    outs={"double": dg.AssetOut(), "total": dg.AssetOut()},
    internal_asset_deps={"double": {daily.key}, "total": {daily.key, dg.AssetKey("total")}},
    partitions_def=days,
    ins={"total": before},
)
def both(daily, total):
    return 2 * daily, daily + (total or 0)
"""
    )
    for values, expected in (("111", [1, 2, 3]), ("151", [1, 6, 7])):
        for number, value in enumerate(values, start=1):
            lab.write(f"in/{day(number)}.txt", value)
        run("materialize")
        assert [lab.io.load("total", day(each)) for each in (1, 2, 3)] == expected


def test_a_body_may_load_its_own_earlier_partition_only_if_it_says_so(lab):
    io = lab.io

    def adding(**arguments):
        @kfm.asset(partitions_def=DAYS, **arguments)
        def total(step: kfm.Step):
            return 1 if step.partition == day(1) else io.load("total", day(1)) + 1

        return total

    assert "Name that in ins= or deps=" in lab.run(adding(), span=(day(1), day(2)), ok=False).error
    yesterday = dg.TimeWindowPartitionMapping(start_offset=-1, end_offset=-1)
    lab.run(adding(deps=[dg.AssetDep("total", partition_mapping=yesterday)]), span=(day(1), day(2)))
    assert io.load("total", day(2)) == 2


def test_a_month_that_begins_before_its_days_is_blocked(lab):
    define("""
    days = dg.DailyPartitionsDefinition(start_date="2024-01-31", end_date="2024-02-02")
    daily = kfm.asset(name="daily", partitions_def=days, volatile=False)(lambda: 1)
    months = dg.MonthlyPartitionsDefinition(start_date="2024-01-01", end_date="2024-02-01")
    monthly = kfm.asset(name="monthly", partitions_def=months)(lambda daily: len(daily))
    """)
    [month] = run("plan monthly --json")["slots"]
    assert month["blocked_by"] == "input"
    assert "allow_nonexistent_upstream_partitions" in month["reasons"][-1]
