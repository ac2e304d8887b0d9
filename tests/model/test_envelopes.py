import json

import pytest

from kfm_dagster.model.envelopes import MAX_ENVELOPES, MAX_FILE_BYTES, parse_envelope, read_envelopes
from kfm_dagster.model.errors import BadEnvelope
from kfm_dagster.model.keys import event_key

GOOD = {"dataset_id": "d", "version": "v1", "source_uri": "https://u:pw@Host/a?sig=s&x=1"}
LINE = json.dumps(GOOD)


def test_an_envelope_is_normalised_and_may_carry_its_own_key():
    found = parse_envelope({**GOOD, "idempotency_key": event_key(**GOOD), "care_label": "Public", "new": 1})
    assert (found.source_uri, found.care_label) == ("https://host/a?x=1", "public")


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("version", None),
        ("version", 1.10),
        ("version", "a|b"),
        ("dataset_id", " "),
        ("partition", "a\0"),
        ("event_id", "\ud800"),
        ("event_id", "x" * 3000),
        ("idempotency_key", "sha256:00"),
        ("care_label", "open"),
        ("parameters", []),
        ("parameters", {"a": float("nan")}),
        ("parameters", json.loads('{"a":' * 40 + "1" + "}" * 40)),
    ],
)
def test_a_bad_field_is_named(field, value):
    with pytest.raises(BadEnvelope, match=f"^{field}"):
        parse_envelope({**GOOD, field: value})


@pytest.mark.parametrize("text", [f"\ufeff{LINE}\r\n\r\n{LINE}\r\n", json.dumps([GOOD, GOOD], indent=2)])
def test_lines_and_arrays_read_alike(text):
    assert read_envelopes(text.encode()) == [parse_envelope(GOOD)] * 2


BAD_FILES = {
    "Line 3: dataset_id": f"{LINE}\n\n{{}}".encode(),
    "Item 2": f"[{LINE}, 1]".encode(),
    "Line 2, column 2": f"{LINE}\n{{,".encode(),
    "given twice": b'{"a": 1, "a": 2}',
    "nests deeper": b"[" * 100_000,
    "UTF-8": LINE.encode("utf-16"),
    "no envelope": b" ",
    "larger than": b" " * (MAX_FILE_BYTES + 1),
    "more than": LINE.encode() * (MAX_ENVELOPES + 1),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_is_refused_with_the_place_or_cause(message):
    with pytest.raises(BadEnvelope, match=message):
        read_envelopes(BAD_FILES[message])
