"""/dev/shm lies among the devices, and people keep data in it."""

import tempfile
from pathlib import Path

import pytest

from tests.reads.forms import body


@pytest.mark.skipif(not Path("/dev/shm").is_dir(), reason="the system has no /dev/shm")
def test_a_file_in_shared_memory_counts_and_a_device_does_not(project):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        file = Path(folder, "n.txt")
        project.define(body(f"return int(Path('{file}').read_text() + Path('/dev/null').read_text())"))
        ended = []
        for text in "112":
            file.write_text(text)
            ended.append((project.outcomes()["it"], project.value()))
    assert ended == [("published", 1), ("duplicate", 1), ("published", 2)]
