import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from kfm_dagster.model.errors import ArtifactDamaged, NotStorable, UsageError
from kfm_dagster.model.records import Artifact
from kfm_dagster.store import copies
from kfm_dagster.store.local import LocalBlobs

SMALL, LARGE = b"small", bytes(range(256)) * 20_000
SIZES = pytest.mark.parametrize("data", [SMALL, LARGE], ids=["small", "large"])


def kept(store, value):
    with store.stage(value) as staged:
        store.keep(staged)
        return staged.artifact


def key_of(store, artifact):
    return store.uri(artifact).removeprefix(store.private.url("")).lstrip("/")


def overwrite(store, artifact, data):
    key = key_of(store, artifact)
    if isinstance(store.private, LocalBlobs):
        (store.private.root / key).write_bytes(data)
    else:
        store.private.put(key, data, overwrite=True)


def run(script, *arguments):
    prelude = (
        "import sys, functools, pathlib\n"
        "from kfm_dagster.store.store import Store\n"
        "from kfm_dagster.store.aws import default_client\n"
        "client = functools.cache(lambda: default_client('s3'))\n"
        "store = Store(sys.argv[1], None, scratch=pathlib.Path(sys.argv[2]), s3_client=client)\n"
    )
    return subprocess.check_output([sys.executable, "-c", prelude + script, *map(str, arguments)], text=True)


@pytest.fixture
def tree(tmp_path):
    folder = tmp_path / "tiles"
    (folder / "empty").mkdir(parents=True)
    (folder / ("é" * 90)).mkdir()
    (folder / ("é" * 90) / "a b.txt").write_text("a")
    (folder / "run").touch(0o755)
    return folder


def contents(folder):
    return {
        path.relative_to(folder): path.is_file() and (path.read_bytes(), path.stat().st_mode & 0o100)
        for path in folder.rglob("*")
    }


def test_checksums_match_the_published_blake3_vectors(local, shared):
    cases = json.loads((shared / "specs/blake3/test_vectors.json").read_text())["cases"]
    assert cases
    for case in cases:
        data = bytes(n % 251 for n in range(case["input_len"]))
        with local.stage_stream([data[:7], data[7:]], "vector") as staged:
            assert staged.artifact.checksum == "blake3:" + case["hash"][:64]


def test_real_netcdf_and_geotiff_files_return_byte_for_byte(store, shared):
    files = [*shared.glob("data/netcdf/*"), *shared.glob("data/geotiff/*")]
    assert len(files) == 3
    for file in files:
        artifact = kept(store, file)
        back = store.load(artifact)
        assert (back.name, back.read_bytes()) == (file.name, file.read_bytes())
        assert store.sha256(artifact) == hashlib.sha256(file.read_bytes()).hexdigest()
        assert not back.stat().st_mode & 0o222


@SIZES
@pytest.mark.parametrize("damage", ["deleted", "truncated", "one byte"])
def test_damage_is_noticed_and_repaired(store, data, damage):
    artifact = kept(store, data)
    assert store.intact(artifact)
    if damage == "deleted":
        store.erase(artifact.checksum)
    else:
        overwrite(store, artifact, data[:-1] + (b"!" if damage == "one byte" else b""))
    assert store.exists(artifact) == (damage != "deleted")
    assert not store.intact(artifact)
    with pytest.raises(ArtifactDamaged, match=artifact.checksum):
        store.load(artifact)
    kept(store, data)
    assert store.intact(artifact)
    assert store.load(artifact) == data
    assert [checksum for checksum, _ in store.artifacts()] == [artifact.checksum]


def test_damage_under_a_whole_seal_is_remembered_once_a_read_finds_it(store):
    artifact = kept(store, LARGE)
    store.private.put_sealed(key_of(store, artifact), LARGE[::-1], overwrite=True)
    assert store.intact(artifact)
    assert not store.intact(artifact, deep=True)
    assert not store.intact(artifact)
    kept(store, LARGE)
    assert not list(store.private.list("suspect/"))


def test_a_store_that_was_copied_without_its_seals_is_still_intact(store):
    artifact = kept(store, LARGE)
    overwrite(store, artifact, LARGE)
    assert store.intact(artifact)
    assert store.private.inspect(key_of(store, artifact))[1] == isinstance(store.private, LocalBlobs)


@SIZES
def test_a_staged_result_can_be_kept_again_after_a_deletion(store, data, tmp_path):
    with store.stage(data) as staged:
        store.keep(staged)
        before = list(store.artifacts())
        store.keep(staged)
        assert list(store.artifacts()) == before
        store.erase(staged.artifact.checksum)
        store.keep(staged)
        assert staged.load() == data
        assert staged.sha256() == hashlib.sha256(data).hexdigest()
    assert store.load(staged.artifact) == data
    assert not list(tmp_path.rglob("*.tmp"))


def test_a_stream_that_fails_leaves_nothing(store, tmp_path):
    def chunks():
        yield LARGE
        raise ConnectionError

    with pytest.raises(ConnectionError):
        store.stage_stream(chunks(), "x")
    assert not list(tmp_path.rglob("*.tmp"))


