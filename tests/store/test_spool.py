"""The checksum is that of the bytes in the file, however they were handed over."""

import tracemalloc

import numpy as np
from blake3 import blake3

from kfm_dagster.store.spool import CHUNK, Spool


def test_a_buffer_that_its_owner_uses_again_is_stored_as_it_was(tmp_path):
    spool, expected = Spool(lambda: tmp_path / "file", tmp_path), []
    array = np.zeros(CHUNK // 4)
    for number in range(24):
        array[:] = number
        data = (memoryview(array), memoryview(array)[::2], memoryview(array)[:9], array.tobytes())[number % 4]
        expected.append(bytes(data))
        assert spool.write(data) == len(expected[-1])
    checksum, path = spool.finish()
    assert path.read_bytes() == b"".join(expected)
    assert checksum == "blake3:" + blake3(b"".join(expected)).hexdigest()


def test_memory_does_not_grow_with_the_file(tmp_path):
    spool = Spool(lambda: tmp_path / "file", tmp_path)
    tracemalloc.start()
    try:
        spool.writelines(bytes(CHUNK) for _ in range(60))
        assert tracemalloc.get_traced_memory()[1] < 16 * CHUNK
    finally:
        tracemalloc.stop()
        spool.abandon()
