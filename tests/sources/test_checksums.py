"""An envelope's checksums are compared with its file."""

import base64
import hashlib

import pytest
from blake3 import blake3

import kfm_dagster as kfm
from kfm_dagster.engine.admin import intake
from kfm_dagster.engine.definition import Definition
from kfm_dagster.model.envelopes import parse_envelope
from kfm_dagster.model.errors import SourceError
from kfm_dagster.model.keys import of_envelope
from kfm_dagster.model.records import Slot
from kfm_dagster.sources import checksums
from tests.servers import wait_for
from tests.sources.test_files import plan, reader

SOURCE = kfm.EventSource(["in"])
SHA256, OTHER = (hashlib.sha256(each).hexdigest() for each in (b"whole", b"other"))


def envelope(given, version="v1"):
    fields = {"dataset_id": "raw", "version": version, "source_uri": "in/a"}
    return parse_envelope(fields | {"provenance": {"source_checksums": given}})


def submit(lab, *arguments):
    intake.submit(lab.engine, [intake.admit(Definition(dataset="raw", source=SOURCE), envelope(*arguments))])


@pytest.mark.parametrize(
    "given",
    [
        [f"sha256:{OTHER}", f"sha256:{SHA256}"],
        SHA256.upper(),
        f"{SHA256}  a.csv",
        f"1220{SHA256}",
        {"a.csv": f"blake3:{blake3(b'whole').hexdigest()}"},
        [{"algorithm": "MD5", "value": hashlib.md5(b"whole").hexdigest()}],
        ["sha512-" + base64.b64encode(hashlib.sha512(b"whole").digest()).decode()],
    ],
)
def test_each_usual_spelling_accepts_the_right_file_and_no_other(lab, stage, given):
    revision = of_envelope(Slot("raw"), envelope(given))
    lab.write("in/a", "whole")
    assert SOURCE.read(revision, stage, None)[1].data == b"whole"
    lab.write("in/a", "who")
    with pytest.raises(SourceError, match="but its envelope gives"):
        SOURCE.read(revision, stage, None)


@pytest.mark.parametrize("given", [None, [], {}, ""])
def test_no_checksums_ask_for_nothing(lab, stage, given):
    lab.write("in/a", "any")
    assert SOURCE.read(of_envelope(Slot("raw"), envelope(given)), stage, None)[1].data == b"any"


def test_a_file_that_matches_none_fails_the_step_which_names_both(lab):
    raw = reader(SOURCE)
    lab.write("in/a", "other")
    submit(lab, [f"sha256:{SHA256}"])
    error = lab.run(raw, ok=False).error
    assert f"raw was not built: in/a has the checksum sha256:{OTHER}" in error
    assert f"its envelope gives sha256:{SHA256}" in error
    assert (lab.state("raw").head, list(lab.engine.store.artifacts())) == (None, [])
    lab.write("in/a", "whole")
    assert [lab.run(raw).outcomes["raw"] for _ in range(2)] == ["published", "duplicate"]
    lab.write("in/a", "other")
    assert plan(lab, raw)[1] == "source"
    submit(lab, ["crc32:1c291ca3"], "v2")
    assert "gives crc32:1c291ca3" in lab.run(raw, ok=False).error
    assert lab.io.load("raw") == "whole"


def test_a_snapshot_that_an_earlier_release_took_is_compared_too(lab, monkeypatch):
    raw = reader(SOURCE)
    lab.write("in/a", "other")
    submit(lab, [SHA256])
    revision = of_envelope(Slot("raw"), envelope([]))
    wait_for(lambda: SOURCE.read(revision, lambda *_: None, None)[0], "a trusted stamp")
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(checksums, "given", lambda _: [])
        lab.run(raw)
    assert "but its envelope gives" in lab.run(raw, ok=False).error
