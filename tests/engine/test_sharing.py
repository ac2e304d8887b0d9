"""The planner's work for one slot, and a declaration's, do not grow with the rest of the project."""

import sys
from dataclasses import replace

import dagster as dg
import pytest

import kfm_dagster as kfm
from benchmarks import settled
from kfm_dagster.engine.plan import Action
from kfm_dagster.engine.planner import Planner
from kfm_dagster.ledger import slots
from kfm_dagster.plugin.graph import Graph
from kfm_dagster.plugin.planning import ProjectGraph
from kfm_dagster.plugin.project import Project

pytestmark = pytest.mark.usefixtures("lab")


def calls(function, *arguments):
    count = 0

    def note(*_):
        nonlocal count
        count += 1

    # The first call compiles its statements.
    function(*arguments)
    sys.setprofile(note)
    try:
        function(*arguments)
    finally:
        sys.setprofile(None)
    return count


def plans(workspace, dataset, most=None):
    graph = ProjectGraph(workspace.project, workspace.instance)
    planner = Planner(engine=workspace.engine, graph=graph, quick=True)
    planner.plan("upper")
    return planner.plan(dataset, graph.partitions(dataset)[:most])


def test_slots_that_read_all_of_a_dataset_share_the_work_on_it(tmp_path):
    for_each_slot = {"counted": [], "compared": []}
    for size in (17, 40):
        with settled.opened(settled.make(tmp_path / str(size), size, assets=3)) as workspace:
            found = plans(workspace, "counted")
            assert len({id(each.recipe.inputs) for each in found}) == 1
            assert len({id(each.head.recipe.inputs) for each in found}) == 1
            for dataset, counts in for_each_slot.items():
                assert [each.action for each in plans(workspace, dataset)] == [Action.CURRENT] * size
                more = calls(plans, workspace, dataset) - calls(plans, workspace, dataset, 2)
                counts.append(more / (size - 2))
    assert all(large < small * 1.05 for small, large in for_each_slot.values()), for_each_slot

    (tmp_path / "40/sources/00007.txt").write_text("other")
    with settled.opened(tmp_path / "40") as workspace:
        for dataset in for_each_slot:
            assert {(each.action, each.due) for each in plans(workspace, dataset)} == {(Action.MAYBE, True)}


def test_a_new_dataset_does_not_read_the_declarations_of_all_the_others(lab, monkeypatch):
    parsed, parse = [], slots.from_text
    monkeypatch.setattr(slots, "from_text", lambda kind, text: parsed.append(text) or parse(kind, text))
    counts = []
    for size in (5, 50):
        assets = [kfm.asset(name=f"a{size}_{n}", volatile=False)(lambda: 1) for n in range(size)]
        graph = dg.Definitions(assets, resources={"io_manager": lab.io}).resolve_asset_graph()
        parsed.clear()
        Project(replace(lab.engine, home=lab.folder / str(size)), Graph(graph), "io_manager").apply()
        counts.append(len(parsed))
    assert 0 < counts[1] <= counts[0] * 11
