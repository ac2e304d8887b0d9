"""No batch is lost on its way to an incremental asset."""

import json
import re

from tests.cli.shell import define, outcomes, run
from tests.over_time.test_incremental import APPENDS

CHAIN = """
@kfm.asset(source=kfm.Source("batch.txt"))
def batch(step: kfm.Step):
    return step.source.read_text()

@kfm.asset
def tidy(batch):
    return batch.upper()

@kfm.asset(gates=[lambda log: "!" not in log])
def log(step: kfm.Step, tidy):
    return [*(step.previous or []), tidy]
"""


def deliver(lab, batches, names=""):
    for each in batches:
        lab.write("batch.txt", each)
        run(f"materialize {names}")


def test_a_reader_that_fell_behind_is_given_each_version_in_turn(lab):
    define(CHAIN)
    deliver(lab, "a")
    deliver(lab, "bab!c", "batch tidy")
    assert outcomes("materialize log", code=1) == {"log": "rejected"}
    assert outcomes("materialize log") == {"log": "published"}
    assert (lab.io.load("log"), outcomes("materialize log")) == (list("ABABC"), {"log": "duplicate"})


def test_a_rollback_of_what_was_merged_needs_downstream(lab):
    define(CHAIN)
    deliver(lab, "ab")
    assert "merged into log" in run("rollback batch --reason bad", code=1)
    run("rollback batch --reason bad --downstream")
    deliver(lab, "bc")
    deliver(lab, "d", "batch tidy")
    run("rollback tidy --to 1 --reason bad --downstream")
    assert lab.io.load("log") == ["A"]


def test_a_rollback_of_the_reader_leaves_out_only_what_it_had_been_given(lab):
    define(CHAIN)
    deliver(lab, "abc")
    deliver(lab, "def", "batch tidy")
    run("rollback log --to 1 --reason bad")
    run("materialize")
    assert lab.io.load("log") == list("ADEF")


def test_a_batch_that_gives_what_was_rolled_back_does_not_take_the_later_ones_with_it(lab):
    define(CHAIN)
    deliver(lab, "ab")
    deliver(lab, "abcd", "batch tidy")
    run("rollback log --reason bad")
    run("materialize")
    assert lab.io.load("log") == list("ACD")


def test_a_backlog_keeps_its_good_versions_through_a_rollback_and_gc(lab):
    define(CHAIN)
    deliver(lab, "a")
    deliver(lab, "bcx", "batch tidy")
    run("rollback batch --reason bad --downstream")
    deliver(lab, "de", "batch tidy")
    run("gc --keep-versions 1 --older-than 0 --yes")
    run("materialize")
    assert lab.io.load("log") == list("ABCDE")


def test_a_backlog_that_ends_where_it_began_is_planned_and_leaves_out_what_was_rejected(lab):
    define(CHAIN)
    deliver(lab, "a")
    deliver(lab, "bx", "batch tidy")
    define(CHAIN.replace("@kfm.asset\ndef tidy", '@kfm.asset(gates=[lambda text: text != "X"])\ndef tidy'))
    run("materialize tidy", code=1)
    deliver(lab, "a", "batch tidy")
    assert "version 2 of tidy" in " ".join(run("plan log --json")["slots"][0]["reasons"])
    run("materialize")
    run("plan --check")
    assert lab.io.load("log") == list("ABA")


def test_a_rollback_of_one_input_loses_no_batch_of_another(lab):
    define("""
    ref = kfm.asset(name="ref", volatile=False)(lambda: Path("ref.txt").read_text())
    batch = kfm.asset(name="batch", volatile=False)(lambda: Path("batch.txt").read_text())

    @kfm.multi_asset(outs={"alerts": dg.AssetOut(is_required=False), "log": dg.AssetOut()})
    def merged(step: kfm.Step, batch, ref):
        yield dg.Output({**(step.previous["log"] if step.previous else {}), batch: ref}, "log")
        if batch in "ad":
            yield dg.Output(batch, "alerts")
    """)
    lab.write("ref.txt", "good")
    deliver(lab, "ab")
    lab.write("ref.txt", "bad")
    deliver(lab, "bcd")
    run("rollback ref --reason bad --downstream")
    assert lab.io.load("log") == dict.fromkeys("ab", "good")
    deliver(lab, "efg", "batch")
    run("materialize")
    assert lab.io.load("log") == dict.fromkeys("abcdefg", "good")


REVISED = """
@kfm.asset(
    source={"batch": kfm.Source("in/batch_{revision}.txt"), "unit": kfm.Source("in/unit_{revision}.txt")},
    gates=[lambda log: not any("bad" in each for each in log)],
)
def log(step: kfm.Step):
    return [*(step.previous or []), step.sources["batch"].read_text() + step.sources["unit"].read_text()]

@kfm.asset(source=kfm.Source("in/batch_{revision}.txt"))
def latest(step: kfm.Step):
    return step.source.read_text()
"""


def test_each_revision_of_a_source_is_merged_however_many_came_between_runs(lab):
    def deliver(**batches):
        for revision, text in batches.items():
            lab.write(f"in/batch_{revision}.txt", text)

    define(REVISED)
    lab.write("in/unit_v5.txt", "!")
    deliver(v1="a", v2="b")
    run("materialize")
    deliver(v9="c", v10="d", v11="e")
    run("materialize")
    assert lab.io.load("log") == ["a!", "b!", "c!", "d!", "e!"]
    assert lab.state("latest").head.sequence == 2
    assert set(outcomes("materialize").values()) == {"duplicate"}

    # What was rolled back or rejected has had its turn.
    run("rollback log --to 3 --reason wrong")
    deliver(v12="f", v13="bad", v14="g", v15="h")
    run("materialize log", code=1)
    run("materialize log")
    assert lab.io.load("log") == ["a!", "b!", "c!", "f!", "g!", "h!"]
    assert outcomes("replay log") == {"log": "replayed"}


def test_a_revision_that_cannot_be_merged_stops_the_later_ones_until_it_is_withdrawn(lab):
    define(APPENDS.format(batch="int(step.source.read_text())").replace("batch.txt", "in/{revision}.txt"))
    for revision, text in enumerate(["1", "two", "3"]):
        lab.write(f"in/{revision}.txt", text)
    run("materialize", code=1)
    assert lab.io.load("log") == [1]
    [warned] = set(re.findall(r"revision 1 .* (events withdraw \S+)", json.dumps(run("plan log --json"))))
    run(f"{warned} --reason unreadable")
    run("materialize")
    assert lab.io.load("log") == [1, 3]


REVISED_CHAIN = CHAIN.replace("batch.txt", "in/{revision}.txt")


def arrive(lab, first, batches):
    for revision, text in enumerate(batches, first):
        lab.write(f"in/{revision}.txt", text)


def test_revisions_that_arrive_together_all_pass_through_the_assets_before_it(lab):
    define(REVISED_CHAIN)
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
    define(REVISED_CHAIN)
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
