"""The example on real storm files, judged by the published schemas."""

import json
import shutil
from pathlib import Path

import pyshacl
import pystac
import pytest
import rdflib
from click.testing import CliRunner
from jsonschema import Draft7Validator, Draft202012Validator, FormatChecker
from referencing import Registry, Resource
from referencing.jsonschema import DRAFT7

import kfm_dagster
from kfm_dagster.cli.main import main
from tests.lab import write_definitions


@pytest.fixture(scope="module")
def project(shared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("example")
    (folder / "in").mkdir()
    for file in (shared / "data/storm_events").glob("*_d195[01]_*"):
        (folder / "in" / file.name).symlink_to(file)
    write_definitions(
        folder,
        f"""
        import dagster as dg, kfm_dagster as kfm
        from kfm_dagster.example.definitions import build
        example = build(home="{folder}/home", source="{folder}/in")
        io = kfm.IdempotentIOManager(home="{folder}/home", publisher="Office", contact="data@example.org")
        defs = dg.Definitions(assets=example.assets, resources={{"io_manager": io}})
        """,
    )
    kfm(folder, "materialize")
    return folder


def kfm(folder, *arguments):
    result = CliRunner().invoke(main, ["-f", str(folder / "definitions.py"), *arguments])
    assert result.exit_code == 0, result.output
    return result.stdout


def events(project):
    return [json.loads(line) for line in (project / "home/openlineage.jsonl").read_text().splitlines()]


def test_events_and_every_facet_match_the_schemas_that_they_name(project, shared):
    ours = Path(kfm_dagster.__file__).parent / "schemas/openlineage-facets.schema.json"
    schemas = [
        json.loads(each.read_text()) for each in [ours, *(shared / "specs/openlineage").rglob("*.json")]
    ]
    registry = Registry().with_resources((each["$id"], Resource.from_contents(each)) for each in schemas)
    seen = set()
    for event in events(project):
        holders = [event["run"], *event["inputs"], *event["outputs"]]
        facets = [
            pair
            for each in holders
            for kind in ("facets", "outputFacets")
            for pair in each.get(kind, {}).items()
        ]
        for url, document in [
            (event["schemaURL"], event),
            *((each["_schemaURL"], each) for _, each in facets),
        ]:
            Draft202012Validator({"$ref": url}, registry=registry, format_checker=FormatChecker()).validate(
                document
            )
        seen |= {name for name, _ in facets}
    assert seen >= {"parent", "version", "schema", "outputStatistics", "dataQualityAssertions", "kfm_run"}


def test_the_whole_graph_can_be_rebuilt_from_the_events(project):
    ends = [each for each in events(project) if each["eventType"] == "COMPLETE"]
    edges = {
        (read["name"], end["job"]["name"])
        for end in ends
        for read in end["inputs"]
        if read["namespace"] == "kfm"
    }
    assert edges == {
        ("storms", "kansas"),
        ("kansas", "kansas_clean"),
        ("kansas_clean", "storm_summary"),
        ("heritage_sites", "heritage_cells"),
    }
    versions = {
        kind: {
            (each["namespace"], each["facets"]["version"]["datasetVersion"])
            for end in ends
            for each in end[kind]
        }
        for kind in ("inputs", "outputs")
    }
    assert [namespace for namespace, _ in versions["inputs"] - versions["outputs"]] == ["file"] * 3


def test_the_stac_catalogue_is_valid_and_can_be_walked_after_a_move(project, shared, tmp_path):
    specs, known = shared / "specs", {}
    for file in (specs / "stac/stac-spec/v1.1.0").glob("*.json"):
        kind = file.stem if file.stem in ("catalog", "collection") else "item"
        known[f"https://schemas.stacspec.org/v1.1.0/{kind}-spec/json-schema/{file.name}"] = file
    known |= {f"https://geojson.org/schema/{each.name}": each for each in (specs / "stac/geojson").iterdir()}
    for file in (specs / "stac-extensions").rglob("schema.json"):
        known[f"https://stac-extensions.github.io/{file.relative_to(specs / 'stac-extensions')}"] = file
    registry = Registry().with_resources(
        (url, DRAFT7.create_resource(json.loads(file.read_text()) | {"$id": url}))
        for url, file in known.items()
    )
    moved = shutil.copytree(project / "home/store/public", tmp_path / "moved")
    for file in moved.glob("stac/**/*.json"):
        document = json.loads(file.read_text())
        kind = document["type"].lower().replace("feature", "item")
        core = f"https://schemas.stacspec.org/v1.1.0/{kind}-spec/json-schema/{kind}.json"
        for url in [core, *document.get("stac_extensions", [])]:
            Draft7Validator({"$ref": url}, registry=registry).validate(document)

    items = {
        each.id: each for each in pystac.read_file(moved / "stac/catalog.json").get_items(recursive=True)
    }
    assert set(items) == {"kansas_clean.1950", "kansas_clean.1951", "storm_summary", "heritage_cells"}
    for item in items.values():
        data = Path(item.assets["data"].get_absolute_href())
        assert data.is_relative_to(moved)
        assert data.stat().st_size == item.assets["data"].extra_fields["file:size"]
    assert items["storm_summary"].geometry is None
    assert {each.id for each in items["storm_summary"].get_derived_from()} == {
        "kansas_clean.1950",
        "kansas_clean.1951",
    }
    west, south, east, north = items["kansas_clean.1950"].bbox
    assert -102.1 <= west < east <= -94.4
    assert 36.9 <= south < north <= 40.1
    assert items["kansas_clean.1950"].properties["start_datetime"].startswith("1950")


def test_the_dcat_conforms_to_dcat_us(project, shared):
    graph = rdflib.Graph().parse(project / "home/store/public/dcat.ttl")
    shapes = rdflib.Graph().parse(shared / "specs/dcat-us/dcat-us_3.0_shacl_shapes.ttl")
    conforms, _, report = pyshacl.validate(graph, shacl_graph=shapes)
    assert conforms, report
    assert len(list(graph.subjects(rdflib.RDF.type, rdflib.DCAT.Distribution))) == 4


@pytest.mark.parametrize(("form", "parser"), [("turtle", "turtle"), ("jsonld", "json-ld")])
def test_sparql_finds_the_source_files_behind_the_summary(project, form, parser):
    graph = rdflib.Graph().parse(
        data=kfm(project, "lineage", "storm_summary", "--format", form), format=parser
    )
    found = graph.query(
        """PREFIX prov: <http://www.w3.org/ns/prov#> PREFIX kfm: <urn:kfm-dagster:terms:>
        SELECT ?file { ?it kfm:dataset "storm_summary" ; (prov:wasGeneratedBy/prov:used)+/kfm:uri ?file }"""
    )
    assert {str(row.file) for row in found} == {str(each) for each in (project / "in").iterdir()}


def test_the_tree_and_the_json_of_a_partition_end_at_its_file(project):
    lines = kfm(project, "lineage", "kansas", "--partition", "1950").splitlines()
    assert [line.split("  (")[0] for line in lines[:2]] == ["kansas[1950]", "<- storms[1950]"]
    assert "_d1950_" in lines[2]
    nodes = json.loads(kfm(project, "lineage", "kansas", "--partition", "1950", "--json"))["nodes"]
    assert [each["kind"] for each in nodes] == ["version", "version", "source"]
