"""Random histories in which a branch is staged, while production runs, rolls back, erases and collects."""

import shutil
from collections import Counter
from dataclasses import replace

from kfm_dagster.engine.branches.staging import stage
from kfm_dagster.engine.maintenance.restore import restore
from kfm_dagster.engine.maintenance.verify import verify
from kfm_dagster.model.labels import Label
from tests.branches.test_state_machine import MOVES, History
from tests.branches.world import ASKED, CHAIN


class WithStaging(History):
    def __init__(self, folder, seed):
        super().__init__(folder, seed)
        self.staged_code, self.reused = None, Counter()

    def try_a_change(self):
        """Each change is new, so that production can have its results only from the branch."""
        self.branch.code[self.chance.choice(CHAIN[1:])] = f"b{self.chance.randrange(10**6)}"
        self.branch.run(*CHAIN[1:])

    def stage(self):
        self.try_a_change()
        production = self.production
        heads, public = [production.state(each).latest for each in CHAIN], self.public()
        stage(production.engine, "try", self.branch.definitions, ASKED)
        assert ([production.state(each).latest for each in CHAIN], self.public()) == (heads, public)
        again = stage(production.engine, "try", self.branch.definitions, ASKED)
        assert not any(each.new for each in again)
        self.staged_code = dict(self.branch.code)

    def merge(self):
        production = self.production
        if self.staged_code is None or (raw := production.value("raw")) is None:
            return
        production.code.update(self.staged_code)
        barred = {name: production.state(name) for name in CHAIN[1:]}
        attempts = [production.step(name) for name in CHAIN[1:]]
        assert all(each.outcome.ok or each.outcome == "held" for each in attempts), attempts
        if all(each.outcome not in ("revoked", "held") for each in attempts):
            code = production.code
            assert production.value("top") == f"{raw} clean{code['clean']} top{code['top']}"
        for name, before in barred.items():
            head = production.state(name).head
            assert not head or head.artifact.checksum not in {*before.revoked} - {*before.revoked_with_input}
        self.reused.update(each.slot.dataset for each in attempts if "the branch try" in each.reason)

    def lose_the_ledger(self):
        engine = self.production.engine
        before = [self.production.state(each) for each in CHAIN]
        for path in engine.home.glob("ledger.db*"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        self.production.engine = replace(engine)
        restore(self.production.engine)
        assert [self.production.state(each).offers for each in CHAIN] == [each.offers for each in before]

    def public(self):
        return list(self.production.engine.store.public.list("data/"))

    def check(self):
        assert not any(each.split()[0] in self.erased for each in self.production.stored())
        for head in filter(None, (self.production.state(each).head for each in CHAIN)):
            assert not self.restricted or head.protection.label is Label.RESTRICTED
            assert not self.down or head.protection.takedowns


def test_production_equals_a_clean_computation_and_holds_nothing_that_it_erased(tmp_path):
    moves, reused = (
        MOVES | {"publish": 2, "try_a_change": 1, "stage": 6, "merge": 6, "lose_the_ledger": 1},
        Counter(),
    )
    for seed in range(3):
        made = WithStaging(tmp_path / str(seed), seed)
        for move in made.chance.choices(list(moves), list(moves.values()), k=30):
            getattr(made, move)()
            made.check()
        assert verify(made.production.engine, deep=True) == []
        reused += made.reused
    assert reused.keys() == {"clean", "top"}
