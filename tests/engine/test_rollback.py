from itertools import count

import dagster as dg
import pytest

import kfm_dagster as kfm
from kfm_dagster.engine.admin import approvals, decisions
from kfm_dagster.engine.admin.rollback import rollback
from kfm_dagster.model import clock
from kfm_dagster.model.errors import Refused
from kfm_dagster.model.records import Slot
from kfm_dagster.plugin.graph import Graph
from tests.engine.test_gating import ASKED, below, decide, double, number


@kfm.asset
def sign(n):
    return n > 0


@dg.asset
def total(n, double):
    return n + double


ASSETS = (number(), double, sign, total)


def publish(lab, *values, assets=ASSETS):
    for value in values:
        lab.write("n.txt", str(value))
        run = lab.run(*assets)
    return run


def back(lab, dataset="n", *, to=None, run=None, downstream=False, assets=ASSETS, **options):
    graph = Graph.of_assets(list(assets))
    declared = {each.key.to_user_string(): graph.definition(each.key) for each in assets}
    slot = None if run else Slot(dataset)
    return rollback(
        lab.engine, declared.get, ASKED, slot=slot, to=to, run_id=run, downstream=downstream, **options
    )


def heads(lab):
    return [lab.io.load(name) if lab.state(name).head else None for name in ("n", "double", "sign", "total")]


def test_the_next_run_does_not_undo_a_rollback_and_a_newer_source_publishes(each_lab):
    publish(each_lab, 1, 2)
    back(each_lab)
    run = each_lab.run(*ASSETS)
    assert run.outcomes == {"n": "revoked", "double": "reused", "sign": "unchanged", "total": "published"}
    assert [each.slot.dataset for each in run.attempts if each.body_ran] == ["total"]
    assert run.metadata("n")["kfm/checksum"] == each_lab.state("n").artifact.checksum
    assert heads(each_lab) == [1, 2, True, 3]
    publish(each_lab, 3)
    assert heads(each_lab) == [3, 6, True, 9]


def test_revoked_bytes_under_a_new_key_run_the_body_once(lab):
    publish(lab, 1, 2)
    back(lab)
    runs = [lab.run(number(code_version="new")).attempts[0] for _ in range(2)]
    assert [(each.outcome, each.body_ran) for each in runs] == [("revoked", True), ("revoked", False)]


@pytest.mark.parametrize("pattern", ["n_{revision}.txt", "n_1.txt"], ids=["new revisions", "one file"])
def test_barred_bytes_from_new_inputs_are_held_each_time_and_an_approval_publishes_them(each_lab, pattern):
    lab, revisions = each_lab, count(1)

    @kfm.asset(source=kfm.Source(pattern))
    def n(step: kfm.Step):
        return int(step.source.read_text())

    def deliver(value, ok=True):
        lab.write(pattern.format(revision=next(revisions)), str(value))
        return lab.run(n, ok=ok).outcomes["n"]

    deliver(3)
    deliver(0)
    for good in (7, 8):
        back(lab, assets=[n])
        assert lab.run(n).outcomes == {"n": "revoked"}
        assert (deliver(good), deliver(0, ok=False), lab.io.load("n")) == ("published", "held", good)
        decide(approvals.approve, lab, n)
        assert (lab.io.load("n"), lab.run(n).outcomes) == (0, {"n": "duplicate"})


def test_downstream_goes_back_and_forward_with_its_input(each_lab):
    publish(each_lab, 1, 2)
    back(each_lab, downstream=True)
    assert heads(each_lab) == [1, 2, True, 3]
    assert each_lab.state("sign").revoked == ()
    assert each_lab.run(*ASSETS).outcomes["double"] == "duplicate"
    back(each_lab, to=2, downstream=True)
    assert heads(each_lab) == [2, 4, True, 6]
    assert each_lab.run(*ASSETS).outcomes["n"] == "duplicate"


def test_a_second_rollback_goes_further_back_and_the_last_leaves_no_head(lab):
    publish(lab, 1, 2, 3)
    found = []
    for _ in range(3):
        back(lab)
        found.append(heads(lab)[0])
    assert found == [2, 1, None]
    assert len(lab.events("artifact_withdrawn")) == 1
    assert lab.run(*ASSETS).outcomes == {"n": "revoked"}


