"""What happens inside the commit, and to a holder that is overtaken."""

import threading
from concurrent.futures import ThreadPoolExecutor

import dagster as dg
import pandas as pd
import pytest
import sqlalchemy as sa

import kfm_dagster as kfm
from kfm_dagster.engine import lifecycle
from kfm_dagster.engine.definition import Definition
from kfm_dagster.engine.work import Produced, Work
from kfm_dagster.ledger import slots
from kfm_dagster.model.errors import LockBusy
from kfm_dagster.model.records import Slot
from tests.lab import Lab


def copy_rows(connection, publication):
    connection.execute(sa.text("CREATE TABLE IF NOT EXISTS mine (n BIGINT)"))
    connection.execute(sa.text("DELETE FROM mine"))
    publication.load().to_sql("mine", connection, if_exists="append", index=False)


def numbers(n, hook=copy_rows):
    @kfm.asset(on_publish=hook)
    def table(step: kfm.Step):
        step.emit("counted", {"n": n})
        return pd.DataFrame({"n": [n]})

    return table


def rows(lab):
    with lab.engine.session() as session:
        return session.execute(sa.text("SELECT n FROM mine")).scalars().all()


def test_the_hook_and_emitted_events_follow_the_bytes(each_lab):
    for n in (1, 1, 2):
        each_lab.run(numbers(n))
        assert rows(each_lab) == [n]
    assert [each["payload"] for each in each_lab.events("counted")] == [{"n": 1}, {"n": 2}]


def raises(connection):
    raise RuntimeError("no")


def swallows_an_error(connection):
    try:
        connection.execute(sa.text("SELECT * FROM nothing"))
    except sa.exc.DBAPIError:
        if connection.dialect.name == "sqlite":
            raise


@pytest.mark.parametrize("then", [raises, swallows_an_error, sa.Connection.commit, sa.Connection.rollback])
def test_a_hook_that_fails_changes_nothing(each_lab, then):
    def hook(connection, publication):
        copy_rows(connection, publication)
        then(connection)

    each_lab.run(numbers(1))
    each_lab.run(numbers(2, hook), ok=False)
    each_lab.engine.deliver()
    assert (rows(each_lab), each_lab.io.load("table").n.tolist()) == ([1], [1])
    assert len(each_lab.events(None)) == 2
    each_lab.run(numbers(2))
    assert rows(each_lab) == [2]


@pytest.mark.parametrize(
    ("name", "payload"), [("artifact_published", {}), ("a", {"n": float("nan")}), ("a", [1])]
)
def test_a_bad_event_is_refused(name, payload):
    with pytest.raises(kfm.KfmError):
        kfm.Step().emit(name, payload)


def work(body, dataset="d", partition="", **declared):
    definition = Definition(dataset=dataset, **declared)
    return Work(definition=definition, partition=partition, body=lambda *_: Produced(value=body()))


def test_a_holder_that_was_fenced_out_starts_again(each_lab):
    values = ["stale", "fresh"]

    def body():
        if len(values) == 2:
            with each_lab.engine.session() as session:
                slots.raise_fence(session, Slot("d"))
        return values.pop(0)

    lifecycle.run(each_lab.engine, [work(body)])
    assert (each_lab.io.load("d"), each_lab.state("d").sequence) == ("fresh", 1)
    assert [getattr(each, "outcome", "began") for each in each_lab.journal("d")] == [
        "began",
        "failed",
        "began",
        "published",
    ]


def test_a_holder_whose_connection_is_cut_cannot_overwrite_its_successor(tmp_path, postgres):
    lab = Lab(tmp_path, ledger_url=postgres.database())
    source = lab.write("source", "old")
    declared = {"source": kfm.Source(source)}

    def slow():
        with lab.engine.session() as session:
            holder = "SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND database = " + (
                "(SELECT oid FROM pg_database WHERE datname = current_database())"
            )
            session.execute(sa.text(f"SELECT pg_terminate_backend(pid, 5000) FROM ({holder}) AS holders"))
        source.write_text("new")
        lifecycle.run(lab.engine, [work(lambda: "new", **declared)])
        return "old"

    [result] = lifecycle.run(lab.engine, [work(slow, **declared)])
    assert (result.attempt.outcome, lab.io.load("d")) == ("duplicate", "new")


SOVEREIGN = kfm.Governance(care_label="sensitive", license="MIT", steward="Office", sovereignty="A nation")


@pytest.mark.parametrize(
    ("first", "second", "excluded"),
    [
        ({"partition": "a"}, {"partition": "a"}, True),
        ({"partition": "a"}, {"partition": "b"}, False),
        ({"locks": ["db"]}, {"dataset": "other", "locks": ["db"]}, True),
        ({"partition": "a", "governance": SOVEREIGN, "description": "Sites."}, {"partition": "b"}, True),
    ],
)
def test_which_steps_exclude_each_other(tmp_path, ledger_url, first, second, excluded):
    engine = Lab(tmp_path, ledger_url=ledger_url, lock_timeout=0.05).engine
    inside, done = threading.Event(), threading.Event()
    with ThreadPoolExecutor() as pool:
        pool.submit(lifecycle.run, engine, [work(lambda: inside.set() or done.wait(60), **first)])
        assert inside.wait(60)
        [result] = lifecycle.run(engine, [work(lambda: 1, **{**first, **second})])
        done.set()
    assert isinstance(result.error, LockBusy) is excluded


def test_a_dependency_that_moves_under_the_body_is_read_again(lab):
    def up(n):
        return kfm.asset(name="up")(lambda: n)

    @kfm.asset(deps=["up"], code_version="1")
    def down():
        if lab.io.load("up") == 1:
            lab.run(up(2))
        return lab.io.load("up")

    lab.run(up(1))
    lab.run(up(1), down, selection=[down])
    lab.run(up(1))
    # Had the first key been kept for the value 2, this would be a false duplicate.
    [operation] = [each.operation for each in lab.journal("down") if getattr(each, "operation", None)]
    assert operation.recipe.inputs[0].sequence == 2


@pytest.mark.parametrize("how", [{"ins": {"up": dg.AssetIn()}}, {"deps": ["up"]}])
def test_a_plain_result_from_older_inputs_is_superseded(lab, how):
    def up(n):
        return dg.asset(name="up")(lambda: n)

    @dg.asset(**how)
    def down(**inputs):
        if (read := lab.io.load("up")) == 1:
            lab.run(up(2), down)
        return read

    assert lab.run(up(1), down).outcomes["down"] == "superseded"
    assert lab.io.load("down") == 2


def flaky(tries, error=ConnectionResetError, **options):
    @kfm.asset(**options)
    def fetched():
        """Fetched."""
        tries.append(1)
        if len(tries) < 3:
            raise error()
        return 1

    return fetched


SENSITIVE = kfm.Governance(care_label="sensitive", license="MIT", steward="Data office")
QUICK = kfm.Retry(3, initial=0)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 3),
        ({"error": kfm.TransientError, "retry": QUICK}, 3),
        ({"error": ValueError}, 1),
        ({"governance": SENSITIVE}, 1),
        ({"governance": SENSITIVE, "retry": QUICK}, 3),
        ({"retry_policy": dg.RetryPolicy(max_retries=1), "retry": QUICK}, 2),
    ],
)
def test_which_failures_are_retried_and_that_retries_do_not_stack(lab, options, expected):
    tries = []
    lab.run(flaky(tries, **options), ok=expected == 3)
    assert len(tries) == expected
