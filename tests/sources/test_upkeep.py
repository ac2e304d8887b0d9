"""Every file of a glob or a mapping is known to the commands that keep, check, trace and erase bytes."""

import shutil
from pathlib import Path

import pytest
from blake3 import blake3

from tests.cli.shell import outcomes, run
from tests.protection.chain import public, write

YES = "--reason test --yes"
DEFINITIONS = """
open_to_all = kfm.Governance(care_label="public", license="CC0-1.0", steward="Data office")

@kfm.asset(source={"points": kfm.Files("in/*.csv"), "codes": kfm.Source("codes.txt")}, governance=open_to_all)
def sites(step: kfm.Step):
    "Sites."
    tables = map(pd.read_csv, sorted(step.sources["points"].iterdir()))
    return pd.concat(tables, ignore_index=True).assign(code=step.sources["codes"].read_text())

@kfm.asset(source=kfm.Source("codes.txt"))
def unrelated(step: kfm.Step):
    return len(step.source.read_text())
"""


@pytest.fixture(autouse=True)
def first_version(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(DEFINITIONS)
    Path("in").mkdir()
    Path("codes.txt").write_text("codes")
    deliver(a=38.1, b=38.2)


def table(latitude):
    return f"latitude,longitude\n{latitude},-98.5\n"


def deliver(code=0, **latitudes):
    shutil.rmtree("in")
    Path("in").mkdir()
    for name, latitude in latitudes.items():
        Path(f"in/{name}.csv").write_text(table(latitude))
    return outcomes("materialize", code=code)


def digits(text):
    return blake3(text.encode()).hexdigest()


def snapshot(text):
    return next(Path("home/store").rglob(f"artifacts/*/{digits(text)}"), None)


def anywhere(text):
    return any(text.encode() in each.read_bytes() for each in Path("home").rglob("*") if each.is_file())


def test_gc_keeps_the_files_of_kept_versions_and_verify_misses_each():
    deliver(b=38.2, c=38.3)
    deliver(c=38.3, d=38.4)
    run("gc --older-than 0 --yes")
    assert snapshot(table(38.1))
    run("gc --older-than 0 --keep-versions 1 --yes")
    assert [bool(snapshot(table(each))) for each in (38.1, 38.2, 38.3, 38.4)] == [False, True, True, True]
    run("verify --deep")
    snapshot(table(38.4)).unlink()
    assert digits(table(38.4)) in run("verify", code=1)


def test_after_a_restore_and_without_the_originals_a_replay_and_lineage_have_every_file():
    for path in Path("home").glob("ledger.db*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    run("restore")
    assert set(outcomes("materialize").values()) == {"duplicate"}
    shutil.rmtree("in")
    Path("codes.txt").unlink()
    run("gc --older-than 0 --keep-versions 1 --yes")
    run("replay sites")
    traced = str(run("lineage sites --json"))
    for name, text in [("in/a.csv", table(38.1)), ("in/b.csv", table(38.2)), ("codes.txt", "codes")]:
        assert name in traced
        assert digits(text) in traced


def test_a_rollback_holds_until_the_files_give_something_new():
    deliver(a=38.1)
    run("rollback sites --reason test")
    assert outcomes("materialize")["sites"] == "revoked"
    assert deliver(a=38.1, c=38.3)["sites"] == "published"


@pytest.mark.parametrize("command", ["purge sites", "takedown sites --erase"])
def test_erasing_takes_every_file_but_one_that_an_unrelated_dataset_reads(command):
    done = run(f"{command} {YES} --json")
    assert done["kept"] == {f"blake3:{digits('codes')}": [{"dataset": "unrelated", "partition": ""}]}
    assert (anywhere(table(38.1)), anywhere(table(38.2)), public()) == (False, False, {})
    assert outcomes("materialize", code=1)["unrelated"] == "duplicate"
    assert not anywhere(table(38.1))
    run("verify --deep")


def test_files_that_two_datasets_read_go_with_the_last_of_them():
    write(
        DEFINITIONS.replace("def sites", "def tally").replace(
            "return pd.concat", "return len(list(tables)), 1  #"
        )
    )
    run("materialize")
    assert f"blake3:{digits(table(38.1))}" in run(f"takedown tally --erase {YES} --json")["kept"]
    run(f"takedown sites --erase {YES}")
    assert (anywhere(table(38.1)), anywhere(table(38.2))) == (False, False)


def test_a_former_name_of_the_dataset_keeps_no_file():
    write(DEFINITIONS.replace("def sites", "def places"))
    run("materialize")
    run(f"takedown places --erase {YES}")
    assert (anywhere(table(38.1)), anywhere(table(38.2))) == (False, False)


def test_a_purged_file_is_named_when_it_comes_back_under_another_name():
    deliver(a=38.1)
    run(f"purge sites --checksum {digits(table(38.2))} --downstream {YES}")
    assert public() == {"sites": [[38.1]]}
    Path("in/c.csv").write_text(table(38.2))
    assert run("plan sites --json")["slots"][0]["blocked_by"] == "purge"
    assert "in/c.csv holds purged bytes" in run("materialize sites", code=1)
    assert not anywhere(table(38.2))


def test_a_file_of_earlier_versions_keeps_down_whatever_is_built_from_it_again():
    deliver(a=38.1)
    run(f"takedown sites --earlier {YES}")
    deliver(a=38.1, c=38.3)
    assert public() == {"sites": [[38.1], [38.1, 38.3]]}
    deliver(c=38.3, renamed=38.2)
    assert public() == {}


def test_erasing_earlier_versions_leaves_the_files_that_the_head_has_too():
    deliver(a=38.1)
    run(f"takedown sites --earlier --erase {YES}")
    assert (bool(snapshot(table(38.1))), anywhere(table(38.2))) == (True, False)
    run("replay sites")
    run("verify --deep")
