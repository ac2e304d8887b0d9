"""How labels and sovereignty flow, and what may be under public/."""

import json

import dagster as dg
import pandas as pd
import pytest

import kfm_dagster as kfm
from kfm_dagster.engine.admin import approvals, decisions, rollback
from kfm_dagster.model import failpoints
from kfm_dagster.model.records import Slot
from kfm_dagster.plugin.declaration import definition_of
from tests.engine.test_gating import ASKED, decide

SITES = pd.DataFrame(
    {"latitude": [38.512345, 39.101234], "longitude": [-98.212345, -96.601234], "kind": ["a", "b"]}
)


def governed(label, **more):
    return kfm.Governance(care_label=label, license="CC0-1.0", steward="Data office", **more)


def sites(label, rows=2, gates=(), partitions_def=None, **more):
    options = {"governance": governed(label, **more), "gates": gates, "partitions_def": partitions_def}
    return kfm.asset(name="sites", description="Sites.", volatile=False, **options)(lambda: SITES.head(rows))


def shown(label, upstream="sites", **more):
    options = {"governance": governed(label, **more), "ins": {"table": dg.AssetIn(upstream)}}
    return kfm.asset(name="shown", description="Shown.", **options)(lambda table: table)


def middle(decorator, **options):
    return decorator(name="middle", ins={"table": dg.AssetIn("sites")}, **options)(lambda table: table)


def label(lab, dataset, partition=""):
    return lab.state(dataset, partition).head.protection.label


def test_only_what_is_declared_public_is_copied(lab):
    run = lab.run(sites("public"), middle(kfm.asset))
    [key] = lab.public()
    assert key.startswith("data/sites/")
    assert lab.events()[0]["payload"]["artifact_uri"].endswith(key)
    assert "kfm/preview" not in run.metadata("sites")
    assert run.metadata("middle")["dagster/row_count"] == 2


def test_a_new_label_runs_no_body_and_moves_the_copies(each_lab):
    each_lab.run(sites("public", rows=1))
    each_lab.run(sites("public"))
    assert len(each_lab.public()) == 2
    run = each_lab.run(sites("restricted"))
    assert (run.outcomes, run.attempts[0].body_ran, each_lab.public()) == ({"sites": "relabelled"}, False, [])
    assert each_lab.run(sites("restricted")).outcomes == {"sites": "duplicate"}
    assert each_lab.run(sites("public")).outcomes == {"sites": "relabelled"}
    assert len(each_lab.public()) == 1
    assert (len(each_lab.events()), len(each_lab.events("artifact_relabelled"))) == (2, 2)


@pytest.mark.parametrize("fate", ["rejected", "revoked", "frozen", "failed"])
def test_tightening_happens_whatever_the_outcome(lab, fate):
    lab.run(sites("public", rows=1))
    tightened = sites("restricted", gates=[lambda _: fate != "rejected"], rows="x" if fate == "failed" else 2)
    if fate == "revoked":
        lab.run(asset := sites("public"))
        rollback.rollback(
            lab.engine, lambda _: definition_of(asset, asset.get_asset_spec()), ASKED, slot=Slot("sites")
        )
    if fate == "frozen":
        decisions.freeze(lab.engine, None, ASKED)
    assert lab.public()
    assert lab.run(tightened, ok=fate == "revoked").outcomes == {"sites": fate}
    assert (lab.public(), label(lab, "sites")) == ([], "restricted")


def test_one_run_tightens_every_partition(lab):
    years = dg.StaticPartitionsDefinition(["1", "2", "3"])
    lab.run(sites("public", partitions_def=years), span=("1", "2"))
    lab.run(sites("sensitive", partitions_def=years), partition="3")
    assert (lab.public(), label(lab, "sites", "1")) == ([], "sensitive")


