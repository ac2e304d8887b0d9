from datetime import timedelta

import pytest

from kfm_dagster.model import clock


@pytest.fixture
def later(monkeypatch):
    def advance(**span):
        now = clock.now
        monkeypatch.setattr(clock, "now", lambda: now() + timedelta(**span))

    return advance
