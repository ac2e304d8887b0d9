import gc
import os
import uuid
from contextlib import nullcontext
from functools import cache

import pytest
from hypothesis import settings

from tests import instances, servers

# The collector need not walk the libraries again and again while they are imported.
gc.set_threshold(100_000, 20, 20)

os.environ.update(servers.QUIET)
for name in [name for name in os.environ if name.startswith(("KFM_", "OTEL_", "OPENLINEAGE"))]:
    del os.environ[name]
os.environ.pop("DAGSTER_HOME", None)
# Tests write a whole file and run at once. Those of the wait itself give quiet_seconds, or remove this.
os.environ["KFM_QUIET_SECONDS"] = "0"
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.environ.get("PYTHONPATH"), str(servers.ROOT / "tests/startup")])
)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")

FIRST = [
    *("test_ui", "airflow/", "plugin/test_sensors_recipes", "plugin/test_sensors_daemon"),
    *("test_deployment", "plugin/test_component", "adoption/"),
]


def needs(program):
    if not servers.program(program):
        pytest.skip(f"{program} is not installed")


@pytest.fixture(scope="session")
def shared():
    """The folder of real data and published schemas that lies beside the checkout."""
    folder = servers.ROOT.parent / "shared"
    if not (folder / "data").is_dir():
        pytest.skip("the real data is not beside the checkout")
    return folder


@pytest.fixture(scope="session")
def postgres():
    needs("initdb")
    with servers.Postgres(durable=False) as server:
        yield server


@pytest.fixture(params=["sqlite", "postgres"])
def ledger_url(request, tmp_path):
    """An empty ledger of each kind."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/ledger.db"
    return request.getfixturevalue("postgres").database()


@pytest.fixture(scope="session")
def minio():
    needs("minio")
    with servers.minio(durable=False) as endpoint:
        yield endpoint


@pytest.fixture
def s3(minio, monkeypatch):
    """A client for MinIO, to which the usual AWS settings now point too."""
    import boto3

    monkeypatch.setenv("AWS_ENDPOINT_URL", minio)
    return boto3.client("s3")


@pytest.fixture
def bucket(s3):
    name = f"bucket-{uuid.uuid4().hex}"
    s3.create_bucket(Bucket=name)
    return name


@pytest.fixture
def quick_retries(monkeypatch):
    """Requests to S3 are repeated as often as ever, with no wait in between."""
    from dataclasses import replace

    from kfm_dagster.store import aws

    monkeypatch.setattr(aws, "REQUESTS", replace(aws.REQUESTS, initial=0))


@pytest.fixture(params=["local", "s3"])
def store_url(request, tmp_path):
    """An empty store of each kind."""
    if request.param == "local":
        return str(tmp_path / "store")
    return f"s3://{request.getfixturevalue('bucket')}/kfm"


@pytest.fixture
def lab(tmp_path, monkeypatch):
    """An embedded home, in a working directory of its own."""
    from tests.lab import Lab

    monkeypatch.chdir(tmp_path)
    return Lab(tmp_path)


@pytest.fixture
def each_lab(tmp_path, monkeypatch, ledger_url):
    """The same, on each kind of ledger."""
    from tests.lab import Lab

    monkeypatch.chdir(tmp_path)
    return Lab(tmp_path, ledger_url=ledger_url)


@pytest.fixture
def text_as_in_pandas_3():
    """The stored homes were made with pandas 3, and pandas 2 gives text another type unless it is asked."""
    import pandas as pd

    with pd.option_context("future.infer_string", True) if pd.__version__.startswith("2.") else nullcontext():
        yield


@pytest.fixture(scope="session", autouse=True)
def _quick_instances():
    with pytest.MonkeyPatch.context() as patch:
        instances.quicken(patch)
        yield


@pytest.fixture(scope="session", autouse=True)
def _quick_clients():
    """Each new AWS client would read its service's description from disk again."""
    from botocore import session

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(session, "create_loader", cache(session.create_loader))
        yield


def pytest_collection_modifyitems(items):
    """One worker starts with the longest tests. So their servers start once, and none is left for the end."""

    def rank(item):
        return next(
            (at for at, name in enumerate(FIRST) if item.nodeid.startswith(f"tests/{name}")), len(FIRST)
        )

    items.sort(key=rank)


def pytest_collection_finish():
    gc.freeze()
    gc.set_threshold(20_000, 20, 20)


def pytest_addoption(parser):
    parser.addoption("--fail-on-skip", action="store_true", help="Count a skipped test as failed.")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--fail-on-skip"):
        report.outcome = "failed"
    return report
