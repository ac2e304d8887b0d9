import stat
from pathlib import Path

import duckdb
import pytest

from kfm_dagster.model import failpoints
from tests.cli.shell import PIPELINE, define, deliver, run

CHECKOUT = "checkout counts raw --output out"


@pytest.fixture
def project(lab):
    define(PIPELINE)
    deliver("2020_1", 2)
    deliver("2021_1", 3)
    run("materialize")
    return lab


def table(name):
    query = f"select partition, sum(n) from read_parquet('out/{name}/*/*.parquet') group by 1"
    return dict(duckdb.connect().sql(query).fetchall())


def files():
    return {str(each): each.stat().st_ino for each in Path("out").rglob("data*")}


def is_open(path):
    """Whether other users have any right to it."""
    return bool(stat.S_IMODE(Path("out", path).stat().st_mode) & 0o077)


def test_duckdb_reads_one_table_and_a_repeat_changes_only_what_moved(project):
    said = run(f"checkout total {CHECKOUT.removeprefix('checkout ')}")
    assert "5 files written" in said
    assert "raw is not public" in said
    assert "counts is not" not in said
    assert (table("counts"), Path("out/total/data.json").read_text()) == ({2020: 3, 2021: 4}, "7")
    assert all(map(is_open, ["counts", "counts/partition=2020", "counts/partition=2020/data.parquet"]))
    assert not any(map(is_open, ["raw", "raw/partition=2020/data.parquet", ".kfm-checkout.json"]))

    before, own = files(), project.write("out/counts/partition=2021/notes.txt", "mine")
    deliver("2021_2", 9)
    run("materialize")
    written = [each["path"] for each in run(f"{CHECKOUT} --json")["files"] if each["written"]]
    assert written == [f"out/{name}/partition=2021/data.parquet" for name in ("counts", "raw")]
    assert {path for path, inode in files().items() if before[path] != inode} == set(written)
    assert (table("counts"), own.read_text()) == ({2020: 3, 2021: 10}, "mine")

    project.write("out/counts/partition=2020/data.parquet", "edited")
    assert "1 file written" in run(CHECKOUT)
    run("checkout total --output out")
    run("rollback raw --partition 2021 --downstream --reason bad")
    assert "1 removed" in run(CHECKOUT), "The total that was rolled back goes too."
    assert table("counts") == {2020: 3, 2021: 4}


def test_a_takedown_and_a_purge_name_the_folder_and_any_repeat_follows_them(project):
    run(CHECKOUT)
    assert f"the checkout in {Path('out').resolve()}" in run("takedown raw --partition 2020 --reason r --yes")
    run("checkout total --output out")
    assert not is_open("counts/partition=2020/data.parquet")
    assert is_open("counts/partition=2021/data.parquet")

    assert "the checkout in" in run("purge raw --partition 2021 --downstream --reason r --yes")
    run("checkout raw --output out")
    assert sorted(files()) == [f"out/{name}/partition=2020/data.parquet" for name in ("counts", "raw")]
    assert not Path("out/raw/partition=2021").exists()


def test_a_stricter_label_closes_the_files_before_any_run_has_applied_it(project):
    run(CHECKOUT)
    label = 'governance=kfm.Governance(care_label="restricted"), partitions_def=years)'
    define(PIPELINE.replace("partitions_def=years)", label, 1))
    assert "counts is not public" in run(CHECKOUT)
    assert not any(map(is_open, ["counts", "counts/partition=2020/data.parquet"]))


def test_no_older_file_stands_for_a_head_that_is_damaged_or_fails_its_gates(project):
    run(CHECKOUT)
    deliver("2021_2", 9)
    run("materialize")
    head = project.state("raw", "2021").artifact
    project.engine.store.private.delete(project.engine.store.key(head.checksum))
    assert "Left out raw[2021]: its bytes are missing" in run("checkout raw --output out", code=1)
    assert table("raw") == {2020: 3}

    define(PIPELINE.replace("table.n > 0", "table.n > 1"))
    run("materialize", code=1)
    assert "fails today's gates" in run(CHECKOUT, code=1)
    assert not Path("out/counts").exists()


def test_a_killed_checkout_is_finished_by_the_next_and_a_foreign_file_is_never_replaced(project, monkeypatch):
    def die(point):
        raise SystemError(point)

    with monkeypatch.context() as patch:
        patch.setattr(failpoints, "observers", [die])
        with pytest.raises(SystemError):
            run(CHECKOUT)
    run(CHECKOUT)
    assert table("counts") == table("raw") == {2020: 3, 2021: 4}

    own = project.write("out/total/data.json", "mine")
    assert "in the way of total" in run("checkout total --output out", code=2)
    assert own.read_text() == "mine"
    assert "lies in the store" in run("checkout raw --output home/store/public/x", code=2)


def test_any_partition_key_stays_in_the_folder_and_comes_back_in_duckdb(lab):
    keys = ["../a b", "..", "KS", "ks", "NULL", "50%=é*?", "x" * 300]
    define(f"""
        keys = dg.DynamicPartitionsDefinition(name="keys")

        @kfm.asset(key_prefix="raw", partitions_def=keys)
        def odd(step: kfm.Step):
            return pd.DataFrame({{"n": [{keys}.index(step.partition)]}})

        @kfm.asset
        def chart():
            Path("chart").mkdir(exist_ok=True)
            Path("chart/index.html").write_text("a")
            return Path("chart")
    """)
    run("materialize chart")
    exec(Path("definitions.py").read_text(), names := {})
    lab.instance.add_dynamic_partitions("keys", keys)
    lab.run(names["odd"], span=(keys[0], keys[-1]))
    run("checkout raw/odd chart --output out")
    assert "0 files written" in run("checkout raw/odd chart --output out")
    found = sorted(table("raw.odd"), key=table("raw.odd").get)
    assert (found[:-1], found[-1][:100]) == (keys[:-1], "x" * 100)
    assert len({path.lower() for path in files()}) == len(keys) + 1
    assert Path("out/chart/data/index.html").read_text() == "a"