def test_writing_to_a_returned_or_loaded_file_harms_nobody(store, tmp_path):
    (tmp_path / "f").write_bytes(LARGE)
    with store.stage(tmp_path / "f") as staged:
        store.keep(staged)
        other = store.load(staged.artifact)
        for path in (tmp_path / "f", staged.load(), store.load(staged.artifact)):
            path.chmod(0o600)
            path.write_bytes(b"oops")
    assert store.load(staged.artifact).read_bytes() == other.read_bytes() == LARGE
    store.erase(staged.artifact.checksum)
    assert not other.exists()


def test_dropped_copies_are_removed_and_held_ones_stay(local, tree, monkeypatch):
    monkeypatch.setattr(copies, "SPARE_BYTES", 0)
    artifact = kept(local, tree)
    held = local.load(artifact)
    names = [str(local.load(artifact)) for _ in range(10)]
    assert [Path(name).exists() for name in names] == [False] * 8 + [True] * 2
    assert contents(held) == contents(tree)


def test_copies_of_an_ended_process_are_swept_and_those_of_a_live_one_stay(store_url, store, tmp_path):
    with store.stage_stream([b"x"], "x") as staged:
        ours = staged.load()
    script = "print(store.stage_stream([b'x'], 'x').load())"
    first, second = (Path(run(script, store_url, tmp_path / "scratch").strip()) for _ in range(2))
    assert (ours.exists(), first.exists(), second.exists()) == (True, False, True)


def test_a_directory_returns_whole_whatever_its_times(store, tree, tmp_path):
    artifact = kept(store, tree)
    os.utime(tree / "run", (0, 0))
    assert kept(store, tree) == artifact
    back = store.load(artifact)
    store.export(artifact, tmp_path / "out/tiles")
    assert back.name == "tiles"
    assert contents(back) == contents(tmp_path / "out/tiles") == contents(tree)
    with pytest.raises(UsageError, match="in the way"):
        store.export(artifact, tmp_path / "out/tiles")


def test_links_and_missing_paths_are_refused(local, tree):
    (tree / "link").symlink_to(tree / "empty")
    with pytest.raises(NotStorable, match="holds a symbolic link"):
        local.stage(tree)
    with pytest.raises(NotStorable, match="missing"):
        local.stage(tree / "absent")


@SIZES
def test_only_verified_bytes_are_exported_or_copied(store, data, tmp_path):
    artifact, out = kept(store, data), tmp_path / "out"
    store.export(artifact, out)
    assert store.copy_to(artifact, store.public, "good")
    overwrite(store, artifact, data[::-1])
    with pytest.raises(ArtifactDamaged):
        store.export(artifact, out)
    with pytest.raises(ArtifactDamaged):
        store.copy_to(artifact, store.public, "good", overwrite=True)
    assert out.read_bytes() == store.public.read("good") == data
    assert not list(tmp_path.rglob("*.tmp"))


@pytest.mark.parametrize(
    ("codec", "name", "suffix", "media_type"),
    [
        ("pandas", "", ".parquet", "application/vnd.apache.parquet"),
        ("json", "", ".json", "application/json"),
        ("directory", "a.b", ".tar", "application/x-tar"),
        ("file", "v1.0.csv.gz", ".csv.gz", "application/gzip"),
        ("file", "v1.0.TIF", ".TIF", "image/tiff"),
        ("file", "a.b?c", "", "application/octet-stream"),
    ],
)
def test_suffix_and_media_type_follow_the_content(local, codec, name, suffix, media_type):
    artifact = Artifact("", 0, codec, name)
    assert (local.suffix(artifact), local.media_type(artifact)) == (suffix, media_type)


@pytest.mark.parametrize(("name", "safe"), [("../../x", "x"), ("..", "data"), ("a" * 300, "a" * 255)])
def test_a_name_from_a_source_stays_a_name(local, name, safe):
    with local.stage_stream([b""], name) as staged:
        assert staged.load().name == safe


def test_a_large_file_passes_through_in_little_memory(store_url, tmp_path):
    with (tmp_path / "large").open("wb") as file:
        file.truncate(200 << 20)
    script = """
import re
def peak():
    return int(re.search(r"VmHWM:\\s+(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]) >> 10
store.private.exists("warm")
before = peak()
with store.stage(pathlib.Path(sys.argv[3])) as staged:
    store.keep(staged)
print(store.load(staged.artifact).stat().st_size >> 20, peak() - before)
store.erase(staged.artifact.checksum)
"""
    size, added = map(int, run(script, store_url, tmp_path / "scratch", tmp_path / "large").split())
    assert size == 200
    assert added < 100


def test_plain_data_imports_no_heavy_library(tmp_path):
    script = """
import kfm_dagster.store.compare, kfm_dagster.store.tables
store.stage({1: (2,)}).load()
print(sorted({"pandas", "numpy", "pyarrow", "polars", "boto3"} & set(sys.modules)))
"""
    assert run(script, tmp_path, tmp_path) == "[]\n"


def test_the_hash_seed_leaves_the_checksum_alone(tmp_path, monkeypatch):
    found = set()
    for seed in "12":
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        found.add(run("print(store.stage([set('abcdefgh')]).artifact.checksum)", tmp_path, tmp_path))
    assert len(found) == 1
