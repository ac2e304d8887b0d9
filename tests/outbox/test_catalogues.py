import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import dagster as dg
import pandas as pd
import rdflib
import shapely

import kfm_dagster as kfm
from benchmarks.growth import Project
from kfm_dagster.engine.admin.purge import purge
from kfm_dagster.ledger import journal, slots
from kfm_dagster.model.records import Slot
from kfm_dagster.outbox.catalogues import Catalogues
from tests.lab import Lab
from tests.maintenance import ASKED


def places(label="public", description="Places."):
    @kfm.asset(
        partitions_def=dg.StaticPartitionsDefinition(["a", "b"]),
        governance=label and kfm.Governance(care_label=label, license="CC0-1.0", steward="Office"),
        description=description,
    )
    def places():
        return pd.DataFrame({"lat": [38.0, 39.0, 999.0, None], "lon": [-98.0, -97.0, -97.0, 1.0]})

    return places


def documents(lab):
    public = lab.engine.store.public
    return {blob.key: public.read(blob.key) for blob in public.list("") if not blob.key.startswith("data/")}


def test_a_stricter_label_withdraws_the_whole_dataset(tmp_path, store_url):
    lab = Lab(tmp_path, store_url=store_url)
    for partition in "ab":
        lab.run(places(), partition=partition)
    assert json.loads(documents(lab)["stac/places/items/b.json"])["bbox"] == [-98, 38, -97, 39]
    lab.run(places("restricted"), partition="a")
    assert documents(lab) == {}


def test_a_new_description_stays_text_and_rewrites_no_other_item(lab):
    lab.run(places(), partition="a")
    first = lab.engine.home / "store/public/stac/places/items/a.json"
    written, text = first.stat().st_mtime_ns, 'Say """ \\ <x> ;\n. é'
    lab.run(places(description=text), partition="b")
    assert first.stat().st_mtime_ns == written
    graph = rdflib.Graph().parse(data=documents(lab)["dcat.ttl"], format="turtle")
    assert rdflib.Literal(text) in graph.objects(None, rdflib.DCTERMS.description)
    assert not list(graph.objects(None, rdflib.DCTERMS.publisher))


def test_concurrent_followers_rebuild_a_lost_catalogue(lab):
    for partition in "ab":
        lab.run(places(), partition=partition)
    whole = documents(lab)
    for key in whole:
        lab.engine.store.public.delete(key)

    def follow(which):
        with lab.engine.session() as session:
            Catalogues(None, None).follow([list(journal.entries(session))[which]], session, lab.engine.store)

    with ThreadPoolExecutor() as pool:
        list(pool.map(follow, [0, -1]))
    assert len(whole) == 5
    assert documents(lab) == whole


def test_nothing_names_an_input_that_was_withdrawn(lab):
    @kfm.asset(governance=kfm.Governance(care_label="public", license="MIT", steward="Office"))
    def count(places: dict):
        """A count."""
        return len(places)

    for partition in "ab":
        lab.run(places(), partition=partition)
    lab.run(places(), count, selection=[count])
    assert documents(lab)["stac/count/items/_.json"].count(b"derived_from") == 2
    lab.run(places(None), partition="a")
    assert "stac/count/items/_.json" in documents(lab)
    assert b"places" not in b"".join(documents(lab).values())


def test_a_licence_expression_is_linked_and_the_aleutians_get_a_narrow_box(lab):
    licence = "CC-BY-4.0 OR MIT"

    @kfm.asset(
        partitions_def=dg.StaticPartitionsDefinition(["a", "b"]),
        governance=kfm.Governance(care_label="public", license=licence, steward="Office"),
        description="Synthetic.",
    )
    def isles(step: kfm.Step):
        return pd.DataFrame(
            {"lat": [51.0, 53.0], "lon": [173.0, -177.0] if step.partition == "a" else -165.0}
        )

    lab.run(isles, partition="a")
    # What an earlier release listed is made again at the next publication.
    private, key = lab.engine.store.private, "provenance/catalogued/isles.json"
    listings = json.loads(private.read(key))["listings"]
    listings[0]["extent"]["box"] = [-177, 51, 173, 53]
    private.put(key, json.dumps({"listings": listings}).encode(), overwrite=True)
    lab.run(isles, partition="b")
    found = documents(lab)
    item, collection = (json.loads(found[f"stac/isles/{name}.json"]) for name in ("items/a", "collection"))
    for document in (item, collection):
        assert [(each["href"], each["title"]) for each in document["links"] if each["rel"] == "license"] == [
            (f"https://spdx.org/licenses/{name}.html", licence) for name in ("CC-BY-4.0", "MIT")
        ]
    assert (item["bbox"], collection["extent"]["spatial"]["bbox"]) == (
        [173, 51, -177, 53],
        [[173, 51, -165, 53]],
    )
    (box,) = rdflib.Graph().parse(data=found["dcat.ttl"], format="turtle").objects(None, rdflib.DCAT.bbox)
    assert (shapely.geometry.shape(item["geometry"]).area, shapely.from_wkt(str(box)).area) == (20, 44)


def test_a_large_dataset_has_its_own_file_until_it_is_small_or_withdrawn(lab):
    project = Project(lab.engine, 11)
    project.publish([Slot("other")], 1)
    assert b"parts[3]" in documents(lab)["dcat-parts.ttl"]
    assert b"parts[3]" not in documents(lab)["dcat.ttl"]

    with lab.engine.session() as session:
        checksum = slots.state(session, Slot("parts", "3")).artifact.checksum
    purge(lab.engine, Slot("parts", "3"), [checksum], project.definitions, ASKED)
    lab.engine.deliver(seconds=None)
    assert "dcat-parts.ttl" not in documents(lab)
    assert b"parts[4]" in documents(lab)["dcat.ttl"]
    assert b"parts[3]" not in b"".join(documents(lab).values())

    project.publish([Slot("parts", "11")], 1)
    assert "dcat-parts.ttl" in documents(lab)
    restricted = kfm.Governance(care_label="restricted", license="CC0-1.0", steward="Office")
    project.definitions["parts"] = replace(project.definitions["parts"], governance=restricted)
    project.publish([Slot("parts", "12")], 1)
    assert "stac/other/collection.json" in documents(lab)
    assert not [key for key, text in documents(lab).items() if "parts" in key or b"parts" in text]
