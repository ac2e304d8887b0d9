"""One body with several outputs: they are published, held, approved and rolled back together."""

import random
from pathlib import Path

import dagster as dg
import pytest

import kfm_dagster as kfm
from kfm_dagster.engine import lifecycle
from kfm_dagster.engine.definition import Definition
from kfm_dagster.engine.maintenance.verify import verify
from kfm_dagster.engine.work import Produced, Work
from kfm_dagster.model.errors import NotPublished, UsageError
from tests.cli.shell import define, name, outcomes, run
from tests.lab import Lab
from tests.proof.pipeline import killed_at
from tests.proof.test_crashes import AFTER_COMMIT, BEFORE_COMMIT

SPLIT = """
def small(value):
    return kfm.Verdict(value < 100, "too large", "reject" if value > 1000 else "hold")

PUBLIC = kfm.Governance(care_label="public", license="CC0-1.0", steward="Data office")

@kfm.multi_asset(
    source=kfm.Source("in.txt"),
    outs={"left": dg.AssetOut(description="The first."), "right": dg.AssetOut(description="The second.")},
    gates={"left": [small]},
    governance={"right": PUBLIC},
)
def split(step: kfm.Step) -> tuple[int, int]:
    with open("bodies.log", "a") as log:
        log.write("x")
    left, right = map(int, step.source.read_text().split())
    return left, right

@kfm.asset
def both(left, right):
    return [left, right]
"""


@pytest.fixture
def split(lab):
    define(SPLIT)

    def deliver(text, code=0):
        lab.write("in.txt", text)
        return outcomes("materialize", code=code)

    return deliver


def heads(lab, *names):
    return [lab.io.load(each) for each in names or ("left", "right")]


def planned():
    return {name(each): (each["action"], each["blocked_by"]) for each in run("plan --json")["slots"]}


def bodies():
    return len(Path("bodies.log").read_text())


def test_each_output_has_its_own_outcome_and_the_body_runs_once_for_a_change(lab, split):
    assert split("1 2") == dict.fromkeys(["left", "right", "both"], "published")
    assert set(split("1 2").values()) == {"duplicate"}
    assert split("1 3") == {"left": "unchanged", "right": "published", "both": "published"}
    assert split("1 2") == {"left": "unchanged", "right": "reused", "both": "reused"}
    assert (bodies(), heads(lab)) == (2, [1, 2])
    assert outcomes("replay left")["left"] == "replayed"
    assert bodies() == 3
    run("verify")


def test_a_rejection_of_one_keeps_both_heads_and_the_other_stays_public(lab, split):
    split("1 2")
    for right in (2, 3):
        ended = split(f"2000 {right}", code=1)
        assert (ended["left"], ended["right"], heads(lab)) == ("rejected", "rejected", [1, 2])
        assert planned()["right"][1] == "rejection"
        assert len(lab.public()) == 1
    assert "made with left" in lab.journal("right")[-1].reason


@pytest.mark.parametrize("answered", ["left", "right"])
def test_an_approval_of_either_publishes_both(lab, split, answered):
    split("1 2")
    ended = split("200 3", code=1)
    assert (ended["left"], ended["right"], heads(lab)) == ("held", "held", [1, 2])
    assert planned()["left"][1] == planned()["right"][1] == "hold"
    run(f"approve {answered} --reason fine --yes")
    assert (heads(lab), planned()["right"], bodies()) == ([200, 3], ("current", None), 2)


def test_turning_a_set_down_does_not_turn_its_parts_down(lab, split):
    split("1 2")
    split("200 3", code=1)
    run("reject right --reason no")
    assert lab.state("left").undecided is lab.state("right").undecided is None
    assert split("200 3", code=1)["right"] == "rejected"
    assert split("200 4", code=1)["left"] == "held"
    assert split("5 3")["right"] == "published"


@pytest.mark.parametrize("named", ["left", "right"])
def test_a_rollback_takes_all_back_and_bars_them_only_as_a_set(lab, split, named):
    for each in ("1 2", "3 4", "3 5"):
        split(each)
    run(f"rollback {named} --reason bad --downstream")
    assert heads(lab, "left", "right", "both") == [3, 4, [3, 4]]
    assert split("3 5") == {"left": "revoked", "right": "revoked", "both": "duplicate"}
    run(f"rollback {named} --reason bad")
    assert heads(lab) == [1, 2]
    assert split("6 5")["right"] == "published"
    assert heads(lab) == [6, 5]
    run("verify")


