"""A large file as a result, and as a source."""

import os
import re
import shutil
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from benchmarks.measure import Bench, Row, Side, expect, in_turn, timed
from kfm_dagster.engine import lifecycle
from kfm_dagster.engine.core import Engine
from kfm_dagster.engine.definition import Definition
from kfm_dagster.engine.work import Produced, Work
from kfm_dagster.sources.source import Source
from kfm_dagster.store.aws import default_client
from kfm_dagster.store.local import sync
from tests.servers import minio


def rows(bench: Bench) -> Iterator[Row]:
    megabytes = bench.size(1000)
    large, small = bench.folder / "large.bin", bench.folder / "small.bin"
    with large.open("wb") as file:
        file.writelines(os.urandom(10**6) for _ in range(megabytes))
    small.write_bytes(os.urandom(1000))
    sync(large)
    yield _storing(bench, large, f"Storing a file of {megabytes:,} MB")
    yield from _memory(bench, large, small)
    yield _duplicates(bench, large, small, f"Duplicate with a source of {megabytes:,} MB")


def _publish(engine: Engine, path: Path) -> None:
    work = Work(definition=Definition(dataset=path.stem), body=lambda *_: Produced(value=path))
    expect(lifecycle.run(engine, [work])[0].attempt.outcome, "published")


def _storing(bench: Bench, large: Path, title: str) -> Row:
    def in_new_folder(name: str, store) -> Side:
        def side(number: int) -> float:
            folder = bench.folder / f"{name}-{number}"
            folder.mkdir()
            with Engine(home=folder).session():
                seconds = timed(lambda _: store(folder))(number)
            shutil.rmtree(folder)
            os.sync()
            return seconds

        return side

    ours, theirs = in_turn(
        bench.size(6),
        in_new_folder("ours", lambda folder: _publish(Engine(home=folder), large)),
        in_new_folder("copy", lambda folder: sync(shutil.copyfile(large, folder / "copy"))),
    )
    return Row(title, ours, "copy and fsync", theirs, 1.5)


def _memory(bench: Bench, large: Path, small: Path) -> Iterator[Row]:
    def measured(name: str, store_url: str) -> Row:
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            added = pool.submit(_added_memory, bench.folder / name, store_url, large, small).result()
        return Row(f"Memory that it adds, {name} store", [added], "the limit", [100e6], 1, in_bytes=True)

    yield measured("local", "")
    with minio() as endpoint:
        closed, os.environ["AWS_ENDPOINT_URL"] = os.environ["AWS_ENDPOINT_URL"], endpoint
        default_client("s3").create_bucket(Bucket="bench")
        yield measured("S3", "s3://bench/store")
        os.environ["AWS_ENDPOINT_URL"] = closed


def _added_memory(home: Path, store_url: str, large: Path, small: Path) -> int:
    """How far the process's peak rises above what it holds after storing a small file."""

    def memory(name: str) -> int:
        return int(re.findall(rf"{name}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024

    engine = Engine(home=home, store_url=store_url)
    _publish(engine, small)
    before = memory("VmRSS")
    _publish(engine, large)
    return memory("VmHWM") - before


def _duplicates(bench: Bench, large: Path, small: Path, title: str) -> Row:
    engine = Engine(home=bench.folder / "sources")

    def run(source: Path, outcome: str) -> None:
        definition = Definition(dataset=source.stem, source=Source(source))
        work = Work(definition=definition, body=lambda step, *_: Produced(value=_first_bytes(step.source)))
        expect(lifecycle.run(engine, [work])[0].attempt.outcome, outcome)

    run(large, "published")
    run(small, "published")
    ours, theirs = in_turn(
        bench.size(300), timed(lambda _: run(large, "duplicate")), timed(lambda _: run(small, "duplicate"))
    )
    # The hardest change to see: other bytes of the same length, with the file's times put back.
    before = large.stat()
    with large.open("r+b") as file:
        file.write(str(time.time_ns()).encode())
    os.utime(large, ns=(before.st_atime_ns, before.st_mtime_ns))
    run(large, "published")
    return Row(title, ours, "a source of 1 KB", theirs, 1.2)


def _first_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(32)
