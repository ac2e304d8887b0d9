"""What is kept, written and asked must not grow faster than the job, as `make bench` measures it."""

import json
from dataclasses import replace
from datetime import timedelta

import pytest
import rdflib

from benchmarks.growth import Project, disk
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.derivations import Derivations
from kfm_dagster.engine.maintenance.gc import collect
from kfm_dagster.engine.maintenance.restore import restore
from kfm_dagster.engine.maintenance.verify import repair, verify
from kfm_dagster.ledger import history, maintenance, slots
from kfm_dagster.model import clock, input_lists
from kfm_dagster.model.journal import Declared, Entry, Sealed
from kfm_dagster.model.records import Input, Recipe, Slot
from tests.maintenance import Pipeline

TOTAL = Slot("total")


def recipe(partitions, changed=None):
    inputs = (Input(argument="a", slot=Slot("d", str(n)), version=str(n == changed)) for n in partitions)
    return Recipe(slot=TOTAL, dataset_version="1", code_version="1", inputs=tuple(inputs))


def parts_of(record):
    text, tops = input_lists.write(record)
    return text, {each.name: each.text for each in input_lists.missing(tops, lambda _: ())}


@pytest.mark.parametrize("size", [500, 5000])
def test_a_list_that_changes_a_little_shares_nearly_all_its_parts(size):
    _, before = parts_of(recipe(range(size)))
    for after in (recipe(range(size), 77), recipe(range(1, size + 1)), recipe(range(-1, size))):
        text, parts = parts_of(after)
        assert len(text) + sum(len(parts[name]) for name in parts.keys() - before.keys()) < 10_000
        assert (
            input_lists.Lists(lambda names, parts=parts: {n: parts[n] for n in names}).read(Recipe, text)[0]
            == after
        )


def test_an_entry_of_nothing_but_defaults_is_read_back():
    entry = Entry(slot=TOTAL, position=1, previous="", at=clock.now(), pipeline="p", event=Declared())
    sealed = Sealed.of(entry)
    assert (json.loads(sealed.text)["format"], Sealed.parse(sealed.text)) == (1, sealed)


def test_costs_at_ten_times_the_partitions(tmp_path):
    small, large = (Project(Engine(home=tmp_path / str(size)), size) for size in (12, 120))
    assert large.catalogue_writes() <= 1.1 * small.catalogue_writes() < 10_000
    assert large.fan_in() < 40_000
    small.fan_in()
    assert large.verify_queries() <= 1.5 * small.verify_queries()

    public, graph = (
        large.engine.home / "store/public",
        rdflib.Graph().parse(large.engine.home / "store/public/dcat.ttl"),
    )
    ((dataset, more),) = graph.subject_objects(rdflib.RDFS.seeAlso)
    assert more == rdflib.URIRef((public / "dcat-parts.ttl").as_uri())
    graph.parse(public / "dcat-parts.ttl")
    assert len(set(graph.objects(dataset, rdflib.DCAT.distribution))) == 120
    lines = (large.engine.home / "openlineage.jsonl").read_text().splitlines()
    read = [each["inputs"] for each in map(json.loads, lines) if each["job"]["name"] == "total"]
    assert {tuple(each["name"] for each in inputs) for inputs in read} == {("parts",)}
    assert len({inputs[0]["facets"]["version"]["datasetVersion"] for inputs in read}) == 6


def test_a_publication_stays_small_and_gc_leaves_nothing_of_a_duplicate(tmp_path):
    added = disk(Engine(home=tmp_path), slots=40, repeats=3)
    assert added["publication"][0] < 14_000
    assert added["duplicate"][1] < 100


@pytest.fixture
def fan_in(tmp_path, ledger_url):
    project = Project(Engine(home=tmp_path / "home", ledger_url=ledger_url), 18)
    project.publish([Slot("total", "a"), Slot("total", "b")], 1)
    return project


def test_a_shared_list_is_searched_verified_repaired_and_restored(fan_in, tmp_path):
    engine, part, totals = fan_in.engine, fan_in.slots[7], [Slot("total", "a"), Slot("total", "b")]
    with engine.session() as session:
        heads = history.head_operations(session, totals)
        first, second = (each.recipe.inputs for each in heads.values())
        assert first is second
        assert [each.slot for each in first] == fan_in.slots
        assert maintenance.mentioning(session, slots.state(session, part).artifact.checksum) == {
            part,
            *totals,
        }
        assert Derivations(session, {}).readers([part]) == totals
        assert maintenance.reading(session, Slot("parts", "99"), whole_dataset=False) == set()
    assert collect(engine, older_than=timedelta(0), remove=True).garbage == []

    files = sorted((engine.home / "store/private/provenance/inputs").iterdir())
    files[0].unlink()
    files[1].write_text("[]")
    assert {each.kind for each in verify(engine)} == {"mirror"}
    repair(engine)
    assert verify(engine, deep=True) == []

    restored = replace(engine, ledger_url=f"sqlite:///{tmp_path}/new.db")
    assert restore(restored).gaps == []
    with restored.session() as session:
        assert history.head_operations(session, totals) == heads
    assert verify(restored, deep=True) == []
    Pipeline(restored, tmp_path).tamper(
        "UPDATE kfm_input_lists SET record = replace(record, 'parts', 'other')"
    )
    assert {(each.kind, each.slot) for each in verify(restored)} == {("chain", each) for each in totals}
