"""What both databases must do."""

import multiprocessing
import os
import signal
import sqlite3
import subprocess
import sys
import uuid
from contextlib import closing

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

import kfm_dagster as kfm
from kfm_dagster.ledger import history, journal, schema, slots
from kfm_dagster.ledger.database import Database, open_database, safe_url
from kfm_dagster.model import clock
from kfm_dagster.model.errors import LedgerError, LockBusy, LockLost, UsageError
from kfm_dagster.model.journal import Decided, Entry, Sealed
from kfm_dagster.model.records import Slot
from tests import servers
from tests.conftest import needs

SLOT = Slot("storms", "1950")


@pytest.fixture
def database(ledger_url):
    return open_database(ledger_url)


def invalidate(session, slot=SLOT, fence=None):
    state = slots.for_update(session, slot, fence)
    event = Decided(action="invalidate", who="a test", reason="why not", at=clock.now())
    place = {"position": state.position + 1, "previous": state.hash}
    entry = Entry(slot=slot, at=clock.now(), pipeline="default", event=event, **place)
    return journal.write(session, state, Sealed.of(entry), [])


def test_the_migrations_give_the_declared_schema(database):
    with database.session() as session:
        context = MigrationContext.configure(session.connection, opts={"version_table": schema.VERSION_TABLE})
        assert compare_metadata(context, schema.metadata) == []


def test_entries_form_a_chain_in_each_slot(database):
    with database.session() as session:
        for slot in (SLOT, Slot("storms", "'; --é"), SLOT):
            with session.transaction():
                invalidate(session, slot)
        first, second = journal.entries(session, SLOT)
        assert (first.entry.previous, second.entry.previous) == ("", first.hash)
        assert [state.invalidations for state in slots.states(session).values()] == [1, 2]


def test_the_journal_is_read_whole_across_pages(database, monkeypatch):
    monkeypatch.setattr(journal, "_PAGE", 2)
    with database.session() as session:
        with session.transaction():
            for partition in "abababa":
                invalidate(session, Slot("d", partition))
        assert [each.entry.position for each in journal.entries(session)] == [1, 2, 3, 4, 1, 2, 3]
        assert [each.entry.position for each in journal.entries(session, Slot("d", "b"))] == [1, 2, 3]


def test_a_failed_transaction_leaves_nothing(database):
    def fail(session):
        with session.transaction():
            invalidate(session)
            raise ZeroDivisionError

    with database.session() as session:
        with pytest.raises(ZeroDivisionError):
            fail(session)
        assert journal.is_empty(session)


@pytest.mark.parametrize("table", ["kfm_journal", "kfm_operations", "kfm_publications"])
def test_the_database_refuses_to_change_history(each_lab, table):
    each_lab.run(kfm.asset(name="one")(lambda: 1))
    with each_lab.engine.session() as session:
        erase = "TRUNCATE {} CASCADE" if "postgres" in each_lab.engine.ledger else "DELETE FROM {}"
        for statement in ("UPDATE {} SET record = ''", "DELETE FROM {}", erase):
            with pytest.raises(sa.exc.DBAPIError, match="append-only"):
                session.execute(sa.text(statement.format(table)))
        assert history.version(session, Slot("one"), 1, None)


def test_sqlite_refuses_a_replace_from_any_connection(lab):
    lab.run(kfm.asset(name="one")(lambda: 1))
    with (
        closing(sqlite3.connect("home/ledger.db")) as other,
        pytest.raises(sqlite3.Error, match="append-only"),
    ):
        other.execute("INSERT OR REPLACE INTO kfm_journal SELECT * FROM kfm_journal")


def test_a_lock_excludes_others_until_it_is_released(database):
    with database.session() as one, database.session() as other:
        with one.locked(["b"], 0):
            with pytest.raises(LockBusy, match="lock on b"), other.locked(["b", "a"], 0.05):
                pass
            # The failed taker kept nothing.
            with one.locked(["a"], 0):
                pass
        with other.locked(["a", "b"], 0):
            pass


def test_a_lock_is_freed_by_its_holders_death(database, ledger_url):
    holder = (
        "import sys; from kfm_dagster.ledger.database import open_database\n"
        "with open_database(sys.argv[1]).session() as s, s.locked(['a'], 0): print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", holder, ledger_url], **pipes) as process:
        process.stdout.readline()
        with database.session() as session:
            with pytest.raises(LockBusy), session.locked(["a"], 0):
                pass
            os.kill(process.pid, signal.SIGKILL)
            with session.locked(["a"], 30):
                pass


