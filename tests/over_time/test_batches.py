"""No batch is lost on its way to an incremental asset."""

from tests.cli.shell import define, outcomes, run
from tests.over_time.test_incremental import CHAIN, deliver

REVISED = CHAIN.replace("batch.txt", "in/{revision}.txt")


def arrive(lab, first, batches):
    for revision, text in enumerate(batches, first):
        lab.write(f"in/{revision}.txt", text)


def test_revisions_that_arrive_together_all_pass_through_the_assets_before_it(lab):
    define(REVISED)
    arrive(lab, 1, "ab")
    assert "yet to add" not in run("materialize")
    arrive(lab, 3, "cdb")
    run("materialize")
    assert lab.io.load("log") == list("ABCDB")
    assert set(outcomes("materialize").values()) == {"duplicate"}
    arrive(lab, 6, "x")
    run("materialize")
    run("rollback batch --downstream --reason bad")
    arrive(lab, 7, "ef")
    run("materialize")
    assert lab.io.load("log") == list("ABCDBEF")


def test_a_batch_that_comes_again_is_merged_once_each_time(lab):
    define(REVISED)
    expected = ""
    for batches in ("abc", "ab", "aba", "c"):
        arrive(lab, len(expected) + 1, batches)
        expected += batches.upper()
        run("materialize")
        assert lab.io.load("log") == list(expected)
    run("plan --check")


def test_a_rejected_revision_is_merged_once_its_file_is_corrected(lab):
    define("""
    @kfm.asset(source=kfm.Source("in/{revision}.txt"), gates=[lambda log: log[-1].isalpha()])
    def log(step: kfm.Step):
        return [*(step.previous or []), step.source.read_text()]
    """)
    arrive(lab, 1, "a!c?-f")
    run("materialize", code=1)
    arrive(lab, 2, "b")
    # Each bad batch fails one run, and is left out if the next finds it the same.
    for code in (1, 1, 0):
        run("materialize", code=code)
    assert lab.io.load("log") == list("abcf")


def test_a_rejected_version_is_merged_once_the_code_is_corrected(lab, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    define(CHAIN)
    deliver(lab, "a!c", "batch tidy")
    run("materialize", code=1)
    define(CHAIN.replace("[]), tidy]", "[]), tidy.replace('!', 'B')]"))
    run("materialize")
    assert lab.io.load("log") == list("ABC")


def test_a_new_table_leaves_out_what_was_taken_down_or_removed_before(lab):
    define(CHAIN)
    deliver(lab, "abc", "batch tidy")
    run("gc --keep-versions 1 --older-than 0 --yes")
    run("takedown batch --earlier --reason consent --yes")
    deliver(lab, "d")
    assert lab.io.load("log") == list("CD")
