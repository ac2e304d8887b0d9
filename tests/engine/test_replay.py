import random
import time
from datetime import UTC, datetime

import dagster as dg
import pandas as pd
import pytest

import kfm_dagster as kfm
from tests.engine.test_gating import below, double, number

REPLAY = {"kfm/replay": "true"}


class Settings(dg.Config):
    factor: int = 1
    api_token: str = "none"
    endpoint: str = "nowhere"


def test_a_replay_needs_only_the_record_and_publishes_nothing(each_lab):
    lab, hooked = each_lab, []

    @kfm.asset(on_publish=lambda *_: hooked.append(1))
    def noisy(n, step: kfm.Step, config: Settings, context):
        step.emit("done", {"when": datetime.now(UTC).isoformat()})
        context.add_output_metadata({"finished_at": time.time(), "n": n})
        return n * config.factor * random.Random(step.seed).random()

    source = lab.write("n.txt", "1")
    lab.run(number(), noisy, config={"noisy": {"factor": 7}})
    lab.write("n.txt", "2")
    lab.run(number())
    source.unlink()
    sent = lab.events(None)
    run = lab.run(number(), noisy, tags=REPLAY)
    assert run.outcomes == {"n": "replayed", "noisy": "replayed"}
    assert all(each.body_ran for each in run.attempts)
    assert run.checks["replay"].passed
    assert (lab.events(None), hooked, lab.state("noisy").sequence) == (sent, [1], 1)
    stored = lab.instance.get_records_for_run(
        run.result.run_id, of_type=dg.DagsterEventType.ASSET_CHECK_EVALUATION
    )
    assert len(stored.records) == 2


def test_secrets_in_config_count_in_the_key_but_are_never_stored(lab, monkeypatch):
    @kfm.asset(volatile=False)
    def fetched(config: Settings):
        return [len(config.api_token), len(config.endpoint)]

    config = {"fetched": {"api_token": "hunter2-token", "endpoint": {"env": "ENDPOINT"}}}
    monkeypatch.setenv("ENDPOINT", "hunter2-endpoint")
    lab.run(fetched, config=config)
    assert not [
        path for path in lab.engine.home.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()
    ]
    lab.run(fetched, config={"fetched": {"api_token": "hunter2-token"}}, tags=REPLAY)
    monkeypatch.setenv("ENDPOINT", "another")
    assert lab.run(fetched, config=config).outcomes == {"fetched": "published"}


def test_a_clock_in_a_column_is_caught_and_named_without_values(lab):
    stamped = kfm.asset(name="t", volatile=False)(
        lambda: pd.DataFrame({"id": [987654], "at": [time.time_ns()]})
    )
    lab.run(stamped)
    run = lab.run(stamped, tags=REPLAY, ok=False)
    said = run.checks["replay"].description
    assert (run.outcomes, run.checks["replay"].passed) == ({"t": "diverged"}, False)
    assert "at" in said.replace(",", " ").replace("'", " ").split()
    assert "not deterministic" in said
    assert "987654" not in said + run.error


def test_changed_code_is_given_as_the_cause(lab):
    lab.run(kfm.asset(name="a")(lambda: 1))
    assert (
        "Likely cause: the code changed"
        in lab.run(kfm.asset(name="a")(lambda: 2), tags=REPLAY, ok=False).error
    )
    assert lab.io.load("a") == 1


@pytest.mark.parametrize(
    ("varies", "said"), [("event", "emitted events differ"), ("metadata", "metadata luck"), ("log", None)]
)
def test_events_and_metadata_must_match_and_logs_need_not(lab, varies, said):
    @kfm.asset
    def a(context, step: kfm.Step):
        luck = {varies: random.SystemRandom().random()}
        step.emit("e", {"luck": luck.get("event")})
        context.log.info(f"luck {luck.get('log')}")
        return dg.MaterializeResult(value=1, metadata={"luck": luck.get("metadata", 0)})

    lab.run(a)
    run = lab.run(a, tags=REPLAY, ok=said is None)
    assert (said or "log messages differ") in run.checks["replay"].description


def test_a_slot_with_no_head_cannot_be_replayed(lab):
    assert "n has no published version to replay" in lab.run(number(), double, tags=REPLAY, ok=False).error


def test_a_replay_is_judged_by_todays_gates(lab):
    lab.write("n.txt", "5")
    lab.run(number())
    assert lab.run(number(below(3)), tags=REPLAY, ok=False).outcomes == {"n": "rejected"}


def test_a_plain_asset_is_compared_and_not_published(lab):
    lab.run(dg.asset(name="a")(lambda: 1))
    assert lab.run(dg.asset(name="a")(lambda: 1), tags=REPLAY).outcomes == {"a": "replayed"}
    assert lab.run(dg.asset(name="a")(lambda: 2), tags=REPLAY, ok=False).outcomes == {"a": "diverged"}
    assert lab.io.load("a") == 1


@pytest.mark.parametrize("tags", [{"kfm/replay": "ture"}, {**REPLAY, "kfm/force": "true"}])
def test_a_mistyped_tag_does_not_publish(lab, tags):
    assert "kfm/replay" in lab.run(kfm.asset(name="a")(lambda: 1), tags=tags, ok=False).error
    assert lab.state("a").head is None
