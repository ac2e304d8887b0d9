import json
from datetime import timedelta

import pytest
import yaml

import kfm_dagster as kfm
from kfm_dagster.engine.core import Engine
from kfm_dagster.ledger import outbox
from kfm_dagster.model import clock
from kfm_dagster.model.errors import UsageError
from tests.outbox import sending
from tests.outbox.lakefs_stand_in import StandIn
from tests.outbox.sending import holding_back, roll_back, rows, serving

DATA = "kfm/storms/_/storms.json"
KEYS = {"access_key_id": "dummy-id", "secret_access_key": "dummy-secret"}


@pytest.fixture(scope="module")
def api(shared):
    return yaml.load((shared / "specs/lakefs/swagger.yml").read_text(), yaml.CSafeLoader)


@pytest.fixture
def lake(api):
    stand_in = StandIn(api)
    with serving(stand_in) as stand_in.url:
        yield stand_in
    assert stand_in.faults == []


@pytest.fixture
def project(lake, tmp_path):
    def make(repository="atlas", **settings):
        return Engine(home=tmp_path, sinks=[kfm.LakeFSSink(lake.url, repository, **KEYS | settings)])

    return make


def publish(engine, value, **settings):
    head = sending.publish(holding_back(engine), value, **{"label": "public", **settings})
    engine.deliver(seconds=None)
    return head


def deliver_again(engine):
    with engine.session() as session:
        outbox.retry(session)
        outbox.owe_every_slot(session, "lakefs")
    engine.deliver(seconds=None)
    assert rows(engine, "lakefs") == []


def test_a_head_delivered_twice_is_one_commit_with_its_key_and_checksum(project, lake):
    engine = project()
    head = publish(engine, {"n": 1})
    deliver_again(engine)
    (commit,) = lake.log()
    assert (commit["idempotency_key"], commit["checksum"]) == (head.key, head.artifact.checksum)
    assert json.loads(lake.files()[DATA]) == {"n": 1}
    assert list(lake.branches) == ["main"]


@pytest.mark.parametrize("call", range(1, 11))
def test_a_promotion_cut_short_after_any_call_makes_one_commit(project, lake, call):
    engine, lake.spoil = project(), call
    publish(engine, {"n": 1})
    assert [row.last_error for row in rows(engine, "lakefs")] == ["The sink answered HTTP 503."]
    deliver_again(engine)
    assert (len(lake.log()), lake.calls.count("commit"), lake.calls.count("mergeIntoBranch")) == (1, 1, 1)
    assert json.loads(lake.files()[DATA]) == {"n": 1}
    assert list(lake.branches) == ["main"]


def test_a_commit_that_was_never_merged_stays_out_once_it_is_withdrawn(project, lake):
    engine, lake.spoil = project(), 8
    publish(engine, {"n": 1})
    assert lake.calls[-1] == "commit"
    publish(engine, {"n": 1}, label="restricted")
    assert (lake.log(), list(lake.branches)) == ([], ["main"])


def test_rollbacks_are_followed_and_other_datasets_stay(project, lake):
    engine = project()
    publish(engine, b"", dataset="storms2")
    others = dict(lake.files())
    for number in (1, 2):
        publish(engine, {"n": number})
    roll_back(holding_back(engine))
    engine.deliver(seconds=None)
    assert json.loads(lake.files()[DATA]) == {"n": 1}
    roll_back(holding_back(engine))
    engine.deliver(seconds=None)
    assert lake.files() == others
    assert len(lake.log()) == 5


@pytest.mark.parametrize(
    ("settings", "allow", "goes"),
    [
        ({"label": None}, (), False),
        ({"label": None}, ["unlabelled"], True),
        ({"label": "restricted"}, ["sensitive", "unlabelled"], False),
        ({"label": "restricted"}, ["restricted"], True),
        ({"label": "restricted", "sovereignty": "A council"}, ["restricted"], False),
        ({"label": "restricted", "sovereignty": "A council"}, ["restricted", "sovereign"], True),
    ],
)
def test_data_that_is_not_public_goes_only_where_it_is_allowed(project, lake, settings, allow, goes):
    publish(project(allow=allow), {"n": 1}, **settings)
    assert (DATA in lake.files(), "uploadObject" in lake.calls) == (goes, goes)


@pytest.mark.parametrize(("wrong", "status"), [({"secret_access_key": "x"}, 401), ({"repository": "x"}, 404)])
def test_wrong_settings_fail_at_once(project, wrong, status):
    engine = project(**wrong)
    publish(engine, {"n": 1})
    (row,) = rows(engine, "lakefs")
    assert (row.status, row.last_error) == ("failed", f"The sink answered HTTP {status}.")


def test_an_unknown_kind_of_data_is_refused():
    with pytest.raises(UsageError, match="'private'"):
        kfm.LakeFSSink("http://127.0.0.1", "atlas", allow=["private"], **KEYS)


def test_entries_wait_while_the_branch_has_uncommitted_changes(project, lake, monkeypatch):
    engine, lake.staged["main"] = project(), {"notes.txt": b"a draft"}
    publish(engine, {"n": 1})

    def deliver_later():
        later = clock.now() + timedelta(minutes=6)
        monkeypatch.setattr(clock, "now", lambda: later)
        engine.deliver(seconds=None)

    for _ in range(6):
        deliver_later()
    (row,) = rows(engine, "lakefs")
    assert (row.status, row.attempt) == ("pending", 0)
    assert "main of atlas has uncommitted changes" in row.last_error
    del lake.staged["main"]
    deliver_later()
    assert (json.loads(lake.files()[DATA]), len(lake.log())) == ({"n": 1}, 1)
