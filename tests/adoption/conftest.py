import os
import socket
import sys
from pathlib import Path

import pytest

from tests.conftest import needs
from tests.reads.conftest import project  # noqa: F401


@pytest.fixture
def dbt(monkeypatch):
    """dbt lies beside this Python, in an environment of its own."""
    monkeypatch.setenv("PATH", os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
    monkeypatch.setenv("DBT_SEND_ANONYMOUS_USAGE_STATS", "false")
    needs("dbt")
    # dagster-dbt calls `dbt --version`, which looks for a newer release. It gets a proxy that refuses.
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for name in ("https_proxy", "HTTPS_PROXY"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{closed.getsockname()[1]}")
        yield
