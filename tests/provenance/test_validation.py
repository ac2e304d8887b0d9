"""`kfm verify` validates our catalogues and records, and our schemas and shapes agree with the published."""

import copy
import json
import shutil
import socket
from dataclasses import replace

import pandas as pd
import pyshacl
import pytest
import rdflib
from jsonschema import Draft7Validator
from rdflib import DCTERMS, RDF, SH, Literal, URIRef
from referencing import Registry
from referencing.jsonschema import DRAFT7

from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.maintenance.faults.catalogues import undeclared_publishers
from kfm_dagster.engine.maintenance.verify import repair, verify
from kfm_dagster.provenance import dcat_shapes, json_schemas
from kfm_dagster.provenance.json_schemas import InvalidDocument
from tests.outbox.sending import holding_back, publish

# Synthetic.
TABLE = pd.DataFrame({"lat": [38.0, 39.0], "lon": [-98.0, -97.0], "at": pd.to_datetime(["1950", "1951"])})
ITEM = "stac/storms/items/_.json"


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """One public table, with all that a catalogue can say of it."""
    engine = Engine(home=tmp_path_factory.mktemp("small"), publisher="Office", contact="Data <a@example.org>")
    publish(engine, TABLE, label="public", keywords=["weather"])
    return engine.store.public


def test_verify_names_each_damaged_document_and_a_repair_mends_it(tmp_path, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("verify used the network."))
    engine = Engine(home=tmp_path)
    public, private = engine.store.public.root, engine.store.private.root
    publish(engine, TABLE, label="public", publisher="Office")
    publish(engine, b"x", *map(str, range(11)), dataset="parts", label="public")
    publish(engine, b"y", dataset="sites", label="public")
    withdrawn = shutil.copytree(public / "stac/sites", tmp_path / "sites")
    publish(engine, b"y", dataset="sites", label="restricted")
    assert verify(engine) == []
    (note,) = undeclared_publishers(engine.store, None)
    assert note.startswith("No publisher is declared for parts,")
    assert list(undeclared_publishers(engine.store, "storms")) == []

    def edit(path, old, new):
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new, 1))

    def found():
        return {(each.kind, str(each.slot or ""), each.problem) for each in verify(engine)}

    record = next(each for each in private.glob("keys/*") if '"storms"' in each.read_text())
    edit(record, '"replay_safe":false', '"replay_safe":"a secret"')
    edit(public / ITEM, '"file:size"', '"size"')
    edit(public / "stac/parts/collection.json", '"license": "CC0-1.0"', '"license": 7')
    edit(public / "dcat-parts.ttl", '"1"^^xsd:nonNegativeInteger', '"1"')
    (public / "stac/catalog.json").write_text("{")
    (public / "dcat.ttl").write_bytes(b"<a> <b")
    invalid = "The public file {} is not valid: {}.".format
    assert found() == {
        ("schema", "storms", invalid(ITEM, "$.assets.data lacks file:size")),
        ("schema", "parts", invalid("stac/parts/collection.json", "$.license breaks the rule `type`")),
        ("schema", "parts", invalid("dcat-parts.ttl", "it breaks Datatype on byteSize")),
        ("schema", "", invalid("stac/catalog.json", "it is not JSON")),
        ("schema", "", invalid("dcat.ttl", "it is not Turtle")),
        (
            "mirror",
            "storms",
            f"The key record keys/{record.name} is not valid: $.replay_safe breaks the rule `type`.",
        ),
    }
    repair(engine)
    assert found() == set()

    # Documents that are valid, and untrue.
    stale = {name: (public / name).read_bytes() for name in (ITEM, "dcat.ttl")}
    publish(engine, TABLE.head(1), label="public", publisher="Office")
    for name, content in stale.items():
        (public / name).write_bytes(content)
    shutil.copytree(withdrawn, public / "stac/sites", dirs_exist_ok=True)
    (public / "stac/parts/items/3.json").unlink()
    untrue = "The public file {} does not list what is public.".format
    assert found() == {
        ("catalogue", "storms", untrue(ITEM)),
        ("catalogue", "", untrue("dcat.ttl")),
        ("catalogue", "sites", untrue("stac/sites/items/_.json")),
        ("catalogue", "sites", untrue("stac/sites/collection.json")),
        ("catalogue", "parts[3]", "The public file stac/parts/items/3.json is missing."),
    }
    assert [str(each.slot) for each in verify(engine, dataset="parts")] == ["parts[3]"]
    repair(named := replace(engine, publisher="Office"))
    assert (found(), list(undeclared_publishers(named.store, None))) == (set(), [])

    # What the outbox still owes is no fault.
    publish(holding_back(engine), b"z", "3", dataset="parts", label="restricted")
    assert found() == set()


def test_an_audit_record_that_its_schema_does_not_allow_is_a_fault(tmp_path, monkeypatch):
    engine = Engine(home=tmp_path)
    for label in ("public", "restricted"):
        publish(engine, b"x", label=label)
    assert verify(engine) == []
    monkeypatch.setattr("kfm_dagster.provenance.records.governance_ref", lambda _: 7)
    assert {(each.kind, each.problem.rpartition(": ")[2]) for each in verify(engine)} == {
        ("schema", "$.governance_ref breaks the rule `type`.")
    }


def accepts(check, *arguments):
    try:
        check(*arguments)
    except InvalidDocument:
        return False
    return True