@pytest.mark.parametrize(
    ("point", "first", "second"), [("committed", None, "public"), ("tightened", "public", "sensitive")]
)
def test_the_next_run_makes_good_a_crash_before_the_copy_or_the_withdrawal(
    lab, monkeypatch, point, first, second
):
    def crash(reached):
        if reached in (point, "unlocked"):
            raise RuntimeError("crash")

    if first:
        lab.run(sites(first))
    before = lab.public()
    with monkeypatch.context() as patch:
        patch.setattr(failpoints, "observers", [crash])
        lab.run(sites(second), ok=False)
    assert lab.public() == before
    lab.run(sites(second))
    assert len(lab.public()) == (second == "public")


def elsewhere(lab):
    return {"other": dg.FilesystemIOManager(base_dir=str(lab.folder / "other"))}


@pytest.mark.parametrize(
    "between", [middle(kfm.asset), middle(dg.asset), middle(dg.asset, io_manager_key="other")]
)
def test_sensitive_data_is_held_before_a_looser_declaration_on_any_path(lab, between):
    run = lab.run(sites("sensitive"), between, shown("public", "middle"), resources=elsewhere(lab), ok=False)
    assert run.outcomes["shown"] == "held"
    assert "declared public but is built from sensitive data" in run.checks["approval"].description
    assert lab.public() == []


def test_a_label_passes_through_another_io_manager_even_without_the_graph(lab):
    between = middle(dg.asset, io_manager_key="other")
    lab.run(sites("sensitive"), between, resources=elsewhere(lab))
    run = lab.run(between.to_source_asset(), shown("public", "middle"), resources=elsewhere(lab), ok=False)
    assert run.outcomes == {"shown": "held"}


def test_an_old_sensitive_copy_elsewhere_keeps_its_label(lab):
    between, last = middle(dg.asset, io_manager_key="other"), shown("public", "middle")
    lab.run(sites("sensitive"), between, resources=elsewhere(lab))
    lab.run(sites("public", rows=0))
    run = lab.run(
        sites("public", rows=0), between, last, selection=[last], resources=elsewhere(lab), ok=False
    )
    assert run.outcomes == {"shown": "held"}


def test_a_label_passes_from_another_ledger(lab):
    options = {
        "name": "sites",
        "description": "Sites.",
        "governance": governed("sensitive"),
        "io_manager_key": "other",
    }
    other = {"other": kfm.IdempotentIOManager(home=lab.folder / "other")}
    run = lab.run(kfm.asset(**options)(lambda: SITES), shown("public"), resources=other, ok=False)
    assert run.outcomes == {"shown": "held"}


def test_a_stricter_declaration_upstream_counts_before_that_asset_has_run(lab):
    last = shown("public", "middle")
    lab.run(sites("public"), middle(kfm.asset), last)
    lab.run(sites("sensitive"), middle(kfm.asset), last, selection=[last], ok=False)
    assert [key for key in lab.public() if "shown" in key] == []


@pytest.mark.parametrize(("source", "outcome"), [("sensitive", "published"), ("restricted", "held")])
def test_a_mask_frees_sensitive_data_but_not_restricted(lab, source, outcome):
    run = lab.run(sites(source), shown("public", mask=kfm.H3Mask(keep=["kind"])), ok=outcome == "published")
    assert run.outcomes["shown"] == outcome
    assert len(lab.public()) == (outcome == "published")


def test_a_new_mask_withdraws_what_the_old_one_showed(lab):
    lab.run(sites("sensitive"), shown("public", mask=kfm.H3Mask(7)))
    fine = lab.public()
    decisions.freeze(lab.engine, "shown", ASKED)
    lab.run(sites("sensitive"), shown("public", mask=kfm.H3Mask(5)), ok=False)
    assert lab.public() == []
    decisions.unfreeze(lab.engine, "shown", ASKED)
    lab.run(sites("sensitive"), shown("public", mask=kfm.H3Mask(5)))
    assert len(lab.public()) == 1
    finer = shown("public", mask=kfm.H3Mask(7))
    assert lab.run(sites("sensitive"), finer, ok=False).outcomes["shown"] == "held"
    decide(approvals.approve, lab, finer, upstream=[sites("sensitive")])
    assert lab.public() == fine


