import pytest

from tests.airflow.command_line import CommandLine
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


@pytest.fixture(scope="session")
def command_line(airflow, tmp_path_factory):
    started = CommandLine(airflow.environment, tmp_path_factory.mktemp("kfm"))
    yield started
    started.close()


@pytest.fixture
def kfm(command_line, project):
    def kfm(line, code=0, file=project.file):
        return command_line.run(project, f"-f {file} {line}", code)

    return kfm