def test_outputs_of_a_body_that_is_not_deterministic_always_come_from_one_run(lab):
    @kfm.multi_asset(outs={"train": dg.AssetOut(), "test": dg.AssetOut()}, volatile=False)
    def shuffled():
        number = random.SystemRandom().random()
        return number, number

    define("")
    lab.run(shuffled)
    from kfm_dagster.engine.admin import decisions
    from kfm_dagster.model.records import Slot

    decisions.invalidate(lab.engine, [Slot("train")], decisions.Asked("a test", "again"))
    assert lab.run(shuffled).outcomes == {"train": "published", "test": "published"}
    assert lab.io.load("train") == lab.io.load("test")
    assert set(lab.run(shuffled).outcomes.values()) == {"duplicate"}


def test_specs_ranges_checks_and_metadata_work_as_in_dagster(lab):
    days = dg.StaticPartitionsDefinition(["a", "b"])
    number = kfm.asset(name="number", partitions_def=days, volatile=False)(lambda: 1)

    @kfm.multi_asset(
        specs=[
            dg.AssetSpec(["geo", "first"], deps=["number"], partitions_def=days, group_name="geo"),
            dg.AssetSpec("second", deps=[["geo", "first"]], partitions_def=days),
        ],
        check_specs=[dg.AssetCheckSpec("odd", asset="second", blocking=True)],
        can_subset=True,
    )
    def made(context, number):
        context.add_asset_metadata({"note": "hello"}, asset_key="second")
        yield dg.MaterializeResult(
            asset_key="second", value=number, check_results=[dg.AssetCheckResult(passed=True)]
        )
        yield dg.MaterializeResult(asset_key=["geo", "first"], value=context.partition_key)

    assert set(lab.run(number, made, span=("a", "b")).outcomes.values()) == {"published"}
    ran = lab.run(number, made, partition="b")
    assert ran.outcomes == dict.fromkeys(["number[b]", "geo/first[b]", "second[b]"], "duplicate")
    assert (lab.io.load("geo/first", "b"), ran.metadata("second")["note"]) == ("b", "hello")
    assert ran.checks["odd"].passed


def test_an_output_inherits_the_label_of_one_that_it_is_built_on(lab):
    about = {"license": "CC0-1.0", "steward": "Data office"}

    @kfm.multi_asset(
        outs={"count": dg.AssetOut(description="How many."), "sites": dg.AssetOut(description="Where.")},
        internal_asset_deps={"count": {dg.AssetKey("sites")}, "sites": set()},
        governance={
            "sites": kfm.Governance(care_label="sensitive", **about),
            "count": kfm.Governance(care_label="public", **about),
        },
    )
    def survey():
        return 1, ["here"]

    assert lab.run(survey, ok=False).outcomes == {"count": "held", "sites": "held"}
    assert lab.public() == []


@pytest.mark.parametrize(
    ("returned", "said"), [((1,), "gave none for b"), ((1, 2, 3), "extra output"), (5, "gave none for b")]
)
def test_a_missing_or_extra_output_publishes_nothing(lab, returned, said):
    pair = kfm.multi_asset(name="pair", outs={"a": dg.AssetOut(), "b": dg.AssetOut()})(lambda: returned)
    assert said in lab.run(pair, ok=False).error
    assert lab.state("a").head is None


def test_an_optional_output_that_is_left_out_stops_no_other(lab):
    @kfm.multi_asset(outs={"a": dg.AssetOut(), "b": dg.AssetOut(is_required=False)})
    def pair():
        yield dg.Output(1, "a")

    lab.run(pair)
    assert (lab.io.load("a"), lab.state("b").head, lab.state("b").running) == (1, None, None)


def test_a_mapping_must_name_outputs():
    outs = {"a": dg.AssetOut(), "b": dg.AssetOut()}
    with pytest.raises(UsageError, match="'c', which is no output"):
        kfm.multi_asset(name="pair", outs=outs, gates={"c": []})(lambda: (1, 2))
    with pytest.raises(UsageError, match="mapping by output name"):
        kfm.multi_asset(name="pair", outs=outs, gates=[bool])(lambda: (1, 2))