def test_a_new_protected_area_withdraws_the_copies_inside_it(lab):
    ring = [[-99, 38], [-98, 38], [-98, 39], [-99, 39], [-99, 38]]
    areas = lab.write("areas.json", json.dumps({"type": "Polygon", "coordinates": [ring]}))
    lab.run(sites("public"))
    assert lab.run(sites("public", protected_areas=areas), ok=False).outcomes == {"sites": "rejected"}
    assert lab.public() == []


def test_an_approval_covers_only_the_label_that_it_was_shown(lab):
    lab.run(sites("sensitive"), shown("public"), ok=False)
    decide(approvals.approve, lab, shown("public"), upstream=[sites("sensitive")])
    assert lab.run(sites("sensitive"), shown("public")).outcomes["shown"] == "duplicate"
    assert len(lab.public()) == 1
    assert lab.run(sites("restricted"), shown("public"), ok=False).outcomes["shown"] == "held"
    assert (lab.public(), label(lab, "shown")) == ([], "restricted")


def test_sovereign_data_needs_both_a_mask_and_an_approval(lab):
    root, masked = sites("sensitive", sovereignty="A nation"), shown("public", "middle", mask=kfm.H3Mask())
    assert (
        lab.run(root, middle(dg.asset), shown("public", "middle"), ok=False).outcomes["shown"] == "rejected"
    )
    assert "sovereignty of A nation" in lab.run(root, middle(dg.asset), masked, ok=False).error
    assert lab.public() == []
    decide(approvals.approve, lab, masked, upstream=[root, middle(dg.asset)])
    assert len(lab.public()) == 1
    assert lab.state("shown").head.protection.sovereignty == ("A nation",)


def test_fair_care_lists_all_that_is_missing(lab):
    bare = kfm.asset(name="bare", governance=kfm.Governance(care_label="public"))(lambda: 1)
    said = lab.run(bare, ok=False).checks["fair_care"].description
    assert all(word in said for word in ("description", "licen", "steward"))
    assert lab.public() == []


def test_a_stricter_label_reaches_the_catalogues_and_the_wal_before_the_body_runs(lab):
    store, seen = lab.engine.store, []

    @kfm.asset(name="sites", description="Sites.", governance=governed("restricted"), code_version="2")
    def slow():
        wal = b"".join(store.private.read(blob.key) for blob in store.private.list("provenance/wal/"))
        seen.append((list(store.public.list("")), b"restricted" in wal))
        return SITES

    lab.run(sites("public"))
    lab.run(slow)
    assert seen == [([], True)]


def test_an_approval_heeds_what_is_declared_upstream_today(lab):
    def review(_):
        return kfm.Verdict(False, "have a look", "hold")

    held = kfm.asset(name="held", description="Held.", governance=governed("public"), gates=[review])(
        lambda sites: 1
    )
    lab.run(sites("public"), held, ok=False)
    with pytest.raises(kfm.KfmError, match="built from restricted data"):
        decide(approvals.approve, lab, held, upstream=[sites("restricted")])


def test_a_label_from_upstream_tightens_every_partition(lab):
    years = dg.StaticPartitionsDefinition(["1", "2"])
    options = {"description": "Copy.", "governance": governed("public"), "partitions_def": years}
    copy = kfm.asset(name="copy", **options)(lambda sites: sites)
    lab.run(sites("public", partitions_def=years), copy, span=("1", "2"))
    lab.run(sites("restricted", partitions_def=years), copy, partition="1", ok=False)
    assert lab.public() == []


def test_every_output_of_a_multi_asset_stored_elsewhere_takes_the_label(lab):
    outs = {name: dg.AssetOut(io_manager_key="other") for name in "xy"}

    @dg.multi_asset(outs=outs, internal_asset_deps={"x": {dg.AssetKey("sites")}, "y": set()})
    def both(sites):
        return sites, sites

    run = lab.run(sites("restricted"), both, shown("public", "y"), resources=elsewhere(lab), ok=False)
    assert run.outcomes["shown"] == "held"
