import hashlib
import json
from dataclasses import replace
from datetime import date

import pytest
import rfc8785

from kfm_dagster.model.errors import NotCanonical, UsageError
from kfm_dagster.model.keys import digest, event_key, normal_uri, operation_key
from kfm_dagster.model.names import path_segment
from kfm_dagster.model.records import Artifact, Input, Recipe, Revision, Slot

RECIPE = Recipe(slot=Slot("storms", "1965"), dataset_version="v1.0.0", code_version="c")


def test_the_event_key_is_the_hash_of_the_trimmed_fields():
    expected = "sha256:" + hashlib.sha256("é|v1|s3://b/Key".encode()).hexdigest()
    assert event_key(" é", "v1\n", " S3://B/Key#part ") == expected
    with pytest.raises(UsageError, match="version"):
        event_key("a", "b|c", "")


def test_a_uri_keeps_only_what_selects_data():
    assert normal_uri("HTTPS://u:p@Host/A?X-Amz-Signature=s&year=1&se=2") == "https://host/A?year=1&se=2"
    assert normal_uri("https://h/a?sig=s&se=2&b=1") == "https://h/a?b=1"
    assert normal_uri("in/a#1?.csv") == "in/a#1?.csv"


def test_stored_keys_never_change():
    assert operation_key(RECIPE) == "sha256:9be9f9c65e6595fb77bc73587cd60e548fa4910c2435fcb11a95bc8b1219556a"
    assert (
        digest({"a": [1, 1.0]}) == "sha256:45f75fd319dfb109dcf93ede3b1fd40a63aa8d75bb3503c35fc6960c0a2f5ccf"
    )


def test_each_part_of_a_recipe_changes_its_key():
    source = Revision(slot=RECIPE.slot, uri="a")
    changes = [
        {},
        {"slot": Slot("storms", "1966")},
        {"dataset_version": "v2"},
        {"code_version": "d"},
        {"config": {"a": "b"}},
        {"source": source},
        {"source": replace(source, snapshot=Artifact("blake3:0", 1, "file"))},
        {"invalidations": 1},
        {"inputs": (Input(argument="x", slot=Slot("up")),)},
        {"result": "r"},
    ]
    assert len({operation_key(replace(RECIPE, **change)) for change in changes}) == len(changes)


def test_values_that_json_would_merge_stay_apart():
    values = [1, 1.0, True, "1", 2**53, 2**53 + 1, {1: 1}, {"1": 1}, {1}, [1], date(2020, 1, 1), "2020-01-01"]
    assert len({digest(value) for value in values}) == len(values)
    with pytest.raises(NotCanonical, match=r"config\.a"):
        digest({"a": object()}, "config")


def test_canonical_json_matches_the_published_vectors(shared):
    inputs = sorted((shared / "specs/jcs/input").iterdir())
    assert inputs
    for path in inputs:
        expected = (shared / "specs/jcs/output" / path.name).read_bytes()
        assert rfc8785.dumps(json.loads(path.read_bytes())) == expected


def test_names_become_distinct_single_segments():
    segments = [path_segment(name) for name in ("a", "A", "../a", "a/b", "a_b", "..", "", "x" * 999)]
    assert len({each.lower() for each in segments}) == len(segments)
    assert all("/" not in each and each[0] != "." and len(each) < 100 for each in segments)
