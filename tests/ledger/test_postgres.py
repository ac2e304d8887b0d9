"""A Postgres that ends idle sessions, freezes, or serves several roles and schemas."""

import hashlib
import os
import re
import signal
import subprocess
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg2
import pytest
import sqlalchemy as sa

from kfm_dagster.engine import lifecycle
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.definition import Definition
from kfm_dagster.engine.maintenance.doctor.ledger import check_ledger
from kfm_dagster.engine.work import Produced, Work
from kfm_dagster.ledger import connection
from kfm_dagster.ledger.database import Database, database_exists, open_database
from kfm_dagster.model.errors import LedgerError, LedgerLost, LedgerUnreachable, LockBusy
from tests.proxies import TcpProxy


def sql(url, statement):
    with closing(psycopg2.connect(url)) as client:
        client.autocommit = True
        cursor = client.cursor()
        cursor.execute(statement)
        return cursor.fetchall() if cursor.description else None


def step(engine, body, **declared):
    def produce(*_):
        return Produced(value=body())

    definition = Definition(dataset="d", volatile=True, **declared)
    [result] = lifecycle.run(engine, [Work(definition=definition, partition="", body=produce)])
    return result


@pytest.fixture
def impatient(monkeypatch):
    """With `connect_timeout=0` in the URL, a silent server is asked after this many seconds."""
    monkeypatch.setattr(connection, "CONNECT_SECONDS", 0.5)
    return "?connect_timeout=0"


def test_the_servers_time_outs_end_neither_a_body_nor_a_commit(postgres, tmp_path):
    url, ran = postgres.database(), []
    elsewhere = f"{url.rpartition('/')[0]}/postgres"
    open_database(url).dialect.engine.dispose()
    for name in ("idle_session_timeout", "idle_in_transaction_session_timeout", "statement_timeout"):
        sql(elsewhere, f"ALTER DATABASE {url.rpartition('/')[2]} SET {name} = 1000")

    def body():
        ran.append(sql(elsewhere, "SELECT pg_sleep(1.2)"))

    def on_publish(ledger, _):
        sql(elsewhere, "SELECT pg_sleep(1.2)")
        ledger.exec_driver_sql("SELECT pg_sleep(1.2)")

    result = step(Engine(home=tmp_path, ledger_url=url), body, on_publish=on_publish)
    assert (result.attempt.outcome, len(ran)) == ("published", 1)


