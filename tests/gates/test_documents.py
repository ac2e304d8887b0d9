import json
import socket

import pytest

from kfm_dagster.gates.base import GateError
from kfm_dagster.gates.json_schema import JsonSchema
from kfm_dagster.gates.shacl import Shacl
from tests.gates.candidates import judge

SHAPES = """
@prefix sh: <http://www.w3.org/ns/shacl#> . @prefix xsd: <http://www.w3.org/2001/XMLSchema#> .
<urn:story:Shape> a sh:NodeShape ; sh:targetClass <urn:story:Node> ;
    sh:property [ sh:path <urn:story:year> ; sh:minCount 1 ; sh:datatype xsd:integer ] .
"""
CONTEXT = {"@vocab": "urn:story:", "year": {"@type": "http://www.w3.org/2001/XMLSchema#integer"}}


def write(path, document):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(document))
    return path


@pytest.fixture
def unvisited():
    """An address on this machine that nothing may connect to."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        yield f"http://127.0.0.1:{server.getsockname()[1]}/remote.json"
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.fixture
def shapes(tmp_path):
    (tmp_path / "shapes.ttl").write_text(SHAPES)
    return tmp_path / "shapes.ttl"


def test_a_schema_failure_quotes_keys_only_in_public_data_and_values_never():
    gate = JsonSchema({"required": ["title"], "additionalProperties": {"type": "integer"}})
    private, public = (judge(gate, {"Hidden": "Spring"}, public=public) for public in (False, True))
    assert "1 fail required (title); 1 fail additionalProperties/type" in private.message
    assert "Hidden" not in private.message
    assert "Spring" not in private.message + public.message
    assert not public.passed


def test_files_and_bytes_are_read_as_json(tmp_path):
    gate = JsonSchema({"required": ["title"]})
    assert judge(gate, write(tmp_path / "node.json", {"title": "a"})).passed
    assert judge(gate, b'\xef\xbb\xbf{"title": 1}').passed
    assert judge(gate, b"\xff{").message == "the document is not JSON"
    with pytest.raises(GateError, match="checks JSON"):
        judge(gate, tmp_path)


@pytest.mark.parametrize("identity", [{}, {"$id": "https://schemas.invalid/node.json"}])
def test_references_resolve_to_files_which_the_fingerprint_covers(tmp_path, identity):
    root = write(tmp_path / "node.json", {**identity, "properties": {"year": {"$ref": "parts/year.json"}}})
    write(tmp_path / "parts/year.json", {"$ref": "whole.json", "items": {"$ref": "../node.json"}})
    write(tmp_path / "parts/whole.json", {"type": "integer"})
    gate = JsonSchema(root)
    before = gate.fingerprint()
    assert judge(gate, {"year": 1}).passed
    write(tmp_path / "parts/whole.json", {"type": "string"})
    assert not judge(gate, {"year": 1}).passed
    assert gate.fingerprint() != before


def test_a_remote_reference_needs_a_local_copy(tmp_path, unvisited):
    with pytest.raises(GateError, match="never fetched"):
        judge(JsonSchema({"$ref": unvisited}), {})
    copy = write(tmp_path / "copy.json", {"$id": unvisited, "type": "array"})
    assert judge(JsonSchema({"$ref": unvisited}, references=[copy]), []).passed


def test_an_invalid_schema_is_an_error():
    with pytest.raises(GateError, match="is invalid"):
        judge(JsonSchema({"type": "whole"}), {})


def test_shapes_name_the_constraint_and_no_value(shapes, caplog, capfd):
    node = {"@context": CONTEXT, "@type": "Node", "year": "1950"}
    assert judge(Shacl(shapes), node).passed
    verdict = judge(Shacl(shapes), {**node, "@id": "urn:Hidden", "year": "Hidden"})
    assert (verdict.passed, verdict.action) == (False, "reject")
    assert "1 fail Datatype on urn:story:year" in verdict.message
    assert "Hidden" not in verdict.message + caplog.text + "".join(capfd.readouterr())


def test_a_named_graph_is_checked_and_a_document_that_no_shape_targets_fails(shapes):
    graph = {"@context": CONTEXT, "@id": "urn:graph", "@graph": [{"@type": "Node"}]}
    assert "MinCount" in judge(Shacl(shapes), graph).message
    assert "no shape applies" in judge(Shacl(shapes), {"year": 1}).message


def test_a_shape_of_warning_severity_warns(shapes):
    shapes.write_text(SHAPES.replace("sh:minCount 1", "sh:minCount 1 ; sh:severity sh:Warning"))
    assert judge(Shacl(shapes), {"@context": CONTEXT, "@type": "Node"}).action == "warn"


def test_a_remote_context_needs_a_local_copy_which_the_fingerprint_covers(shapes, tmp_path, unvisited):
    gate = Shacl(shapes, contexts={unvisited: write(tmp_path / "context.json", {"@context": CONTEXT})})
    for context in (unvisited, [unvisited], {"@import": unvisited}):
        node = {"@context": context, "@type": "Node", "year": "1950"}
        assert judge(gate, node).passed
        with pytest.raises(GateError, match="never fetched"):
            judge(Shacl(shapes), node)
    before = gate.fingerprint()
    write(tmp_path / "context.json", {"@context": {}})
    assert gate.fingerprint() != before


@pytest.mark.parametrize("draft", [{}, {"$schema": "http://json-schema.org/draft-07/schema#"}])
@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("date-time", "2024-01-01T00:00:00Z", "yesterday"),
        ("duration", "P1D", "a day"),
        ("hostname", "example.org", "no host"),
        ("uri", "https://example.org/a", "no uri"),
        ("uri-reference", "../a", "a b"),
        ("uri-template", "/a/{b}", "/a/{b"),
        ("iri", "https://example.org/é", "é"),
        ("iri-reference", "../é", "é é"),
        ("json-pointer", "/a", "a"),
        ("uuid", "00000000-0000-0000-0000-000000000000", "0"),
    ],
)
def test_standard_formats_are_checked(draft, name, good, bad):
    gate = JsonSchema(draft | {"items": {"format": name}})
    assert (judge(gate, [good, 1]).passed, judge(gate, [bad]).passed) == (True, False)


@pytest.mark.parametrize("value", [[float("nan")], [{"a": (float("inf"),)}], b"[NaN]", b"[-1e999]"])
def test_a_number_that_is_not_finite_is_not_json(value):
    verdict = judge(JsonSchema({"items": {"maximum": 1}}), value)
    assert (verdict.passed, "NaN" in verdict.message) == (False, True)


def test_tuples_are_arrays():
    gate = JsonSchema({"type": "array", "items": {"type": "array", "items": {"maximum": 1}}})
    assert (judge(gate, ((0, 1), [1])).passed, judge(gate, [(0, 2)]).passed) == (True, False)
