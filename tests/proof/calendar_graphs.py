"""Random graphs over days and hours: as assets, and as a plain recomputation that knows no Dagster."""

import zlib
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from functools import cached_property
from zoneinfo import ZoneInfo

import dagster as dg

import kfm_dagster as kfm

ZONE = "America/Chicago"
CLOCK_CHANGES = {"forward": date(2020, 3, 8), "back": date(2020, 11, 1)}
POLICIES = [None, dg.BackfillPolicy.single_run(), dg.BackfillPolicy.multi_run(2)]


@dataclass(frozen=True)
class Calendar:
    first: date
    length: int

    @cached_property
    def days(self):
        return [str(self.first + timedelta(each)) for each in range(self.length)]

    @cached_property
    def hours(self):
        """The hour that comes twice has its offset in its key, the second time."""
        start, end = (
            datetime.combine(self.first + timedelta(days), time(), ZoneInfo(ZONE)).astimezone(UTC)
            for days in (0, self.length)
        )
        times = (start + timedelta(hours=each) for each in range((end - start) // timedelta(hours=1)))
        local = (each.astimezone(ZoneInfo(ZONE)) for each in times)
        return [f"{each:%Y-%m-%d-%H:%M}{f'{each:%z}' if each.fold else ''}" for each in local]

    def keys(self, grain):
        return {"day": self.days, "hour": self.hours, "all": [""]}[grain]

    def partitions(self, grain):
        if grain == "hour":
            return dg.HourlyPartitionsDefinition(f"{self.first}-00:00", timezone=ZONE)
        return dg.DailyPartitionsDefinition(str(self.first), timezone=ZONE) if grain == "day" else None

    def as_now(self):
        """Inside this, its last day has just ended."""
        end = datetime.combine(self.first + timedelta(self.length), time(0, 5), ZoneInfo(ZONE))
        return dg.partition_loading_context(effective_dt=end)


@dataclass(frozen=True)
class Node:
    """It reads a file if it has no `parent`. `window` and `lags` are the first and last offset that it reads
    of its parent and of itself. With few `values`, a new input often gives the same result.
    """

    name: str
    grain: str
    parent: "Node | None" = None
    window: tuple[int, int] = (0, 0)
    lags: tuple[int, int] | None = None
    values: int = 10**9
    policy: dg.BackfillPolicy | None = None


def draw(random, *, hourly):
    """Each graph has a running total, a window or an offset, and a fan-in, in any order."""
    nodes = [
        Node("files", "hour" if hourly else "day", policy=POLICIES[1] if hourly else random.choice(POLICIES))
    ]
    if hourly:
        nodes.append(Node("daily", "day", nodes[0], policy=random.choice(POLICIES)))
    kinds = [
        "total",
        "window",
        "fan_in",
        *random.sample(["total", "window", "offset", "own_total", "share"], 2),
    ]
    for at, kind in enumerate(random.sample(kinds, len(kinds))):
        parent = random.choice([each for each in nodes if each.grain == "day"])
        whole = [each for each in nodes if each.grain == "all"]
        lags = random.choice([(-1, -1), (-1, -1), (-2, -1), (-2, -2)])
        fields = {
            "total": {"parent": parent, "lags": lags},
            "own_total": {"lags": lags},
            "window": {"parent": parent, "window": random.choice([(-2, 0), (-1, 0), (-1, 1), (0, 1)])},
            "offset": {"parent": parent, "window": random.choice([(-1, -1), (1, 1)])},
            "fan_in": {"parent": parent},
            "share": {"parent": random.choice(whole or [parent])},
        }[kind]
        grain, policy = ("all", None) if kind == "fan_in" else ("day", random.choice(POLICIES))
        nodes.append(
            Node(f"{kind}{at}", grain, values=random.choice([3, 10**9, 10**9]), policy=policy, **fields)
        )
    return nodes


def mix(values, partition, *given):
    """A result that depends on the type, the order and every value of what is given."""
    shown = [
        [(str(key), item) for key, item in each.items()] if isinstance(each, dict) else each for each in given
    ]
    return zlib.crc32(repr([partition, *shown]).encode()) % values


def as_asset(node, calendar):
    values, partitioned = node.values, node.grain != "all"

    def of_file(step: kfm.Step):
        return mix(values, step.partition or "", step.source.read_text())

    def of_file_and_before(step: kfm.Step, before):
        return mix(values, step.partition or "", step.source.read_text(), before)

    def of_parent(step: kfm.Step, parent):
        return mix(values, step.partition or "", parent)

    def of_parent_and_before(step: kfm.Step, parent, before):
        return mix(values, step.partition or "", parent, before)

    def mapping(offsets):
        return dg.TimeWindowPartitionMapping(start_offset=offsets[0], end_offset=offsets[1])

    ins = {}
    if node.parent:
        shifted = mapping(node.window) if node.window != (0, 0) else None
        ins["parent"] = dg.AssetIn(node.parent.name, partition_mapping=shifted)
    if node.lags:
        ins["before"] = dg.AssetIn(node.name, partition_mapping=mapping(node.lags))
    body = [[of_file, of_file_and_before], [of_parent, of_parent_and_before]][bool(node.parent)][
        bool(node.lags)
    ]
    return kfm.asset(
        name=node.name,
        source=None if node.parent else kfm.Source(f"{node.name}/{{partition}}_{{revision}}.txt"),
        partitions_def=calendar.partitions(node.grain),
        backfill_policy=node.policy if partitioned else None,
        ins=ins,
    )(body)


class Missing(Exception):
    """The slot has nothing to be built from."""


def recompute(node, calendar, files, heads):
    """The node's value for each partition that can have one, from its files or its parent's `heads`."""
    keys, found = calendar.keys(node.grain), {}

    def take(known, wanted, *, several):
        if not set(wanted) <= set(known):
            raise Missing
        return {each: known[each] for each in wanted} if several else known[wanted[0]] if wanted else None

    def around(known, at, offsets):
        first, last = (at + each for each in offsets)
        if last >= len(keys):
            raise Missing
        return take(known, keys[max(first, 0) : max(last + 1, 0)], several=first != last)

    def of_parent(at, key):
        if node.parent is None:
            return take(files, [key], several=False)
        if node.parent.grain == node.grain:
            return around(heads, at, node.window)
        if node.parent.grain == "all":
            return take(heads, [""], several=False)
        return take(
            heads, [each for each in calendar.keys(node.parent.grain) if each.startswith(key)], several=True
        )

    for at, key in enumerate(keys):
        try:
            before = [around(found, at, node.lags)] if node.lags else []
            found[key] = mix(node.values, key, of_parent(at, key), *before)
        except Missing:
            continue
    return found
