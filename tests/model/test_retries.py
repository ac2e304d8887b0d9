import logging
import sqlite3
import urllib.error

import httpx
import pytest
import requests
from botocore.exceptions import ClientError
from sqlalchemy import create_engine
from sqlalchemy.exc import OperationalError

from kfm_dagster.model.errors import LockBusy, Refused, TransientError, UsageError
from kfm_dagster.model.retries import Retry, unreachable
from tests.servers import free_port


def http(status, **headers):
    response = requests.Response()
    response.status_code = status
    response.headers.update(headers)
    return requests.HTTPError(response=response)


def caused(error, cause):
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        *((http(status), True) for status in (408, 429, 500, 503)),
        *((http(status), False) for status in (400, 404, 501)),
        (urllib.error.HTTPError("u", 502, "", {}, None), True),
        (httpx.ReadTimeout(""), True),
        (ClientError({"Error": {"Code": "SlowDown"}}, "Put"), True),
        (ClientError({"Error": {"Code": "AccessDenied"}}, "Put"), False),
        (type("TransientError", (Exception,), {"__module__": "neo4j.exceptions"})(), True),
        (OperationalError("", {}, sqlite3.OperationalError("no such table")), False),
        (caused(OperationalError("", {}, None), sqlite3.OperationalError("database is locked")), True),
        (caused(RuntimeError(), ConnectionResetError()), True),
        (caused(Refused(), ConnectionResetError()), False),
        (LockBusy(), True),
        (ValueError("timeout"), False),
    ],
)
def test_only_passing_faults_are_transient(error, expected):
    assert Retry().transient(error) is expected


@pytest.mark.parametrize(
    "connect",
    [
        lambda address: requests.get(f"http://{address}"),
        lambda address: httpx.get(f"http://{address}"),
        lambda address: urllib.request.urlopen(f"http://{address}"),
        lambda address: create_engine(f"postgresql+psycopg2://kfm@{address}/db").connect(),
    ],
)
def test_a_refused_connection_is_unreachable_and_transient(connect):
    with pytest.raises(Exception, match="refused") as raised:
        connect(f"127.0.0.1:{free_port()}")
    assert unreachable(raised.value)
    assert Retry().transient(raised.value)
    assert not unreachable(http(503))


def test_delays_are_bounded_jittered_and_honour_retry_after():
    retry = Retry(initial=1, maximum=8)
    delays = {retry.delay(5000, TimeoutError()) for _ in range(20)}
    assert len(delays) > 1
    assert 4 <= min(delays) <= max(delays) <= 8
    assert retry.delay(1, http(429, **{"Retry-After": "20"})) == 20
    assert retry.delay(1, http(429, **{"Retry-After": "Fri, 01 Jan 2100 00:00:00 GMT"})) == 300
    assert retry.delay(1, http(429, **{"Retry-After": "soon"})) <= 1


def test_a_classifier_extends_the_rules_but_not_to_our_own_errors():
    retry = Retry(classify=lambda error: {KeyError: 7.0, TimeoutError: False, Refused: True}.get(type(error)))
    errors = KeyError(), TimeoutError(), Refused(), ConnectionError()
    assert [retry.transient(error) for error in errors] == [True, False, False, True]
    assert retry.delay(1, KeyError()) == 7


def test_the_last_error_is_raised_as_it_is_and_none_is_logged(caplog, capsys):
    errors, retried = [TransientError(f"secret {n}") for n in range(4)], []
    waiting = iter(errors)

    def fail():
        raise next(waiting)

    with caplog.at_level(logging.DEBUG), pytest.raises(TransientError) as raised:
        Retry(3, initial=0).call(fail, retried.append)
    assert (raised.value, retried) == (errors[2], errors[:2])
    assert "secret" not in f"{[vars(each) for each in caplog.records]}{capsys.readouterr()}"


def test_a_call_stops_at_success_or_at_a_lasting_error():
    outcomes = [TimeoutError(), "done", TimeoutError(), KeyError(), "unused"]

    def act():
        if isinstance(outcome := outcomes.pop(0), Exception):
            raise outcome
        return outcome

    assert Retry(9, initial=0).call(act) == "done"
    with pytest.raises(KeyError):
        Retry(9, initial=0).call(act)
    with pytest.raises(UsageError, match="attempts"):
        Retry(0)
