"""What is written, kept and asked at N partitions and at 10 N. These are counts, so one round will do."""

import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import timedelta
from pathlib import Path

import sqlalchemy as sa

from benchmarks import tiny
from benchmarks.measure import Bench, Row, expect
from kfm_dagster import Governance
from kfm_dagster.engine import lifecycle
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.definition import Definition, Upstream
from kfm_dagster.engine.maintenance.gc import collect
from kfm_dagster.engine.maintenance.verify import verify
from kfm_dagster.engine.work import Produced, Work
from kfm_dagster.model.records import Slot

_PUBLIC = Governance(care_label="public", license="CC0-1.0", steward="Records office")
_RESTRICTED = Governance(care_label="restricted", license="CC0-1.0", steward="Records office")
# What a publication and a duplicate added to a home in the first release, which gc did not free.
_WAS = {"publication": 18_000, "duplicate": 1000}


class Project:
    """`parts` has many partitions, `total` reads them all, and `other` has nothing to do with either."""

    def __init__(self, engine: Engine, size: int) -> None:
        self.engine, self.slots = engine, [Slot("parts", str(each)) for each in range(size)]
        self.definitions = {
            name: Definition(dataset=name, volatile=False, description="Synthetic.", governance=governance)
            for name, governance in (("parts", _PUBLIC), ("other", _PUBLIC), ("total", _RESTRICTED))
        }
        self.publish(self.slots, 1)

    def publish(self, slots: Sequence[Slot], version: int, *, force: bool = False) -> None:
        reads = [Upstream(argument="parts", slot=each) for each in self.slots if slots[0].dataset == "total"]
        works = [
            Work(
                definition=self.definitions[each.dataset],
                partition=each.partition,
                body=lambda step, *_: Produced(value=[slots[0].dataset, step.partition, version]),
                upstreams=lambda: reads,
                force=f"version {version}" if force else None,
            )
            for each in slots
        ]
        ended = (each.attempt for each in lifecycle.run(self.engine, works))
        expect([each.reason for each in ended if each.outcome != "published"], [])
        self.engine.deliver(seconds=None)

    def catalogue_writes(self) -> int:
        """The bytes of the catalogues' files that a publication of `other` replaces or adds."""

        def files() -> set[tuple[Path, int, int]]:
            store = self.engine.home / "store"
            found = (*store.glob("public/*.ttl"), *store.glob("public/stac/**/*.json"))
            found += tuple(each for each in store.rglob("*.json") if "provenance/catalogued" in str(each))
            return {(each, each.stat().st_mtime_ns, each.stat().st_size) for each in found}

        before = files()
        self.publish([Slot("other")], 1)
        return sum(size for *_, size in files() - before)

    def fan_in(self) -> float:
        """The bytes that `total` adds once one of its inputs has changed: the mean of five such changes."""
        self.publish([Slot("total")], 0)
        added = 0
        for version, slot in enumerate(self.slots[:: len(self.slots) // 5][:5], 1):
            self.publish([slot], 1 + version, force=True)
            before = size_of(self.engine)
            self.publish([Slot("total")], version)
            added += size_of(self.engine) - before
        return added / 5

    def verify_queries(self) -> int:
        with statements() as seen:
            expect(verify(self.engine, definitions=list(self.definitions.values())), [])
        return len(seen)


@contextmanager
def statements() -> Iterator[list[str]]:
    seen: list[str] = []

    def note(*arguments: object) -> None:
        seen.append(str(arguments[2]))

    sa.event.listen(sa.Engine, "before_cursor_execute", note)
    try:
        yield seen
    finally:
        sa.event.remove(sa.Engine, "before_cursor_execute", note)


def size_of(engine: Engine) -> int:
    """The length of all the home's files, and of the pages that its ledger uses."""
    with closing(sqlite3.connect(engine.home / "ledger.db")) as ledger:
        pages, free, size = (
            ledger.execute(f"PRAGMA {each}").fetchone()[0]
            for each in ("page_count", "freelist_count", "page_size")
        )
    files = (
        each for each in engine.home.rglob("*") if each.is_file() and not each.name.startswith("ledger.db")
    )
    return int((pages - free) * size + sum(each.stat().st_size for each in files))


def disk(engine: Engine, slots: int, repeats: int) -> dict[str, tuple[float, float]]:
    """The bytes that each publication and each duplicate adds, at once and after gc."""

    def added(outcome: str, rounds: int) -> tuple[float, float]:
        before = size_of(engine)
        for _ in range(rounds):
            results = lifecycle.run(engine, [tiny.work(each) for each in range(slots)])
            expect({each.attempt.outcome for each in results}, {outcome})
        engine.deliver(seconds=None)
        at_once = size_of(engine)
        collect(engine, older_than=timedelta(0), remove=True)
        return (at_once - before) / slots / rounds, max(size_of(engine) - before, 0) / slots / rounds

    tiny.operate_and_deliver(engine, "published", -1)
    publication = added("published", 1)
    # The first duplicate takes the publication's place as the slot's last attempt.
    added("duplicate", 1)
    return {"publication": publication, "duplicate": added("duplicate", repeats)}


def rows(bench: Bench) -> Iterator[Row]:
    size = 20 if bench.quick else 100
    large, small = (Project(Engine(home=bench.folder / str(each)), each) for each in (10 * size, size))
    measures: list[tuple[str, Callable[[Project], float], float]] = [
        ("Catalogue writes of an unrelated publication", Project.catalogue_writes, 1.1),
        ("What a fan-in keeps when one input has changed", Project.fan_in, 2),
        ("Queries of `kfm verify`", Project.verify_queries, 1.5),
    ]
    for work, measure, limit in measures:
        figures, unit = ([measure(large)], [measure(small)]), measure is not Project.verify_queries
        name = f"{work}, {10 * size:,} partitions"
        yield Row(name, figures[0], f"{size} partitions", figures[1], limit, in_bytes=unit, counted=not unit)
    for kind, (at_once, for_good) in disk(Engine(home=bench.folder / "disk"), bench.size(1000), 3).items():
        was, limit = [_WAS[kind]], 0.5 if kind == "publication" else 0.05
        yield Row(f"What a {kind} adds to a home", [at_once], "the first release", was, None, in_bytes=True)
        yield Row(
            f"What a {kind} keeps after `kfm gc`", [for_good], "the first release", was, limit, in_bytes=True
        )
