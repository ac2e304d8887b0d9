from functools import cache

import pytest

from kfm_dagster.store.aws import default_client
from kfm_dagster.store.store import Store


@pytest.fixture
def store(store_url, tmp_path):
    """An empty store of each kind."""
    return Store(store_url, None, scratch=tmp_path / "scratch", s3_client=cache(lambda: default_client("s3")))


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    folder = tmp_path_factory.mktemp("local")
    return Store(str(folder / "store"), None, scratch=folder / "scratch", s3_client=None)