def test_a_run_is_taken_back_except_where_it_was_overtaken(lab):
    publish(lab, 1)
    run = publish(lab, 2).result.run_id
    publish(lab, 3, assets=[number()])
    assert back(lab, run=run).left == [Slot("n")]
    assert heads(lab) == [3, 2, True, 3]


def test_a_dry_run_changes_nothing(lab):
    publish(lab, 1, 2)
    back(lab, downstream=True, dry_run=True)
    assert heads(lab) == [2, 4, True, 6]


def test_a_version_that_fails_todays_gates_does_not_come_back(lab):
    publish(lab, 9, 2)
    with pytest.raises(Refused, match="fails today's gates"):
        back(lab, assets=[number(below(5))])
    assert lab.io.load("n") == 2


def test_a_hook_that_fails_stops_the_whole_rollback(each_lab):
    def hook(connection, publication):
        raise RuntimeError("no")

    publish(each_lab, 1, 2)
    last = kfm.asset(name="total", on_publish=hook)(lambda: 0)
    with pytest.raises(RuntimeError):
        back(each_lab, downstream=True, assets=(*ASSETS[:3], last))
    assert heads(each_lab) == [2, 4, True, 6]


def test_the_hook_and_the_public_copies_follow_even_under_a_freeze(lab):
    seen = []
    governance = kfm.Governance(care_label="public", license="MIT", steward="Data office")
    asset = number(governance=governance, description="N.", on_publish=lambda _, new: seen.append(new.load()))
    publish(lab, 1, assets=[asset])
    first = lab.public()
    publish(lab, 2, assets=[asset])
    decisions.freeze(lab.engine, None, ASKED)
    back(lab, assets=[asset])
    assert lab.public() == first
    back(lab, assets=[asset])
    assert (lab.public(), seen) == ([], [1, 2, 1, None])


def test_earlier_versions_load_by_number_and_by_time(each_lab):
    publish(each_lab, 1)
    then = clock.now()
    publish(each_lab, 2)
    assert [each_lab.io.load("n", **which) for which in ({}, {"sequence": 1}, {"as_of": then})] == [2, 1, 1]
    for which in ({"sequence": 3}, {"as_of": then.replace(year=2000)}, {"as_of": then.replace(tzinfo=None)}):
        with pytest.raises(kfm.KfmError):
            each_lab.io.load("n", **which)


def test_good_input_may_give_again_the_bytes_that_went_with_bad_input(lab):
    publish(lab, -1, 2)
    back(lab, downstream=True)
    assert publish(lab, 3).outcomes["sign"] == "published"
    assert lab.io.load("sign") is True


def test_after_a_rollback_the_head_is_still_audited_and_missed(lab):
    publish(lab, 9, 2)
    back(lab)
    assert not lab.run(number(below(5)), ok=False).checks["small"].passed
    assert lab.run(number()).outcomes == {"n": "revoked"}
    lab.engine.store.erase(lab.state("n").artifact.checksum)
    assert "missing or damaged" in lab.run(number(), ok=False).error


def test_a_held_result_from_input_that_was_rolled_back_cannot_be_approved(lab):
    held = kfm.asset(name="held", gates=[below(2, action="hold")])(lambda n: n)
    publish(lab, 1, assets=[number(), held])
    lab.write("n.txt", "2")
    lab.run(number(), held, ok=False)
    back(lab)
    with pytest.raises(Refused, match="has been rolled back"):
        decide(approvals.approve, lab, held, upstream=[number()])


def labelled(label):
    return {
        "governance": kfm.Governance(care_label=label, license="MIT", steward="Data office"),
        "description": "N.",
    }


def test_bytes_that_were_restricted_do_not_come_back_in_public_unasked(lab):
    public = number(**labelled("public"))
    publish(lab, 1, assets=[number(**labelled("restricted"))])
    publish(lab, 2, assets=[public])
    back(lab, assets=[public])
    assert lab.run(public, ok=False).outcomes == {"n": "held"}
    assert (lab.io.load("n"), lab.public()) == (1, [])
    decide(approvals.approve, lab, public)
    assert (lab.run(public).outcomes, len(lab.public())) == ({"n": "revoked"}, 1)


def test_a_rollback_heeds_what_is_declared_upstream_today(lab):
    shown = kfm.asset(name="shown", **labelled("public"))(lambda n: n)
    publish(lab, 1, 2, assets=[number(), shown])
    back(lab, "shown", assets=[number(**labelled("restricted")), shown])
    assert (lab.io.load("shown"), lab.public()) == (1, [])
