import sys

import pytest


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Python would take two edits of one size within a second for the same file.
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
