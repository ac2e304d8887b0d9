"""Sharing the work of making a home between tests that each change it."""

import shutil
import subprocess

import pytest

from tests.lab import Lab


def made_once(make):
    """A fixture that gives a Lab as `make` left its working directory. Its path is always the same."""
    made = []

    @pytest.fixture
    def fixture(tmp_path_factory, monkeypatch):
        if made:
            folder, copy = made
            shutil.rmtree(folder)
            shutil.copytree(copy, folder)
            monkeypatch.chdir(folder)
        else:
            monkeypatch.chdir(folder := tmp_path_factory.mktemp("home"))
            make()
            # Closing the ledger's file in this process would drop the locks of its open connections.
            subprocess.run(["cp", "-a", folder, copy := tmp_path_factory.mktemp("copy") / "home"], check=True)
            made.extend([folder, copy])
        return Lab(folder)

    return fixture