def run_pair(folder, ledger_url):
    def body(step, *_):
        number = int(step.source.read_text())
        return Produced(value=None, outputs={"a": Produced(value=number), "b": Produced(value=-number)})

    public = kfm.Governance(care_label="public", license="CC0-1.0", steward="Data office")
    source = kfm.Source(str(folder / "in.txt"))
    first, second = (
        Work(
            definition=Definition(dataset=each, source=source, governance=public, description="A number."),
            body=body,
        )
        for each in "ab"
    )
    work = Work(definition=first.definition, body=body, others=[second])
    return lifecycle.run(kfm_engine(folder, ledger_url), [work])


def kfm_engine(folder, ledger_url):
    from kfm_dagster.engine.core import Engine

    return Engine(home=folder / "home", ledger_url=ledger_url)


def test_a_kill_at_any_failpoint_leaves_all_outputs_or_none(tmp_path, ledger_url):
    lab, before = Lab(tmp_path, ledger_url=ledger_url), [*BEFORE_COMMIT, "outputs.one_written"]
    lab.write("in.txt", "1")
    killed_at("outputs.one_written", run_pair, tmp_path, ledger_url)
    with pytest.raises(NotPublished):
        lab.io.load("a")
    run_pair(tmp_path, ledger_url)
    for number, point in enumerate(before + AFTER_COMMIT, start=2):
        lab.write("in.txt", str(number))
        killed_at(point, run_pair, tmp_path, ledger_url)
        kept = number - (point in before)
        assert heads(lab, "a", "b") == [kept, -kept], point
        assert all(each.attempt.outcome.ok for each in run_pair(tmp_path, ledger_url))
        assert heads(lab, "a", "b") == [number, -number], point
    assert verify(lab.engine) == []


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_value_counts_as_it_was_when_it_was_yielded(lab, asynchronous):
    def steps(step: kfm.Step):
        table, path = {"town": "Abilene"}, step.scratch / "a.txt"
        path.write_text("first")
        yield dg.Output(table, "open")
        yield dg.Output(path, "file")
        table["secret"] = 1
        path.write_text("second")
        yield dg.Output(table, "closed")

    async def later(step: kfm.Step):
        for each in steps(step):
            yield each

    outs = {each: dg.AssetOut() for each in ("open", "file", "closed")}
    lab.run(kfm.multi_asset(outs=outs)(later if asynchronous else steps))
    assert (lab.io.load("open"), lab.io.load("file").read_text()) == ({"town": "Abilene"}, "first")


def test_another_order_of_the_outputs_is_a_change(lab):
    for names in ("ba", "ab"):
        outs = {each: dg.AssetOut() for each in names}
        lab.run(kfm.multi_asset(name="pair", outs=outs, volatile=False)(lambda: (1, 2)))
    assert heads(lab, "a", "b") == [1, 2]


def test_a_run_that_selects_one_output_makes_all(lab):
    outs, after = {"a": dg.AssetOut(), "b": dg.AssetOut()}, {"a": set(), "b": {dg.AssetKey("a")}}
    pair = kfm.multi_asset(
        name="pair", outs=outs, internal_asset_deps=after, can_subset=True, volatile=False
    )(lambda: (1, 2))
    assert lab.run(pair, selection=["b"]).outcomes == {"a": "published", "b": "published"}
    assert lab.instance.get_latest_materialization_event(dg.AssetKey("a"))
    assert set(lab.run(pair).outcomes.values()) == {"duplicate"}


def test_an_output_that_was_left_out_is_not_replayed_and_goes_back_to_what_stood(lab):
    define("""
    outs = {"bad": dg.AssetOut(is_required=False), "good": dg.AssetOut()}

    @kfm.multi_asset(source=kfm.Source("in.txt"), outs=outs)
    def rows(step: kfm.Step):
        yield dg.Output(number := int(step.source.read_text()), "good")
        if number % 2:
            yield dg.Output(-number, "bad")
    """)
    for number in "123":
        lab.write("in.txt", number)
        run("materialize")
    run("rollback good --reason bad")
    assert heads(lab, "good", "bad") == [2, -1]
    assert outcomes("replay good") == {"good": "replayed", "bad": "duplicate"}
