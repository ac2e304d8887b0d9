"""Gates in the lifecycle: nothing is readable before it has passed."""

import dagster as dg
import pytest

import kfm_dagster as kfm
from kfm_dagster.engine.admin import approvals, decisions
from kfm_dagster.model.errors import Refused
from kfm_dagster.model.records import Slot
from kfm_dagster.plugin.graph import Graph

ASKED = decisions.Asked("the steward", "looked at it")


def below(limit, judged=None, action="reject"):
    judged = [] if judged is None else judged

    def small(value):
        judged.append(value)
        return kfm.Verdict(value < limit, f"must be below {limit}", action)

    return small


def number(*gates, **options):
    @kfm.asset(source=kfm.Source("n.txt"), gates=gates, **options)
    def n(step: kfm.Step):
        return int(step.source.read_text())

    return n


@kfm.asset
def double(n):
    return 2 * n


def decide(action, lab, asset, checksum=None, upstream=()):
    definition = Graph.of_assets([*upstream, asset]).definition(asset.key)
    return action(lab.engine, definition, Slot(definition.dataset), checksum, ASKED)


def test_a_rejected_result_is_never_read_and_does_not_use_up_its_key(each_lab):
    lab, gated = each_lab, number(below(10), retry_policy=dg.RetryPolicy(max_retries=2))
    lab.write("n.txt", "1")
    good = lab.run(gated, double).metadata("n")["kfm/checksum"]
    lab.write("n.txt", "50")
    run = lab.run(gated, double, ok=False)
    assert [each.outcome for each in run.attempts] == ["rejected"]
    assert "small: must be below 10" in run.error
    assert "kfm get n --rejected" in run.error
    rejected = lab.state("n").waiting.operation.artifact
    assert run.checks["small"].metadata["kfm/checksum"].value == rejected.checksum != good
    assert "candidate that was not published" in run.checks["small"].description
    assert lab.engine.load(rejected) == 50
    assert lab.run(gated, double, selection=[double]).outcomes == {"double": "duplicate"}
    assert lab.run(number(below(100))).outcomes == {"n": "published"}
    assert lab.state("n").waiting is None


def test_a_duplicate_reports_its_passes_and_a_changed_gate_audits_the_head(lab):
    judged = []
    lab.write("n.txt", "5")
    lab.run(number(below(10, judged)))
    assert lab.run(number(below(10, judged))).checks["small"].passed
    assert judged == [5]
    run = lab.run(number(below(3, judged)), ok=False)
    assert (judged, run.attempts[0].body_ran, lab.io.load("n")) == ([5, 5], False, 5)
    assert "fails today's gates" in run.error
    lab.run(number(below(3, judged)), ok=False)
    assert judged == [5, 5, 5]


def test_a_warning_does_not_block(lab):
    lab.write("n.txt", "5")
    check = lab.run(number(below(3, action="warn")), double).checks["small"]
    assert (check.passed, check.severity, lab.io.load("double")) == (False, dg.AssetCheckSeverity.WARN, 10)


def test_a_gate_that_breaks_blocks_without_quoting_the_data(lab):
    def broken(value):
        raise ValueError(f"saw {value}")

    lab.write("n.txt", "987654")
    run = lab.run(number(broken), ok=False)
    assert "the gate broke" in run.error
    assert "987654" not in run.error + run.checks["broken"].description


def test_a_gate_cannot_change_what_is_published(lab):
    lab.run(kfm.asset(name="a", gates=[lambda value: value.clear() is None])(lambda: [1]))
    assert lab.io.load("a") == [1]


def test_a_run_of_only_the_asset_is_gated_and_one_of_only_the_checks_audits(lab):
    lab.write("n.txt", "5")
    lab.run(number(below(3)), selection=dg.AssetSelection.assets("n").without_checks(), ok=False)
    lab.run(number(below(10)))
    lab.write("n.txt", "1")
    run = lab.run(number(below(3)), selection=dg.AssetSelection.all_asset_checks(), ok=False)
    assert (run.checks["small"].passed, lab.io.load("n")) == (False, 5)
    assert lab.run(number(below(6)), selection=dg.AssetSelection.all_asset_checks()).checks["small"].passed


