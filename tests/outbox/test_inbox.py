import itertools
import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

import kfm_dagster as kfm
from kfm_dagster.engine.core import Engine
from kfm_dagster.ledger import outbox
from tests.outbox.sending import holding_back, publish, rows, serving


def connect(url):
    return sa.create_engine(url.replace("postgresql:", "postgresql+psycopg2:"))


def test_of_many_concurrent_receivers_one_applies_each_id(ledger_url):
    database = connect(ledger_url)

    def receive(_):
        inbox, won = kfm.Inbox(database), []
        for number in range(10):
            with database.begin() as connection:
                won += [number] * inbox.claim(connection, f"id-{number}")
        return won

    with ThreadPoolExecutor(4) as pool:
        assert sorted(itertools.chain(*pool.map(receive, range(4)))) == list(range(10))


def test_a_rollback_frees_the_id_and_consumers_remember_apart(ledger_url):
    database = connect(ledger_url)
    inbox = kfm.Inbox(database)
    with database.connect() as connection:
        assert inbox.claim(connection, "id")
        connection.rollback()
    other = kfm.Inbox(database, consumer="other")
    with database.begin() as connection:
        assert [each.claim(connection, "id") for each in (inbox, inbox, other)] == [True, False, True]


# Forks one dispatcher for each line of input, so that each does not pay for the imports.
DISPATCHERS = """
import os, signal, sys
from pathlib import Path
import requests
import kfm_dagster as kfm
from kfm_dagster.engine.core import Engine
from kfm_dagster.model import failpoints

home, ledger, url = sys.argv[1:]
engine = Engine(home=Path(home), ledger_url=ledger, sinks=[kfm.WebhookSink(url, secret="hush")])
engine.receivers
for line in sys.stdin:
    children = []
    for doom in line.split():
        point, count = doom.split(":")
        if child := os.fork():
            children.append(child)
            continue
        seen = []
        def observe(reached):
            seen.append(reached)
            if seen.count("outbox." + point) >= int(count):
                os.kill(os.getpid(), signal.SIGKILL)
        failpoints.observers.append(observe)
        engine.deliver(seconds=None)
        os._exit(0)
    print(*(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children), flush=True)
"""


def test_killed_dispatchers_and_a_flaky_webhook_apply_every_change_once_in_order(tmp_path, ledger_url):
    database, calls, repeats = connect(f"sqlite:///{tmp_path}/theirs.db"), itertools.count(1), []
    inbox, chance = kfm.Inbox(database), random.Random(1)
    with database.begin() as connection:
        connection.exec_driver_sql("CREATE TABLE applied (slot TEXT, sequence INTEGER)")

    def answer(request, body):
        call = next(calls)
        if call % 6 == 3:
            return 503, {}, b""
        entry = kfm.WebhookSink.verify(body, request.headers, secret="hush")
        with database.begin() as connection:
            if inbox.claim(connection, entry.outbox_id):
                change = (entry.partition, entry.payload["sequence"])
                connection.exec_driver_sql("INSERT INTO applied VALUES (?, ?)", change)
            else:
                repeats.append(entry.outbox_id)
        # Half of the failures come after the change was applied.
        return 500 if call % 6 == 0 else 200, {}, b""

    with serving(answer) as url:
        engine = Engine(home=tmp_path, ledger_url=ledger_url, sinks=[kfm.WebhookSink(url, secret="hush")])
        for value in range(6):
            publish(holding_back(engine), value, *"abcd")
        command, endings = [sys.executable, "-c", DISPATCHERS, tmp_path, ledger_url, url], []
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as parent:
            while rows(engine, "webhook", ["pending", "failed"]):
                if len(endings) > 400:
                    pytest.fail("The outbox does not empty.")
                dooms = [f"{point}:{chance.randint(2, 4)}" for point in ("before_send", "after_send")]
                print(*dooms, file=parent.stdin, flush=True)
                endings += map(int, parent.stdout.readline().split())
                with engine.session() as session:
                    outbox.retry(session)

    with database.connect() as connection:
        applied = connection.exec_driver_sql("SELECT * FROM applied ORDER BY slot, rowid").all()
    assert applied == [(slot, sequence) for slot in "abcd" for sequence in range(1, 7)]
    assert set(endings) <= {0, -signal.SIGKILL}
    assert endings.count(-signal.SIGKILL) >= 5
    assert repeats
