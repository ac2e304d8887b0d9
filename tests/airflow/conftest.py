import pytest

from tests.airflow.installation import Airflow, Project


@pytest.fixture(scope="session")
def airflow(tmp_path_factory):
    started = Airflow(tmp_path_factory.mktemp("airflow"))
    yield started
    started.close()


@pytest.fixture
def project(airflow, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Project(airflow, tmp_path)
