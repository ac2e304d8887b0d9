import pytest

from kfm_dagster.engine.plan import Action, Block, Plan
from kfm_dagster.engine.queries.conditions import findings
from kfm_dagster.model.records import Slot
from tests.engine.pipelines import Pipeline


def test_a_terminated_step_is_unresolved_but_neither_burns_nor_forgives(each_lab, monkeypatch):
    def terminate(_):
        raise KeyboardInterrupt

    pipeline = Pipeline(each_lab, monkeypatch)
    assert pipeline.run("a", gives=ValueError()) == "failed"
    for partition in "ab":
        with pytest.raises(KeyboardInterrupt):
            pipeline.run(partition, gives=terminate)
    assert pipeline.tally("success") == (1, 1)
    plans = [Plan(slot=Slot("data", each), action=Action.RUN) for each in "abc"]
    found = findings(pipeline.engine, plans, {})
    assert [each.condition for each in found.values()] == ["failed", "failed", "missing"]


@pytest.mark.parametrize("block", sorted(set(Block) - {Block.FREEZE}))
def test_every_block_needs_a_person(lab, block):
    plan = Plan(slot=Slot("data"), action=Action.RUN).blocked(block, "The planner says why.")
    assert findings(lab.engine, [plan], {})[plan.slot].command
