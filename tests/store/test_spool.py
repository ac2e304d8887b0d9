"""The checksum is that of the bytes in the file, however they were handed over."""

import errno
import os
import tracemalloc

import numpy as np
import pytest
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


@pytest.mark.parametrize("size", [0, 4 * CHUNK, 4 * CHUNK + 1, 4 * CHUNK + 2, 37 * CHUNK + 5])
@pytest.mark.parametrize("calls", [0, 1, 99])
def test_a_file_is_copied_whole_however_far_the_kernel_takes_it(tmp_path, monkeypatch, size, calls):
    data, allowed, send = np.random.default_rng(0).bytes(size), iter(range(calls)), os.sendfile

    def sendfile(*given):
        if next(allowed, None) is None:
            raise OSError(errno.EINVAL, "not here")
        return send(*given)

    monkeypatch.setattr(os, "sendfile", sendfile)
    (tmp_path / "source").write_bytes(data)
    spool = Spool(lambda: tmp_path / "file", tmp_path)
    spool.write(b"before")
    with (tmp_path / "source").open("rb") as file:
        spool.copy(file)
    spool.write(b"after")
    checksum, kept = spool.finish()
    expected = blake3(b"before" + data + b"after").hexdigest()
    assert blake3(kept if isinstance(kept, bytes) else kept.read_bytes()).hexdigest() == expected
    assert (checksum, spool.tell()) == (f"blake3:{expected}", size + 11)


def test_memory_does_not_grow_with_the_file(tmp_path):
    spool = Spool(lambda: tmp_path / "file", tmp_path)
    tracemalloc.start()
    try:
        spool.writelines(bytes(CHUNK) for _ in range(60))
        assert tracemalloc.get_traced_memory()[1] < 16 * CHUNK
    finally:
        tracemalloc.stop()
        spool.abandon()