def test_a_forked_worker_neither_releases_a_lock_nor_keeps_a_dead_holders(postgres):
    url = postgres.database()
    holder = (
        "import os, sys; from kfm_dagster.ledger.database import open_database\n"
        "with open_database(sys.argv[1]).session() as s, s.locked(['a'], 0):\n"
        "    os.fork() or sys.exit(); os.wait()\n"
        "    os.fork() or print(flush=True); sys.stdin.read(); os._exit(0)"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", holder, url], **pipes) as process:
        process.stdout.readline()
        with open_database(url).session() as session:
            with pytest.raises(LockBusy), session.locked(["a"], 0):
                pass
            os.kill(process.pid, signal.SIGKILL)
            with session.locked(["a"], 30):
                pass


@pytest.mark.parametrize("new", [True, False], ids=["the server", "one connection"])
def test_a_statement_that_gets_no_answer_fails_as_a_lost_connection(postgres, impatient, new):
    with TcpProxy(postgres.port) as proxy:
        database = open_database(proxy.url(postgres.database()) + impatient)
        with database.session() as session:
            proxy.freeze(new=new)
            with pytest.raises(LedgerLost):
                session.execute(sa.text("SELECT 1"))


def test_a_slow_statement_is_waited_for(postgres, impatient):
    with open_database(postgres.database() + impatient).session() as session:
        assert session.execute(sa.text("SELECT 7 FROM pg_sleep(1.2)")).scalar() == 7


def test_a_frozen_server_is_unreachable_though_the_pool_has_a_connection(postgres):
    with TcpProxy(postgres.port) as proxy:
        database = open_database(proxy.url(postgres.database()) + "?connect_timeout=1")
        proxy.freeze()
        with pytest.raises(LedgerUnreachable), database.session():
            pass


def test_a_step_whose_server_process_is_stopped_starts_again(postgres, impatient, tmp_path):
    url, stopped, again = postgres.database(), [], threading.Event()
    engine = Engine(home=tmp_path, ledger_url=url + impatient)

    def body():
        if not stopped:
            holder = "FROM pg_locks JOIN pg_database d ON d.oid = database WHERE datname = current_database()"
            stopped.append(sql(url, f"SELECT pid {holder} AND locktype = 'advisory'")[0][0])
            os.kill(stopped[0], signal.SIGSTOP)
        return 1

    # The step connects anew only when it has given the stopped process up.
    sa.event.listen(open_database(engine.ledger).dialect.engine, "invalidate", lambda *_: again.set())
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(step, engine, body)
        gave_up = again.wait(30)
        os.kill(stopped[0], signal.SIGCONT)
    assert (gave_up, running.result().attempt.outcome) == (True, "published")


@pytest.fixture
def roles(postgres):
    """The URLs of a database for its administrator, and for two roles with default schemas of their own."""
    url, names = postgres.database(), [f"{each}_{uuid.uuid4().hex[:8]}" for each in ("ann", "bob")]
    for name in names:
        sql(url, f"CREATE ROLE {name} LOGIN; CREATE SCHEMA AUTHORIZATION {name}")
    return url, *(url.replace("//kfm@", f"//{name}@") for name in names)


def role(url):
    return sa.make_url(url).username


def ledgers(url):
    return sorted(
        each for (each,) in sql(url, "SELECT schemaname FROM pg_tables WHERE tablename = 'kfm_slots'")
    )


def test_a_second_role_is_told_how_to_share_the_ledger_and_makes_none(roles, tmp_path):
    admin, ann, bob = roles
    step(Engine(home=tmp_path, ledger_url=ann), lambda: 1)
    for opening in (open_database, database_exists):
        with pytest.raises(LedgerError, match=f"has a ledger in the schema {role(ann)}") as caught:
            opening(bob)
    shared = bob + re.search(r"\?options=\S+", str(caught.value))[0]
    with pytest.raises(LedgerError, match="give the role USAGE"):
        open_database(shared)
    assert ledgers(admin) == [role(ann)]

    sql(admin, f"GRANT {role(ann)} TO {role(bob)}")
    assert step(Engine(home=tmp_path, ledger_url=shared), lambda: 2).head.sequence == 2
    with (
        open_database(ann).session() as one,
        open_database(shared).session() as other,
        one.locked(["a"], 0),
        pytest.raises(LockBusy),
        other.locked(["a"], 0),
    ):
        pass


def test_two_roles_that_start_at_once_make_one_ledger(roles):
    with ThreadPoolExecutor(2) as pool:
        errors = [each.exception() for each in [pool.submit(Database, url) for url in roles[1:]]]
    assert sorted(type(each).__name__ for each in errors) == ["LedgerError", "NoneType"]
    assert len(ledgers(roles[0])) == 1


def test_ledgers_in_separate_schemas_open_and_share_no_lock(roles, tmp_path):
    _, ann, bob = roles
    open_database(ann)
    open_database(f"{bob}?options=-csearch_path%3D{role(bob)}")
    with (
        open_database(ann).session() as one,
        open_database(bob).session() as other,
        one.locked(["a"], 0),
        other.locked(["a"], 0),
        one.transaction(exclusive=True),
    ):
        other.execute(sa.text("SET lock_timeout = 100"))
        with other.transaction(exclusive=True):
            pass
    findings = check_ledger(Engine(home=tmp_path, ledger_url=bob), store_works=True)
    assert [each.status for each in findings if role(ann) in each.message] == ["note"]


def test_a_ledger_in_public_keeps_its_lock_numbers_and_its_new_tables(roles, monkeypatch):
    from alembic import command

    admin, ann, _ = roles
    open_database(admin)
    sql(admin, f"GRANT kfm TO {role(ann)}; UPDATE kfm_version SET version_num = '0000'")

    def next_migration(config, _):
        config.attributes["connection"].exec_driver_sql("CREATE TABLE kfm_notes (id INT)")

    monkeypatch.setattr(command, "upgrade", next_migration)
    sql(admin, f"GRANT CREATE ON SCHEMA public TO {role(ann)}")
    released = int.from_bytes(hashlib.sha256(b"kfm:a").digest()[:8], signed=True)
    with Database(ann).session() as session, session.locked(["a"], 0):
        assert sql(admin, f"SELECT pg_try_advisory_lock({released})") == [(False,)]
    assert sql(admin, "SELECT schemaname FROM pg_tables WHERE tablename = 'kfm_notes'") == [("public",)]