def test_an_earlier_holder_is_fenced_out(database):
    with database.session() as session:
        old, _ = slots.raise_fence(session, SLOT)
        new, _ = slots.raise_fence(session, SLOT)
        with pytest.raises(LockLost), session.transaction():
            invalidate(session, fence=old)
        with session.transaction():
            assert invalidate(session, fence=new).position == 1


def _open_and_write(url, barrier):
    barrier.wait()
    with open_database(url).session() as session, session.transaction():
        invalidate(session)


def test_many_processes_create_one_ledger_at_once(ledger_url):
    fork = multiprocessing.get_context("fork")
    barrier = fork.Barrier(8)
    processes = [fork.Process(target=_open_and_write, args=(ledger_url, barrier)) for _ in range(8)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 8
    with open_database(ledger_url).session() as session:
        assert slots.state(session, SLOT).invalidations == 8


def test_a_ledger_from_a_newer_release_is_refused(database, ledger_url):
    with database.session() as session:
        session.execute(sa.text("UPDATE kfm_version SET version_num = '9999'"))
    with pytest.raises(LedgerError, match=r"newer release.*Upgrade kfm_dagster"):
        type(database)(ledger_url)


def test_a_file_that_is_no_database_is_named(tmp_path):
    (tmp_path / "ledger.db").write_text("These are not the bytes of a database." * 10)
    with pytest.raises(LedgerError, match=r"ledger\.db cannot be opened"):
        open_database(f"sqlite:///{tmp_path}/ledger.db")


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://kfm:hunter2@127.0.0.1:{port}/db",
        "postgresql://kfm@127.0.0.1:{port}/db?password=hunter2",
        "postgresql://kfm:a@hunter2@127.0.0.1:{port}/db",
        "mysql://kfm:hunter2@127.0.0.1/db",
        "kfm:hunter2",
    ],
)
def test_errors_do_not_show_the_password(url):
    with pytest.raises((LedgerError, UsageError)) as caught:
        open_database(url.format(port=servers.free_port()))
    assert "hunter2" not in str(caught.value)


def test_a_path_is_not_read_as_a_url(tmp_path):
    url = f"sqlite:///{tmp_path}/what? 100%41/ledger.db"
    open_database(url)
    assert (tmp_path / "what? 100%41/ledger.db").exists()
    assert safe_url(url) == url


@pytest.mark.parametrize("mode", ["transaction", "session"])
def test_pgbouncer_is_refused_by_name_in_transaction_mode_only(postgres, mode):
    needs("pgbouncer")
    with servers.pgbouncer(postgres, mode) as port:
        url = postgres.database().replace(f":{postgres.port}/", f":{port}/")
        if mode == "transaction":
            with pytest.raises(LedgerError, match="PgBouncer, in transaction mode"):
                open_database(url)
        else:
            with open_database(url).session() as session, session.transaction():
                assert invalidate(session).position == 1


def test_a_forked_worker_does_not_keep_a_dead_holders_lock(tmp_path):
    url = f"sqlite:///{tmp_path}/ledger.db"
    holder = (
        "import os, sys; from kfm_dagster.ledger.database import open_database\n"
        "with open_database(sys.argv[1]).session() as s, s.locked(['a'], 0):\n"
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


def test_a_migration_passes_the_grants_on_to_new_tables(postgres, monkeypatch):
    from alembic import command

    url, role = postgres.database(), f"Worker %{uuid.uuid4().hex[:8]}"
    with open_database(url).session() as session:
        for statement in (
            f'CREATE ROLE "{role}"',
            f'GRANT SELECT, INSERT ON kfm_journal TO "{role}"',
            f'GRANT SELECT, INSERT, UPDATE, DELETE ON kfm_outbox TO "{role}"',
            "UPDATE kfm_version SET version_num = '0000'",
        ):
            session.execute(sa.text(statement))

    def next_migration(config, _):
        config.attributes["connection"].exec_driver_sql(
            "CREATE TABLE kfm_notes (id BIGSERIAL); CREATE TABLE kfm_log (id INT); "
            "CREATE TRIGGER guard BEFORE UPDATE ON kfm_log EXECUTE FUNCTION kfm_append_only()"
        )

    monkeypatch.setattr(command, "upgrade", next_migration)
    with Database(url).session() as session:
        session.execute(sa.text(f'SET ROLE "{role}"'))
        for allowed in (
            "INSERT INTO kfm_notes DEFAULT VALUES",
            "DELETE FROM kfm_notes",
            "INSERT INTO kfm_log VALUES (1)",
        ):
            assert session.execute(sa.text(allowed)).rowcount == 1
        for refused in ("DELETE FROM kfm_log", "SELECT * FROM kfm_slots"):
            with pytest.raises(LedgerError, match="permission denied"):
                session.execute(sa.text(refused))