def damaged_json(document, path=()):
    """For each place in the document: without its value, with wrong ones, and beside unknown fields."""
    node = document
    for step in path:
        node = node[step]
    steps = list(node) if isinstance(node, dict) else range(len(node))[:1] if isinstance(node, list) else ()
    for step in steps:
        prefix, colon, _ = str(step).partition(":")
        unknown = [(f"{prefix}:unknown", 1)] if colon else []
        for name, value in [(step, ...), (step, -1), (step, "?"), *unknown]:
            holder = changed = copy.deepcopy(document)
            for each in path:
                holder = holder[each]
            holder.pop(name) if value is ... else holder.__setitem__(name, value)
            yield (*path, name), changed
        yield from damaged_json(document, (*path, step))


@pytest.mark.parametrize(
    ("kind", "key"),
    [("item", ITEM), ("collection", "stac/storms/collection.json"), ("catalog", "stac/catalog.json")],
)
def test_our_stac_schema_agrees_with_the_published_ones(small, shared, kind, key):
    specs, known = shared / "specs", {}
    for file in (specs / "stac/stac-spec/v1.1.0").glob("*.json"):
        part = file.stem if file.stem in ("catalog", "collection") else "item"
        known[f"https://schemas.stacspec.org/v1.1.0/{part}-spec/json-schema/{file.name}"] = file
    known |= {f"https://geojson.org/schema/{each.name}": each for each in (specs / "stac/geojson").iterdir()}
    for file in (specs / "stac-extensions").rglob("schema.json"):
        known[f"https://stac-extensions.github.io/{file.relative_to(specs / 'stac-extensions')}"] = file
    resources = ((url, DRAFT7.create_resource(json.loads(file.read_text()))) for url, file in known.items())
    good = json.loads(small.read(key))
    core = f"https://schemas.stacspec.org/v1.1.0/{kind}-spec/json-schema/{kind}.json"
    official = Draft7Validator(
        {"allOf": [{"$ref": url} for url in (core, *good.get("stac_extensions", ()))]},
        registry=Registry().with_resources(resources).crawl(),
        format_checker=Draft7Validator.FORMAT_CHECKER,
    )
    assert (official.is_valid(good), accepts(json_schemas.check, f"stac/{kind}", good)) == (True, True)
    verdicts = [
        (path, official.is_valid(each), accepts(json_schemas.check, f"stac/{kind}", each))
        for path, each in damaged_json(good)
    ]
    assert sum(not theirs for _, theirs, _ in verdicts) >= 15
    assert [path for path, theirs, ours in verdicts if ours and not theirs] == []
    # Ours are stricter only about our own fields, and those that we always write.
    stricter = {path[-1] for path, theirs, ours in verdicts if theirs and not ours}
    always = {"license", "version", "data", "type"}
    assert {each for each in stricter if ":" not in each} <= always


def damaged_graphs(good):
    """For each statement: without it, with another kind of value, and with a second value."""
    for subject, predicate, value in sorted(good, key=lambda each: each[1]):
        other = URIRef("urn:wrong") if isinstance(value, Literal) else Literal("wrong")
        second = Literal("1", datatype=value.datatype) if isinstance(value, Literal) else URIRef("urn:second")
        for values in ([], [other], [value, second]) if predicate != RDF.type else ():
            graph = rdflib.Graph() + good
            graph.remove((subject, predicate, value))
            graph += [(subject, predicate, each) for each in values]
            yield (predicate, len(values)), graph


def test_our_dcat_shapes_agree_with_dcat_us(small, shared):
    good = dcat_shapes.read("dcat.ttl", small.read("dcat.ttl"))
    cases = [(None, good), *damaged_graphs(good)]
    # The published shapes are slow to load, so they judge all the cases at once, each under its own names.
    together, subjects = rdflib.Graph(), set(good.subjects())
    for number, (_, graph) in enumerate(cases):
        names = {each: URIRef(f"urn:case:{number}:{hash(each)}") for each in subjects}
        together += [tuple(names.get(term, term) for term in triple) for triple in graph]
    shapes = rdflib.Graph().parse(shared / "specs/dcat-us/dcat-us_3.0_shacl_shapes.ttl")
    report = pyshacl.validate(together, shacl_graph=shapes)[1]
    results = report.objects(None, SH.result)
    refused = {int(report.value(each, SH.focusNode).split(":")[2]) for each in results}
    ours = [
        accepts(dcat_shapes.conforming, "dcat.ttl", each.serialize(format="nt").encode()) for _, each in cases
    ]
    assert (ours[0], 0 in refused, len(refused) > 40) == (True, False, True)
    assert {cases[number][0] for number in refused if ours[number]} == {(DCTERMS.publisher, 0)}


def test_a_valid_document_with_an_untrue_field_is_a_fault(tmp_path):
    engine = Engine(home=tmp_path, publisher="Office")
    public, table = engine.store.public.root, TABLE.astype({"lat": int, "at": "datetime64[ns]"})
    publish(engine, table.assign(at=table["at"] + pd.Timedelta(1)), label="public")
    assert verify(engine) == []
    (record,) = engine.store.private.root.glob("keys/*")
    edits = {
        public / ITEM: ('"file:size": ', '"file:size": 1'),
        public / "stac/storms/collection.json": ("CC0-1.0", "MIT"),
        public / "dcat.ttl": ("CC0-1.0", "MIT"),
        record: ('"public"', '"restricted"'),
    }
    whole = {path: path.read_text() for path in edits}
    for path, (old, new) in edits.items():
        path.write_text(whole[path].replace(old, new))
    changed = "The public file {} is not as it was written.".format
    assert {each.problem for each in verify(engine)} == {
        *map(changed, (ITEM, "stac/storms/collection.json", "dcat.ttl")),
        f"The key record keys/{record.name} differs from the journal in care_label.",
    }
    repair(engine)
    assert {path: path.read_text() for path in edits} == whole
