import json

import pytest

import kfm_dagster as kfm
from kfm_dagster.engine.admin.decisions import Asked
from kfm_dagster.engine.core import Engine
from kfm_dagster.ledger import slots
from tests.outbox.sending import holding_back, publish, roll_back


@pytest.fixture
def engine(tmp_path):
    return Engine(home=tmp_path / "home", sinks=[kfm.ExportSink(tmp_path / "gis")])


def files(engine):
    root = engine.sinks[0].folder
    return {str(each.relative_to(root)): each.read_bytes() for each in root.rglob("*") if each.is_file()}


def test_the_file_follows_the_head_through_rollbacks(engine):
    publish(engine, {"n": 1}, label="public")
    publish(engine, {"n": 2}, label="public")
    assert json.loads(files(engine)["storms/_/storms.json"]) == {"n": 2}
    roll_back(engine)
    assert [json.loads(each) for each in files(engine).values()] == [{"n": 1}]
    roll_back(engine)
    assert files(engine) == {}


def test_what_is_not_public_is_not_exported_and_what_stops_being_so_goes(engine):
    publish(engine, {"n": 1}, dataset="unlabelled")
    publish(engine, {"n": 1}, "1950", "1951", label="public")
    assert sorted(files(engine)) == ["storms/1950/storms_1950.json", "storms/1951/storms_1951.json"]
    # A declaration is the whole dataset's, so one partition's run tightens the others too.
    publish(engine, {"n": 1}, "1950", label="restricted")
    assert files(engine) == {}


def test_a_purged_head_goes(engine):
    head = publish(engine, {"n": 1}, label="public")
    assert files(engine)
    with engine.session() as session, session.transaction():
        purge = Asked("tests", "It must go.").to("purge", head.artifact.checksum)
        engine.append(session, head.slot, slots.for_update(session, head.slot), purge)
    engine.deliver()
    assert files(engine) == {}


def test_a_head_of_another_kind_replaces_the_last(engine, tmp_path):
    publish(engine, {"n": 1}, label="public")
    (tmp_path / "layer").mkdir()
    for text in ("one", "two"):
        (tmp_path / "layer" / "notes.txt").write_text(text)
        publish(engine, tmp_path / "layer", label="public")
        assert files(engine) == {"storms/_/storms/notes.txt": text.encode()}
    publish(engine, b"raw", label="public")
    assert files(engine) == {"storms/_/storms.bin": b"raw"}


def test_odd_names_stay_inside_the_folder_and_apart(engine):
    publish(engine, {"n": 1}, "../../x", "A", "a", "..", label="public", dataset="../up")
    assert len({name.lower() for name in files(engine)}) == 4


def test_an_old_file_does_not_outlive_a_head_that_cannot_be_read(engine):
    publish(engine, {"n": 1}, label="public")
    head = publish(holding_back(engine), {"n": 2}, label="public")
    engine.store.erase(head.artifact.checksum)
    engine.deliver()
    assert files(engine) == {}