def test_a_held_result_is_published_by_its_approval(each_lab):
    lab, held = each_lab, number(below(3, action="hold"))
    lab.write("n.txt", "5")
    assert "kfm approve n" in lab.run(held, ok=False).error
    assert not lab.run(held, ok=False).attempts[0].body_ran
    decide(approvals.approve, lab, held)
    assert (lab.io.load("n"), len(lab.events())) == (5, 1)
    assert "the steward approved it" in lab.run(held).checks["small"].description
    lab.write("n.txt", "6")
    assert lab.run(held, ok=False).outcomes == {"n": "held"}


def test_an_approval_of_a_replaced_result_publishes_nothing(lab):
    held = number(below(3, action="hold"))
    lab.write("n.txt", "5")
    lab.run(held, ok=False)
    shown = lab.state("n").waiting.operation.artifact.checksum
    lab.write("n.txt", "6")
    lab.run(held, ok=False)
    with pytest.raises(Refused, match="newer result"):
        decide(approvals.approve, lab, held, shown)
    lab.write("n.txt", "1")
    lab.run(held)
    with pytest.raises(Refused, match="no result that waits"):
        decide(approvals.approve, lab, held)
    assert lab.io.load("n") == 1


def test_an_approval_does_not_get_past_a_gate_that_was_added_since(lab):
    lab.write("n.txt", "5")
    lab.run(number(below(3, action="hold")), ok=False)
    with pytest.raises(Refused, match="Nothing was approved"):
        decide(approvals.approve, lab, number(below(3)))
    assert lab.state("n").head is None


def test_a_result_that_was_turned_down_is_not_held_again(lab):
    held = number(below(3, action="hold"))
    lab.write("n.txt", "5")
    lab.run(held, ok=False)
    decide(approvals.reject, lab, held)
    assert "the steward rejected it" in lab.run(held, ok=False).error
    decide(approvals.approve, lab, held)
    assert lab.run(held).outcomes == {"n": "duplicate"}


def test_drift_is_judged_against_the_head_and_not_again_on_a_duplicate(lab):
    import pandas as pd

    def table(rows):
        return kfm.asset(name="t", gates=[kfm.Drift()], volatile=False)(
            lambda: pd.DataFrame({"a": [1] * rows})
        )

    assert [lab.run(table(rows)).outcomes["t"] for rows in (100, 101, 101)] == [
        "published",
        "published",
        "duplicate",
    ]
    assert lab.run(table(500), ok=False).outcomes == {"t": "held"}
    decide(approvals.approve, lab, table(500))
    assert lab.run(table(500)).attempts[0].validated is None


def test_a_bodys_own_blocking_check_is_a_gate_too(lab):
    def checked(passed):
        @kfm.asset(check_specs=[dg.AssetCheckSpec("own", asset="a", blocking=True)], volatile=False)
        def a():
            return dg.MaterializeResult(value=passed, check_results=[dg.AssetCheckResult(passed=passed)])

        return a

    lab.run(checked(True))
    assert lab.run(checked(True)).checks["own"].passed
    assert lab.run(checked(False), ok=False).outcomes == {"a": "rejected"}
    assert lab.io.load("a") is True


@pytest.mark.parametrize("results", [[], [dg.AssetCheckResult(passed=False, check_name="onw")]])
def test_a_blocking_check_of_the_bodys_cannot_be_left_out_or_misspelt(lab, results):
    @kfm.asset(check_specs=[dg.AssetCheckSpec("own", asset="a", blocking=True)])
    def a():
        return dg.MaterializeResult(value=1, check_results=results)

    lab.run(a, ok=False)
    assert lab.state("a").head is None


def test_a_bodys_check_that_is_made_blocking_is_run_again(lab):
    def checked(blocking):
        specs = [dg.AssetCheckSpec("own", asset="a", blocking=blocking)]

        @kfm.asset(check_specs=specs, gates=[below(2)], volatile=False)
        def a():
            return dg.Output(1), dg.AssetCheckResult(passed=False)

        return a

    lab.run(checked(False))
    assert lab.run(checked(True), ok=False).outcomes == {"a": "rejected"}


def test_two_gates_of_one_name_are_numbered(lab):
    lab.write("n.txt", "5")
    checks = lab.run(number(below(9), below(3)), ok=False).checks
    assert (checks["small"].passed, checks["small_2"].passed) == (True, False)
