"""A branch beside a production that goes on: what it reuses, and what production's decisions do to it."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

import kfm_dagster as kfm
from kfm_dagster.engine import backlog
from kfm_dagster.engine.admin import approvals, decisions, intake
from kfm_dagster.engine.definition import Definition, Upstream
from kfm_dagster.engine.maintenance import gc
from kfm_dagster.engine.work import Produced, Work
from kfm_dagster.ledger.database import open_database
from kfm_dagster.model import failpoints
from kfm_dagster.model.errors import ArtifactDamaged, UsageError
from kfm_dagster.model.labels import Label
from kfm_dagster.model.records import Envelope, Slot
from tests.branches.world import ASKED, World, checksum, governed


def test_only_what_the_change_reaches_is_computed_and_stored(world):
    production, branch, same = world.production, world.branch, world.another("same")
    before = world.files()
    assert (same.run(), same.bodies, same.stored()) == ("duplicate duplicate duplicate", {}, set())
    assert branch.run() == "duplicate published published"
    assert branch.stored() == {"<1> raw1 clean2", "<1> raw1 clean2 top1"}
    assert world.files() == before

    world.deliver()
    production.run()
    assert same.value("top") == production.value("top") == "<2> raw1 clean1 top1"
    assert (branch.value("raw"), branch.value("top")) == ("<2> raw1", "<1> raw1 clean2 top1")
    assert branch.run() == "duplicate published published"
    # Production's results are hits, even those that came while the slot had a head of its own.
    branch.code["clean"] = "1"
    assert (branch.run(), branch.bodies) == ("duplicate reused reused", {})
    world.deliver()
    production.run()
    assert branch.value("top") == "<3> raw1 clean1 top1"
    assert not any("clean1" in each or each.endswith("raw1") for each in branch.stored())


def test_a_freeze_stops_production_and_not_the_fix(world):
    decisions.freeze(world.production.engine, None, ASKED)
    assert world.branch.run() == "duplicate published published"


def test_a_rollback_takes_back_what_the_branch_built_on_it(world):
    production, branch = world.production, world.branch
    world.deliver()
    production.run()
    branch.run()
    production.roll_back("raw", downstream=True)
    assert branch.value("top") == "<1> raw1 clean1 top1"
    assert branch.run() == "revoked published published"
    assert branch.value("top") == "<1> raw1 clean2 top1"
    production.roll_back("raw", to=2)
    assert (branch.run(), branch.bodies) == ("duplicate reused reused", {})


def test_bytes_that_were_rolled_back_do_not_come_back_by_a_reverted_change(world):
    production, branch = world.production, world.branch
    branch.run()
    world.deliver()
    production.run()
    production.roll_back("clean", downstream=True)
    branch.code["clean"] = "1"
    assert branch.run("raw", "clean") == "duplicate revoked"
    assert "<2>" not in branch.value("clean")


@pytest.mark.parametrize("downstream", [True, False])
def test_a_purge_erases_what_the_branch_derived_at_once_and_nothing_else(world, downstream):
    production, branch, sibling = world.production, world.branch, world.another("sibling")
    sibling.code["raw"] = "2"
    for _ in range(2):
        branch.run(), sibling.run()
        world.deliver()
        production.run()
    assert production.purge("raw", checksum("<2> raw1"), downstream).out_of_reach == ()
    assert branch.stored() == {"<1> raw1 clean2", "<1> raw1 clean2 top1"}
    assert sibling.stored() == {"<1> raw2", "<1> raw2 clean1", "<1> raw2 clean1 top1"}
    assert branch.value("top") == sibling.value("top") == "<3> raw1 clean1 top1"
    with pytest.raises(ArtifactDamaged):
        branch.engine.load(branch.engine.artifact(Slot("clean"), 3))


@pytest.mark.parametrize("decision", ["purge", "roll_back"])
def test_a_decision_while_the_branchs_body_runs_leaves_no_result_of_it(world, decision):
    production, branch = world.production, world.branch
    world.deliver()
    production.run()

    def decide(name):
        branch.during = lambda name: None
        with ThreadPoolExecutor(1) as pool:
            done.append(pool.submit(getattr(production, decision), "raw", downstream=True).result())

    branch.during, done = decide, []
    branch.run("clean")
    assert "<2>" not in (branch.value("clean") or "")
    if decision == "purge":
        assert done[0].out_of_reach == (
            "what clean may yet store on the branch try, until that is next used",
        )
        assert not any("<2>" in each for each in branch.stored())


def test_an_erasure_that_is_killed_is_done_by_the_next_use(world, monkeypatch):
    def fail(name):
        if name == "branch.before_commit":
            raise OSError

    world.branch.run()
    with monkeypatch.context() as patch:
        patch.setattr(failpoints, "reached", fail)
        [missed] = world.production.purge("raw").out_of_reach
    assert missed.startswith("the branch try")
    assert (world.branch.value("top"), world.branch.stored()) == (None, set())


def test_a_takedown_reaches_results_and_snapshots_that_only_the_branch_has(world):
    production, branch = world.production, world.branch
    world.deliver()
    branch.run()
    production.take_down("raw")
    assert all(branch.state(name).head.protection.takedowns for name in branch.code)
    production.take_down("raw", erase=True)
    assert (branch.stored(), branch.value("top")) == (set(), None)
    assert "had it erased" in branch.step("raw").reason


def test_stricter_rules_reach_the_branchs_own_versions_and_it_cannot_loosen_them_unasked(world):
    production, branch = world.production, world.branch
    branch.code["raw"] = "2"
    for name in branch.code:
        branch.declared[name] = {"governance": governed("public")}
    branch.run()
    assert branch.state("top").head.protection.label is Label.PUBLIC
    production.declared["raw"] = {"governance": governed("restricted", sovereignty="A nation")}
    production.run("raw")
    for name in branch.code:
        head = branch.state(name).head
        assert (head.protection.label, head.protection.sovereignty) == (Label.RESTRICTED, ("A nation",))
        assert "raw2" in branch.value(name)
    assert branch.run("raw") == "held"
    before = world.files()
    approvals.approve(branch.engine, branch.definition("raw"), Slot("raw"), None, ASKED)
    assert world.files() == before
    assert not list(branch.engine.home.rglob("public"))


def test_productions_envelopes_name_the_source_and_label_what_the_branch_made_of_it(tmp_path):
    world = World(tmp_path, kfm.EventSource(allow=[f"{tmp_path}/in/"]))
    production, branch = world.production, world.branch

    def submit(**more):
        uri = f"{tmp_path}/in/{world.revision}.txt"
        envelope = Envelope(dataset_id="raw", version=str(world.revision), source_uri=uri, **more)
        return intake.submit(production.engine, [intake.admit(production.definition("raw"), envelope)])[0]

    world.deliver(), submit(), production.run()
    world.deliver(), submit()
    assert branch.run() == "published published published"
    receipt = submit(care_label=Label.SENSITIVE)
    assert branch.state("top").head.protection.label is Label.SENSITIVE
    intake.withdraw(production.engine, receipt.id, ASKED)
    (tmp_path / "in/1.txt").unlink()
    branch.code["raw"] = "2"
    branch.run()
    assert branch.value("top") == "<1> raw2 clean1 top1"


def test_what_gc_or_damage_took_from_production_is_built_again_on_the_branch(world):
    production, branch = world.production, world.branch
    production.code["clean"] = "2"
    production.run()
    for code in "345":
        production.code["clean"] = code
        production.run()
    gc.collect(production.engine, older_than=timedelta(0), keep_versions=1, remove=True)
    assert "<1> raw1 clean2" not in production.stored()
    damaged = production.engine.store.private.root / production.engine.store.key(checksum("<1> raw1"))
    damaged.chmod(0o600)
    damaged.write_text('"<9> raw1"')
    before = world.files()
    with pytest.raises(ArtifactDamaged):
        branch.value("raw")
    branch.run()
    assert (branch.value("top"), set(branch.bodies)) == ("<1> raw1 clean2 top1", set(branch.code))
    assert world.files() == before


def test_an_incremental_asset_adds_each_batch_once_where_the_branch_numbers_them_otherwise(world):
    def add_up(side):
        def body(step, inputs, _):
            return Produced(value=[*(step.previous or []), side.engine.load(inputs[0].artifact)])

        definition = Definition(dataset="log", function=lambda step: step.previous)
        reads = [Upstream(argument="raw", slot=Slot("raw"))]
        backlog.run(side.engine, [Work(definition=definition, body=body, upstreams=lambda: reads)])
        return side.value("log")

    production, branch = world.production, world.branch
    for code in "231":
        branch.code["raw"] = code
        branch.run("raw")
    for _ in range(3):
        add_up(production)
        world.deliver()
        production.run("raw")
    assert add_up(branch) == ["<1> raw1", "<2> raw1", "<3> raw1", "<4> raw1"]


def test_a_body_under_way_in_production_is_not_taken_for_a_dead_one(world):
    production, branch, seen = world.production, world.another("same"), []
    world.deliver()
    production.run("raw")
    production.during = lambda name: seen.append((branch.state(name).running, branch.value(name)))
    production.run("clean")
    assert seen == [(None, "<1> raw1 clean1")]
    assert (branch.run("clean"), branch.value("clean")) == ("duplicate", "<2> raw1 clean1")


def test_productions_decisions_are_refused_on_a_branch(world):
    branch = world.branch
    branch.run()
    for decide in (
        lambda: branch.roll_back("clean"),
        lambda: branch.purge("raw"),
        lambda: branch.take_down("raw", erase=True),
        lambda: decisions.freeze(branch.engine, None, ASKED),
    ):
        with pytest.raises(UsageError, match="is for production, and this is the branch try"):
            decide()
    assert branch.value("top") == "<1> raw1 clean2 top1"


def test_a_ledger_at_rest_is_read_without_leaving_a_file_beside_it(world, tmp_path):
    open_database(world.production.engine.ledger).dialect.engine.dispose()
    shutil.rmtree(tmp_path / "home/ledger.db.locks")
    before = world.files()
    assert world.branch.run() == "duplicate published published"
    assert world.files() == before
    assert [each.name for each in (tmp_path / "home").glob("ledger*")] == ["ledger.db"]
